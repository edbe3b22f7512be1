//! Describing the cluster and this node's disk.

use std::collections::{BTreeMap, BTreeSet};

use super::metadata::{admin_node, endpoint};
use super::routing::query;
use super::{CLUSTER_OPERATIONS, operations};
use crate::server::exchange::Exchange;
use crate::shard::{Answer, Question};
use ringlane_metadata::{Partition, Topic};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    if request.endpoint_type != BROKER_ENDPOINTS {
        let is_known = request.endpoint_type == CONTROLLER_ENDPOINTS;
        return DescribeClusterResponse {
            error_code: if is_known {
                ErrorCode::MISMATCHED_ENDPOINT_TYPE
            } else {
                ErrorCode::UNSUPPORTED_ENDPOINT_TYPE
            },
            error_message: Some("Only brokers have endpoints for clients.".into()),
            ..Default::default()
        };
    }
    let image = exchange.shard().image();
    let brokers = image
        .brokers
        .values()
        .filter(|broker| request.include_fenced_brokers || image.is_live(broker.id));
    let brokers = brokers.map(|broker| {
        let endpoint = endpoint(exchange, broker);
        DescribeClusterBroker {
            broker_id: broker.id,
            host: endpoint.host.clone(),
            port: endpoint.port.into(),
            rack: broker.rack.clone(),
            is_fenced: !image.is_live(broker.id),
        }
    });
    DescribeClusterResponse {
        cluster_id: image.cluster_id.to_string(),
        controller_id: admin_node(&image),
        brokers: brokers.collect(),
        cluster_authorized_operations: operations(
            request.include_cluster_authorized_operations,
            CLUSTER_OPERATIONS,
        ),
        ..Default::default()
    }
}

/// A node has one data directory, so a replica is where it is asked to be, or cannot go there.
pub(super) async fn alter_log_dirs(
    exchange: &Exchange,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    let (node, image) = (&exchange.shard().node, exchange.shard().image());
    let own = node.data_dir.display().to_string();
    answer_log_dirs(&request, |path, topic, index| {
        match image.topic(topic).and_then(|topic| topic.partition(index)) {
            _ if path != own => ErrorCode::LOG_DIR_NOT_FOUND,
            None => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
            Some(partition) if node.shard_of(partition).is_none() => {
                ErrorCode::REPLICA_NOT_AVAILABLE
            }
            Some(_) => ErrorCode::NONE,
        }
    })
}

/// `outcome` takes a directory, a topic and a partition.
pub(super) fn answer_log_dirs(
    request: &AlterReplicaLogDirsRequest,
    outcome: impl Fn(&str, &str, i32) -> ErrorCode,
) -> AlterReplicaLogDirsResponse {
    let mut topics = BTreeMap::<&str, Vec<_>>::new();
    for dir in &request.dirs {
        for topic in &dir.topics {
            let result = |&partition_index| AlterReplicaLogDirPartitionResult {
                partition_index,
                error_code: outcome(&dir.path, &topic.name, partition_index),
            };
            let results = topics.entry(&topic.name).or_default();
            results.extend(topic.partitions.iter().map(result));
        }
    }
    let result = |(name, partitions): (&str, _)| AlterReplicaLogDirTopicResult {
        topic_name: name.into(),
        partitions,
    };
    AlterReplicaLogDirsResponse {
        results: topics.into_iter().map(result).collect(),
        ..Default::default()
    }
}

pub(super) async fn describe_log_dirs(
    exchange: &Exchange,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let (shard, image) = (exchange.shard(), exchange.shard().image());
    let wanted: BTreeSet<(&str, i32)> = match &request.topics {
        Some(topics) => topics
            .iter()
            .flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|&index| (topic.topic.as_str(), index))
            })
            .collect(),
        None => image
            .topics()
            .flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|partition| (&*topic.name, partition.index))
            })
            .collect(),
    };
    let answers = query(
        shard,
        wanted
            .iter()
            .map(|&(topic, index)| (topic, index, -1, Ok(Question::Size))),
    )
    .await;
    let mut topics = BTreeMap::<&str, Vec<_>>::new();
    for (&(topic, partition_index), answer) in wanted.iter().zip(answers) {
        if let Ok(Answer::Size { bytes, lag }) = answer {
            topics
                .entry(topic)
                .or_default()
                .push(DescribeLogDirsPartition {
                    partition_index,
                    partition_size: bytes as i64,
                    offset_lag: lag,
                    ..Default::default()
                });
        }
    }
    let space = rustix::fs::statvfs(&shard.node.data_dir).ok();
    let directory = DescribeLogDirsResult {
        log_dir: shard.node.data_dir.display().to_string(),
        topics: topics
            .into_iter()
            .map(|(name, partitions)| DescribeLogDirsTopic {
                name: name.into(),
                partitions,
            })
            .collect(),
        total_bytes: space
            .as_ref()
            .map_or(-1, |space| (space.f_blocks * space.f_frsize) as i64),
        usable_bytes: space.map_or(-1, |space| (space.f_bavail * space.f_frsize) as i64),
        is_cordoned: image.is_impaired(image.node_id),
        ..Default::default()
    };
    DescribeLogDirsResponse {
        results: vec![directory],
        ..Default::default()
    }
}

pub(super) async fn list_reassignments(
    exchange: &Exchange,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let indexes = |topics: &'_ Vec<ListPartitionReassignmentsTopics>| {
        let named = topics.iter().flat_map(|topic| {
            topic
                .partition_indexes
                .iter()
                .map(|&index| (topic.name.clone(), index))
        });
        named.collect::<BTreeSet<_>>()
    };
    let wanted = request.topics.as_ref().map(indexes);
    let describe = |partition: &Partition| {
        let removing: Vec<i32> = partition
            .nodes()
            .filter(|node| !partition.target.contains(node))
            .collect();
        OngoingPartitionReassignment {
            partition_index: partition.index,
            replicas: [&partition.target[..], &removing].concat(),
            adding_replicas: partition
                .adding
                .iter()
                .copied()
                .filter(|node| partition.target.contains(node))
                .collect(),
            removing_replicas: removing,
        }
    };
    let ongoing = |topic: &Topic| {
        let is_wanted = |index| {
            wanted
                .as_ref()
                .is_none_or(|wanted| wanted.contains(&(topic.name.to_string(), index)))
        };
        let moving = topic
            .partitions
            .iter()
            .filter(|partition| !partition.target.is_empty() && is_wanted(partition.index));
        let partitions: Vec<_> = moving.map(|partition| describe(partition)).collect();
        (!partitions.is_empty()).then(|| OngoingTopicReassignment {
            name: topic.name.to_string(),
            partitions,
        })
    };
    let topics = exchange
        .shard()
        .image()
        .topics()
        .filter_map(|topic| ongoing(topic))
        .collect();
    ListPartitionReassignmentsResponse {
        error_message: None,
        topics,
        ..Default::default()
    }
}
