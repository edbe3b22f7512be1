"""The driver's operations, done with confluent-kafka."""

import confluent_kafka as ck

from admin_confluent_kafka import administer
from channel import BackgroundConsumer, from_json, receipt
from librdkafka import translate
from share_confluent_kafka import share

__all__ = ["Consumer", "Producer", "administer", "error_code", "share", "transact"]


def error_code(error):
    if not isinstance(error, ck.KafkaException):
        return None
    cause = error.args[0]
    if cause.code() == ck.KafkaError._AUTO_OFFSET_RESET and "Offset out of range" in cause.str():
        return ck.KafkaError.OFFSET_OUT_OF_RANGE
    # Negative codes are librdkafka's own.
    return cause.code() if cause.code() > 0 else None


class Producer:
    def __init__(self, bootstrap, settings):
        self._producer = ck.Producer(translate(bootstrap, settings))
        self._outcomes = []

    def send(self, topic, timestamp, **fields):
        index = len(self._outcomes)
        self._outcomes.append(None)

        def on_delivery(error, message):
            self._outcomes[index] = (error, message)

        self._producer.produce(topic, timestamp=timestamp or 0, on_delivery=on_delivery, **fields)

    def close(self):
        try:
            return self.receipts()
        finally:
            self._producer.close()

    def receipts(self):
        self._producer.flush()
        outcomes, self._outcomes = self._outcomes, []
        for error, _ in outcomes:
            if error:
                raise ck.KafkaException(error)
        return [receipt(sent.partition(), sent.offset(), sent.timestamp()[1]) for _, sent in outcomes]


class Transactor(Producer):
    def __init__(self, bootstrap, settings):
        super().__init__(bootstrap, settings)
        self._bootstrap = bootstrap
        self._producer.init_transactions()

    def begin(self):
        self._producer.begin_transaction()

    def write(self, topic, records):
        for record in records:
            self.send(topic, **from_json(record))
        return self.receipts()

    def end(self, commit):
        self._producer.commit_transaction() if commit else self._producer.abort_transaction()

    def copy(self, group, source, topic, count, commit):
        settings = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
        with ck.Consumer(translate(self._bootstrap, settings)) as consumer:
            consumer.subscribe([source])
            self.begin()
            for message in consumer.consume(count):
                self.send(topic, None, partition=0, key=message.key(), value=message.value())
            self.receipts()
            positions = consumer.position(consumer.assignment())
            self._producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
            self.end(commit)


_transactors = {}


def transact(bootstrap, producer, step, settings=None, **arguments):
    match step:
        case "open":
            _transactors[producer] = Transactor(bootstrap, settings)
        case "close":
            del _transactors[producer]
        case "copy":
            Transactor(bootstrap, settings).copy(**arguments)
        case _:
            return getattr(_transactors[producer], step)(**arguments)
    return None


class Consumer(BackgroundConsumer):
    error_code = staticmethod(error_code)

    def run(self, bootstrap, settings, topic=None, offsets=None, topics=None, pattern=None, assignor=None):
        if offsets:
            # It insists on a group's name, though it joins none and commits nothing.
            settings |= {"group.id": "unused", "enable.auto.commit": False}
        if assignor:
            settings["partition.assignment.strategy"] = assignor
        consumer = ck.Consumer(translate(bootstrap, settings))
        try:
            if offsets:
                consumer.assign([ck.TopicPartition(topic, int(index), offset) for index, offset in offsets.items()])
            else:
                consumer.subscribe(
                    topics or [f"^{pattern}"],
                    on_assign=lambda _, partitions: self.emit_partitions("assigned", partitions),
                    on_revoke=lambda _, partitions: self.emit_partitions("revoked", partitions),
                )
            while not self.stopping.is_set():
                if (message := consumer.poll(0.02)) is not None:
                    self._emit_message(message)
        finally:
            consumer.close()

    def _emit_message(self, message):
        if message.error():
            raise ck.KafkaException(message.error())
        kind, timestamp = message.timestamp()
        self.emit_record(
            **{name: getattr(message, name)() for name in ("topic", "partition", "offset", "key", "value", "headers")},
            timestamp=timestamp,
            log_append_time=kind == ck.TIMESTAMP_LOG_APPEND_TIME,
        )
