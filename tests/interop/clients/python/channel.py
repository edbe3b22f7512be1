"""What the Python drivers write to the harness, and the thread in which a consumer runs."""

import json
import sys
import threading
import traceback
from base64 import b64decode, b64encode

_writing = threading.Lock()


def write(message):
    line = json.dumps(message, default=lambda data: b64encode(data).decode())
    with _writing:
        print(line, flush=True)


def describe(error, error_code):
    traceback.print_exception(error, file=sys.stderr)
    return {"code": error_code(error), "message": f"{type(error).__name__}: {error}"}


def from_json(record):
    def decode(text):
        return None if text is None else b64decode(text)

    headers = [(header["key"], decode(header["value"])) for header in record["headers"]]
    return record | {"key": decode(record["key"]), "value": decode(record["value"]), "headers": headers}


def receipt(partition, offset, timestamp):
    return {"partition": partition, "offset": offset, "timestamp": timestamp}


def snake_case(settings):
    return {name.replace(".", "_"): value for name, value in settings.items()}


def assign(consumer, topic_partition, topic, offsets):
    """For the consumers of kafka-python and aiokafka."""
    starts = {topic_partition(topic, int(index)): offset for index, offset in offsets.items()}
    consumer.assign(list(starts))
    for partition, offset in starts.items():
        consumer.seek(partition, offset)


class BackgroundConsumer:
    """A subclass supplies `error_code`, and `run`, which polls until `stopping` is set."""

    def __init__(self, bootstrap, consumer, **arguments):
        self.stopping = threading.Event()
        self._id = consumer
        self._thread = threading.Thread(target=self._run, args=[bootstrap, arguments], daemon=True)
        self._thread.start()

    def _run(self, bootstrap, arguments):
        try:
            self.run(bootstrap, **arguments)
        except Exception as error:
            self.emit("error", describe(error, self.error_code))

    def emit(self, event, data):
        write({"consumer": self._id, "event": event, "data": data})

    def emit_partitions(self, event, partitions):
        self.emit(event, [[each.topic, each.partition] for each in partitions])

    def listener(self, base):
        """A rebalance listener for kafka-python or aiokafka, which each insist on their own base class."""
        emit = self.emit_partitions

        class Listener(base):
            def on_partitions_assigned(self, assigned):
                emit("assigned", assigned)

            def on_partitions_revoked(self, revoked):
                emit("revoked", revoked)

        return Listener()

    def emit_record(self, headers, **fields):
        self.emit("record", fields | {"headers": [{"key": key, "value": value} for key, value in headers or ()]})

    def emit_consumer_record(self, record):
        """For kafka-python's ConsumerRecord, which aiokafka shares."""
        names = ("topic", "partition", "offset", "timestamp", "key", "value", "headers")
        self.emit_record(**{name: getattr(record, name) for name in names}, log_append_time=record.timestamp_type == 1)

    def stop(self):
        self.stopping.set()
        self._thread.join()
