"""Turns runs into medians and ratios, as a Markdown table or as JSON."""

import json
from dataclasses import asdict, dataclass
from statistics import median

from .limits import Limit
from .machine import dirty_threshold_bytes
from .runs import Sample
from .schedule import Outcome
from .targets import Target, targets_of
from .workloads import Measure, format_figure

# The generator has half of the cores, to itself or as its fair share. Near all of that, it may be the limit.
_GENERATOR_SHARE_LIMIT = 0.45
# An open-loop run that falls this far short of its rate measures a growing queue.
_KEPT_UP = 0.95


@dataclass(frozen=True)
class Summary:
    median: float
    # The highest run less the lowest, over the median.
    spread: float
    runs: list[float]
    cpu_s_per_gb: float
    kernel_cpu_s_per_gb: float
    peak_memory_bytes: int
    generator_cpu_s_per_gb: float
    generator_may_be_the_limit: bool
    fell_behind: bool
    wrote_past_dirty_threshold: bool
    # The median of each percentile.
    end_to_end_latency_us: dict[str, float]

    @classmethod
    def of(cls, samples: list[Sample], rate: int | None, cores: int | None) -> "Summary":
        figures = [each.figure for each in samples]
        return cls(
            median=median(figures),
            spread=(max(figures) - min(figures)) / median(figures),
            runs=figures,
            cpu_s_per_gb=median(each.cpu_s_per_gb for each in samples),
            kernel_cpu_s_per_gb=median(each.kernel_cpu_s_per_gb for each in samples),
            peak_memory_bytes=max(each.peak_memory_bytes for each in samples),
            generator_cpu_s_per_gb=median(each.generator_cpu_s_per_gb for each in samples),
            generator_may_be_the_limit=cores is not None
            and median(each.generator_cores for each in samples) > _GENERATOR_SHARE_LIMIT * cores,
            fell_behind=rate is not None and median(each.records_per_s for each in samples) < _KEPT_UP * rate,
            wrote_past_dirty_threshold=min(each.written_bytes for each in samples) > dirty_threshold_bytes(),
            end_to_end_latency_us={
                name: median(each.end_to_end_latency_us[name] for each in samples)
                for name in samples[0].end_to_end_latency_us
            },
        )


@dataclass(frozen=True)
class Row:
    workload: str
    measure: Measure
    # Above 1, Ringlane is ahead.
    advantage: float
    ringlane: Summary
    kafka: Summary
    kafka_flushing: Summary | None
    rate: int | None
    limits: dict[str, list[Limit]]
    targets: list[Target]

    @classmethod
    def of(cls, outcome: Outcome, cores: int | None) -> "Row":
        """`cores` are those that the brokers and the generator have together. None if it has a host of its own."""
        ringlane, kafka = (Summary.of(samples, outcome.rate, cores) for samples in (outcome.ringlane, outcome.kafka))
        measure = outcome.workload.measure
        advantage = kafka.median / ringlane.median if measure.is_latency else ringlane.median / kafka.median
        flushing = Summary.of(outcome.flushing, outcome.rate, cores) if outcome.flushing else None
        return cls(
            outcome.workload.name,
            measure,
            advantage,
            ringlane,
            kafka,
            flushing,
            outcome.rate,
            outcome.limits,
            targets_of(outcome),
        )


@dataclass(frozen=True)
class Check:
    """A part with targets, and no run of Kafka."""

    workload: str
    targets: list[Target]


def as_json(rows: list[Row | Check]) -> str:
    return json.dumps([asdict(row) for row in rows], indent=2, default=lambda measure: measure.value)


def as_tables(rows: list[Row | Check]) -> str:
    beside_kafka = [row for row in rows if isinstance(row, Row)]
    tables = [_workloads(beside_kafka)] if beside_kafka else []
    return "\n\n".join(tables + ([_targets(rows)] if any(row.targets for row in rows) else []))


def _targets(rows: list[Row | Check]) -> str:
    table = [["Workload", "Measure", "Result", "Target", "Met", "Figures and limit"]]
    for row in rows:
        for each in row.targets:
            result = "not measured" if each.value is None else f"{each.value:.2f}"
            target = f"{'at least' if each.higher_is_better else 'at most'} {each.target:g}"
            met = {True: "yes", False: "no", None: "-"}[each.is_met]
            table.append([row.workload, each.measure, result, target, met, each.detail])
    notes = ["Of two figures, the first is Ringlane's. A p99 is also met within 1.25 times the floor's."]
    return markdown(table, notes)


def _workloads(rows: list[Row]) -> str:
    table = [["Workload", "Ringlane", "Kafka", "Advantage", "CPU s/GB", "Peak MiB", "Kafka, flushing"]]
    notes = [
        "Figures are medians; in brackets, the highest run less the lowest. Above 1, Ringlane is ahead.",
        "CPU and memory are Ringlane's / Kafka's. CPU includes write-back; memory leaves out the page cache.",
    ]
    if short := [
        row.workload for row in rows if row.measure is Measure.BYTES and not row.kafka.wrote_past_dirty_threshold
    ]:
        notes.append(f"{', '.join(short)}: Kafka wrote less than the kernel's threshold for dirty pages in a run.")
    for row in rows:
        both = {"Ringlane": row.ringlane, "Kafka": row.kafka}
        table.append(
            [
                row.workload,
                *(f"{format_figure(row.measure, each.median)} ({each.spread:.0%})" for each in both.values()),
                f"{row.advantage:.2f}",
                " / ".join(f"{each.cpu_s_per_gb + each.kernel_cpu_s_per_gb:.2f}" for each in both.values()),
                " / ".join(f"{each.peak_memory_bytes / 2**20:.0f}" for each in both.values()),
                format_figure(row.measure, row.kafka_flushing.median) if row.kafka_flushing else "-",
            ]
        )
        if row.rate is not None:
            notes.append(f"{row.workload}: offered {row.rate:,} records/s.")
        for name, each in both.items():
            if each.generator_may_be_the_limit:
                notes.append(f"{row.workload}: against {name} the load generator may be the limit; compare CPU per GB.")
            if each.fell_behind:
                notes.append(f"{row.workload}: {name} did not keep up with the rate.")

    return markdown(table, notes)


def markdown(table: list[list[str]], notes: list[str]) -> str:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in rows]
    return "\n".join([*lines, "", *notes])
