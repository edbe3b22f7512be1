"""Three nodes. When isolated, each has a network namespace and a small filesystem of its own."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .disks import Disk, LoopDisk

PATIENCE_S = 180
# This process's address, when isolated.
OWN_HOST = "10.0.0.9"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_USER, _PASSWORD = "admin", "a password for tests"


class BrokenError(Exception):
    """The steps after this one would prove nothing."""


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise BrokenError(problem)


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
    def __init__(self, number: int, binary: Path, root: Path, ports: list[int], disk: type[Disk] | None) -> None:
        """With a `disk` it is isolated."""
        isolated = disk is not None
        self.number, self.binary = number, binary
        self.host = f"10.0.0.{number}" if isolated else "127.0.0.1"
        self.address, self.peer_address, self.admin_address = (f"{self.host}:{port}" for port in ports)
        self.log, self.data = root / f"node-{number}.log", root / f"disk-{number}/data"
        self.flags: list[str] = []
        self.scheme = "plaintext"
        self.variables = dict(os.environ)
        self.process: subprocess.Popen[bytes] | None = None
        self._log_start = self._log_mark = 0
        self._inside = ["ip", "netns", "exec", f"node{number}"] if isolated else []
        self.data.parent.mkdir()
        if disk:
            self.disk = disk(self.data.parent)
            _run(f"ip netns add node{number}")
            _run(f"ip link add link{number} master bridge0 up type veth peer name eth0 netns node{number}")
            for line in (f"address add {self.host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _run(f"ip -netns node{number} {line}")

    def start(self) -> None:
        if self.process is None:
            flags = [f"--data-dir={self.data}", f"--listen={self.scheme}://{self.address}"]
            flags.append(f"--admin-listen={self.admin_address}")
            command = ["setpriv", "--pdeathsig=KILL", *self._inside, str(self.binary), "serve", *flags, *self.flags]
            with self.log.open("a") as log:
                self._log_start = log.tell()
                self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.variables)

    def said_since_start(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode()

    def forget_what_it_said(self) -> None:
        self._log_mark = self.log.stat().st_size

    def said_lately(self) -> str:
        return self.log.read_bytes()[self._log_mark :].decode()

    def loop_disk(self) -> LoopDisk:
        assert isinstance(self.disk, LoopDisk)
        return self.disk

    def probe(self, route: str) -> int:
        """The status of its answer."""
        try:
            with HTTP.open(f"http://{self.admin_address}{route}", timeout=5) as page:
                return page.status
        except urllib.error.HTTPError as error:
            return error.code

    def last_words(self) -> str:
        return self.said_since_start().rstrip().rpartition("\n")[2]

    def metric(self, name: str) -> list[float]:
        """Its samples. There must be some."""
        with HTTP.open(f"http://{self.admin_address}/metrics", timeout=PATIENCE_S) as page:
            lines = page.read().decode().splitlines()
        if samples := [float(line.split()[-1]) for line in lines if line.startswith((name + "{", name + " "))]:
            return samples
        raise LookupError(f"node {self.number} has no metric {name}")

    def signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def stop(self) -> int:
        """Sends SIGTERM, and returns its exit status."""
        assert self.process
        self.process.terminate()
        status, self.process = self.process.wait(PATIENCE_S), None
        return status

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            # A process cannot end while its writes hang.
            if self._inside:
                self.disk.unblock()
            self.process.wait()
        self.process = None

    def drop_packets(self, *matches: str, verdict: str = "drop") -> None:
        """Replaces the rules by which it drops what arrives."""
        rules = "".join(f"{match} {verdict}; " for match in matches)
        script = f"flush ruleset; table ip faults {{ chain input {{ type filter hook input priority 0; {rules}}}; }}"
        subprocess.run([*self._inside, "nft", script], check=True)


class Cluster:
    def __init__(self, binary: Path, root: Path, disk: type[Disk] | None, settings: list[str]) -> None:
        self.binary, self.root, self.isolated = binary, root, disk is not None
        self.client_settings: dict[str, str] = {}
        self._variables = dict(os.environ)
        if self.isolated:
            # This process has mount and network namespaces of its own, so none of this outlives it.
            _run("mount -t tmpfs none /run")
            for line in ("link set lo up", "link add bridge0 up type bridge"):
                _run(f"ip {line}")
            _run(f"ip address add {OWN_HOST}/24 dev bridge0")
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(9)]
        self.nodes = [Node(number, binary, root, ports[number - 1 :: 3], disk) for number in (1, 2, 3)]
        self.bootstrap = ",".join(node.address for node in self.nodes)
        self.voters = ",".join(f"{node.number}@{node.peer_address}" for node in self.nodes)
        for node in self.nodes:
            node.flags = [f"--node-id={node.number}", f"--voters={self.voters}", "--shards=2", "--memory=128MiB"]
            node.flags += [f"--set={setting}" for setting in settings]

    def require_logins(self) -> None:
        """Call before the nodes start."""
        for node in self.nodes:
            node.scheme = "sasl_plaintext"
            node.variables["RINGLANE_BOOTSTRAP_USER"] = f"{_USER}:{_PASSWORD}"
        self._variables |= {"RINGLANE_USER": _USER, "RINGLANE_PASSWORD": _PASSWORD}
        self.client_settings = {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "SCRAM-SHA-256",
            "sasl.username": _USER,
            "sasl.password": _PASSWORD,
        }

    def isolate(self, node: Node, resets: bool = False) -> None:
        """Clients still reach it. With `resets`, the ports look closed."""
        only, verdict = (" tcp flags & rst == 0", "reject with tcp reset") if resets else ("", "drop")
        others = [each for each in self.nodes if each is not node]
        node.drop_packets(*(f"ip saddr {each.host}{only}" for each in others), verdict=verdict)
        for each in others:
            each.drop_packets(f"ip saddr {node.host}{only}", verdict=verdict)

    def block_dials(self, callers: list[Node], callees: list[Node]) -> None:
        """Drops the packets of the connections that they have opened to those cluster ports, and of new ones."""
        for callee in callees:
            port = callee.peer_address.rpartition(":")[2]
            callee.drop_packets(*(f"ip saddr {caller.host} tcp dport {port}" for caller in callers))

    def command(self, line: str) -> list[str]:
        return [str(self.binary), *line.split(), "--json", f"--bootstrap={self.bootstrap}"]

    def ask(self, line: str) -> Any:
        """None if the command fails."""
        done = subprocess.run(self.command(line), capture_output=True, env=self._variables, check=False)
        return json.loads(done.stdout) if done.returncode == 0 else None

    def is_whole(self) -> bool:
        described = self.ask("cluster describe")
        if not described or sum(not it["fenced"] for it in described["brokers"]) < 3 or len(described["voters"]) != 3:
            return False
        return not described["under_replicated_partitions"] and not described["leaderless_partitions"]

    def close(self) -> None:
        for node in self.nodes:
            node.kill()
            if self.isolated:
                node.disk.unblock()
