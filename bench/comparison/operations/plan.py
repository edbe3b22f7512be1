"""How much is measured, with what, and the form of a result."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ..brokers import Ringlane, Server, kafka_node
from ..machine import Cores, output_of
from ..workloads import GB

# A record to a request, which gives each request's fixed costs their largest share.
SMALL = "bench --partitions=16 --producers=64 --consumers=0 --record-size=200 --batch-size=200"
STEADY = "bench --partitions=16 --consumers=0 --record-size=1024 --rate=5000 --warmup=1s"


@dataclass(frozen=True)
class Scale:
    rounds: int
    members: int
    partitions: int
    groups: int
    commit_s: int
    run_s: int
    minute_s: int
    share_consumers: tuple[int, ...]
    waiting_records: int
    queue_s: int
    cleaned_bytes: int
    quiet_s: int
    stored_bytes: tuple[int, int]
    uploaded_bytes: int
    drained_bytes: int
    # A replaced node's local data, and the smaller of the two tiers.
    replaced_bytes: int
    tiered_segments: int

    @property
    def most_bytes(self) -> int:
        """The largest directory, with its journals and the writes that precede each kill."""
        return self.stored_bytes[1] * 11 // 10 + GB


FULL = Scale(
    rounds=3,
    members=200,
    partitions=2000,
    groups=100,
    commit_s=5,
    run_s=3,
    minute_s=60,
    share_consumers=(1, 8, 64),
    waiting_records=10_000_000,
    queue_s=5,
    cleaned_bytes=5 * GB,
    quiet_s=10,
    stored_bytes=(GB, 10 * GB),
    uploaded_bytes=4 * GB,
    drained_bytes=2 * GB,
    replaced_bytes=GB // 2,
    tiered_segments=1_000_000,
)
QUICK = Scale(
    rounds=1,
    members=10,
    partitions=100,
    groups=5,
    commit_s=1,
    run_s=1,
    minute_s=1,
    share_consumers=(2,),
    waiting_records=1_000_000,
    queue_s=1,
    cleaned_bytes=GB // 10,
    quiet_s=2,
    stored_bytes=(GB // 50, GB // 5),
    uploaded_bytes=GB // 2,
    drained_bytes=GB // 10,
    replaced_bytes=GB // 50,
    tiered_segments=5000,
)


@dataclass(frozen=True)
class Rig:
    scale: Scale
    ringlane: Ringlane
    binary: Path
    parent: Path
    cores: Cores

    @property
    def generator_cpus(self) -> list[int]:
        return self.cores.generator

    def kafka(self) -> AbstractContextManager[Server]:
        return kafka_node(self.parent, self.cores.broker)

    def command(self, server: Server, line: str) -> list[str]:
        """A `ringlane` command for the server, from words without spaces."""
        return [str(self.binary), *line.split(), "--json", f"--bootstrap={server.address}"]

    def run(self, server: Server, line: str) -> str:
        return output_of(self.command(server, line), self.generator_cpus)


@dataclass(frozen=True)
class Result:
    """Ringlane's figure beside the one that it is judged by."""

    name: str
    unit: str
    runs: list[float]
    baseline: str
    baseline_runs: list[float]
    note: str = ""

    @property
    def ratio(self) -> float | None:
        baseline = median(self.baseline_runs)
        return median(self.runs) / baseline if baseline else None
