"""A compacted topic keeps the latest record of each key, at its offset."""

import time
from dataclasses import replace

import pytest

from harness.clients import CLIENTS
from harness.errors import Code, refused
from harness.records import Record, now_ms, numbered, offsets
from harness.waiting import wait_for, wait_until_equal
from harness.wire import CODECS, EARLIEST, batch

EAGERLY = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0}
TICK = b"tick"


def versions(count, keys=10):
    """`count` values for each key, one version after another."""
    return [
        Record(key=b"key-%d" % key, value=(b"version %d " % version) * 20, headers=(("version", b"%d" % version),))
        for version in range(count)
        for key in range(keys)
    ]


def stored(wire, topic):
    """Offset, key and value of every record but the ticks."""
    found = [record for each in wire.stored_batches(topic) for record in each]
    return [(each.offset, each.key, each.value) for each in found if each.key != TICK]


def compacts_to(wire, topic, expected):
    """Appends ticks until the topic holds just this: the active segment is never compacted, so it must roll."""

    def ticked():
        time.sleep(0.1)
        wire.append(topic, [Record(b"", key=TICK)])
        return stored(wire, topic)

    wait_until_equal(ticked, [(offset, record.key, record.value) for offset, record in expected])


def let_the_cleaner_pass(wire, topic):
    """For asserting that something stays: rolls the topic, then waits while another is compacted."""
    time.sleep(0.15)
    wire.append(topic, [Record(b"", key=TICK)])
    other = wire.create_topic(f"{topic}-clock", configs=EAGERLY)
    sent = versions(2, keys=1)
    wire.append(other, sent)
    compacts_to(wire, other, [(1, sent[1])])


@pytest.mark.parametrize("codec", CODECS)
def test_every_client_reads_the_latest_of_each_key(connect, wire, name, codec):
    wire.create_topic(name, configs=EAGERLY)
    # Batches that go whole, that lose their start, middle or end, and that stay whole.
    sent = versions(3) + [replace(record, value=b"final " * 20) for record in versions(1)[::3]]
    for start in range(0, len(sent), 10):
        wire.append(name, sent[start : start + 10], codec=codec)
    latest = sorted({record.key: (offset, record) for offset, record in enumerate(sent)}.values())

    compacts_to(wire, name, latest)

    assert {CODECS[each.compression_type] for each in wire.stored_batches(name) if each.base_offset < 34} == {codec}
    readers = {reader: connect(reader).assign(name) for reader in (*CLIENTS, "kafka-go")}
    for reader, consumer in readers.items():
        got = consumer.read(len(latest))[: len(latest)]
        assert list(zip(offsets(got), got, strict=True)) == latest, reader


def test_fetch_and_lookup_in_a_hole_find_the_next_record(connect, wire, name):
    wire.create_topic(name, configs=EAGERLY)
    t0 = now_ms() - 60_000
    sent = [replace(record, timestamp=t0 + n) for n, record in enumerate(numbered(1, start=99) + versions(6, keys=1))]
    for record in sent:
        wire.append(name, [record])

    compacts_to(wire, name, [(0, sent[0]), (6, sent[6])])

    assert wire.offset(name, EARLIEST) == 0
    assert wire.offset(name, t0 + 2) == 6
    first = connect("java").consume(name, 1, {0: 3})[0]
    assert (first.offset, first.timestamp) == (6, t0 + 6)


def test_kafka_go_reads_each_record_once_past_empty_batches(connect, wire, name):
    wire.create_topic(name, configs=EAGERLY | {"segment.ms": 1000})
    producer_id = wire.init_producer_id()
    sent = [Record(b"%d" % n, key=bytes([key])) for n, key in enumerate(b"abbbbc")]
    for sequence, record in enumerate(sent):
        data = batch([record], producer_id=producer_id, epoch=0, sequence=sequence)
        assert wire.produce(name, data).error_code == Code.NONE
    latest = [(offset, sent[offset]) for offset in (0, 4, 5)]
    compacts_to(wire, name, latest)

    got = connect("kafka-go").consume(name, 3)[:3]

    assert list(zip(offsets(got), got, strict=True)) == latest


def test_kafka_go_waits_where_the_log_ends_in_an_empty_batch(connect, wire, name):
    wire.create_topic(name, configs=EAGERLY | {"delete.retention.ms": 0})
    wire.append(name, versions(1, keys=3))
    wire.append(name, [Record(None, key=b"gone")])
    # A broker that seals an idle segment drops the tombstone meanwhile.
    for clock in range(3):
        let_the_cleaner_pass(wire, wire.create_topic(f"{name}-{clock}", configs=EAGERLY))
    consumer = connect("kafka-go").assign(name)
    consumer.read(3)
    time.sleep(1)

    wire.append(name, [Record(b"new", key=b"new")])

    wait_until_equal(lambda: [each.offset for each in consumer.records if each.value], [0, 1, 2, 4])


def test_sarama_with_an_old_protocol_reads_past_fetches_of_empty_batches(connect, wire, name):
    wire.create_topic(name, configs=EAGERLY)
    for _ in range(40):
        data = batch([Record(b"old", key=b"a")], producer_id=wire.init_producer_id(), epoch=0, sequence=0)
        assert wire.produce(name, data).error_code == Code.NONE
    latest = Record(b"new", key=b"a")
    wire.append(name, [latest])
    compacts_to(wire, name, [(40, latest)])
    settings = {"broker.version.fallback": "2.1.0", "max.partition.fetch.bytes": 300, "auto.offset.reset": "earliest"}

    consumer = connect("sarama").start_consumer(topics=[name], settings=settings | {"group.id": name})

    assert consumer.read(1)[0].offset == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "readers",
    # Kafka sends the empty batches in a row, on which kafka-go fails.
    [pytest.param(CLIENTS, id="most"), pytest.param(["kafka-go"], id="kafka-go", marks=pytest.mark.beyond_kafka)],
)
def test_every_client_reads_across_long_holes(connect, wire, name, readers):
    wire.create_topic(name, configs=EAGERLY | {"delete.retention.ms": 0})

    def overwrite(count):
        # A producer's last batch stays even when it is emptied, so these leave a run of empty batches.
        for _ in range(count):
            data = batch([Record(bytes(200), key=b"a")], producer_id=wire.init_producer_id(), epoch=0, sequence=0)
            assert wire.produce(name, data).error_code == Code.NONE

    survivor, newcomer = Record(b"stays", key=b"b"), Record(b"new", key=b"c")
    overwrite(400)
    wire.append(name, [survivor])
    overwrite(400)

    def values_after_a_tombstone():
        time.sleep(0.1)
        wire.append(name, [Record(None, key=b"a")])
        return [offset for offset, _, value in stored(wire, name) if value]

    wait_until_equal(values_after_a_tombstone, [400])
    # A broker that seals an idle segment now drops the last tombstone too, and its log ends in the hole.
    for clock in range(3):
        let_the_cleaner_pass(wire, wire.create_topic(f"{name}-{clock}", configs=EAGERLY))

    # Small fetches, so that many hold nothing but empty batches.
    small = {"max.partition.fetch.bytes": 2000}
    consumers = {(reader, at): connect(reader).assign(name, {0: at}, small) for reader in readers for at in (0, 500)}
    for reader in readers:
        assert consumers[reader, 0].read(1)[0].offset == 400, reader
    end = wire.produce(name, batch([newcomer])).base_offset

    def values_read():
        return {key: each.check() or [it.offset for it in each.records if it.value] for key, each in consumers.items()}

    wait_until_equal(values_read, {(reader, at): [end] if at else [400, end] for reader, at in consumers})


def test_tombstone_removes_its_key_and_stays_for_delete_retention_ms(wire, name):
    wire.create_topic(name, configs=EAGERLY)
    brief = wire.create_topic(f"{name}-brief", configs=EAGERLY | {"delete.retention.ms": 200})
    sent = [*versions(1, keys=2), Record(None, key=b"key-0")]
    for topic in (name, brief):
        wire.append(topic, sent)

    compacts_to(wire, name, [(1, sent[1]), (2, sent[2])])
    compacts_to(wire, brief, [(1, sent[1])])
    compacts_to(wire, name, [(1, sent[1]), (2, sent[2])])


def test_min_compaction_lag_holds_records_back(wire, name):
    wire.create_topic(name, configs=EAGERLY | {"min.compaction.lag.ms": 3_600_000})
    sent = versions(3, keys=1)
    wire.append(name, sent)
    let_the_cleaner_pass(wire, name)
    assert len(stored(wire, name)) == 3

    wire.set_configs("topic", name, {"min.compaction.lag.ms": 0})

    compacts_to(wire, name, [(2, sent[2])])


def test_dirty_ratio_holds_records_back_until_max_compaction_lag(wire, name):
    wire.create_topic(name, configs=EAGERLY)
    first = versions(2, keys=200)
    wire.append(name, first)
    clean = list(enumerate(first))[200:]
    compacts_to(wire, name, clean)
    wire.set_configs("topic", name, {"min.cleanable.dirty.ratio": 0.9})
    newer = replace(first[0], value=b"newer")
    offset = wire.produce(name, batch([newer])).base_offset
    let_the_cleaner_pass(wire, name)
    assert len(stored(wire, name)) == 201

    wire.set_configs("topic", name, {"max.compaction.lag.ms": 200})

    compacts_to(wire, name, [*clean[1:], (offset, newer)])


def test_compact_and_delete_together(wire, name):
    wire.create_topic(name, configs=EAGERLY | {"cleanup.policy": "compact,delete"})
    sent = versions(2, keys=1)
    wire.append(name, sent)
    compacts_to(wire, name, [(1, sent[1])])

    wire.set_configs("topic", name, {"retention.ms": 1})

    wait_for(lambda: wire.offset(name, EARLIEST) == wire.offset(name), "every record to expire")


def test_compact_alone_ignores_retention_and_delete_records(connect, wire, name):
    wire.create_topic(name, configs=EAGERLY | {"retention.ms": 1})
    wire.append(name, numbered(3))
    let_the_cleaner_pass(wire, name)

    with refused(Code.POLICY_VIOLATION):
        connect("java").delete_records(topic=name, offset=1)
    assert len(stored(wire, name)) == 3


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_record_without_a_key_is_refused(wire, name, codec):
    wire.create_topic(name, configs=EAGERLY)
    assert wire.produce(name, batch([*versions(1), Record(b"keyless")], codec)).error_code == Code.INVALID_RECORD
    assert wire.offset(name) == 0


def test_compacted_log_and_an_emptied_producer_survive_kill_9(broker, connect, wire, name):
    wire.create_topic(name, configs=EAGERLY)
    producer_id, sent = wire.init_producer_id(), versions(2)
    overwritten = batch(sent[:10], producer_id=producer_id, epoch=0, sequence=0)
    assert wire.produce(name, overwritten).error_code == Code.NONE
    wire.append(name, sent[10:])
    compacts_to(wire, name, list(enumerate(sent))[10:])
    before, end = stored(wire, name), wire.offset(name)

    broker.crash_and_restart()
    wire.wait_for_topic(name)

    assert stored(wire, name) == before
    retried = wire.produce(name, overwritten)
    assert (retried.error_code, retried.base_offset, wire.offset(name)) == (Code.NONE, 0, end)
    for reader in CLIENTS:
        assert connect(reader).consume(name, 10)[:10] == sent[10:], reader
