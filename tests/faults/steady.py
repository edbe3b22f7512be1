"""One librdkafka producer that writes at a steady rate, and gives up on a write as an application would."""

import logging
import threading
from contextlib import closing
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Message, Producer, TopicPartition

from .cluster import wait_for

TOPIC = "steady"
PARTITIONS = 6
_WRITE_TIMEOUT_S = 10


class SteadyWriter:
    def __init__(self, settings: dict[str, str]) -> None:
        self._settings: dict[str, Any] = settings | {"logger": logging.getLogger("clients")}
        self._failures: list[str] = []
        self._sent, self._acknowledged, self._slowest_s = 0, 0, 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def _delivered(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._failures.append(str(error))
        else:
            self._acknowledged += 1
            self._slowest_s = max(self._slowest_s, message.latency() or 0)

    def _write(self) -> None:
        producer = Producer(
            self._settings | {"enable.idempotence": True, "message.timeout.ms": _WRITE_TIMEOUT_S * 1000}
        )
        while not self._done.wait(0.01):
            producer.produce(TOPIC, str(self._sent), partition=self._sent % PARTITIONS, on_delivery=self._delivered)
            self._sent += 1
            producer.poll(0)
        producer.flush(2 * _WRITE_TIMEOUT_S)

    def wait_for_progress(self) -> None:
        goal = self._acknowledged + 10 * PARTITIONS
        assert wait_for(lambda: self._acknowledged >= goal or self._failures), "no write is acknowledged"

    def finish(self) -> str:
        """Asserts that every write was acknowledged, and is stored once. Returns a summary."""
        self.wait_for_progress()
        self._done.set()
        self._thread.join()
        assert self._acknowledged == self._sent, (
            f"{self._sent - self._acknowledged} writes failed: {self._failures[:1]}"
        )
        found: list[int] = []
        with closing(Consumer(self._settings | {"group.id": "none", "enable.auto.commit": False})) as consumer:
            consumer.assign([TopicPartition(TOPIC, index, OFFSET_BEGINNING) for index in range(PARTITIONS)])

            def has_read_all() -> bool:
                found.extend(int(it.value() or b"") for it in consumer.consume(100_000, 0.5) if not it.error())
                return len(found) >= self._sent

            wait_for(has_read_all)
        assert sorted(found) == list(range(self._sent)), "the records that are read are not those that were written"
        return f"none of {self._sent} writes failed, and the slowest took {self._slowest_s:.1f} s"
