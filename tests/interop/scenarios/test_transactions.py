"""Transactions as client libraries run them, and what read_committed consumers then see."""

import time
from collections.abc import Callable
from typing import Any

import pytest

from harness.brokers import Broker
from harness.clients import CLIENTS, Client
from harness.cluster import Cluster
from harness.errors import ClientError, Code
from harness.groups import Group
from harness.records import Record, by_partition, numbered, offsets
from harness.transactions import (
    COMMITTED,
    TRANSACTING_CLIENTS,
    UNCOMMITTED,
    BareTransactor,
    Transactor,
    each_transacting_client,
    producers,
)
from harness.waiting import wait_for, wait_until_equal
from harness.wire import Wire

LAST = Record(b"last", key=b"last")


def assert_shows(
    client: Client,
    wire: Wire,
    topic: str,
    expected: list[Record],
    start: int = 0,
    settings: dict[str, Any] | None = None,
) -> None:
    """A read_committed consumer gets just these, up to a plain record that this appends."""
    wire.append(topic, [last := Record(b"%d" % time.time_ns(), key=LAST.key)])
    consumer = client.assign(topic, {0: start}, COMMITTED | (settings or {}))
    wait_for(lambda: consumer.check() or last in consumer.records, f"{client.name} to reach the end")
    consumer.stop()
    assert [each for each in consumer.records if each.key != LAST.key] == expected, client.name


@each_transacting_client
def test_commit_and_abort_span_partitions_and_topics(
    client: Client, transactor: Callable[..., Transactor], wire: Wire, name: str
) -> None:
    wide, narrow = wire.create_topic(name, partitions=4), wire.create_topic(f"{name}-narrow")
    consumer = client.assign(wide, dict.fromkeys(range(4), 0), COMMITTED)
    producer, kept = transactor(client, name), {wide: [], narrow: []}
    for turn, commit in enumerate([True, False, False, True, False, True]):
        sent = {
            wide: [record for index in range(4) for record in numbered(3, start=3 * turn, partition=index)],
            narrow: numbered(1, start=turn),
        }
        producer.begin()
        for topic, records in sent.items():
            producer.write(topic, records)
            kept[topic] += records if commit else []
        producer.end(commit)

    assert by_partition(consumer.read(36)) == by_partition(kept[wide])
    assert_shows(client, wire, narrow, kept[narrow])
    # Each transaction's marker takes an offset.
    assert offsets(client.consume(narrow, 6, settings=UNCOMMITTED)[:6]) == [0, 2, 4, 6, 8, 10]


@each_transacting_client
def test_reader_at_the_tail_waits_for_the_oldest_open_transaction(
    client: Client, transactor: Callable[..., Transactor], wire: Wire, topic: str
) -> None:
    careful, hasty = (client.assign(topic, settings=level) for level in (COMMITTED, UNCOMMITTED))
    first, second = (transactor(client, f"{topic}-{n}") for n in (1, 2))
    before, doomed, later, plain = (numbered(2, start=n) for n in (0, 2, 4, 6))
    wire.append(topic, before)
    first.begin()
    first.write(topic, doomed)
    second.run(topic, later)
    wire.append(topic, plain)

    assert hasty.read(8) == before + doomed + later + plain
    assert careful.read(2) == before
    assert wire.stable_offset(topic) == 2

    first.end(commit=False)
    assert careful.read(6) == before + later + plain


@each_transacting_client
def test_offsets_are_committed_with_the_output_or_not_at_all(client: Client, wire: Wire, group: Group) -> None:
    sent, output = numbered(9), wire.create_topic(f"{group.name}-output")
    wire.append(group.topic, sent)

    def copy(count: int, commit: bool) -> None:
        how = {"group": group.name, "source": group.topic, "topic": output, "count": count, "commit": commit}
        client.transact(producer="copier", step="copy", settings={"transactional.id": group.name}, **how)

    copy(4, commit=True)
    copy(3, commit=False)
    wait_until_equal(lambda: group.committed().get(0), 4)
    copy(5, commit=True)

    wait_until_equal(lambda: group.committed().get(0), 9)
    assert_shows(client, wire, output, sent)


@each_transacting_client
@pytest.mark.parametrize("step", ["write", "commit"])
def test_newer_producer_fences_the_older_and_aborts_its_transaction(
    client: Client, transactor: Callable[..., Transactor], wire: Wire, topic: str, step: str
) -> None:
    older = transactor(client, topic)
    older.begin()
    older.write(topic, numbered(2))
    newer = transactor(client, topic)

    with pytest.raises(ClientError, match=r"(?i)fenced|epoch"):
        older.write(topic, numbered(1)) if step == "write" else older.end(commit=True)

    newer.run(topic, kept := numbered(2, start=10))
    assert_shows(client, wire, topic, kept)


@each_transacting_client
@pytest.mark.slow
def test_transaction_past_its_timeout_is_aborted(
    client: Client, transactor: Callable[..., Transactor], wire: Wire, topic: str
) -> None:
    producer = transactor(client, topic, {"transaction.timeout.ms": 3000})
    producer.begin()
    producer.write(topic, numbered(2))

    assert_shows(client, wire, topic, [])

    with pytest.raises(ClientError):
        producer.end(commit=True)
    transactor(client, topic).run(topic, kept := numbered(2, start=10))
    assert_shows(client, wire, topic, kept)


@each_transacting_client
def test_timeout_above_the_brokers_limit_is_refused(
    client: Client, transactor: Callable[..., Transactor], name: str
) -> None:
    with pytest.raises(ClientError, match=r"(?i)timeout is larger than the maximum"):
        transactor(client, name, {"transaction.timeout.ms": 900_001})


def interleave(wire: Wire, topic: str, rounds: int, size: int = 0) -> dict[int, Record]:
    """One long aborted transaction, around short ones of both kinds. Returns what is committed, by offset."""
    long, short = BareTransactor(wire, f"{topic}-long"), BareTransactor(wire, f"{topic}-short", kip_890=True)
    assert (long.init(), short.init()) == (Code.NONE, Code.NONE)
    kept = {}
    for turn in range(rounds):
        long.write(topic, numbered(2, start=1000, size=size))
        offset, records = wire.offset(topic), numbered(1, start=turn, size=size)
        short.run(topic, records, commit=turn % 2 == 0)
        wait_until_equal(lambda: wire.offset(topic), offset + 2)
        if turn % 2 == 0:
            kept[offset] = records[0]
    assert long.end(commit=False) == Code.NONE
    # The same producer's next transaction must not be taken for the aborted one.
    long.write(topic, records := numbered(1, start=2000))
    kept[wire.offset(topic) - 1] = records[0]
    assert long.end(commit=True) == Code.NONE
    return kept


def test_every_client_may_start_inside_an_aborted_transaction(
    connect: Callable[..., Client], wire: Wire, topic: str
) -> None:
    kept = interleave(wire, topic, rounds=4)
    for reader in CLIENTS:
        for start in (0, 5, 9):
            expected = [record for offset, record in kept.items() if offset >= start]
            assert_shows(connect(reader), wire, topic, expected, start)


def test_outcomes_in_old_segments_and_open_transactions_survive_kill_9(
    broker: Broker, connect: Callable[..., Client], transactor: Callable[..., Transactor], wire: Wire, name: str
) -> None:
    wire.create_topic(name, configs={"segment.bytes": 1 << 20})
    kept = interleave(wire, name, rounds=8, size=200_000)
    undecided = {each: transactor(connect(each), f"{name}-{each}") for each in TRANSACTING_CLIENTS}
    wait_until_equal(lambda: wire.stable_offset(name), first_open := max(kept) + 2)
    for each, producer in undecided.items():
        producer.begin()
        producer.write(name, [Record(each.encode())])

    broker.crash_and_restart()
    wire.wait_for_topic(name)

    wait_until_equal(lambda: wire.stable_offset(name), first_open)
    for each, producer in undecided.items():
        producer.end(commit=each != "franz-go")
    for reader in TRANSACTING_CLIENTS:
        for start in (0, 17):
            expected = [record for offset, record in kept.items() if offset >= start]
            assert_shows(connect(reader), wire, name, [*expected, Record(b"java"), Record(b"confluent-kafka")], start)


def test_compaction_keeps_the_committed_value_and_drops_aborted_ones(
    connect: Callable[..., Client], transactor: Callable[..., Transactor], wire: Wire, name: str
) -> None:
    eagerly = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0, "delete.retention.ms": 0}
    wire.create_topic(name, configs=eagerly)
    producer = transactor(connect("java"), name)
    old, new, aborted, pending = (Record(value, key=b"a") for value in (b"old", b"new", b"aborted", b"pending"))
    producer.run(name, [old])
    producer.run(name, [new])
    producer.run(name, [aborted, Record(b"aborted too", key=b"b")], commit=False)
    wait_until_equal(lambda: wire.stable_offset(name), 7)

    def values_after_a_roll() -> list[bytes]:
        time.sleep(0.1)
        wire.append(name, [LAST])
        data = [each for each in wire.stored_batches(name) if not each.is_control_batch]
        return [record.value for each in data for record in each if record.key != LAST.key]

    # Kafka compacts only segments that lie wholly before the oldest open transaction.
    for _ in range(2):
        values_after_a_roll()
    producer.begin()
    producer.write(name, [pending])
    wait_until_equal(values_after_a_roll, [b"new", b"pending"])
    producer.end(commit=False)
    wait_until_equal(values_after_a_roll, [b"new"])
    for reader in TRANSACTING_CLIENTS:
        assert_shows(connect(reader), wire, name, [new])

    producer.run(name, [pending])
    wait_until_equal(values_after_a_roll, [b"pending"])
    for reader in TRANSACTING_CLIENTS:
        assert_shows(connect(reader), wire, name, [pending])


def test_trimming_into_an_aborted_transaction_leaves_it_aborted(
    connect: Callable[..., Client], wire: Wire, topic: str
) -> None:
    kept = interleave(wire, topic, rounds=4)
    connect("java").delete_records(topic=topic, offset=5)
    assert_shows(connect("java"), wire, topic, [record for offset, record in kept.items() if offset >= 5], start=5)


@pytest.mark.slow
@pytest.mark.broker_settings({"producer.id.expiration.ms": 1000, "producer.id.expiration.check.interval.ms": 200})
def test_producers_go_on_after_the_partition_has_forgotten_them(
    connect: Callable[..., Client], transactor: Callable[..., Transactor], wire: Wire, name: str
) -> None:
    held, sent = wire.create_topic(name), numbered(4)
    holder = transactor(connect("java"), name)
    holder.begin()
    holder.write(held, sent)
    for each in TRANSACTING_CLIENTS:
        client, topic = connect(each), wire.create_topic(f"{name}-{each}")
        producer = transactor(client, topic)
        producer.run(topic, sent[:1])
        client.open_producer({"enable.idempotence": True})
        client.send(topic, sent[1:2])
        client.consume(topic, 2)

        wait_until_equal(lambda topic=topic: producers(wire, topic), {})

        producer.run(topic, sent[2:3])
        client.send(topic, sent[3:])
        client.close_producer()
        assert_shows(client, wire, topic, sent)

    # One with an open transaction is never forgotten.
    assert [each.current_txn_start_offset for each in producers(wire, held).values()] == [0]
    holder.end(commit=True)
    assert_shows(connect("java"), wire, held, sent)


@pytest.mark.slow
@pytest.mark.broker_settings(
    {"transactional.id.expiration.ms": 2000, "transaction.remove.expired.transaction.cleanup.interval.ms": 200}
)
def test_idle_transactional_id_expires_but_one_with_an_open_transaction_stays(wire: Wire, topic: str) -> None:
    busy, idle = BareTransactor(wire, f"{topic}-busy"), BareTransactor(wire, f"{topic}-idle")
    assert busy.init() == Code.NONE
    busy.write(topic, numbered(1))
    assert idle.init() == Code.NONE

    wait_until_equal(lambda: idle.describe().error_code, Code.TRANSACTIONAL_ID_NOT_FOUND)

    assert idle.add(topic, 0) == [Code.INVALID_PRODUCER_ID_MAPPING]
    assert busy.end(commit=True) == Code.NONE
    successor = BareTransactor(wire, idle.name)
    assert (successor.init(), successor.epoch) == (Code.NONE, 0)
    assert successor.id != idle.id


@pytest.mark.slow
@pytest.mark.three_nodes
@each_transacting_client
def test_transactions_outlive_their_coordinator_and_their_leaders(
    broker: Cluster, client: Client, transactor: Callable[..., Transactor], wire: Wire, name: str
) -> None:
    wire.create_topic(name, partitions=3)
    consumer = client.assign(name, dict.fromkeys(range(3), 0), COMMITTED)
    producer, kept = transactor(client, name, {"transaction.timeout.ms": 300_000}), []

    def write(start: int) -> list[Record]:
        sent = [record for index in range(3) for record in numbered(2, start=start, partition=index)]
        producer.write(name, sent)
        return sent

    for turn, commit in enumerate([True, False, True]):
        producer.begin()
        sent = write(start=4 * turn)
        (broker.leader(name) if turn == 2 else broker.coordinator(name, "transaction")).kill()
        sent += write(start=4 * turn + 2)
        producer.end(commit)
        kept += sent if commit else []
        broker.start()

    assert by_partition(consumer.read(len(kept))) == by_partition(kept)
