"""The command line of bench/compare."""

import argparse

from . import setup
from .brokers import Broker, Ringlane, Server, kafka_node, self_signed
from .clusters import kafka_cluster, ringlane_cluster
from .report import Row, as_json, as_table
from .runs import Generator
from .schedule import Schedule
from .workloads import EXTRAS, FULL, GB, QUICK, RUN_LIMIT_BYTES, WORKLOADS, Workload


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures Ringlane beside Apache Kafka, with the same load generator and cores. "
        "Ringlane has as much memory as Kafka has heap, and Kafka has the page cache besides. "
        f"Each run writes at most {RUN_LIMIT_BYTES // GB} GB, which is deleted before the next."
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"{QUICK.rounds} runs of {QUICK.run_s} s a broker and workload, not {FULL.rounds} of {FULL.run_s} s",
    )
    parser.add_argument("--json", action="store_true", help="print a list with one object for each workload")
    parser.add_argument(
        "--workload",
        action="append",
        choices=[each.name for each in WORKLOADS + EXTRAS],
        help="only this one; repeatable. The last four run only when named",
    )
    setup.add_arguments(parser)
    return parser.parse_args()


def _compare() -> None:
    arguments = _parse_arguments()
    parent, binary, cores = setup.prepare(arguments, RUN_LIMIT_BYTES)
    chosen = (
        [each for each in WORKLOADS + EXTRAS if each.name in arguments.workload] if arguments.workload else WORKLOADS
    )
    generator, effort = Generator(binary, cores.generator), QUICK if arguments.quick else FULL
    rows: list[Row] = []

    def compare(ours: list[Server], theirs: list[Server], workloads: list[Workload]) -> None:
        schedule = Schedule(Broker("ringlane", ours, binary), Broker("kafka", theirs, binary), generator, effort)
        rows.extend(Row.of(schedule.compare(workload), cores.count) for workload in workloads)

    try:
        if alone := [each for each in chosen if each.replicas == 1]:
            with (
                self_signed(parent) as identity,
                Ringlane(binary, parent, cores.broker, identity).emptied() as ringlane,
                kafka_node(parent, cores.broker, identity) as kafka,
            ):
                compare([ringlane], [kafka], alone)
        if clustered := [each for each in chosen if each.replicas > 1]:
            with (
                ringlane_cluster(Ringlane(binary, parent, cores.broker)) as ringlanes,
                kafka_cluster(parent, cores.broker) as kafkas,
            ):
                compare(ringlanes, kafkas, clustered)
    finally:
        # A failure keeps the figures before it.
        if rows:
            print(as_json(rows) if arguments.json else as_table(rows))


def main() -> int:
    return setup.exit_status("compare", _compare)
