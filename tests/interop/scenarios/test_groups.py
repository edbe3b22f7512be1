"""Members share partitions, hand them over and carry on, in both group protocols."""

import pytest

from harness.errors import Code, refused
from harness.groups import CONSUMER, EAGER, STYLES, Group, Style, assert_never_shared, each_style, styles
from harness.records import by_partition, numbered
from harness.waiting import wait_for, wait_until_equal

WITH_BOTH_PROTOCOLS = ["java", "franz-go", "confluent-kafka"]
NOTICES_TOPICS = {"metadata.max.age.ms": 300}


@each_style()
def test_members_join_share_and_leave(group, style):
    first = group.join(style)
    group.assert_serves(first)

    second = group.join(style)
    group.assert_serves(first, second)
    moved = second.owned

    second.stop()
    group.assert_serves(first)

    assert len(first.records + second.records) == len(set(first.records + second.records))
    assert_never_shared(first, second)
    if style.protocol != "eager":
        assert sorted(first.revoked) == sorted(moved), "partitions that stay put must not pause"


@each_style()
def test_new_member_resumes_where_the_last_stopped(group, style):
    earlier = group.produce()
    first = group.join(style)
    assert by_partition(first.read(len(earlier))) == earlier
    group.wait_for_commits()
    first.stop()

    later = group.produce()
    assert by_partition(group.join(style).read(len(later))) == later


@pytest.mark.slow
@each_style(clients=WITH_BOTH_PROTOCOLS, protocols=["eager", "consumer"])
def test_killed_member_is_dropped_after_its_session(group, connect, wire, style):
    if style.protocol == "consumer":
        wire.set_configs("group", group.name, {"consumer.session.timeout.ms": 3000})
    doomed_client = connect(style.client, own_process=True)
    doomed = group.join(style, {"session.timeout.ms": 3000} if style.protocol == "eager" else {}, doomed_client)
    survivor = group.join(style)
    group.assert_serves(doomed, survivor)

    doomed_client.driver.kill()

    group.assert_serves(survivor)


@each_style(protocols=["eager", "consumer"], but=["kafkajs"])  # It has no static members.
def test_static_member_returns_without_a_rebalance(group, style):
    # The first to join leads a classic group, and an old client's leader cannot return unnoticed.
    steady = group.join(style, {"group.instance.id": "steady"})
    group.settle(steady)
    restless = group.join(style, {"group.instance.id": "restless"})
    group.assert_serves(steady, restless)
    share, revoked = restless.owned, list(steady.revoked)

    restless.stop()
    returned = group.join(style, {"group.instance.id": "restless"})

    group.assert_serves(steady, returned)
    assert (returned.owned, steady.revoked) == (share, revoked)


def test_second_holder_of_an_instance_id_fences_the_first_when_classic(group):
    first = group.join(EAGER, {"group.instance.id": "only"})
    group.settle(first)
    second = group.join(EAGER, {"group.instance.id": "only"})

    with refused(Code.FENCED_INSTANCE_ID):
        first.read(1)
    group.assert_serves(second)


def test_second_holder_of_an_instance_id_is_refused_in_the_consumer_protocol(group):
    first = group.join(CONSUMER, {"group.instance.id": "only"})
    group.settle(first)

    with refused(Code.UNRELEASED_INSTANCE_ID):
        group.join(CONSUMER, {"group.instance.id": "only"}).read(1)
    group.assert_serves(first)


@each_style(protocols=["eager"], but=["sarama"])  # It has no patterns.
def test_pattern_matches_only_its_topics(group, wire, style):
    wire.append(wire.create_topic(f"other-{group.topic}"), numbered(1))
    group.assert_serves(group.join(style, pattern=f"^{group.topic}.*"))


@pytest.mark.slow
@each_style(clients=WITH_BOTH_PROTOCOLS, protocols=["consumer"])
def test_pattern_at_the_broker_takes_in_a_new_topic(group, wire, style):
    wire.create_topic(f"other-{group.topic}")
    # The broker matches whole names, but franz-go puts .* around a pattern.
    anchor = "^" if style.client == "franz-go" else ""
    member = group.join(style, NOTICES_TOPICS, pattern=f"{anchor}{group.topic}.*")
    group.assert_serves(member)
    before, share = len(member.records), member.owned

    late = wire.create_topic(f"{group.topic}-late")
    wire.append(late, numbered(1))

    assert member.read(before + 1)[-1].topic == late
    assert (member.owned, member.revoked) == (share | {(late, 0)}, [])


def test_bad_pattern_is_refused(group):
    with refused(Code.INVALID_REGULAR_EXPRESSION):
        group.join(CONSUMER, pattern="(unclosed").read(1)


@pytest.mark.slow
@each_style(clients=WITH_BOTH_PROTOCOLS, protocols=["cooperative", "consumer"])
def test_added_partitions_are_assigned(group, connect, wire, style):
    member = group.join(style, NOTICES_TOPICS)
    group.assert_serves(member)

    group.partitions += 2
    connect("java").grow_topic(topic=group.topic, partitions=group.partitions)
    wire.wait_for_topic(group.topic, group.partitions)

    group.assert_serves(member)


@pytest.mark.parametrize("assignor", ["uniform", "range"])
def test_brokers_assignor_over_two_topics(group, wire, assignor):
    topics = [wire.create_topic(f"{group.topic}-{suffix}", partitions=3) for suffix in "ab"]
    members = [group.join(CONSUMER, {"group.remote.assignor": assignor}, topics=topics) for _ in range(2)]

    wait_until_equal(lambda: sorted(len(each.owned) for each in members), [3, 3] if assignor == "uniform" else [2, 4])
    assert_never_shared(*members)
    if assignor == "range":
        for member in members:
            first, second = ({index for name, index in member.owned if name == topic} for topic in topics)
            assert first == second, "range keeps equal partition numbers together"


def test_unknown_assignor_is_refused(group):
    with refused(Code.UNSUPPORTED_ASSIGNOR):
        group.join(CONSUMER, {"group.remote.assignor": "astrology"}).read(1)


@each_style(clients=WITH_BOTH_PROTOCOLS, protocols=["eager", "cooperative"])
def test_running_group_migrates_to_the_consumer_protocol_and_back(group, connect, style):
    def group_type():
        return connect("java").describe_group(group=group.name)["type"]

    classic = group.join(style)
    group.assert_serves(classic)
    assert group_type() == "classic"

    modern = group.join(Style(style.client, "consumer"))
    group.assert_serves(classic, modern)
    assert group_type() == "consumer"

    modern.stop()
    group.assert_serves(classic)
    assert group_type() == "classic"
    assert_never_shared(classic, modern)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["eager", "consumer"])
def test_different_clients_in_one_group_miss_nothing_while_they_come_and_go(group, protocol):
    members, sent = [], []
    for style in styles(protocols=[protocol], but=["kafkajs"]):  # Its assignor has a name of its own.
        members.append(group.join(style))
        sent += group.produce()
    group.settle(*members)
    for member in members[:-1]:
        sent += group.produce()
        member.stop()

    group.settle(members[-1])
    group.wait_for_commits()
    wait_until_equal(lambda: {record for member in members for record in member.records}, set(sent))


@pytest.mark.slow
def test_members_of_every_style_and_their_commits_survive_kill_9(broker, wire, connect, name):
    groups = {style: Group(wire, connect, f"{name}-{'-'.join(style)}") for style in STYLES}
    members = {style: group.join(style) for style, group in groups.items()}
    for style, group in groups.items():
        group.assert_serves(members[style])
    # Its offsets are the ones that no running member could commit again.
    idle = Group(wire, connect, f"{name}-idle")
    connect("java").commit(group=idle.name, topic=idle.topic, offsets={0: 7, 5: 9})

    broker.crash_and_restart()

    idle.wait_for_coordinator()
    assert idle.committed() == {0: 7, 5: 9}
    for style, group in groups.items():
        group.wait_for_coordinator()
        wire.wait_for_topic(group.topic, group.partitions)
        group.produce()
        wait_for(lambda member=members[style]: member.check() or len(member.records) >= 60, f"{style} to go on")
    for style, group in groups.items():
        group.wait_for_commits()
        assert len(set(members[style].records)) == len(members[style].records) == 60, style
