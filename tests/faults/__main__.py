"""python -m faults calm|storm|freezes|sickness|soak|upgrade --binary FILE --seconds N [--seed N] [--released FILE]"""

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
from .cluster import BrokenError, Cluster, expect, wait_for
from .disks import Disk, LoopDisk
from .history import anomalies
from .nemesis import Nemesis
from .sickness import Sicknesses
from .upgrade import Upgrade

# The modes that run in namespaces, each with its kind of disk.
_DISKS = {"upgrade": Disk, "storm": LoopDisk, "freezes": LoopDisk, "sickness": LoopDisk}
# Short, so that segments roll, and clients and followers are given up on within a fault.
_SETTINGS = ["log.segment.bytes=200000", "replica.lag.time.max.ms=4000", "offsets.topic.num.partitions=4"]


def _isolate(needs_root: bool) -> None:
    """Starts this program again in namespaces of its own, or fails."""
    unshare = ["unshare", "--net", "--mount", *([] if needs_root else ["--user", "--map-root-user"])]
    trial = "mount -t tmpfs none /run && dd if=/dev/zero of=/run/probe bs=4096 count=1 oflag=direct status=none"
    trial += " && ip netns add n && ip link add type veth && ip link add type bridge && nft list ruleset"
    tried = subprocess.run([*unshare, "sh", "-c", trial], capture_output=True, text=True, check=False)
    if tried.returncode == 0:
        os.execvp("unshare", [*unshare, sys.executable, "-u", "-m", "faults", *sys.argv[1:], "--isolated"])
    needs = f"{'root, ' if needs_root else ''}namespaces, ip, nft, and direct I/O on tmpfs (Linux 6.6)"
    sys.exit(f"This part cannot run here. It needs {needs}: {tried.stderr.strip()}")


def _drive(cluster: Cluster, nemesis: Nemesis, arguments: argparse.Namespace) -> Iterator[str]:
    seconds, is_calm = arguments.seconds, arguments.mode == "calm"
    for topic in TOPICS:
        cluster.ask(f"topic create {topic} --partitions={PARTITIONS}")
    clients = Clients(cluster, is_hasty=arguments.mode not in ("freezes", "sickness"))
    if is_calm:
        time.sleep(seconds)
    elif arguments.mode == "upgrade":
        Upgrade(cluster, clients, arguments.released, seconds, arguments.seed).run()
    elif arguments.mode == "freezes":
        # A run is short, so every kind of client is first at work, in every partition.
        expect(wait_for(lambda: min(clients.progress().values()) >= 15), "the clients did not start")
        nemesis.freeze_disks(seconds)
    elif arguments.mode == "sickness":
        Sicknesses(cluster, nemesis, clients, waits_for_firing=not arguments.pending).run(arguments.only)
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
    parser.add_argument("mode", choices=["calm", "storm", "freezes", "sickness", "soak", "upgrade"])
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=10, help="in an upgrade, for each step")
    parser.add_argument("--released", type=Path, help="the binary that an upgrade starts from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pending", action="store_true", help="in sickness, an alert need not have fired yet")
    parser.add_argument("--only", nargs="+", default=[], help="in sickness, these cases")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if (arguments.mode == "upgrade") != bool(arguments.released):
        parser.error("--released goes with upgrade")
    disk = _DISKS.get(arguments.mode)
    if disk and not arguments.isolated:
        _isolate(needs_root=disk is LoopDisk)

    root = Path(__file__).parents[2] / f"target/faults/{arguments.mode}-{arguments.seed}"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    logging.basicConfig(filename=root / "clients.log", level=logging.DEBUG, format="%(asctime)s %(message)s")
    settings = {"soak": soak.SETTINGS, "freezes": [], "sickness": []}.get(arguments.mode, _SETTINGS)
    with closing(Cluster(arguments.binary.resolve(), root, disk, settings)) as cluster:
        if arguments.released:
            cluster.require_logins()
            for node in cluster.nodes:
                node.binary = arguments.released
        nemesis = Nemesis(cluster, arguments.seed)
        if not nemesis.restore():
            broken = ["the cluster did not start"]
        elif arguments.mode == "soak":
            broken = list(soak.soak(cluster, arguments.seconds))
        else:
            try:
                broken = list(islice(_drive(cluster, nemesis, arguments), 20))
            except BrokenError as error:
                broken = [str(error)]
    for problem in broken:
        print("BROKEN:", problem)
    if broken:
        print(f"The logs of nodes and clients are in {root}")
    else:
        shutil.rmtree(root, ignore_errors=True)
    return 1 if broken else 0


sys.exit(main())
