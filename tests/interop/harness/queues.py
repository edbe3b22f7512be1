"""A share group with a topic of its own, and workers that poll and acknowledge when told to."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .clients import Client, each_client
from .records import Record
from .waiting import wait_for
from .wire import Wire

each_share_client = each_client("java", "confluent-kafka")

Settings = dict[str, Any]


@dataclass(frozen=True)
class Delivery:
    record: Record
    count: int


def deliveries(polled: Sequence[Delivery]) -> list[tuple[int | None, int]]:
    """Each offset, with the number of its delivery."""
    return [(each.record.offset, each.count) for each in polled]


class Worker:
    def __init__(self, client: Client, topics: list[str], settings: Settings) -> None:
        self._client, self._id = client, uuid.uuid4().hex
        self._polled: list[Delivery] = []
        self._is_open = True
        client.share_open(consumer=self._id, topics=topics, settings=settings)

    def poll(self, timeout_ms: int = 100) -> list[Delivery]:
        found = self._client.share_poll(consumer=self._id, timeout_ms=timeout_ms)
        self._polled = [Delivery(count=each.pop("delivery"), record=Record.from_json(each)) for each in found]
        return self._polled

    def take(self) -> list[Delivery]:
        """Polls until there is something."""
        return wait_for(self.poll, f"{self._client.name} to be given records")

    def acknowledge(self, *verdicts: str | None) -> None:
        """One for each record of the last poll, or one for all. Returns once the broker has confirmed them."""
        each = verdicts * len(self._polled) if len(verdicts) == 1 else verdicts
        self._client.share_acknowledge(consumer=self._id, verdicts=each)

    def drain(self, count: int, verdict: Callable[[Delivery], str] = lambda _: "accept") -> list[Delivery]:
        """Acknowledges deliveries until there have been this many."""
        seen: list[Delivery] = []
        while len(seen) < count:
            seen += self.take()
            self.acknowledge(*map(verdict, self._polled))
        return seen

    def assert_idle(self, seconds: float = 1.0) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self.poll() == []

    def close(self) -> None:
        if self._is_open and self._client.driver.alive:
            self._client.share_close(consumer=self._id)
        self._is_open = False


class Queue:
    """Its group starts at the topic's first record."""

    def __init__(self, wire: Wire, connect: Callable[[str], Client], name: str) -> None:
        self.name = name
        self.topic = wire.create_topic(name)
        self._wire, self._connect = wire, connect
        self._workers: list[Worker] = []
        self.configure({"share.auto.offset.reset": "earliest"})

    def configure(self, settings: Settings) -> None:
        self._wire.set_configs("group", self.name, settings)

    def add_dead_letter_topic(self, copies: bool = True) -> str:
        topic = self._wire.create_topic(f"dlq.{self.name}", configs={"errors.deadletterqueue.group.enable": "true"})
        copies_text = str(copies).lower()
        self.configure(
            {"errors.deadletterqueue.topic.name": topic, "errors.deadletterqueue.copy.record.enable": copies_text}
        )
        return topic

    def worker(self, client: Client, settings: Settings | None = None, topics: list[str] | None = None) -> Worker:
        """It acknowledges explicitly, unless the settings say otherwise."""
        usual = {"group.id": self.name, "share.acknowledgement.mode": "explicit", "fetch.max.wait.ms": 100}
        self._workers.append(Worker(client, topics or [self.topic], usual | (settings or {})))
        return self._workers[-1]

    def administer(self, op: str, **arguments: Any) -> Any:
        return self._connect("java").call(f"share_{op}", group=self.name, topic=self.topic, **arguments)

    def position(self) -> list[int] | None:
        """The start offset and the lag of partition 0."""
        return self.administer("offsets").get("0")

    def lag(self) -> int | None:
        """Kafka keeps this up to date, but not always the start offset."""
        return (position := self.position()) and position[1]

    def wait_until_empty(self) -> None:
        wait_for(lambda: self.administer("describe")["state"] == "Empty", "the group to be empty")

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
