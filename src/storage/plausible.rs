//! What any checkpoint and journal entry must satisfy before recovery computes with its numbers.
//!
//! A checksum shows only that bytes are as they were written. If they were wrong by then, the store
//! is reported as damaged.

use super::entry::Change;
use super::index::{self, INTERVAL_BYTES, PAGE_ENTRIES};
use super::log::{Contents, Derived};
use ringlane_runtime::{BLOCK, block_floor};
use ringlane_schema::storage::{JournalPlaceT, LogCheckpointT, SegmentInfoT};

/// No counter gets this far, and the sum of two that are below it cannot overflow.
const BEYOND: u64 = 1 << 62;

pub(super) fn count(number: u64) -> bool {
    number < BEYOND
}

pub(super) fn offset(offset: i64) -> bool {
    count(offset as u64)
}

pub(super) fn place(place: &JournalPlaceT) -> bool {
    let is_whole_blocks = |bytes| count(bytes) && block_floor(bytes) == bytes;
    count(place.file)
        && count(place.sequence)
        && is_whole_blocks(place.position)
        && is_whole_blocks(place.file_bytes)
        && place.file_bytes > 0
}

fn segment(info: &SegmentInfoT) -> bool {
    [0, info.base_offset, info.records_end, info.next_offset].is_sorted()
        && offset(info.next_offset)
        && count(info.bytes)
        && info.indexed_position <= info.bytes
        && u64::from(info.index_entries) <= info.bytes / INTERVAL_BYTES
}

pub(super) fn checkpoint(record: &LogCheckpointT) -> bool {
    let Some(last) = record.segments.last() else {
        return false;
    };
    let entries = index::decode_entries(&record.index_tail);
    count(record.change)
        && record.segments.iter().all(segment)
        && record.tail.len() == last.bytes as usize % BLOCK
        && entries.len() == last.index_entries as usize % PAGE_ENTRIES
        && entries.iter().all(|entry| {
            (last.base_offset..last.next_offset).contains(&entry.offset)
                && entry.position < last.bytes
        })
}

pub(super) fn change(change: &Change) -> bool {
    match change {
        Change::Append(append) => {
            append.positions.start <= append.positions.end
                && append.written <= append.positions.end
                && block_floor(append.written) == append.written
        }
        Change::Trim { start_offset } | Change::Restart { start_offset } => offset(*start_offset),
        Change::Truncate { end_offset, kept } => offset(*end_offset) && kept.iter().all(segment),
        Change::Replace(info) => segment(info),
        Change::Recopied { end_offset } => offset(*end_offset),
        Change::Create { .. }
        | Change::Dated { .. }
        | Change::Inherited(_)
        | Change::Roll
        | Change::Compacted(_)
        | Change::Delete => true,
    }
}

/// Whether the segments hold every offset from the log's start to its end.
pub(super) fn layout<S: Derived>(contents: &Contents<S>) -> bool {
    let first = contents.segments[0].borrow().info.base_offset;
    let end = contents.segments.iter().try_fold(first, |next, segment| {
        let info = &segment.borrow().info;
        (info.base_offset == next).then_some(info.next_offset)
    });
    end == Some(contents.end_offset)
        && (first..=contents.end_offset).contains(&contents.start_offset)
}
