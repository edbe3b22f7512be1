"""Old segments go, by time or by size, and offsets carry on."""

from harness.clients import each_client
from harness.records import Record, now_ms, numbered, offsets
from harness.waiting import wait_for, wait_until_equal
from harness.wire import EARLIEST

MIB = 1 << 20
HOUR_MS = 3_600_000
# Two such records do not fit in the smallest segment that Kafka allows.
SEGMENT_FILLER = 600_000


def fill_segments(wire, topic, ages_ms):
    for age_ms in ages_ms:
        wire.append(topic, [Record(bytes(SEGMENT_FILLER), timestamp=now_ms() - age_ms)])


def start_moves_to(wire, topic, offset):
    wait_until_equal(lambda: wire.offset(topic, EARLIEST), offset)


def let_retention_pass(wire, topic):
    """For asserting that something stays: waits while retention empties another topic twice."""
    other = wire.create_topic(f"{topic}-clock", configs={"retention.ms": 1})
    for count in (1, 2):
        wire.append(other, numbered(1))
        start_moves_to(wire, other, count)


def test_segments_go_by_the_time_of_their_newest_record(wire, name):
    wire.create_topic(name, configs={"segment.bytes": MIB, "retention.ms": HOUR_MS})
    fill_segments(wire, name, [3 * HOUR_MS, 2 * HOUR_MS, 0, 2 * HOUR_MS, 0])

    start_moves_to(wire, name, 2)
    let_retention_pass(wire, name)
    assert [each.base_offset for each in wire.stored_batches(name)] == [2, 3, 4]


def test_segments_go_while_retention_bytes_would_remain(wire, name):
    wire.create_topic(name, configs={"segment.bytes": MIB, "retention.bytes": int(2.5 * SEGMENT_FILLER)})
    fill_segments(wire, name, [0] * 8)

    start_moves_to(wire, name, 5)
    let_retention_pass(wire, name)
    assert [each.base_offset for each in wire.stored_batches(name)] == [5, 6, 7]


def test_segment_ms_lets_a_busy_topic_lose_its_old_records(wire, name):
    wire.create_topic(name, configs={"segment.ms": 200, "retention.ms": 1500})

    def trimmed():
        wire.append(name, numbered(1))
        return wire.offset(name, EARLIEST) > 0

    wait_for(trimmed, "the first segment to go")
    assert wire.offset(name, EARLIEST) < wire.offset(name)


def test_log_append_time_ignores_the_producers_age(wire, name):
    configs = {"segment.bytes": MIB, "retention.ms": HOUR_MS, "message.timestamp.type": "LogAppendTime"}
    wire.create_topic(name, configs=configs)
    fill_segments(wire, name, [2 * HOUR_MS] * 3)

    let_retention_pass(wire, name)
    assert wire.offset(name, EARLIEST) == 0


def test_changed_retention_applies_to_stored_records(wire, name):
    wire.create_topic(name, configs={"segment.bytes": MIB, "retention.ms": -1})
    fill_segments(wire, name, [1000 * HOUR_MS, 2 * HOUR_MS, 0])
    let_retention_pass(wire, name)
    assert wire.offset(name, EARLIEST) == 0

    wire.set_configs("topic", name, {"retention.ms": HOUR_MS})

    start_moves_to(wire, name, 2)


@each_client()
def test_offsets_go_on_after_everything_has_expired(client, wire, name):
    wire.create_topic(name, configs={"retention.ms": HOUR_MS})
    wire.append(name, [Record(b"old", timestamp=now_ms() - 2 * HOUR_MS)] * 10)
    start_moves_to(wire, name, 10)
    sent = numbered(3)

    assert offsets(client.produce(name, sent)) == [10, 11, 12]

    assert client.consume(name, 3, {0: 0}, {"auto.offset.reset": "earliest"}) == sent
