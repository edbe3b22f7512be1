//! The format of an index of aborted transactions.
//!
//! The file is a series of chunks in offset order. A chunk covers a range of offsets, and lists every aborted
//! transaction that overlaps it, so a lookup needs one chunk however long the transactions are. A chunk takes one
//! checksummed page, or more if many transactions overlap. Each page repeats its chunk's header.

use std::ops::Range;

use bytes::{Buf, BufMut};
use ringlane_protocol::{LeaderEpoch, Offset, ProducerId, varint};
use ringlane_runtime::BLOCK;

use crate::read::aborted_txns::AbortedTxn;

/// This many transactions begin in a chunk, or up to half as many more. At about four bytes each they fill a page.
const CHUNK_ABORTS: usize = 768;
const HEADER_BYTES: usize = 40;
const CHECKSUM_AT: usize = BLOCK - 4;
const PAYLOAD_BYTES: usize = CHECKSUM_AT - HEADER_BYTES;

/// Names the log from which a chunk was made, up to the last marker that it relies on. Logs that have the same
/// leader epoch at an offset are the same up to there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Basis {
    pub last_offset: Offset,
    pub epoch: LeaderEpoch,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ChunkHeader {
    pub offsets: Range<Offset>,
    pub basis: Basis,
    payload_bytes: u32,
    /// Keeps pages of two chunks from passing for one.
    payload_checksum: u32,
}

impl ChunkHeader {
    pub fn pages(&self) -> u32 {
        self.payload_bytes.div_ceil(PAYLOAD_BYTES as u32).max(1)
    }

    /// `payload` is that of all the chunk's pages.
    pub fn decode(&self, payload: &[u8]) -> Option<Vec<AbortedTxn>> {
        let mut rest = (payload.get(..self.payload_bytes as usize))
            .filter(|it| crc32fast::hash(it) == self.payload_checksum)?;
        let (mut txns, mut producer_id, mut first_offset) = (Vec::new(), 0i64, 0i64);
        while !rest.is_empty() {
            let mut next = || varint::read::<64>(|| rest.try_get_u8().ok());
            producer_id = producer_id.wrapping_add(varint::unzigzag(next()?));
            first_offset = first_offset.checked_add_unsigned(next()?)?;
            txns.push(AbortedTxn {
                producer_id: ProducerId(producer_id),
                first_offset: Offset(first_offset),
                marker_offset: Offset(first_offset.checked_add_unsigned(next()?)?),
            });
        }
        Some(txns)
    }
}

/// Where a page belongs. Its checksum covers this too, so that a page from another file or position fails the check.
#[derive(Clone, Copy)]
pub(super) struct PageName {
    pub incarnation: u64,
    pub segment_id: u64,
    pub page: u32,
}

impl PageName {
    fn checksum(self, contents: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        for number in [self.incarnation, self.segment_id, self.page.into()] {
            hasher.update(&number.to_le_bytes());
        }
        hasher.update(contents);
        hasher.finalize().to_le_bytes()
    }
}

pub(super) struct Page {
    pub header: ChunkHeader,
    /// The page's number within its chunk.
    pub part: u32,
    pub payload: Vec<u8>,
}

impl Page {
    /// `None` if the page is damaged.
    pub fn decode(name: PageName, block: &[u8]) -> Option<Self> {
        let (mut fields, _) = (block.split_at_checked(CHECKSUM_AT))
            .filter(|(contents, stored)| *stored == name.checksum(contents))?;
        let header = ChunkHeader {
            offsets: Offset(fields.get_i64_le())..Offset(fields.get_i64_le()),
            basis: Basis {
                last_offset: Offset(fields.get_i64_le()),
                epoch: LeaderEpoch(fields.get_i32_le()),
            },
            payload_bytes: fields.get_u32_le(),
            payload_checksum: fields.get_u32_le(),
        };
        let part = fields.get_u32_le();
        (part < header.pages() && part <= name.page).then(|| Self {
            header,
            part,
            payload: fields.to_vec(),
        })
    }
}

/// Appends a chunk to `pages`, of which the first is `first`. `txns` are in the order of their first offsets.
pub(super) fn encode_chunk(
    pages: &mut Vec<u8>,
    first: PageName,
    offsets: Range<Offset>,
    basis: Basis,
    txns: &[AbortedTxn],
) {
    let (mut payload, mut producer_id, mut first_offset) = (Vec::new(), 0, Offset::ZERO);
    for txn in txns {
        let producer_delta = txn.producer_id.0.wrapping_sub(producer_id);
        varint::write(&mut payload, varint::zigzag(producer_delta));
        varint::write(&mut payload, (txn.first_offset - first_offset) as u64);
        varint::write(&mut payload, (txn.marker_offset - txn.first_offset) as u64);
        (producer_id, first_offset) = (txn.producer_id.0, txn.first_offset);
    }
    let header = ChunkHeader {
        offsets,
        basis,
        payload_bytes: payload.len() as u32,
        payload_checksum: crc32fast::hash(&payload),
    };
    payload.resize(header.pages() as usize * PAYLOAD_BYTES, 0);
    for (part, payload) in (0..).zip(payload.chunks(PAYLOAD_BYTES)) {
        let start = pages.len();
        pages.put_i64_le(header.offsets.start.0);
        pages.put_i64_le(header.offsets.end.0);
        pages.put_i64_le(basis.last_offset.0);
        pages.put_i32_le(basis.epoch.0);
        pages.put_u32_le(header.payload_bytes);
        pages.put_u32_le(header.payload_checksum);
        pages.put_u32_le(part);
        pages.put_slice(payload);
        let page = first.page + (start / BLOCK) as u32;
        pages.extend(PageName { page, ..first }.checksum(&pages[start..]));
        assert_eq!(pages.len(), start + BLOCK);
    }
}

/// Deals aborted transactions out to chunks, which it is asked for in offset order.
pub(super) struct ChunkCutter {
    /// The transactions that begin after the last chunk, latest first.
    later: Vec<AbortedTxn>,
    current: Vec<AbortedTxn>,
}

impl ChunkCutter {
    pub fn new(txns: &[AbortedTxn]) -> Self {
        let mut later = txns.to_vec();
        later.sort_unstable_by_key(|it| std::cmp::Reverse(it.first_offset));
        Self {
            later,
            current: Vec::new(),
        }
    }

    /// The end and the transactions of a chunk at the start of `offsets`.
    pub fn cut(&mut self, offsets: Range<Offset>) -> (Offset, &[AbortedTxn]) {
        self.take_before(offsets.start);
        self.current.retain(|it| it.marker_offset >= offsets.start);
        // A chunk has at least as many new transactions as it repeats, so repeats at most double a segment's index.
        let most = CHUNK_ABORTS.max(self.current.len());
        let start_of = |index| Some(self.later.iter().nth_back(index)?.first_offset);
        let end = match start_of(most + most / 2).is_some_and(|it| it < offsets.end) {
            true => start_of(most).expect("there are more"),
            false => offsets.end,
        };
        self.take_before(end);
        (end, &self.current)
    }

    fn take_before(&mut self, end: Offset) {
        while let Some(txn) = self.later.pop_if(|it| it.first_offset < end) {
            self.current.push(txn);
        }
    }
}
