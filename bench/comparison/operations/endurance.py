"""Latency late in a long run, with retention deleting all the while, beside latency early in it."""

import json

from ..machine import progress
from .plan import Result, Rig

_RATE = 20_000


def measure(rig: Rig) -> Result:
    with rig.ringlane.directory() as path, rig.ringlane.serving(path, "log.retention.check.interval.ms=5000") as server:
        rig.run(server, "topic create long --partitions=16 --set=retention.ms=20000 --set=segment.bytes=16000000")
        minutes = []
        for minute in range(1, 16):
            line = f"bench --topic=long --producers=4 --consumers=2 --rate={_RATE} --duration={rig.scale.minute_s}s"
            minutes.append(json.loads(rig.run(server, line))["end_to_end_latency_us"]["p99"] / 1000)
            progress(f"minute {minute}: p99 {minutes[-1]:.2f} ms")
    note = f"the minutes from the second on ranged from {min(minutes[1:]):.2f} to {max(minutes[1:]):.2f} ms"
    return Result(f"p99 in the 15th minute at {_RATE:,} records/s", "ms", minutes[-1:], "the 2nd", minutes[1:2], note)
