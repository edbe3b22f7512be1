"""Share groups: acknowledged records a second beside Kafka, the cost of key order, and memory under a backlog."""

import json
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from .. import machine
from ..brokers import Server
from ..machine import ROOT, ComparisonError, output_of, progress
from ..setup import TARGET
from .plan import Result, Rig

_CLASSES = TARGET / "queueload"
_RECORD_BYTES = 100
_KEYS = 1000
# Java's default batch size.
_FILL = f"bench --partitions=1 --consumers=0 --record-size={_RECORD_BYTES} --batch-size=16384 --keys={_KEYS}"


def _jars() -> str:
    return subprocess.check_output([ROOT / "tests/kafka/fetch"], text=True).strip() + "/*"


def build() -> None:
    source = Path(__file__).parent / "QueueLoad.java"
    options = ["-Xlint:all,-path", "-Werror", "-proc:none"]
    subprocess.run(["javac", *options, "-cp", _jars(), "-d", str(_CLASSES), str(source)], check=True)


def fill(rig: Rig, server: Server, records: int) -> None:
    rig.run(server, f"{_FILL} --topic=jobs-{records} --records={records}")


def work(rig: Rig, server: Server, records: int, consumers: int, ordered: bool = False) -> float:
    """The records a second of a new group."""
    group = str(uuid.uuid4())
    settings = "--set=share.auto.offset.reset=earliest" + " --set=share.ordering=key" * ordered
    rig.run(server, f"group alter {group} {settings}")
    java = ["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{_CLASSES}:{_jars()}"]
    arguments = [server.address, f"jobs-{records}", group, consumers, records, *[1000 * rig.scale.queue_s] * 2]
    report = json.loads(output_of([*java, "QueueLoad", *map(str, arguments)], rig.generator_cpus))
    if report["delivered_again"] or not report["rate"]:
        raise ComparisonError(f"{consumers} share consumers of {server.address} did not run smoothly: {report}")
    return float(report["rate"])


def measure(rig: Rig) -> Iterator[Result]:
    records = rig.scale.waiting_records
    with rig.kafka() as kafka, rig.ringlane.emptied() as ringlane:
        for server in (kafka, ringlane):
            fill(rig, server, records)
        progress("queues: warming Kafka up")
        for _ in range(rig.scale.rounds):
            work(rig, kafka, records, consumers=8)
        for consumers in rig.scale.share_consumers:
            name = f"{consumers} share consumer{'s' * (consumers > 1)} on one partition"
            theirs, ours, ordered = [], [], []
            for _ in range(rig.scale.rounds):
                theirs.append(work(rig, kafka, records, consumers))
                ours.append(work(rig, ringlane, records, consumers))
                ordered.append(work(rig, ringlane, records, consumers, ordered=True))
                progress(f"{name}: ringlane {ours[-1]:,.0f}, by key {ordered[-1]:,.0f}, kafka {theirs[-1]:,.0f}")
            yield Result(name, "records/s", ours, "Kafka", theirs)
            yield Result(f"{name}, in order of {_KEYS:,} keys", "records/s", ordered, "unordered", ours)
    yield _memory(rig)


def _memory(rig: Rig) -> Result:
    """The broker is restarted after the filling, so that its cache of recent records is empty."""
    few, many = rig.scale.waiting_records // 100, rig.scale.waiting_records
    peaks = []
    for records in (few, many):
        with rig.ringlane.directory() as directory:
            with rig.ringlane.serving(directory) as server:
                fill(rig, server, records)
            with rig.ringlane.serving(directory) as server:
                machine.reset_peak_memory(server.pid)
                work(rig, server, records, consumers=8, ordered=True)
                peaks.append([machine.peak_memory_bytes(server.pid) / 2**20])
    return Result(f"peak memory with {many:,} waiting, in key order", "MiB", peaks[1], f"{few:,} waiting", peaks[0])
