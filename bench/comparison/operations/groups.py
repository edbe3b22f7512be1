"""Rebalances and offset commits, beside Kafka. The clients are in groupload/."""

import json
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..brokers import Server
from ..machine import output_of, progress
from ..setup import TARGET
from .plan import Result, Rig

LOAD = TARGET / "groupload"
_TOPIC = "groups"
_PARTITIONS_PER_COMMIT = 10
# Unmeasured runs of commits, for Kafka's compiler.
_WARM_UP_RUNS = 3


def build() -> None:
    source = Path(__file__).parent / "groupload"
    subprocess.run(["go", "build", "-C", source, "-buildvcs=false", "-o", LOAD, "."], check=True)


def measure(rig: Rig) -> Iterator[Result]:
    scale = rig.scale
    with rig.kafka() as kafka, rig.ringlane.emptied() as ringlane:

        def load(server: Server, flags: str) -> tuple[float, float]:
            """The figure, and the cores that the clients used."""
            command = [str(LOAD), f"-bootstrap={server.address}", f"-topic={_TOPIC}", f"-group={uuid.uuid4()}"]
            report = json.loads(output_of(command + flags.split(), rig.generator_cpus))
            return report["figure"], report["cores"]

        def compare(name: str, unit: str, flags: str, warm_ups: int) -> Result:
            progress(f"{name}: warming up")
            for server in [ringlane] + [kafka] * warm_ups:
                load(server, flags)
            ours, theirs = [], []
            for _ in range(scale.rounds):
                theirs.append(load(kafka, flags))
                ours.append(load(ringlane, flags))
                progress(f"{name}: ringlane {ours[-1][0]:,.2f}, kafka {theirs[-1][0]:,.2f} {unit}")
            note = f"the clients used {ours[-1][1]:.2f} cores against Ringlane and {theirs[-1][1]:.2f} against Kafka"
            return Result(name, unit, [run[0] for run in ours], "Kafka", [run[0] for run in theirs], note)

        for server in (kafka, ringlane):
            rig.run(server, f"topic create {_TOPIC} --partitions={scale.partitions}")
        for protocol in ("classic", "consumer"):
            name = f"{scale.members} members settle over {scale.partitions:,} partitions, {protocol}"
            flags = f"-protocol={protocol} -clients={scale.members} -partitions={scale.partitions} settle"
            yield compare(name, "s", flags, warm_ups=1)
        flags = f"-clients={scale.groups} -partitions={_PARTITIONS_PER_COMMIT} -duration={scale.commit_s}s commit"
        yield compare(f"commits from {scale.groups} groups", "commits/s", flags, _WARM_UP_RUNS)
