//! What a log remembers of past cleaner passes: Kafka's cleaner offset checkpoint, and when tombstones may expire.

use std::ops::Range;

use ringlane_protocol::{Offset, Timestamp};
use ringlane_schema::storage as stored;

use crate::compaction::CleanerConfig;

/// Tombstones expire in this many steps per `delete.retention.ms`, which bounds the ranges that a log has to
/// remember.
const EXPIRY_STEPS: i64 = 32;

/// Offsets that hold tombstones, and the time at which the older records of their keys were gone.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TombstoneRange {
    pub from: Offset,
    pub to: Offset,
    pub since: Timestamp,
}

impl TombstoneRange {
    /// In place of a time: some older record may be left, and would bring its key back if its tombstone expired. No
    /// later tombstone expires either, so only a log's last range can be pinned.
    pub const PINNED: Timestamp = Timestamp::MAX;

    pub fn from_stored(stored: &stored::TombstonesT) -> Self {
        Self {
            from: Offset(stored.from),
            to: Offset(stored.to),
            since: Timestamp(stored.since_ms),
        }
    }

    pub fn to_stored(&self) -> stored::TombstonesT {
        stored::TombstonesT {
            from: self.from.0,
            to: self.to.0,
            since_ms: self.since.0,
        }
    }
}

/// What a finished cleaner pass did. It is a journal entry.
#[derive(Clone, Debug, PartialEq)]
pub struct CleanerResult {
    pub first_dirty_offset: Offset,
    /// The tombstones before this offset are gone.
    pub expired_before: Offset,
    /// The tombstones that the pass saw for the first time. The range is empty if there were none.
    pub(super) tombstones: TombstoneRange,
    /// If the log's latest range is no older than this, the new tombstones join it and both expire together.
    pub(super) joins_since: Timestamp,
}

impl CleanerResult {
    pub(crate) fn from_stored(stored: &stored::CompactionPassT) -> Self {
        Self {
            first_dirty_offset: Offset(stored.first_dirty_offset),
            expired_before: Offset(stored.expired_before),
            tombstones: TombstoneRange::from_stored(&stored.tombstones),
            joins_since: Timestamp(stored.joins_since_ms),
        }
    }

    pub(crate) fn to_stored(&self) -> stored::CompactionPassT {
        stored::CompactionPassT {
            first_dirty_offset: self.first_dirty_offset.0,
            expired_before: self.expired_before.0,
            tombstones: self.tombstones.to_stored(),
            joins_since_ms: self.joins_since.0,
        }
    }
}

#[derive(Default)]
pub(crate) struct CleanerCheckpoint {
    /// No two records before this offset have the same key, unless a batch could not be rewritten.
    first_dirty_offset: Offset,
    /// The ranges of the tombstones before the first dirty offset, oldest first.
    tombstones: Vec<TombstoneRange>,
}

impl CleanerCheckpoint {
    pub fn new(first_dirty_offset: Offset, tombstones: Vec<TombstoneRange>) -> Self {
        Self {
            first_dirty_offset,
            tombstones,
        }
    }

    pub fn first_dirty_offset(&self) -> Offset {
        self.first_dirty_offset
    }

    pub fn tombstones(&self) -> &[TombstoneRange] {
        &self.tombstones
    }

    pub fn pinned_tombstones(&self) -> Option<Range<Offset>> {
        let last = self.tombstones.last()?;
        (last.since == TombstoneRange::PINNED).then_some(last.from..last.to)
    }

    pub fn note(&mut self, pass: &CleanerResult) {
        self.first_dirty_offset = pass.first_dirty_offset;
        self.forget_before(pass.expired_before);
        let new = &pass.tombstones;
        match self.tombstones.last_mut() {
            _ if new.from == new.to => {}
            // The pass has mapped the pinned tombstones again.
            Some(last) if last.since == TombstoneRange::PINNED && new.from < last.to => {
                *last = new.clone()
            }
            Some(last) if last.since >= pass.joins_since => {
                (last.to, last.since) = (new.to, new.since.max(last.since))
            }
            _ => self.tombstones.push(new.clone()),
        }
    }

    pub fn truncate(&mut self, end_offset: Offset) {
        self.first_dirty_offset = self.first_dirty_offset.min(end_offset);
        self.tombstones.retain_mut(|range| {
            range.to = range.to.min(end_offset);
            range.from < range.to
        });
    }

    pub fn forget_before(&mut self, offset: Offset) {
        self.tombstones.retain(|range| range.to > offset);
    }
}

pub(super) fn start_of_step(time: Timestamp, config: CleanerConfig) -> Timestamp {
    let step_ms = (config.delete_retention_ms / EXPIRY_STEPS).max(1);
    time - time.0 % step_ms
}
