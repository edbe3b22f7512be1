"""The faults. They overlap, but none takes the last copy of anything."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

from .cluster import Cluster, Node, wait_for

_FAULTS = ["kill", "kill all", "pause", "damage", "wipe", "isolate", "one-way partition", "packet loss", "full disk"]
_DECK = [*_FAULTS, "heal", "heal", "heal"]


class Nemesis:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster, self._random = cluster, random.Random(seed)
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
                others = [each for each in self._cluster.nodes if each is not node]
                node.drop_packets(*(f"ip saddr {each.host}" for each in others))
                for each in others:
                    each.drop_packets(f"ip saddr {node.host}")
            case "one-way partition":
                node.drop_packets(f"ip saddr {other.host}")
            case "packet loss":
                node.drop_packets("numgen random mod 100 < 20")
            case "full disk":
                if not wait_for(lambda: self._fill_disk(node)):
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

    def _fill_disk(self, node: Node) -> bool:
        """The node may take or free space meanwhile, so one try may not do."""
        with suppress(OSError), (node.disk / "ballast").open("ab") as ballast:
            os.posix_fallocate(ballast.fileno(), ballast.tell(), shutil.disk_usage(node.disk).free)
        return shutil.disk_usage(node.disk).free == 0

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
            (node.disk / "ballast").unlink(missing_ok=True)
            node.signal(signal.SIGCONT)
            node.start()

    def restore(self) -> bool:
        """Ends every fault, and waits until every replica is in sync."""

        def is_restored() -> bool:
            self.heal()
            return self._cluster.is_whole()

        return wait_for(is_restored)
