"""Records as scenarios state them, and their form in a driver's JSON."""

import random
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Record:
    """Records are equal when what a producer chose for them is, the timestamp aside."""

    value: bytes | None
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()
    partition: int = 0
    timestamp: int | None = field(default=None, compare=False)
    topic: str | None = field(default=None, compare=False, repr=False)
    offset: int | None = field(default=None, compare=False)
    log_append_time: bool = field(default=False, compare=False, repr=False)

    def to_json(self):
        return {
            "partition": self.partition,
            "timestamp": self.timestamp,
            "key": _text(self.key),
            "value": _text(self.value),
            "headers": [{"key": key, "value": _text(value)} for key, value in self.headers],
        }

    @classmethod
    def from_json(cls, fields):
        decoded = {
            "key": _bytes(fields["key"]),
            "value": _bytes(fields["value"]),
            "headers": tuple((each["key"], _bytes(each["value"])) for each in fields["headers"]),
        }
        return cls(**fields | decoded)


def _text(data):
    return None if data is None else b64encode(data).decode()


def _bytes(text):
    return None if text is None else b64decode(text)


def numbered(count, start=0, partition=0, size=0):
    """Distinct keyed records, whose values are padded to `size` with bytes that compress well."""
    return [
        Record(key=b"key-%d" % n, value=(b"value-%d" % n).ljust(size, b"."), partition=partition)
        for n in range(start, start + count)
    ]


def noise(size):
    """Bytes that do not compress."""
    return random.Random(size).randbytes(size)


def offsets(records):
    return [record.offset for record in records]


def by_partition(records):
    """Keeps the order within each partition, which is the only order that Kafka promises."""
    return sorted(records, key=lambda record: record.partition)


def now_ms():
    return time.time_ns() // 1_000_000
