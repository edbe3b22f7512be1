"""Produce latency on one topic while retention or compaction works through another."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..brokers import Server
from ..machine import ComparisonError, confined, progress
from ..workloads import GB
from .plan import Result, Rig

_RECORD_BYTES = 1024
# With its key and its own header.
_STORED_RECORD_BYTES = _RECORD_BYTES + 20
_RECORDS_PER_KEY = 4
_PARTITIONS = 8
_SEGMENTS = 40
_RATE = 5000
_WARM_UP_S = 1
# Retention may be done in milliseconds, and the filesystem goes on freeing blocks afterwards.
_SHORTEST_S = 2
_LONGEST_S = 150
_PROMPT = ("log.retention.check.interval.ms=100", "log.cleaner.backoff.ms=100")
_TRIGGERS = {
    "retention": "--set=retention.ms=1",
    "compaction": "--set=cleanup.policy=compact --set=max.compaction.lag.ms=1",
}


def measure(rig: Rig, work: str) -> Result:
    name = f"produce p99 during {work} of {rig.scale.cleaned_bytes / GB:g} GB"
    records = rig.scale.cleaned_bytes // _RECORD_BYTES
    keys = records // _RECORDS_PER_KEY
    # Keys are drawn at random, so 2% are never drawn and compaction ends just below this.
    goal_bytes = keys * _STORED_RECORD_BYTES if work == "compaction" else rig.scale.cleaned_bytes // 100
    with rig.ringlane.directory() as directory, rig.ringlane.serving(directory, *_PROMPT) as server:
        progress(f"{name}: filling")
        segment_bytes = rig.scale.cleaned_bytes // _SEGMENTS
        rig.run(server, f"topic create old --partitions={_PARTITIONS} --set=segment.bytes={segment_bytes}")
        fill = f"--records={records} --record-size={_RECORD_BYTES} --keys={keys} --producers=2 --consumers=0"
        rig.run(server, f"bench --topic=old {fill}")
        logs = list((directory / "logs").iterdir())
        os.sync()
        quiet = _latency_during(rig, server, lambda: time.sleep(rig.scale.quiet_s))
        if _size(logs) < rig.scale.cleaned_bytes / 2:
            raise ComparisonError(f"{name}: the records are not in {directory / 'logs'}")
        work_s = 0.0

        def clean() -> None:
            nonlocal work_s
            started = time.monotonic()
            rig.run(server, f"topic alter old {_TRIGGERS[work]}")
            while _size(logs) > goal_bytes and time.monotonic() - started < _LONGEST_S:
                time.sleep(0.05)
            work_s = time.monotonic() - started
            time.sleep(max(0, _SHORTEST_S - work_s))

        progress(f"{name}: measuring")
        busy = _latency_during(rig, server, clean)
        outcome = "it took" if _size(logs) <= goal_bytes else "IT WAS NOT DONE after"
    note = f"{outcome} {work_s:.1f} s; the slowest produce took {busy['max']:.1f} ms, and {quiet['max']:.1f} when quiet"
    return Result(name, "ms", [busy["p99"]], "quiet", [quiet["p99"]], note)


def _size(directories: list[Path]) -> int:
    total = 0
    for file in (file for directory in directories for file in directory.glob("*")):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def _latency_during(rig: Rig, server: Server, action: Callable[[], None]) -> dict[str, float]:
    """Percentiles, in milliseconds, of produces at a fixed rate."""
    line = f"bench --topic=probe --partitions={_PARTITIONS} --consumers=0 --record-size={_RECORD_BYTES} --rate={_RATE}"
    command = rig.command(server, f"{line} --warmup={_WARM_UP_S}s --duration={_LONGEST_S + 10}s")
    with subprocess.Popen(confined(rig.generator_cpus) + command, stdout=subprocess.PIPE, text=True) as probe:
        try:
            # The tenth is for it to start and connect.
            time.sleep(_WARM_UP_S + 0.1)
            action()
            # It stops writing, and reports.
            probe.send_signal(signal.SIGINT)
            output, _ = probe.communicate(timeout=60)
        finally:
            probe.kill()
    if probe.returncode != 0:
        raise ComparisonError(f"{' '.join(command)} failed")
    return {name: micros / 1000 for name, micros in json.loads(output)["produce_latency_us"].items()}
