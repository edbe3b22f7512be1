"""A rolling restart that waits only on a probe, while each node has much to catch up on."""

import argparse
import logging
import shutil
import time
import urllib.request
from contextlib import closing
from pathlib import Path

from .cluster import Cluster, Node, wait_for
from .steady import PARTITIONS, TOPIC, SteadyWriter

_RECORD_BYTES = 100_000


def _wait_for_probe(node: Node, route: str) -> None:
    def passes() -> bool:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            opener.open(f"http://{node.admin_address}{route}", timeout=5).close()
        except OSError:
            return False
        return True

    assert wait_for(passes), f"node {node.number} does not pass {route}: {node.last_words()}"


def _restart_each(cluster: Cluster, route: str, megabytes: int) -> None:
    for node in cluster.nodes:
        node.start()
    for node in cluster.nodes:
        _wait_for_probe(node, route)
    assert cluster.ask(f"topic create {TOPIC} --partitions={PARTITIONS}")
    writer = SteadyWriter({"bootstrap.servers": cluster.bootstrap})
    writer.wait_for_progress()
    records = megabytes * 1_000_000 // _RECORD_BYTES
    # A write waits for no longer than a short timeout, so a stop that comes too early fails this too.
    bulk = f"bench --topic=bulk --consumers=0 --record-size={_RECORD_BYTES} --records={records} --timeout=10s"
    for node in cluster.nodes:
        assert node.stop() == 0
        assert cluster.ask(bulk), f"writes failed while node {node.number} was stopped"
        started = time.monotonic()
        node.start()
        _wait_for_probe(node, route)
        waited_s, copied = time.monotonic() - started, sum(node.metric("ringlane_replication_received_bytes_total"))
        print(f"node {node.number} passed {route} after {waited_s:.1f} s, having copied {copied / 1e6:.0f} MB")
    print(writer.finish())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--megabytes", type=int, default=500, help="written while each node is stopped")
    parser.add_argument("--probe", default="/healthy", help="with /ready, this should fail")
    arguments = parser.parse_args()
    root = Path(__file__).parents[2] / "target/faults/rolling"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    logging.basicConfig(filename=root / "clients.log", level=logging.DEBUG, format="%(asctime)s %(message)s")
    with closing(Cluster(arguments.binary.resolve(), root, disk=None, settings=[])) as cluster:
        _restart_each(cluster, arguments.probe, arguments.megabytes)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
