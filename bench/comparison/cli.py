"""The command line of bench/compare, and the set-up around its runs."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from .brokers import Kafka, Ringlane
from .machine import ROOT, ComparisonError, Cores
from .report import Row, as_json, as_table
from .runs import Generator
from .schedule import Schedule
from .workloads import FULL, GB, QUICK, RUN_LIMIT_BYTES, WORKLOADS

_TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# Leaves the rest of the machine something to work with.
_ROOM_BYTES = RUN_LIMIT_BYTES + 2 * GB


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
    parser.add_argument(
        "--dir", type=Path, default=_TARGET, help="a directory on the disk to measure (default: target)"
    )
    parser.add_argument("--binary", type=Path, help="measure this ringlane binary, and do not build one")
    return parser.parse_args()


def _compare(arguments: argparse.Namespace) -> list[Row]:
    parent = arguments.dir.resolve()
    parent.mkdir(exist_ok=True)
    if (free := shutil.disk_usage(parent).free) < _ROOM_BYTES:
        raise ComparisonError(
            f"{parent} has {free / GB:.1f} GB free and needs {_ROOM_BYTES // GB}; --dir names another"
        )
    if arguments.binary is None:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    binary = (arguments.binary or _TARGET / "release/ringlane").resolve(strict=True)
    subprocess.run([ROOT / "tests/kafka/fetch"], check=True, stdout=subprocess.DEVNULL)

    cores = Cores.divide()
    print(f"Brokers on CPUs {cores.broker}, load generator on {cores.generator}", file=sys.stderr)
    chosen = [each for each in WORKLOADS if arguments.workload is None or each.name in arguments.workload]
    with Kafka.started(parent, cores.broker) as kafka:
        ringlane = Ringlane(binary, parent, cores.broker)
        schedule = Schedule(ringlane, kafka, Generator(binary, cores.generator), QUICK if arguments.quick else FULL)
        return [Row.of(schedule.compare(workload), cores.count) for workload in chosen]


def main() -> int:
    arguments = _parse_arguments()
    # Unwinding stops the brokers and deletes their data.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        rows = _compare(arguments)
    except KeyboardInterrupt:
        return 130
    except (ComparisonError, OSError, subprocess.SubprocessError) as error:
        print(f"compare: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        return 1
    print(as_json(rows) if arguments.json else as_table(rows))
    return 0
