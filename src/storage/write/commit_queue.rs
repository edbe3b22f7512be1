//! Owns the changes that wait for the committer, and the tasks that wait for them to become durable. A log's changes
//! are committed in the order in which they were queued.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use ringlane_protocol::Offset;
use ringlane_runtime::{Signal, now};

use crate::journal::entry::{Append, Change};
use crate::log::Log;
use crate::log::append_times::RESOLUTION_MS;
use crate::log::contents::{BatchTime, Contents};
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::store::Store;
use crate::write::commit_plan::{Planner, RecentRate, Stage};

/// A larger write gains no throughput, and holds up the acknowledgements at its front.
pub(super) const MAX_COMMIT_BYTES: u64 = 2 << 20;

/// An upper bound on the size of an entry's fields.
pub(crate) const ENTRY_BYTES: u64 = 128;

pub(crate) struct Queued<S> {
    pub log: Rc<Log<S>>,
    pub number: u64,
    pub change: Change,
    /// The log end offset after the change.
    pub end_offset: Offset,
    /// The segment that was appended to or sealed, or those that were removed.
    pub segments: Vec<SharedSegment>,
    pub stage: Stage,
    /// Its place in the queue, which counts from the opening of the store.
    index: u64,
}

/// What the committer is to start. It has at least one of the two, unless a round is in flight.
pub(super) struct Work<S> {
    /// Segments to write, after which [`CommitQueue::on_round_ended`] is due.
    pub round: Vec<(Rc<Log<S>>, SharedSegment)>,
    /// Changes to commit, after which [`CommitQueue::on_committed`] is due.
    pub changes: Vec<Queued<S>>,
}

impl<S> Queued<S> {
    pub fn appended_bytes(&self) -> u64 {
        match &self.change {
            Change::Append(append) => append.positions.end - append.positions.start,
            _ => 0,
        }
    }

    pub fn snapshot_bytes(&self) -> u64 {
        match &self.change {
            Change::ProducerSnapshot(state) => state.len() as u64,
            _ => 0,
        }
    }

    /// Whether both changes must be in one commit. A repair may replace many segments with another replica's, and a
    /// crash must not leave a mix of the two. Nor may it leave a fully truncated log without its producer snapshot.
    /// Test: `a_repair_from_replicas_that_are_compacted_differently_brings_no_deleted_key_back`.
    pub fn must_commit_with(&self, next: &Self) -> bool {
        Rc::ptr_eq(&self.log, &next.log)
            && matches!(
                (&self.change, &next.change),
                (
                    Change::Replace(_),
                    Change::Replace(_) | Change::Truncate { .. }
                ) | (Change::TruncateFully { .. }, Change::ProducerSnapshot(_))
            )
    }
}

/// Whether acknowledged changes may be missing. While they may, the journal's end mark is not written, so every
/// later recovery is in doubt too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubt {
    Held,
    Clearing,
    Cleared,
}

/// The queued changes, in order.
pub(crate) struct CommitQueue<S> {
    waiting: RefCell<VecDeque<Queued<S>>>,
    next_index: Cell<u64>,
    /// Every change before this index is committed.
    committed: Cell<u64>,
    /// When the round that is in flight began.
    round_started: Cell<Option<Instant>>,
    rate: RefCell<RecentRate>,
    /// Since when changes have waited without any commit completing.
    waiting_since: Cell<Option<Instant>>,
    /// Logs whose flushed offset has moved, for [`Self::next_flushed`].
    flushed: RefCell<Vec<Rc<Log<S>>>>,
    flushed_changed: Signal,
    is_sealed: Cell<bool>,
    is_closing: Cell<bool>,
    doubt: Cell<Doubt>,
    arrived: Signal,
    progressed: Signal,
}

impl<S: ProducerTracker> CommitQueue<S> {
    pub fn new(is_in_doubt: bool) -> Self {
        Self {
            waiting: RefCell::default(),
            next_index: Cell::new(0),
            round_started: Cell::new(None),
            rate: RefCell::default(),
            committed: Cell::new(0),
            waiting_since: Cell::new(None),
            flushed: RefCell::default(),
            flushed_changed: Signal::default(),
            is_sealed: Cell::new(false),
            is_closing: Cell::new(false),
            doubt: Cell::new(if is_in_doubt {
                Doubt::Held
            } else {
                Doubt::Cleared
            }),
            arrived: Signal::default(),
            progressed: Signal::default(),
        }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt.get() == Doubt::Held
    }

    pub fn clear_doubt(&self) {
        if self.is_in_doubt() {
            self.doubt.set(Doubt::Clearing);
            self.arrived.notify();
        }
    }

    pub fn is_clearing(&self) -> bool {
        self.doubt.get() == Doubt::Clearing
    }

    fn has_work(&self) -> bool {
        !self.is_empty() || self.is_clearing()
    }

    /// Queues the latest change to `log`, and returns its index.
    pub fn push(
        &self,
        log: &Rc<Log<S>>,
        contents: &Contents<S>,
        change: Change,
        segments: Vec<SharedSegment>,
    ) -> u64 {
        let index = self.next_index.replace(self.next_index.get() + 1);
        self.waiting.borrow_mut().push_back(Queued {
            log: log.clone(),
            number: contents.change,
            change,
            end_offset: contents.log_end_offset(),
            segments,
            stage: Stage::Queued,
            index,
        });
        self.waiting_since
            .update(|since| since.or_else(|| Some(now())));
        self.arrived.notify();
        index
    }

    /// Extends the queued append at `append_index` by the log's latest append. Returns false if it is being written or
    /// has no room.
    pub fn merge(&self, append_index: u64, latest: &Append, contents: &Contents<S>) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        let position = waiting.binary_search_by_key(&append_index, |queued| queued.index);
        let queued = position.ok().map(|position| &mut waiting[position]);
        let Some(Queued {
            change: Change::Append(append),
            number,
            end_offset,
            stage: Stage::Queued,
            ..
        }) = queued
        else {
            return false;
        };
        // Replay gives all batches of an entry the same append time, so only appends close in time may merge.
        let step = |time: BatchTime| {
            time.is_from_leader
                .then(|| time.at.0.div_euclid(RESOLUTION_MS))
        };
        let fits = latest.positions.end - append.positions.start <= MAX_COMMIT_BYTES
            && step(append.time) == step(latest.time);
        if fits {
            append.positions.end = latest.positions.end;
            append.time.at = append.time.at.max(latest.time.at);
            (*number, *end_offset) = (contents.change, contents.log_end_offset());
        }
        fits
    }

    /// Waits until every change queued so far is committed, and any clearing of doubt is durable.
    pub async fn drained(&self) {
        let end = self.next_index.get();
        self.progressed
            .until(|| self.committed.get() >= end && !self.is_clearing())
            .await;
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        self.waiting_since.get()
    }

    pub async fn next_flushed(&self) -> Vec<Rc<Log<S>>> {
        self.flushed_changed
            .until_some(|| Some(self.flushed.take()).filter(|logs| !logs.is_empty()))
            .await
    }

    /// Waits until the last commit is sealed, as it is once after opening.
    pub async fn until_sealed(&self) {
        self.progressed.until(|| self.is_sealed.get()).await;
    }

    pub async fn close(&self) {
        self.is_closing.set(true);
        self.arrived.notify();
        self.progressed
            .until(|| !self.has_work() && self.is_sealed.get())
            .await;
    }

    /// For the committer, once it has sealed the journal: reports that, and waits for more to do.
    pub async fn idle_until_work(&self) {
        self.is_sealed.set(true);
        self.progressed.notify();
        self.arrived.until(|| self.has_work()).await;
        self.is_sealed.set(false);
    }

    pub async fn until_work_or_close(&self) {
        self.arrived
            .until(|| self.has_work() || self.is_closing.get())
            .await;
    }

    /// The journal's end mark is durable, so the next recovery will have no doubt.
    pub fn on_end_marked(&self) {
        self.doubt.set(Doubt::Cleared);
    }

    pub fn note_flushed(&self, log: Rc<Log<S>>) {
        self.flushed.borrow_mut().push(log);
    }

    /// Everything that has been taken is durable.
    pub fn on_committed(&self) {
        let first_waiting = self.waiting.borrow().front().map(|queued| queued.index);
        self.committed
            .set(first_waiting.unwrap_or(self.next_index.get()));
        self.waiting_since.set((!self.is_empty()).then(now));
        self.progressed.notify();
        self.flushed_changed.notify();
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    /// Takes the next work, which may be none while a round is in flight. No commit may be in flight.
    pub(super) fn take(&self, most_journaled: u64, bulk_bytes: u64) -> Work<S> {
        let waiting = &mut *self.waiting.borrow_mut();
        let (planner, mut round) = (
            Planner::new(
                waiting,
                most_journaled,
                bulk_bytes,
                self.rate.borrow_mut().is_busy(now()),
            ),
            Vec::new(),
        );
        if self.round_started.get().is_none() {
            for position in planner.round(waiting) {
                let queued = &mut waiting[position];
                queued.stage = Stage::InRound;
                round.push((queued.log.clone(), queued.segments[0].clone()));
            }
            self.round_started.set((!round.is_empty()).then(now));
        }
        let positions = planner.commit(waiting, self.round_started.get().is_some());
        let (mut changes, mut passed) = (Vec::with_capacity(positions.len()), Vec::new());
        let end = positions.last().map_or(0, |last| last + 1);
        for (position, queued) in waiting.drain(..end).enumerate() {
            match positions.get(changes.len()) == Some(&position) {
                true => changes.push(queued),
                false => passed.push(queued),
            }
        }
        (passed.into_iter().rev()).for_each(|queued| waiting.push_front(queued));
        (self.rate.borrow_mut()).add(changes.iter().map(Queued::appended_bytes).sum(), now());
        Work { round, changes }
    }

    pub fn on_round_ended(&self) {
        let started = self.round_started.take().expect("a round was in flight");
        for queued in &mut *self.waiting.borrow_mut() {
            if queued.stage == Stage::InRound {
                queued.stage = Stage::Written(started);
            }
        }
        self.arrived.notify();
    }

    /// Waits until [`Self::take`] may have more to give, after it has given no changes.
    pub async fn until_round_ends_or_change_arrives(&self) {
        assert!(self.round_started.get().is_some());
        let next_index = self.next_index.get();
        self.arrived
            .until(|| self.round_started.get().is_none() || self.next_index.get() != next_index)
            .await;
    }
}

impl<S: ProducerTracker> Store<S> {
    /// True if recovery could have taken a damaged last commit for a torn one, so that logs may lack records that
    /// they acknowledged. It stays true, across restarts, until [`Self::clear_doubt`]. Test:
    /// `doubt_outlasts_crashes_stops_and_changes_of_shards_until_it_is_cleared`.
    pub fn is_in_doubt(&self) -> bool {
        self.commit_queue().is_in_doubt()
    }

    /// Call once the logs have been compared with other replicas.
    pub fn clear_doubt(&self) {
        self.commit_queue().clear_doubt();
    }

    /// Waits until every change made so far is durable.
    pub async fn until_durable(&self) {
        self.commit_queue().drained().await;
    }

    /// Waits for appends or truncations to become durable, and returns their logs.
    pub async fn next_flushed(&self) -> Vec<Rc<Log<S>>> {
        self.commit_queue().next_flushed().await
    }

    pub(crate) fn enqueue(
        &self,
        log: &Rc<Log<S>>,
        number: u64,
        change: Change,
        segments: Vec<SharedSegment>,
    ) {
        let contents = &mut *log.contents_mut();
        contents.change = number;
        contents.open_append = None;
        self.commit_queue().push(log, contents, change, segments);
    }

    /// Waits until everything is committed and sealed. Callers have stopped making changes.
    pub async fn close(&self) {
        self.commit_queue().close().await;
    }

    /// Since when changes have waited without any commit completing. The health check uses it to detect a stuck
    /// disk.
    pub fn committing_since(&self) -> Option<Instant> {
        self.commit_queue().waiting_since()
    }
}
