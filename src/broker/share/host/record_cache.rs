//! The records that a share partition has read and expects to deliver. Any may be dropped, and is then read
//! again.
//!
//! Batches are normally sent whole, as they were produced. With ordering by key, the records that may be
//! delivered lie far apart, so those are cached one by one and sent in new batches.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchHeader, HEADER_BYTES, OwnedRecord, build_batches};
use ringlane_protocol::{Offset, Records};
use rustc_hash::FxHashMap;

use crate::share::ShareFetchParams;

/// What a map's entry takes besides the bytes that it names.
const ENTRY_BYTES: usize = 128;

/// A batch as it lies in the log.
#[derive(Clone)]
pub(super) struct CachedBatch {
    pub header: BatchHeader,
    pub bytes: Bytes,
}

impl CachedBatch {
    pub fn offsets(&self) -> Range<Offset> {
        self.header.base_offset()..self.header.end_offset()
    }

    pub fn batch(&self) -> Batch {
        Batch {
            header: self.header,
            body: self.bytes.slice(HEADER_BYTES..),
        }
    }

    fn weight(&self) -> usize {
        ENTRY_BYTES + self.bytes.len()
    }
}

#[derive(Default)]
pub(super) struct RecordCache {
    /// Every batch to be delivered from the share partition's cursor until `ahead_end`.
    ahead: VecDeque<CachedBatch>,
    pub ahead_end: Offset,
    /// By their first offsets.
    batches: BTreeMap<Offset, CachedBatch>,
    records: FxHashMap<Offset, OwnedRecord>,
    batch_bytes: usize,
    record_bytes: usize,
}

impl RecordCache {
    pub fn bytes(&self) -> usize {
        self.batch_bytes + self.record_bytes
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    pub(super) fn forget_batches(&mut self) {
        (self.ahead, self.batches, self.ahead_end, self.batch_bytes) = Default::default();
    }

    pub(super) fn set_ahead(&mut self, batches: Vec<CachedBatch>, end: Offset) {
        self.batch_bytes += batches.iter().map(CachedBatch::weight).sum::<usize>();
        self.batch_bytes -= self.ahead.iter().map(CachedBatch::weight).sum::<usize>();
        (self.ahead, self.ahead_end) = (batches.into(), end);
    }

    /// The first batch that reaches past the cursor.
    pub(super) fn next_ahead(&mut self, cursor: Offset) -> Option<CachedBatch> {
        while let Some(passed) = self.ahead.pop_front_if(|it| it.offsets().end <= cursor) {
            self.batch_bytes -= passed.weight();
        }
        self.ahead.front().cloned()
    }

    pub(super) fn keep_batch(&mut self, batch: CachedBatch) {
        self.batch_bytes += batch.weight();
        let replaced = self.batches.insert(batch.header.base_offset(), batch);
        self.batch_bytes -= replaced.as_ref().map_or(0, CachedBatch::weight);
    }

    pub(super) fn forget_batch(&mut self, base_offset: Offset) {
        self.batch_bytes -= self
            .batches
            .remove(&base_offset)
            .map_or(0, |it| it.weight());
    }

    pub(super) fn keep_record(&mut self, offset: Offset, record: OwnedRecord) {
        self.record_bytes += record.max_encoded_bytes();
        self.records.insert(offset, record);
    }

    pub(super) fn forget_records(&mut self, offsets: &[Offset]) {
        if self.records.is_empty() {
            return;
        }
        for record in offsets
            .iter()
            .filter_map(|offset| self.records.remove(offset))
        {
            self.record_bytes -= record.max_encoded_bytes();
        }
        if self.records.is_empty() {
            self.records = FxHashMap::default();
        }
    }

    fn batch_at(&self, offset: Offset) -> Option<&CachedBatch> {
        let (_, batch) = self.batches.range(..=offset).next_back()?;
        batch.offsets().contains(&offset).then_some(batch)
    }

    pub fn has(&self, offset: Offset) -> bool {
        self.records.contains_key(&offset) || self.batch_at(offset).is_some()
    }

    /// Picks from the start of `acquirable`, until the fetch's limits are reached or a record is not cached.
    pub(super) fn pick(
        &self,
        acquirable: impl Iterator<Item = Offset>,
        params: &ShareFetchParams,
    ) -> Picked {
        let mut acquirable = acquirable.peekable();
        match acquirable.peek() {
            Some(first) if self.records.contains_key(first) => {
                self.pick_records(acquirable, params)
            }
            _ => self.pick_batches(acquirable, params),
        }
    }

    fn pick_batches(
        &self,
        acquirable: impl Iterator<Item = Offset>,
        params: &ShareFetchParams,
    ) -> Picked {
        let (mut picked, mut bytes) = (Picked::default(), 0);
        for offset in acquirable {
            let is_met = picked.offsets.len() >= params.max_records;
            if is_met && params.is_exact {
                break;
            }
            if picked.batches.last().is_none_or(|last| offset >= last.end) {
                let fits = |it: &&CachedBatch| {
                    !is_met && (bytes == 0 || bytes + it.bytes.len() <= params.max_bytes)
                };
                let Some(batch) = self.batch_at(offset).filter(fits) else {
                    break;
                };
                bytes += batch.bytes.len();
                picked.records.0.push(batch.bytes.clone());
                picked.batches.push(batch.offsets());
            }
            picked.offsets.push(offset);
        }
        picked
    }

    fn pick_records(
        &self,
        acquirable: impl Iterator<Item = Offset>,
        params: &ShareFetchParams,
    ) -> Picked {
        let (mut offsets, mut records, mut bytes) = (Vec::new(), Vec::new(), 0);
        for offset in acquirable.take(params.max_records) {
            let fits = |it: &&OwnedRecord| {
                bytes == 0 || bytes + it.max_encoded_bytes() <= params.max_bytes
            };
            let Some(record) = self.records.get(&offset).filter(fits) else {
                break;
            };
            bytes += record.max_encoded_bytes();
            offsets.push(offset);
            records.push(record);
        }
        Picked {
            offsets,
            records: Records(vec![build_batches(&records)]),
            batches: Vec::new(),
        }
    }
}

#[derive(Default)]
pub(super) struct Picked {
    pub offsets: Vec<Offset>,
    pub records: Records,
    /// The offsets of the whole batches among the records.
    pub batches: Vec<Range<Offset>>,
}
