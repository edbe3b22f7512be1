//! The requests that go to a transaction's coordinator.

use std::collections::HashSet;
use std::rc::Rc;

use super::coordinators::provide;
use super::producers::next_id;
use crate::server::exchange::Exchange;
use crate::shard::{Message, Shard};
use ringlane_coordinator::partition_for;
use ringlane_coordinator::transaction::{
    Action, Answer, Call, Partitions, ProducerIdAndEpoch, Reply, is_state_name,
};
use ringlane_metadata::{GROUPS_TOPIC, Image, TRANSACTIONS_TOPIC};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;

/// Of AddPartitionsToTxn, AddOffsetsToTxn and EndTxn.
const FIRST_WITH_FENCED: i16 = 2;
pub(super) const FIRST_FOR_BROKERS: i16 = 4;
const FIRST_RAISING_EPOCHS: i16 = 5;

fn send(
    shard: &Rc<Shard>,
    partition: impl FnOnce(i32) -> i32,
    call: Call,
) -> impl Future<Output = Reply> {
    let awaited = shard.image().topic(TRANSACTIONS_TOPIC).and_then(|topic| {
        let partition = partition(topic.partitions.len() as i32);
        let owner = shard.route(topic, partition).ok()?.shard;
        Some(shard.ask(owner, |reply| {
            Message::Transaction(partition, Box::new(call), reply)
        }))
    });
    async {
        let awaited = awaited.ok_or(ErrorCode::NOT_COORDINATOR)?;
        awaited.await.expect("a coordinator answers every call")
    }
}

/// Asks the coordinator, if it is on this node.
pub(super) async fn ask(shard: &Rc<Shard>, id: &str, action: Action) -> Reply {
    send(
        shard,
        |count| partition_for(id, count),
        Call::For(id.into(), action),
    )
    .await
}

pub(super) fn in_words_for(knows_fenced: bool, code: ErrorCode) -> ErrorCode {
    match code {
        ErrorCode::PRODUCER_FENCED if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        code => code,
    }
}

pub(super) async fn add_partitions(
    exchange: &Exchange,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let mut response = AddPartitionsToTxnResponse::default();
    if exchange.version() < FIRST_FOR_BROKERS {
        let only = AddPartitionsToTxnTransaction {
            transactional_id: request.v3_and_below_transactional_id,
            producer_id: request.v3_and_below_producer_id,
            producer_epoch: request.v3_and_below_producer_epoch,
            verify_only: false,
            topics: request.v3_and_below_topics,
        };
        response.results_by_topic_v3_and_below = add(exchange, only).await.topic_results;
    }
    for transaction in request.transactions {
        response
            .results_by_transaction
            .push(add(exchange, transaction).await);
    }
    response
}

async fn add(
    exchange: &Exchange,
    wanted: AddPartitionsToTxnTransaction,
) -> AddPartitionsToTxnResult {
    let image = exchange.shard().image();
    let exists = |name: &str, index| {
        image
            .topic(name)
            .is_some_and(|it| it.partition(index).is_some())
    };
    let mut partitions = Partitions::new();
    for topic in &wanted.topics {
        partitions
            .entry(topic.name.clone())
            .or_default()
            .extend(&topic.partitions);
    }
    let all_exist =
        (partitions.iter()).all(|(name, indexes)| indexes.iter().all(|&index| exists(name, index)));
    let action = Action::AddPartitions {
        producer: ProducerIdAndEpoch {
            id: wanted.producer_id,
            epoch: wanted.producer_epoch,
        },
        partitions,
        verify_only: wanted.verify_only,
    };
    let reply = match all_exist {
        true => ask(exchange.shard(), &wanted.transactional_id, action).await,
        false => Err(ErrorCode::OPERATION_NOT_ATTEMPTED),
    };
    let code_for = |name: &str, index| match &reply {
        _ if !exists(name, index) => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        Ok(Answer::PartitionsAdded { missing, .. })
            if missing.get(name).is_some_and(|it| it.contains(&index)) =>
        {
            ErrorCode::TRANSACTION_ABORTABLE
        }
        Ok(_) => ErrorCode::NONE,
        Err(code) => in_words_for(exchange.version() >= FIRST_WITH_FENCED, *code),
    };
    let results = wanted.topics.into_iter().map(|topic| {
        let result = |&partition_index: &i32| AddPartitionsToTxnPartitionResult {
            partition_index,
            partition_error_code: code_for(&topic.name, partition_index),
        };
        AddPartitionsToTxnTopicResult {
            results_by_partition: topic.partitions.iter().map(result).collect(),
            name: topic.name,
        }
    });
    AddPartitionsToTxnResult {
        transactional_id: wanted.transactional_id,
        topic_results: results.collect(),
        serial: match reply {
            Ok(Answer::PartitionsAdded { serial, .. }) if exchange.peer.is_node => serial,
            _ => Serial::NONE,
        },
    }
}

/// The partition of the groups' topic that holds a group's offsets.
pub(super) fn offsets_partition(image: &Image, group_id: &str) -> Option<i32> {
    Some(partition_for(
        group_id,
        image.topic(GROUPS_TOPIC)?.partitions.len() as i32,
    ))
}

pub(super) async fn add_offsets(
    exchange: &Exchange,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let shard = exchange.shard();
    let add_partitions = async {
        provide(shard, GROUPS_TOPIC)
            .await
            .map_err(|error| error.code)?;
        let partition = offsets_partition(&shard.image(), &request.group_id);
        let partition = partition.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
        let action = Action::AddPartitions {
            producer: ProducerIdAndEpoch {
                id: request.producer_id,
                epoch: request.producer_epoch,
            },
            partitions: [(GROUPS_TOPIC.into(), [partition].into())].into(),
            verify_only: false,
        };
        ask(shard, &request.transactional_id, action).await
    };
    let code = add_partitions.await.err().unwrap_or_default();
    AddOffsetsToTxnResponse {
        error_code: in_words_for(exchange.version() >= FIRST_WITH_FENCED, code),
        ..Default::default()
    }
}

pub(super) async fn end(exchange: &Exchange, request: EndTxnRequest) -> EndTxnResponse {
    let raises_epoch = exchange.version() >= FIRST_RAISING_EPOCHS;
    let action = Action::End {
        producer: ProducerIdAndEpoch {
            id: request.producer_id,
            epoch: request.producer_epoch,
        },
        commits: request.committed,
        raises_epoch,
        spare_id: match raises_epoch && request.producer_epoch == ProducerIdAndEpoch::LAST_EPOCH {
            true => next_id(&exchange.peer.server).await,
            false => None,
        },
    };
    match ask(exchange.shard(), &request.transactional_id, action).await {
        Ok(Answer::Producer(producer)) => EndTxnResponse {
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            ..Default::default()
        },
        refused => EndTxnResponse {
            error_code: in_words_for(
                exchange.version() >= FIRST_WITH_FENCED,
                refused.err().unwrap_or_default(),
            ),
            ..Default::default()
        },
    }
}

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let (mut response, mut seen) = (DescribeTransactionsResponse::default(), HashSet::new());
    // A transaction may have many partitions, so it is described once however often it is named.
    for id in request
        .transactional_ids
        .iter()
        .filter(|id| seen.insert(*id))
    {
        response
            .transaction_states
            .push(match ask(exchange.shard(), id, Action::Describe).await {
                Ok(Answer::Described(state)) => *state,
                refused => TransactionState {
                    transactional_id: id.clone(),
                    error_code: refused.err().unwrap_or_default(),
                    ..Default::default()
                },
            });
    }
    response
}

pub(super) async fn list(
    exchange: &Exchange,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let shard = exchange.shard();
    let unknown = request
        .state_filters
        .iter()
        .filter(|name| !is_state_name(name));
    let mut response = ListTransactionsResponse {
        unknown_state_filters: unknown.cloned().collect(),
        ..Default::default()
    };
    let count =
        (shard.image().topic(TRANSACTIONS_TOPIC)).map_or(0, |it| it.partitions.len() as i32);
    for partition in 0..count {
        match send(shard, |_| partition, Call::List(request.clone())).await {
            Ok(Answer::Listed(listed)) => response.transaction_states.extend(listed),
            // Clients ask every broker, and each lists only the partitions that it leads.
            Ok(_) | Err(ErrorCode::NOT_COORDINATOR) => {}
            Err(error_code) => {
                return ListTransactionsResponse {
                    error_code,
                    ..Default::default()
                };
            }
        }
    }
    response
}
