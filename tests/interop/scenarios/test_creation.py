"""Topics come from CreateTopics, or from their first use."""

from harness.clients import each_client
from harness.errors import Code, refused
from harness.records import Record, numbered, offsets
from harness.waiting import wait_for
from harness.wire import batch

each_creator = each_client(but=["kcat"])


def assert_never_created(wire, name):
    # Changes show in order, so once a later topic is there, this one would be too.
    wire.create_topic(f"{name}-later")
    assert name not in wire.topic_names()


@each_client()
def test_producing_creates_the_topic(client, wire, name):
    # Only franz-go does not ask for this by default.
    settings = {"allow.auto.create.topics": True} if client.name == "franz-go" else {}
    sent = numbered(10)

    assert offsets(client.produce(name, sent, settings)) == list(range(10))

    assert len(wire.metadata([name]).topics[0].partitions) == 1
    assert client.consume(name, 10) == sent


def test_nothing_is_created_unless_metadata_asks(wire, name):
    assert wire.metadata([name]).topics[0].error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert wire.produce(name, batch(numbered(1))).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert wire.fetch(name, {0: 0})[0].error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert_never_created(wire, name)


def test_first_use_of_a_bad_name_is_refused(wire):
    assert wire.metadata(["no spaces"], create=True).topics[0].error_code == Code.INVALID_TOPIC_EXCEPTION


def test_partition_past_the_last_is_unknown(wire, topic):
    assert wire.produce(topic, batch(numbered(1)), partition=1).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert [each.error_code for each in wire.fetch(topic, {0: 0, 1: 0})] == [Code.NONE, Code.UNKNOWN_TOPIC_OR_PARTITION]


@each_client()
def test_topics_are_listed(client, topic):
    assert topic in client.list_topics()


@each_creator
def test_created_topic_has_its_partitions_and_settings(client, wire, name):
    client.create_topic(topic=name, partitions=5, configs={"max.message.bytes": "500", "retention.ms": "86400000"})

    wire.wait_for_topic(name, partitions=5)
    cluster = wire.metadata([name])
    (only,) = [each.node_id for each in cluster.brokers]
    found = [(p.partition_index, p.leader_id, p.replica_nodes, p.isr_nodes) for p in cluster.topics[0].partitions]
    assert sorted(found) == [(index, only, [only], [only]) for index in range(5)]
    assert wire.produce(name, batch([Record(bytes(100))]), partition=4).error_code == Code.NONE
    assert wire.produce(name, batch([Record(bytes(600))]), partition=4).error_code == Code.MESSAGE_TOO_LARGE


@each_client(but=["kcat", "aiokafka"])  # aiokafka insists on counts.
def test_counts_left_out_take_the_defaults(client, wire, name):
    client.create_topic(topic=name)
    wait_for(lambda: name in wire.topic_names(), "the topic")
    assert len(wire.metadata([name]).topics[0].partitions) == 1


@each_creator
def test_validation_creates_nothing(client, wire, name):
    client.create_topic(topic=name, partitions=2, validate_only=True)
    assert_never_created(wire, name)


@each_creator
def test_bad_topics_are_refused_alike_in_validation(client, wire, topic):
    fresh = f"{topic}-fresh"
    # The fault, its code, and what the message must mention.
    cases = [
        ({"topic": topic}, Code.TOPIC_ALREADY_EXISTS, topic),
        ({"topic": "no/slashes"}, Code.INVALID_TOPIC_EXCEPTION, "no/slashes"),
        ({"topic": ".."}, Code.INVALID_TOPIC_EXCEPTION, ".."),
        ({"topic": "x" * 250}, Code.INVALID_TOPIC_EXCEPTION, "249"),
        ({"replicas": 3}, Code.INVALID_REPLICATION_FACTOR, "3"),
        ({"configs": {"no.such.setting": "1"}}, Code.INVALID_CONFIG, "no.such.setting"),
        ({"configs": {"retention.ms": "soon"}}, Code.INVALID_CONFIG, "retention.ms"),
        ({"configs": {"max.message.bytes": "-1"}}, Code.INVALID_CONFIG, "max.message.bytes"),
        ({"configs": {"cleanup.policy": "shred"}}, Code.INVALID_CONFIG, "cleanup.policy"),
    ]
    if client.name != "confluent-kafka":  # It checks this one itself.
        cases.append(({"partitions": 0}, Code.INVALID_PARTITIONS, "artition"))

    for fault, code, mention in cases:
        for validate_only in (True, False):
            with refused(code) as refusal:
                client.create_topic(**{"topic": fresh, "partitions": 1} | fault, validate_only=validate_only)
            assert mention in refusal.value.message
    assert_never_created(wire, fresh)


def test_topic_with_its_id_settings_and_records_survives_kill_9(broker, connect, wire, name):
    wire.create_topic(name, partitions=3, configs={"max.message.bytes": 5000})
    (before,) = wire.metadata([name]).topics
    sent = numbered(50, partition=2)
    wire.append(name, sent, partition=2)

    broker.crash_and_restart()
    wire.wait_for_topic(name, partitions=3)

    (after,) = wire.metadata([name]).topics
    assert (after.topic_id, len(after.partitions)) == (before.topic_id, 3)
    assert wire.produce(name, batch([Record(bytes(6000))])).error_code == Code.MESSAGE_TOO_LARGE
    assert connect("java").consume(name, 50, {2: 0}) == sent
