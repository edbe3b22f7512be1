"""Three nodes of each broker, all on the brokers' cores, with three replicas and two needed in sync."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from .brokers import MEMORY_MIB, Ringlane, Server, kafka_node
from .machine import free_ports

_NODES = (1, 2, 3)


def _voters(ports: list[int]) -> str:
    return ",".join(f"{node}@127.0.0.1:{port}" for node, port in zip(_NODES, ports, strict=True))


@contextmanager
def _together(nodes: Sequence[AbstractContextManager[Server]]) -> Iterator[list[Server]]:
    """None is ready before the others have started. The threads stay, since a broker dies with its parent thread."""
    with ThreadPoolExecutor(len(nodes)) as threads, ExitStack() as running:
        started = [threads.submit(running.enter_context, node) for node in nodes]
        for each in started:
            each.exception()
        yield [each.result() for each in started]


@contextmanager
def ringlane_cluster(
    ringlane: Ringlane, flags: tuple[str, ...] = (), memory_mib: int = MEMORY_MIB
) -> Iterator[list[Server]]:
    voters = _voters(free_ports(len(_NODES)))
    with ringlane.directory() as directory:
        nodes = [
            ringlane.serving(
                directory / str(node), flags=(f"--node-id={node}", f"--voters={voters}", *flags), memory_mib=memory_mib
            )
            for node in _NODES
        ]
        with _together(nodes) as servers:
            yield servers


def kafka_cluster(parent: Path, cpus: list[int], host: str) -> AbstractContextManager[list[Server]]:
    ports = free_ports(len(_NODES))
    shared = {
        "controller.quorum.voters": _voters(ports),
        "default.replication.factor": "3",
        "min.insync.replicas": "2",
        "num.replica.fetchers": str(len(cpus)),
        "replica.socket.receive.buffer.bytes": "-1",
    }
    return _together(
        [
            kafka_node(parent, cpus, controller_port=port, own_settings=shared | {"node.id": str(node)}, host=host)
            for node, port in zip(_NODES, ports, strict=True)
        ]
    )
