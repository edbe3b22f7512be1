"""What a broker uses when it is idle, with many partitions, and after a flood of short-lived producers."""

import json
import time
from collections.abc import Iterator

from .. import machine
from ..brokers import MEMORY_MIB
from .groups import LOAD
from .plan import Result, Rig

_MIB = 2**20


def idle(rig: Rig) -> Iterator[Result]:
    started = time.monotonic()
    with rig.ringlane.emptied() as server:
        yield Result("ready on an empty directory", "s", [time.monotonic() - started], "target", [1])
        rig.run(server, "bench --topic=idle --partitions=16 --records=100")
        time.sleep(1)
        cpu_s, seconds = machine.cpu_seconds(server.pid), 2 * rig.scale.quiet_s
        time.sleep(seconds)
        percent = 100 * (machine.cpu_seconds(server.pid) - cpu_s) / seconds
        yield Result("idle CPU", "% of a core", [percent], "target", [1])
        yield Result("idle memory", "MiB", [machine.peak_memory_bytes(server.pid) / _MIB], "target", [64])


def partitions(rig: Rig) -> Result:
    count = rig.scale.partitions * 5 // 2
    with rig.ringlane.directory() as path, rig.ringlane.serving(path, memory_mib=512) as server:
        rig.run(
            server, f"bench --partitions={count} --keys=1000000 --producers=4 --consumers=2 --records={count * 200}"
        )
        peak_mib = machine.peak_memory_bytes(server.pid) / _MIB
    return Result(f"peak memory with {count:,} partitions, all written and read", "MiB", [peak_mib], "--memory", [512])


def producers(rig: Rig) -> Result:
    count = rig.scale.members * 5000
    with rig.ringlane.emptied() as server:
        rig.run(server, "topic create brief --partitions=8")
        command = [str(LOAD), f"-bootstrap={server.address}", "-topic=brief", "-group=brief", "-partitions=8"]
        report = machine.output_of([*command, "-clients=128", f"-lives={count}", "producers"], rig.generator_cpus)
        peak_mib = machine.peak_memory_bytes(server.pid) / _MIB
    note = f"each had its own transactional id and half aborted; {json.loads(report)['figure']:,.0f} a second"
    return Result(
        f"peak memory with {count:,} short-lived producers", "MiB", [peak_mib], "--memory", [MEMORY_MIB], note
    )
