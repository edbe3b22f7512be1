"""The time from starting the process to /ready, after kill -9, with little and with much stored."""

import json
import time
from pathlib import Path

from ..brokers import Server
from ..machine import ComparisonError, progress
from ..workloads import GB
from .plan import Result, Rig

_RECORD_BYTES = 1024
_BENCH = f"bench --topic=stored --partitions=16 --producers=2 --consumers=0 --record-size={_RECORD_BYTES}"


def measure(rig: Rig) -> Result:
    little, much = rig.scale.stored_bytes
    with rig.ringlane.directory() as directory:
        runs = [_restarts(rig, directory, added) for added in (little, much - little)]
    return Result(f"restart with {much / GB:g} GB stored", "s", runs[1], f"{little / GB:g} GB", runs[0])


def _restarts(rig: Rig, directory: Path, added_bytes: int) -> list[float]:
    progress(f"restart: adding {added_bytes / GB:g} GB")
    with rig.ringlane.serving(directory) as server:
        rig.run(server, f"{_BENCH} --records={added_bytes // _RECORD_BYTES}")
    # The same small batches precede every kill, so that each restart has a journal to replay.
    journaled = f"{_BENCH} --batch-size=4096 --records={rig.scale.stored_bytes[0] // 10 // _RECORD_BYTES}"
    runs = []
    for _ in range(rig.scale.rounds):
        with rig.ringlane.serving(directory) as server:
            rig.run(server, journaled)
            ends = _ends(rig, server)
        started = time.monotonic()
        with rig.ringlane.serving(directory) as server:
            runs.append(time.monotonic() - started)
            if _ends(rig, server) != ends:
                raise ComparisonError("a restart changed where the partitions end")
    return runs


def _ends(rig: Rig, server: Server) -> list[int]:
    return [each["end_offset"] for each in json.loads(rig.run(server, "topic describe stored"))["partitions"]]
