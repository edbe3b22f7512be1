"""Mixed load on three nodes, with connections, topics and groups coming and going. What they use must stay flat."""

import itertools
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

from .cluster import Cluster, Node

SETTINGS = [
    "log.retention.check.interval.ms=2000",
    "offsets.topic.segment.bytes=20000",
    "transaction.state.log.segment.bytes=20000",
    "log.cleaner.backoff.ms=2000",
    "log.cleaner.delete.retention.ms=10000",
    "producer.id.expiration.ms=60000",
    "producer.id.expiration.check.interval.ms=5000",
    "transactional.id.expiration.ms=60000",
    "transaction.remove.expired.transaction.cleanup.interval.ms=5000",
    "group.initial.rebalance.delay.ms=0",
]
# The last third may be this much above the middle one. The first fills caches and journals.
_GROWTH = 1.1


def _usage(node: Node) -> dict[str, float]:
    assert node.process
    process, disk = Path(f"/proc/{node.process.pid}"), 0
    resident = next(line for line in (process / "status").read_text().splitlines() if line.startswith("VmRSS"))
    with suppress(FileNotFoundError):
        for path in node.data.rglob("*"):
            with suppress(FileNotFoundError):
                disk += path.stat().st_size
    descriptors = len(list((process / "fd").iterdir()))
    return {"memory, MiB": int(resident.split()[1]) / 1024, "descriptors": descriptors, "disk, MiB": disk / 2**20}


def _round(number: int) -> list[str]:
    topic, group = f"brief-{number}", f"group-{number}"
    return [
        f"bench --topic={topic} --partitions=6 --producers=8 --keys=50 --records=400 --transaction-size=10",
        f"consume {topic} --group={group} --max-records=200",
        f"consume {topic} --share-group=shared-{group} --max-records=100",
        f"group delete {group}",
        f"group delete shared-{group}",
        f"topic delete {topic}",
    ]


def soak(cluster: Cluster, seconds: int) -> Iterator[str]:
    """Yields what is wrong."""
    cluster.ask("topic create steady --partitions=8 --set=retention.bytes=4000000 --set=segment.bytes=1000000")
    cluster.ask("topic create table --partitions=2 --set=cleanup.policy=compact --set=segment.bytes=500000")
    lines = ["bench --topic=steady --rate=500", "bench --topic=table --rate=100 --keys=200 --consumers=0"]
    loads = [
        subprocess.Popen(cluster.command(f"{it} --duration={seconds}s"), stdout=subprocess.DEVNULL) for it in lines
    ]
    samples, end = [], time.monotonic() + seconds
    try:
        for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            for line in _round(number):
                done = subprocess.run(cluster.command(line), capture_output=True, text=True, timeout=120, check=False)
                if done.returncode:
                    yield f"{line}: {done.stderr.strip()}"
            samples.append([_usage(node) for node in cluster.nodes])
            time.sleep(2)
        yield from (f"{line} failed" for line, load in zip(lines, loads, strict=True) if load.wait(120))
    finally:
        for load in loads:
            load.kill()

    third = len(samples) // 3
    print(f"{len(samples)} rounds of a topic, two groups and 8 transactional producers; medians of each third:")
    for place, node in enumerate(cluster.nodes):
        for name in samples[0][place]:
            thirds = [median(it[place][name] for it in samples[third * part :][:third]) for part in range(3)]
            print(f"  node {node.number}, {name}: " + ", ".join(f"{figure:.0f}" for figure in thirds))
            if thirds[2] > _GROWTH * thirds[1]:
                yield f"node {node.number}: {name} grew"
