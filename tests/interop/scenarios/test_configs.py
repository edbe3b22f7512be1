"""Settings of topics, brokers and groups: where each value comes from, and changing it while running."""

import pytest
from kafka.protocol.admin import AlterConfigsRequest

from harness.clients import each_client
from harness.errors import Code, refused
from harness.records import Record
from harness.waiting import wait_until_equal
from harness.wire import RESOURCE_TYPES, batch

each_admin = each_client("java", "franz-go", "confluent-kafka")

# Sources, as DescribeConfigs numbers them.
TOPIC, THIS_BROKER, ALL_BROKERS, START_UP, DEFAULT, GROUP = 1, 2, 3, 4, 5, 8
LIMIT = "max.message.bytes"


def shows(client, kind, resource, setting, value, source):
    wait_until_equal(lambda: client.describe_configs(kind=kind, resource=resource)[setting], [value, source])


def takes_effect(wire, topic, code):
    wait_until_equal(lambda: wire.produce(topic, batch([Record(bytes(3000))])).error_code, code)


@each_client("java", "franz-go", "confluent-kafka", "kafka-python")
def test_settings_are_described_with_their_sources(client, wire, name):
    wire.create_topic(name, configs={"retention.ms": 123_456_789})

    topic = client.describe_configs(kind="topic", resource=name)
    assert topic["retention.ms"] == ["123456789", TOPIC]
    assert topic["cleanup.policy"] == ["delete", DEFAULT]
    assert topic[LIMIT] == ["1048588", DEFAULT]
    broker = client.describe_configs(kind="broker", resource="1")
    assert broker["group.min.session.timeout.ms"] == ["1000", START_UP]
    assert broker["num.partitions"] == ["1", DEFAULT]


@each_admin
def test_missing_topic_has_no_settings(client, name):
    with refused(Code.UNKNOWN_TOPIC_OR_PARTITION):
        client.describe_configs(kind="topic", resource=name)
    with refused(Code.UNKNOWN_TOPIC_OR_PARTITION):
        client.alter_configs(kind="topic", resource=name, how="set", configs={LIMIT: "2000"})


def test_described_settings_define_a_topic(connect, wire, topic):
    """What tools do that copy a topic's definition."""
    described = {name: value for name, value in wire.configs("topic", topic).items() if value is not None}
    copy = wire.create_topic(f"{topic}-copy", configs=described)
    copied = connect("java").describe_configs(kind="topic", resource=copy)
    assert {name: copied[name] for name in described} == {name: [value, TOPIC] for name, value in described.items()}


@each_admin
def test_topic_setting_takes_effect_and_is_deleted(client, wire, topic):
    client.alter_configs(kind="topic", resource=topic, how="set", configs={"retention.ms": "5"}, validate_only=True)
    client.alter_configs(kind="topic", resource=topic, how="set", configs={LIMIT: "2000"})
    shows(client, "topic", topic, LIMIT, "2000", TOPIC)
    shows(client, "topic", topic, "retention.ms", "604800000", DEFAULT)
    takes_effect(wire, topic, Code.MESSAGE_TOO_LARGE)

    client.alter_configs(kind="topic", resource=topic, how="delete", configs={LIMIT: None})
    shows(client, "topic", topic, LIMIT, "1048588", DEFAULT)
    takes_effect(wire, topic, Code.NONE)


@each_admin
def test_list_is_appended_to_and_subtracted_from(client, topic):
    client.alter_configs(kind="topic", resource=topic, how="append", configs={"cleanup.policy": "compact"})
    shows(client, "topic", topic, "cleanup.policy", "delete,compact", TOPIC)
    client.alter_configs(kind="topic", resource=topic, how="subtract", configs={"cleanup.policy": "delete"})
    shows(client, "topic", topic, "cleanup.policy", "compact", TOPIC)


@each_admin
def test_bad_change_is_refused_whole_and_named(client, wire, topic):
    before = wire.configs("topic", topic)
    for setting, value in {"no.such.setting": "1", "retention.ms": "soon", "min.cleanable.dirty.ratio": "2"}.items():
        for validate_only in (True, False):
            configs = {LIMIT: "2000", setting: value}
            with refused(Code.INVALID_CONFIG) as refusal:
                client.alter_configs(
                    kind="topic", resource=topic, how="set", configs=configs, validate_only=validate_only
                )
            assert setting in refusal.value.message
    assert wire.configs("topic", topic) == before


def test_alter_configs_replaces_all_of_a_topics_settings(wire, name):
    wire.create_topic(name, configs={"retention.ms": 123_456_789})
    request = AlterConfigsRequest[2](resources=[(RESOURCE_TYPES["topic"], name, [(LIMIT, "2000")])])
    assert wire.ask(request).responses[0].error_code == Code.NONE

    wait_until_equal(lambda: wire.configs("topic", name)[LIMIT], "2000")
    assert wire.configs("topic", name)["retention.ms"] == "604800000"


@pytest.fixture
def broker_limit_restored(connect):
    yield
    for resource in ("", "1"):
        connect("java").alter_configs(
            kind="broker", resource=resource, how="delete", configs={"message.max.bytes": None}
        )
    shows(connect("java"), "broker", "1", "message.max.bytes", "1048588", DEFAULT)


@pytest.mark.usefixtures("broker_limit_restored")
@each_client("java", "franz-go")  # confluent-kafka cannot name all brokers.
def test_topic_beats_this_broker_which_beats_all_brokers(client, wire, topic):
    client.alter_configs(kind="broker", resource="", how="set", configs={"message.max.bytes": "2000"})
    shows(client, "topic", topic, LIMIT, "2000", ALL_BROKERS)
    takes_effect(wire, topic, Code.MESSAGE_TOO_LARGE)

    client.alter_configs(kind="broker", resource="1", how="set", configs={"message.max.bytes": "9000"})
    shows(client, "topic", topic, LIMIT, "9000", THIS_BROKER)
    takes_effect(wire, topic, Code.NONE)

    client.alter_configs(kind="topic", resource=topic, how="set", configs={LIMIT: "1000"})
    takes_effect(wire, topic, Code.MESSAGE_TOO_LARGE)


@each_admin
def test_start_up_setting_cannot_be_changed(client):
    with refused(Code.INVALID_REQUEST) as refusal:
        client.alter_configs(kind="broker", resource="1", how="set", configs={"socket.request.max.bytes": "5000000"})
    assert "socket.request.max.bytes" in refusal.value.message


@each_client("java", "confluent-kafka")  # kadm has no call for them.
def test_group_settings_change_within_the_brokers_bounds(client, name):
    session = "consumer.session.timeout.ms"
    client.alter_configs(kind="group", resource=name, how="set", configs={session: "50000"})
    shows(client, "group", name, session, "50000", GROUP)

    with refused(Code.INVALID_CONFIG):
        client.alter_configs(kind="group", resource=name, how="set", configs={session: "60001"})

    client.alter_configs(kind="group", resource=name, how="delete", configs={session: None})
    shows(client, "group", name, session, "45000", DEFAULT)
