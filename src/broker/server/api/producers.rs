//! InitProducerId and DescribeProducers.

use super::controller::SHORT_TIMEOUT;
use super::routing::query;
use super::transactions::{ask, in_words_for};
use crate::controller::{ControllerRequest, ControllerResponse};
use crate::server::Server;
use crate::server::exchange::Exchange;
use crate::shard::{Answer, Question};
use ringlane_coordinator::transaction::{self, Action, ProducerIdAndEpoch};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_storage::ProducerSummary;

const FIRST_WITH_FENCED: i16 = 4;

/// A producer with no transactional id that asks for a new epoch gets a new id, as in Kafka.
pub(super) async fn init(
    exchange: &Exchange,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let refuse = |error_code| InitProducerIdResponse {
        error_code,
        producer_epoch: -1,
        ..Default::default()
    };
    if (request.producer_id == -1) != (request.producer_epoch == -1) {
        return refuse(ErrorCode::INVALID_REQUEST);
    }
    let Some(spare_id) = next_id(&exchange.peer.server).await else {
        return refuse(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    };
    let action = Action::Init {
        timeout_ms: request.transaction_timeout_ms,
        current: (request.producer_id != -1).then_some(ProducerIdAndEpoch {
            id: request.producer_id,
            epoch: request.producer_epoch,
        }),
        spare_id,
    };
    let reply = match request.transactional_id.as_deref() {
        None => Ok(transaction::Answer::Producer(ProducerIdAndEpoch {
            id: spare_id,
            epoch: 0,
        })),
        Some("") => Err(ErrorCode::INVALID_REQUEST),
        Some(id) => ask(exchange.shard(), id, action).await,
    };
    match reply {
        Ok(transaction::Answer::Producer(producer)) => InitProducerIdResponse {
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            ..Default::default()
        },
        refused => refuse(in_words_for(
            exchange.version() >= FIRST_WITH_FENCED,
            refused.err().unwrap_or_default(),
        )),
    }
}

/// The controller records each block before it hands it out, so no id is ever given twice.
pub(super) async fn next_id(server: &Server) -> Option<i64> {
    let _alone = server.producer_id_refill.enter().await;
    if server.producer_ids.borrow().is_empty()
        && let Ok(ControllerResponse::ProducerIdBlock(block)) = server
            .shard
            .request(
                ControllerRequest::AllocateProducerIds(Box::default()),
                SHORT_TIMEOUT,
            )
            .await
    {
        server.producer_ids.replace(block.start..block.end);
    }
    server.producer_ids.borrow_mut().next()
}

pub(super) async fn describe(
    exchange: &Exchange,
    mut request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    // A partition may have many producers, so it is described once however often it is named.
    let mut seen = std::collections::HashSet::new();
    for (topic, indexes) in request
        .topics
        .iter_mut()
        .map(|topic| (&topic.name, &mut topic.partition_indexes))
    {
        indexes.retain(|&index| seen.insert((topic, index)));
    }
    let questions = request.topics.iter().flat_map(|topic| {
        topic
            .partition_indexes
            .iter()
            .map(|&index| (topic.name.as_str(), index, -1, Ok(Question::ProducerState)))
    });
    let mut answers = query(exchange.shard(), questions).await;
    let state = |producer: &ProducerSummary| ProducerState {
        producer_id: producer.id,
        producer_epoch: producer.epoch.into(),
        last_sequence: producer.last_sequence,
        last_timestamp: producer.last_timestamp,
        coordinator_epoch: producer.marker_serial.0,
        current_txn_start_offset: producer.open_since.unwrap_or(-1),
    };
    let mut respond = |partition_index| match answers.next() {
        Some(Ok(Answer::ProducerState(producers))) => PartitionResponse {
            partition_index,
            active_producers: producers.iter().map(state).collect(),
            ..Default::default()
        },
        other => PartitionResponse {
            partition_index,
            error_code: other.and_then(Result::err).unwrap_or_default(),
            ..Default::default()
        },
    };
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
