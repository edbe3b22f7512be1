//! One log segment: what it holds, and how much of that is in memory, in the journal and in its files.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use ringlane_protocol::batch::BatchHeader;
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::AlignedBuf;

use crate::log::index;
use crate::log::index::{INTERVAL_BYTES, IndexEntry, PAGE_ENTRIES};
use crate::log::resident::{BatchStart, Resident};
use crate::log::segment_info::SegmentInfo;
use crate::position::FilePosition;
use crate::txn_index::file::TxnIndexExtent;

pub(crate) type SharedSegment = Rc<RefCell<Segment>>;

pub(crate) struct Segment {
    pub info: SegmentInfo,
    /// The segment takes no more batches, so its last block and index page can be padded and written.
    pub sealed: bool,
    /// The segment's removal is committed. Its files must not be written or created again.
    pub deleted: bool,
    /// The segment is in the write-behind queue.
    pub write_is_due: bool,
    /// The end of the whole blocks that are durable in the file.
    pub written: FilePosition,
    /// The end of the bytes that recovery would find, and that the committer no longer needs in memory.
    pub committed: FilePosition,
    pub resident: Resident,
    pub index_pages_written: usize,
    /// The index entries after the written pages.
    pub index_tail: Vec<IndexEntry>,
    pub txn_index: TxnIndexExtent,
}

impl Segment {
    pub fn empty(id: u64, base_offset: Offset) -> Self {
        let info = SegmentInfo {
            id,
            base_offset,
            next_offset: base_offset,
            records_end: base_offset,
            ..SegmentInfo::default()
        };
        Self::active(info, &[], Vec::new())
    }

    /// A segment that is in its files but for the last partial block and page.
    pub fn active(info: SegmentInfo, tail: &[u8], index_tail: Vec<IndexEntry>) -> Self {
        let written = info.end_position() - tail.len() as u64;
        let mut resident = Resident::starting_at(written);
        resident.push(&[tail], |_, _| ());
        Self {
            sealed: false,
            deleted: false,
            write_is_due: false,
            written,
            committed: info.end_position(),
            resident,
            index_pages_written: info.index_entries as usize / PAGE_ENTRIES,
            index_tail,
            txn_index: TxnIndexExtent::default(),
            info,
        }
    }

    /// A segment that is whole in its files.
    pub fn stored(info: SegmentInfo) -> Self {
        let written = info.end_position().block_ceil();
        Self {
            sealed: true,
            written,
            resident: Resident::starting_at(written),
            index_pages_written: (info.index_entries as usize).div_ceil(PAGE_ENTRIES),
            ..Self::active(info, &[], Vec::new())
        }
    }

    pub fn shared(self) -> SharedSegment {
        Rc::new(RefCell::new(self))
    }

    /// Accounts for the next batch, whose bytes the caller pushes to `resident`.
    pub fn note_batch(&mut self, header: &BatchHeader, now: Timestamp) {
        let info = &mut self.info;
        let position = info.end_position();
        if position == FilePosition::ZERO {
            (info.first_append_time, info.first_timestamp) = (now, header.max_timestamp());
            // A follower's log can start in the middle of its first batch.
            (info.base_offset, info.records_end) = (header.base_offset(), header.base_offset());
        }
        if position - info.indexed_position >= INTERVAL_BYTES {
            let entry = IndexEntry::new(header.base_offset(), position, info.max_timestamp);
            self.index_tail.push(entry);
            info.index_entries += 1;
            info.indexed_position = position;
        }
        if position >= self.resident.start() {
            let offset = (header.base_offset() - info.base_offset) as u32;
            self.resident.batches.push_back(BatchStart {
                offset,
                position: position.0 as u32,
            });
        }
        info.bytes += header.size as u64;
        info.next_offset = header.end_offset();
        if header.record_count > 0 {
            info.records_end = info.next_offset;
        }
        info.max_timestamp = info.max_timestamp.max(header.max_timestamp());
        info.largest_batch = info.largest_batch.max(header.size as u32);
        info.last_append_time = now;
    }

    /// Whether positions and offsets within the segment still fit 32 bits with this batch.
    pub fn can_address(&self, header: &BatchHeader) -> bool {
        let largest = i64::from(u32::MAX);
        header.end_offset() - self.info.base_offset <= largest
            && self.info.bytes as i64 + header.size as i64 <= largest
    }

    pub fn unwritten_bytes(&self) -> u64 {
        if self.deleted {
            0
        } else {
            self.info.end_position().saturating_since(self.written)
        }
    }

    /// Whether there are blocks or pages that can be written now.
    pub fn is_dirty(&self) -> bool {
        !self.deleted && (self.writable_end() > self.written || self.writable_entries() > 0)
    }

    fn writable_end(&self) -> FilePosition {
        if self.sealed {
            self.info.end_position().block_ceil()
        } else {
            self.info.end_position().block_floor()
        }
    }

    fn writable_entries(&self) -> usize {
        let count = self.index_tail.len();
        if self.sealed {
            count
        } else {
            count - count % PAGE_ENTRIES
        }
    }

    /// The blocks that go at `written`.
    pub fn writable_blocks(&self) -> Vec<Bytes> {
        if self.writable_end() <= self.written {
            return Vec::new();
        }
        let whole = self.info.end_position().block_floor();
        let mut blocks = self.resident.views(self.written..whole);
        if self.writable_end() > whole {
            blocks.push(
                AlignedBuf::padded(&self.resident.to_vec(whole..self.info.end_position())).freeze(),
            );
        }
        blocks
    }

    /// The pages that go after the written ones, and the number of entries in them.
    pub fn writable_pages(&self) -> Option<(Bytes, usize)> {
        let count = self.writable_entries();
        let entries = &self.index_tail[..count];
        (count > 0).then(|| {
            (
                index::encode_pages(self.info.id, self.index_pages_written, entries),
                count,
            )
        })
    }

    /// Frees the memory before `end`, unless some of it is still needed. Returns whether it did.
    pub fn try_evict(&mut self, end: FilePosition) -> bool {
        let end = end.min(self.writable_end());
        let is_spare = self.written >= end && self.committed >= end.min(self.info.end_position());
        if is_spare && !self.deleted {
            self.resident.evict_before(end);
        }
        is_spare || self.deleted
    }
}
