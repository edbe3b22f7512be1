"""What bench/compare, bench/operations and bench/growth all do before and after measuring."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from .machine import ROOT, ComparisonError, Cores
from .workloads import GB

TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# Leaves the rest of the machine something to work with.
_SPARE_BYTES = 2 * GB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", type=Path, default=TARGET, help="a directory on the disk to measure (default: target)")
    parser.add_argument("--binary", type=Path, help="measure this ringlane binary, and do not build one")


def prepare(arguments: argparse.Namespace, most_bytes: int, *, needs_kafka: bool = True) -> tuple[Path, Path, Cores]:
    """Checks for room and builds. Gives the directory for data, the ringlane binary and the cores."""
    parent = arguments.dir.resolve()
    parent.mkdir(exist_ok=True)
    free, needed = shutil.disk_usage(parent).free, most_bytes + _SPARE_BYTES
    if free < needed:
        raise ComparisonError(f"{parent} has {free / GB:.1f} GB free and needs {needed / GB:.1f}; --dir names another")
    if arguments.binary is None:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    binary = (arguments.binary or TARGET / "release/ringlane").resolve(strict=True)
    if needs_kafka:
        subprocess.run([ROOT / "tests/kafka/fetch"], check=True, stdout=subprocess.DEVNULL)

    return parent, binary, Cores.divide()


def tmpfs_problem(directory: Path, needed_bytes: int) -> str | None:
    """Why the brokers cannot keep their data there."""
    try:
        os.close(os.open(directory, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT))
    except OSError as error:
        return f"{directory} takes no direct I/O, which needs Linux 6.6: {error}"
    if shutil.disk_usage(directory).free < needed_bytes:
        return f"{directory} has less than {needed_bytes / GB:.0f} GB free"
    return None


def exit_status(program: str, measure: Callable[[], None]) -> int:
    # Unwinding stops the brokers and deletes their data.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        measure()
    except KeyboardInterrupt:
        return 130
    except (ComparisonError, OSError, subprocess.SubprocessError) as error:
        print(f"{program}: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        return 1
    return 0
