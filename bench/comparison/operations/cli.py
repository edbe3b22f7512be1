"""The command line of bench/operations, and its report."""

import argparse
import json
import signal
from dataclasses import asdict
from statistics import median

from .. import setup
from ..brokers import Kafka, Ringlane
from ..machine import ComparisonError
from ..report import markdown
from . import acls, cleaning, groups, restarts
from .plan import FULL, QUICK, Result, Rig

_PARTS = ("groups", "retention", "compaction", "restart", "acls")
_LIMIT_S = 760


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures rebalances and offset commits beside Apache Kafka, produce latency during retention "
        f"and compaction, restarts, and the cost of ACLs. Once built, it ends within {_LIMIT_S} s, and deletes its data."
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes: shows that it works, and measures nothing")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each figure")
    parser.add_argument("--only", action="append", choices=_PARTS, help="only this part; repeatable")
    setup.add_arguments(parser)
    return parser.parse_args()


def _out_of_time(*_: object) -> None:
    raise ComparisonError(f"not done after {_LIMIT_S} s; --only runs one part")


def _measure() -> None:
    arguments = _parse_arguments()
    scale, parts = QUICK if arguments.quick else FULL, arguments.only or _PARTS
    parent, binary, cores = setup.prepare(arguments, scale.most_bytes)
    if "groups" in parts:
        groups.build()
    rig = Rig(scale, Ringlane(binary, parent, cores.broker), binary, cores.generator)
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(_LIMIT_S)
    results: list[Result] = []
    try:
        if "groups" in parts:
            with Kafka.started(parent, cores.broker) as kafka:
                results.extend(groups.measure(rig, kafka.server))
        results.extend(cleaning.measure(rig, work) for work in ("retention", "compaction") if work in parts)
        if "restart" in parts:
            results.append(restarts.measure(rig))
        if "acls" in parts:
            results.append(acls.measure(rig))
    finally:
        # A failure keeps the figures before it.
        if results:
            print(_as_json(results) if arguments.json else _as_table(results))


def _as_json(results: list[Result]) -> str:
    return json.dumps([asdict(each) | {"ratio": each.ratio} for each in results], indent=2)


def _as_table(results: list[Result]) -> str:
    def figure(runs: list[float], unit: str) -> str:
        middle = median(runs)
        spread = f" ({(max(runs) - min(runs)) / middle:.0%})" if len(runs) > 1 else ""
        return f"{middle:,.{2 if middle < 100 else 0}f} {unit}{spread}"

    table = [["Figure", "Ringlane", "Beside", "Ratio"]]
    for each in results:
        beside = f"{each.baseline}: {figure(each.baseline_runs, each.unit)}"
        table.append([each.name, figure(each.runs, each.unit), beside, f"{each.ratio:.2f}"])
    notes = [
        "Figures are medians; in brackets, the highest run less the lowest. The ratio is the first over the second."
    ]
    return markdown(table, notes + [f"{each.name}: {each.note}." for each in results if each.note])


def main() -> int:
    return setup.exit_status("operations", _measure)
