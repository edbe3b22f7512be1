"""What clients saw, and the anomalies in it. The kinds are those that Jepsen's Kafka tests look for."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

Fate = Literal["committed", "aborted", "unknown"]
# librdkafka takes a batch in doubt for stored once a later one is, and then does not learn where.
NO_OFFSET = -1


class Seen(NamedTuple):
    topic: str
    partition: int
    offset: int
    # "WRITER NUMBER", and in a transaction "WRITER NUMBER TRANSACTION". A writer's numbers grow.
    value: str


@dataclass
class History:
    # Every value that was handed to a producer.
    attempted: set[str] = field(default_factory=set)
    acknowledged: list[Seen] = field(default_factory=list)
    # By transaction: its fate, and its values.
    transactions: dict[str, tuple[Fate, list[str]]] = field(default_factory=dict)
    # By consumer, in order. Those in `grouped` may be given a partition again from an earlier offset.
    polled: dict[str, list[Seen]] = field(default_factory=dict)
    grouped: dict[str, list[Seen]] = field(default_factory=dict)
    # A read of everything that is committed, once the faults have stopped.
    final: list[Seen] = field(default_factory=list)
    # Clients that did not get on again by then.
    stuck: list[str] = field(default_factory=list)


def _by_partition(records: list[Seen]) -> dict[tuple[str, int], list[Seen]]:
    partitions = defaultdict(list)
    for record in records:
        partitions[record.topic, record.partition].append(record)
    return partitions


def _transaction_of(value: str) -> str | None:
    return value.split()[2] if value.count(" ") == 2 else None


def anomalies(history: History) -> Iterator[tuple[str, object]]:
    final, values = set(history.final), Counter(record.value for record in history.final)
    read = [record for records in [*history.polled.values(), *history.grouped.values()] for record in records]

    at_offset: dict[tuple[str, int, int], str] = {}
    for record in [*history.final, *(it for it in history.acknowledged if it.offset != NO_OFFSET), *read]:
        if at_offset.setdefault(record[:3], record.value) != record.value:
            yield "offsets disagree", (record, at_offset[record[:3]])
    yield from (("doubled", value) for value, count in values.items() if count > 1)
    yield from (("never written", value) for value in values if value not in history.attempted)
    stored = final | {record._replace(offset=NO_OFFSET) for record in final}
    yield from (("lost", it) for it in history.acknowledged if it not in stored and not _transaction_of(it.value))
    yield from (("read, then vanished", record) for record in read if record not in final)

    for name, (fate, written) in history.transactions.items():
        shown = sum(value in values for value in written)
        if fate == "aborted" and shown:
            yield "aborted read", name
        elif fate == "committed" and not shown:
            yield "lost", name
        elif 0 < shown < len(written):
            yield "half a transaction", name

    logs = _by_partition(history.final)
    for log in logs.values():
        latest: dict[str, int] = {}
        for record in log:
            writer, number = record.value.split()[:2]
            if int(number) < latest.get(writer, 0):
                yield "reordered", record
            latest[writer] = int(number)
    place = {record: index for log in logs.values() for index, record in enumerate(log)}
    for name, records in history.polled.items():
        for polls in _by_partition([record for record in records if record in place]).values():
            for before, after in pairwise([-1, *(place[record] for record in polls)]):
                if after != before + 1:
                    yield "skipped" if after > before else "went back", (name, logs[polls[0][:2]][after])
    yield from (("stuck", name) for name in history.stuck)
