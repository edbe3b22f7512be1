//! DescribeProducers (KIP-664): the producer state of partitions.

use std::collections::HashSet;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, Offset, Timestamp};
use ringlane_storage::ProducerSummary;

use super::handler::{Admission, Handler, authorize_each};
use super::routing::partitions::query;
use crate::replica::{QueryKind, QueryResult};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DescribeProducersRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require(Operation::Read, Resource::Topic, &topic.name),
        )
    }

    async fn handle(mut self, context: &RequestContext) -> Self::Response {
        // A partition may have many producers, so it is described once however often it is named.
        let mut seen = HashSet::new();
        for (topic, indexes) in self
            .topics
            .iter_mut()
            .map(|topic| (&topic.name, &mut topic.partition_indexes))
        {
            indexes.retain(|&index| seen.insert((topic, index)));
        }
        let query_kinds = self.topics.iter().flat_map(|topic| {
            topic.partition_indexes.iter().map(|&index| {
                (
                    topic.name.as_str(),
                    index,
                    None,
                    Ok(QueryKind::ProducerState),
                )
            })
        });
        let mut answers = query(context.shard(), query_kinds).await;
        let state = |producer: &ProducerSummary| ProducerState {
            producer_id: producer.id.0,
            producer_epoch: producer.epoch.0.into(),
            last_sequence: producer.last_sequence,
            last_timestamp: Timestamp::to_raw(producer.last_timestamp),
            coordinator_epoch: producer.marker_serial.0,
            current_txn_start_offset: Offset::to_raw(producer.open_txn_first_offset),
        };
        let respond = |partition_index| match answers.next() {
            Some(Ok(QueryResult::ProducerState(producers))) => PartitionResponse {
                partition_index,
                active_producers: producers.iter().map(state).collect(),
                ..Default::default()
            },
            other => failed_partition(
                partition_index,
                other.and_then(Result::err).unwrap_or_default(),
            ),
        };
        response(self, respond)
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        response(self, |index| failed_partition(index, error.code))
    }
}

fn response(
    request: DescribeProducersRequest,
    mut respond: impl FnMut(i32) -> PartitionResponse,
) -> DescribeProducersResponse {
    let topics = request.topics.into_iter().map(|topic| TopicResponse {
        name: topic.name,
        partitions: topic
            .partition_indexes
            .into_iter()
            .map(&mut respond)
            .collect(),
    });
    DescribeProducersResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}

fn failed_partition(partition_index: i32, error_code: ErrorCode) -> PartitionResponse {
    PartitionResponse {
        partition_index,
        error_code,
        ..Default::default()
    }
}
