"""A consumer group and its topic, whose members may be of any client and protocol."""

from collections import namedtuple

import pytest
from kafka.protocol.consumer import OffsetFetchRequest

from .errors import Code
from .records import by_partition, numbered
from .waiting import wait_for, wait_until_equal

PARTITIONS = 6

# "eager" and "cooperative" are the classic protocol's two ways to rebalance; "consumer" is KIP-848.
Style = namedtuple("Style", "client protocol")
STYLES = [
    Style(client, protocol)
    for protocol, clients in {
        "eager": ("java", "franz-go", "confluent-kafka", "kafka-python", "aiokafka", "sarama", "kafkajs"),
        "cooperative": ("java", "franz-go", "confluent-kafka", "kafka-python", "sarama"),
        "consumer": ("java", "franz-go", "confluent-kafka"),
    }.items()
    for client in clients
]
EAGER, COOPERATIVE, CONSUMER = (Style("java", protocol) for protocol in ("eager", "cooperative", "consumer"))


def styles(clients=None, protocols=None, but=()):
    return [
        style
        for style in STYLES
        if style.client in (clients or [style.client])
        and style.protocol in (protocols or [style.protocol])
        and style.client not in but
    ]


def each_style(**selection):
    return pytest.mark.parametrize("style", styles(**selection), ids="-".join)


class Group:
    def __init__(self, wire, connect, name, creates_topic=True):
        self.name = name
        self.topic = wire.create_topic(name, PARTITIONS) if creates_topic else name
        self.partitions = PARTITIONS
        self._wire, self._connect = wire, connect
        self._sent = 0
        self.wait_for_coordinator()

    def wait_for_coordinator(self):
        self._wire.find_coordinator(self.name)
        wait_for(lambda: self._fetch_offsets().error_code == Code.NONE, "the group's coordinator")

    def _fetch_offsets(self):
        return self._wire.at_coordinator(self.name).ask(OffsetFetchRequest[7](group_id=self.name, topics=None))

    def committed(self):
        """The offset of each partition of the group's topic that has one."""
        fetched = self._fetch_offsets()
        assert fetched.error_code == Code.NONE
        ours = [each for topic in fetched.topics if topic.name == self.topic for each in topic.partitions]
        return {each.partition_index: each.committed_offset for each in ours}

    def join(self, style, settings=None, client=None, **subscription):
        """Starts a member. It commits by itself, more often than by default, and notices changes sooner."""
        chosen = {"group.id": self.name, "auto.offset.reset": "earliest", "auto.commit.interval.ms": 100}
        arguments = subscription or {"topics": [self.topic]}
        if style.protocol == "consumer":
            chosen["group.protocol"] = "consumer"
        else:
            chosen["heartbeat.interval.ms"] = 200
            arguments["assignor"] = "range" if style.protocol == "eager" else "cooperative-sticky"
        client = client or self._connect(style.client)
        return client.start_consumer(settings=chosen | (settings or {}), **arguments)

    def settle(self, *members):
        """Waits until these members have every partition once, in even shares."""
        everything = [(self.topic, index) for index in range(self.partitions)]

        def settled():
            for member in members:
                member.check()
            shares = [member.owned for member in members]
            sizes = [len(share) for share in shares]
            return sorted(each for share in shares for each in share) == everything and max(sizes) - min(sizes) <= 1

        wait_for(settled, lambda: f"even shares, not {[sorted(at for _, at in each.owned) for each in members]}")

    def produce(self, count=5):
        """Appends to every partition, and returns the records."""
        sent = []
        for partition in range(self.partitions):
            records = numbered(count, start=self._sent, partition=partition)
            self._wire.append(self.topic, records, partition)
            self._sent += count
            sent += records
        return sent

    def wait_for_commits(self):
        ends = {index: self._wire.offset(self.topic, partition=index) for index in range(self.partitions)}
        wait_until_equal(self.committed, ends)

    def assert_serves(self, *members):
        """Once the members have settled, each reads and commits what is then sent to its share, and no more."""
        self.settle(*members)
        seen = [len(member.records) for member in members]
        sent = self.produce()
        for member, before in zip(members, seen, strict=True):
            share = [record for record in sent if (self.topic, record.partition) in member.owned]
            assert by_partition(member.read(before + len(share))[before:]) == share
        self.wait_for_commits()


def assert_never_shared(*members):
    """No partition ever had two owners. The members must be of one driver, which orders their events."""
    changes = sorted((moment, index, owned) for index, each in enumerate(members) for moment, owned in each.changes)
    shares = {}
    for _, index, owned in changes:
        shares[index] = owned
        assert len(frozenset().union(*shares.values())) == sum(map(len, shares.values())), shares
