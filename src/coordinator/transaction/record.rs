//! The record of `__transaction_state`. The latest one holds all the state of a transactional id.

use std::collections::BTreeSet;
use std::error::Error;

use flatbuffers::FlatBufferBuilder;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::{ProducerEpoch, ProducerId, Timestamp};
pub use ringlane_schema::transaction::TransactionState;
use ringlane_schema::transaction::{
    self as stored, ProducerIdAndEpochT, TransactionMetadataT, TransactionTopicT,
};

use super::call::{Partitions, ProducerIdAndEpoch};
use crate::StoredRecord;

/// The first byte of a key. Zero is for the staging records of `batches.rs`.
const TRANSACTION: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct TransactionMetadata {
    pub producer: ProducerIdAndEpoch,
    /// The id and epoch before the last epoch bump, while a retry may still carry them. Kafka's
    /// `lastProducerEpoch` and `prevProducerId`.
    pub previous: Option<ProducerIdAndEpoch>,
    /// The id and epoch that the markers carry, in PrepareCommit and PrepareAbort. `producer` may already
    /// have a new id.
    pub marker_producer: Option<ProducerIdAndEpoch>,
    pub state: TransactionState,
    pub serial: Serial,
    pub timeout_ms: i32,
    pub started_ms: Option<Timestamp>,
    pub updated_ms: Timestamp,
    pub partitions: Partitions,
}

impl TransactionMetadata {
    pub fn is_prepared(&self) -> bool {
        matches!(
            self.state,
            TransactionState::PrepareCommit | TransactionState::PrepareAbort
        )
    }

    /// The time since the transaction began. Without one it counts from -1, as Kafka's duration filter does.
    pub fn age_ms(&self, now_ms: Timestamp) -> i64 {
        now_ms - Timestamp(Timestamp::to_raw(self.started_ms))
    }

    pub fn is_idle(&self) -> bool {
        self.state != TransactionState::Ongoing && !self.is_prepared()
    }

    /// Kafka's name for the state.
    pub fn state_name(&self) -> &'static str {
        self.state.variant_name().unwrap_or_default()
    }

    /// An estimate of the memory in use, including entries in the maps and timers.
    pub fn held_bytes(&self, id: &str) -> usize {
        let nodes = if self.is_idle() { 0 } else { 1024 };
        3 * size_of::<Self>() + id.len() + nodes + partitions_bytes(&self.partitions)
    }
}

fn partitions_bytes(partitions: &Partitions) -> usize {
    let topics = partitions.iter();
    topics
        .map(|(name, indexes)| 192 + name.len() + 16 * indexes.len())
        .sum()
}

pub fn encode(id: &str, transaction: Option<&TransactionMetadata>) -> StoredRecord {
    let pack = |ProducerIdAndEpoch { id, epoch }| ProducerIdAndEpochT {
        id: id.0,
        epoch: epoch.0,
    };
    let value = transaction.map(|it| {
        let topics = it
            .partitions
            .iter()
            .map(|(name, indexes)| TransactionTopicT {
                name: name.clone(),
                partitions: indexes.iter().copied().collect(),
            });
        let table = TransactionMetadataT {
            producer: pack(it.producer),
            previous: it.previous.map(pack),
            marker_producer: it.marker_producer.map(pack),
            state: it.state,
            serial: it.serial.0,
            timeout_ms: it.timeout_ms,
            started_ms: Timestamp::to_raw(it.started_ms),
            updated_ms: it.updated_ms.0,
            topics: topics.collect(),
        };
        let mut builder = FlatBufferBuilder::with_capacity(256);
        let root = table.pack(&mut builder);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    });
    StoredRecord {
        key: [&[TRANSACTION], id.as_bytes()].concat(),
        value,
    }
}

/// If the record is of an Ongoing transaction of one of these producers, returns the record that aborts it.
pub fn abort_if_open(
    key: &[u8],
    value: Option<&[u8]>,
    producer_ids: &BTreeSet<ProducerId>,
) -> Result<Option<StoredRecord>, Box<dyn Error>> {
    let (id, transaction) = decode(key, value)?;
    let open = transaction.filter(|it| {
        it.state == TransactionState::Ongoing && producer_ids.contains(&it.producer.id)
    });
    Ok(open.map(|mut open| {
        open.abort_and_fence();
        encode(id, Some(&open))
    }))
}

pub fn decode<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<(&'a str, Option<TransactionMetadata>), Box<dyn Error>> {
    const UNKNOWN: &str =
        "a transaction record is of an unknown kind; a newer version may have written it";
    let id = str::from_utf8(key.strip_prefix(&[TRANSACTION]).ok_or(UNKNOWN)?)?;
    let Some(value) = value else {
        return Ok((id, None));
    };
    let table = flatbuffers::root::<stored::TransactionMetadata>(value)?.unpack();
    table.state.variant_name().ok_or(UNKNOWN)?;
    let unpack = |ProducerIdAndEpochT { id, epoch }| ProducerIdAndEpoch {
        id: ProducerId(id),
        epoch: ProducerEpoch(epoch),
    };
    let topics = table.topics.into_iter();
    let transaction = TransactionMetadata {
        producer: unpack(table.producer),
        previous: table.previous.map(unpack),
        marker_producer: table.marker_producer.map(unpack),
        state: table.state,
        serial: Serial(table.serial),
        timeout_ms: table.timeout_ms,
        started_ms: Timestamp::from_raw(table.started_ms),
        updated_ms: Timestamp(table.updated_ms),
        partitions: topics
            .map(|it| (it.name, it.partitions.into_iter().collect()))
            .collect(),
    };
    Ok((id, Some(transaction)))
}
