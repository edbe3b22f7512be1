//! ListOffsets: a partition's offset for a timestamp, or for one of the special timestamps.

use std::collections::HashMap;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, Timestamp};

use super::handler::{Admission, Handler, authorize_each};
use super::routing::partitions::{downgrade_offset_not_available, next_offset, query};
use crate::replica::{Isolation, QueryKind, current_leader_epoch};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const FIRST_WITH_OFFSET_NOT_AVAILABLE: i16 = 5;

/// The special timestamps, besides [`LATEST`], [`EARLIEST`] and [`EARLIEST_LOCAL`].
const MAX_TIMESTAMP: i64 = -3;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;

impl Handler for ListOffsetsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require(Operation::Describe, Resource::Topic, &topic.name),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let requested = || {
            self.topics.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|partition| (topic.name.as_str(), partition))
            })
        };
        let mut mentions = HashMap::<_, usize>::new();
        requested().for_each(|(topic, partition)| {
            *mentions
                .entry((topic, partition.partition_index))
                .or_default() += 1
        });
        let query_kinds = requested().map(|(topic, partition)| {
            let is_repeated = mentions[&(topic, partition.partition_index)] > 1;
            let query_kind = if is_repeated {
                Err(ErrorCode::INVALID_REQUEST)
            } else {
                query_kind_for(
                    partition.timestamp,
                    context.version(),
                    Isolation::from_level(self.isolation_level),
                )
            };
            (
                topic,
                partition.partition_index,
                current_leader_epoch(partition.current_leader_epoch),
                query_kind,
            )
        });
        let answers = &mut query(context.shard(), query_kinds).await;
        let respond = |partition: &ListOffsetsPartition| {
            let (error_code, found) = next_offset(answers);
            ListOffsetsPartitionResponse {
                partition_index: partition.partition_index,
                error_code: if context.version() < FIRST_WITH_OFFSET_NOT_AVAILABLE {
                    downgrade_offset_not_available(error_code)
                } else {
                    error_code
                },
                timestamp: Timestamp::to_raw(found.map(|it| it.timestamp)),
                offset: Offset::to_raw(found.map(|it| it.offset)),
                leader_epoch: LeaderEpoch::to_raw(found.map(|it| it.leader_epoch)),
            }
        };
        response(self, respond)
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        response(self, |partition| ListOffsetsPartitionResponse {
            partition_index: partition.partition_index,
            error_code: error.code,
            ..Default::default()
        })
    }
}

fn response(
    request: ListOffsetsRequest,
    mut respond: impl FnMut(&ListOffsetsPartition) -> ListOffsetsPartitionResponse,
) -> ListOffsetsResponse {
    let topics = request
        .topics
        .into_iter()
        .map(|topic| ListOffsetsTopicResponse {
            name: topic.name,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    ListOffsetsResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}

/// A special timestamp is valid from the version that introduced it.
fn query_kind_for(
    timestamp: i64,
    version: i16,
    isolation: Isolation,
) -> Result<QueryKind, ErrorCode> {
    match (timestamp, version) {
        (0.., _) => Ok(QueryKind::FirstAtOrAfter(Timestamp(timestamp), isolation)),
        (LATEST, _) => Ok(QueryKind::Latest(isolation)),
        (EARLIEST, _) => Ok(QueryKind::Earliest),
        (EARLIEST_LOCAL, 8..) => Ok(QueryKind::EarliestLocal),
        (MAX_TIMESTAMP, 7..) => Ok(QueryKind::LargestTimestamp(isolation)),
        (LATEST_TIERED, 9..) => Ok(QueryKind::LatestTiered),
        (EARLIEST_PENDING_UPLOAD, 11..) => Ok(QueryKind::EarliestPendingUpload),
        _ => Err(ErrorCode::UNSUPPORTED_VERSION),
    }
}
