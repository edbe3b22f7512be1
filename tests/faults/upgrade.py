"""A cluster of the last release is upgraded one node at a time under load, with a step back on the way.

Its clients log in and its cluster ports have no secret, so it must also secure those by itself.
"""

import hashlib
import json
import random
import shutil
import subprocess
import time
from pathlib import Path

from .clients import Clients
from .cluster import OWN_HOST, PATIENCE_S, BrokenError, Cluster, Node, expect, wait_for

OLD, NEW = 1, 2


def _stored_format(node: Node) -> int:
    return json.loads((node.data / "manifest.json").read_text())["format"]


def _contents(directory: Path) -> dict[Path, tuple[int, bytes]]:
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes() if path.is_file() else b"").digest())
        for path in directory.rglob("*")
    }


class Upgrade:
    def __init__(self, cluster: Cluster, clients: Clients, released: Path, step_s: int, seed: int) -> None:
        self._cluster, self._clients, self._step_s = cluster, clients, step_s
        self._old, self._new = released, cluster.binary
        self._random = random.Random(seed)

    def run(self) -> None:
        self._carry_load(OLD)
        controller = self._cluster.ask("cluster describe")["controller_id"]
        first, second, last = sorted(self._cluster.nodes, key=lambda node: node.number == controller)

        # The released controller drops what these two register. The second is not restarted before the rise.
        self._restart(first, self._new, OLD)
        self._restart(second, self._new, OLD)
        # A new controller takes over, and sends the release a snapshot.
        self._restart(last, self._old, OLD, wipe=True)
        # Every node will have run the new release, but this one has gone back.
        self._restart(first, self._old, OLD)
        self._restart(last, self._new, OLD)
        # It joins a cluster that has no secret yet, so it needs none.
        self._restart(last, self._new, OLD, wipe=True)

        print(f"node {first.number}, the last of the old release, is down")
        self._stop(first)
        self._carry_load(OLD)
        self._start(first, self._new, NEW)

        self._check_secured()
        self._stop(second)
        self._check_no_way_back(second)
        self._start(second, self._new, NEW)

    def _restart(self, node: Node, binary: Path, version: int, wipe: bool = False) -> None:
        self._stop(node)
        if wipe:
            print(f"node {node.number} loses its disk")
            shutil.rmtree(node.data)
        self._start(node, binary, version)

    def _stop(self, node: Node) -> None:
        if self._random.random() < 0.25:
            node.kill()
        else:
            expect(node.stop() == 0, f"node {node.number} did not stop cleanly")

    def _start(self, node: Node, binary: Path, version: int) -> None:
        print(f"node {node.number} starts the {'new' if binary == self._new else 'old'} release")
        node.binary = binary
        node.start()

        def is_back() -> bool:
            self._check_running()
            return " ready " in node.said_since_start() and self._cluster.is_whole()

        expect(wait_for(is_back), f"the cluster did not become whole with node {node.number}")
        self._carry_load(version)

    def _check_running(self) -> None:
        for node in self._cluster.nodes:
            expect(not node.process or node.process.poll() is None, f"node {node.number} exited: {node.last_words()}")

    def _carry_load(self, version: int) -> None:
        """Every kind of client must get on, and every node then be at this version."""
        before = self._clients.progress()
        time.sleep(self._step_s)

        def idle() -> list[str]:
            self._check_running()
            return [name for name, count in self._clients.progress().items() if count == before[name]]

        expect(wait_for(lambda: not idle()), f"these clients stopped: {idle()}")
        if version == NEW:
            wait_for(lambda: self._versions() == {NEW})
        expect(self._versions() == {version}, f"the nodes show the versions {self._versions()}, and not {version}")

    def _versions(self) -> set[int]:
        upgraded = [node for node in self._cluster.nodes if node.process and node.binary == self._new]
        shown = {int(value) for node in upgraded for value in node.metric("ringlane_cluster_version")}
        return shown | {_stored_format(node) for node in self._cluster.nodes}

    def _expect_refusal(self, binary: Path, flags: list[str], cause: str) -> None:
        own = [f"--listen={OWN_HOST}:0", f"--cluster-listen={OWN_HOST}:0", "--admin-listen=127.0.0.1:0"]
        try:
            done = subprocess.run(
                [binary, "serve", *own, *flags], capture_output=True, text=True, timeout=PATIENCE_S, check=False
            )
        except subprocess.TimeoutExpired:
            raise BrokenError(f"a node kept running that should have been refused with {cause!r}") from None
        said = done.stderr.rstrip().rpartition("\n")[2]
        expect(done.returncode == 1 and cause in said, f"a node should have been refused with {cause!r}: {said}")

    def _check_secured(self) -> None:
        print("newcomers are refused without the generated secret, or with the old release")
        files = [node.data / "cluster.secret" for node in self._cluster.nodes]
        expect(wait_for(lambda: all(file.exists() for file in files)), "the cluster generated no secret")
        flags = ["--node-id=4", f"--voters={self._cluster.voters}", "--shards=1", "--memory=32MiB"]
        root = self._cluster.root
        self._expect_refusal(self._new, [*flags, f"--data-dir={root / 'stranger'}"], "--cluster-secret")
        flags += [f"--data-dir={root / 'latecomer'}", f"--cluster-secret={files[0]}"]
        self._expect_refusal(self._old, flags, f"the cluster is at version {NEW}")
        described = self._cluster.ask("cluster describe")
        expect(len(described["brokers"]) == 3, "a refused node was registered")
        expect(described["cluster_version"] == NEW, "`cluster describe` does not show the version")

    def _check_no_way_back(self, node: Node) -> None:
        print(f"the old release refuses the directory of node {node.number}")
        before = _contents(node.data)
        self._expect_refusal(self._old, [*node.flags, f"--data-dir={node.data}"], f"is in format {NEW}")
        expect(_contents(node.data) == before, "the old release changed a directory that it refused")
