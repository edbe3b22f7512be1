//! Transaction verification (KIP-890): before a write opens a transaction in a partition, the
//! transaction coordinator must have that partition in the transaction.
//!
//! Otherwise no marker would ever be written there, and the hanging transaction would hold back the
//! last stable offset for good. Test: `test_write_to_a_partition_that_was_not_added_is_refused` in
//! tests/interop.
//!
//! A transactional batch is verified in three steps, in [`verify_batches`]:
//!
//! 1. The partition's owner says whether the producer has a transaction open there already. If it
//!    has, the batch needs no verification.
//! 2. The coordinator is sent AddPartitionsToTxn for the other partitions. It only verifies them
//!    for an older client, and adds them for a client of transaction version 2.
//! 3. The batch goes to its partition with the result: an error or the transaction's serial. The
//!    transaction may have ended since step 2, so the partition appends the batch only if that
//!    serial is later than its last marker's. See "The marker rule" in docs/transactions.md.
//!
//! TxnOffsetCommit does step 2 in [`verify_offset_commit`], and the group coordinator does step 3.

use std::cmp::Ordering;
use std::rc::Rc;
use std::time::Duration;

use ringlane_coordinator::partition_for;
use ringlane_coordinator::transaction::{Partitions, ProducerIdAndEpoch};
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, ProducerEpoch, ProducerId};
use ringlane_storage::Verification;

use super::routing::group_coordinator;
use super::routing::partitions::PerShardRequests;
use super::routing::transaction_coordinator::downgrade_producer_fenced;
use crate::replica::{PartitionAppend, Query, QueryKind, QueryResult};
use crate::server::request_context::RequestContext;
use crate::shard::{Message, Shard};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The first versions that know TRANSACTION_ABORTABLE. Later ones mean transaction version 2.
const PRODUCE_WITH_ABORTABLE: i16 = 11;
const TXN_OFFSET_COMMIT_WITH_ABORTABLE: i16 = 4;

/// How much of KIP-890 a client supports, going by its request's version.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientSupport {
    /// It adds partitions itself, and does not know TRANSACTION_ABORTABLE.
    Legacy,
    /// It adds partitions itself, and knows TRANSACTION_ABORTABLE.
    AbortableError,
    /// A write adds its own partition, and each transaction has a new producer epoch.
    TransactionV2,
}

impl ClientSupport {
    fn of(version: i16, first_with_abortable: i16) -> Self {
        match version.cmp(&first_with_abortable) {
            Ordering::Less => Self::Legacy,
            Ordering::Equal => Self::AbortableError,
            Ordering::Greater => Self::TransactionV2,
        }
    }
}

/// Sets the `verification` of each batch that would open a transaction in its partition. Each
/// append comes with the shard that owns its partition.
pub(super) async fn verify_batches(
    context: &RequestContext,
    transactional_id: Option<&str>,
    appends: &mut [Result<(usize, PartitionAppend), ApiError>],
) {
    let is_transactional =
        |it: &&mut (usize, PartitionAppend)| it.1.batch.header.is_transactional();
    let mut appends: Vec<_> = appends
        .iter_mut()
        .flatten()
        .filter(is_transactional)
        .collect();
    let Some(producer) = appends.first().map(|(_, append)| producer_of(append)) else {
        return;
    };

    // Step 1: keep the batches whose producer has no open transaction in their partition.
    let (shard, mut queries) = (context.shard(), PerShardRequests::<_, ErrorCode>::new());
    for (owner, append) in &appends {
        let ProducerIdAndEpoch { id, epoch } = producer_of(append);
        let query = Query {
            key: append.key,
            leader_epoch: None,
            query_kind: QueryKind::InTransaction(id, epoch),
        };
        queries.push(Ok((*owner, query)));
    }
    let mut answers = queries.send(shard, Message::Query).outcomes().await;
    appends.retain(|_| matches!(answers.next(), Some(Ok(QueryResult::InTransaction(false)))));
    if appends.is_empty() {
        return;
    }

    // Step 2: ask the coordinator.
    let (image, asked_at) = (shard.image(), shard.time().ms);
    let topic_of = |append: &PartitionAppend| {
        image
            .topic_by_id(append.key.topic_id)
            .map_or("", |it| &it.name)
    };
    let mut partitions = Partitions::new();
    for (_, append) in &appends {
        partitions
            .entry(topic_of(append).into())
            .or_default()
            .insert(append.key.partition);
    }
    let client = ClientSupport::of(context.version(), PRODUCE_WITH_ABORTABLE);
    let results = match transactional_id {
        Some(id) => Ok(ask_coordinator(shard, id, producer, partitions, client).await),
        None => Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
    };

    // Step 3: attach the results, for the partitions to check.
    for (_, append) in appends {
        let serial = match &results {
            _ if producer_of(append) != producer => Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING),
            Ok(results) => results.get(
                topic_of(append),
                append.key.partition,
                ErrorCode::NOT_ENOUGH_REPLICAS,
            ),
            Err(code) => Err(*code),
        };
        let is_new_epoch = client == ClientSupport::TransactionV2;
        append.verification = Some(serial.map(|serial| Verification {
            serial,
            asked_at,
            is_new_epoch,
        }));
    }
}

/// Verifies the group's partition of `__consumer_offsets`, and returns the transaction's serial.
pub(super) async fn verify_offset_commit(
    context: &RequestContext,
    request: &TxnOffsetCommitRequest,
) -> Result<Serial, ErrorCode> {
    let shard = context.shard();
    let partition = group_coordinator::offsets_partition(&shard.image(), &request.group_id)
        .ok_or(ErrorCode::NOT_COORDINATOR)?;
    let producer = ProducerIdAndEpoch {
        id: ProducerId(request.producer_id),
        epoch: ProducerEpoch(request.producer_epoch),
    };
    let partitions = [(GROUPS_TOPIC.into(), [partition].into())].into();
    let client = ClientSupport::of(context.version(), TXN_OFFSET_COMMIT_WITH_ABORTABLE);
    let results = ask_coordinator(
        shard,
        &request.transactional_id,
        producer,
        partitions,
        client,
    )
    .await;
    results.get(
        GROUPS_TOPIC,
        partition,
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
    )
}

fn producer_of(append: &PartitionAppend) -> ProducerIdAndEpoch {
    let header = &append.batch.header;
    ProducerIdAndEpoch {
        id: header.producer_id(),
        epoch: header.producer_epoch(),
    }
}

/// Sends AddPartitionsToTxn to the transaction's coordinator, which may be on another node.
async fn ask_coordinator(
    shard: &Rc<Shard>,
    transactional_id: &str,
    producer: ProducerIdAndEpoch,
    partitions: Partitions,
    client: ClientSupport,
) -> VerificationResults {
    let topics = partitions
        .into_iter()
        .map(|(name, indexes)| AddPartitionsToTxnTopic {
            name,
            partitions: indexes.into_iter().collect(),
        });
    let request = AddPartitionsToTxnRequest {
        transactions: vec![AddPartitionsToTxnTransaction {
            transactional_id: transactional_id.into(),
            producer_id: producer.id.0,
            producer_epoch: producer.epoch.0,
            verify_only: client != ClientSupport::TransactionV2,
            topics: topics.collect(),
        }],
        ..Default::default()
    };
    let call = async {
        let topic = shard.image().topic(TRANSACTIONS_TOPIC)?.clone();
        let partition = partition_for(transactional_id, topic.partitions.len() as i32);
        let leader = topic.partition(partition)?.leader?;
        let mut response = shard
            .internal_client()
            .call(leader, &request, TIMEOUT)
            .await?;
        response.results_by_transaction.pop()
    };
    VerificationResults {
        result: call.await,
        client,
    }
}

/// The coordinator's answer for each partition.
struct VerificationResults {
    /// `None` if the coordinator did not answer.
    result: Option<AddPartitionsToTxnResult>,
    client: ClientSupport,
}

impl VerificationResults {
    /// The transaction's serial, or an error that the client understands. Every transient failure
    /// becomes `retriable`, a code that makes the client retry this API.
    fn get(&self, topic: &str, partition: i32, retriable: ErrorCode) -> Result<Serial, ErrorCode> {
        let result = self.result.as_ref().ok_or(retriable)?;
        // Topics and partitions were sent sorted, and come back in the same order.
        let topics = &result.topic_results;
        let topic = topics
            .binary_search_by_key(&topic, |it| &it.name)
            .map_err(|_| retriable)?;
        let partitions = &topics[topic].results_by_partition;
        let found = partitions.binary_search_by_key(&partition, |it| it.partition_index);
        match partitions[found.map_err(|_| retriable)?].partition_error_code {
            ErrorCode::NONE => Ok(result.serial),
            ErrorCode::TRANSACTION_ABORTABLE if self.client == ClientSupport::Legacy => {
                Err(ErrorCode::INVALID_TXN_STATE)
            }
            code if code.is_retriable() || code == ErrorCode::OPERATION_NOT_ATTEMPTED => {
                Err(retriable)
            }
            // No version of Produce or TxnOffsetCommit has PRODUCER_FENCED.
            code => Err(downgrade_producer_fenced(false, code)),
        }
    }
}
