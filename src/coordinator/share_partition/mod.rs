//! A share partition (KIP-932): one share group's in-flight records in one partition, as its leader keeps
//! them.
//!
//! The host adds the log's records in order, acquires available ones for members, and stores the
//! [`ShareSnapshot`]. Until the end of a delivery is stored, the record is not redelivered, dead-lettered or
//! followed by the next of its key. So a crash repeats only deliveries whose outcome no client was told
//! (test: `through_crashes_every_record_ends_accepted_or_dead_lettered_and_keys_keep_their_order`).
//!
//! A record is *settled* once it is in Kafka's Acknowledged or Archived state. Only unsettled records take
//! memory, however far apart they lie. The host's timestamps must not jump while the share partition exists.

mod locks;
mod offset_table;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

pub use locks::check_acknowledgements;
use locks::{Lock, LockId};
use offset_table::OffsetTable;
use ringlane_common::config::{BackoffMode, GroupSettings};
use ringlane_protocol::messages::SharePartitionCounts;
use ringlane_protocol::{Offset, Timestamp};
use rustc_hash::FxHashMap;
pub use snapshot::{ArchiveReason, ShareSnapshot};
use snapshot::{DeliveryState, Run};

/// A record's entry in a half-full table, and in one set, one lock and the map of keys.
const RECORD_BYTES: usize = 224;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RecordState {
    /// Waiting for an earlier record of the same key to be settled.
    Blocked,
    Available,
    Acquired(LockId),
    /// Its delivery failed, and it waits for that to be stored.
    Storing,
    /// Acknowledged or archived. It is removed once that is stored.
    Settled,
    /// Waiting for its redelivery backoff to end.
    Delayed,
    /// Waiting for its dead letter to be written.
    Archiving,
}

struct InFlightRecord {
    state: RecordState,
    delivery: DeliveryState,
    /// Its last delivery ended by a lock timeout or a closed session, so the record may be crashing
    /// consumers.
    was_abandoned: bool,
    /// A hash. Keys that collide are ordered together, which costs only speed.
    key: Option<u64>,
    next_of_key: Option<Offset>,
}

#[derive(Default)]
pub struct SharePartition {
    records: OffsetTable<InFlightRecord>,
    /// The next offset to add. It is in the first run of `restored`, or else not before `restored_end`.
    cursor: Offset,
    /// The runs of the loaded snapshot whose records have not been added yet, and that snapshot's next
    /// offset.
    restored: VecDeque<Run>,
    restored_end: Offset,
    last_of_key: FxHashMap<u64, Offset>,
    available: BTreeSet<Offset>,
    delayed: BTreeSet<(Timestamp, Offset)>,
    archiving: BTreeSet<Offset>,
    locks: BTreeMap<LockId, Lock>,
    locks_made: u32,
    locked: usize,
    /// A moving average of the time that consumers take for each record.
    us_per_record: i64,
    /// The records changed since the last snapshot was taken, and those in snapshots that are not yet
    /// committed.
    unstored: Vec<Offset>,
    in_store: Vec<Offset>,
    /// How many records have been archived after a rejection or at the delivery limit.
    dead: i64,
}

/// The redelivery delay after this many deliveries.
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

    /// The next offset that the host must read from the log and add.
    pub fn cursor(&self) -> Offset {
        self.cursor
    }

    pub fn start_offset(&self) -> Offset {
        self.records.first_offset().unwrap_or(self.cursor)
    }

    /// Whether some unsettled records of the loaded snapshot have yet to be added.
    pub fn is_restoring(&self) -> bool {
        !self.restored.is_empty()
    }

    /// How many records are in memory.
    pub fn tracked(&self) -> usize {
        self.records.len()
    }

    pub fn held_bytes(&self) -> usize {
        RECORD_BYTES * self.records.len() + size_of::<Run>() * self.restored.len()
    }

    /// Adds the log's next record, with its key's hash if the group orders by key. Returns false if the
    /// record is already settled.
    pub fn add_record(
        &mut self,
        offset: Offset,
        key: Option<u64>,
        now_ms: Timestamp,
        settings: &GroupSettings,
    ) -> bool {
        self.skip_to(offset);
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
            Some(earlier) => self.record(earlier).next_of_key = Some(offset),
            None => self.schedule(offset, now_ms, settings),
        }
        true
    }

    /// Moves the cursor to `end`, past offsets that hold nothing to deliver.
    pub fn skip_to(&mut self, end: Offset) {
        while self.cursor < end {
            let Some(&run) = self.restored.front() else {
                return self.advance(end);
            };
            let skipped_end = run.end.min(end);
            self.advance(skipped_end);
            let skipped = (run.start.0..skipped_end.0).map(Offset);
            // A record that was being archived needs its dead letter even if the log no longer has it.
            for offset in skipped.filter(|_| run.delivery.archive_reason.is_some()) {
                self.track(offset, run.delivery, None, RecordState::Archiving);
                self.archiving.insert(offset);
            }
        }
    }

    /// `to` must not be past the end of the first restored run.
    fn advance(&mut self, to: Offset) {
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
        offset: Offset,
        delivery: DeliveryState,
        key: Option<u64>,
        state: RecordState,
    ) {
        let record = InFlightRecord {
            state,
            delivery,
            was_abandoned: false,
            key,
            next_of_key: None,
        };
        self.records.push(offset, record);
    }

    fn record(&mut self, offset: Offset) -> &mut InFlightRecord {
        self.records
            .get_mut(offset)
            .expect("every index names tracked records")
    }

    /// Makes a record Archiving, Delayed or Available, by its delivery state. No earlier record of its key
    /// may be unsettled.
    fn schedule(&mut self, offset: Offset, now_ms: Timestamp, settings: &GroupSettings) {
        let record = self.records.get_mut(offset).expect("it is tracked");
        let delivery = &mut record.delivery;
        // A due time from an earlier leader's clock may be far in the future, so cap it.
        delivery.due_ms =
            (delivery.due_ms).min(now_ms + backoff_ms(settings, delivery.delivery_count));
        record.state = if delivery.archive_reason.is_some() {
            self.archiving.insert(offset);
            RecordState::Archiving
        } else if delivery.due_ms > now_ms {
            self.delayed.insert((delivery.due_ms, offset));
            RecordState::Delayed
        } else {
            delivery.due_ms = Timestamp::ZERO;
            self.available.insert(offset);
            RecordState::Available
        };
    }

    /// The records that can be acquired, subject to `share.partition.max.record.locks`.
    pub fn available(&self) -> &BTreeSet<Offset> {
        &self.available
    }

    /// Settles the available records of a range that the log no longer holds.
    pub fn discard(&mut self, gone: Range<Offset>) {
        while let Some(&offset) = self.available.range(gone.clone()).next() {
            self.available.remove(&offset);
            self.settle(offset);
        }
    }

    fn settle(&mut self, offset: Offset) {
        self.record(offset).state = RecordState::Settled;
        self.unstored.push(offset);
    }

    /// The records that wait for their dead letters to be written, with their delivery counts.
    pub fn archiving(&self) -> impl Iterator<Item = (Offset, i16, ArchiveReason)> {
        self.archiving.iter().filter_map(|offset| {
            let delivery = self.records[offset].delivery;
            Some((*offset, delivery.delivery_count, delivery.archive_reason?))
        })
    }

    /// Archives a record whose dead letter has been written.
    pub fn archive(&mut self, offset: Offset) {
        if self.archiving.remove(&offset) {
            self.dead += 1;
            self.settle(offset);
        }
    }

    pub fn next_deadline_ms(&self) -> Option<Timestamp> {
        let lock = self.locks.keys().next().map(|lock| lock.expires_ms);
        let delay = self.delayed.first().map(|(due_ms, _)| *due_ms);
        lock.into_iter().chain(delay).min()
    }

    pub fn tick(&mut self, now_ms: Timestamp, settings: &GroupSettings) {
        self.expire_locks(now_ms, settings);
        while let Some(&(due_ms, offset)) = self.delayed.first()
            && due_ms <= now_ms
        {
            self.delayed.pop_first();
            self.schedule(offset, now_ms, settings);
        }
    }

    pub fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// Returns the state to store. Call `stored` once it is committed, or this again if the write may have
    /// failed.
    pub fn take_snapshot(&mut self) -> ShareSnapshot {
        self.in_store.append(&mut self.unstored);
        let mut snapshot = ShareSnapshot {
            next_offset: self.cursor.max(self.restored_end),
            runs: Vec::new(),
            dead: self.dead,
        };
        for (start, record) in self.records.iter() {
            if record.state != RecordState::Settled {
                snapshot.push(Run {
                    start,
                    end: start + 1,
                    delivery: record.delivery,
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

    /// Call when the last snapshot is committed. Unblocks the records whose changes it holds, and returns the
    /// offsets that were removed.
    pub fn stored(&mut self, now_ms: Timestamp, settings: &GroupSettings) -> Vec<Offset> {
        let mut changed = mem::take(&mut self.in_store);
        changed.retain(|&offset| {
            if self.record(offset).state != RecordState::Settled {
                self.schedule(offset, now_ms, settings);
                return false;
            }
            match self.records.remove(offset) {
                Some(InFlightRecord {
                    next_of_key: Some(next),
                    ..
                }) => self.schedule(next, now_ms, settings),
                Some(InFlightRecord { key: Some(key), .. }) => drop(self.last_of_key.remove(&key)),
                _ => {}
            }
            true
        });
        if self.records.is_empty() {
            self.last_of_key = FxHashMap::default();
        }
        changed
    }

    /// `readable` runs from the log start offset to the end of what the group may read.
    pub fn counts(&self, readable: Range<Offset>) -> SharePartitionCounts {
        let mut counts = SharePartitionCounts {
            depth: (readable.end - self.cursor.max(self.restored_end).max(readable.start)).max(0),
            in_flight: self.locked as i64,
            dead: self.dead,
            retrying: 0,
            dead_letters_waiting: 0,
        };
        let tracked = (self.records.iter()).map(|(at, it)| (it.state, it.delivery, at..at + 1));
        let not_yet_read =
            (self.restored.iter()).map(|it| (RecordState::Blocked, it.delivery, it.start..it.end));
        for (state, delivery, offsets) in tracked.chain(not_yet_read) {
            // A record deleted from the log is never redelivered, but it still counts while it is acquired or
            // needs a dead letter.
            let records = match matches!(state, RecordState::Acquired(_))
                || delivery.archive_reason.is_some()
            {
                true => offsets.end - offsets.start,
                false => (offsets.end - offsets.start.max(readable.start)).max(0),
            };
            match state {
                RecordState::Settled => continue,
                RecordState::Acquired(_) => {}
                _ if delivery.archive_reason.is_some() => counts.dead_letters_waiting += records,
                _ if delivery.delivery_count > 0 => counts.retrying += records,
                _ => {}
            }
            counts.depth += records;
        }
        counts
    }
}
