"""Three nodes of each broker, all on the brokers' cores, with three replicas and two needed in sync."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from .brokers import TOPIC, Kafka, Ringlane, Server
from .machine import free_ports, wait_for

_NODES = (1, 2, 3)
_Node = TypeVar("_Node")


def _voters(ports: list[int]) -> str:
    return ",".join(f"{node}@127.0.0.1:{port}" for node, port in zip(_NODES, ports, strict=True))


@contextmanager
def _together(nodes: list[AbstractContextManager[_Node]]) -> Iterator[list[_Node]]:
    """None is ready before the others have started. The threads stay, since a broker dies with its parent thread."""
    with ThreadPoolExecutor(len(nodes)) as threads, ExitStack() as running:
        started = [threads.submit(running.enter_context, node) for node in nodes]
        for each in started:
            each.exception()
        yield [each.result() for each in started]


def _as_one(servers: list[Server]) -> Server:
    return replace(servers[0], other_pids=tuple(server.pid for server in servers[1:]))


class RinglaneCluster:
    name = Ringlane.name

    def __init__(self, node: Ringlane) -> None:
        self._node = node

    @contextmanager
    def nodes(self) -> Iterator[list[Server]]:
        voters = _voters(free_ports(len(_NODES)))
        with self._node.directory() as directory:
            flags = [(f"--node-id={node}", f"--voters={voters}") for node in _NODES]
            with _together([self._node.serving(directory / each[0][-1], flags=each) for each in flags]) as servers:
                yield servers

    @contextmanager
    def emptied(self) -> Iterator[Server]:
        with self.nodes() as servers:
            yield _as_one(servers)


class KafkaCluster:
    name = Kafka.name

    def __init__(self, nodes: list[Kafka]) -> None:
        self._nodes = nodes

    @classmethod
    @contextmanager
    def started(cls, parent: Path, cpus: list[int]) -> Iterator["KafkaCluster"]:
        ports = free_ports(len(_NODES))
        shared = {
            "controller.quorum.voters": _voters(ports),
            "default.replication.factor": "3",
            "min.insync.replicas": "2",
            "num.replica.fetchers": str(len(cpus)),
            "replica.socket.receive.buffer.bytes": "-1",
        }
        nodes = [
            Kafka.started(parent, cpus, controller_port=port, own_settings=shared | {"node.id": str(node)})
            for node, port in zip(_NODES, ports, strict=True)
        ]
        with _together(nodes) as started:
            yield cls(started)

    @contextmanager
    def emptied(self) -> Iterator[Server]:
        with self._nodes[0].emptied():
            yield _as_one([node.server for node in self._nodes])
        wait_for(lambda: not any(node.holds(TOPIC) for node in self._nodes), "Kafka to delete its topic")
