"""Whose time a record carries, and finding records by it."""

import pytest

from harness.clients import each_client
from harness.records import Record, now_ms, numbered
from harness.wire import CODECS, EARLIEST, LARGEST_TIMESTAMP, LATEST

# Recent, so that retention leaves the records alone.
T0 = now_ms() - 3_600_000
# Milliseconds after T0, out of order within batches and between them. The largest is at offset 4.
BATCHES = ([100, 300, 200], [400, 900, 500], [250, 600, 700])
# For a time, the first offset whose record is no older, and that record's time.
LOOKUPS = {0: (0, 100), 100: (0, 100), 101: (1, 300), 250: (1, 300), 301: (3, 400), 500: (4, 900), 900: (4, 900)}


def stamped(times):
    return [Record(b"at %d " % time * 20, timestamp=T0 + time) for time in times]


@pytest.fixture
def unordered(wire, topic):
    for times in BATCHES:
        wire.append(topic, stamped(times))
    return topic


@each_client(but=["kcat"])  # It cannot set a timestamp.
def test_producers_time_is_kept(client, topic):
    sent = stamped([500, 100, 900, 100])
    client.produce(topic, sent)

    got = client.consume(topic, len(sent))
    assert [(each.timestamp, each.log_append_time) for each in got] == [(each.timestamp, False) for each in sent]


@pytest.mark.parametrize("codec", ["none", "lz4"])
@each_client()
def test_log_append_time_replaces_the_producers(client, wire, name, codec):
    wire.create_topic(name, configs={"message.timestamp.type": "LogAppendTime"})
    sent = numbered(3, size=200) if client.name == "kcat" else stamped([1, 2, 3])

    before = now_ms()
    receipts = client.produce(name, sent, {"compression.type": codec})
    after = now_ms()

    got = client.consume(name, 3)
    assert got == sent
    assert all(each.log_append_time and before <= each.timestamp <= after for each in got), (before, got, after)
    if client.name not in ("kcat", "franz-go"):  # They do not tell the producer.
        assert [each.timestamp for each in receipts] == [each.timestamp for each in got]
    assert wire.offset(name, before) == 0
    assert wire.offset(name, after + 1) == -1


@each_client()
def test_earliest_and_latest(client, unordered):
    assert client.list_offset(topic=unordered, timestamp=EARLIEST)["offset"] == 0
    assert client.list_offset(topic=unordered, timestamp=LATEST)["offset"] == 9


@each_client()
def test_lookup_finds_the_first_record_at_or_after_a_time(client, unordered):
    for time, (offset, stamp) in LOOKUPS.items():
        found = client.list_offset(topic=unordered, timestamp=T0 + time)
        assert found["offset"] == offset, time
        if client.name != "kcat":  # It prints only the offset.
            assert found["timestamp"] == T0 + stamp, time


@each_client(but=["franz-go"])  # It answers with the end offset instead.
def test_lookup_after_the_last_record_finds_nothing(client, unordered):
    assert client.list_offset(topic=unordered, timestamp=T0 + 901)["offset"] == -1


@each_client(but=["aiokafka", "kcat"])  # They cannot ask.
def test_largest_timestamp_names_its_own_record(client, unordered):
    assert client.list_offset(topic=unordered, timestamp=LARGEST_TIMESTAMP) == {"offset": 4, "timestamp": T0 + 900}


@pytest.mark.parametrize("codec", CODECS)
def test_lookups_see_inside_batches(wire, topic, codec):
    for times in BATCHES:
        wire.append(topic, stamped(times), codec=codec)

    assert {time: wire.offset(topic, T0 + time) for time in LOOKUPS} == {time: at for time, (at, _) in LOOKUPS.items()}
    assert wire.offset(topic, LARGEST_TIMESTAMP) == 4


def test_lookups_across_a_log_of_many_segments(wire, name):
    wire.create_topic(name, configs={"segment.bytes": 1 << 20})
    for first in range(0, 5000, 50):
        wire.append(name, [Record(bytes(1000), timestamp=T0 + 10 * n) for n in range(first, first + 50)])

    for offset in range(0, 5000, 131):
        assert wire.offset(name, T0 + 10 * offset - 5) == offset
    assert wire.offset(name, LARGEST_TIMESTAMP) == 4999


def test_lookups_in_an_empty_partition(wire, topic):
    assert [wire.offset(topic, each) for each in (EARLIEST, LATEST, LARGEST_TIMESTAMP, T0)] == [0, 0, -1, -1]
