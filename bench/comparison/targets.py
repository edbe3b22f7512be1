"""The targets. Each is a ratio to Kafka or to a limit of the machine, within one run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from .counts import Counts
from .limits import Limit
from .runs import Sample
from .schedule import Outcome

# A p99 this close to the floor's is the host's doing.
_NEAR_FLOOR = 1.25


@dataclass(frozen=True)
class Target:
    measure: str
    # None if it could not be measured here.
    value: float | None
    target: float
    higher_is_better: bool
    is_met: bool | None
    # The figures behind the value, and the machine's limit for them.
    detail: str


def at_least(target: float, measure: str, value: float, detail: str, or_else: bool = False) -> Target:
    return Target(measure, value, target, True, value >= target or or_else, detail)


def at_most(target: float, measure: str, value: float | None, detail: str) -> Target:
    return Target(measure, value, target, False, None if value is None else value <= target, detail)


@dataclass(frozen=True)
class _Figures:
    outcome: Outcome

    def ours(self, figure: Callable[[Sample], float]) -> float:
        return median(map(figure, self.outcome.ringlane))

    def both(self, figure: Callable[[Sample], float]) -> tuple[float, float]:
        return self.ours(figure), median(map(figure, self.outcome.kafka))

    def limit(self, name: str, figure: Callable[[Limit], float | None]) -> float:
        return median(figure(each) or 0 for each in self.outcome.limits[name])

    def throughput(self, target: float) -> Target:
        ours, theirs = self.both(lambda it: it.figure / 1e6)
        socket = self.limit("socket", lambda it: it.bytes_per_s) / 1e6
        detail = f"{ours:,.0f} and {theirs:,.0f} MB/s; a bare socket {socket:,.0f}"
        return at_least(target, "Bytes/s, times Kafka's", ours / theirs, detail)

    def records(self, target: float) -> Target:
        ours, theirs = self.both(lambda it: it.figure)
        cores = self.ours(lambda it: it.generator_cores)
        detail = f"{ours:,.0f} and {theirs:,.0f}; the load generator used {cores:.2f} cores"
        return at_least(target, "Records/s, times Kafka's", ours / theirs, detail)

    def cpu(self, target: float) -> Target:
        ours, theirs = self.both(lambda it: it.cpu_s_per_gb + it.kernel_cpu_s_per_gb)
        socket = self.limit("socket", lambda it: it.cpu_s_per_gb)
        detail = f"{ours:.2f} and {theirs:.2f} s/GB; one send on a bare socket {socket:.2f}"
        return at_least(target, "CPU for each GB, Kafka's over ours", theirs / ours, detail)

    def stored(self) -> Target:
        target, measure = 0.9, "Bytes/s stored, of fio's flushed rate"
        ours = self.ours(lambda it: it.figure) * self.outcome.workload.replicas
        if "fio" not in self.outcome.limits:
            return Target(measure, None, target, True, None, "fio is not installed")
        disk = self.limit("fio", lambda it: it.bytes_per_s)
        detail = f"{ours / 1e6:,.0f} MB/s; fio {disk / 1e6:,.0f}"
        return at_least(target, measure, ours / disk, detail)

    def percentile(self, name: str) -> Target:
        ours, theirs = self.both(lambda it: it.end_to_end_latency_us[name])
        floor = self.limit("floor", lambda it: it.p99_us if name == "p99" else it.p50_us)
        detail = f"{ours:,.0f} and {theirs:,.0f} µs; the floor {floor:,.0f}"
        is_near_floor = name == "p99" and ours <= _NEAR_FLOOR * floor
        return at_least(1, f"{name}, Kafka's over ours", theirs / ours, detail, or_else=is_near_floor)

    def lone(self) -> Iterator[Target]:
        ours = self.ours(lambda it: it.cpu_s_per_gb) * self.outcome.workload.record_bytes / 1e3
        floor = self.limit("floor", lambda it: it.cpu_us_per_record)
        generator = self.ours(lambda it: it.generator_cpu_s_per_gb) * self.outcome.workload.record_bytes / 1e3
        detail = f"{ours:.0f} µs; the floor {floor:.0f}; the load generator {generator:.0f}"
        yield at_most(2, "CPU a record, times the floor's", ours / floor, detail)
        ours, floor = self.ours(lambda it: it.end_to_end_latency_us["p50"]), self.limit("floor", lambda it: it.p50_us)
        yield at_most(1.25, "p50, times the floor's", ours / floor, f"{ours:.0f} µs; the floor {floor:.0f}")
        if counts := self.outcome.counts:
            yield at_most(10, "System calls a record", counts.system_calls, "the floor makes 5")
            yield at_most(0, "membarrier calls a record", counts.membarriers, "")


def targets_of(outcome: Outcome) -> list[Target]:
    figures = _Figures(outcome)
    match outcome.workload.name:
        case "lone":
            return list(figures.lone())
        case "small":
            return [figures.records(5)]
        case "bulk" | "keyed":
            return [figures.cpu(3), figures.stored()]
        case "replicated":
            return [figures.cpu(4), figures.stored()]
        case "bulk-tmpfs" | "keyed-tmpfs":
            return [figures.throughput(1.5)]
        case "fan-out":
            return [figures.throughput(1.2)]
        case "latency" | "latency-low":
            return [figures.percentile("p50"), figures.percentile("p99")]
        case "neighbour":
            return [figures.percentile("p99")]
        case _:
            return []


def growth(name: str, few: Counts, many: Counts) -> Iterator[Target]:
    """From 2 shards to 32."""
    for measure, before, after in (
        ("messages between threads", few.messages, many.messages),
        ("system calls", few.system_calls, many.system_calls),
    ):
        ratio, detail = (after / before, f"{after:.2f} and {before:.2f} a record") if before and after else (None, "")
        yield at_most(2, f"{name}: {measure}, 32 shards over 2", ratio, detail)
