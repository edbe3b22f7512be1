"""Administration with kafka-python."""

from contextlib import closing

from kafka.admin import ConfigResource, ConfigResourceType, ConfigSourceType

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition, errors


def administer(op, bootstrap, **arguments):
    with closing(KafkaAdminClient(bootstrap_servers=bootstrap)) as admin:
        return globals()[op](admin, **arguments)


def create_topic(admin, topic, partitions=-1, replicas=-1, configs=None, validate_only=False):
    wanted = {"num_partitions": partitions, "replication_factor": replicas, "configs": configs or {}}
    admin.create_topics({topic: wanted}, validate_only=validate_only)


def list_topics(admin):
    return admin.list_topics()


def list_offset(admin, topic, timestamp):
    (found,) = admin.list_partition_offsets({TopicPartition(topic, 0): timestamp}).values()
    return {"offset": found.offset, "timestamp": found.timestamp}


def describe_topic(admin, topic):
    (described,) = admin.describe_topics([topic])
    _check([errors.for_code(described["error_code"])])
    return [
        {"leader": each["leader_id"], "replicas": each["replica_nodes"], "isr": each["isr_nodes"]}
        for each in described["partitions"]
    ]


def grow_topic(admin, topic, partitions, validate_only=False):
    admin.create_partitions({topic: partitions}, validate_only=validate_only)


def delete_topic(admin, topic):
    admin.delete_topics([topic])


def delete_records(admin, topic, offset):
    (deleted,) = admin.delete_records({TopicPartition(topic, 0): offset}).values()
    return deleted["low_watermark"]


def describe_cluster(admin):
    cluster = admin.describe_cluster()
    return {"id": cluster["cluster_id"], "brokers": ["{host}:{port}".format(**each) for each in cluster["brokers"]]}


def describe_configs(admin, kind, resource):
    described = admin.describe_configs(
        [ConfigResource(ConfigResourceType[kind.upper()], resource)], config_filter="all"
    )
    entries = described[kind][resource]
    return {name: [entry["value"], ConfigSourceType[entry["config_source"]].value] for name, entry in entries.items()}


def list_groups(admin):
    return {each["group_id"]: each["group_state"] for each in admin.list_groups()}


def committed(admin, group, topic):
    found = admin.list_group_offsets(group)[group]
    return {where.partition: each.offset for where, each in found.items() if where.topic == topic}


def commit(admin, group, topic, offsets):
    wanted = {TopicPartition(topic, int(index)): OffsetAndMetadata(offset, "", -1) for index, offset in offsets.items()}
    _check(admin.alter_group_offsets(group, wanted).values())


def delete_offset(admin, group, topic):
    _check(admin.delete_group_offsets(group, [TopicPartition(topic, 0)]).values())


def _check(outcomes):
    for outcome in outcomes:
        if outcome is not errors.NoError:
            raise outcome
