"""The loads. Each runs on new brokers, with the same flags at both sizes unless it says otherwise."""

import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..brokers import Ringlane, Server
from ..clusters import ringlane_cluster
from ..machine import ComparisonError, output_of, record_files, wait_for
from ..operations.groups import LOAD
from . import wire
from .meter import Cost, warm_memory

TOPIC = "growth"
_PARTITIONS_PER_REQUEST = 10_000
_CLIENTS = 64
# A limit, of which a broker takes only what it needs. It must allow 200,000 partitions.
_AMPLE_MIB = 10 * 1024
_LITTLE_MIB = 64


@dataclass(frozen=True)
class Rig:
    ringlane: Ringlane
    generator_cpus: list[int]

    def run(self, server: Server, line: str) -> str:
        command = [str(self.ringlane.binary), *line.split(), "--json", f"--bootstrap={server.address}"]
        return output_of(command, self.generator_cpus)

    @contextmanager
    def ample(self) -> Iterator[Server]:
        with (
            self.ringlane.directory() as directory,
            self.ringlane.serving(directory, flags=("--shards=2",), memory_mib=_AMPLE_MIB) as server,
        ):
            yield server

    def cost_of(self, load: Callable[[Server], None]) -> Cost:
        with self.ample() as server:
            warm_memory()
            idle = Cost.idle([server])
            load(server)
            return Cost.of([server]) - idle

    def cost_after(self, fill: Callable[[Server], None], load: Callable[[Server], None]) -> Cost:
        """With little memory, and restarted between the two, so that nothing of `fill` is counted or cached."""
        setting, flags = "log.cleaner.backoff.ms=100", ("--shards=1",)
        with self.ringlane.directory() as directory:
            with self.ringlane.serving(directory, setting, flags=flags, memory_mib=_LITTLE_MIB) as server:
                idle = Cost.idle([server])
                fill(server)
            with self.ringlane.serving(directory, setting, flags=flags, memory_mib=_LITTLE_MIB) as server:
                load(server)
                return Cost.of([server]) - idle


def _slices(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _wait_for_segments(server: Server, is_right: Callable[[int], bool], what: str) -> None:
    wait_for(lambda: is_right(len(record_files(server.directory))), what, patience_s=300, interval_s=0.5)


def create_large_topic(connection: wire.Connection, count: int) -> None:
    connection.call(wire.create_topics([TOPIC], min(count, _PARTITIONS_PER_REQUEST), {}))
    for present in range(_PARTITIONS_PER_REQUEST, count, _PARTITIONS_PER_REQUEST):
        connection.call(wire.create_partitions(TOPIC, min(count, present + _PARTITIONS_PER_REQUEST)))


def partitions(rig: Rig, count: int) -> Cost:
    """One topic grows to that many, and each takes a record."""

    def load(server: Server) -> None:
        with wire.connections(server, 1) as (connection,):
            create_large_topic(connection, count)
            for start in range(0, count, 1000):
                connection.call(wire.produce([TOPIC], range(start, min(count, start + 1000)), wire.batch(100)))

    return rig.cost_of(load)


def topics(rig: Rig, count: int) -> Cost:
    """All are made with a setting, ten to a request. Each takes a record, and then all are deleted."""

    def load(server: Server) -> None:
        tens, records = _slices([f"{TOPIC}-{number}" for number in range(count)], 10), wire.batch(100)
        with wire.connections(server, 1) as pool:
            wire.call_all(pool, [wire.create_topics(names, 1, {"retention.ms": 3_600_000}) for names in tens])
            wire.call_all(pool, [wire.produce(names, range(1), records) for names in tens])
            wire.call_all(pool, [wire.delete_topics(names) for names in tens])
        _wait_for_segments(server, lambda found: found == 0, "the topics' files to be deleted")

    return rig.cost_of(load)


def groups(rig: Rig, count: int) -> Cost:
    """Each commits ten offsets, and is abandoned."""

    def load(server: Server) -> None:
        with wire.connections(server, _CLIENTS) as pool:
            pool[0].call(wire.create_topics([TOPIC], 10, {}))
            pool[0].call(wire.find_coordinator(TOPIC, is_transactional=False))
            wire.call_all(pool, [wire.commit_offsets(f"{TOPIC}-{number}", TOPIC, 10) for number in range(count)])

    return rig.cost_of(load)


def producers(rig: Rig, count: int) -> Cost:
    """Each has its own transactional id, and commits or aborts one record."""

    def load(server: Server) -> None:
        rig.run(server, f"topic create {TOPIC} --partitions=8")
        flags = f"-bootstrap={server.address} -topic={TOPIC} -group={TOPIC} -partitions=8 -clients={_CLIENTS}"
        output_of([str(LOAD), *flags.split(), f"-lives={count}", "producers"], rig.generator_cpus)

    return rig.cost_of(load)


def keys(rig: Rig, count: int) -> Cost:
    """Compaction of one partition in which each key has two records."""

    def fill(server: Server) -> None:
        rig.run(server, f"topic create {TOPIC} --partitions=1 --set=segment.bytes={8 << 20}")
        command = [str(rig.ringlane.binary), "produce", TOPIC, "--key-separator=:", f"--bootstrap={server.address}"]
        lines = b"".join(b"%d:value\n" % key for key in range(count))
        subprocess.run(command, input=2 * lines, check=True, capture_output=True)

    def load(server: Server) -> None:
        goal_bytes = 0.52 * server.metric("ringlane_stored_bytes")
        rig.run(server, f"topic alter {TOPIC} --set=cleanup.policy=compact --set=max.compaction.lag.ms=1")
        wait_for(lambda: server.metric("ringlane_stored_bytes") < goal_bytes, "compaction", 600, interval_s=0.2)

    return rig.cost_after(fill, load)


def aborts(rig: Rig, count: int) -> Cost:
    """A partition of aborted transactions is read twenty times with read_committed."""
    clients = 50

    def fill(server: Server) -> None:
        with wire.connections(server, clients) as pool:
            pool[0].call(wire.create_topics([TOPIC], 1, {}))
            writers = [wire.init_producer(pool[0], f"{TOPIC}-{number}") for number in range(clients)]
            for sequence in range(count // clients):
                wire.call_all(pool, [wire.add_partition(it, TOPIC) for it in writers])
                wire.call_all(
                    pool, [wire.produce([TOPIC], range(1), wire.batch(100, it, sequence), it) for it in writers]
                )
                wire.call_all(pool, [wire.abort(it) for it in writers])
            # A transaction can begin only once the last one's marker is written.
            wire.call_all(pool, [wire.add_partition(it, TOPIC) for it in writers])

    def load(server: Server) -> None:
        with wire.connections(server, 1) as (connection,):
            for _ in range(20):
                if (found := wire.read_committed(connection, TOPIC, 16 << 10)) != count:
                    raise ComparisonError(f"a consumer was told of {found} aborts, not {count}")

    return rig.cost_after(fill, load)


def segments(rig: Rig, count: int) -> Cost:
    """One partition rolls that many, is read, and is deleted."""

    def load(server: Server) -> None:
        with wire.connections(server, _CLIENTS) as pool:
            pool[0].call(wire.create_topics([TOPIC], 1, {"segment.bytes": 1024}))
            wire.call_all(pool, count * [wire.produce([TOPIC], range(1), wire.batch(900))])
            _wait_for_segments(server, lambda found: found >= count - 1, "the segments to be written")
            wire.read_committed(pool[0], TOPIC, 16 << 10)
            pool[0].call(wire.delete_topics([TOPIC]))
        _wait_for_segments(server, lambda found: found == 0, "the segments to be deleted")

    return rig.cost_of(load)


def connections(rig: Rig, count: int) -> Cost:
    """All are open at once, and each asks for an offset fifty times."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def load(server: Server) -> None:
        rig.run(server, f"topic create {TOPIC} --partitions=1")
        with wire.connections(server, count) as pool:
            for _ in range(50):
                wire.call_all(pool, count * [wire.list_offset(TOPIC)])

    return rig.cost_of(load)


def shards(rig: Rig, count: int) -> Cost:
    """On each of three nodes. Each shard brings 64 MiB, 24 replicated partitions, a producer and its records."""
    with ringlane_cluster(rig.ringlane, ("--shards=1",), _LITTLE_MIB) as nodes:
        idle = Cost.idle(nodes)
    with ringlane_cluster(rig.ringlane, (f"--shards={count}",), _LITTLE_MIB * count) as nodes:
        load = f"--partitions={24 * count} --producers={count} --records={100_000 * count} --record-size=100"
        rig.run(nodes[0], f"bench {load} --timeout=2m")
        return Cost.of(nodes) - idle


# Each with its smaller size.
DIMENSIONS: dict[str, tuple[Callable[[Rig, int], Cost], int]] = {
    "partitions": (partitions, 20_000),
    "topics": (topics, 10_000),
    "groups": (groups, 20_000),
    "producers": (producers, 10_000),
    "keys": (keys, 300_000),
    "aborts": (aborts, 15_000),
    "segments": (segments, 2_000),
    "connections": (connections, 1_000),
    "shards": (shards, 3),
}
