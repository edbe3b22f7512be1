"""The command line of bench/compare."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from . import checks, limits, setup
from .brokers import Broker, Ringlane, Server, kafka_node, self_signed
from .clusters import kafka_cluster, ringlane_cluster
from .hosts import LoadHost, remote_host
from .limits import Limits
from .machine import Cores, progress
from .operations import plan
from .report import Check, Row, as_json, as_tables
from .runs import Generator
from .schedule import Schedule
from .workloads import EXTRAS, FULL, GB, QUICK, RUN_LIMIT_BYTES, TMPFS_LIMIT_BYTES, WORKLOADS, Effort, Workload

_CHECKS = ("shards", "queues")
_TMPFS = Path("/dev/shm")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures Ringlane beside Apache Kafka and the machine's limits, with the same load generator "
        "and cores. Ringlane has as much memory as Kafka has heap, and Kafka has the page cache besides. "
        f"Each run writes at most {RUN_LIMIT_BYTES // GB} GB, which is deleted before the next."
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"{QUICK.rounds} runs of {QUICK.run_s} s a broker and workload, not {FULL.rounds} of {FULL.run_s} s",
    )
    parser.add_argument("--json", action="store_true", help="print a list with one object for each workload")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write that list to this file")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--workload",
        action="append",
        choices=[*(each.name for each in WORKLOADS + EXTRAS), *_CHECKS],
        help=f"only this one; repeatable. Those from {EXTRAS[0].name} on run only when named",
    )
    chosen.add_argument("--targets", action="store_true", help="the usual workloads, and also shards and queues")
    parser.add_argument(
        "--remote",
        metavar="[USER@]HOST",
        help="run the load on this host, over ssh, and give the brokers all of this machine's cores. They then "
        "listen without a login on the address that the host sees",
    )
    parser.add_argument("--ssh", default="ssh", metavar="COMMAND", help="the ssh command, with any options")
    setup.add_arguments(parser)
    return parser.parse_args()


@dataclass(frozen=True)
class _Comparison:
    binary: Path
    parent: Path
    cores: Cores
    limits: Limits
    effort: Effort

    def ringlane(self, parent: Path, identity: Path | None = None) -> Ringlane:
        return Ringlane(self.binary, parent, self.cores.broker, identity, self.limits.load.broker_address)

    def rows(self, ours: list[Server], theirs: list[Server], workloads: list[Workload]) -> Iterator[Row]:
        brokers = Broker("ringlane", ours, self.binary), Broker("kafka", theirs, self.binary)
        schedule = Schedule(*brokers, Generator(self.limits.load), self.limits, self.effort)
        shared_cores = None if self.limits.load.ssh else self.cores.count
        return (Row.of(schedule.compare(workload), shared_cores) for workload in workloads)

    def on_one_node(self, parent: Path, workloads: list[Workload]) -> Iterator[Row]:
        address = self.limits.load.broker_address
        with (
            self_signed(parent, address) as identity,
            self.ringlane(parent, identity).emptied() as ringlane,
            kafka_node(parent, self.cores.broker, identity, host=address) as kafka,
        ):
            yield from self.rows([ringlane], [kafka], workloads)

    def run(self, names: list[str]) -> Iterator[Row | Check]:
        chosen = [each for each in WORKLOADS + EXTRAS if each.name in names]
        if alone := [each for each in chosen if each.replicas == 1 and not each.on_tmpfs]:
            yield from self.on_one_node(self.parent, alone)
        if in_memory := [each for each in chosen if each.on_tmpfs]:
            if problem := setup.tmpfs_problem(_TMPFS, 2 * TMPFS_LIMIT_BYTES):
                progress(f"Leaving out {', '.join(each.name for each in in_memory)}: {problem}")
            else:
                yield from self.on_one_node(_TMPFS, in_memory)
        if clustered := [each for each in chosen if each.replicas > 1]:
            with (
                ringlane_cluster(self.ringlane(self.parent)) as ringlanes,
                kafka_cluster(self.parent, self.cores.broker, self.limits.load.broker_address) as kafkas,
            ):
                yield from self.rows(ringlanes, kafkas, clustered)
        if "shards" in names:
            yield Check("shards", checks.shards(self.ringlane(self.parent), Generator(self.limits.load)))
        if "queues" in names:
            scale = plan.FULL if self.effort is FULL else replace(plan.FULL, rounds=1, queue_s=3)
            # Its Java consumers always run on this machine.
            cores = Cores.divide()
            rig = plan.Rig(scale, Ringlane(self.binary, self.parent, cores.broker), self.binary, self.parent, cores)
            yield Check("queues", checks.ordered_queues(rig))


def _compare() -> None:
    arguments = _parse_arguments()
    parent, binary, cores = setup.prepare(arguments, RUN_LIMIT_BYTES)
    names = arguments.workload or [*(each.name for each in WORKLOADS), *(_CHECKS if arguments.targets else ())]
    if not limits.has_fio():
        progress(
            "fio is not installed, so the disk's limit and `neighbour` are left out; on Debian: apt-get install fio"
        )
        names = [name for name in names if name != "neighbour"]
    program = limits.build(setup.TARGET)
    rows: list[Row | Check] = []
    with ExitStack() as stack:
        load = LoadHost(binary, program, cores.generator)
        if arguments.remote:
            every = sorted(os.sched_getaffinity(0))
            cores = Cores(every, every)
            load = stack.enter_context(remote_host(arguments.remote, arguments.ssh, binary, program, every))
        progress(f"Brokers on CPUs {cores.broker}, load generator on {arguments.remote or cores.generator}")
        machine_limits = Limits(program, parent, cores.broker, load)
        comparison = _Comparison(binary, parent, cores, machine_limits, QUICK if arguments.quick else FULL)
        try:
            for row in comparison.run(names):
                rows.append(row)
                if arguments.save:
                    arguments.save.write_text(as_json(rows))
        finally:
            # A failure keeps the figures before it.
            if rows:
                print(as_json(rows) if arguments.json else as_tables(rows))


def main() -> int:
    return setup.exit_status("compare", _compare)
