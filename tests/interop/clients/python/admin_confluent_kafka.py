"""Administration with confluent-kafka."""

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec


def administer(op, bootstrap, **arguments):
    admin = AdminClient({"bootstrap.servers": bootstrap})
    return globals()[op](admin, **arguments)


def _only(futures):
    (future,) = futures.values()
    return future.result()


def create_topic(admin, topic, partitions=-1, replicas=-1, configs=None, validate_only=False):
    _only(
        admin.create_topics([NewTopic(topic, partitions, replicas, config=configs or {})], validate_only=validate_only)
    )


def list_topics(admin):
    return list(admin.list_topics().topics)


def list_offset(admin, topic, timestamp):
    named = {-1: OffsetSpec.latest(), -2: OffsetSpec.earliest(), -3: OffsetSpec.max_timestamp()}
    spec = named[timestamp] if timestamp < 0 else OffsetSpec.for_timestamp(timestamp)
    found = _only(admin.list_offsets({TopicPartition(topic, 0): spec}))
    return {"offset": found.offset, "timestamp": found.timestamp}
