"""What Ringlane's queues do beyond Kafka's, with stock share consumers, and the examples of docs/queues.md."""

import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from harness.clients import Client
from harness.queues import Delivery, Queue, deliveries, each_share_client
from harness.records import Record, numbered
from harness.waiting import PATIENCE_S, wait_for
from harness.wire import Wire

pytestmark = pytest.mark.beyond_kafka

MANUAL = (Path(__file__).parents[3] / "docs/queues.md").read_text()
# Each example is a section with shell and Python blocks, and then what they print.
EXAMPLES = dict(re.findall(r"^### Example: (.*?)\n(.*?)(?=^#{2,3} |\Z)", MANUAL, re.MULTILINE | re.DOTALL))


@pytest.mark.slow
@each_share_client
def test_a_retry_waits_longer_each_time_while_other_records_flow(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.release.backoff.mode": "exponential", "share.release.backoff.ms": 1000})
    wire.append(queue.topic, numbered(1))
    worker = queue.worker(client)
    worker.take()
    for count, wait_s in [(2, 1), (3, 2)]:
        wire.append(queue.topic, numbered(1))
        released = time.monotonic()
        worker.acknowledge("release")
        assert deliveries(worker.drain(1)) == [(count - 1, 1)]
        assert deliveries(worker.take()) == [(0, count)]
        assert time.monotonic() - released >= wait_s - 0.01


@pytest.mark.parametrize("client", [pytest.param("java", marks=pytest.mark.slow), "confluent-kafka"], indirect=True)
def test_the_keys_of_one_compressed_batch_are_shared_and_each_keeps_its_order(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.ordering": "key"})
    sent = [Record(b"%d" % n, key=b"customer-%d" % (n % 8)) for n in range(64)]
    wire.append(queue.topic, sent, codec="gzip")
    held: dict[Any, list[Delivery]] = {queue.worker(client): [] for _ in range(3)}
    done, most_at_once = defaultdict(list), 0

    def step() -> bool:
        nonlocal most_at_once
        for worker in held:
            held[worker] = worker.poll(20)
        keys = [each.record.key for polled in held.values() for each in polled]
        assert len(keys) == len(set(keys))
        busy = [worker for worker in held if held[worker]]
        most_at_once = max(most_at_once, len(busy))
        for worker in busy:
            verdicts = [
                "release" if each.record.offset % 5 == 0 and each.count == 1 else "accept" for each in held[worker]
            ]
            for each, verdict in zip(held[worker], verdicts, strict=True):
                done[each.record.key] += [each.record] * (verdict == "accept")
            worker.acknowledge(*verdicts)
        return sum(map(len, done.values())) == len(sent)

    wait_for(step, "every record to be accepted")
    assert done == {key: [each for each in sent if each.key == key] for key in done}
    assert most_at_once > 1


@pytest.mark.slow
@each_share_client
def test_a_dead_letter_keeps_its_own_headers(client: Client, queue: Queue, wire: Wire):
    dead_letters = queue.add_dead_letter_topic()
    headers = (("trace", b"1"), ("trace", b"2"), ("empty", None))
    wire.append(queue.topic, [Record(b"job", headers=headers)])
    queue.worker(client).drain(1, lambda _: "reject")
    assert client.consume(dead_letters, 1)[0].headers[:3] == headers


@pytest.mark.slow
@pytest.mark.parametrize("title", EXAMPLES)
def test_the_manuals_example_prints_what_it_says(broker: Any, title: str):
    *steps, (_, promised) = re.findall(r"^```(\w+)\n(.*?)^```", EXAMPLES[title], re.MULTILINE | re.DOTALL)
    prelude = 'set -e; ringlane() { "$BINARY" "$@" --bootstrap "$ADDRESS"; }\n'
    printed = ""
    for language, code in steps:
        python = [sys.executable, "-c", code.replace("127.0.0.1:9092", broker.address)]
        printed += subprocess.check_output(
            python if language == "python" else ["bash", "-c", prelude + code],
            env=os.environ | {"BINARY": broker.binary, "ADDRESS": broker.address},
            text=True,
            timeout=PATIENCE_S,
        )
    assert printed.endswith(promised)
