"""The targets that hold Ringlane against itself."""

from statistics import median

from .brokers import Broker, Ringlane
from .counts import Counts, count
from .operations import queues
from .operations.plan import Rig
from .runs import Generator
from .targets import Target, at_least, growth
from .workloads import SMALL, WIDE, Workload


def shards(ringlane: Ringlane, generator: Generator) -> list[Target]:
    """More shards than cores show how counts grow, and not how time does."""

    def counts(workload: Workload, records: int, shard_count: int) -> Counts:
        with ringlane.directory() as path, ringlane.serving(path, flags=(f"--shards={shard_count}",)) as server:
            return count(generator, Broker("ringlane", [server], ringlane.binary), workload, records)

    return [
        target
        for workload, records in ((SMALL, 500_000), (WIDE, 5000))
        for target in growth(workload.name, counts(workload, records, 2), counts(workload, records, 32))
    ]


def ordered_queues(rig: Rig) -> list[Target]:
    queues.build()
    targets = []
    with rig.ringlane.emptied() as server:
        records = rig.scale.waiting_records
        queues.fill(rig, server, records)
        for consumers in (8, 64):
            runs = [
                [queues.work(rig, server, records, consumers, ordered) for ordered in (False, True)]
                for _ in range(rig.scale.rounds)
            ]
            unordered, ordered = map(median, zip(*runs, strict=True))
            measure = f"{consumers} consumers in order of key, of the unordered rate"
            targets.append(
                at_least(0.5, measure, ordered / unordered, f"{ordered:,.0f} and {unordered:,.0f} records/s")
            )
    return targets
