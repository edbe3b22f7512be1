"""The driver's operations, done with kafka-python."""

from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.coordinator.assignors.range import RangePartitionAssignor

import kafka
from admin_kafka_python import administer
from channel import BackgroundConsumer, assign, receipt, snake_case

__all__ = ["Consumer", "Producer", "administer", "error_code"]

_ASSIGNORS = {"range": RangePartitionAssignor, "cooperative-sticky": CooperativeStickyAssignor}


def error_code(error):
    return error.errno if isinstance(error, kafka.errors.BrokerResponseError) else None


class Producer:
    def __init__(self, bootstrap, settings):
        options = snake_case(settings)
        if options.get("compression_type") == "none":
            options["compression_type"] = None
        self._producer = kafka.KafkaProducer(bootstrap_servers=bootstrap, **options)
        self._futures = []

    def send(self, topic, timestamp, **fields):
        self._futures.append(self._producer.send(topic, timestamp_ms=timestamp, **fields))

    def close(self):
        self._producer.flush()
        self._producer.close()
        results = [future.get() for future in self._futures]
        return [receipt(sent.partition, sent.offset, sent.timestamp) for sent in results]


class Consumer(BackgroundConsumer):
    error_code = staticmethod(error_code)

    def run(self, bootstrap, settings, topic=None, offsets=None, topics=(), pattern=None, assignor=None):
        options = snake_case(settings)
        if assignor:
            options["partition_assignment_strategy"] = [_ASSIGNORS[assignor]]
        consumer = kafka.KafkaConsumer(bootstrap_servers=bootstrap, **options)
        try:
            if offsets:
                assign(consumer, kafka.TopicPartition, topic, offsets)
            else:
                consumer.subscribe(topics, pattern, self.listener(kafka.ConsumerRebalanceListener))
                # Without metadata it joins twice, and hangs if a poll times out during the second SyncGroup.
                consumer.topics()
            while not self.stopping.is_set():
                for records in consumer.poll(timeout_ms=50).values():
                    for record in records:
                        self.emit_consumer_record(record)
        finally:
            consumer.close()
