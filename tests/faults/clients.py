"""librdkafka's producers and consumers, each on a thread, noting all that they see."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from .cluster import PATIENCE_S, Cluster, wait_for
from .history import NO_OFFSET, Fate, History, Seen

TOPICS = ("plain", "ledger")
PARTITIONS = 4
_PADDING = b"\0" * 300


def _seen(message: Message) -> Seen:
    value = (message.value() or b"").rstrip(b"\0").decode()
    offset = message.offset()
    return Seen(message.topic() or "", message.partition() or 0, NO_OFFSET if offset is None else offset, value)


class Clients:
    def __init__(self, cluster: Cluster, is_hasty: bool = True) -> None:
        self.history = History()
        self.transaction_errors: list[str] = []
        self._settings: dict[str, Any] = {
            **cluster.client_settings,
            "bootstrap.servers": cluster.bootstrap,
            "logger": logging.getLogger("clients"),
        }
        self._producer_settings: dict[str, Any] = {"enable.idempotence": True, "message.timeout.ms": 0}
        if is_hasty:
            # So that requests time out, and are sent again, within the length of a fault.
            self._settings |= {"socket.timeout.ms": 4000, "topic.metadata.refresh.interval.ms": 3000}
            self._producer_settings["request.timeout.ms"] = 3000
        self._last_round, self._done = threading.Event(), threading.Event()
        self._writers = [self._spawn(self._produce, "plain-1"), self._spawn(self._produce, "plain-2")]
        self._writers.append(self._spawn(self._transact, "transactor"))
        self._readers = [self._spawn(self._read, "reader")]
        self._readers += [
            self._spawn(self._take_part, name) for name in ("classic-1", "classic-2", "consumer-1", "consumer-2")
        ]

    def _spawn(self, work: Callable[[str], None], name: str) -> threading.Thread:
        def guarded() -> None:
            try:
                work(name)
            except KafkaException as error:
                self.history.stuck.append(f"{name}: {error}")

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def _send(self, producer: Producer, topic: str, value: str) -> None:
        def delivered(error: KafkaError | None, message: Message) -> None:
            if not error:
                self.history.acknowledged.append(_seen(message))
            elif topic == "plain":
                # Its producers retry for ever, so no fault excuses this.
                self.history.stuck.append(f"{value}: {error}")

        self.history.attempted.add(value)
        producer.produce(
            topic, value.encode() + _PADDING, partition=random.randrange(PARTITIONS), on_delivery=delivered
        )

    def _produce(self, name: str) -> None:
        # The log then shows each new epoch, under which librdkafka may write a record again.
        producer = Producer(self._settings | self._producer_settings | {"debug": "eos"})
        for number in itertools.count():
            self._send(producer, "plain", f"{name} {number}")
            producer.poll(0)
            if self._last_round.wait(0.02):
                break
        if producer.flush(PATIENCE_S):
            self.history.stuck.append(name)

    def _transact(self, name: str) -> None:
        """After any error it starts again, as an application does, which ends what was open."""
        numbers = itertools.count()
        while True:
            producer = Producer(self._settings | {"transactional.id": name, "transaction.timeout.ms": 10_000})
            try:
                producer.init_transactions(20)
                while True:
                    is_last, transaction = self._last_round.wait(0.1), f"t{next(numbers)}"
                    values = [f"{name} {next(numbers)} {transaction}" for _ in range(3)]
                    fate: Fate = "committed" if random.random() < 0.7 else "aborted"
                    self.history.transactions[transaction] = ("aborted", values)
                    producer.begin_transaction()
                    for value in values:
                        self._send(producer, "ledger", value)
                    producer.flush(10)
                    if fate == "committed":
                        self.history.transactions[transaction] = ("unknown", values)
                        producer.commit_transaction(20)
                    else:
                        producer.abort_transaction(20)
                    self.history.transactions[transaction] = (fate, values)
                    if is_last:
                        return
            except KafkaException as error:
                self.transaction_errors.append(str(error))
            producer.purge()

    def _assigned(self, settings: dict[str, Any]) -> Consumer:
        consumer = Consumer(self._settings | {"group.id": "none", "enable.auto.commit": False} | settings)
        consumer.assign([TopicPartition(topic, at, OFFSET_BEGINNING) for topic in TOPICS for at in range(PARTITIONS)])
        return consumer

    def _poll_into(self, consumer: Consumer, records: list[Seen]) -> None:
        with closing(consumer):
            while not self._done.is_set():
                records.extend(_seen(message) for message in consumer.consume(500, 0.2) if not message.error())

    def _read(self, name: str) -> None:
        self._poll_into(self._assigned({}), self.history.polled.setdefault(name, []))

    def _take_part(self, name: str) -> None:
        protocol = name.split("-")[0]
        settings = {"group.id": protocol, "group.protocol": protocol, "auto.offset.reset": "earliest"}
        consumer = Consumer(self._settings | settings | {"auto.commit.interval.ms": 500})
        consumer.subscribe(list(TOPICS))
        self._poll_into(consumer, self.history.grouped.setdefault(name, []))

    def progress(self) -> dict[str, int]:
        """A count for each kind of client, which grows while that kind gets on."""
        history = self.history
        counts = {
            "idempotent producers": sum(record.topic == "plain" for record in list(history.acknowledged)),
            "transactions": sum(fate == "committed" for fate, _ in list(history.transactions.values())),
            "reader": len(history.polled.get("reader", [])),
        }
        for protocol in ("classic", "consumer"):
            counts[f"{protocol} group"] = sum(len(history.grouped.get(f"{protocol}-{it}", [])) for it in (1, 2))
        return counts

    def wait_until_all_read(self) -> bool:
        """Until the reader and each group have got new records from every partition."""
        logs = self.history.polled | self.history.grouped
        counts = {name: len(records) for name, records in logs.items()}

        def have_read() -> bool:
            partitions: dict[str, set[tuple[str, int]]] = {}
            for name, records in logs.items():
                partitions.setdefault(name.split("-")[0], set()).update(it[:2] for it in records[counts[name] :])
            return all(len(read) == len(TOPICS) * PARTITIONS for read in partitions.values())

        return wait_for(have_read)

    def finish(self) -> History:
        """Call when the faults have stopped. Every client must then get through."""
        history = self.history
        self._last_round.set()
        wait_for(lambda: not any(thread.is_alive() for thread in self._writers))
        history.stuck += [thread.name for thread in self._writers if thread.is_alive()]
        # The last transaction's markers follow its answer.
        time.sleep(2)
        history.final = self._read_all()

        def laggards() -> list[str]:
            read = {name: set(records) for name, records in history.polled.items()}
            for name, records in history.grouped.items():
                read.setdefault(f"the {name.split('-')[0]} group", set()).update(list(records))
            return [name for name, records in read.items() if not records.issuperset(history.final)]

        wait_for(lambda: not laggards())
        history.stuck += laggards()
        self._done.set()
        for thread in self._readers:
            thread.join(PATIENCE_S)
        return history

    def _read_all(self) -> list[Seen]:
        records, ended = [], set()
        deadline = time.monotonic() + PATIENCE_S
        with closing(self._assigned({"enable.partition.eof": True})) as consumer:
            while len(ended) < len(TOPICS) * PARTITIONS:
                if time.monotonic() > deadline:
                    self.history.stuck.append("the final read")
                    break
                for message in consumer.consume(5000, 0.2):
                    if not (error := message.error()):
                        records.append(_seen(message))
                    elif error.code() == KafkaError._PARTITION_EOF:
                        ended.add((message.topic(), message.partition()))
        return records
