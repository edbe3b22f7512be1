//! DescribeLogDirs and AlterReplicaLogDirs (KIP-113). A node has one log directory.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_common::security::acl::Operation;
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow};
use super::routing::partitions::query;
use crate::replica::{QueryKind, QueryResult};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

/// A partition's query, its answer, and its part of the response.
const PARTITION_BYTES: usize = 400;

impl Handler for DescribeLogDirsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::Describe)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        if self.topics.is_none() {
            let sizes = |image: &Image| image.topics().map(|it| it.partitions.len()).sum();
            let count: usize = sizes(&context.shard().image());
            context.reserve_for_listing(count * PARTITION_BYTES).await;
        }
        let (shard, image) = (context.shard(), context.shard().image());
        let requested: BTreeSet<(&str, i32)> = match &self.topics {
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
            requested
                .iter()
                .map(|&(topic, index)| (topic, index, None, Ok(QueryKind::Size))),
        )
        .await;
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for (&(topic, partition_index), answer) in requested.iter().zip(answers) {
            if let Ok(QueryResult::Size { bytes, lag }) = answer {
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

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeLogDirsResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}

impl Handler for AlterReplicaLogDirsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::Alter)?;
        Ok(allow())
    }

    /// Moves nothing: it succeeds for a replica that is asked to move to where it already is.
    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (node, image) = (&context.shard().node, context.shard().image());
        let log_dir = node.data_dir.display().to_string();
        alter_response(&self, |path, topic, index| {
            match image.topic(topic).and_then(|topic| topic.partition(index)) {
                _ if path != log_dir => ErrorCode::LOG_DIR_NOT_FOUND,
                None => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                Some(partition) if node.shard_of(partition).is_none() => {
                    ErrorCode::REPLICA_NOT_AVAILABLE
                }
                Some(_) => ErrorCode::NONE,
            }
        })
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        alter_response(&self, |_, _, _| error.code)
    }
}

/// `outcome` takes a directory, a topic and a partition.
fn alter_response(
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
