//! DeleteRecords (KIP-107): advances the log start offset of partitions.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::is_internal;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, Offset};

use super::handler::{Admission, Handler, authorize_each};
use super::routing::partitions::{downgrade_offset_not_available, next_offset, query};
use crate::replica::QueryKind;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DeleteRecordsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require(Operation::Delete, Resource::Topic, &topic.name),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        // Any other negative offset is out of range.
        const HIGH_WATERMARK: i64 = -1;
        let query_kinds = self.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|requested| {
                let advance_log_start = QueryKind::DeleteRecords(
                    (requested.offset != HIGH_WATERMARK).then_some(Offset(requested.offset)),
                );
                let query_kind = if is_internal(&topic.name) {
                    Err(ErrorCode::INVALID_TOPIC_EXCEPTION)
                } else {
                    Ok(advance_log_start)
                };
                (
                    topic.name.as_str(),
                    requested.partition_index,
                    None,
                    query_kind,
                )
            })
        });
        let answers = &mut query(context.shard(), query_kinds).await;
        let respond = |requested: &DeleteRecordsPartition| {
            let (error_code, found) = next_offset(answers);
            DeleteRecordsPartitionResult {
                partition_index: requested.partition_index,
                low_watermark: Offset::to_raw(found.map(|it| it.offset)),
                error_code: downgrade_offset_not_available(error_code),
            }
        };
        response(self, respond)
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        response(self, |requested| DeleteRecordsPartitionResult {
            partition_index: requested.partition_index,
            low_watermark: -1,
            error_code: error.code,
        })
    }
}

fn response(
    request: DeleteRecordsRequest,
    mut respond: impl FnMut(&DeleteRecordsPartition) -> DeleteRecordsPartitionResult,
) -> DeleteRecordsResponse {
    let topics = request
        .topics
        .into_iter()
        .map(|topic| DeleteRecordsTopicResult {
            name: topic.name,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    DeleteRecordsResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}
