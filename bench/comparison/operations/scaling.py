"""What changes with the number of shards, partitions and connections, and with someone watching."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

from .. import machine
from ..brokers import Server
from .plan import Result, Rig

_SMALL = "--record-size=200 --batch-size=200"
_BULK = "--partitions=16 --producers=4 --consumers=2"


def _bench(rig: Rig, server: Server, flags: str) -> tuple[float, float]:
    """Records a second, and the broker's microseconds of CPU for each."""
    line, topic = f"bench --topic=scaled {flags}", "topic delete scaled"
    rig.run(server, f"{line} --duration=1s")
    cpu_s = machine.cpu_seconds(server.pid)
    report = json.loads(rig.run(server, f"{line} --duration={rig.scale.run_s}s"))
    cpu_s = machine.cpu_seconds(server.pid) - cpu_s
    rig.run(server, topic)
    return report["records_per_s"], 1e6 * cpu_s / report["sent"]


def measure(rig: Rig) -> Iterator[Result]:
    def runs(flags: str, shards: int = 2) -> tuple[list[float], list[float]]:
        with rig.ringlane.directory() as path, rig.ringlane.serving(path, flags=(f"--shards={shards}",)) as server:
            rates, costs = zip(*(_bench(rig, server, flags) for _ in range(rig.scale.rounds)), strict=True)
        return list(rates), list(costs)

    small = f"{_SMALL} --partitions=16 --producers=64"
    usual = runs(small)
    for name, two, one in (("small", usual, runs(small, 1)), ("bulk", runs(_BULK), runs(_BULK, 1))):
        yield Result(f"{name} on two shards", "records/s", two[0], "one", one[0])
        yield Result(f"{name} on two shards, CPU", "µs/record", two[1], "one", one[1])
    for name, flags in (
        ("160 partitions", "--partitions=160 --producers=64"),
        ("640 connections", "--partitions=16 --producers=640"),
    ):
        yield Result(f"small with {name}, CPU", "µs/record", runs(f"{_SMALL} {flags}")[1], "a tenth", usual[1])


@contextmanager
def _watched(server: Server) -> Iterator[None]:
    """A scrape and the console's overview, each twice as often as an open console asks."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            for path in ("/metrics", "/console/overview"):
                server.admin_page(path)

    with ThreadPoolExecutor(1) as threads:
        watcher = threads.submit(watch)
        try:
            yield
        finally:
            done.set()
        # A watcher that had failed would leave a run that was not watched.
        watcher.result()


def watching(rig: Rig) -> Result:
    runs: dict[bool, list[float]] = {False: [], True: []}
    with rig.ringlane.emptied() as server:
        for is_watched in [False, True] * (rig.scale.rounds + 2):
            with _watched(server) if is_watched else nullcontext():
                runs[is_watched].append(_bench(rig, server, _BULK)[0] * 1024 / 1e6)
    return Result("bulk with metrics scraped and the console polled", "MB/s", runs[True], "unwatched", runs[False])
