//! The records that an earlier run left in the topic, and how fast they are read.

use serde::Serialize;

use super::payload::DecodedValue;
use super::seen::Seen;

/// The highest record number accepted from an earlier run. It bounds what a corrupt number can allocate.
const MAX_RECORDS: u64 = 1 << 33;

pub struct Backlog {
    /// Where each partition ended when the run began.
    ends: Vec<i64>,
    seen: Vec<(u32, Seen)>,
    records: u64,
    duplicated: u64,
    last_us: u64,
}

#[derive(Debug, Serialize)]
pub struct DrainReport {
    pub records: u64,
    pub duplicated: u64,
    pub seconds: f64,
    pub bytes_per_s: f64,
}

impl Backlog {
    pub fn ending_at(ends: Vec<i64>) -> Self {
        Self {
            ends,
            seen: Vec::new(),
            records: 0,
            duplicated: 0,
            last_us: 0,
        }
    }

    pub fn holds(&self, partition: usize, offset: i64) -> bool {
        offset < self.ends[partition]
    }

    pub fn is_drained(&self, positions: &[i64]) -> bool {
        self.ends.iter().zip(positions).all(|(end, at)| at >= end)
    }

    /// Counts a backlog record. Returns `false` unless it is an intact record of an earlier run with the same
    /// record size.
    pub fn arrived(&mut self, decoded: DecodedValue, now_us: u64) -> bool {
        let DecodedValue::Earlier(run_id, stamp) = decoded else {
            return false;
        };
        if let Some(number) = stamp.number {
            if number > MAX_RECORDS {
                return false;
            }
            let index = self.seen.iter().rposition(|(id, _)| *id == run_id);
            let index = index.unwrap_or_else(|| {
                self.seen.push((run_id, Seen::default()));
                self.seen.len() - 1
            });
            self.duplicated += u64::from(!self.seen[index].1.insert(number));
        }
        self.records += 1;
        self.last_us = now_us;
        true
    }

    pub fn report(&self, record_bytes: usize) -> DrainReport {
        let seconds = self.last_us.max(1) as f64 / 1e6;
        DrainReport {
            records: self.records,
            duplicated: self.duplicated,
            seconds,
            bytes_per_s: self.records as f64 * record_bytes as f64 / seconds,
        }
    }
}
