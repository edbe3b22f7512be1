"""The driver's operations, done with aiokafka on one event loop."""

import asyncio
import threading

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from channel import BackgroundConsumer, assign, receipt, snake_case

_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


def _blocking(function):
    return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(function(*args, **kwargs), _loop).result()


def error_code(error):
    return error.errno if isinstance(error, errors.BrokerResponseError) else None


class Producer:
    @_blocking
    async def __init__(self, bootstrap, settings):
        options = snake_case(settings)
        if options.get("compression_type") == "none":
            options["compression_type"] = None
        self._producer = AIOKafkaProducer(bootstrap_servers=bootstrap, **options)
        self._futures = []
        await self._producer.start()

    @_blocking
    async def send(self, topic, timestamp, **fields):
        self._futures.append(await self._producer.send(topic, timestamp_ms=timestamp, **fields))

    @_blocking
    async def close(self):
        await self._producer.stop()
        results = await asyncio.gather(*self._futures)
        # With acks=0 there is no result.
        return [
            receipt(sent.partition, sent.offset, sent.timestamp) if sent else receipt(-1, -1, -1) for sent in results
        ]


class Consumer(BackgroundConsumer):
    error_code = staticmethod(error_code)

    @_blocking
    async def run(self, bootstrap, settings, topic=None, offsets=None, topics=(), pattern=None, assignor=None):
        options = snake_case(settings)
        if assignor:
            options["partition_assignment_strategy"] = [{"range": RangePartitionAssignor}[assignor]]
        async with AIOKafkaConsumer(bootstrap_servers=bootstrap, **options) as consumer:
            if offsets:
                assign(consumer, TopicPartition, topic, offsets)
            else:
                consumer.subscribe(topics, pattern, self.listener(ConsumerRebalanceListener))
            while not self.stopping.is_set():
                for records in (await consumer.getmany(timeout_ms=20)).values():
                    for record in records:
                        self.emit_consumer_record(record)
            if not offsets:
                # It leaves its group without calling the listener.
                self.emit_partitions("revoked", consumer.assignment())


@_blocking
async def administer(op, bootstrap, **arguments):
    return await globals()[op](bootstrap, **arguments)


async def create_topic(bootstrap, topic, partitions, replicas=1, configs=None, validate_only=False):
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap)
    await admin.start()
    try:
        wanted = NewTopic(topic, partitions, replicas, topic_configs=configs)
        answer = await admin.create_topics([wanted], validate_only=validate_only)
    finally:
        await admin.close()
    ((_, code, message, *_),) = answer.topic_errors
    if code:
        raise errors.for_code(code)(message)


async def list_topics(bootstrap):
    async with AIOKafkaConsumer(bootstrap_servers=bootstrap) as consumer:
        return list(await consumer.topics())


async def list_offset(bootstrap, topic, timestamp):
    partition = TopicPartition(topic, 0)
    async with AIOKafkaConsumer(bootstrap_servers=bootstrap) as consumer:
        if timestamp < 0:
            lookup = {-1: consumer.end_offsets, -2: consumer.beginning_offsets}[timestamp]
            return {"offset": (await lookup([partition]))[partition], "timestamp": -1}
        found = (await consumer.offsets_for_times({partition: timestamp}))[partition]
    return {"offset": found.offset, "timestamp": found.timestamp} if found else {"offset": -1, "timestamp": -1}
