"""One of three nodes is killed, and the controller must move its share of many partitions."""

import json
from dataclasses import dataclass

from ..clusters import ringlane_cluster
from ..machine import output_of
from ..operations.groups import LOAD
from . import wire
from .dimensions import TOPIC, Rig, create_large_topic

PARTITIONS = 50_000
TARGET_S = 5.0
_MEMORY_MIB = 4096


@dataclass(frozen=True)
class Failover:
    # From the kill until each partition that the node led has acknowledged a write.
    seconds: float
    has_controller_changed: bool

    @property
    def has_passed(self) -> bool:
        return self.seconds < TARGET_S and not self.has_controller_changed


def measure(rig: Rig) -> Failover:
    with ringlane_cluster(rig.ringlane, ("--shards=2",), _MEMORY_MIB) as nodes:
        with wire.connections(nodes[0], 1) as (connection,):
            create_large_topic(connection, PARTITIONS)
            rig.run(nodes[0], "cluster wait")
            before = wire.controller(connection)
        survivor, victim = nodes[before[0] - 1], before[0] % 3 + 1
        flags = f"-bootstrap={survivor.address} -topic={TOPIC} -node={victim} -pid={nodes[victim - 1].pid}"
        report = output_of([str(LOAD), *flags.split(), "failover"], rig.generator_cpus)
        with wire.connections(survivor, 1) as (connection,):
            return Failover(json.loads(report)["figure"], wire.controller(connection) != before)
