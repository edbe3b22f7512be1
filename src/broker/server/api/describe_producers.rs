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

/// A producer's description is several times its stored form, so huge tables are described only in part.
const PRODUCER_BYTES: usize = 256;
/// [`PRODUCER_BYTES`] over the least that a stored producer takes.
const EXPANSION: usize = 16;
/// Covers producers that are too new to have been charged.
const LEAST_BYTES: usize = 1 << 20;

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
        let (shard, count) = (context.shard(), seen.len());
        let for_one = shard.node.memory.described_producers();
        let for_all = shard.pools.producers.borrowed_by_node() * EXPANSION;
        let wanted = count.saturating_mul(for_one).min(for_all).max(LEAST_BYTES);
        let mut room = context.reserve_for_listing(wanted).await / PRODUCER_BYTES;
        let mut answers = Vec::new();
        for topic in &self.topics {
            for &index in &topic.partition_indexes {
                let kind = Ok(QueryKind::ProducerState(room.min(for_one / PRODUCER_BYTES)));
                let asked = [(topic.name.as_str(), index, None, kind)];
                answers.extend(query(shard, asked.into_iter()).await);
                if let Some(Ok(QueryResult::ProducerState(producers))) = answers.last() {
                    room = room.saturating_sub(producers.len());
                }
            }
        }
        let mut answers = answers.into_iter();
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
