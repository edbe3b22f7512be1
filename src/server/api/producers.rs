//! InitProducerId and DescribeProducers.

use super::controller::SHORT_PATIENCE;
use super::routing::query;
use crate::cluster::{Petition, Verdict};
use crate::partition::ProducerSummary;
use crate::protocol::ErrorCode;
use crate::protocol::messages::*;
use crate::server::Server;
use crate::server::exchange::Exchange;
use crate::shard::{Answer, Question};

/// A producer that asks for a new epoch gets a new id, as in Kafka.
pub(super) async fn init(
    exchange: &Exchange,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let refuse = |error_code| InitProducerIdResponse {
        error_code,
        producer_epoch: -1,
        ..Default::default()
    };
    if request.transactional_id.is_some()
        || (request.producer_id == -1) != (request.producer_epoch == -1)
    {
        return refuse(ErrorCode::INVALID_REQUEST);
    }
    match next_id(&exchange.peer.server).await {
        Some(producer_id) => InitProducerIdResponse {
            producer_id,
            ..Default::default()
        },
        None => refuse(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS),
    }
}

/// The controller records each block before it hands it out, so no id is ever given twice.
async fn next_id(server: &Server) -> Option<i64> {
    let _alone = server.producer_id_refill.enter().await;
    if server.producer_ids.borrow().is_empty()
        && let Ok(Verdict::ProducerIdBlock(block)) = server
            .shard
            .petition(Petition::ProducerIdsWanted(Box::default()), SHORT_PATIENCE)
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
            .map(|&index| (topic.name.as_str(), index, -1, Ok(Question::Producers)))
    });
    let mut answers = query(exchange.shard(), questions).await;
    let state = |producer: &ProducerSummary| ProducerState {
        producer_id: producer.id,
        producer_epoch: producer.epoch.into(),
        last_sequence: producer.last_sequence,
        last_timestamp: producer.last_timestamp,
        coordinator_epoch: -1,
        ..Default::default()
    };
    let mut respond = |partition_index| match answers.next() {
        Some(Ok(Answer::Producers(producers))) => PartitionResponse {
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
