"""python -m faults calm|storm|soak --binary FILE --seconds N [--seed N]"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from . import soak
from .clients import PARTITIONS, TOPICS, Clients
from .cluster import Cluster
from .history import anomalies
from .nemesis import Nemesis

_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
# Short, so that segments roll, and clients and followers are given up on within a fault.
_SETTINGS = ["log.segment.bytes=200000", "replica.lag.time.max.ms=4000", "offsets.topic.num.partitions=4"]


def _isolate() -> None:
    """Starts this program again in namespaces of its own, if it may have them."""
    trial = "mount -t tmpfs none /run && dd if=/dev/zero of=/run/probe bs=4096 count=1 oflag=direct status=none"
    trial += " && ip netns add n && ip link add type veth && ip link add type bridge && nft list ruleset"
    tried = subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True, text=True, check=False)
    if tried.returncode == 0:
        os.execvp("unshare", [*_UNSHARE, sys.executable, "-u", "-m", "faults", *sys.argv[1:], "--isolated"])
    needs = "namespaces, ip, nft, and direct I/O on tmpfs (Linux 6.6)"
    print(f"SKIPPED: partitions, packet loss and full disks need {needs}: {tried.stderr.strip()}")


def _drive(cluster: Cluster, nemesis: Nemesis, seconds: int, is_calm: bool) -> Iterator[str]:
    for topic in TOPICS:
        cluster.ask(f"topic create {topic} --partitions={PARTITIONS}")
    clients = Clients(cluster.bootstrap)
    if is_calm:
        time.sleep(seconds)
    else:
        nemesis.rage(seconds)
    if not nemesis.restore():
        yield "the cluster did not become whole again"
    history = clients.finish()
    nemesis.note_crashes()
    print("faults:", ", ".join(f"{count} {name}" for name, count in sorted(nemesis.tried.items())) or "none")
    print(f"checked {len(history.final)} records and {len(history.transactions)} transactions")
    yield from (f"{kind}: {example}" for kind, example in anomalies(history))
    yield from nemesis.failures
    if is_calm:
        yield from (f"a transaction failed without a fault: {error}" for error in clients.transaction_errors)
    if len({record[:2] for record in history.final}) < len(TOPICS) * PARTITIONS:
        yield "a partition took no writes"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("mode", choices=["calm", "storm", "soak"])
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.mode == "storm" and not arguments.isolated:
        _isolate()

    root = Path(__file__).parents[2] / "target/faults" / arguments.mode
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    logging.basicConfig(filename=root / "clients.log", level=logging.DEBUG, format="%(asctime)s %(message)s")
    settings = soak.SETTINGS if arguments.mode == "soak" else _SETTINGS
    with closing(Cluster(arguments.binary.resolve(), root, arguments.isolated, settings)) as cluster:
        nemesis = Nemesis(cluster, arguments.seed)
        if not nemesis.restore():
            broken = ["the cluster did not start"]
        elif arguments.mode == "soak":
            broken = list(soak.soak(cluster, arguments.seconds))
        else:
            broken = list(islice(_drive(cluster, nemesis, arguments.seconds, arguments.mode == "calm"), 20))
    for problem in broken:
        print("BROKEN:", problem)
    if broken:
        print(f"The logs of nodes and clients are in {root}")
    else:
        shutil.rmtree(root, ignore_errors=True)
    return 1 if broken else 0


sys.exit(main())
