"""Produce latency while the scrubber reads stored records, and with it switched off."""

import json
import os
import time
from collections.abc import Iterator
from statistics import median

from ..brokers import Server
from ..machine import ComparisonError, progress
from .plan import Result, Rig

_RECORD_BYTES = 1024
_PARTITIONS = 8
_RATE = 5000
_OFF = "off"
# A week for 10 TB comes to this many bytes a second.
_LARGE_NODE_PACE = 20e6
_PLANNED_SHARE = 0.8


def measure(rig: Rig) -> Iterator[Result]:
    stored_bytes = rig.scale.cleaned_bytes
    large_node_interval_ms = max(1000, round(1000 * stored_bytes / _LARGE_NODE_PACE / _PLANNED_SHARE))
    paces = {
        _OFF: ["log.scrubber.enable=false"],
        "its default pace": [],
        "the pace for 10 TB": [f"log.scrubber.interval.ms={large_node_interval_ms}"],
    }
    runs: dict[str, list[float]] = {pace: [] for pace in paces}
    rates: dict[str, list[float]] = {pace: [] for pace in paces}
    with rig.ringlane.directory() as directory:
        # A scrubber that has never run starts a pass at once, and each run ends before it stores its place.
        with rig.ringlane.serving(directory, *paces[_OFF]) as server:
            progress("scrubbing: filling")
            fill = f"--records={stored_bytes // _RECORD_BYTES} --record-size={_RECORD_BYTES} --consumers=0"
            rig.run(server, f"bench --topic=old --partitions={_PARTITIONS} {fill}")
        os.sync()
        for pace in [*paces] * (rig.scale.rounds + 2):
            with rig.ringlane.serving(directory, *paces[pace]) as server:
                started = time.monotonic()
                runs[pace].append(_produce_p99_ms(rig, server))
                scrubbed_bytes = server.metric("ringlane_scrubbed_bytes_total")
                rates[pace].append(scrubbed_bytes / (time.monotonic() - started) / 1e6)
            progress(f"scrubbing, {pace}: p99 {runs[pace][-1]:.2f} ms, reading {rates[pace][-1]:.1f} MB/s")
            if (rates[pace][-1] == 0) != (pace == _OFF):
                raise ComparisonError(f"scrubbing, {pace}: the scrubber read {rates[pace][-1]:.1f} MB/s")
    for pace in [*paces][1:]:
        note = f"it read {median(rates[pace]):.1f} MB/s"
        yield Result(f"produce p99 while scrubbing at {pace}", "ms", runs[pace], _OFF, runs[_OFF], note)


def _produce_p99_ms(rig: Rig, server: Server) -> float:
    line = f"bench --topic=probe --partitions={_PARTITIONS} --consumers=0 --record-size={_RECORD_BYTES} --rate={_RATE}"
    report = json.loads(rig.run(server, f"{line} --warmup=1s --duration={rig.scale.quiet_s}s"))
    return float(report["produce_latency_us"]["p99"]) / 1000
