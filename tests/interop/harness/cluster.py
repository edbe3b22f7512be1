"""Three nodes of either broker, which stand in for one in a scenario that is marked `three_nodes`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .brokers import Broker
from .waiting import wait_for
from .wire import Wire


class Cluster:
    def __init__(self, new_broker: Callable[..., Broker], settings: dict[str, Any] | None = None) -> None:
        self.nodes = {node_id: new_broker(settings, node_id) for node_id in (1, 2, 3)}
        for node in self.nodes.values():
            node.voters = ",".join(f"{each.id}@127.0.0.1:{each.peer_port}" for each in self.nodes.values())
        self.address = ",".join(node.address for node in self.nodes.values())
        self.wire = ClusterWire(self)

    @property
    def running(self) -> bool:
        return all(node.running for node in self.nodes.values())

    def running_nodes(self) -> list[Broker]:
        return [node for node in self.nodes.values() if node.running]

    def start(self) -> None:
        """Starts the nodes that are down, and waits until every replica is in sync."""
        down = [node for node in self.nodes.values() if not node.running]
        for node in down:
            node.spawn()
        for node in down:
            node.wait_until_ready()

        def whole(node: Broker) -> bool:
            known = node.wire.metadata(None)
            partitions = [each for topic in known.topics for each in topic.partitions]
            return len(known.brokers) == 3 and all(len(it.isr_nodes) == len(it.replica_nodes) for it in partitions)

        wait_for(lambda: all(map(whole, self.nodes.values())), "every replica to be in sync", patience_s=120)

    def leader(self, topic: str, partition: int = 0) -> Broker:
        """The node that leads the partition, once a running one does."""

        def leader_id() -> int | None:
            (found,) = self.wire.metadata([topic]).topics
            return next((each.leader_id for each in found.partitions if each.partition_index == partition), None)

        return self._running(leader_id, f"a leader of {topic}-{partition}")

    def coordinator(self, key: str, kind: str = "group") -> Broker:
        return self._running(lambda: self.wire.find_coordinator(key, kind), f"a running coordinator of {key}")

    def _running(self, node_id: Callable[[], int | None], what: str | Callable[[], str]) -> Broker:
        return wait_for(lambda: (node := self.nodes.get(node_id())) and node.running and node, what)

    def check_alive(self) -> None:
        for node in self.nodes.values():
            node.check_alive()

    def kill(self) -> None:
        for node in self.running_nodes():
            node.kill()

    def crash_and_restart(self) -> None:
        self.kill()
        self.start()

    def destroy(self) -> None:
        with ExitStack() as cleanup:
            for node in self.nodes.values():
                cleanup.callback(node.destroy)


class ClusterWire(Wire):
    """Sends each request to the node that should take it, or else to any that runs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def ask(self, request: Any) -> Any:
        return self._cluster.running_nodes()[0].wire.ask(request)

    def at_leader(self, topic: str, partition: int = 0) -> Wire:
        return self._cluster.leader(topic, partition).wire

    def at_coordinator(self, key: str, kind: str = "group") -> Wire:
        return self._cluster.coordinator(key, kind).wire
