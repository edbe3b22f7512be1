//! OffsetForLeaderEpoch: where a leader epoch ends, for a consumer to detect truncation (KIP-320).

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, LeaderEpoch, Offset};

use super::handler::{Admission, Handler, allow, authorize_each};
use super::routing::partitions::{next_offset, query};
use crate::replica::{QueryKind, current_leader_epoch};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for OffsetForLeaderEpochRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        if authorizer.allows_on_cluster(Operation::ClusterAction) {
            return Ok(allow());
        }
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require(Operation::Describe, Resource::Topic, &topic.topic),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let query_kinds = self.topics.iter().flat_map(|topic| {
            let ask = |requested: &OffsetForLeaderPartition| {
                (
                    topic.topic.as_str(),
                    requested.partition,
                    current_leader_epoch(requested.current_leader_epoch),
                    Ok(QueryKind::EndOfEpoch(LeaderEpoch(requested.leader_epoch))),
                )
            };
            topic.partitions.iter().map(ask)
        });
        let answers = &mut query(context.shard(), query_kinds).await;
        let respond = |requested: &OffsetForLeaderPartition| {
            let (error_code, found) = next_offset(answers);
            EpochEndOffset {
                error_code,
                partition: requested.partition,
                leader_epoch: LeaderEpoch::to_raw(found.map(|it| it.leader_epoch)),
                end_offset: Offset::to_raw(found.map(|it| it.offset)),
            }
        };
        response(self, respond)
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        response(self, |requested| EpochEndOffset {
            partition: requested.partition,
            error_code: error.code,
            ..Default::default()
        })
    }
}

fn response(
    request: OffsetForLeaderEpochRequest,
    mut respond: impl FnMut(&OffsetForLeaderPartition) -> EpochEndOffset,
) -> OffsetForLeaderEpochResponse {
    let topics = request
        .topics
        .into_iter()
        .map(|topic| OffsetForLeaderTopicResult {
            topic: topic.topic,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    OffsetForLeaderEpochResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}
