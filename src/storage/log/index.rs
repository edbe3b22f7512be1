//! The format of a segment's sparse index, which is Kafka's offset index and time index in one.
//!
//! The file consists of checksummed pages of one block. Like the segment it is written in whole blocks, and the
//! entries after the last whole page live in memory and in checkpoints.

use bytes::{Buf, BufMut, Bytes};
use ringlane_protocol::batch::BatchHeader;
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::{AlignedBuf, BLOCK};

use crate::position::FilePosition;

/// A batch gets an entry if it starts this far after the last that did. A lookup reads past at most
/// this much, and the index is under 0.1% of its segment.
pub(crate) const INTERVAL_BYTES: u64 = 32 << 10;
const ENTRY_BYTES: usize = 24;
const CHECKSUM_AT: usize = BLOCK - 4;
pub(crate) const PAGE_ENTRIES: usize = CHECKSUM_AT / ENTRY_BYTES;

/// No field decreases from one entry to the next, so each can be searched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IndexEntry {
    pub offset: Offset,
    pub position: FilePosition,
    /// The largest timestamp of the segment's earlier batches. It is -1 for none, to keep an entry at 24 bytes.
    max_timestamp_before: i64,
}

impl IndexEntry {
    pub fn new(
        offset: Offset,
        position: FilePosition,
        max_timestamp_before: Option<Timestamp>,
    ) -> Self {
        Self {
            offset,
            position,
            max_timestamp_before: Timestamp::to_raw(max_timestamp_before),
        }
    }

    pub fn max_timestamp_before(&self) -> Option<Timestamp> {
        Timestamp::from_raw(self.max_timestamp_before)
    }

    /// Moves from the start of a batch to the start of the next.
    pub fn advance(&mut self, header: &BatchHeader) {
        self.offset = header.end_offset();
        self.position += header.size as u64;
        self.max_timestamp_before = self.max_timestamp_before.max(header.max_timestamp);
    }
}

pub(crate) fn encode_entries(entries: &[IndexEntry]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(entries.len() * ENTRY_BYTES);
    for entry in entries {
        bytes.put_i64_le(entry.offset.0);
        bytes.put_u64_le(entry.position.0);
        bytes.put_i64_le(entry.max_timestamp_before);
    }
    bytes
}

pub(crate) fn decode_entries(bytes: &[u8]) -> Vec<IndexEntry> {
    let decode = |mut fields: &[u8]| IndexEntry {
        offset: Offset(fields.get_i64_le()),
        position: FilePosition(fields.get_u64_le()),
        max_timestamp_before: fields.get_i64_le(),
    };
    bytes.chunks_exact(ENTRY_BYTES).map(decode).collect()
}

/// Covers the segment id and the page number too, so that a page from another file or position fails the check.
fn checksum(segment_id: u64, page: usize, contents: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&segment_id.to_le_bytes());
    hasher.update(&(page as u64).to_le_bytes());
    hasher.update(contents);
    hasher.finalize().to_le_bytes()
}

pub(crate) fn encode_pages(segment_id: u64, first_page: usize, entries: &[IndexEntry]) -> Bytes {
    let mut buffer = AlignedBuf::with_capacity(entries.len().div_ceil(PAGE_ENTRIES) * BLOCK);
    for (page, entries) in (first_page..).zip(entries.chunks(PAGE_ENTRIES)) {
        let mut contents = encode_entries(entries);
        contents.resize(CHECKSUM_AT, 0);
        buffer.extend_from_slice(&contents);
        buffer.extend_from_slice(&checksum(segment_id, page, &contents));
    }
    buffer.freeze()
}

/// The first `count` entries of a page, or `None` if the page is damaged.
pub(crate) fn decode_page(
    segment_id: u64,
    page: usize,
    block: &[u8],
    count: usize,
) -> Option<Vec<IndexEntry>> {
    let (contents, stored) = block.split_at_checked(CHECKSUM_AT)?;
    let entries = (stored == checksum(segment_id, page, contents))
        .then(|| decode_entries(&contents[..count * ENTRY_BYTES]))?;
    // A page is short if it was rebuilt after a truncation that a crash then undid.
    entries
        .iter()
        .all(|entry| entry.position > FilePosition::ZERO)
        .then_some(entries)
}
