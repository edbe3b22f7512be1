//! What is stored about one transactional id. Its latest record says everything.

use std::collections::BTreeSet;
use std::error::Error;

use flatbuffers::FlatBufferBuilder;

use super::call::{Partitions, ProducerIdAndEpoch};
use crate::StoredRecord;
use ringlane_protocol::batch::Serial;
pub use ringlane_schema::transaction::Phase;
use ringlane_schema::transaction::{
    self as stored, ProducerIdAndEpochT, TransactionT, TransactionTopicT,
};

/// The first byte of a key. Zero stages large steps.
const TRANSACTION: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Transaction {
    pub producer: ProducerIdAndEpoch,
    /// What the producer was before its epoch was raised, if it may still ask under that name.
    pub previous: Option<ProducerIdAndEpoch>,
    /// What the markers carry, while they are being written.
    pub marked_as: Option<ProducerIdAndEpoch>,
    pub phase: Phase,
    pub serial: Serial,
    pub timeout_ms: i32,
    pub started_ms: i64,
    pub updated_ms: i64,
    pub partitions: Partitions,
}

impl Transaction {
    pub fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::PrepareCommit | Phase::PrepareAbort)
    }

    pub fn is_idle(&self) -> bool {
        self.phase != Phase::Ongoing && !self.is_ending()
    }

    /// Kafka's name for it.
    pub fn phase_name(&self) -> &'static str {
        self.phase.variant_name().unwrap_or_default()
    }

    /// With its share of the maps and timers that it is in.
    pub fn weight(&self, id: &str) -> usize {
        let nodes = if self.is_idle() { 0 } else { 1024 };
        3 * size_of::<Self>() + id.len() + nodes + weight_of(&self.partitions)
    }
}

pub fn weight_of(partitions: &Partitions) -> usize {
    let topics = partitions.iter();
    topics
        .map(|(name, indexes)| 192 + name.len() + 16 * indexes.len())
        .sum()
}

pub fn encode(id: &str, transaction: Option<&Transaction>) -> StoredRecord {
    let pack = |ProducerIdAndEpoch { id, epoch }| ProducerIdAndEpochT { id, epoch };
    let value = transaction.map(|it| {
        let topics = it
            .partitions
            .iter()
            .map(|(name, indexes)| TransactionTopicT {
                name: name.clone(),
                partitions: indexes.iter().copied().collect(),
            });
        let table = TransactionT {
            producer: pack(it.producer),
            previous: it.previous.map(pack),
            marked_as: it.marked_as.map(pack),
            phase: it.phase,
            serial: it.serial.0,
            timeout_ms: it.timeout_ms,
            started_ms: it.started_ms,
            updated_ms: it.updated_ms,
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

/// If the record is of an open transaction of one of these producers, the record that aborts it.
pub fn abort_if_open(
    key: &[u8],
    value: Option<&[u8]>,
    producer_ids: &BTreeSet<i64>,
) -> Result<Option<StoredRecord>, Box<dyn Error>> {
    let (id, transaction) = decode(key, value)?;
    let open = transaction
        .filter(|it| it.phase == Phase::Ongoing && producer_ids.contains(&it.producer.id));
    Ok(open.map(|mut open| {
        open.abort_and_fence();
        encode(id, Some(&open))
    }))
}

pub fn decode<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<(&'a str, Option<Transaction>), Box<dyn Error>> {
    const UNKNOWN: &str =
        "a transaction record is of an unknown kind; a newer version may have written it";
    let id = str::from_utf8(key.strip_prefix(&[TRANSACTION]).ok_or(UNKNOWN)?)?;
    let Some(value) = value else {
        return Ok((id, None));
    };
    let table = flatbuffers::root::<stored::Transaction>(value)?.unpack();
    table.phase.variant_name().ok_or(UNKNOWN)?;
    let unpack = |ProducerIdAndEpochT { id, epoch }| ProducerIdAndEpoch { id, epoch };
    let topics = table.topics.into_iter();
    let transaction = Transaction {
        producer: unpack(table.producer),
        previous: table.previous.map(unpack),
        marked_as: table.marked_as.map(unpack),
        phase: table.phase,
        serial: Serial(table.serial),
        timeout_ms: table.timeout_ms,
        started_ms: table.started_ms,
        updated_ms: table.updated_ms,
        partitions: topics
            .map(|it| (it.name, it.partitions.into_iter().collect()))
            .collect(),
    };
    Ok((id, Some(transaction)))
}
