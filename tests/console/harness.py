"""Three real nodes, and ways to look at their console."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

BINARY = os.environ["RINGLANE"]
SHOTS = Path(__file__).parents[2] / "target/console"
MARKUP = "<img src=x onerror=alert(1)>&amp;?#'\"</td>"


class Cluster:
    def __init__(self, directory, cleanup, *more_flags):
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(9)]
        addresses = [f"127.0.0.1:{port}" for port in ports]
        self.bootstrap, self.console = addresses[0], f"http://{addresses[3]}/"
        voters = ",".join(f"{node + 1}@{addresses[6 + node]}" for node in range(3))
        self.directory, self.nodes, self._cleanup = Path(directory), [], cleanup
        for node in range(3):
            flags = f"--node-id={node + 1} --voters={voters} --listen={addresses[node]}"
            flags += f" --admin-listen={addresses[3 + node]} --data-dir={directory}/{node} --shards=2"
            self.nodes.append(self.spawn("serve", *flags.split(), *more_flags))
        deadline = time.monotonic() + 60
        while len(json.loads(self.run("cluster describe --json", check=False) or "{}").get("brokers", [])) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def spawn(self, *words):
        process = subprocess.Popen([BINARY, *words], stdout=subprocess.DEVNULL)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def run(self, line, *more, lines="", check=True):
        command = [BINARY, *line.split(), *more, f"--bootstrap={self.bootstrap}"]
        return subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=check, timeout=120).stdout

    def produce(self, topic, records, *more):
        self.run(f"produce {topic} --input json", *more, lines="\n".join(map(json.dumps, records)))

    def register(self, subject, fields):
        file = self.directory / "schema.avsc"
        file.write_text(json.dumps({"type": "record", "name": "Order", "doc": MARKUP, "fields": fields}))
        self.run(f"schema register {subject}", file)


def follow(page, *links):
    for name in links:
        page.get_by_role("link", name=name, exact=True).first.click()


def visit(page, view):
    page.goto(f"{page.url.partition('#')[0]}#{view}")


def shoot(page, name):
    page.screenshot(path=SHOTS / f"{name}.png", full_page=True)
