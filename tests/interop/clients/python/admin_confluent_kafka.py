"""Administration with confluent-kafka."""

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
)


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


def describe_topic(admin, topic):
    described = _only(admin.describe_topics(TopicCollection([topic])))
    return [
        {
            "leader": each.leader.id,
            "replicas": [node.id for node in each.replicas],
            "isr": [node.id for node in each.isr],
        }
        for each in described.partitions
    ]


def grow_topic(admin, topic, partitions, validate_only=False):
    _only(admin.create_partitions([NewPartitions(topic, partitions)], validate_only=validate_only))


def delete_topic(admin, topic):
    _only(admin.delete_topics([topic]))


def delete_records(admin, topic, offset):
    return _only(admin.delete_records([TopicPartition(topic, 0, offset)])).low_watermark


def describe_cluster(admin):
    cluster = admin.describe_cluster().result()
    return {"id": cluster.cluster_id, "brokers": [f"{node.host}:{node.port}" for node in cluster.nodes]}


def describe_acls(admin):
    anything = ResourceType.ANY, None, ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY
    return len(admin.describe_acls(AclBindingFilter(*anything)).result())


def describe_configs(admin, kind, resource):
    entries = _only(admin.describe_configs([ConfigResource(kind, resource)]))
    return {name: [entry.value, ConfigSource(entry.source).value] for name, entry in entries.items()}


def alter_configs(admin, kind, resource, how, configs, validate_only=False):
    operation = AlterConfigOpType[how.upper()]
    changes = [ConfigEntry(name, value, incremental_operation=operation) for name, value in configs.items()]
    wanted = ConfigResource(kind, resource, incremental_configs=changes)
    _only(admin.incremental_alter_configs([wanted], validate_only=validate_only))


def list_groups(admin):
    return {each.group_id: each.state.name.title() for each in admin.list_consumer_groups().result().valid}


def describe_group(admin, group):
    described = _only(admin.describe_consumer_groups([group]))
    members = [
        {
            "instance": each.group_instance_id,
            "partitions": sorted(p.partition for p in each.assignment.topic_partitions),
        }
        for each in described.members
    ]
    return {"state": described.state.name.title(), "type": described.type.name.lower(), "members": members}


def delete_group(admin, group):
    _only(admin.delete_consumer_groups([group]))


def committed(admin, group, topic):
    found = _only(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]))
    return {each.partition: each.offset for each in found.topic_partitions if each.topic == topic}


def commit(admin, group, topic, offsets):
    wanted = [TopicPartition(topic, int(index), offset) for index, offset in offsets.items()]
    for each in _only(
        admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, wanted)])
    ).topic_partitions:
        if each.error:
            raise KafkaException(each.error)
