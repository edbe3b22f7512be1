"""The faults. They overlap, but none takes the last copy of anything."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import closing

from .availability import BOUND_S, Availability
from .cluster import Cluster, Node, wait_for

# With only one of these, on one node, every partition must go on.
_SICKNESSES = ["hung disk", "slow disk", "full disk", "isolate", "one-way partition", "unreachable", "cannot dial"]
_FAULTS = ["kill", "kill all", "pause", "damage", "wipe", "packet loss", "one sick node", *_SICKNESSES]
_DECK = [*_FAULTS, "one sick node", *["heal"] * 5]


class Nemesis:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster, self.seed, self._random = cluster, seed, random.Random(seed)
        self.tried: Counter[str] = Counter()
        # Nodes that ended by themselves, and clusters that did not mend.
        self.failures: list[str] = []
        # Damage can lie unnoticed, so only one node's files ever get any.
        self._victim = self._random.choice(cluster.nodes)

    def rage(self, seconds: float) -> None:
        """Goes on past its time until every fault has been tried."""
        assert self._cluster.isolated, "disks are filled only in a namespace"
        end, deck = time.monotonic() + seconds, list[str]()
        while (time.monotonic() < end or not self.tried.keys() >= set(_FAULTS)) and not self.failures:
            deck = deck or self._random.sample(_DECK, len(_DECK))
            fault, (node, other) = deck.pop(), self._random.sample(self._cluster.nodes, 2)
            self.tried[fault] += 1
            self._strike(fault, node, other)
            time.sleep(self._random.uniform(0, 6))

    def _strike(self, fault: str, node: Node, other: Node) -> None:
        self.note_crashes()
        match fault:
            case "kill":
                node.kill()
            case "kill all":
                for each in self._cluster.nodes:
                    each.signal(signal.SIGKILL)
                self._cluster.close()
                self.heal()
            case "pause":
                node.signal(signal.SIGSTOP)
            case "isolate":
                self._cluster.isolate(node)
            case "unreachable":
                self._cluster.block_dials([it for it in self._cluster.nodes if it is not node], [node])
            case "cannot dial":
                self._cluster.block_dials([node], [it for it in self._cluster.nodes if it is not node])
            case "hung disk":
                node.loop_disk().freeze()
            case "slow disk":
                if node.process:
                    node.loop_disk().throttle(node.process.pid, self._random.choice([2, 10]) << 20)
            case "one sick node":
                self._check_availability(self._random.choice(_SICKNESSES), node, other)
            case "one-way partition":
                node.drop_packets(f"ip saddr {other.host}")
            case "packet loss":
                node.drop_packets("numgen random mod 100 < 20")
            case "full disk":
                if not wait_for(node.disk.fill):
                    self.failures.append(f"the disk of node {node.number} could not be filled")
            case "damage" | "wipe":
                if not self._restore_or_note(f"before a {fault}"):
                    return
                node = self._victim if fault == "damage" else node
                node.kill()
                if fault == "damage":
                    self._flip_a_bit(node)
                else:
                    shutil.rmtree(node.data)
                self._restore_or_note(f"after a {fault} of node {node.number}")
            case _:
                self.heal()

    def _restore_or_note(self, when: str) -> bool:
        if not (is_whole := self.restore()):
            self.failures.append(f"the cluster did not become whole {when}")
        return is_whole

    def _check_availability(self, sickness: str, node: Node, other: Node) -> None:
        if not self._restore_or_note(f"before a lone {sickness}"):
            return
        with closing(Availability(self._cluster)) as clients:
            if not wait_for(clients.is_flowing):
                self.failures.append("new clients got nowhere on a whole cluster")
                return
            self._strike(sickness, node, other)
            silence, what = clients.watch(at_least_s=8)
            if silence >= BOUND_S:
                self.failures.append(f"with only {sickness!r} on node {node.number}, no {what} for {silence:.1f} s")
            self.heal()

    def freeze_disks(self, seconds: float) -> None:
        """Each disk hangs now and then, for less than a session or for more, and sometimes beside another."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            disk = self._random.choice(self._cluster.nodes).loop_disk()
            disk.freeze()
            self.tried["hung disk"] += 1
            time.sleep(self._random.choice([0.3, 1.5, 3, 4, 6]) * self._random.uniform(0.8, 1.2))
            for node in self._cluster.nodes:
                if self._random.random() < 0.75:
                    node.disk.unblock()
            time.sleep(self._random.uniform(0, 1.5))

    def _flip_a_bit(self, node: Node) -> None:
        parts = ("logs", "shards-1", "controller", "metadata-copy")
        files = [path for part in parts for path in (node.data / part).rglob("*")]
        path = self._random.choice(sorted(path for path in files if path.is_file() and path.stat().st_size))
        with path.open("r+b") as file:
            contents = file.read().rstrip(b"\0") or b"\0"
            at = self._random.randrange(len(contents))
            os.pwrite(file.fileno(), bytes([contents[at] ^ 1]), at)

    def note_crashes(self) -> None:
        for node in self._cluster.nodes:
            if node.process and node.process.poll() is not None:
                said, last_words = node.said_since_start(), node.last_words()
                # A full disk may keep a node from starting, but a running one must wait for room.
                if "No space left" not in last_words or " ready " in said:
                    self.failures.append(f"node {node.number} exited with {node.process.returncode}: {last_words}")
                node.kill()

    def heal(self) -> None:
        self.note_crashes()
        for node in self._cluster.nodes:
            if self._cluster.isolated:
                node.drop_packets()
                node.disk.cure()
            node.signal(signal.SIGCONT)
            node.start()

    def restore(self) -> bool:
        """Ends every fault, and waits until every replica is in sync."""

        def is_restored() -> bool:
            self.heal()
            return self._cluster.is_whole()

        return wait_for(is_restored)
