//! Owns the changes that wait for the committer, and the tasks that wait for them to become durable. Changes are
//! committed in the order in which they were queued.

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

/// A larger write gains no throughput, and holds up the acknowledgements at its front.
pub(super) const MAX_COMMIT_BYTES: u64 = 2 << 20;

const MAX_BULK_BYTES: u64 = 16 << 20;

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
    fn must_commit_with(&self, next: &Self) -> bool {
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

/// The queued changes, in order. Each has an index, which counts from the opening of the store.
pub(crate) struct CommitQueue<S> {
    waiting: RefCell<VecDeque<Queued<S>>>,
    taken: Cell<u64>,
    committed: Cell<u64>,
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
            taken: Cell::new(0),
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

    pub fn push(&self, queued: Queued<S>) -> u64 {
        self.waiting.borrow_mut().push_back(queued);
        self.waiting_since
            .update(|since| since.or_else(|| Some(now())));
        self.arrived.notify();
        self.end() - 1
    }

    /// Extends the queued append at `append_index` by the log's latest append. Returns false if it has been taken or
    /// has no room.
    pub fn merge(&self, append_index: u64, latest: &Append, contents: &Contents<S>) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        let queued = append_index
            .checked_sub(self.taken.get())
            .and_then(|index| waiting.get_mut(index as usize));
        let Some(Queued {
            change: Change::Append(append),
            number,
            end_offset,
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
        let end = self.end();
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
        self.committed.set(self.taken.get());
        self.waiting_since.set((!self.is_empty()).then(now));
        self.progressed.notify();
        self.flushed_changed.notify();
    }

    fn end(&self) -> u64 {
        self.taken.get() + self.waiting.borrow().len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    /// The size from which an append is written straight to its segment. That is slower than the journal, but writes
    /// the bytes once instead of twice, so the threshold drops when the queue is long.
    pub fn bulk_bytes(&self, usual: u64) -> u64 {
        let mut bytes = 0;
        let is_crowded = self.waiting.borrow().iter().any(|queued| {
            bytes += queued.appended_bytes();
            bytes > 2 * MAX_COMMIT_BYTES
        });
        if is_crowded { usual / 4 } else { usual }
    }

    /// Takes the changes for the next commit.
    pub fn take(&self, most_journaled: u64, bulk_bytes: u64) -> Vec<Queued<S>> {
        let mut waiting = self.waiting.borrow_mut();
        let (mut journaled, mut bulk) = (0, 0);
        let fits = |queued: &&Queued<S>| {
            let bytes = queued.appended_bytes();
            *(if bytes >= bulk_bytes {
                &mut bulk
            } else {
                &mut journaled
            }) += bytes + ENTRY_BYTES;
            journaled += queued.snapshot_bytes();
            journaled <= most_journaled && bulk <= MAX_BULK_BYTES
        };
        let mut count = waiting.iter().take_while(fits).count().max(1);
        while waiting
            .get(count)
            .is_some_and(|next| waiting[count - 1].must_commit_with(next))
        {
            count += 1;
        }
        self.taken.set(self.taken.get() + count as u64);
        waiting.drain(..count).collect()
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
        self.commit_queue().push(Queued {
            log: log.clone(),
            number,
            change,
            end_offset: contents.log_end_offset(),
            segments,
        });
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
