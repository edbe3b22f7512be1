"""A Kafka Streams application with exactly_once_v2 counts exactly, while brokers and it are killed."""

import re
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.clients import Client
from harness.cluster import Cluster
from harness.programs import JavaProgram
from harness.records import Record, now_ms
from harness.transactions import COMMITTED
from harness.wire import Wire

pytestmark = [pytest.mark.slow, pytest.mark.three_nodes]

PARTITIONS = 3
MINUTE_MS = 60_000
REGIONS = {f"user-{n}": f"region-{n % 4}" for n in range(10)}


def click_until(is_over: threading.Event, client: Client, topic: str, start_ms: int) -> Counter[str]:
    """Returns how many clicks each region had in each minute."""
    expected, count = Counter(), 0
    client.open_producer()
    while not is_over.wait(0.1):
        clicks = []
        for n in range(count, count + 10):
            # The last user has no region, so the join drops those clicks.
            user, time_ms = f"user-{n % (len(REGIONS) + 1)}", start_ms + 100 * n
            clicks.append(Record(user.encode(), key=b"%d" % n, partition=n % PARTITIONS, timestamp=time_ms))
            if user in REGIONS:
                expected[f"{REGIONS[user]}@{time_ms - time_ms % MINUTE_MS}"] += 1
        client.send(topic, clicks)
        count += len(clicks)
    client.close_producer()
    return expected


def test_streams_counts_exactly_through_kills_and_restores_from_its_changelog(
    broker: Cluster, connect: Callable[..., Client], wire: Wire, name: str, tmp_path: Path
) -> None:
    name = name[-8:]
    clicks, regions, counts = (wire.create_topic(f"{name}-{it}", PARTITIONS) for it in ("clicks", "regions", "counts"))
    start_ms = now_ms() - 120 * MINUTE_MS
    # The join looks each user up in one partition, and does not mind copies in the others.
    for index in range(PARTITIONS):
        table = [Record(region.encode(), user.encode(), timestamp=start_ms - 1) for user, region in REGIONS.items()]
        wire.append(regions, table, index)
    results = connect("confluent-kafka").assign(counts, dict.fromkeys(range(PARTITIONS), 0), COMMITTED)
    settings = {
        "application.id": name,
        "bootstrap.servers": broker.address,
        "state.dir": tmp_path / "state",
        # Its successor then need not wait for the session of a killed instance to run out.
        "group.instance.id": "only",
    }
    application = JavaProgram(f"streams-{name}", "pom", "ClickCounter", *map("{0[0]}={0[1]}".format, settings.items()))

    def wait_for_results(count: int) -> None:
        application.wait_for(lambda: len(results.records) >= count, lambda: f"{count} counts: {len(results.records)}")

    def go_on() -> None:
        written = sum(wire.offset(clicks, partition=index) for index in range(PARTITIONS))
        wait_for_results(written * 9 // 10 + 50)

    is_over = threading.Event()
    with application, ThreadPoolExecutor() as pool:
        clicking = pool.submit(click_until, is_over, connect("franz-go"), clicks, start_ms)
        try:
            go_on()
            for node in broker.nodes.values():
                before = len(results.records)
                node.kill()
                if node.id != 2:
                    application.kill()
                    shutil.rmtree(tmp_path / "state")
                    application.start()
                wait_for_results(before + 500)
                broker.start()
                go_on()
        finally:
            is_over.set()
        expected = clicking.result()
        wait_for_results(expected.total())

    seen = defaultdict(list)
    for record in results.records:
        seen[record.key.decode()].append(int(record.value))
    assert seen == {key: list(range(1, count + 1)) for key, count in expected.items()}
    restored = re.findall(r"restored (\d+) records from \S+AGGREGATE\S+changelog", application.log.read_text())
    assert sum(map(int, restored)) > 0
