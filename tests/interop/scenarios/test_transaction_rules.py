"""Transactions on the wire, in both protocols: calls out of order, late calls, and what the describing APIs say."""

from copy import copy
from typing import Any

import pytest
from kafka.protocol.admin import ListTransactionsRequest
from kafka.protocol.consumer import OffsetFetchRequest

from harness.brokers import Broker
from harness.errors import Code
from harness.groups import Group
from harness.records import now_ms, numbered
from harness.transactions import BareTransactor, producers
from harness.waiting import wait_until_equal
from harness.wire import Wire, batch, batches

ONE = numbered(1)
each_protocol = pytest.mark.parametrize("kip_890", [False, True], ids=["older", "kip-890"])


@pytest.fixture
def kip_890() -> bool:
    return False


@pytest.fixture
def topic(wire: Wire, name: str) -> str:
    """Apart from the topic of `group`."""
    return wire.create_topic(f"{name}-written")


@pytest.fixture
def producer(wire: Wire, name: str, kip_890: bool) -> BareTransactor:
    producer = BareTransactor(wire, name, kip_890)
    assert producer.init() == Code.NONE
    return producer


def wait_for_ends(wire: Wire, topic: str, stable: int, end: int) -> None:
    wait_until_equal(lambda: (wire.stable_offset(topic), wire.offset(topic)), (stable, end))


def test_each_start_keeps_the_id_and_takes_the_next_epoch(wire: Wire, producer: BareTransactor) -> None:
    first = copy(producer)
    second = BareTransactor(wire, producer.name)
    assert (first.epoch, second.init(), second.id, second.epoch) == (0, Code.NONE, first.id, 1)
    assert first.init() == Code.PRODUCER_FENCED

    repeated = copy(second)
    assert (second.init(), second.epoch) == (Code.NONE, 2)
    assert (repeated.init(), repeated.epoch) == (Code.NONE, 2)


@pytest.mark.parametrize("timeout_ms", [-1, 0, 900_001])
def test_start_with_a_bad_timeout_fences_nobody(
    wire: Wire, topic: str, producer: BareTransactor, timeout_ms: int
) -> None:
    assert BareTransactor(wire, producer.name).init(timeout_ms) == Code.INVALID_TRANSACTION_TIMEOUT
    producer.run(topic, ONE)


@each_protocol
def test_end_without_a_transaction(producer: BareTransactor, kip_890: bool) -> None:
    assert producer.end(commit=True) == Code.INVALID_TXN_STATE
    assert producer.describe().transaction_state == "Empty"
    assert producer.end(commit=False) == (Code.NONE if kip_890 else Code.INVALID_TXN_STATE)
    assert producer.epoch == (1 if kip_890 else 0)


@each_protocol
@pytest.mark.parametrize("commit", [True, False], ids=["commit", "abort"])
def test_end_may_be_repeated_but_not_reversed(wire: Wire, topic: str, producer: BareTransactor, commit: bool) -> None:
    producer.write(topic, ONE)
    repeated, reversed_ = copy(producer), copy(producer)
    assert producer.end(commit) == Code.NONE
    wait_until_equal(lambda: producer.describe().transaction_state, "CompleteCommit" if commit else "CompleteAbort")

    assert (repeated.end(commit), repeated.epoch) == (Code.NONE, producer.epoch)
    assert reversed_.end(not commit) == Code.INVALID_TXN_STATE

    wait_for_ends(wire, topic, 2, 2)
    (fetched,) = wire.fetch(topic, {0: 0}, isolation_level=1)
    aborted = [(each.producer_id, each.first_offset) for each in fetched.aborted_transactions]
    assert aborted == ([] if commit else [(producer.id, 0)])
    marker = batches(fetched)[-1]
    assert (marker.is_control_batch, marker.producer_id, marker.producer_epoch) == (True, producer.id, producer.epoch)
    assert [(each.key, len(each.value)) for each in marker] == [(bytes([0, 0, 0, commit]), 6)]
    assert not wire.fetch(topic, {0: 0})[0].aborted_transactions


def test_write_to_a_partition_that_was_not_added_is_refused(wire: Wire, topic: str, producer: BareTransactor) -> None:
    other = wire.create_topic(f"{topic}-other")
    assert producer.produce(topic, ONE) == Code.INVALID_TXN_STATE
    producer.write(other, ONE)
    assert producer.produce(topic, ONE) == Code.INVALID_TXN_STATE
    assert producer.produce(topic, ONE, version=11) == Code.TRANSACTION_ABORTABLE
    assert wire.offset(topic) == 0


@each_protocol
def test_write_that_arrives_after_its_abort_opens_nothing(
    wire: Wire, topic: str, producer: BareTransactor, kip_890: bool
) -> None:
    producer.write(topic, ONE)
    late = copy(producer)
    assert producer.end(commit=False) == Code.NONE
    wait_until_equal(lambda: producer.describe().transaction_state, "CompleteAbort")

    assert late.produce(topic, ONE) == (Code.INVALID_PRODUCER_EPOCH if kip_890 else Code.INVALID_TXN_STATE)

    wire.append(topic, ONE)
    wait_for_ends(wire, topic, 3, 3)


@pytest.mark.parametrize("kip_890", [True])
def test_late_end_leaves_the_next_transaction_open(wire: Wire, topic: str, producer: BareTransactor) -> None:
    producer.write(topic, ONE)
    late = copy(producer)
    assert producer.end(commit=True) == Code.NONE
    producer.write(topic, ONE)

    assert late.end(commit=True) == Code.PRODUCER_FENCED

    assert producer.describe().transaction_state == "Ongoing"
    wait_for_ends(wire, topic, 2, 3)


@pytest.mark.parametrize("kip_890", [True])
def test_first_write_of_an_epoch_must_have_sequence_zero(wire: Wire, topic: str, producer: BareTransactor) -> None:
    assert producer.produce(topic, ONE, sequence=1) == Code.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert wire.offset(topic) == 0


@each_protocol
def test_repeated_write_is_stored_once(wire: Wire, topic: str, producer: BareTransactor) -> None:
    producer.write(topic, ONE)
    assert producer.produce(topic, ONE, sequence=0) == Code.NONE
    wait_for_ends(wire, topic, 0, 1)


def test_plain_write_inside_a_transaction_is_refused(wire: Wire, topic: str, producer: BareTransactor) -> None:
    producer.write(topic, ONE)
    plain = batch(ONE, producer_id=producer.id, epoch=producer.epoch, sequence=1)
    assert wire.produce(topic, plain).error_code == Code.INVALID_TXN_STATE
    wait_for_ends(wire, topic, 0, 1)


def test_unknown_partition_fails_the_whole_addition(topic: str, producer: BareTransactor) -> None:
    assert producer.add(topic, 0, 7) == [Code.OPERATION_NOT_ATTEMPTED, Code.UNKNOWN_TOPIC_OR_PARTITION]
    assert producer.describe().transaction_state == "Empty"


@each_protocol
def test_wrong_producer_id_and_old_epoch_change_nothing(
    wire: Wire, topic: str, producer: BareTransactor, group: Group, kip_890: bool
) -> None:
    old = copy(producer)
    assert (producer.init(), producer.init()) == (Code.NONE, Code.NONE)
    producer.write(topic, ONE)
    stranger = copy(producer)
    stranger.id += 1

    for caller, code in [(stranger, Code.INVALID_PRODUCER_ID_MAPPING), (old, Code.PRODUCER_FENCED)]:
        assert (caller.add(topic, 0), caller.add_group(group.name), caller.end(commit=False)) == ([code], code, code)
    assert old.produce(topic, ONE) == Code.INVALID_PRODUCER_EPOCH
    assert old.commit_offset(group.name, group.topic, 1) == Code.INVALID_PRODUCER_EPOCH
    assert stranger.produce(topic, ONE, sequence=0) == Code.INVALID_PRODUCER_ID_MAPPING

    assert producer.describe().transaction_state == "Ongoing"
    wait_for_ends(wire, topic, 0, 1)


def fetch_offset(wire: Wire, group: Group, require_stable: bool) -> tuple[int, int]:
    wanted = [OffsetFetchRequest.OffsetFetchRequestTopic(name=group.topic, partition_indexes=[0])]
    request = OffsetFetchRequest[7](group_id=group.name, topics=wanted, require_stable=require_stable)
    found = wire.ask(request).topics[0].partitions[0]
    return found.error_code, found.committed_offset


@each_protocol
def test_pending_offset_is_unstable_until_its_transaction_ends(
    wire: Wire, producer: BareTransactor, group: Group, kip_890: bool
) -> None:
    before = -1
    for offset, commit in [(3, False), (5, True), (7, False)]:
        assert kip_890 or producer.add_group(group.name) == Code.NONE
        assert producer.commit_offset(group.name, group.topic, offset) == Code.NONE
        assert fetch_offset(wire, group, require_stable=True) == (Code.UNSTABLE_OFFSET_COMMIT, -1)
        assert fetch_offset(wire, group, require_stable=False) == (Code.NONE, before)

        assert producer.end(commit) == Code.NONE
        before = offset if commit else before
        wait_until_equal(lambda: fetch_offset(wire, group, require_stable=True), (Code.NONE, before))


def test_pending_offset_survives_kill_9(broker: Broker, wire: Wire, producer: BareTransactor, group: Group) -> None:
    assert producer.add_group(group.name) == Code.NONE
    assert producer.commit_offset(group.name, group.topic, 5) == Code.NONE

    broker.crash_and_restart()
    group.wait_for_coordinator()

    assert fetch_offset(wire, group, require_stable=True) == (Code.UNSTABLE_OFFSET_COMMIT, -1)
    assert producer.end(commit=True) == Code.NONE
    wait_until_equal(group.committed, {0: 5})


def test_offset_needs_its_group_added_and_a_member_that_the_group_knows(
    wire: Wire, producer: BareTransactor, group: Group
) -> None:
    assert producer.commit_offset(group.name, group.topic, 1) == Code.INVALID_TXN_STATE
    assert producer.commit_offset(group.name, group.topic, 1, version=4) == Code.TRANSACTION_ABORTABLE
    assert producer.add_group(group.name) == Code.NONE
    assert producer.commit_offset(group.name, group.topic, 2) == Code.NONE
    stale = {"member_id": "gone", "generation_id": 3}
    assert producer.commit_offset(group.name, group.topic, 3, **stale) == Code.UNKNOWN_MEMBER_ID
    assert producer.end(commit=True) == Code.NONE
    wait_until_equal(group.committed, {0: 2})


def test_lookup_by_time_under_read_committed_stops_at_an_open_transaction(
    wire: Wire, topic: str, producer: BareTransactor
) -> None:
    start = now_ms()
    producer.write(topic, ONE)
    assert (wire.offset(topic, start), wire.stable_offset(topic, start)) == (0, -1)
    (fetched,) = wire.fetch(topic, {0: 0}, isolation_level=1)
    assert (batches(fetched), fetched.last_stable_offset, fetched.high_watermark) == ([], 0, 1)


def test_open_transaction_is_described_and_listed(wire: Wire, topic: str, producer: BareTransactor) -> None:
    start = now_ms()
    wire.append(topic, ONE)
    producer.write(topic, numbered(3))

    described = producer.describe()
    assert (described.transaction_state, described.transaction_timeout_ms) == ("Ongoing", 60_000)
    assert (described.producer_id, described.producer_epoch) == (producer.id, 0)
    assert start <= described.transaction_start_time_ms <= now_ms()
    assert [(each.topic, each.partitions) for each in described.topics] == [(topic, [0])]
    assert BareTransactor(wire, f"{topic}-nobody").describe().error_code == Code.TRANSACTIONAL_ID_NOT_FOUND
    known = producers(wire, topic)[producer.id]
    assert (known.producer_epoch, known.last_sequence, known.current_txn_start_offset) == (0, 2, 1)

    def listed(**filters: Any) -> tuple[int, list[str], list[str]]:
        answer = wire.ask(ListTransactionsRequest[2](**filters))
        ours = [each for each in answer.transaction_states if each.transactional_id == producer.name]
        return answer.error_code, answer.unknown_state_filters, [each.transaction_state for each in ours]

    wait_until_equal(listed, (Code.NONE, [], ["Ongoing"]))
    assert listed(state_filters=["Ongoing", "Odd"], producer_id_filters=[producer.id]) == (0, ["Odd"], ["Ongoing"])
    assert listed(transactional_id_pattern=f"{producer.name[:-2]}.*", duration_filter=0) == (0, [], ["Ongoing"])
    for excluding in (
        {"state_filters": ["Empty"]},
        {"producer_id_filters": [producer.id + 1]},
        {"duration_filter": 3_600_000},
        {"transactional_id_pattern": producer.name[:-2]},
    ):
        assert listed(**excluding) == (Code.NONE, [], []), excluding
    assert listed(transactional_id_pattern="(")[0] == Code.INVALID_REGULAR_EXPRESSION

    assert producer.end(commit=True) == Code.NONE
    wait_until_equal(lambda: producers(wire, topic)[producer.id].current_txn_start_offset, -1)
