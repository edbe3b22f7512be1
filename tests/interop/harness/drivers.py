"""The process that wraps one client library. docs/testing.md describes what the two sides say."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading

from .errors import ClientError
from .paths import BUILT, CLIENTS, KAFKA, LOGS
from .waiting import PATIENCE_S


def _command(name, java_options):
    match name:
        case "java":
            jars = subprocess.check_output([KAFKA / "fetch"], text=True).strip()
            return [
                *("java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", *java_options),
                *("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{BUILT}/java:{jars}/*", "Driver"),
            ]
        case "franz-go" | "kafka-go" | "sarama":
            return [BUILT / "go-driver", name]
        case "kafkajs":
            return ["node", CLIENTS / "node/driver.js"]
        case _:
            return [sys.executable, CLIENTS / "python/driver.py", name]


class Driver:
    def __init__(self, name, *java_options):
        self.name = name
        # For each running consumer, the function that takes its events.
        self.listeners = {}
        self._replies = queue.SimpleQueue()
        with (LOGS / f"{name}.log").open("ab") as log:
            self._process = subprocess.Popen(
                _command(name, java_options), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, process_group=0
            )
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def alive(self):
        return self._process.poll() is None

    def _read(self):
        try:
            for line in self._process.stdout:
                message = json.loads(line)
                if "event" not in message:
                    self._replies.put(message)
                elif listener := self.listeners.get(message["consumer"]):
                    listener(message)
        finally:
            self._replies.put(None)

    def call(self, op, **arguments):
        self._process.stdin.write(json.dumps({"op": op, **arguments}).encode() + b"\n")
        self._process.stdin.flush()
        try:
            reply = self._replies.get(timeout=PATIENCE_S)
        except queue.Empty:
            reply = None
        if reply is None:
            self.kill()
            raise AssertionError(f"{self.name} did not finish {op}; see {LOGS / self.name}.log")
        if "error" in reply:
            raise ClientError(**reply["error"])
        return reply.get("result")

    def kill(self):
        if self.alive:
            # The group includes any kcat that the driver started.
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
