"""A producer and a consumer for each partition, with librdkafka's default settings.

Each client is connected only to the nodes that it needs, so only those can send it elsewhere.
"""

import logging
import threading
import time
from contextlib import closing, suppress

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from .cluster import PATIENCE_S, Cluster

TOPIC, PARTITIONS = "available", 6
# As in docs/guarantees.md.
BOUND_S = 10


class Availability:
    def __init__(self, cluster: Cluster) -> None:
        cluster.ask(f"topic create {TOPIC} --partitions={PARTITIONS}")
        self._settings = {"bootstrap.servers": cluster.bootstrap, "logger": logging.getLogger("availability")}
        # When each kind of step last succeeded, for each partition.
        self._succeeded: dict[tuple[str, int], float] = {}
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []
        self.restart()

    def restart(self) -> None:
        """Replaces the clients, which have connected to more nodes after a fault."""
        self.close()
        self._done.clear()
        self._succeeded = {(step, at): 0.0 for step in ("write", "read", "commit") for at in range(PARTITIONS)}
        self._threads = [
            threading.Thread(target=work, args=(partition,), daemon=True)
            for work in (self._produce, self._consume)
            for partition in range(PARTITIONS)
        ]
        for thread in self._threads:
            thread.start()

    def _produce(self, partition: int) -> None:
        def delivered(error: KafkaError | None, _: Message) -> None:
            if not error:
                self._succeeded["write", partition] = time.monotonic()

        producer = Producer(self._settings | {"enable.idempotence": True})
        while not self._done.wait(0.2):
            producer.produce(TOPIC, b"write", partition=partition, on_delivery=delivered)
            producer.poll(0)
        producer.purge()

    def _consume(self, partition: int) -> None:
        settings = {"group.id": f"available-{partition}", "enable.auto.commit": False}
        with closing(Consumer(self._settings | settings)) as consumer:
            consumer.assign([TopicPartition(TOPIC, partition, OFFSET_BEGINNING)])
            while not self._done.is_set():
                if records := [it for it in consumer.consume(5000, 0.3) if not it.error()]:
                    self._succeeded["read", partition] = time.monotonic()
                    with suppress(KafkaException):
                        consumer.commit(records[-1], asynchronous=False)
                        self._succeeded["commit", partition] = time.monotonic()

    def longest_silence(self) -> tuple[float, str]:
        (step, partition), at = min(self._succeeded.items(), key=lambda it: it[1])
        return time.monotonic() - at, f"{step} of partition {partition}"

    def is_flowing(self) -> bool:
        return self.longest_silence()[0] < 2

    def watch(self, at_least_s: float) -> tuple[float, str]:
        """The longest silence, once this long has passed and all flows, or once the bound is broken."""
        end, worst = time.monotonic() + at_least_s, self.longest_silence()
        while worst[0] < 2 * BOUND_S and (time.monotonic() < end or not self.is_flowing()):
            time.sleep(0.1)
            worst = max(worst, self.longest_silence())
        return worst

    def close(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(PATIENCE_S)
