//! A delayed produce: a request whose appends have been sent. Each owning shard replies when its
//! batches meet `acks`, fail or time out, and the request completes when all have replied.

use std::time::Instant;

use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_runtime::now;

use super::record_errors::RequestRecordErrors;
use super::{partition_response, topic_response};
use crate::replica::{Acks, Appended};
use crate::server::api::handler::ResponseEdits;
use crate::server::api::routing::partitions::PerShardResponses;
use crate::server::close_reason::CloseReason;
use crate::server::outgoing::Outgoing;
use crate::server::request_context::RequestContext;
use crate::server::throttle;
use crate::shard::Shard;

pub(super) struct DelayedProduce {
    /// The request's topics and partitions, without their records.
    pub topics: Vec<TopicProduceData>,
    pub acks: Acks,
    pub responses: PerShardResponses<Appended, ApiError>,
    pub record_errors: RequestRecordErrors,
    pub edits: ResponseEdits<ProduceResponse>,
}

impl DelayedProduce {
    // An `async fn` would store its arguments twice in the future, which is allocated for each
    // request.
    #[allow(clippy::manual_async_fn)]
    pub fn complete(
        mut self,
        context: RequestContext,
        arrived: Instant,
    ) -> impl Future<Output = Result<Outgoing, CloseReason>> {
        async move {
            let mut outcomes = self.responses.outcomes().await.enumerate();
            let mut respond = |partition: PartitionProduceData| {
                let (position, outcome) = outcomes.next().expect("each partition has an outcome");
                PartitionProduceResponse {
                    record_errors: self.record_errors.take(position),
                    ..partition_response(partition.index, outcome)
                }
            };
            let topics = self
                .topics
                .into_iter()
                .map(|topic| topic_response(topic, &mut respond));
            let response = ProduceResponse {
                responses: topics.collect(),
                ..Default::default()
            };
            let response = self.edits.apply(&context, response);
            let last_error = record_metrics(context.shard(), &response, arrived);
            if self.acks != Acks::None {
                return Ok(context.respond::<ProduceRequest>(response));
            }
            context.record_client_traffic();
            throttle::record_request_time(&context);
            match last_error {
                None => Ok(Outgoing::default()),
                // With no response, closing the connection is the only way to tell the producer.
                Some(code) => Err(CloseReason::ProduceFailed(code)),
            }
        }
    }
}

/// Returns the error of the last partition that failed.
fn record_metrics(
    shard: &Shard,
    response: &ProduceResponse,
    arrived: Instant,
) -> Option<ErrorCode> {
    let (mut metrics, mut last_error) = (shard.metrics.borrow_mut(), None);
    let partitions = response
        .responses
        .iter()
        .flat_map(|topic| &topic.partition_responses);
    for code in partitions
        .map(|partition| partition.error_code)
        .filter(|code| code.is_error())
    {
        *metrics
            .refused_batches
            .entry(code.name().unwrap_or_default())
            .or_default() += 1;
        last_error = Some(code);
    }
    metrics.produce_seconds.record(now() - arrived);
    last_error
}
