//! What a log was given and what it has promised, kept where no crash reaches.

use std::ops::Range;

use ringlane_protocol::batch::Batch;
use ringlane_protocol::{Offset, Timestamp};
use rustc_hash::FxHashMap;

use super::fixture::{Digest, TestLog};
use crate::{ProducerTracker, TimestampAndOffset};

pub const LOST: &str = "something acknowledged was lost";

#[derive(Clone, Default)]
pub struct Written {
    pub timestamp: i64,
    pub key: u8,
    pub value: Option<&'static [u8]>,
    /// Compaction may have dropped it for a record that was then truncated.
    pub is_excused: bool,
}

#[derive(Clone, Default)]
pub struct Promised {
    pub exists: bool,
    pub is_deleted: bool,
    pub start: i64,
    pub end: i64,
}

#[derive(Clone, Default)]
pub struct Model {
    pub is_compacted: bool,
    pub batches: Vec<Batch>,
    /// By offset.
    pub records: Vec<Written>,
    /// The latest start that was asked for.
    pub start: i64,
    pub is_deleted: bool,
    pub promised: Promised,
    /// The highest offset that compaction was allowed to reach.
    pub stable: i64,
    /// For each truncation, full or not, the offset from which records went.
    pub truncations: Vec<i64>,
    /// The producer state after the last truncation, and the number of batches that it covers.
    pub at_truncation: (Digest, usize),
    /// What a crash brings back while the last truncation is not durable.
    pub before_truncation: Option<Box<Model>>,
    pub is_truncating: bool,
}

impl Model {
    /// The producer state of the batches that start before `end`.
    fn digest(&self, end: i64) -> Digest {
        let (mut digest, covered) = self.at_truncation;
        let headers = self.batches[covered..].iter().map(|batch| &batch.header);
        for header in headers.take_while(|header| header.base_offset < end) {
            digest.apply(header, Timestamp::ZERO);
        }
        digest
    }

    fn note_truncation(&mut self, flushed: i64, gone_from: i64) {
        let mut before = self.clone();
        before.promised.end = flushed;
        self.before_truncation = Some(Box::new(before));
        self.truncations.push(gone_from);
    }

    fn batches_before(&self, end: i64) -> usize {
        let is_before = |batch: &Batch| batch.header.next_offset() <= end;
        self.batches.partition_point(is_before)
    }

    /// Checks and follows a truncation that left the log at `end`. It had been flushed to `flushed`.
    pub fn truncate(&mut self, asked: i64, end: i64, flushed: i64) {
        let first_gone = self.batches.get(self.batches_before(asked));
        let expected = first_gone.map_or(asked, |batch| batch.header.base_offset);
        let expected = expected.max(self.start).min(asked);
        // A filler goes whole, like any batch, and it may stand for several.
        assert!(end == expected || (self.is_compacted && (self.start..expected).contains(&end)));
        for offset in end as usize..expected as usize {
            let (record, later) = (&self.records[offset], &self.records[offset + 1..]);
            let is_replaced = later.iter().any(|later| later.key == record.key);
            assert!(is_replaced || record.value.is_none() || record.is_excused);
        }
        let (mut digest, staying) = (self.digest(i64::MAX), self.batches_before(end));
        self.note_truncation(flushed, end);
        digest.truncate(Offset(end));
        self.at_truncation = (digest, staying);
        self.batches.truncate(staying);
        let gone = self.records.split_off(end as usize);
        for (gone, _) in gone.iter().zip(end..self.stable) {
            for record in &mut self.records {
                record.is_excused |= record.key == gone.key;
            }
        }
        self.start = self.start.min(end);
        self.promised.start = self.start;
    }

    pub fn truncate_fully(&mut self, start: i64, flushed: i64) {
        self.note_truncation(flushed, 0);
        self.at_truncation = Default::default();
        self.batches.clear();
        self.records = vec![Written::default(); start as usize];
        (self.start, self.promised.start) = (start, start);
    }

    /// Whether a truncation after the first `known` took any offset before `end`.
    pub fn is_truncated_below(&self, end: i64, known: usize) -> bool {
        self.truncations[known..].iter().any(|&cut| cut < end)
    }

    fn could_be(&self, log: &TestLog) -> bool {
        let (start, end) = (log.log_start_offset().0, log.log_end_offset().0);
        (self.promised.start..=self.start).contains(&start)
            && end <= self.records.len() as i64
            && *log.producer_state() == self.digest(end)
    }

    /// Checks what recovery found, which from then on is promised too.
    pub fn recovered(&mut self, log: Option<&TestLog>) {
        let Some(log) = log else {
            assert!(self.is_deleted || !self.promised.exists, "{LOST}: a log");
            (self.is_deleted, self.promised.is_deleted) = (true, true);
            return;
        };
        if let Some(before) = self
            .before_truncation
            .take()
            .filter(|_| !self.could_be(log))
        {
            *self = *before;
        }
        self.is_truncating = false;
        let (start, end) = (log.log_start_offset().0, log.log_end_offset().0);
        assert!(!self.promised.is_deleted, "{LOST}: a deletion");
        assert!(start >= self.promised.start, "{LOST}: a log start offset");
        assert!(end >= self.promised.end, "{LOST}: records from {end}");
        assert!(start <= self.start && end == log.flushed_offset().0);
        assert_eq!(log.damage(), None);

        self.batches.retain(|batch| batch.header.base_offset < end);
        self.records.truncate(end as usize);
        let last = self.batches.last();
        let batches_end = last.map_or(0, |batch| batch.header.next_offset());
        assert_eq!(
            (batches_end.max(start), self.records.len() as i64),
            (end, end)
        );
        if start < end {
            assert_eq!(
                log.latest_epoch().map(|epoch| epoch.0),
                last.map(|last| last.header.leader_epoch)
            );
        }
        for Batch { header, .. } in &self.batches {
            if header.base_offset >= start {
                assert_eq!(
                    log.epoch_at(header.base_offset()).map(|epoch| epoch.0),
                    Some(header.leader_epoch)
                );
            }
        }
        assert_eq!(*log.producer_state(), self.digest(end));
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
        let range = range.start.max(log.log_start_offset().0)..range.end;
        if !self.is_compacted {
            return range.collect();
        }
        let flushed = self.records.iter().zip(0..log.flushed_offset().0);
        let latest: FxHashMap<u8, i64> = flushed.map(|(record, at)| (record.key, at)).collect();
        let is_required = |&offset: &i64| {
            let record = &self.records[offset as usize];
            let is_latest = latest.get(&record.key).is_none_or(|&at| at <= offset);
            is_latest && record.value.is_some() && !record.is_excused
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
        let range = log.log_start_offset().0..log.log_end_offset().0;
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
        found: Option<TimestampAndOffset>,
    ) {
        if let Some(found) = found {
            assert!(range.contains(&found.offset.0) && found.timestamp >= Timestamp(timestamp));
            assert_eq!(
                found.timestamp,
                Timestamp(self.records[found.offset.0 as usize].timestamp)
            );
        }
        let passed = range.start..found.map_or(range.end, |found| found.offset.0);
        for offset in self.required(log, passed) {
            let missed = self.records[offset as usize].timestamp >= timestamp;
            assert!(!missed, "{found:?} misses {offset}");
        }
    }
}
