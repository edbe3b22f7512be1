//! A share partition: one share group's progress through one partition, as its leader keeps it.
//!
//! The host shows it the log's records in order, hands out those that are ready, and stores its
//! [`ShareSnapshot`]. A record whose delivery has ended goes nowhere until that is stored: it is neither
//! delivered again, nor dead-lettered, nor followed by the next of its key. So a crash repeats only
//! deliveries whose outcome nobody was told of.
//!
//! Only unsettled records take memory, however far apart they lie. Times are in milliseconds since
//! 1970, on a clock that does not jump while the share partition lives.

mod locks;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use locks::check_acknowledgements;
pub use snapshot::{ArchiveReason, ShareSnapshot};

use locks::{Lock, LockId};
use ringlane_common::config::{BackoffMode, GroupSettings};
use ringlane_protocol::messages::QueueCounts;
use snapshot::{DeliveryState, Run};

/// An entry in a tree that is half full, with its place in one set, one lock and the map of keys.
const ENTRY_BYTES: usize = 224;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RecordState {
    /// Behind an earlier record of its key.
    Blocked,
    Available,
    Acquired(LockId),
    /// Its delivery has ended, and it moves on once that is stored.
    Storing,
    /// As `Storing`, but it is then forgotten.
    Settled,
    Delayed,
    Archiving,
}

struct InFlightRecord {
    phase: RecordState,
    delivery: DeliveryState,
    /// Its last holder vanished or fell silent, perhaps because of it.
    was_abandoned: bool,
    /// A hash. Keys that collide are ordered together, which costs only speed.
    key: Option<u64>,
    next_of_key: Option<i64>,
}

#[derive(Default)]
pub struct SharePartition {
    entries: BTreeMap<i64, InFlightRecord>,
    /// The next offset to be shown. It is in the first of `restored`, or else not before `restored_end`.
    cursor: i64,
    /// The part of the loaded window that has not been shown yet, and that window's end.
    restored: VecDeque<Run>,
    restored_end: i64,
    last_of_key: FxHashMap<u64, i64>,
    available: BTreeSet<i64>,
    delayed: BTreeSet<(i64, i64)>,
    archiving: BTreeSet<i64>,
    locks: BTreeMap<LockId, Lock>,
    locks_made: u32,
    locked: usize,
    /// How long consumers have lately taken for each record.
    pace_us: i64,
    /// Changed since the last window was taken, and changed before that.
    unstored: Vec<i64>,
    in_store: Vec<i64>,
    dead: i64,
}

/// The wait after this many deliveries.
fn backoff_ms(settings: &GroupSettings, delivery_count: i16) -> i64 {
    let first = i64::from(settings.share_release_backoff_ms);
    match settings.share_release_backoff_mode {
        BackoffMode::Off => 0,
        BackoffMode::Fixed => first,
        BackoffMode::Exponential => (first << (delivery_count - 1).clamp(0, 31))
            .min(settings.share_release_backoff_max_ms.into()),
    }
}

impl SharePartition {
    pub fn new(snapshot: ShareSnapshot) -> Self {
        Self {
            cursor: snapshot.start_offset(),
            restored_end: snapshot.next_offset,
            dead: snapshot.dead,
            restored: snapshot.runs.into(),
            ..Self::default()
        }
    }

    /// The next offset that it wants to be shown.
    pub fn cursor(&self) -> i64 {
        self.cursor
    }

    pub fn start_offset(&self) -> i64 {
        self.entries.keys().next().copied().unwrap_or(self.cursor)
    }

    /// Whether it has yet to be shown some of the records that were unsettled when it was stored.
    pub fn is_restoring(&self) -> bool {
        !self.restored.is_empty()
    }

    /// The unsettled records that it has been shown.
    pub fn tracked(&self) -> usize {
        self.entries.len()
    }

    pub fn held_bytes(&self) -> usize {
        ENTRY_BYTES * self.entries.len() + size_of::<Run>() * self.restored.len()
    }

    /// Shows it the next record, with its key if keys are ordered. False if that is settled already.
    pub fn admit(
        &mut self,
        offset: i64,
        key: Option<u64>,
        now_ms: i64,
        settings: &GroupSettings,
    ) -> bool {
        self.pass(offset);
        if offset < self.cursor {
            return false;
        }
        let delivery = self
            .restored
            .front()
            .map_or(DeliveryState::default(), |run| run.delivery);
        self.advance(offset + 1);
        self.track(offset, delivery, key, RecordState::Blocked);
        match key.and_then(|key| self.last_of_key.insert(key, offset)) {
            Some(earlier) => self.entry(earlier).next_of_key = Some(offset),
            None => self.place(offset, now_ms, settings),
        }
        true
    }

    /// Tells it that there is nothing to deliver between the cursor and `end`.
    pub fn pass(&mut self, end: i64) {
        while self.cursor < end {
            let Some(&run) = self.restored.front() else {
                return self.advance(end);
            };
            let passed = run.start..run.end.min(end);
            self.advance(passed.end);
            // A dead letter is owed even for a record that is gone.
            for offset in passed.filter(|_| run.delivery.archive_reason.is_some()) {
                self.track(offset, run.delivery, None, RecordState::Archiving);
                self.archiving.insert(offset);
            }
        }
    }

    /// `to` is not past the end of the first remembered run.
    fn advance(&mut self, to: i64) {
        self.restored.pop_front_if(|run| run.end <= to);
        self.cursor = match self.restored.front_mut() {
            Some(run) => {
                run.start = run.start.max(to);
                run.start
            }
            None => self.restored_end.max(to),
        };
    }

    fn track(
        &mut self,
        offset: i64,
        delivery: DeliveryState,
        key: Option<u64>,
        phase: RecordState,
    ) {
        let entry = InFlightRecord {
            phase,
            delivery,
            was_abandoned: false,
            key,
            next_of_key: None,
        };
        self.entries.insert(offset, entry);
    }

    fn entry(&mut self, offset: i64) -> &mut InFlightRecord {
        self.entries
            .get_mut(&offset)
            .expect("every index names tracked records")
    }

    /// For a record that nothing holds back but its own mark.
    fn place(&mut self, offset: i64, now_ms: i64, settings: &GroupSettings) {
        let entry = self.entries.get_mut(&offset).expect("it is tracked");
        let delivery = &mut entry.delivery;
        // A time from an earlier leader's clock may be far off.
        delivery.due_ms =
            (delivery.due_ms).min(now_ms + backoff_ms(settings, delivery.delivery_count));
        entry.phase = if delivery.archive_reason.is_some() {
            self.archiving.insert(offset);
            RecordState::Archiving
        } else if delivery.due_ms > now_ms {
            self.delayed.insert((delivery.due_ms, offset));
            RecordState::Delayed
        } else {
            delivery.due_ms = 0;
            self.available.insert(offset);
            RecordState::Available
        };
    }

    /// The records that may be delivered, were there locks for them.
    pub fn available(&self) -> &BTreeSet<i64> {
        &self.available
    }

    /// Settles the ready records of a range that the log no longer holds.
    pub fn discard(&mut self, gone: Range<i64>) {
        while let Some(&offset) = self.available.range(gone.clone()).next() {
            self.available.remove(&offset);
            self.settle(offset);
        }
    }

    fn settle(&mut self, offset: i64) {
        self.entry(offset).phase = RecordState::Settled;
        self.unstored.push(offset);
    }

    /// The records that wait for their dead letters, each with its deliveries.
    pub fn archiving(&self) -> impl Iterator<Item = (i64, i16, ArchiveReason)> {
        self.archiving.iter().filter_map(|offset| {
            let delivery = self.entries[offset].delivery;
            Some((*offset, delivery.delivery_count, delivery.archive_reason?))
        })
    }

    /// Gives up a archiving record, whose dead letter is written.
    pub fn archive(&mut self, offset: i64) {
        if self.archiving.remove(&offset) {
            self.dead += 1;
            self.settle(offset);
        }
    }

    pub fn next_deadline_ms(&self) -> Option<i64> {
        let lock = self.locks.keys().next().map(|lock| lock.expires_ms);
        let delay = self.delayed.first().map(|(due_ms, _)| *due_ms);
        lock.into_iter().chain(delay).min()
    }

    pub fn tick(&mut self, now_ms: i64, settings: &GroupSettings) {
        self.expire_locks(now_ms, settings);
        while let Some(&(due_ms, offset)) = self.delayed.first()
            && due_ms <= now_ms
        {
            self.delayed.pop_first();
            self.place(offset, now_ms, settings);
        }
    }

    pub fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// What to store. Call `stored` once it is committed, or this again if it may not be.
    pub fn take_snapshot(&mut self) -> ShareSnapshot {
        self.in_store.append(&mut self.unstored);
        let mut snapshot = ShareSnapshot {
            next_offset: self.cursor.max(self.restored_end),
            runs: Vec::new(),
            dead: self.dead,
        };
        for (&start, entry) in &self.entries {
            if entry.phase != RecordState::Settled {
                snapshot.push(Run {
                    start,
                    end: start + 1,
                    delivery: entry.delivery,
                });
            }
        }
        self.restored.iter().for_each(|run| snapshot.push(*run));
        let next_offset = snapshot.next_offset;
        let is_new =
            |run: &mut Run| run.end == next_offset && run.delivery == DeliveryState::default();
        if let Some(new) = snapshot.runs.pop_if(is_new) {
            snapshot.next_offset = new.start;
        }
        snapshot
    }

    /// Lets the records move on whose changes are in the last window. Returns those that are gone.
    pub fn stored(&mut self, now_ms: i64, settings: &GroupSettings) -> Vec<i64> {
        let mut changed = mem::take(&mut self.in_store);
        changed.retain(|&offset| {
            if self.entry(offset).phase != RecordState::Settled {
                self.place(offset, now_ms, settings);
                return false;
            }
            match self.entries.remove(&offset) {
                Some(InFlightRecord {
                    next_of_key: Some(next),
                    ..
                }) => self.place(next, now_ms, settings),
                Some(InFlightRecord { key: Some(key), .. }) => drop(self.last_of_key.remove(&key)),
                _ => {}
            }
            true
        });
        if self.entries.is_empty() {
            self.last_of_key = FxHashMap::default();
        }
        changed
    }

    /// `readable` runs from the log's start to where the records that the group may read end.
    pub fn counts(&self, readable: Range<i64>) -> QueueCounts {
        let mut counts = QueueCounts {
            depth: (readable.end - self.cursor.max(self.restored_end).max(readable.start)).max(0),
            in_flight: self.locked as i64,
            dead: self.dead,
            retrying: 0,
            dying: 0,
        };
        let tracked = (self.entries.iter()).map(|(&at, it)| (it.phase, it.delivery, at..at + 1));
        let unshown =
            (self.restored.iter()).map(|it| (RecordState::Blocked, it.delivery, it.start..it.end));
        for (phase, delivery, offsets) in tracked.chain(unshown) {
            // A deleted record is never delivered again, but it can be acknowledged or owe a dead letter.
            let records = match matches!(phase, RecordState::Acquired(_))
                || delivery.archive_reason.is_some()
            {
                true => offsets.end - offsets.start,
                false => (offsets.end - offsets.start.max(readable.start)).max(0),
            };
            match phase {
                RecordState::Settled => continue,
                RecordState::Acquired(_) => {}
                _ if delivery.archive_reason.is_some() => counts.dying += records,
                _ if delivery.delivery_count > 0 => counts.retrying += records,
                _ => {}
            }
            counts.depth += records;
        }
        counts
    }
}
