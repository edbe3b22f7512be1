//! A queue: one share group's progress through one partition, as its leader keeps it.
//!
//! The host shows it the log's records in order, hands out those that are ready, and stores its
//! [`Window`]. A record whose delivery has ended goes nowhere until that is stored: it is neither
//! delivered again, nor dead-lettered, nor followed by the next of its key. So a crash repeats only
//! deliveries whose outcome nobody was told of.
//!
//! Only unsettled records take memory, however far apart they lie. Times are in milliseconds since
//! 1970, on a clock that does not jump while the queue lives.

mod locks;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use locks::check_acknowledgements;
pub use window::{Doom, Window};

use locks::{Lock, LockId};
use ringlane_common::config::{BackoffMode, GroupSettings};
use ringlane_protocol::messages::QueueCounts;
use window::{Mark, Run};

/// An entry in a tree that is half full, with its place in one set, one lock and the map of keys.
const ENTRY_BYTES: usize = 224;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Behind an earlier record of its key.
    Blocked,
    Ready,
    Out(LockId),
    /// Its delivery has ended, and it moves on once that is stored.
    Storing,
    /// As `Storing`, but it is then forgotten.
    Settled,
    Delayed,
    Doomed,
}

struct Entry {
    phase: Phase,
    mark: Mark,
    /// Its last holder vanished or fell silent, perhaps because of it.
    was_abandoned: bool,
    /// A hash. Keys that collide are ordered together, which costs only speed.
    key: Option<u64>,
    next_of_key: Option<i64>,
}

#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<i64, Entry>,
    /// The next offset to be shown. It is in the first of `remembered`, or else not before `horizon`.
    cursor: i64,
    /// The part of the loaded window that has not been shown yet, and that window's end.
    remembered: VecDeque<Run>,
    horizon: i64,
    last_of_key: FxHashMap<u64, i64>,
    ready: BTreeSet<i64>,
    delayed: BTreeSet<(i64, i64)>,
    doomed: BTreeSet<i64>,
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
fn backoff_ms(settings: &GroupSettings, deliveries: i16) -> i64 {
    let first = i64::from(settings.share_release_backoff_ms);
    match settings.share_release_backoff_mode {
        BackoffMode::Off => 0,
        BackoffMode::Fixed => first,
        BackoffMode::Exponential => (first << (deliveries - 1).clamp(0, 31))
            .min(settings.share_release_backoff_max_ms.into()),
    }
}

impl Queue {
    pub fn new(window: Window) -> Self {
        Self {
            cursor: window.start_offset(),
            horizon: window.next_offset,
            dead: window.dead,
            remembered: window.runs.into(),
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
        !self.remembered.is_empty()
    }

    /// The unsettled records that it has been shown.
    pub fn tracked(&self) -> usize {
        self.entries.len()
    }

    pub fn held_bytes(&self) -> usize {
        ENTRY_BYTES * self.entries.len() + size_of::<Run>() * self.remembered.len()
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
        let mark = self
            .remembered
            .front()
            .map_or(Mark::default(), |run| run.mark);
        self.advance(offset + 1);
        self.track(offset, mark, key, Phase::Blocked);
        match key.and_then(|key| self.last_of_key.insert(key, offset)) {
            Some(earlier) => self.entry(earlier).next_of_key = Some(offset),
            None => self.place(offset, now_ms, settings),
        }
        true
    }

    /// Tells it that there is nothing to deliver between the cursor and `end`.
    pub fn pass(&mut self, end: i64) {
        while self.cursor < end {
            let Some(&run) = self.remembered.front() else {
                return self.advance(end);
            };
            let passed = run.start..run.end.min(end);
            self.advance(passed.end);
            // A dead letter is owed even for a record that is gone.
            for offset in passed.filter(|_| run.mark.doom.is_some()) {
                self.track(offset, run.mark, None, Phase::Doomed);
                self.doomed.insert(offset);
            }
        }
    }

    /// `to` is not past the end of the first remembered run.
    fn advance(&mut self, to: i64) {
        self.remembered.pop_front_if(|run| run.end <= to);
        self.cursor = match self.remembered.front_mut() {
            Some(run) => {
                run.start = run.start.max(to);
                run.start
            }
            None => self.horizon.max(to),
        };
    }

    fn track(&mut self, offset: i64, mark: Mark, key: Option<u64>, phase: Phase) {
        let entry = Entry {
            phase,
            mark,
            was_abandoned: false,
            key,
            next_of_key: None,
        };
        self.entries.insert(offset, entry);
    }

    fn entry(&mut self, offset: i64) -> &mut Entry {
        self.entries
            .get_mut(&offset)
            .expect("every index names tracked records")
    }

    /// For a record that nothing holds back but its own mark.
    fn place(&mut self, offset: i64, now_ms: i64, settings: &GroupSettings) {
        let entry = self.entries.get_mut(&offset).expect("it is tracked");
        let mark = &mut entry.mark;
        // A time from an earlier leader's clock may be far off.
        mark.due_ms = (mark.due_ms).min(now_ms + backoff_ms(settings, mark.deliveries));
        entry.phase = if mark.doom.is_some() {
            self.doomed.insert(offset);
            Phase::Doomed
        } else if mark.due_ms > now_ms {
            self.delayed.insert((mark.due_ms, offset));
            Phase::Delayed
        } else {
            mark.due_ms = 0;
            self.ready.insert(offset);
            Phase::Ready
        };
    }

    /// The records that may be delivered, were there locks for them.
    pub fn ready(&self) -> &BTreeSet<i64> {
        &self.ready
    }

    /// Settles the ready records of a range that the log no longer holds.
    pub fn discard(&mut self, gone: Range<i64>) {
        while let Some(&offset) = self.ready.range(gone.clone()).next() {
            self.ready.remove(&offset);
            self.settle(offset);
        }
    }

    fn settle(&mut self, offset: i64) {
        self.entry(offset).phase = Phase::Settled;
        self.unstored.push(offset);
    }

    /// The records that wait for their dead letters, each with its deliveries.
    pub fn doomed(&self) -> impl Iterator<Item = (i64, i16, Doom)> {
        self.doomed.iter().filter_map(|offset| {
            let mark = self.entries[offset].mark;
            Some((*offset, mark.deliveries, mark.doom?))
        })
    }

    /// Gives up a doomed record, whose dead letter is written.
    pub fn bury(&mut self, offset: i64) {
        if self.doomed.remove(&offset) {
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
    pub fn take_window(&mut self) -> Window {
        self.in_store.append(&mut self.unstored);
        let mut window = Window {
            next_offset: self.cursor.max(self.horizon),
            runs: Vec::new(),
            dead: self.dead,
        };
        for (&start, entry) in &self.entries {
            if entry.phase != Phase::Settled {
                window.push(Run {
                    start,
                    end: start + 1,
                    mark: entry.mark,
                });
            }
        }
        self.remembered.iter().for_each(|run| window.push(*run));
        let next_offset = window.next_offset;
        let is_new = |run: &mut Run| run.end == next_offset && run.mark == Mark::default();
        if let Some(new) = window.runs.pop_if(is_new) {
            window.next_offset = new.start;
        }
        window
    }

    /// Lets the records move on whose changes are in the last window. Returns those that are gone.
    pub fn stored(&mut self, now_ms: i64, settings: &GroupSettings) -> Vec<i64> {
        let mut changed = mem::take(&mut self.in_store);
        changed.retain(|&offset| {
            if self.entry(offset).phase != Phase::Settled {
                self.place(offset, now_ms, settings);
                return false;
            }
            match self.entries.remove(&offset) {
                Some(Entry {
                    next_of_key: Some(next),
                    ..
                }) => self.place(next, now_ms, settings),
                Some(Entry { key: Some(key), .. }) => drop(self.last_of_key.remove(&key)),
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
            depth: (readable.end - self.cursor.max(self.horizon).max(readable.start)).max(0),
            in_flight: self.locked as i64,
            dead: self.dead,
            retrying: 0,
            dying: 0,
        };
        let tracked = (self.entries.iter()).map(|(&at, it)| (it.phase, it.mark, at..at + 1));
        let unshown =
            (self.remembered.iter()).map(|it| (Phase::Blocked, it.mark, it.start..it.end));
        for (phase, mark, offsets) in tracked.chain(unshown) {
            // A deleted record is never delivered again, but it can be acknowledged or owe a dead letter.
            let records = match matches!(phase, Phase::Out(_)) || mark.doom.is_some() {
                true => offsets.end - offsets.start,
                false => (offsets.end - offsets.start.max(readable.start)).max(0),
            };
            match phase {
                Phase::Settled => continue,
                Phase::Out(_) => {}
                _ if mark.doom.is_some() => counts.dying += records,
                _ if mark.deliveries > 0 => counts.retrying += records,
                _ => {}
            }
            counts.depth += records;
        }
        counts
    }
}
