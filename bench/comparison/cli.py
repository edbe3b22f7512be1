"""The command line of bench/compare."""

import argparse

from . import setup
from .brokers import Kafka, Ringlane, self_signed
from .clusters import KafkaCluster, RinglaneCluster
from .report import Row, as_json, as_table
from .runs import Generator
from .schedule import Schedule
from .workloads import FULL, GB, QUICK, RUN_LIMIT_BYTES, WORKLOADS


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures Ringlane beside Apache Kafka, with the same load generator, cores and memory. "
        f"Each run writes at most {RUN_LIMIT_BYTES // GB} GB, which is deleted before the next."
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"{QUICK.rounds} runs of {QUICK.run_s} s a broker and workload, not {FULL.rounds} of {FULL.run_s} s",
    )
    parser.add_argument("--json", action="store_true", help="print a list with one object for each workload")
    parser.add_argument(
        "--workload", action="append", choices=[each.name for each in WORKLOADS], help="only this one; repeatable"
    )
    setup.add_arguments(parser)
    return parser.parse_args()


def _compare() -> None:
    arguments = _parse_arguments()
    parent, binary, cores = setup.prepare(arguments, RUN_LIMIT_BYTES)
    chosen = [each for each in WORKLOADS if arguments.workload is None or each.name in arguments.workload]
    generator, effort = Generator(binary, cores.generator), QUICK if arguments.quick else FULL
    rows = []
    if alone := [each for each in chosen if each.replicas == 1]:
        with self_signed(parent) as identity, Kafka.started(parent, cores.broker, identity) as kafka:
            schedule = Schedule(Ringlane(binary, parent, cores.broker, identity), kafka, generator, effort)
            rows += [Row.of(schedule.compare(workload), cores.count) for workload in alone]
    if clustered := [each for each in chosen if each.replicas > 1]:
        with KafkaCluster.started(parent, cores.broker) as kafkas:
            schedule = Schedule(RinglaneCluster(Ringlane(binary, parent, cores.broker)), kafkas, generator, effort)
            rows += [Row.of(schedule.compare(workload), cores.count) for workload in clustered]
    print(as_json(rows) if arguments.json else as_table(rows))


def main() -> int:
    return setup.exit_status("compare", _compare)
