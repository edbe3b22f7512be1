"""Counts of a Ringlane broker's system calls and messages, which are steady where times are not."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .brokers import Broker
from .machine import progress
from .runs import Generator
from .workloads import Workload

_EVENTS = ("raw_syscalls:sys_enter", "syscalls:sys_enter_membarrier")
_MESSAGES = "ringlane_thread_messages_total"


@dataclass(frozen=True)
class Counts:
    """For each record. The calls are None where `perf` cannot count them."""

    messages: float
    system_calls: float | None
    membarriers: float | None


def count(generator: Generator, broker: Broker, workload: Workload, records: int) -> Counts:
    """A run of its own, since tracing slows every system call."""
    flags = [f"--records={records}", "--warmup=0s", *([f"--rate={workload.rate}"] if workload.rate else [])]
    with generator.prepared(broker, workload) as server, tempfile.TemporaryDirectory() as directory:
        output, before = Path(directory, "counts"), server.metric(_MESSAGES)
        if not _can_count():
            progress("System calls are not counted: that needs `perf`, and the right to read tracepoints")
            generator.drive(server, workload, flags)
            return Counts((server.metric(_MESSAGES) - before) / records, None, None)
        command = ["perf", "stat", "--json", "-o", str(output), "-e", ",".join(_EVENTS), "-p", str(server.pid)]
        # `perf` counts for as long as `cat` runs, whose echo shows that counting has begun.
        with subprocess.Popen(
            [*command, "--", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as perf:
            assert perf.stdin is not None
            assert perf.stdout is not None
            perf.stdin.write(b"\n")
            perf.stdout.read(1)
            generator.drive(server, workload, flags)
        lines = [json.loads(line) for line in output.read_text().splitlines() if line.startswith("{")]
        counted = {line["event"]: float(line["counter-value"]) / records for line in lines}
        return Counts((server.metric(_MESSAGES) - before) / records, counted[_EVENTS[0]], counted[_EVENTS[1]])


def _can_count() -> bool:
    command = ["perf", "stat", "--json", "-e", ",".join(_EVENTS), "true"]
    return bool(shutil.which("perf")) and subprocess.run(command, capture_output=True, check=False).returncode == 0
