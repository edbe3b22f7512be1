"""Three nodes. When isolated, each has a network namespace and a small filesystem of its own."""

import json
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

PATIENCE_S = 180
_DISK = "512m"


def wait_for(condition: Callable[[], object], patience_s: float = PATIENCE_S) -> bool:
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _run(line: str, *more: str | Path) -> None:
    subprocess.run([*line.split(), *more], check=True)


class Node:
    def __init__(self, number: int, binary: Path, root: Path, ports: list[int], isolated: bool) -> None:
        self.number, self._binary = number, binary
        self.host = f"10.0.0.{number}" if isolated else "127.0.0.1"
        self.address, self.peer_address, self.admin_address = (f"{self.host}:{port}" for port in ports)
        self.disk, self.log = root / f"disk-{number}", root / f"node-{number}.log"
        self.data = self.disk / "data"
        self.flags: list[str] = []
        self.process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._inside = ["ip", "netns", "exec", f"node{number}"] if isolated else []
        self.disk.mkdir()
        if isolated:
            _run(f"mount -t tmpfs -o size={_DISK} none", self.disk)
            _run(f"ip netns add node{number}")
            _run(f"ip link add link{number} master bridge0 up type veth peer name eth0 netns node{number}")
            for line in (f"address add {self.host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _run(f"ip -netns node{number} {line}")

    def start(self) -> None:
        if self.process is None:
            flags = [f"--data-dir={self.data}", f"--listen={self.address}", f"--admin-listen={self.admin_address}"]
            command = ["setpriv", "--pdeathsig=KILL", *self._inside, str(self._binary), "serve", *flags, *self.flags]
            with self.log.open("a") as log:
                self._log_start = log.tell()
                self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def said_since_start(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode()

    def signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def drop_packets(self, *matches: str) -> None:
        """Replaces the rules by which it drops what arrives."""
        rules = "".join(f"{match} drop; " for match in matches)
        script = f"flush ruleset; table ip faults {{ chain input {{ type filter hook input priority 0; {rules}}}; }}"
        subprocess.run([*self._inside, "nft", script], check=True)


class Cluster:
    def __init__(self, binary: Path, root: Path, isolated: bool, settings: list[str]) -> None:
        self.binary, self.isolated = binary, isolated
        if isolated:
            # This process has mount and network namespaces of its own, so none of this outlives it.
            _run("mount -t tmpfs none /run")
            for line in ("link set lo up", "link add bridge0 up type bridge", "address add 10.0.0.9/24 dev bridge0"):
                _run(f"ip {line}")
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(9)]
        self.nodes = [Node(number, binary, root, ports[number - 1 :: 3], isolated) for number in (1, 2, 3)]
        self.bootstrap = ",".join(node.address for node in self.nodes)
        voters = ",".join(f"{node.number}@{node.peer_address}" for node in self.nodes)
        for node in self.nodes:
            node.flags = [f"--node-id={node.number}", f"--voters={voters}", "--shards=2", "--memory=128MiB"]
            node.flags += [f"--set={setting}" for setting in settings]

    def command(self, line: str) -> list[str]:
        return [str(self.binary), *line.split(), "--json", f"--bootstrap={self.bootstrap}"]

    def ask(self, line: str) -> Any:
        """None if the command fails."""
        done = subprocess.run(self.command(line), capture_output=True, check=False)
        return json.loads(done.stdout) if done.returncode == 0 else None

    def is_whole(self) -> bool:
        described = self.ask("cluster describe")
        if not described or sum(not it["fenced"] for it in described["brokers"]) < 3 or len(described["voters"]) != 3:
            return False
        return not described["under_replicated_partitions"] and not described["leaderless_partitions"]

    def close(self) -> None:
        for node in self.nodes:
            node.kill()
