//! Makes queued changes durable. Whatever arrived during one commit goes out as the next, so the
//! disk's own latency is the batching window.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::StreamExt;

use super::append_times::RESOLUTION_MS;
use super::entry::{Append, Change, Entry, head_bytes};
use super::error::{halt, is_passing};
use super::journal::Commit;
use super::log::{BatchTime, Contents, Derived, Log};
use super::removal::Removal;
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use super::write_behind::WRITE_DEPTH;
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_runtime::{Signal, block_floor, now, timeout};

/// A larger write gains no throughput, and holds up the acknowledgements at its front.
const MAX_COMMIT_BYTES: u64 = 2 << 20;
const MAX_BULK_BYTES: u64 = 16 << 20;
/// More than the fields of any entry take.
const ENTRY_BYTES: u64 = 128;
/// Idleness after which the last commit is sealed.
const SEAL_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Queued<S> {
    pub log: Rc<Log<S>>,
    pub number: u64,
    pub change: Change,
    /// The log's end after the change.
    pub end_offset: i64,
    /// The segment that was appended to or sealed, or those that were removed.
    pub segments: Vec<SharedSegment>,
}

impl<S> Queued<S> {
    fn appended_bytes(&self) -> u64 {
        match &self.change {
            Change::Append(append) => append.positions.end - append.positions.start,
            _ => 0,
        }
    }

    fn inherited_bytes(&self) -> u64 {
        match &self.change {
            Change::Inherited(state) => state.len() as u64,
            _ => 0,
        }
    }

    /// A repair may replace many segments with another replica's, and a mix of the two is no valid log.
    /// Nor is a restarted log without the state that it keeps.
    fn goes_with(&self, next: &Self) -> bool {
        Rc::ptr_eq(&self.log, &next.log)
            && matches!(
                (&self.change, &next.change),
                (
                    Change::Replace(_),
                    Change::Replace(_) | Change::Truncate { .. }
                ) | (Change::Restart { .. }, Change::Inherited(_))
            )
    }
}

/// Whether acknowledged changes may be missing. While they may, the journal's end is never marked,
/// so every later recovery has the same doubt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubt {
    Held,
    Clearing,
    Cleared,
}

/// Changes in order. Each has a place, which counts from the store's opening.
pub(super) struct CommitQueue<S> {
    waiting: RefCell<VecDeque<Queued<S>>>,
    taken: Cell<u64>,
    committed: Cell<u64>,
    /// Since when changes have waited, with no commit ending.
    waiting_since: Cell<Option<Instant>>,
    is_sealed: Cell<bool>,
    is_closing: Cell<bool>,
    doubt: Cell<Doubt>,
    arrived: Signal,
    progressed: Signal,
}

impl<S> CommitQueue<S> {
    pub fn new(was_sealed: bool) -> Self {
        Self {
            waiting: RefCell::default(),
            taken: Cell::new(0),
            committed: Cell::new(0),
            waiting_since: Cell::new(None),
            is_sealed: Cell::new(false),
            is_closing: Cell::new(false),
            doubt: Cell::new(if was_sealed {
                Doubt::Cleared
            } else {
                Doubt::Held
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

    fn is_clearing(&self) -> bool {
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

    /// Extends the append at `place` by the log's latest, if it is still waiting and has room.
    pub fn merge(&self, place: u64, latest: &Append, contents: &Contents<S>) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        let queued = place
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
        // Replay gives all batches of an entry its one time.
        let step = |time: BatchTime| time.is_leaders.then(|| time.ms.div_euclid(RESOLUTION_MS));
        let fits = latest.positions.end - append.positions.start <= MAX_COMMIT_BYTES
            && step(append.time) == step(latest.time);
        if fits {
            append.positions.end = latest.positions.end;
            append.time.ms = append.time.ms.max(latest.time.ms);
            (*number, *end_offset) = (contents.change, contents.end_offset);
        }
        fits
    }

    pub async fn drained(&self) {
        let end = self.end();
        self.progressed
            .until(|| self.committed.get() >= end && !self.is_clearing())
            .await;
    }

    fn end(&self) -> u64 {
        self.taken.get() + self.waiting.borrow().len() as u64
    }

    fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    /// A write of its own is slower than the journal, but spares the disk a second copy. So smaller
    /// appends get one once they queue up.
    fn bulk_bytes(&self, usual: u64) -> u64 {
        let mut bytes = 0;
        let is_crowded = self.waiting.borrow().iter().any(|queued| {
            bytes += queued.appended_bytes();
            bytes > 2 * MAX_COMMIT_BYTES
        });
        if is_crowded { usual / 4 } else { usual }
    }

    /// The changes of the next commit.
    fn take(&self, most_journaled: u64, bulk_bytes: u64) -> Vec<Queued<S>> {
        let mut waiting = self.waiting.borrow_mut();
        let (mut journaled, mut bulk) = (0, 0);
        let fits = |queued: &&Queued<S>| {
            let bytes = queued.appended_bytes();
            *(if bytes >= bulk_bytes {
                &mut bulk
            } else {
                &mut journaled
            }) += bytes + ENTRY_BYTES;
            journaled += queued.inherited_bytes();
            journaled <= most_journaled && bulk <= MAX_BULK_BYTES
        };
        let mut count = waiting.iter().take_while(fits).count().max(1);
        while waiting
            .get(count)
            .is_some_and(|next| waiting[count - 1].goes_with(next))
        {
            count += 1;
        }
        self.taken.set(self.taken.get() + count as u64);
        waiting.drain(..count).collect()
    }
}

impl<S: Derived> Store<S> {
    /// Waits until everything is committed and sealed. Callers have stopped making changes.
    pub async fn close(&self) {
        let queue = &self.queue;
        queue.is_closing.set(true);
        queue.arrived.notify();
        queue
            .progressed
            .until(|| !queue.has_work() && queue.is_sealed.get())
            .await;
    }

    /// Since when changes have waited, with no commit ending.
    pub fn committing_since(&self) -> Option<Instant> {
        self.queue.waiting_since.get()
    }

    /// Waits until the last commit is sealed, as it is once after opening.
    pub(super) async fn until_sealed(&self) {
        self.queue
            .progressed
            .until(|| self.queue.is_sealed.get())
            .await;
    }

    pub(super) async fn commit_forever(self: Rc<Self>) {
        let queue = &self.queue;
        let most_journaled = MAX_COMMIT_BYTES.min(self.journal.file_bytes() / 2);
        loop {
            self.journal.seal().await;
            if queue.is_clearing() || (queue.is_empty() && !queue.is_in_doubt()) {
                self.journal.mark_end().await;
                queue.doubt.set(Doubt::Cleared);
            }
            queue.is_sealed.set(true);
            queue.progressed.notify();
            queue.arrived.until(|| queue.has_work()).await;
            queue.is_sealed.set(false);
            while !queue.is_empty() {
                let bulk_bytes = queue.bulk_bytes(self.limits.bulk_bytes);
                self.commit(queue.take(most_journaled, bulk_bytes), bulk_bytes)
                    .await;
                if queue.is_clearing() {
                    break;
                }
                timeout(
                    SEAL_AFTER,
                    queue
                        .arrived
                        .until(|| queue.has_work() || queue.is_closing.get()),
                )
                .await;
            }
        }
    }

    async fn commit(&self, mut changes: Vec<Queued<S>>, bulk_bytes: u64) {
        let started = now();
        let bulk = (changes.iter()).filter(|queued| queued.appended_bytes() >= bulk_bytes);
        let write = async |queued: &Queued<S>| match self
            .write_segment(&queued.log, &queued.segments[0])
            .await
        {
            Err(error) if !is_passing(&error) => halt(&error),
            // What did not reach the segment goes through the journal.
            _ => (),
        };
        futures::stream::iter(bulk)
            .for_each_concurrent(WRITE_DEPTH, write)
            .await;

        let commit = encode(&mut changes);
        if changes
            .iter()
            .any(|queued| queued.appended_bytes() + queued.inherited_bytes() > 0)
        {
            self.journal.until_room_beyond(&commit).await;
        }
        let bytes = self.journal.commit(commit).await;
        {
            let stats = &mut *self.stats.borrow_mut();
            stats.commits += 1;
            stats.flushes.record(now() - started);
            stats.journal_bytes += bytes;
        }
        changes.into_iter().for_each(|queued| self.complete(queued));
        self.queue.committed.set(self.queue.taken.get());
        (self.queue.waiting_since).set((!self.queue.is_empty()).then(now));
        self.queue.progressed.notify();
        self.flushed_changed.notify();
        self.evict_written();
    }

    fn complete(
        &self,
        Queued {
            log,
            number,
            change,
            end_offset,
            mut segments,
        }: Queued<S>,
    ) {
        let moves_end = matches!(change, Change::Append(_) | Change::Truncate { .. });
        // A later cut has given these offsets another meaning.
        if moves_end && number >= log.last_cut() {
            log.contents.borrow_mut().flushed_offset = end_offset;
            self.flushed.borrow_mut().push(log.clone());
        }
        if let Change::Truncate {
            kept: Some(kept), ..
        } = &change
            && kept.id == segments[0].borrow().info.id
        {
            // Its files now belong to the part that stays.
            self.release(&segments.remove(0));
        }
        match change {
            Change::Create { .. }
            | Change::Compacted(_)
            | Change::Dated { .. }
            | Change::Inherited(_)
            | Change::Recopied { .. } => {}
            Change::Append(append) => {
                segments[0].borrow_mut().committed = append.positions.end;
                self.consider_writing(&log, &segments[0]);
            }
            Change::Roll => self.consider_writing(&log, &segments[0]),
            Change::Trim { .. }
            | Change::Truncate { .. }
            | Change::Restart { .. }
            | Change::Replace(_)
            | Change::Delete => {
                self.remove(Removal {
                    log,
                    segments,
                    ends_log: change == Change::Delete,
                });
            }
        }
    }
}

fn encode<S>(changes: &mut [Queued<S>]) -> Commit {
    let mut bytes = changes.len() * ENTRY_BYTES as usize;
    for queued in changes.iter_mut() {
        if let Change::Append(append) = &mut queued.change {
            let segment = queued.segments[0].borrow();
            append.written = segment.written.min(block_floor(append.positions.end));
            let heads = written_heads(&segment, append);
            append.heads_bytes = heads.map(|head| (head.end - head.start) as u32).sum();
            bytes += append.trailer_bytes();
        }
        bytes += queued.inherited_bytes() as usize;
    }
    let mut commit = Commit::with_capacity(bytes);
    let mut fields = Vec::with_capacity(ENTRY_BYTES as usize);
    for Queued {
        log,
        number,
        change,
        segments,
        ..
    } in changes.iter()
    {
        fields.clear();
        Entry {
            incarnation: log.name.incarnation,
            number: *number,
            change: change.clone(),
        }
        .encode(&mut fields);
        commit.push(&fields);
        if let Change::Append(append) = change {
            let segment = segments[0].borrow();
            for range in written_heads(&segment, append).chain([append.carried()]) {
                segment
                    .resident
                    .slices(range)
                    .for_each(|slice| commit.push(slice));
            }
        }
    }
    commit
}

/// Where the heads are of the append's batches that start in the segment's file.
fn written_heads<'a>(
    segment: &'a Segment,
    append: &Append,
) -> impl Iterator<Item = std::ops::Range<u64>> + use<'a> {
    let batches = &segment.resident.batches;
    let before =
        |position: u64| batches.partition_point(|batch| u64::from(batch.position) < position);
    let start = append.positions.start;
    let range = if append.written > start {
        before(start)..before(append.written)
    } else {
        0..0
    };
    batches.range(range).map(|batch| {
        let start = u64::from(batch.position);
        let header = segment.resident.to_vec(start..start + HEADER_BYTES as u64);
        let header = BatchHeader::parse(&header).expect("a segment holds checked batches");
        start..start + head_bytes(&header) as u64
    })
}
