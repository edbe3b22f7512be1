"""Listing, describing and deleting groups, and their offsets from outside."""

import pytest

from harness.clients import each_client
from harness.errors import Code, refused
from harness.groups import CONSUMER, EAGER, Group
from harness.records import by_partition
from harness.waiting import wait_for, wait_until_equal

each_admin = each_client("java", "franz-go", "confluent-kafka")
each_committer = each_client("java", "franz-go", "confluent-kafka", "kafka-python")
each_protocol = pytest.mark.parametrize("style", [EAGER, CONSUMER], ids=["classic", "consumer"])


@each_protocol
@each_admin
def test_running_group_is_listed_and_described_but_not_deleted(client, group, style):
    members = {"named": group.join(style, {"group.instance.id": "named"}), None: group.join(style)}
    group.assert_serves(*members.values())

    wait_until_equal(lambda: client.list_groups().get(group.name), "Stable")
    described = client.describe_group(group=group.name)
    assert (described["state"], described["type"]) == ("Stable", "classic" if style is EAGER else "consumer")
    assert {each["instance"]: each["partitions"] for each in described["members"]} == {
        instance: sorted(index for _, index in member.owned) for instance, member in members.items()
    }
    with refused(Code.NON_EMPTY_GROUP):
        client.delete_group(group=group.name)


@each_protocol
@each_admin
def test_empty_group_is_deleted_with_its_offsets(client, group, style):
    member = group.join(style)
    group.assert_serves(member)
    member.stop()
    wait_until_equal(lambda: client.list_groups().get(group.name), "Empty")
    assert client.describe_group(group=group.name)["members"] == []

    client.delete_group(group=group.name)

    assert group.name not in client.list_groups()
    assert group.committed() == {}
    with refused(Code.GROUP_ID_NOT_FOUND):
        client.delete_group(group=group.name)


@each_protocol
@each_committer
def test_commit_from_outside_sets_where_members_start(client, group, style):
    sent = group.produce(count=5)
    assert client.committed(group=group.name, topic=group.topic) == {}

    client.commit(group=group.name, topic=group.topic, offsets={0: 5, 1: 3})

    assert client.committed(group=group.name, topic=group.topic) == {"0": 5, "1": 3}
    assert client.list_groups()[group.name] == "Empty"
    assert by_partition(group.join(style).read(len(sent) - 8)) == sent[8:]
    with refused(Code.UNKNOWN_MEMBER_ID):
        client.commit(group=group.name, topic=group.topic, offsets={0: 0})


@each_protocol
@each_client("java", "franz-go", "kafka-python")  # confluent-kafka has no call for it.
def test_offset_is_deleted_unless_its_topic_is_subscribed(client, group, style):
    member = group.join(style)
    group.assert_serves(member)
    with refused(Code.GROUP_SUBSCRIBED_TO_TOPIC):
        client.delete_offset(group=group.name, topic=group.topic)
    member.stop()

    client.delete_offset(group=group.name, topic=group.topic)

    assert group.committed() == dict.fromkeys(range(1, group.partitions), 5)


def test_offsets_go_with_their_topic(connect, group):
    admin = connect("java")
    admin.commit(group=group.name, topic=group.topic, offsets={0: 1})
    admin.delete_topic(topic=group.topic)
    wait_until_equal(group.committed, {})


@pytest.mark.slow
def test_offsets_expire_unless_a_member_is_subscribed(connect, wire, group):
    """Takes a minute, which is the least `offsets.retention.minutes`."""
    admin = connect("franz-go")
    admin.commit(group=group.name, topic=group.topic, offsets={0: 0})
    # With nothing to read, franz-go commits nothing, so this offset grows as old as the others.
    group.settle(group.join(EAGER._replace(client="franz-go")))
    outsider, abandoned = (Group(wire, connect, f"{group.name}-{suffix}") for suffix in ("outsider", "abandoned"))
    admin.commit(group=outsider.name, topic=outsider.topic, offsets={0: 0})
    member = abandoned.join(CONSUMER)
    abandoned.assert_serves(member)
    member.stop()

    wait_for(lambda: not outsider.committed() and not abandoned.committed(), "offsets to expire", patience_s=120)

    wait_until_equal(lambda: {outsider.name, abandoned.name} & set(admin.list_groups()), set())
    assert group.committed()[0] == 0
