"""Two workloads again, with Kafka's own perf-test tools in place of our load generator."""

import re
from collections.abc import Iterator

from ..brokers import TOPIC, Broker
from ..machine import ROOT, output_of, progress
from .plan import Result, Rig

_TOOL = str(ROOT / "tests/kafka/tool")
# Records in a run, their size, and the producer's settings.
_WORKLOADS = {"bulk": (2_000_000, 1024, "batch.size=131072"), "small": (300_000, 200, "batch.size=0 linger.ms=0")}


def measure(rig: Rig) -> Iterator[Result]:
    with rig.kafka() as theirs, rig.ringlane.emptied() as ours:
        brokers = [Broker("kafka", [theirs], rig.binary), Broker("ringlane", [ours], rig.binary)]
        for name, (records, size, settings) in _WORKLOADS.items():
            runs: dict[str, list[float]] = {broker.name: [] for broker in brokers}
            # The first round warms both up.
            for broker in brokers * (rig.scale.rounds + 1):
                with broker.emptied() as server:
                    broker.topic("create", TOPIC, "--partitions=16")
                    line = f"producer-perf-test --bootstrap-server {server.address} --topic {TOPIC} --throughput -1"
                    line += f" --num-records {records * rig.scale.run_s // 3} --record-size {size}"
                    line += f" --command-property {settings}"
                    report = output_of([_TOOL, *line.split()], rig.generator_cpus)
                runs[broker.name].append(float(re.findall(r"([\d.]+) records/sec", report)[-1]))
                progress(f"{name}: {broker.name} {runs[broker.name][-1]:,.0f} records/s")
            yield Result(
                f"{name}, by producer-perf-test", "records/s", runs["ringlane"][1:], "Kafka", runs["kafka"][1:]
            )
