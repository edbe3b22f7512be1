"""Where a fetch starts, how long it waits and how much it returns."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.clients import each_client
from harness.errors import Code, refused
from harness.records import Record, by_partition, noise, numbered, offsets
from harness.wire import batches

# Far longer than the harness waits: a fetch that returns at all was not ended by this timer.
FOREVER_MS = 600_000


def base_offsets(fetched):
    return [[each.base_offset for each in batches(partition)] for partition in fetched]


@each_client()
def test_reading_starts_in_the_middle_of_a_batch(client, wire, topic):
    sent = numbered(30)
    for start in (0, 10, 20):
        wire.append(topic, sent[start : start + 10], codec="gzip")

    got = client.consume(topic, 15, {0: 15})
    assert (got, offsets(got)) == (sent[15:], list(range(15, 30)))


@each_client()
def test_waiting_consumer_is_woken_by_the_append(client, wire, topic):
    sent = numbered(3)
    wire.append(topic, sent[:1])
    # Clients want this below their request timeout of 30 s.
    consumer = client.assign(topic, settings={"fetch.max.wait.ms": 28_000})
    consumer.read(1)

    for count in (2, 3):
        time.sleep(0.1)  # Lets the next fetch reach the broker first.
        wire.append(topic, sent[count - 1 : count])
        assert consumer.read(count, patience_s=20) == sent[:count]


def test_empty_fetch_waits_out_max_wait(wire, topic):
    started = time.monotonic()
    (fetched,) = wire.fetch(topic, {0: 0}, max_wait_ms=500)

    assert time.monotonic() - started > 0.45
    assert (fetched.error_code, fetched.high_watermark, fetched.records) == (Code.NONE, 0, b"")


def test_fetch_waits_for_min_bytes_over_all_partitions(wire, name):
    wire.create_topic(name, partitions=4)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wire.fetch, name, dict.fromkeys(range(4), 0), min_bytes=3500, max_wait_ms=FOREVER_MS)
        for partition in range(4):
            time.sleep(0.1)
            assert not waiting.done()
            wire.append(name, [Record(noise(1000))], partition)
        assert base_offsets(waiting.result()) == [[0]] * 4


def test_fetch_short_of_min_bytes_returns_what_there_is(wire, topic):
    wire.append(topic, numbered(1))
    assert base_offsets(wire.fetch(topic, {0: 0}, min_bytes=100_000, max_wait_ms=200)) == [[0]]


def test_byte_limits_bound_the_answer(wire, name):
    wire.create_topic(name, partitions=3)
    for partition in [0, 1, 2] * 4:
        size = wire.append(name, [Record(noise(1000))], partition)
    starts = {0: 0, 1: 0, 2: 0}

    assert base_offsets(wire.fetch(name, starts, partition_max_bytes=2 * size + 100)) == [[0, 1]] * 3
    assert base_offsets(wire.fetch(name, starts, max_bytes=5 * size + 100)) == [[0, 1, 2, 3], [0], []]


@pytest.mark.parametrize("limit", ["max_bytes", "partition_max_bytes"])
def test_first_batch_comes_whole_whatever_the_limit(wire, name, limit):
    wire.create_topic(name, partitions=3)
    for partition in [1, 2] * 2:
        wire.append(name, [Record(noise(1000))], partition)

    assert base_offsets(wire.fetch(name, {0: 0, 1: 0, 2: 0}, **{limit: 10})) == [[], [0], []]


@each_client()
def test_consumer_gets_everything_through_limits_below_a_batch(client, wire, name):
    wire.create_topic(name, partitions=3)
    sent = []
    for partition in [0, 1, 2] * 5:
        records = numbered(5, start=len(sent), partition=partition, size=1000)
        wire.append(name, records, partition)
        sent += records

    limits = {"fetch.max.bytes": 2000, "max.partition.fetch.bytes": 1000}
    assert by_partition(client.consume(name, len(sent), {0: 0, 1: 0, 2: 0}, limits)) == by_partition(sent)


def test_fetch_session_remembers_partitions_and_reports_only_changes(wire, name):
    wire.create_topic(name, partitions=3)
    session = wire.fetch_response(name, {0: 0, 1: 0, 2: 0}, session_epoch=0).session_id
    assert session != 0

    def follow_up(epoch, moved=None):
        return wire.fetch_response(name, moved or {}, session_id=session, session_epoch=epoch)

    assert follow_up(1).responses == []
    wire.append(name, numbered(2), partition=1)
    (changed,) = follow_up(2).responses[0].partitions
    assert (changed.partition_index, changed.high_watermark, base_offsets([changed])) == (1, 2, [[0]])
    assert follow_up(3, moved={1: 2}).responses == []

    assert follow_up(9).error_code == Code.INVALID_FETCH_SESSION_EPOCH
    assert follow_up(-1).session_id == 0
    assert follow_up(4).error_code == Code.FETCH_SESSION_ID_NOT_FOUND


def test_fetch_session_goes_on_over_many_connections(wire, name):
    # Each request has a connection of its own, so the session meets every thread of the broker.
    wire.create_topic(name, partitions=4)
    session = wire.fetch_response(name, dict.fromkeys(range(4), 0), session_epoch=0).session_id
    moved = {}
    for epoch in range(1, 13):
        partition, offset = epoch % 4, (epoch - 1) // 4
        for _ in range(1 + epoch % 2):
            wire.metadata([name])
        wire.append(name, numbered(1), partition)
        (changed,) = wire.fetch(name, moved, session_id=session, session_epoch=epoch)
        assert (changed.partition_index, base_offsets([changed])) == (partition, [[offset]])
        moved = {partition: offset + 1}


def test_fetch_out_of_range_fails_without_waiting(wire, topic):
    wire.append(topic, numbered(5))
    assert wire.fetch(topic, {0: 5})[0].error_code == Code.NONE
    for offset in (6, -5):
        assert wire.fetch(topic, {0: offset}, max_wait_ms=FOREVER_MS)[0].error_code == Code.OFFSET_OUT_OF_RANGE


@each_client()
def test_consumer_out_of_range_reports_it(client, wire, topic):
    wire.append(topic, numbered(5))
    with refused(Code.OFFSET_OUT_OF_RANGE):
        client.consume(topic, 1, {0: 100}, {"auto.offset.reset": "none"})


@each_client()
def test_consumer_out_of_range_resets_to_earliest(client, wire, topic):
    sent = numbered(5)
    wire.append(topic, sent)
    assert client.consume(topic, 5, {0: 100}, {"auto.offset.reset": "earliest"}) == sent
