//! Range checks on checkpoints and journal entries, made before recovery computes with their numbers.
//!
//! A checksum shows only that bytes are as they were written. If they were wrong by then, the store is reported as
//! damaged, and nothing overflows. Test: `extreme_numbers_under_right_checksums_cause_no_panic`.

use ringlane_protocol::Offset;
use ringlane_runtime::{BLOCK, block_floor};
use ringlane_schema::storage::{JournalPositionT, LogCheckpointT};

use crate::journal::entry::Change;
use crate::log::contents::Contents;
use crate::log::index;
use crate::log::index::{INTERVAL_BYTES, PAGE_ENTRIES};
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment_info::SegmentInfo;

/// No counter gets this far, and the sum of two that are below it cannot overflow.
const NUMBER_LIMIT: u64 = 1 << 62;

pub(crate) fn is_valid_count(number: u64) -> bool {
    number < NUMBER_LIMIT
}

pub(super) fn is_valid_offset(offset: Offset) -> bool {
    is_valid_count(offset.0 as u64)
}

pub(crate) fn is_valid_journal_position(position: &JournalPositionT) -> bool {
    let is_whole_blocks = |bytes| is_valid_count(bytes) && block_floor(bytes) == bytes;
    is_valid_count(position.file)
        && is_valid_count(position.sequence)
        && is_whole_blocks(position.position)
        && is_whole_blocks(position.file_bytes)
        && position.file_bytes > 0
}

fn is_valid_segment(info: &SegmentInfo) -> bool {
    [
        Offset::ZERO,
        info.base_offset,
        info.records_end,
        info.next_offset,
    ]
    .is_sorted()
        && is_valid_offset(info.next_offset)
        && is_valid_count(info.bytes)
        && info.indexed_position <= info.end_position()
        && u64::from(info.index_entries) <= info.bytes / INTERVAL_BYTES
}

pub(crate) fn is_valid_checkpoint(record: &LogCheckpointT) -> bool {
    let Some(last) = record.segments.last().map(SegmentInfo::from_stored) else {
        return false;
    };
    let entries = index::decode_entries(&record.index_tail);
    is_valid_count(record.change)
        && record
            .segments
            .iter()
            .all(|it| is_valid_segment(&SegmentInfo::from_stored(it)))
        && record.tail.len() == last.bytes as usize % BLOCK
        && entries.len() == last.index_entries as usize % PAGE_ENTRIES
        && entries.iter().all(|entry| {
            (last.base_offset..last.next_offset).contains(&entry.offset)
                && entry.position < last.end_position()
        })
}

pub(crate) fn is_valid_change(change: &Change) -> bool {
    match change {
        Change::Append(append) => {
            append.positions.start <= append.positions.end
                && append.written <= append.positions.end
                && append.written.block_floor() == append.written
        }
        Change::AdvanceLogStart { start_offset } | Change::TruncateFully { start_offset } => {
            is_valid_offset(*start_offset)
        }
        Change::Truncate { end_offset, kept } => {
            is_valid_offset(*end_offset) && kept.iter().all(is_valid_segment)
        }
        Change::Replace(info) => is_valid_segment(info),
        Change::Recopied { end_offset } => is_valid_offset(*end_offset),
        Change::Create { .. }
        | Change::AppendTimesSet { .. }
        | Change::ProducerSnapshot(_)
        | Change::Roll
        | Change::Compacted(_)
        | Change::Delete => true,
    }
}

/// Whether the segments hold every offset from the log's start to its end.
pub(crate) fn is_valid_layout<S: ProducerTracker>(contents: &Contents<S>) -> bool {
    let first = contents.segments()[0].borrow().info.base_offset;
    let end = contents.segments().iter().try_fold(first, |next, segment| {
        let info = &segment.borrow().info;
        (info.base_offset == next).then_some(info.next_offset)
    });
    end == Some(contents.log_end_offset())
        && (first..=contents.log_end_offset()).contains(&contents.log_start_offset())
}
