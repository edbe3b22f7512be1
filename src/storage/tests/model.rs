//! What a log was given and what it has promised, kept where no crash reaches.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::fixture::{Digest, TestLog};
use crate::protocol::batch::Batch;
use crate::storage::{Derived, TimedOffset};

pub const LOST: &str = "something acknowledged was lost";

pub struct Written {
    pub timestamp: i64,
    pub key: u8,
    pub value: Option<&'static [u8]>,
}

#[derive(Default)]
pub struct Promised {
    pub exists: bool,
    pub is_deleted: bool,
    pub start: i64,
    pub end: i64,
}

#[derive(Default)]
pub struct Model {
    pub is_compacted: bool,
    pub batches: Vec<Batch>,
    /// By offset.
    pub records: Vec<Written>,
    /// The latest start that was asked for.
    pub start: i64,
    pub is_deleted: bool,
    pub promised: Promised,
}

impl Model {
    /// Checks what recovery found, which from then on is promised too.
    pub fn recovered(&mut self, log: Option<&TestLog>) {
        let Some(log) = log else {
            assert!(self.is_deleted || !self.promised.exists, "{LOST}: a log");
            (self.is_deleted, self.promised.is_deleted) = (true, true);
            return;
        };
        let (start, end) = (log.start_offset(), log.end_offset());
        assert!(!self.promised.is_deleted, "{LOST}: a deletion");
        assert!(start >= self.promised.start, "{LOST}: a trim");
        assert!(end >= self.promised.end, "{LOST}: records from {end}");
        assert!(start <= self.start && end == log.flushed_offset());
        assert_eq!(log.damage(), None);

        self.batches.retain(|batch| batch.header.base_offset < end);
        self.records.truncate(end as usize);
        let last = self.batches.last();
        assert_eq!(last.map_or(0, |batch| batch.header.next_offset()), end);
        let mut digest = Digest::default();
        for Batch { header, .. } in &self.batches {
            digest.apply(header, 0);
            if header.base_offset >= start {
                assert_eq!(log.epoch_at(header.base_offset), Some(header.leader_epoch));
            }
        }
        assert_eq!(*log.state(), digest);
        (self.start, self.is_deleted) = (start, false);
        self.promised = Promised {
            exists: true,
            is_deleted: false,
            start,
            end,
        };
    }

    /// The offsets in `range` that nothing gives the log a right to drop.
    pub fn required(&self, log: &TestLog, range: Range<i64>) -> Vec<i64> {
        let range = range.start.max(log.start_offset())..range.end;
        if !self.is_compacted {
            return range.collect();
        }
        let flushed = self.records.iter().zip(0..log.flushed_offset());
        let latest: FxHashMap<u8, i64> = flushed.map(|(record, at)| (record.key, at)).collect();
        let is_required = |&offset: &i64| {
            let record = &self.records[offset as usize];
            latest[&record.key] == offset && record.value.is_some()
        };
        range.filter(is_required).collect()
    }

    /// Checks the batches that a read gave for `range`, and returns the offsets of their records.
    pub fn check_read(&self, log: &TestLog, range: Range<i64>, batches: &[Batch]) -> Vec<i64> {
        let mut offsets = Vec::new();
        for batch in batches {
            let header = &batch.header;
            let index = self
                .batches
                .binary_search_by_key(&header.base_offset, |batch| batch.header.base_offset);
            let original = &self.batches[index.expect("a batch starts where none did")];
            if batch == original {
                offsets.extend(header.base_offset..header.next_offset());
                continue;
            }
            assert!(self.is_compacted && batch.checksum_matches(), "{header:?}");
            assert_eq!(header.leader_epoch, original.header.leader_epoch);
            let mut records = batch.records().unwrap();
            while let Some(record) = records.next_record().unwrap() {
                let written = &self.records[record.offset as usize];
                assert_eq!(record.timestamp, written.timestamp);
                assert!(record.key == Some(&[written.key]) && record.value == written.value);
                assert_eq!(header.next_offset(), original.header.next_offset());
                offsets.push(record.offset);
            }
        }
        assert!(offsets.is_sorted_by(|one, next| one < next), "{offsets:?}");
        for offset in self.required(log, range) {
            assert!(offsets.binary_search(&offset).is_ok(), "{LOST}: {offset}");
        }
        offsets
    }

    /// Checks a read of the whole log, during which nothing changed.
    pub fn check_whole(&self, log: &TestLog, batches: &[Batch]) {
        let range = log.start_offset()..log.end_offset();
        let mut read = self.check_read(log, range.clone(), batches);
        read.retain(|offset| range.contains(offset));
        let latest = |offsets: Vec<i64>| -> FxHashMap<u8, i64> {
            let keyed = |offset| (self.records[offset as usize].key, offset);
            offsets.into_iter().map(keyed).collect()
        };
        let written = latest(range.collect());
        for (key, offset) in latest(read) {
            assert_eq!(offset, written[&key], "a deleted key came back");
        }
    }

    /// `found` must be the first record in `range` at or after `timestamp`.
    pub fn check_lookup(
        &self,
        log: &TestLog,
        range: Range<i64>,
        timestamp: i64,
        found: Option<TimedOffset>,
    ) {
        if let Some(found) = found {
            assert!(range.contains(&found.offset) && found.timestamp >= timestamp);
            assert_eq!(
                found.timestamp,
                self.records[found.offset as usize].timestamp
            );
        }
        let passed = range.start..found.map_or(range.end, |found| found.offset);
        for offset in self.required(log, passed) {
            let missed = self.records[offset as usize].timestamp >= timestamp;
            assert!(!missed, "{found:?} misses {offset}");
        }
    }
}
