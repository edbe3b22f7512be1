//! Produce. Batches are validated on the connection's shard, and appended by their owners.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::guard;
use super::record_errors::RefusedRecords;
use super::routing::{Parcels, topic_named, topic_with_id};
use super::verification::verify_batches;
use crate::server::Hangup;
use crate::server::connection::{Peer, Pending};
use crate::server::exchange::Exchange;
use crate::server::outgoing::Outgoing;
use crate::server::oversize::Oversize;
use crate::shard::{Acks, Append, Appended, Message, Offer};
use ringlane_common::config::TimestampType;
use ringlane_common::metrics::Flow;
use ringlane_metadata::{Topic, is_internal};
use ringlane_protocol::ApiError;
use ringlane_protocol::batch::{
    self, Batch, BatchError, BatchHeader, HEADER_BYTES, MAX_INFLATED_BYTES, Rules,
};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, RequestHeader};
use ringlane_runtime::{now, yield_if_due};

const FIRST_WITH_ZSTD: i16 = 7;
/// Some clients send 0, and do not mean that a healthy cluster should fail them.
const MIN_TIMEOUT_MS: i32 = 250;
/// A request's batches may inflate to this many times its size, beyond what one batch may.
const INFLATION: usize = 64;

pub(super) async fn start(
    peer: Rc<Peer>,
    header: RequestHeader,
    body: Bytes,
    oversize: Option<Oversize>,
) -> Result<Pending, Hangup> {
    let arrived = now();
    let mut inflate_budget = MAX_INFLATED_BYTES + INFLATION * body.len();
    let (exchange, mut request) = Exchange::open::<ProduceRequest>(peer, header, body).await?;
    let (shard, version) = (exchange.shard(), exchange.version());
    let acks = match request.acks {
        0 => Ok(Acks::None),
        1 => Ok(Acks::Leader),
        -1 => Ok(Acks::All),
        other => Err(ApiError::new(
            ErrorCode::INVALID_REQUIRED_ACKS,
            format!("acks is {other}; it must be 0, 1 or -1."),
        )),
    };
    shard.catch_up();
    let (image, now_ms, mut offers) = (shard.image(), shard.time().ms, Vec::new());
    let mut refused_records = RefusedRecords::default();
    let amendments =
        guard::screen(&exchange, &image, &mut request).expect("a produce is refused only in parts");
    for data in &mut request.topic_data {
        let topic = if version >= PRODUCE_WITH_TOPIC_IDS {
            topic_with_id(&image, data.topic_id)
        } else {
            topic_named(&image, &data.name)
        };
        for partition in &mut data.partition_data {
            let records = partition.records.take().unwrap_or_default();
            let place = offers.len();
            offers.push(acks.clone().and_then(|_| {
                let routed =
                    topic.and_then(|topic| Ok((topic, shard.route(topic, partition.index)?)));
                let refused_ahead = BatchHeader::parse(&records).ok().and_then(|header| {
                    let refusals = &mut *shard.refusals.borrow_mut();
                    let named = (&data.name, data.topic_id, partition.index);
                    let refused_ahead = refusals.ahead_of(named, &header);
                    if let Err(code) = routed {
                        refusals.note(named, &header, code);
                    }
                    refused_ahead
                });
                let (topic, route) = routed.map_err(unexplained)?;
                if is_internal(&topic.name) {
                    return Err(ApiError::new(
                        ErrorCode::INVALID_TOPIC_EXCEPTION,
                        "Only the broker writes to an internal topic.",
                    ));
                }
                if let Some(oversize) = oversize.filter(|_| records.len() <= HEADER_BYTES) {
                    return Err(ApiError::new(ErrorCode::MESSAGE_TOO_LARGE, oversize));
                }
                let batch = validate(topic, &records, &exchange, now_ms, &mut inflate_budget)
                    .map_err(|error| {
                        if let BatchError::Records(errors) = &error {
                            refused_records.note(place, errors);
                        }
                        ApiError::new(error.code(), error)
                    })?;
                exchange.count(Flow::produced(batch.header.size, batch.header.record_count));
                Ok((
                    route.shard,
                    Offer {
                        key: route.key,
                        batch,
                        verification: None,
                        refused_ahead,
                    },
                ))
            }));
            yield_if_due().await;
        }
    }
    if refused_records.held_bytes > 0 {
        exchange.hold(shard.pools.requests.overdraw(refused_records.held_bytes));
    }
    if offers
        .iter()
        .flatten()
        .any(|(_, offer)| offer.batch.header.is_transactional())
    {
        // The connection's next request waits too, which keeps the producer's batches in order.
        let id = request.transactional_id.as_deref();
        Box::pin(verify_batches(&exchange, id, &mut offers)).await;
    }
    let mut parcels = Parcels::new();
    offers.into_iter().for_each(|offer| parcels.push(offer));
    let acks = acks.unwrap_or(Acks::All);
    let deadline = now() + Duration::from_millis(request.timeout_ms.max(MIN_TIMEOUT_MS) as u64);
    let posted = parcels.post(shard, |batches, reply| {
        Message::Append(Append {
            batches,
            acks,
            deadline,
            reply,
        })
    });

    Ok(Box::pin(async move {
        let mut outcomes = posted.outcomes().await.enumerate();
        let shard = exchange.shard().clone();
        let mut respond = |partition: PartitionProduceData| {
            let (place, outcome) = outcomes.next().expect("each partition has an outcome");
            PartitionProduceResponse {
                record_errors: refused_records.take(place),
                ..partition_response(partition.index, outcome)
            }
        };
        let responses = request.topic_data.into_iter().map(
            |TopicProduceData {
                 name,
                 topic_id,
                 partition_data,
             }| TopicProduceResponse {
                name,
                topic_id,
                partition_responses: partition_data.into_iter().map(&mut respond).collect(),
            },
        );
        let response = ProduceResponse {
            responses: responses.collect(),
            ..Default::default()
        };
        let response = amendments.apply(&exchange, response);
        let (mut metrics, mut refusal) = (shard.metrics.borrow_mut(), None);
        let answers = response
            .responses
            .iter()
            .flat_map(|topic| &topic.partition_responses);
        for code in answers
            .map(|answer| answer.error_code)
            .filter(|code| code.is_error())
        {
            *metrics
                .refused_batches
                .entry(code.name().unwrap_or_default())
                .or_default() += 1;
            refusal = Some(code);
        }
        metrics.produce_seconds.record(now() - arrived);
        drop(metrics);
        if acks == Acks::None {
            exchange.finish_counting();
        }
        match (acks, refusal) {
            (Acks::None, None) => Ok(Outgoing::default()),
            // It is the only way to tell this producer.
            (Acks::None, Some(code)) => Err(Hangup::because(
                "refused",
                format!("a produce with acks=0 failed with {code}"),
            )),
            _ => Ok(exchange.respond::<ProduceRequest>(&response)),
        }
    }))
}

fn unexplained(code: ErrorCode) -> ApiError {
    ApiError::from(code)
}

fn validate(
    topic: &Topic,
    records: &Bytes,
    exchange: &Exchange,
    now_ms: i64,
    inflate_budget: &mut usize,
) -> Result<Batch, BatchError> {
    let settings = &topic.settings;
    let rules = Rules {
        // A node writes only dead letters, whose added headers must not keep them out.
        max_batch_bytes: match exchange.peer.is_node {
            true => usize::MAX,
            false => settings.max_message_bytes as usize,
        },
        max_inflated_record_bytes: settings.max_decompressed_message_bytes as usize,
        now_ms,
        log_append_time: settings.message_timestamp_type == TimestampType::LogAppendTime,
        timestamp_before_max_ms: settings.message_timestamp_before_max_ms,
        timestamp_after_max_ms: settings.message_timestamp_after_max_ms,
        require_keys: settings.cleanup_policy.compact,
        allow_zstd: exchange.version() >= FIRST_WITH_ZSTD,
    };
    batch::validate(records, &rules, inflate_budget)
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
