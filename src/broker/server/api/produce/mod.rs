//! Produce. Batches are validated on the connection's shard, and appended by the shards that own
//! their partitions.
//!
//! Produce requests are pipelined: [`start`] returns once the appends have been sent, in the order
//! of the connection's requests, and a [`DelayedProduce`] then waits for what `acks` requires.

mod delayed_produce;
mod recompression;
mod record_errors;
mod schemas;
mod validation;

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use delayed_produce::DelayedProduce;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::batch::BatchHeader;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, RequestHeader, Timestamp};
use ringlane_runtime::{now, yield_if_due};
pub(in crate::server) use schemas::AdmittedSchemas;
use validation::Validator;

use super::handler::{Admission, Handler, admit, allow, take_denied};
use super::routing::partitions::{PerShardRequests, topic_by_id, topic_by_name};
use super::transaction_verification::verify_batches;
use crate::replica::{Acks, Append, Appended};
use crate::server::authorizer::Authorizer;
use crate::server::close_reason::CloseReason;
use crate::server::connection::PendingResponse;
use crate::server::connection_context::ConnectionContext;
use crate::server::oversize::Oversize;
use crate::server::request_context::RequestContext;
use crate::server::throttle::{self, QuotaType};
use crate::shard::Message;

/// Some clients send a timeout of 0, and do not mean that a healthy cluster should fail them.
const MIN_TIMEOUT_MS: i32 = 250;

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
    /// Denies topics one by one, and never the whole request: with `acks=0` no response may be
    /// sent.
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
        let mut validator = Validator::new(context, now_ms);
        let mut appends = Vec::with_capacity(record_sets(&self).count());
        for data in &mut self.topic_data {
            let topic = match context.version() >= PRODUCE_WITH_TOPIC_IDS {
                true => topic_by_id(&image, data.topic_id),
                false => topic_by_name(&image, &data.name),
            };
            for partition in &mut data.partition_data {
                let records = partition.records.take().unwrap_or_default();
                let (position, name) =
                    (appends.len(), (&*data.name, data.topic_id, partition.index));
                let inflation = match validator.inflation_bytes(&records) {
                    0 => None,
                    bytes => Some(shard.pools.inflation.reserve(bytes).await),
                };
                appends.push(
                    acks.clone()
                        .and_then(|_| validator.prepare_append(position, name, topic, &records)),
                );
                drop(inflation);
                if validator.is_clock_check_due() {
                    yield_if_due().await;
                }
            }
        }
        if validator.has_unchecked_schemas() {
            Box::pin(validator.check_schemas(&mut appends)).await;
        }
        if !validator.recompressions.is_empty() {
            Box::pin(recompression::apply(
                context,
                &validator.recompressions,
                &mut appends,
            ))
            .await;
        }
        let record_errors = validator.into_record_errors();
        if record_errors.held_bytes() > 0 {
            context.hold(shard.pools.requests.overdraw(record_errors.held_bytes()));
        }
        if (appends.iter().flatten()).any(|(_, append)| append.batch.header.is_transactional()) {
            // The connection's next request waits for this too, which keeps the producer's batches
            // in order.
            let transactional_id = self.transactional_id.as_deref();
            Box::pin(verify_batches(context, transactional_id, &mut appends)).await;
        }

        let mut requests = PerShardRequests::with_capacity(appends.len(), shard.node.shards.len());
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
            base_offset: base_offset.0,
            log_append_time_ms: Timestamp::to_raw(append_time_ms),
            log_start_offset: log_start_offset.0,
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
