//! Produce. Batches are validated on the connection's shard, and appended by the shards that own their
//! partitions.
//!
//! Produce requests are pipelined: [`start`] returns once the appends have been sent, in the order of
//! the connection's requests, and a [`DelayedProduce`] then waits for what `acks` requires.

mod record_errors;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use uuid::Uuid;

use super::handler::{Admission, Handler, ResponseEdits, admit, allow, take_denied};
use super::routing::partitions::{PerShardRequests, PerShardResponses, topic_by_id, topic_by_name};
use super::transaction_verification::verify_batches;
use crate::server::authorizer::Authorizer;
use crate::server::close_reason::CloseReason;
use crate::server::connection::PendingResponse;
use crate::server::connection_context::ConnectionContext;
use crate::server::outgoing::Outgoing;
use crate::server::oversize::Oversize;
use crate::server::request_context::RequestContext;
use crate::server::throttle;
use crate::server::throttle::QuotaType;
use crate::shard::{Acks, Append, Appended, Message, Offer, Shard};
use record_errors::RequestRecordErrors;
use ringlane_common::config::TimestampType;
use ringlane_common::metrics::Flow;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::{Image, Topic, is_internal};
use ringlane_protocol::batch::{
    self, Batch, BatchError, BatchHeader, HEADER_BYTES, MAX_INFLATED_BYTES, Rules,
};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, RequestHeader};
use ringlane_runtime::{now, yield_if_due};

const FIRST_WITH_ZSTD: i16 = 7;
/// Some clients send a timeout of 0, and do not mean that a healthy cluster should fail them.
const MIN_TIMEOUT_MS: i32 = 250;
/// A request's batches may decompress to this many times its size, beyond what one batch may.
const INFLATION: usize = 64;

pub(super) async fn start(
    connection: Rc<ConnectionContext>,
    header: RequestHeader,
    body: Bytes,
    oversize: Option<Oversize>,
) -> Result<PendingResponse, CloseReason> {
    let arrived = now();
    let (mut context, request) =
        RequestContext::decode::<ProduceRequest>(connection, header, body).await?;
    context.oversize = oversize;
    let delayed = request.handle(&context).await;
    Ok(Box::pin(delayed.complete(context, arrived)))
}

impl Handler<DelayedProduce> for ProduceRequest {
    /// Denies topics one by one, and never the whole request: with `acks=0` no response may be sent.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let is_transactional = record_sets(self)
            .filter_map(|records| BatchHeader::parse(records).ok())
            .any(|header| header.is_transactional());
        let transaction = match &self.transactional_id {
            _ if !is_transactional => Ok(()),
            Some(id) => authorizer.require(Operation::Write, Resource::TransactionalId, id),
            None => Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
        };
        let denied = take_denied(
            &mut self.topic_data,
            |topic| {
                transaction?;
                authorizer.require_on_topic(Operation::Write, &topic.name, topic.topic_id)
            },
            |topic, code| failed_topic(topic, &code.into()),
        );
        Ok(allow::<Self::Response>().append(denied, |response| &mut response.responses))
    }

    fn throttle(&mut self, context: &RequestContext, image: &Image) -> Admission<Self::Response> {
        let Some(meter) = throttle::meter(context, image, QuotaType::Produce) else {
            return Ok(allow());
        };
        let bytes = record_sets(self).map(Bytes::len).sum();
        let throttle_time_ms =
            throttle::record_bytes(&context.connection, &meter, QuotaType::Produce, bytes);
        Ok(allow::<Self::Response>()
            .edit(move |response, _| response.throttle_time_ms = throttle_time_ms))
    }

    /// Unlike other handlers, it calls [`admit`] itself, with the image that routes the batches.
    async fn handle(mut self, context: &RequestContext) -> DelayedProduce {
        let (shard, acks) = (context.shard(), required_acks(self.acks));
        shard.catch_up();
        let (image, now_ms) = (shard.image(), shard.time().ms);
        let edits = admit(context, &image, &mut self).expect("a produce is denied only in parts");
        let mut validator = Validator {
            context,
            now_ms,
            inflate_budget: MAX_INFLATED_BYTES + INFLATION * context.body_bytes,
            record_errors: RequestRecordErrors::default(),
        };
        let mut appends = Vec::new();
        for data in &mut self.topic_data {
            let topic = match context.version() >= PRODUCE_WITH_TOPIC_IDS {
                true => topic_by_id(&image, data.topic_id),
                false => topic_by_name(&image, &data.name),
            };
            for partition in &mut data.partition_data {
                let records = partition.records.take().unwrap_or_default();
                let (position, name) =
                    (appends.len(), (&*data.name, data.topic_id, partition.index));
                appends.push(
                    acks.clone()
                        .and_then(|_| validator.prepare_append(position, name, topic, &records)),
                );
                yield_if_due().await;
            }
        }
        let record_errors = validator.record_errors;
        if record_errors.held_bytes() > 0 {
            context.hold(shard.pools.requests.overdraw(record_errors.held_bytes()));
        }
        if (appends.iter().flatten()).any(|(_, append)| append.batch.header.is_transactional()) {
            // The connection's next request waits for this too, which keeps the producer's batches in order.
            let transactional_id = self.transactional_id.as_deref();
            Box::pin(verify_batches(context, transactional_id, &mut appends)).await;
        }

        let mut requests = PerShardRequests::new();
        appends.into_iter().for_each(|append| requests.push(append));
        let acks = acks.unwrap_or(Acks::All);
        let deadline = now() + Duration::from_millis(self.timeout_ms.max(MIN_TIMEOUT_MS) as u64);
        let responses = requests.send(shard, |batches, reply| {
            Message::Append(Append {
                batches,
                acks,
                deadline,
                reply,
            })
        });
        DelayedProduce {
            topics: self.topic_data,
            acks,
            responses,
            record_errors,
            edits,
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |topic| failed_topic(topic, error);
        ProduceResponse {
            responses: self.topic_data.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}

fn record_sets(request: &ProduceRequest) -> impl Iterator<Item = &Bytes> {
    let partitions = request
        .topic_data
        .iter()
        .flat_map(|topic| &topic.partition_data);
    partitions.flat_map(|partition| &partition.records)
}

fn required_acks(acks: i16) -> Result<Acks, ApiError> {
    match acks {
        0 => Ok(Acks::None),
        1 => Ok(Acks::Leader),
        -1 => Ok(Acks::All),
        other => Err(ApiError::new(
            ErrorCode::INVALID_REQUIRED_ACKS,
            format!("acks is {other}; it must be 0, 1 or -1."),
        )),
    }
}

/// Validates the batches of one request, within limits that they share.
struct Validator<'a> {
    context: &'a RequestContext,
    now_ms: i64,
    inflate_budget: usize,
    record_errors: RequestRecordErrors,
}

impl Validator<'_> {
    /// Returns one partition's append, with the shard that owns the partition. `position` is its index
    /// in the request, and `name` its topic's name and id, and its index, as the client gave them.
    fn prepare_append(
        &mut self,
        position: usize,
        name @ (_, _, partition): (&str, Uuid, i32),
        topic: Result<&Arc<Topic>, ErrorCode>,
        records: &Bytes,
    ) -> Result<(usize, Offer), ApiError> {
        let shard = self.context.shard();
        let routed = topic.and_then(|topic| Ok((topic, shard.route(topic, partition)?)));
        // If an idempotent batch finds no partition, the batches pipelined behind it must fail too, or
        // librdkafka takes it for stored. Test: `a_batch_sent_behind_one_that_found_no_partition_waits_for_it`.
        let refused_ahead = BatchHeader::parse(records).ok().and_then(|header| {
            let refusals = &mut *shard.refusals.borrow_mut();
            let refused_ahead = refusals.ahead_of(name, &header);
            if let Err(code) = routed {
                refusals.note(name, &header, code);
            }
            refused_ahead
        });
        let (topic, route) = routed?;
        if is_internal(&topic.name) {
            return Err(ApiError::new(
                ErrorCode::INVALID_TOPIC_EXCEPTION,
                "Only the broker writes to an internal topic.",
            ));
        }
        if let Some(oversize) = self
            .context
            .oversize
            .filter(|_| records.len() <= HEADER_BYTES)
        {
            return Err(ApiError::new(ErrorCode::MESSAGE_TOO_LARGE, oversize));
        }
        let batch = self.validate(topic, records).map_err(|error| {
            if let BatchError::Records(errors) = &error {
                self.record_errors.add(position, errors);
            }
            ApiError::new(error.code(), error)
        })?;
        self.context
            .count(Flow::produced(batch.header.size, batch.header.record_count));
        Ok((
            route.shard,
            Offer {
                key: route.key,
                batch,
                verification: None,
                refused_ahead,
            },
        ))
    }

    fn validate(&mut self, topic: &Topic, records: &Bytes) -> Result<Batch, BatchError> {
        let (context, now_ms, inflate_budget) =
            (self.context, self.now_ms, &mut self.inflate_budget);
        let settings = &topic.settings;
        let rules = Rules {
            // A node produces only dead letters, which must not be refused for the headers that were
            // added to them.
            max_batch_bytes: match context.connection.is_node {
                true => usize::MAX,
                false => settings.max_message_bytes as usize,
            },
            max_inflated_record_bytes: settings.max_decompressed_message_bytes as usize,
            now_ms,
            log_append_time: settings.message_timestamp_type == TimestampType::LogAppendTime,
            timestamp_before_max_ms: settings.message_timestamp_before_max_ms,
            timestamp_after_max_ms: settings.message_timestamp_after_max_ms,
            require_keys: settings.cleanup_policy.compact,
            allow_zstd: context.version() >= FIRST_WITH_ZSTD,
        };
        batch::validate(records, &rules, inflate_budget)
    }
}

/// A produce request whose appends have been sent. Each owning shard replies when its batches meet
/// `acks`, fail or time out.
pub(super) struct DelayedProduce {
    /// The request's topics and partitions, without their records.
    topics: Vec<TopicProduceData>,
    acks: Acks,
    responses: PerShardResponses<Appended, ApiError>,
    record_errors: RequestRecordErrors,
    edits: ResponseEdits<ProduceResponse>,
}

impl DelayedProduce {
    // An `async fn` would store its arguments twice in the future, which is allocated for each request.
    #[expect(clippy::manual_async_fn)]
    fn complete(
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
                return Ok(context.respond::<ProduceRequest>(&response));
            }
            context.record_client_traffic();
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

fn failed_topic(topic: TopicProduceData, error: &ApiError) -> TopicProduceResponse {
    topic_response(topic, |partition| {
        partition_response(partition.index, Err(error.clone()))
    })
}

fn topic_response(
    topic: TopicProduceData,
    respond: impl FnMut(PartitionProduceData) -> PartitionProduceResponse,
) -> TopicProduceResponse {
    TopicProduceResponse {
        name: topic.name,
        topic_id: topic.topic_id,
        partition_responses: topic.partition_data.into_iter().map(respond).collect(),
    }
}

fn partition_response(index: i32, outcome: Result<Appended, ApiError>) -> PartitionProduceResponse {
    match outcome {
        Ok(Appended {
            base_offset,
            append_time_ms,
            log_start_offset,
        }) => PartitionProduceResponse {
            index,
            base_offset,
            log_append_time_ms: append_time_ms,
            log_start_offset,
            ..Default::default()
        },
        Err(ApiError { code, message }) => PartitionProduceResponse {
            index,
            error_code: code,
            base_offset: -1,
            error_message: message,
            ..Default::default()
        },
    }
}
