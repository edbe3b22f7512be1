"""One interface to every client library. Settings go by the Java client's names."""

import itertools
import uuid
from collections import namedtuple
from functools import partial

import pytest

from .drivers import Driver
from .errors import ClientError
from .records import Record
from .waiting import PATIENCE_S, wait_for

CLIENTS = ("java", "franz-go", "confluent-kafka", "kafka-python", "aiokafka", "kcat")

Receipt = namedtuple("Receipt", "partition offset timestamp")

_moments = itertools.count()


def each_client(*names, but=()):
    """Runs a scenario once per client: those named, or else all six."""
    return pytest.mark.parametrize("client", [name for name in names or CLIENTS if name not in but], indirect=True)


class Client:
    def __init__(self, name, bootstrap, drivers):
        if name not in drivers or not drivers[name].alive:
            drivers[name] = Driver(name)
        self.name = name
        self.driver = drivers[name]
        self._bootstrap = bootstrap
        self._consumers = []
        self._producing = False

    def call(self, op, **arguments):
        return self.driver.call(op, bootstrap=self._bootstrap, **arguments)

    def __getattr__(self, op):
        """Any other operation goes to the driver as it is."""
        return partial(self.call, op)

    def open_producer(self, settings=None):
        self.call("open_producer", settings=settings or {})
        self._producing = True

    def send(self, topic, records):
        """Hands records to the open producer, and waits for no acknowledgement."""
        self.call("send", topic=topic, records=[record.to_json() for record in records])

    def close_producer(self):
        """Returns a receipt for each record sent, in order, or raises the first failure."""
        self._producing = False
        return [Receipt(**receipt) for receipt in self.call("close_producer")]

    def produce(self, topic, records, settings=None):
        self.open_producer(settings)
        self.send(topic, records)
        return self.close_producer()

    def assign(self, topic, offsets=None, settings=None):
        """Starts a consumer, outside any group, at an offset for each partition."""
        return self.start_consumer(topic=topic, offsets=offsets or {0: 0}, settings=settings or {})

    def start_consumer(self, **arguments):
        self._consumers.append(Consumer(self, arguments))
        return self._consumers[-1]

    def consume(self, topic, count, offsets=None, settings=None):
        consumer = self.assign(topic, offsets, settings)
        consumer.read(count)
        consumer.stop()
        return consumer.records

    def close(self):
        if self._producing:
            # Only a failed scenario leaves one, which may go on retrying for minutes.
            self.driver.kill()
        for consumer in self._consumers:
            consumer.stop()


class Consumer:
    """Polls in the background, from its start until `stop`."""

    def __init__(self, client, arguments):
        self.records = []
        self.error = None
        # In a group: the (topic, partition) pairs that it has now, and all that it ever had to give up.
        self.owned = frozenset()
        self.revoked = []
        # Each value of `owned`, with a moment that orders it among those of the driver's other consumers.
        self.changes = []
        self._client = client
        self._id = uuid.uuid4().hex
        client.driver.listeners[self._id] = self._on_event
        client.call("start_consumer", consumer=self._id, **arguments)

    def _on_event(self, message):
        match message["event"]:
            case "record":
                self.records.append(Record.from_json(message["data"]))
            case "assigned":
                self._own(self.owned | {tuple(each) for each in message["data"]})
            case "revoked":
                self.revoked += [tuple(each) for each in message["data"]]
                self._own(self.owned - {tuple(each) for each in message["data"]})
            case "error":
                self.error = self.error or ClientError(**message["data"])

    def _own(self, partitions):
        self.changes.append((next(_moments), partitions))
        self.owned = partitions

    def check(self):
        if self.error:
            raise self.error

    def read(self, count, patience_s=PATIENCE_S):
        """Waits for `count` records since the start, and returns all that have come."""

        def arrived():
            self.check()
            return len(self.records) >= count

        wait_for(arrived, lambda: f"{count} records, but {self._client.name} got {len(self.records)}", patience_s)
        return list(self.records)

    def stop(self):
        driver = self._client.driver
        if self._id in driver.listeners and driver.alive:
            self._client.call("stop_consumer", consumer=self._id)
            del driver.listeners[self._id]
