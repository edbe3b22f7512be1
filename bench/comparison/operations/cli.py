"""The command line of bench/operations, and its report."""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from statistics import median

from .. import setup
from ..brokers import Ringlane
from ..machine import progress
from ..report import markdown
from . import (
    acls,
    cleaning,
    downloads,
    endurance,
    failover,
    footprint,
    groups,
    logins,
    mirrors,
    queues,
    records,
    restarts,
    scaling,
    schemas,
    scrubbing,
    tiers,
    tools,
    uploads,
)
from .plan import FULL, QUICK, Result, Rig

_PARTS: dict[str, Callable[[Rig], Iterable[Result]]] = {
    "idle": footprint.idle,
    "groups": groups.measure,
    "queues": queues.measure,
    "retention": lambda rig: [cleaning.measure(rig, "retention")],
    "compaction": lambda rig: [cleaning.measure(rig, "compaction")],
    "scrubbing": scrubbing.measure,
    "restart": lambda rig: [restarts.measure(rig)],
    "failover": failover.measure,
    "producers": lambda rig: [footprint.producers(rig)],
    "partitions": lambda rig: [footprint.partitions(rig)],
    "scaling": scaling.measure,
    "watching": lambda rig: [scaling.watching(rig)],
    "tools": tools.measure,
    "endurance": lambda rig: [endurance.measure(rig)],
    "acls": lambda rig: [acls.measure(rig)],
    "logins": logins.measure,
    "schemas": schemas.measure,
    "records": records.measure,
    "uploading": uploads.rates,
    "upload-latency": uploads.latency,
    "draining": downloads.measure,
    "replacing": lambda rig: [tiers.replacement(rig)],
    "tiered-segments": tiers.many_segments,
    "mirroring": mirrors.measure,
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures groups and queues beside Apache Kafka, and what cleaning, restarts, failover, ACLs and "
        "tiered storage cost. It deletes its data."
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes: shows that it works, and measures nothing")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each figure")
    parser.add_argument("--only", action="append", choices=_PARTS, help="only this part; repeatable")
    setup.add_arguments(parser)
    return parser.parse_args()


def _measure() -> None:
    arguments = _parse_arguments()
    scale = QUICK if arguments.quick else FULL
    parent, binary, cores = setup.prepare(arguments, scale.most_bytes)
    progress(f"Brokers on CPUs {cores.broker}, load generator on {cores.generator}")
    groups.build()
    queues.build()
    rig = Rig(scale, Ringlane(binary, parent, cores.broker), binary, parent, cores)
    results: list[Result] = []
    try:
        for part in arguments.only or _PARTS:
            results.extend(_PARTS[part](rig))
    finally:
        # A failure keeps the figures before it.
        if results:
            print(_as_json(results) if arguments.json else _as_table(results))


def _as_json(results: list[Result]) -> str:
    return json.dumps([asdict(each) | {"ratio": each.ratio} for each in results], indent=2)


def _as_table(results: list[Result]) -> str:
    def figure(runs: list[float], unit: str) -> str:
        middle = median(runs)
        spread = f" ({(max(runs) - min(runs)) / middle:.0%})" if len(runs) > 1 and middle else ""
        return f"{middle:,.{2 if middle < 100 else 0}f} {unit}{spread}"

    table = [["Figure", "Ringlane", "Beside", "Ratio"]]
    for each in results:
        beside = f"{each.baseline}: {figure(each.baseline_runs, each.unit)}"
        ratio = "" if each.ratio is None else f"{each.ratio:.2f}"
        table.append([each.name, figure(each.runs, each.unit), beside, ratio])
    notes = [
        "Figures are medians; in brackets, the highest run less the lowest. The ratio is the first over the second."
    ]
    return markdown(table, notes + [f"{each.name}: {each.note}." for each in results if each.note])


def main() -> int:
    return setup.exit_status("operations", _measure)
