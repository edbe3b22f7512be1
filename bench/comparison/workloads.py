"""What is measured, for how long, and how much of the disk it may take."""

from dataclasses import dataclass, replace
from enum import Enum

GB = 10**9
# The most that one run may leave in its directory.
RUN_LIMIT_BYTES = 8 * GB
# The rest of the limit is for journals, indexes and preallocated space.
_RECORDS_LIMIT_BYTES = 7 * GB
# The most that one run may leave in memory.
TMPFS_LIMIT_BYTES = 3 * GB
# A batch header of 61 bytes, a record's own header and a key: the worst case, one record to a batch.
_RECORD_OVERHEAD_BYTES = 100


class Measure(Enum):
    BYTES = "bytes/s"
    RECORDS = "records/s"
    DRAINED = "bytes/s drained"
    READ = "bytes/s read"
    TRANSACTIONS = "transactions/s"
    P99 = "p99 end to end, us"
    VISIBLE = "p99 from commit to visible, us"

    @property
    def is_latency(self) -> bool:
        return self in (Measure.P99, Measure.VISIBLE)


def format_figure(measure: Measure, figure: float) -> str:
    match measure:
        case Measure.BYTES | Measure.DRAINED | Measure.READ:
            return f"{figure / 1e6:,.0f} MB/s"
        case Measure.RECORDS:
            return f"{figure:,.0f} records/s"
        case Measure.TRANSACTIONS:
            return f"{figure:,.0f} transactions/s"
        case Measure.P99 | Measure.VISIBLE:
            return f"{figure / 1e3:,.2f} ms p99"


@dataclass(frozen=True)
class Workload:
    name: str
    measure: Measure
    partitions: int
    producers: int
    record_bytes: int
    batch_bytes: int
    keys: int | None = None
    consumers: int = 2
    groups: int = 1
    tls: bool = False
    # With more than one, on that many nodes.
    replicas: int = 1
    transaction_size: int | None = None
    # Open loop, at half of what Kafka reaches in that workload.
    paced_by: "Workload | None" = None
    # Open loop, at this many records a second.
    rate: int | None = None
    # Runs on another topic meanwhile, at half of the disk's rate.
    beside: "Workload | None" = None
    on_tmpfs: bool = False

    def flags(self) -> list[str]:
        """Its options for `ringlane bench`."""
        values = {
            "partitions": self.partitions,
            "producers": self.producers,
            "consumers": self.consumers,
            "groups": self.groups if self.groups > 1 else None,
            "record-size": self.record_bytes,
            "batch-size": self.batch_bytes,
            "keys": self.keys,
            "transaction-size": self.transaction_size,
        }
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    @property
    def most_records(self) -> int:
        """How many fit in one run."""
        limit = TMPFS_LIMIT_BYTES if self.on_tmpfs else _RECORDS_LIMIT_BYTES
        return limit // (self.record_bytes + _RECORD_OVERHEAD_BYTES) // self.replicas


BULK = Workload("bulk", Measure.BYTES, partitions=16, producers=4, record_bytes=1024, batch_bytes=128 * 1024)
REPLICATED = replace(BULK, name="replicated", replicas=3)
TRANSACTIONS = Workload(
    "transactions",
    Measure.TRANSACTIONS,
    partitions=16,
    producers=32,
    record_bytes=200,
    batch_bytes=1200,
    transaction_size=10,
)
SMALL = Workload("small", Measure.RECORDS, partitions=16, producers=64, record_bytes=200, batch_bytes=200)
KEYED = Workload("keyed", Measure.BYTES, partitions=200, producers=50, record_bytes=1024, batch_bytes=16384, keys=10**6)
LONE = Workload(
    "lone", Measure.P99, partitions=16, producers=1, consumers=1, record_bytes=1024, batch_bytes=1024, rate=1000
)
# One partition gets every record, and the consumer's fetches wait for all.
WIDE = replace(LONE, name="wide idle fetch", partitions=256, keys=1)
WORKLOADS = (
    LONE,
    BULK,
    SMALL,
    KEYED,
    replace(BULK, name="latency-low", measure=Measure.P99, rate=10**7 // BULK.record_bytes),
    replace(BULK, name="latency", measure=Measure.P99, rate=5 * 10**7 // BULK.record_bytes),
    replace(LONE, name="neighbour", beside=BULK),
    replace(BULK, name="backlog", measure=Measure.DRAINED),
    replace(BULK, name="fan-out", measure=Measure.READ, consumers=1, groups=8),
    replace(BULK, name="bulk-tmpfs", on_tmpfs=True),
    replace(KEYED, name="keyed-tmpfs", on_tmpfs=True),
    REPLICATED,
)
# Run only when they are named.
EXTRAS = (
    replace(BULK, name="tls", tls=True),
    TRANSACTIONS,
    replace(TRANSACTIONS, name="visibility", measure=Measure.VISIBLE, paced_by=TRANSACTIONS),
    replace(REPLICATED, name="replicated-latency", measure=Measure.P99, paced_by=REPLICATED),
)


@dataclass(frozen=True)
class Effort:
    rounds: int
    run_s: float
    # Seconds of load that Kafka gets before each workload, for its compiler.
    warm_up_s: float
    backlog_bytes: int
    # Runs of Kafka with flush.messages=1.
    flushing_rounds: int
    # A run that is measured in bytes written is at least this multiple of the kernel's threshold for dirty pages.
    dirty_thresholds: float
    fio_bytes: int


QUICK = Effort(
    rounds=3, run_s=3, warm_up_s=10, backlog_bytes=2 * GB, flushing_rounds=0, dirty_thresholds=0, fio_bytes=GB
)
FULL = Effort(
    rounds=5, run_s=10, warm_up_s=30, backlog_bytes=5 * GB, flushing_rounds=1, dirty_thresholds=1.05, fio_bytes=2 * GB
)
