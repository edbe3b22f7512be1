"""The command line of bench/growth, and its verdict."""

import argparse
import json
from dataclasses import asdict, dataclass

from .. import setup
from ..brokers import Ringlane
from ..machine import ComparisonError, progress
from ..operations import groups
from ..report import markdown
from ..workloads import GB
from . import failover
from .dimensions import DIMENSIONS, Rig
from .meter import Cost

_FACTOR = 10
_MOST_GROWTH = 2.0
_MOST_BYTES = 6 * GB


@dataclass(frozen=True)
class Growth:
    name: str
    count: int
    small: Cost
    large: Cost

    @property
    def ratios(self) -> tuple[float, float]:
        """What a unit costs at the large size over what it costs at the small one, in CPU and in memory."""
        small, large = self.small.above_noise(), self.large.above_noise()
        return large.cpu_s / small.cpu_s / _FACTOR, large.memory_bytes / small.memory_bytes / _FACTOR

    @property
    def row(self) -> list[str]:
        sizes = ((self.small, self.count), (self.large, _FACTOR * self.count))
        cpu = [f"{1e6 * cost.cpu_s / count:,.1f}" for cost, count in sizes]
        memory = [f"{cost.memory_bytes / count:,.0f}" for cost, count in sizes]
        return [self.name, f"{self.count:,}", *cpu, f"{self.ratios[0]:.2f}", *memory, f"{self.ratios[1]:.2f}"]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=f"Runs each load at a size N and at {_FACTOR} N, and exits with 1 if a unit then takes over "
        f"{_MOST_GROWTH:g} times the CPU or the memory, or if a failover of {failover.PARTITIONS:,} partitions takes "
        f"{failover.TARGET_S:g} s or changes the controller. It deletes its data."
    )
    parser.add_argument("--json", action="store_true", help="print one object with every figure")
    parser.add_argument("--only", action="append", choices=[*DIMENSIONS, "failover"], help="only this; repeatable")
    setup.add_arguments(parser)
    return parser.parse_args()


def _grow(rig: Rig, name: str) -> Growth:
    load, count = DIMENSIONS[name]
    costs = []
    for size in (count, _FACTOR * count):
        costs.append(load(rig, size))
        progress(f"{size:,} {name}: {costs[-1].cpu_s:.2f} s of CPU, {costs[-1].memory_bytes / 2**20:,.1f} MiB")
    return Growth(name, count, *costs)


def _as_json(growths: list[Growth], moved: failover.Failover | None) -> str:
    listed = [asdict(each) | {"cpu_ratio": each.ratios[0], "memory_ratio": each.ratios[1]} for each in growths]
    return json.dumps({"growth": listed, "failover": asdict(moved) if moved else None}, indent=2)


def _as_table(growths: list[Growth], moved: failover.Failover | None) -> str:
    heading = ["Unit", "N", "CPU µs at N", "At 10 N", "Ratio", "Bytes at N", "At 10 N", "Ratio"]
    notes = ["Figures are for each unit, above what an idle broker uses."]
    if moved:
        change = "a" if moved.has_controller_changed else "no"
        notes.append(
            f"Failover of {failover.PARTITIONS:,} partitions: {moved.seconds:.2f} s, {change} change of controller."
        )
    return markdown([heading, *(each.row for each in growths)], notes)


def _measure() -> None:
    arguments = _parse_arguments()
    parent, binary, cores = setup.prepare(arguments, _MOST_BYTES, needs_kafka=False)
    groups.build()
    rig = Rig(Ringlane(binary, parent, cores.broker), cores.generator)
    growths: list[Growth] = []
    moved = None
    try:
        for name in arguments.only or [*DIMENSIONS, "failover"]:
            if name == "failover":
                moved = failover.measure(rig)
            else:
                growths.append(_grow(rig, name))
    finally:
        # A failure keeps the figures before it.
        print((_as_json if arguments.json else _as_table)(growths, moved))
    missed = [each.name for each in growths if max(each.ratios) > _MOST_GROWTH]
    missed += ["failover"] if moved and not moved.has_passed else []
    if missed:
        raise ComparisonError(f"over the limit: {', '.join(missed)}")


def main() -> int:
    return setup.exit_status("growth", _measure)
