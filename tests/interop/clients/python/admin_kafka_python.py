"""Administration with kafka-python."""

from contextlib import closing

from kafka import KafkaAdminClient, TopicPartition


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
