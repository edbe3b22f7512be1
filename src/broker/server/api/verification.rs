//! Before a write opens a transaction in a partition, the transaction's coordinator must have the
//! partition on its list. Otherwise no marker would come, and readers would wait for ever.

use std::rc::Rc;
use std::time::Duration;

use super::groups::{call_for, deliver};
use super::routing::Parcels;
use super::transactions::{in_words_for, offsets_partition};
use crate::server::exchange::Exchange;
use crate::shard::{Answer, Message, Offer, Query, Question, Shard};
use ringlane_coordinator::transaction::{Partitions, ProducerIdAndEpoch};
use ringlane_coordinator::{TxnOffsetCommit, partition_for};
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_runtime::now;
use ringlane_storage::Verification;

const TIMEOUT: Duration = Duration::from_secs(5);
/// The first versions that know TRANSACTION_ABORTABLE. From the next on, a write enrols its own
/// partition (KIP-890).
const PRODUCE_WITH_ABORTABLE: i16 = 11;
const OFFSET_COMMIT_WITH_ABORTABLE: i16 = 4;

/// The coordinator's answer for each partition, in the words of a client that is this many
/// versions past the first with TRANSACTION_ABORTABLE.
struct Verdicts {
    /// `None` if the coordinator did not answer.
    result: Option<AddPartitionsToTxnResult>,
    versions_past: i16,
}

impl Verdicts {
    async fn ask(
        shard: &Rc<Shard>,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: Partitions,
        versions_past: i16,
    ) -> Self {
        let topics = partitions
            .into_iter()
            .map(|(name, indexes)| AddPartitionsToTxnTopic {
                name,
                partitions: indexes.into_iter().collect(),
            });
        let request = AddPartitionsToTxnRequest {
            transactions: vec![AddPartitionsToTxnTransaction {
                transactional_id: id.into(),
                producer_id: producer.id,
                producer_epoch: producer.epoch,
                verify_only: versions_past <= 0,
                topics: topics.collect(),
            }],
            ..Default::default()
        };
        let call = async {
            let topic = shard.image().topic(TRANSACTIONS_TOPIC)?.clone();
            let leader = topic
                .partition(partition_for(id, topic.partitions.len() as i32))?
                .leader;
            let mut response = shard
                .internal_client()
                .call(leader, &request, TIMEOUT)
                .await?;
            response.results_by_transaction.pop()
        };
        Self {
            result: call.await,
            versions_past,
        }
    }

    /// `passing` stands for every cause that a retry may not meet.
    fn of(&self, topic: &str, partition: i32, passing: ErrorCode) -> Result<Serial, ErrorCode> {
        let result = self.result.as_ref().ok_or(passing)?;
        // Both lists are in the order in which they were sent.
        let topics = &result.topic_results;
        let topic = topics
            .binary_search_by_key(&topic, |it| &it.name)
            .map_err(|_| passing)?;
        let partitions = &topics[topic].results_by_partition;
        let found = partitions.binary_search_by_key(&partition, |it| it.partition_index);
        match partitions[found.map_err(|_| passing)?].partition_error_code {
            ErrorCode::NONE => Ok(result.serial),
            ErrorCode::TRANSACTION_ABORTABLE if self.versions_past < 0 => {
                Err(ErrorCode::INVALID_TXN_STATE)
            }
            code if code.is_retriable() || code == ErrorCode::OPERATION_NOT_ATTEMPTED => {
                Err(passing)
            }
            code => Err(in_words_for(false, code)),
        }
    }
}

fn producer_of(offer: &Offer) -> ProducerIdAndEpoch {
    let header = &offer.batch.header;
    ProducerIdAndEpoch {
        id: header.producer_id,
        epoch: header.producer_epoch,
    }
}

/// Gets the coordinator's word for each batch that would open a transaction. Each offer comes with
/// the shard that owns its partition.
pub(super) async fn verify_batches(
    exchange: &Exchange,
    id: Option<&str>,
    offers: &mut [Result<(usize, Offer), ApiError>],
) {
    let is_transactional = |it: &&mut (usize, Offer)| it.1.batch.header.is_transactional();
    let mut offers: Vec<_> = offers
        .iter_mut()
        .flatten()
        .filter(is_transactional)
        .collect();
    let Some(producer) = offers.first().map(|(_, offer)| producer_of(offer)) else {
        return;
    };
    let (shard, mut queries) = (exchange.shard(), Parcels::<_, ErrorCode>::new());
    for (owner, offer) in &offers {
        let ProducerIdAndEpoch { id, epoch } = producer_of(offer);
        let question = Question::InTransaction(id, epoch);
        queries.push(Ok((
            *owner,
            Query {
                key: offer.key,
                leader_epoch: -1,
                question,
            },
        )));
    }
    let mut answers = queries.post(shard, Message::Query).outcomes().await;
    offers.retain(|_| matches!(answers.next(), Some(Ok(Answer::InTransaction(false)))));
    if offers.is_empty() {
        return;
    }

    let (image, asked_ms) = (shard.image(), shard.time().ms);
    let name_of = |offer: &Offer| {
        image
            .topic_by_id(offer.key.topic_id)
            .map_or("", |it| &it.name)
    };
    let mut partitions = Partitions::new();
    for (_, offer) in &offers {
        partitions
            .entry(name_of(offer).into())
            .or_default()
            .insert(offer.key.partition);
    }
    let versions_past = exchange.version() - PRODUCE_WITH_ABORTABLE;
    let verdicts = match id {
        Some(id) => Ok(Verdicts::ask(shard, id, producer, partitions, versions_past).await),
        None => Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
    };
    for (_, offer) in offers {
        let serial = match &verdicts {
            _ if producer_of(offer) != producer => Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING),
            Ok(verdicts) => verdicts.of(
                name_of(offer),
                offer.key.partition,
                ErrorCode::NOT_ENOUGH_REPLICAS,
            ),
            Err(code) => Err(*code),
        };
        let is_new_epoch = versions_past > 0;
        offer.verification = Some(serial.map(|serial| Verification {
            serial,
            asked_ms,
            is_new_epoch,
        }));
    }
}

pub(super) async fn commit_offsets(
    exchange: &Exchange,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let (shard, asked_at) = (exchange.shard(), now());
    let add_partitions = async {
        let partition = offsets_partition(&shard.image(), &request.group_id)
            .ok_or(ErrorCode::NOT_COORDINATOR)?;
        let producer = ProducerIdAndEpoch {
            id: request.producer_id,
            epoch: request.producer_epoch,
        };
        let partitions = [(GROUPS_TOPIC.into(), [partition].into())].into();
        let versions_past = exchange.version() - OFFSET_COMMIT_WITH_ABORTABLE;
        let verdicts = Verdicts::ask(
            shard,
            &request.transactional_id,
            producer,
            partitions,
            versions_past,
        )
        .await;
        verdicts.of(
            GROUPS_TOPIC,
            partition,
            ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        )
    };
    let added = add_partitions.await;
    let serial = added.unwrap_or_default();
    let call = call_for(
        exchange,
        TxnOffsetCommit {
            request,
            serial,
            asked_at,
        },
    );
    let reply = match added {
        Ok(_) => deliver(exchange, call).await,
        Err(code) => call.refuse(code),
    };
    reply.try_into().expect("a reply is of its call's kind")
}
