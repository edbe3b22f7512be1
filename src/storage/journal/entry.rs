//! The entries of a store's journal. Each is one change to one log.
//!
//! An entry is its kind, the log's incarnation, the change's number, and then the fields below, all
//! little-endian. Appends are by far the most of what is written, so this is packed by hand.

use std::ops::Range;

use bytes::{Buf, BufMut, TryGetError};
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_protocol::{Offset, Timestamp, TopicIdPartition};
use ringlane_schema::storage as stored;
use uuid::Uuid;

use crate::compaction::checkpoint::CleanerResult;
use crate::log::contents::BatchTime;
use crate::log::segment_info::SegmentInfo;
use crate::position::FilePosition;
use crate::recovery::validation;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    Create {
        key: TopicIdPartition,
        slot: u32,
    },
    Append(Append),
    /// Rolls a new active segment, whose id is the change's number.
    Roll,
    AdvanceLogStart {
        start_offset: Offset,
    },
    /// The log now ends at `end_offset`, in a new active segment whose id is the change's number.
    Truncate {
        end_offset: Offset,
        /// What stays of the truncated segment, if anything. It is complete in its files.
        kept: Option<SegmentInfo>,
    },
    /// Empties the log. The new active segment's id is the change's number.
    TruncateFully {
        start_offset: Offset,
    },
    /// A compacted or repaired segment, complete in its files, replaces those that span its offsets.
    Replace(SegmentInfo),
    Compacted(CleanerResult),
    Delete,
    /// The records whose append time was unknown had been appended by this time.
    AppendTimesSet {
        time: Timestamp,
    },
    /// The batches before this offset are about to be replaced by ones that were compacted differently.
    Recopied {
        end_offset: Offset,
    },
    /// The leader's producer snapshot for the batches before the log start offset.
    ProducerSnapshot(Vec<u8>),
}

/// Batches for the active segment. The entry's fields are followed by the heads of the batches that start before
/// `written`, and then by the segment's bytes from there.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Append {
    pub positions: Range<FilePosition>,
    /// The segment's file was durable up to here before this entry was committed.
    pub written: FilePosition,
    pub heads_bytes: u32,
    pub time: BatchTime,
}

/// The size of a batch's head, which is what replay needs of it: the header, or all of a control batch.
pub(crate) fn head_bytes(header: &BatchHeader) -> usize {
    match header.is_control() {
        true => header.size,
        false => HEADER_BYTES,
    }
}

impl Entry {
    /// Takes an entry from the start of a commit's payload, with the bytes that follow its fields.
    pub fn take<'a>(payload: &mut &'a [u8]) -> Result<(Self, &'a [u8]), String> {
        let entry = Self::decode(payload).map_err(|error| error.to_string())?;
        if !validation::is_valid_count(entry.number) || !validation::is_valid_change(&entry.change)
        {
            return Err("an entry holds impossible numbers".into());
        }
        let trailer_bytes = match &entry.change {
            Change::Append(append) => append.trailer_bytes(),
            _ => 0,
        };
        Ok((
            entry,
            payload
                .split_off(..trailer_bytes)
                .ok_or("an append is cut short")?,
        ))
    }
}

impl Append {
    /// The part of the segment that the entry carries.
    pub fn carried(&self) -> Range<FilePosition> {
        self.positions.start.max(self.written)..self.positions.end
    }

    /// The bytes that follow the entry's fields.
    pub fn trailer_bytes(&self) -> usize {
        let carried = self.carried();
        self.heads_bytes as usize + carried.end.saturating_since(carried.start) as usize
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub incarnation: u64,
    pub number: u64,
    pub change: Change,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum EntryError {
    #[error("an entry is cut short")]
    Short(#[from] TryGetError),
    #[error("an entry is of unknown kind {0}")]
    Kind(u8),
}

const CREATE: u8 = 1;
const APPEND: u8 = 2;
const ROLL: u8 = 3;
const ADVANCE_LOG_START: u8 = 4;
const REPLACE: u8 = 5;
const DELETE: u8 = 6;
const COMPACTED: u8 = 7;
const TRUNCATE: u8 = 8;
const TRUNCATE_FULLY: u8 = 9;
// From format 2 on.
const APPEND_WITH_LEADER_TIME: u8 = 10;
const APPEND_TIMES_SET: u8 = 11;
const RECOPIED: u8 = 12;
const PRODUCER_SNAPSHOT: u8 = 13;

fn take_segment(bytes: &mut &[u8]) -> Result<SegmentInfo, TryGetError> {
    let mut segment = stored::SegmentInfo::default();
    bytes.try_copy_to_slice(&mut segment.0)?;
    Ok(SegmentInfo::from_stored(&segment.unpack()))
}

impl Entry {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(match self.change {
            Change::Create { .. } => CREATE,
            Change::Append(Append { time, .. }) if time.is_from_leader => APPEND_WITH_LEADER_TIME,
            Change::Append(_) => APPEND,
            Change::AppendTimesSet { .. } => APPEND_TIMES_SET,
            Change::Recopied { .. } => RECOPIED,
            Change::ProducerSnapshot(_) => PRODUCER_SNAPSHOT,
            Change::Roll => ROLL,
            Change::AdvanceLogStart { .. } => ADVANCE_LOG_START,
            Change::Truncate { .. } => TRUNCATE,
            Change::TruncateFully { .. } => TRUNCATE_FULLY,
            Change::Replace(_) => REPLACE,
            Change::Compacted(_) => COMPACTED,
            Change::Delete => DELETE,
        });
        out.put_u64_le(self.incarnation);
        out.put_u64_le(self.number);
        match &self.change {
            Change::Create { key, slot } => {
                out.put_u128_le(key.topic_id.as_u128());
                out.put_i32_le(key.partition);
                out.put_u32_le(*slot);
            }
            Change::Append(append) => {
                for position in [append.positions.start, append.positions.end, append.written] {
                    out.put_u32_le(position.0 as u32);
                }
                out.put_u32_le(append.heads_bytes);
                out.put_i64_le(append.time.at.0);
            }
            Change::ProducerSnapshot(bytes) => {
                out.put_u32_le(bytes.len() as u32);
                out.put_slice(bytes);
            }
            Change::AppendTimesSet { time } => out.put_i64_le(time.0),
            Change::Recopied { end_offset } => out.put_i64_le(end_offset.0),
            Change::AdvanceLogStart { start_offset } | Change::TruncateFully { start_offset } => {
                out.put_i64_le(start_offset.0)
            }
            Change::Truncate { end_offset, kept } => {
                out.put_i64_le(end_offset.0);
                out.put_u8(kept.is_some().into());
                if let Some(segment) = kept {
                    out.put_slice(&segment.to_stored().pack().0);
                }
            }
            Change::Replace(segment) => out.put_slice(&segment.to_stored().pack().0),
            Change::Compacted(pass) => out.put_slice(&pass.to_stored().pack().0),
            Change::Roll | Change::Delete => {}
        }
    }

    /// Takes an entry's fields off the front of `bytes`.
    pub fn decode(bytes: &mut &[u8]) -> Result<Self, EntryError> {
        let kind = bytes.try_get_u8()?;
        let incarnation = bytes.try_get_u64_le()?;
        let number = bytes.try_get_u64_le()?;
        let change = match kind {
            CREATE => Change::Create {
                key: TopicIdPartition {
                    topic_id: Uuid::from_u128(bytes.try_get_u128_le()?),
                    partition: bytes.try_get_i32_le()?,
                },
                slot: bytes.try_get_u32_le()?,
            },
            APPEND | APPEND_WITH_LEADER_TIME => Change::Append(Append {
                positions: bytes.try_get_u32_le()?.into()..bytes.try_get_u32_le()?.into(),
                written: bytes.try_get_u32_le()?.into(),
                heads_bytes: bytes.try_get_u32_le()?,
                time: BatchTime {
                    at: Timestamp(bytes.try_get_i64_le()?),
                    is_from_leader: kind == APPEND_WITH_LEADER_TIME,
                },
            }),
            PRODUCER_SNAPSHOT => {
                let (requested, available) = (bytes.try_get_u32_le()? as usize, bytes.len());
                let state = bytes.split_off(..requested);
                Change::ProducerSnapshot(
                    state
                        .ok_or(TryGetError {
                            requested,
                            available,
                        })?
                        .to_vec(),
                )
            }
            APPEND_TIMES_SET => Change::AppendTimesSet {
                time: Timestamp(bytes.try_get_i64_le()?),
            },
            RECOPIED => Change::Recopied {
                end_offset: Offset(bytes.try_get_i64_le()?),
            },
            ROLL => Change::Roll,
            ADVANCE_LOG_START => Change::AdvanceLogStart {
                start_offset: Offset(bytes.try_get_i64_le()?),
            },
            TRUNCATE => Change::Truncate {
                end_offset: Offset(bytes.try_get_i64_le()?),
                kept: match bytes.try_get_u8()? {
                    0 => None,
                    _ => Some(take_segment(bytes)?),
                },
            },
            TRUNCATE_FULLY => Change::TruncateFully {
                start_offset: Offset(bytes.try_get_i64_le()?),
            },
            REPLACE => Change::Replace(take_segment(bytes)?),
            COMPACTED => {
                let mut pass = stored::CompactionPass::default();
                bytes.try_copy_to_slice(&mut pass.0)?;
                Change::Compacted(CleanerResult::from_stored(&pass.unpack()))
            }
            DELETE => Change::Delete,
            kind => return Err(EntryError::Kind(kind)),
        };
        Ok(Self {
            incarnation,
            number,
            change,
        })
    }
}
