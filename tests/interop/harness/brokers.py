"""Starts, kills and restarts either broker, on loopback, with its data in a fresh folder."""

import http.client
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing

from .paths import BUILT, KAFKA, LOGS
from .waiting import PATIENCE_S, wait_for
from .wire import Wire

# What both brokers are started with, to shorten their waits. All else is at its default.
SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.heartbeat.interval.ms": 200,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.share.assignment.interval.ms": 0,
    "group.share.heartbeat.interval.ms": 200,
    "group.share.min.heartbeat.interval.ms": 100,
    "group.share.min.record.lock.duration.ms": 1000,
    "log.cleaner.backoff.ms": 200,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 200,
    "offsets.retention.check.interval.ms": 500,
    "offsets.retention.minutes": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "share.coordinator.state.topic.num.partitions": 3,
}

# What Ringlane does by default on three nodes.
KAFKA_REPLICATION = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    "offsets.topic.num.partitions": 16,
    "offsets.topic.replication.factor": 3,
    "share.coordinator.state.topic.min.isr": 2,
    "share.coordinator.state.topic.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "transaction.state.log.num.partitions": 16,
    "transaction.state.log.replication.factor": 3,
}

# A port that was handed out is not free, even before its broker has bound it.
_untried_ports = iter(random.sample(range(10_000, 32_000), 5000))


def _flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def free_ports(count):
    """Ports below the ephemeral range, where no outgoing connection takes one during a restart."""
    ports = []
    for port in _untried_ports:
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
    def __init__(self, settings=None, node_id=1):
        self.settings = SETTINGS | (settings or {})
        self.flags = []
        # For Kafka. The optimising compiler would take a core from the clients and never repay it.
        self.java_options = ["-XX:TieredStopAtLevel=1"]
        # Its whole environment, if that is not the harness's.
        self.variables = None
        self.id = node_id
        # The other nodes of a cluster reach it on the peer port.
        self.port, self.admin_port, self.peer_port = free_ports(3)
        # In a cluster: every node, as ID@HOST:PORT,...
        self.voters = None
        self.address = f"127.0.0.1:{self.port}"
        # Not under /tmp, which may be in memory and refuse direct I/O.
        self.directory = tempfile.mkdtemp(prefix="data-", dir=BUILT)
        self.log = LOGS / f"{type(self).__name__.lower()}-{self.port}.log"
        self.process = None
        self.wire = Wire(self.port)

    @property
    def running(self):
        return self.process is not None

    def start(self):
        self.spawn()
        self.wait_until_ready()

    def spawn(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                # The broker must not outlive a harness that is killed outright.
                ["setpriv", "--pdeathsig=KILL", *self.command(), *self.flags, *_flags(self.settings)],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self):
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

    def stop(self):
        """SIGTERM."""
        self.check_alive()
        self.process.terminate()
        self.process.wait(PATIENCE_S)
        self.process = None

    def crash_and_restart(self):
        self.kill()
        self.start()

    def destroy(self):
        if self.running:
            self.kill()
        shutil.rmtree(self.directory)


class Ringlane(Broker):
    def __init__(self, binary, settings=None, node_id=1):
        super().__init__(settings, node_id)
        self.binary = binary

    def command(self):
        return [
            *(self.binary, "serve", "--data-dir", self.directory, "--shards", "2"),
            *("--listen", self.address, "--admin-listen", f"127.0.0.1:{self.admin_port}"),
            *(("--node-id", str(self.id), "--voters", self.voters) if self.voters else ()),
        ]

    def ready(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=30)) as admin:
            admin.request("GET", "/ready")
            return admin.getresponse().status == 200


class Kafka(Broker):
    def command(self):
        in_cluster = {"node.id": self.id, "controller.quorum.voters": self.voters} | KAFKA_REPLICATION
        return [
            *("env", "KAFKA_OPTS=" + " ".join(self.java_options)),
            *(KAFKA / "run", "--dir", self.directory),
            *("--port", str(self.port), "--controller-port", str(self.peer_port)),
            # A killed node may register again only when its old session has run out.
            *("--set", "broker.session.timeout.ms=6000", "--set", "broker.heartbeat.interval.ms=500"),
            *(_flags(in_cluster) if self.voters else ()),
        ]

    def ready(self):
        return self.wire.all_partitions_led()
