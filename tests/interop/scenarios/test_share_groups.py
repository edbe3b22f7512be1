"""Share groups, with the share consumers of Java and librdkafka."""

import time
from contextlib import suppress
from typing import Any

import pytest

from harness.clients import Client, each_client
from harness.errors import ClientError, Code, refused
from harness.queues import Queue, deliveries, each_share_client
from harness.records import Record, by_partition, now_ms, numbered
from harness.waiting import wait_for, wait_until_equal
from harness.wire import CODECS, Wire

slow = pytest.mark.slow
ONE_AT_A_TIME = {"max.poll.records": 1, "share.acquire.mode": "record_limit"}


def context(letter: Record) -> dict[str, str]:
    prefix = "__dlq.errors."
    return {key.removeprefix(prefix): value.decode() for key, value in letter.headers if value and prefix in key}


@each_share_client
def test_accepted_and_rejected_records_are_done_and_released_ones_return(client: Client, queue: Queue, wire: Wire):
    sent = [Record(b"job-%d" % n, key=b"key", headers=(("name", b"value"),)) for n in range(3)]
    wire.append(queue.topic, sent)
    worker = queue.worker(client)
    first = worker.take()
    assert [each.record for each in first] == sent
    assert deliveries(first) == [(0, 1), (1, 1), (2, 1)]
    worker.acknowledge("accept", "release", "reject")
    assert deliveries(worker.drain(1)) == [(1, 2)]
    worker.assert_idle(0.3)


@slow
@each_share_client
def test_every_codec_and_partition_is_delivered_once(client: Client, queue: Queue, wire: Wire):
    topic = wire.create_topic(f"{queue.name}-wide", partitions=len(CODECS))
    sent = [numbered(700, partition=partition) for partition in range(len(CODECS))]
    for partition, codec in enumerate(CODECS):
        for start in range(0, 700, 100):
            wire.append(topic, sent[partition][start : start + 100], partition, codec)
    seen = queue.worker(client, topics=[topic]).drain(700 * len(CODECS))
    assert by_partition(each.record for each in seen) == [record for records in sent for record in records]
    assert {each.count for each in seen} == {1}


@slow
@each_share_client
def test_more_consumers_than_partitions_hold_records_at_once(client: Client, queue: Queue, wire: Wire):
    held = []
    for record in numbered(3):
        wire.append(queue.topic, [record])
        held += deliveries(queue.worker(client).take())
    assert held == [(0, 1), (1, 1), (2, 1)]
    assert queue.administer("describe") == {"state": "Stable", "members": [1, 1, 1]}


@slow
@each_share_client
def test_the_next_poll_accepts_in_implicit_mode(client: Client, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(5))
    worker = queue.worker(client, {"share.acknowledgement.mode": "implicit"})
    assert len(worker.take()) == 5
    worker.assert_idle()
    wait_until_equal(queue.lag, 0)


@slow
@each_share_client
def test_an_expired_lock_passes_the_record_on(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.record.lock.duration.ms": 3000})
    wire.append(queue.topic, numbered(1))
    late, other = queue.worker(client), queue.worker(client)
    late.take()
    assert deliveries(other.take()) == [(0, 2)]
    with refused(Code.INVALID_RECORD_STATE):
        late.acknowledge("accept")
    other.acknowledge("accept")


@slow
@each_client("java")  # librdkafka cannot renew.
def test_a_renewed_lock_outlasts_its_duration(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.record.lock.duration.ms": 2000})
    wire.append(queue.topic, numbered(1))
    worker = queue.worker(client)
    for _ in range(7):
        assert deliveries(worker.take()) == [(0, 1)]
        time.sleep(0.5)
        worker.acknowledge("renew")
    assert deliveries(worker.drain(1)) == [(0, 1)]
    wait_until_equal(queue.lag, 0)


@slow
@each_share_client
def test_a_record_is_given_up_at_the_delivery_limit(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.delivery.count.limit": 3})
    wire.append(queue.topic, numbered(1))
    worker = queue.worker(client)
    assert deliveries(worker.drain(3, lambda _: "release")) == [(0, 1), (0, 2), (0, 3)]
    worker.assert_idle()
    wait_until_equal(queue.lag, 0)


@slow
@each_share_client
@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_consumer_that_goes_releases_what_it_holds(
    client: Client, connect: Any, queue: Queue, wire: Wire, ending: str
):
    # Longer than the scenario waits.
    queue.configure({"share.record.lock.duration.ms": 60_000})
    wire.append(queue.topic, numbered(2))
    own = connect(client.name, own_process=True)
    leaving = queue.worker(own)
    leaving.take()
    leaving.close() if ending == "close" else own.driver.kill()
    assert deliveries(queue.worker(client).drain(2)) == [(0, 2), (1, 2)]


@slow
@each_client("java")  # librdkafka has no record_limit mode.
def test_record_limit_splits_a_compressed_batch(client: Client, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(3), codec="lz4")
    held = [deliveries(queue.worker(client, ONE_AT_A_TIME).take()) for _ in range(3)]
    assert held == [[(0, 1)], [(1, 1)], [(2, 1)]]


@slow
@each_share_client
def test_no_more_records_are_out_than_there_are_locks(client: Client, queue: Queue, wire: Wire):
    queue.configure({"share.partition.max.record.locks": 100})
    wire.append(queue.topic, numbered(100))
    first, second = queue.worker(client), queue.worker(client)
    assert len(first.take()) == 100
    wire.append(queue.topic, numbered(1))
    second.assert_idle(2)
    first.acknowledge("accept")
    first.close()
    assert [each.record.offset for each in second.take()] == [100]


@slow
@each_client("java")
@pytest.mark.parametrize(("reset", "first"), [("latest", b"new"), ("by_duration:PT1H", b"recent")])
def test_a_new_group_starts_where_its_setting_says(client: Client, queue: Queue, wire: Wire, reset: str, first: bytes):
    queue.configure({"share.auto.offset.reset": reset})
    wire.append(queue.topic, [Record(b"old", timestamp=now_ms() - 7_200_000)])
    wire.append(queue.topic, [Record(b"recent")])
    worker = queue.worker(client)
    held = wait_for(lambda: wire.append(queue.topic, [Record(b"new")]) and worker.poll(), "the group to start")
    assert held[0].record.value == first


@slow
@each_share_client
def test_deleted_records_are_passed_over(client: Client, connect: Any, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(4))
    worker = queue.worker(client)
    worker.drain(4, lambda _: "release")
    worker.close()
    wire.append(queue.topic, numbered(2))
    connect("java").delete_records(topic=queue.topic, offset=4)
    assert deliveries(queue.worker(client).drain(2)) == [(4, 1), (5, 1)]


@slow
@each_share_client
def test_read_committed_waits_for_open_transactions_and_passes_over_aborted_ones(
    client: Client, transactor: Any, queue: Queue, wire: Wire
):
    queue.configure({"share.isolation.level": "read_committed"})
    producer, worker = transactor(client, queue.name), queue.worker(client)
    producer.run(queue.topic, [Record(b"aborted")], commit=False)
    producer.run(queue.topic, [Record(b"committed")])
    producer.begin()
    producer.write(queue.topic, [Record(b"open")])
    wire.append(queue.topic, [Record(b"plain")])
    assert [each.record.value for each in worker.drain(1)] == [b"committed"]
    worker.assert_idle()
    producer.end(commit=True)
    assert [each.record.value for each in worker.drain(2)] == [b"open", b"plain"]


@slow
@each_client("java")
def test_offsets_are_listed_altered_and_deleted(client: Client, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(5))
    worker = queue.worker(client)
    worker.take()
    worker.acknowledge("accept", "release", "accept", "release", "release")
    wait_until_equal(queue.lag, 3)
    assert client.list_groups()[queue.name] == "Stable"
    for op, arguments in [("alter_offset", {"offset": 0}), ("delete_offsets", {}), ("delete", {})]:
        with refused(Code.NON_EMPTY_GROUP):
            queue.administer(op, **arguments)

    def read_afresh(offsets: range) -> None:
        worker = queue.worker(client)
        assert deliveries(worker.drain(len(offsets))) == [(offset, 1) for offset in offsets]
        worker.close()
        queue.wait_until_empty()

    worker.close()
    queue.wait_until_empty()
    queue.administer("alter_offset", offset=2)
    wait_until_equal(queue.position, [2, 3])
    read_afresh(range(2, 5))
    queue.administer("delete_offsets")
    assert queue.position() is None
    read_afresh(range(5))
    queue.administer("delete")
    with refused(Code.GROUP_ID_NOT_FOUND):
        queue.administer("describe")


@slow
@each_client("java")
def test_a_group_is_of_one_kind(client: Client, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(1))
    queue.worker(client).drain(1)
    with refused(Code.GROUP_ID_NOT_FOUND):
        client.commit(group=queue.name, topic=queue.topic, offsets={0: 1})
    other = f"{queue.name}-other"
    client.commit(group=other, topic=queue.topic, offsets={0: 1})
    with refused(Code.GROUP_ID_NOT_FOUND):
        queue.worker(client, {"group.id": other}).take()


@slow
@each_share_client
def test_kill_9_keeps_what_is_settled_and_returns_the_rest(client: Client, broker: Any, queue: Queue, wire: Wire):
    wire.append(queue.topic, numbered(4))
    worker = queue.worker(client)
    worker.take()
    worker.acknowledge("release", "accept", "reject", "release")
    worker.take()
    broker.crash_and_restart()
    with suppress(ClientError):
        worker.close()
    worker = queue.worker(client)
    assert deliveries(worker.drain(2)) == [(0, 2), (3, 2)]
    worker.assert_idle()


@pytest.mark.parametrize(
    ("client", "copies"),
    [("confluent-kafka", True), pytest.param("java", True, marks=slow), pytest.param("java", False, marks=slow)],
    indirect=["client"],
)
def test_rejected_and_exhausted_records_become_dead_letters(client: Client, queue: Queue, wire: Wire, copies: bool):
    dead_letters = queue.add_dead_letter_topic(copies)
    queue.configure({"share.delivery.count.limit": 2})
    sent = numbered(3)
    wire.append(queue.topic, sent, codec="zstd")
    queue.worker(client).drain(4, lambda each: ["accept", "reject", "release"][each.record.offset])
    letters = sorted(client.consume(dead_letters, 2), key=lambda letter: context(letter)["offset"])
    source = {"topic": queue.topic, "partition": "0", "group": queue.name}
    assert [context(letter) for letter in letters] == [
        source | {"offset": "1", "delivery.count": "1", "message": "Offset rejected by client."},
        source | {"offset": "2", "delivery.count": "2", "message": "Offset delivery count exceeded the threshold."},
    ]
    originals = [(each.key, each.value) if copies else (None, None) for each in sent[1:]]
    assert [(letter.key, letter.value) for letter in letters] == originals


@slow
@each_share_client
def test_a_record_whose_last_lock_expires_becomes_a_dead_letter(client: Client, queue: Queue, wire: Wire):
    dead_letters = queue.add_dead_letter_topic()
    queue.configure({"share.delivery.count.limit": 2, "share.record.lock.duration.ms": 1000})
    wire.append(queue.topic, numbered(1))
    assert [deliveries(queue.worker(client).take()) for _ in range(2)] == [[(0, 1)], [(0, 2)]]
    (letter,) = client.consume(dead_letters, 1)
    assert (letter.value, context(letter)["delivery.count"]) == (b"value-0", "2")


@slow
@pytest.mark.three_nodes
@each_share_client
def test_no_job_is_lost_and_none_returns_while_leaders_are_killed(client: Client, broker: Any, queue: Queue):
    queue.configure({"share.record.lock.duration.ms": 5000, "share.delivery.count.limit": 10})
    worker, sent = queue.worker(client), 0
    done: set[int | None] = set()
    confirmed: set[int | None] = set()

    def work() -> bool:
        offsets = {each.record.offset for each in worker.poll()}
        assert not offsets & confirmed
        done.update(offsets)
        with suppress(ClientError):
            worker.acknowledge("accept")
            confirmed.update(offsets)
        return len(done) == sent

    for victim in [lambda: broker.leader(queue.topic), lambda: broker.coordinator(queue.name)] * 2:
        client.produce(queue.topic, numbered(1500, size=100), {"enable.idempotence": True})
        sent += 1500
        wait_for(lambda: work() or len(done) > sent - 1500, "the first new jobs")  # noqa: B023
        victim().kill()
        wait_for(work, lambda: f"{sent} jobs, but {len(done)} were done", patience_s=90)  # noqa: B023
        broker.start()
    assert done == set(range(sent))
