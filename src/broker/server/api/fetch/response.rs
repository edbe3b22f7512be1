//! Builds a fetch's response within its byte limits, and records in the session what the consumer
//! has been told. An incremental response lists only the partitions that have changed (KIP-227).

use bytes::Bytes;
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Offset, Records};
use ringlane_storage::{AbortedTxn, Slice};

use super::empty_batches;
use super::session::{CachedPartition, FetchSession, TopicKey};
use crate::replica::{Isolation, PartitionReadResult, ReadOutcome};
use crate::server::request_context::RequestContext;

pub(super) struct ResponseBuilder {
    topics: Vec<(TopicKey, FetchableTopicResponse)>,
    bytes: usize,
    max_bytes: usize,
    is_full_fetch: bool,
    may_be_kafka_go: bool,
    read_committed: bool,
}

impl ResponseBuilder {
    pub fn new(
        request: &FetchRequest,
        max_bytes: usize,
        is_full_fetch: bool,
        may_be_kafka_go: bool,
    ) -> Self {
        Self {
            topics: Vec::new(),
            bytes: 0,
            max_bytes,
            is_full_fetch,
            may_be_kafka_go,
            read_committed: Isolation::from_level(request.isolation_level)
                == Isolation::ReadCommitted,
        }
    }

    pub fn add_all(
        &mut self,
        context: &RequestContext,
        session: &mut FetchSession,
        mut results: Vec<PartitionReadResult>,
    ) {
        if self.is_full_fetch {
            // The next full fetch may list them in another order, which their owners must then learn.
            (results.iter()).for_each(|result| session.mark_changed(result.token));
            results.extend(session.unchanged_partitions());
        }
        results.sort_unstable_by_key(|result| session.partitions[result.token].order);
        for result in results {
            self.add(context, session, result);
        }
    }

    fn add(
        &mut self,
        context: &RequestContext,
        session: &mut FetchSession,
        result: PartitionReadResult,
    ) {
        let PartitionReadResult {
            token,
            bounds,
            read_outcome,
        } = result;
        let cached = &mut session.partitions[token];
        let mut data = PartitionData {
            partition_index: cached.requested.partition,
            high_watermark: Offset::to_raw(bounds.map(|it| it.high_watermark)),
            last_stable_offset: Offset::to_raw(bounds.map(|it| it.last_stable)),
            log_start_offset: Offset::to_raw(bounds.map(|it| it.log_start)),
            aborted_transactions: self.read_committed.then(Vec::new),
            ..Default::default()
        };
        match read_outcome {
            ReadOutcome::NoRecords => {}
            ReadOutcome::Records(slice, aborted) => {
                data.records = self.take_fitting(empty_batches::remove_inner(slice), cached);
                if let Some(route) = cached.route {
                    context.count_fetched(route.key, data.records.len());
                    (context.connection.affinity).note(Some(route.shard), data.records.len());
                }
                let aborted_transaction = |it: AbortedTxn| AbortedTransaction {
                    producer_id: it.producer_id.0,
                    first_offset: it.first_offset.0,
                };
                if let Some(list) = &mut data.aborted_transactions {
                    list.extend(aborted.into_iter().map(aborted_transaction));
                }
            }
            ReadOutcome::Diverged { epoch, end_offset } => {
                data.diverging_epoch = DivergingEpoch {
                    epoch: epoch.0,
                    end_offset: end_offset.0,
                }
            }
            ReadOutcome::PreferredReadReplica(node) => data.preferred_read_replica = node.0,
            ReadOutcome::Failed(code) => data.error_code = code,
        }
        let has_records = !data.records.is_empty();
        let needs_action = data.error_code != ErrorCode::NONE
            || data.diverging_epoch != DivergingEpoch::default()
            || data.preferred_read_replica >= 0;
        // An incremental response leaves out a partition that has nothing new.
        let has_changed = std::mem::replace(&mut cached.last_sent, bounds) != bounds
            || has_records
            || needs_action;
        if !has_changed && !self.is_full_fetch {
            return;
        }
        if self
            .topics
            .last()
            .is_none_or(|(topic, _)| *topic != cached.topic)
        {
            let response = match &cached.topic {
                TopicKey::Name(name) => FetchableTopicResponse {
                    topic: name.to_string(),
                    ..Default::default()
                },
                TopicKey::Id(id) => FetchableTopicResponse {
                    topic_id: *id,
                    ..Default::default()
                },
            };
            self.topics.push((cached.topic.clone(), response));
        }
        self.topics
            .last_mut()
            .expect("one was just pushed")
            .1
            .partitions
            .push(data);
        if has_records {
            session.move_to_back(token);
        }
        // The owning shard must learn what the consumer has now been sent.
        if has_changed {
            session.mark_changed(token);
        }
    }

    pub fn finish(self, context: &RequestContext, session_id: i32) -> FetchResponse {
        // The console's and the registry's reads are no consumer's traffic.
        if !context.connection.is_node {
            context.shard().metrics.borrow_mut().fetched_bytes += self.bytes as u64;
        }
        if self.bytes > 0 {
            context.connection.activity.record_useful_response();
        }
        FetchResponse {
            session_id,
            responses: self.topics.into_iter().map(|(_, topic)| topic).collect(),
            ..Default::default()
        }
    }

    /// The response's first batch is sent whole whatever the limits, so that the consumer makes
    /// progress (KIP-74). A partition's last batch may be cut short, as in Kafka.
    fn take_fitting(&mut self, slice: Slice, cached: &CachedPartition) -> Records {
        let limit = self
            .max_bytes
            .saturating_sub(self.bytes)
            .min(cached.requested.partition_max_bytes.max(0) as usize);
        if self.bytes > 0 && slice.first_batch_bytes > limit {
            return Records::default();
        }
        let mut remaining = slice.bytes.min(limit.max(slice.first_batch_bytes));
        self.bytes += remaining;
        let cut = |mut part: Bytes| {
            part.truncate(remaining);
            remaining -= part.len();
            (!part.is_empty()).then_some(part)
        };
        let mut parts: Vec<_> = slice.parts.into_iter().filter_map(cut).collect();
        if self.may_be_kafka_go && slice.bytes == HEADER_BYTES {
            parts.push(empty_batches::truncated_batch(slice.next_offset));
        }
        Records(parts)
    }
}
