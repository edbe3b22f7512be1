//! The description of a segment, and its conversion to and from the form in checkpoints and the journal.

use ringlane_protocol::{Offset, Timestamp};
use ringlane_schema::storage as stored;

use crate::position::FilePosition;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SegmentInfo {
    pub id: u64,
    pub base_offset: Offset,
    pub next_offset: Offset,
    /// From this offset on, compaction has left only empty batches.
    pub(crate) records_end: Offset,
    pub bytes: u64,
    pub(crate) max_timestamp: Option<Timestamp>,
    /// The max timestamp of the segment's first batch.
    pub(crate) first_timestamp: Option<Timestamp>,
    /// Decides only when the segment is rolled. It may be from this node's clock, so retention does not use it.
    pub(crate) first_append_time: Timestamp,
    pub(crate) last_append_time: Timestamp,
    pub(crate) largest_batch: u32,
    pub(crate) index_entries: u32,
    /// Where the last indexed batch starts.
    pub(crate) indexed_position: FilePosition,
}

impl SegmentInfo {
    /// The position after the segment's last batch.
    #[inline]
    pub(crate) fn end_position(&self) -> FilePosition {
        FilePosition(self.bytes)
    }

    pub(crate) fn from_stored(stored: &stored::SegmentInfoT) -> Self {
        Self {
            id: stored.id,
            base_offset: Offset(stored.base_offset),
            next_offset: Offset(stored.next_offset),
            records_end: Offset(stored.records_end),
            bytes: stored.bytes,
            max_timestamp: Timestamp::from_raw(stored.max_timestamp),
            first_timestamp: Timestamp::from_raw(stored.first_timestamp),
            first_append_time: Timestamp(stored.first_append_ms),
            last_append_time: Timestamp(stored.last_append_ms),
            largest_batch: stored.largest_batch,
            index_entries: stored.index_entries,
            indexed_position: FilePosition(stored.indexed_position),
        }
    }

    pub(crate) fn to_stored(&self) -> stored::SegmentInfoT {
        stored::SegmentInfoT {
            id: self.id,
            base_offset: self.base_offset.0,
            next_offset: self.next_offset.0,
            records_end: self.records_end.0,
            bytes: self.bytes,
            max_timestamp: Timestamp::to_raw(self.max_timestamp),
            first_timestamp: Timestamp::to_raw(self.first_timestamp),
            first_append_ms: self.first_append_time.0,
            last_append_ms: self.last_append_time.0,
            largest_batch: self.largest_batch,
            index_entries: self.index_entries,
            indexed_position: self.indexed_position.0,
        }
    }
}
