//! The entries of a store's journal. Each is one change to one log.
//!
//! An entry is its kind, the log's incarnation, the change's number, and then the fields below, all
//! little-endian. Appends are by far the most of what is written, so this is packed by hand.

use std::ops::Range;

use bytes::{Buf, BufMut, TryGetError};
use uuid::Uuid;

use super::log::BatchTime;
use super::plausible;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_schema::storage::{CompactionPass, CompactionPassT, SegmentInfo, SegmentInfoT};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    Create {
        key: TopicIdPartition,
        slot: u32,
    },
    Append(Append),
    /// The new segment's id is the change's number.
    Roll,
    Trim {
        start_offset: i64,
    },
    /// The log ends here, in a new segment whose id is the change's number.
    Truncate {
        end_offset: i64,
        /// What stays of the segment that is cut, if anything. It is whole in its files.
        kept: Option<SegmentInfoT>,
    },
    /// The log is emptied. Its new segment's id is the change's number.
    Restart {
        start_offset: i64,
    },
    /// A compacted segment, whole in its files, takes the place of those that span its offsets.
    Replace(SegmentInfoT),
    Compacted(CompactionPassT),
    Delete,
    /// The records whose append time was unknown had been appended by this time.
    Dated {
        time_ms: i64,
    },
    /// The batches before this offset are about to be replaced by ones that were compacted differently.
    Recopied {
        end_offset: i64,
    },
    /// What the leader derived from batches before this log's start.
    Inherited(Vec<u8>),
}

/// Batches for the log's last segment. The entry goes on with the heads of those that start
/// before `written`, and then with the segment's bytes from there.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Append {
    pub positions: Range<u64>,
    /// The segment's file was durable up to here before this entry was committed.
    pub written: u64,
    pub heads_bytes: u32,
    pub time: BatchTime,
}

/// How much of a batch replay needs: its header, and of a marker also how the transaction ended.
pub(super) fn head_bytes(header: &BatchHeader) -> usize {
    match header.is_control() {
        true => header.size,
        false => HEADER_BYTES,
    }
}

impl Entry {
    /// Takes an entry from the start of a commit's payload, with the bytes that follow its fields.
    pub fn take<'a>(payload: &mut &'a [u8]) -> Result<(Self, &'a [u8]), String> {
        let entry = Self::decode(payload).map_err(|error| error.to_string())?;
        if !plausible::count(entry.number) || !plausible::change(&entry.change) {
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
    pub fn carried(&self) -> Range<u64> {
        self.positions.start.max(self.written)..self.positions.end
    }

    /// The bytes that follow the entry's fields.
    pub fn trailer_bytes(&self) -> usize {
        self.heads_bytes as usize + self.carried().count()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub incarnation: u64,
    pub number: u64,
    pub change: Change,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum EntryError {
    #[error("an entry is cut short")]
    Short(#[from] TryGetError),
    #[error("an entry is of unknown kind {0}")]
    Kind(u8),
}

const CREATE: u8 = 1;
const APPEND: u8 = 2;
const ROLL: u8 = 3;
const TRIM: u8 = 4;
const REPLACE: u8 = 5;
const DELETE: u8 = 6;
const COMPACTED: u8 = 7;
const TRUNCATE: u8 = 8;
const RESTART: u8 = 9;
// From format 2 on.
const DATED_APPEND: u8 = 10;
const DATED: u8 = 11;
const RECOPIED: u8 = 12;
const INHERITED: u8 = 13;

fn take_segment(bytes: &mut &[u8]) -> Result<SegmentInfoT, TryGetError> {
    let mut segment = SegmentInfo::default();
    bytes.try_copy_to_slice(&mut segment.0)?;
    Ok(segment.unpack())
}

impl Entry {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(match self.change {
            Change::Create { .. } => CREATE,
            Change::Append(Append { time, .. }) if time.is_leaders => DATED_APPEND,
            Change::Append(_) => APPEND,
            Change::Dated { .. } => DATED,
            Change::Recopied { .. } => RECOPIED,
            Change::Inherited(_) => INHERITED,
            Change::Roll => ROLL,
            Change::Trim { .. } => TRIM,
            Change::Truncate { .. } => TRUNCATE,
            Change::Restart { .. } => RESTART,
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
                    out.put_u32_le(position as u32);
                }
                out.put_u32_le(append.heads_bytes);
                out.put_i64_le(append.time.ms);
            }
            Change::Inherited(bytes) => {
                out.put_u32_le(bytes.len() as u32);
                out.put_slice(bytes);
            }
            Change::Dated { time_ms } => out.put_i64_le(*time_ms),
            Change::Recopied { end_offset } => out.put_i64_le(*end_offset),
            Change::Trim { start_offset } | Change::Restart { start_offset } => {
                out.put_i64_le(*start_offset)
            }
            Change::Truncate { end_offset, kept } => {
                out.put_i64_le(*end_offset);
                out.put_u8(kept.is_some().into());
                if let Some(segment) = kept {
                    out.put_slice(&segment.pack().0);
                }
            }
            Change::Replace(segment) => out.put_slice(&segment.pack().0),
            Change::Compacted(pass) => out.put_slice(&pass.pack().0),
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
            APPEND | DATED_APPEND => Change::Append(Append {
                positions: bytes.try_get_u32_le()?.into()..bytes.try_get_u32_le()?.into(),
                written: bytes.try_get_u32_le()?.into(),
                heads_bytes: bytes.try_get_u32_le()?,
                time: BatchTime {
                    ms: bytes.try_get_i64_le()?,
                    is_leaders: kind == DATED_APPEND,
                },
            }),
            INHERITED => {
                let (requested, available) = (bytes.try_get_u32_le()? as usize, bytes.len());
                let state = bytes.split_off(..requested);
                Change::Inherited(
                    state
                        .ok_or(TryGetError {
                            requested,
                            available,
                        })?
                        .to_vec(),
                )
            }
            DATED => Change::Dated {
                time_ms: bytes.try_get_i64_le()?,
            },
            RECOPIED => Change::Recopied {
                end_offset: bytes.try_get_i64_le()?,
            },
            ROLL => Change::Roll,
            TRIM => Change::Trim {
                start_offset: bytes.try_get_i64_le()?,
            },
            TRUNCATE => Change::Truncate {
                end_offset: bytes.try_get_i64_le()?,
                kept: match bytes.try_get_u8()? {
                    0 => None,
                    _ => Some(take_segment(bytes)?),
                },
            },
            RESTART => Change::Restart {
                start_offset: bytes.try_get_i64_le()?,
            },
            REPLACE => Change::Replace(take_segment(bytes)?),
            COMPACTED => {
                let mut pass = CompactionPass::default();
                bytes.try_copy_to_slice(&mut pass.0)?;
                Change::Compacted(pass.unpack())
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
