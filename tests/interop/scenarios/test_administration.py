"""Describing, growing, trimming and deleting topics; the cluster; ACLs without an authorizer."""

import pytest
from kafka.protocol.admin import CreateAclsRequest, DeleteAclsRequest, DescribeTopicPartitionsRequest

from harness.clients import each_client
from harness.errors import Code, refused
from harness.records import Record, noise, numbered, offsets
from harness.waiting import wait_for, wait_until_equal
from harness.wire import EARLIEST, batch

each_admin = each_client("java", "franz-go", "confluent-kafka", "kafka-python")


def partition_count(wire, topic):
    return len(wire.metadata([topic]).topics[0].partitions)


@each_admin
def test_cluster_is_described(client, broker, wire):
    cluster_id = wire.metadata([]).cluster_id
    assert cluster_id
    assert client.describe_cluster() == {"id": cluster_id, "brokers": [broker.address]}


@each_admin
def test_topic_is_described(client, wire, name):
    wire.create_topic(name, partitions=3)
    assert client.describe_topic(topic=name) == [{"leader": 1, "replicas": [1], "isr": [1]}] * 3
    with refused(Code.UNKNOWN_TOPIC_OR_PARTITION):
        client.describe_topic(topic=f"{name}-missing")


def test_topic_partitions_come_in_pages(wire, name):
    names = [wire.create_topic(f"{name}-{suffix}", partitions=3) for suffix in "ab"]
    Request = DescribeTopicPartitionsRequest
    pages, cursor = [], None
    for _ in range(3):
        topics = [Request.TopicRequest(name=each) for each in names]
        page = wire.ask(Request[0](topics=topics, response_partition_limit=2, cursor=cursor))
        pages.append([(topic.name[-1], each.partition_index) for topic in page.topics for each in topic.partitions])
        if cursor := page.next_cursor:
            cursor = Request.Cursor(topic_name=cursor.topic_name, partition_index=cursor.partition_index)

    assert pages == [[("a", 0), ("a", 1)], [("a", 2), ("b", 0)], [("b", 1), ("b", 2)]]
    assert cursor is None


@each_admin
def test_topic_grows_and_keeps_its_records(client, wire, topic):
    wire.append(topic, numbered(3))
    client.grow_topic(topic=topic, partitions=9, validate_only=True)

    client.grow_topic(topic=topic, partitions=4)

    wire.wait_for_topic(topic, partitions=4)
    assert partition_count(wire, topic) == 4
    assert offsets(client.produce(topic, numbered(1) + numbered(1, partition=3))) == [3, 0]


@each_admin
def test_bad_growth_is_refused_alike_in_validation(client, wire, name):
    wire.create_topic(name, partitions=3)
    for validate_only in (True, False):
        for partitions in (2, 3):
            with refused(Code.INVALID_PARTITIONS):
                client.grow_topic(topic=name, partitions=partitions, validate_only=validate_only)
        with refused(Code.UNKNOWN_TOPIC_OR_PARTITION):
            client.grow_topic(topic=f"{name}-missing", partitions=2, validate_only=validate_only)


@each_admin
def test_topic_deleted_and_created_again_is_new(client, wire, name):
    wire.create_topic(name, partitions=2, configs={"max.message.bytes": 5000})
    old_id = wire.metadata([name]).topics[0].topic_id
    wire.append(name, numbered(10))

    client.delete_topic(topic=name)

    wait_for(lambda: name not in wire.topic_names(), "the topic to go")
    assert wire.produce(name, batch(numbered(1))).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    with refused(Code.UNKNOWN_TOPIC_OR_PARTITION):
        client.delete_topic(topic=name)

    wire.create_topic(name)
    assert wire.metadata([name]).topics[0].topic_id != old_id
    sent = [Record(noise(6000))]
    assert offsets(client.produce(name, sent)) == [0]
    assert client.consume(name, 1) == sent


@each_admin
def test_records_are_deleted_up_to_the_middle_of_a_batch(client, wire, topic):
    sent = numbered(20)
    wire.append(topic, sent[:10])
    wire.append(topic, sent[10:])

    assert client.delete_records(topic=topic, offset=13) == 13

    assert wire.offset(topic, EARLIEST) == 13
    assert wire.offset(topic, timestamp=0) == 13
    assert wire.fetch(topic, {0: 12})[0].error_code == Code.OFFSET_OUT_OF_RANGE
    assert client.consume(topic, 7, {0: 0}, {"auto.offset.reset": "earliest"}) == sent[13:]
    assert client.delete_records(topic=topic, offset=5) == 13


@each_admin
def test_deleting_all_records_keeps_the_offsets_going(client, wire, topic):
    wire.append(topic, numbered(10))
    with refused(Code.OFFSET_OUT_OF_RANGE):
        client.delete_records(topic=topic, offset=11)

    assert client.delete_records(topic=topic, offset=-1) == 10

    assert offsets(client.produce(topic, numbered(1))) == [10]


@each_client("java", "franz-go")
def test_log_dirs_give_each_partitions_size(client, wire, name):
    wire.create_topic(name, partitions=2)
    size = wire.append(name, [Record(noise(50_000))], partition=1)
    assert client.partition_sizes(topic=name) == {"0": 0, "1": size}


@each_client("java", "franz-go")  # librdkafka drops this error, and gives an empty list.
def test_acls_cannot_be_described_without_an_authorizer(client):
    with refused(Code.SECURITY_DISABLED):
        client.describe_acls()


def test_acls_cannot_be_changed_without_an_authorizer(wire):
    # User:a may read topic t from anywhere.
    rule = (2, "t", 3, "User:a", "*", 3, 3)
    (created,) = wire.ask(CreateAclsRequest[3](creations=[rule])).results
    (deleted,) = wire.ask(DeleteAclsRequest[3](filters=[rule])).filter_results
    assert (created.error_code, deleted.error_code) == (Code.SECURITY_DISABLED,) * 2


def test_every_change_survives_kill_9(broker, connect, wire, group):
    admin, changed = connect("java"), group.topic
    deleted = wire.create_topic(f"{changed}-deleted")
    cluster = admin.describe_cluster()
    wire.append(changed, numbered(10))
    admin.commit(group=group.name, topic=changed, offsets={0: 4, 1: 0})
    admin.commit(group=deleted, topic=changed, offsets={0: 4})
    settings = {
        ("topic", changed): {"max.message.bytes": "4321"},
        ("group", group.name): {"consumer.session.timeout.ms": "50000"},
        ("broker", "1"): {"max.connections": "54321"},
    }
    for (kind, resource), configs in settings.items():
        wire.set_configs(kind, resource, configs)
    admin.grow_topic(topic=changed, partitions=8)
    admin.delete_offset(group=group.name, topic=changed)
    admin.delete_group(group=deleted)
    admin.delete_topic(topic=deleted)

    broker.crash_and_restart()

    wire.wait_for_topic(changed, partitions=8)
    group.wait_for_coordinator()
    assert admin.describe_cluster() == cluster
    assert deleted not in wire.topic_names()
    assert wire.offset(changed) == 10
    assert group.committed() == {1: 0}
    wait_until_equal(lambda: {group.name, deleted} & set(admin.list_groups()), {group.name})
    for (kind, resource), configs in settings.items():
        assert configs.items() <= wire.configs(kind, resource).items()
    admin.alter_configs(kind="broker", resource="1", how="delete", configs={"max.connections": None})


@pytest.mark.beyond_kafka  # It writes down where logs start only once a minute.
def test_deleted_records_stay_deleted_after_kill_9(broker, connect, wire, topic):
    wire.append(topic, numbered(10))
    connect("java").delete_records(topic=topic, offset=6)

    broker.crash_and_restart()

    wire.wait_for_topic(topic, partitions=1)
    assert (wire.offset(topic, EARLIEST), wire.offset(topic)) == (6, 10)
