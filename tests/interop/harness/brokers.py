"""Starts, kills and restarts either broker, on loopback, with its data in a fresh folder."""

import http.client
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing

from .paths import BUILT, KAFKA, LOGS
from .waiting import wait_for
from .wire import Wire

# What both brokers are started with, to shorten their waits. All else is at its default.
SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.heartbeat.interval.ms": 200,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.min.session.timeout.ms": 1000,
    "log.cleaner.backoff.ms": 200,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 200,
    "offsets.retention.check.interval.ms": 500,
    "offsets.retention.minutes": 1,
}


def free_ports(count):
    """Ports below the ephemeral range, where no outgoing connection takes one during a restart."""
    ports = []
    for port in random.sample(range(10_000, 32_000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("no free port")


class Broker:
    def __init__(self):
        self.port, self.second_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        # Not under /tmp, which may be in memory and refuse direct I/O.
        self.directory = tempfile.mkdtemp(prefix="data-", dir=BUILT)
        self.log = LOGS / f"{type(self).__name__.lower()}.log"
        self.process = None

    @property
    def running(self):
        return self.process is not None

    def start(self):
        settings = [word for name, value in SETTINGS.items() for word in ("--set", f"{name}={value}")]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                # The broker must not outlive a harness that is killed outright.
                ["setpriv", "--pdeathsig=KILL", *self.command(), *settings],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(self._serving, f"the broker to be ready; see {self.log}", patience_s=120)

    def _serving(self):
        self.check_alive()
        try:
            return self.ready()
        except ConnectionError:
            return False

    def check_alive(self):
        if self.running and (status := self.process.poll()) is not None:
            self.process = None
            last_words = self.log.read_text(errors="replace")[-2000:]
            raise AssertionError(f"the broker exited with status {status}:\n{last_words}")

    def kill(self):
        """kill -9."""
        self.check_alive()
        self.process.kill()
        self.process.wait()
        self.process = None

    def crash_and_restart(self):
        self.kill()
        self.start()

    def destroy(self):
        if self.running:
            self.kill()
        shutil.rmtree(self.directory)


class Ringlane(Broker):
    def __init__(self, binary):
        super().__init__()
        self.binary = binary

    def command(self):
        return [
            *(self.binary, "serve", "--data-dir", self.directory, "--shards", "2"),
            *("--listen", self.address, "--admin-listen", f"127.0.0.1:{self.second_port}"),
        ]

    def ready(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.second_port, timeout=30)) as admin:
            admin.request("GET", "/ready")
            return admin.getresponse().status == 200


class Kafka(Broker):
    def command(self):
        return [
            # The optimising compiler would take a core from the clients and never repay it.
            *("env", "KAFKA_OPTS=-XX:TieredStopAtLevel=1"),
            *(KAFKA / "run", "--dir", self.directory),
            *("--port", str(self.port), "--controller-port", str(self.second_port)),
            # A killed node may register again only when its old session has run out.
            *("--set", "broker.session.timeout.ms=6000", "--set", "broker.heartbeat.interval.ms=500"),
        ]

    def ready(self):
        return Wire(self.port).all_partitions_led()
