"""The classic protocol's rules, one request at a time: client libraries hide these errors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka.protocol.consumer import (
    HeartbeatRequest,
    JoinGroupRequest,
    OffsetCommitRequest,
    OffsetFetchRequest,
    SyncGroupRequest,
)

from harness.errors import Code
from harness.waiting import wait_until_equal


class BareMember:
    def __init__(self, wire, group):
        self.wire, self.group = wire, group
        self.id, self.generation = "", -1

    def join(self, protocol="ours", session_timeout_ms=30_000, rebalance_timeout_ms=30_000):
        request = JoinGroupRequest[7](
            group_id=self.group.name,
            member_id=self.id,
            session_timeout_ms=session_timeout_ms,
            rebalance_timeout_ms=rebalance_timeout_ms,
            protocol_type="not-a-consumer",
            protocols=[JoinGroupRequest.JoinGroupRequestProtocol(name=protocol, metadata=b"opaque")],
        )
        joined = self.wire.ask(request)
        self.id, self.generation = joined.member_id, joined.generation_id
        return joined

    def enter(self, **options):
        assert self.join(**options).error_code == Code.MEMBER_ID_REQUIRED
        joined = self.join(**options)
        assert joined.error_code == Code.NONE
        return joined

    def _ask(self, kind, **fields):
        return self.wire.ask(kind(group_id=self.group.name, member_id=self.id, **fields))

    def sync(self):
        mine = SyncGroupRequest.SyncGroupRequestAssignment(member_id=self.id, assignment=b"everything")
        synced = self._ask(SyncGroupRequest[4], generation_id=self.generation, assignments=[mine])
        assert (synced.error_code, synced.assignment) == (Code.NONE, b"everything")

    def heartbeat(self):
        return self._ask(HeartbeatRequest[4], generation_id=self.generation).error_code

    def commit(self, partition=0, **fields):
        Topic = OffsetCommitRequest.OffsetCommitRequestTopic
        offset = Topic.OffsetCommitRequestPartition(partition_index=partition, committed_offset=3, **fields)
        topics = [Topic(name=self.group.topic, partitions=[offset])]
        answer = self._ask(OffsetCommitRequest[8], generation_id_or_member_epoch=self.generation, topics=topics)
        return answer.topics[0].partitions[0].error_code


@pytest.fixture
def member(wire, group):
    return BareMember(wire, group)


def test_leader_gets_the_members_metadata_and_commits_only_after_syncing(member):
    joined = member.enter()
    assert (joined.leader, joined.protocol_name) == (member.id, "ours")
    assert [(each.member_id, each.metadata) for each in joined.members] == [(member.id, b"opaque")]

    assert (member.heartbeat(), member.commit()) == (Code.NONE, Code.REBALANCE_IN_PROGRESS)
    member.sync()
    assert (member.heartbeat(), member.commit()) == (Code.NONE, Code.NONE)


def test_wrong_generation_or_member_is_refused(member):
    member.enter()
    member.sync()

    member.generation += 1
    assert (member.heartbeat(), member.commit()) == (Code.ILLEGAL_GENERATION,) * 2
    member.generation, member.id = member.generation - 1, "stranger"
    assert (member.heartbeat(), member.commit()) == (Code.UNKNOWN_MEMBER_ID,) * 2


def test_join_needs_an_allowed_session_and_a_shared_protocol(wire, group, member):
    for session_timeout_ms in (999, 1_800_001):
        assert member.join(session_timeout_ms=session_timeout_ms).error_code == Code.INVALID_SESSION_TIMEOUT
    member.enter()
    assert BareMember(wire, group).join(protocol="theirs").error_code == Code.INCONSISTENT_GROUP_PROTOCOL


def test_member_that_does_not_rejoin_is_dropped_at_the_rebalance_timeout(wire, group, member):
    timeouts = {"session_timeout_ms": 600_000, "rebalance_timeout_ms": 3000}
    member.enter(**timeouts)
    member.sync()
    newcomer = BareMember(wire, group)

    with ThreadPoolExecutor() as pool:
        entering = pool.submit(newcomer.enter, **timeouts)
        wait_until_equal(member.heartbeat, Code.REBALANCE_IN_PROGRESS)
        assert member.commit() == Code.NONE
        assert [each.member_id for each in entering.result().members] == [newcomer.id]
    assert member.heartbeat() == Code.UNKNOWN_MEMBER_ID


def test_commit_keeps_its_metadata_and_leader_epoch(wire, group, member):
    assert member.commit(committed_metadata="größe", committed_leader_epoch=4) == Code.NONE
    assert member.commit(committed_metadata="x" * 4097) == Code.OFFSET_METADATA_TOO_LARGE
    assert member.commit(partition=99) == Code.UNKNOWN_TOPIC_OR_PARTITION

    wanted = OffsetFetchRequest.OffsetFetchRequestTopic(name=group.topic, partition_indexes=[0, 1])
    fetched = wire.ask(OffsetFetchRequest[7](group_id=group.name, topics=[wanted])).topics[0].partitions
    assert [
        (each.error_code, each.committed_offset, each.committed_leader_epoch, each.metadata) for each in fetched
    ] == [
        (Code.NONE, 3, 4, "größe"),
        (Code.NONE, -1, -1, ""),
    ]
