//! The task that keeps indexes close behind their logs, so that it finds the aborted transactions still in memory. A
//! log that has no aborted transactions gets no index.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::Offset;
use ringlane_runtime::{Signal, sleep, yield_if_due};

use crate::error::ReadError;
use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::aborted_txns::AbortedTxnIndex;
use crate::store::Store;
use crate::txn_index::Window;

/// An active segment's index is extended after this many aborts, which fill most of a page.
const DUE_AFTER_ABORTS: u32 = 768;
/// It is also extended at the first abort after this many bytes, which bounds what a reader may have to scan.
const DUE_AFTER_BYTES: u64 = 1 << 20;
/// The store is not told when transactions become stable, so the task looks this often while a log is due. The pause
/// grows while nothing moves.
const PAUSES: Range<Duration> = Duration::from_millis(5)..Duration::from_millis(160);

/// How far one log is indexed. A restart forgets it.
#[derive(Default)]
pub(crate) struct IndexerProgress {
    /// Where the task goes on. Earlier segments are left to their first reader.
    offset: Option<Offset>,
    aborts_since_due: u32,
    /// The size of the active segment when the log was last due.
    bytes_when_due: u64,
}

impl IndexerProgress {
    pub fn truncate(&mut self, end_offset: Offset) {
        // The segment that is shortened may lose its last chunk.
        self.offset = self.offset.map(|it| it.min(end_offset - 1));
        self.bytes_when_due = 0;
    }
}

#[derive(Default)]
pub(super) struct DueLogs {
    /// By incarnation, the log end offsets at the first and the last time that the log became due.
    goals: RefCell<BTreeMap<u64, Range<Offset>>>,
    arrived: Signal,
}

impl<S: ProducerTracker> Store<S> {
    /// Call after an abort marker has been appended.
    pub(crate) fn note_abort(&self, log: &Log<S>) {
        let is_due = {
            let contents = &mut *log.contents_mut();
            let bytes = contents.active().borrow().info.bytes;
            let progress = &mut contents.indexer;
            if progress.offset.is_none() {
                let settled = contents.producer_state.settled_txns();
                progress.offset = settled.map(|it| it.aborts_known_from);
            }
            progress.aborts_since_due += 1;
            progress.aborts_since_due >= DUE_AFTER_ABORTS
                || bytes.saturating_sub(progress.bytes_when_due) >= DUE_AFTER_BYTES
        };
        if is_due {
            self.index_soon(log);
        }
    }

    /// Has the log indexed up to its present end, once its transactions up to there have ended.
    pub(crate) fn index_soon(&self, log: &Log<S>) {
        if !log.has_aborts() {
            return;
        }
        let contents = &mut *log.contents_mut();
        let (end_offset, bytes) = (
            contents.log_end_offset(),
            contents.active().borrow().info.bytes,
        );
        (
            contents.indexer.aborts_since_due,
            contents.indexer.bytes_when_due,
        ) = (0, bytes);
        let due = &self.txn_indexes().due;
        let mut goals = due.goals.borrow_mut();
        let goal = goals.entry(log.name().incarnation);
        goal.or_insert(end_offset..end_offset).end = end_offset;
        due.arrived.notify();
    }

    /// Gives a segment that compaction has just written its index, since no aborted record is left in it.
    pub(crate) async fn index_cleaned(
        &self,
        log: &Log<S>,
        generation: Generation,
        offsets: Range<Offset>,
    ) {
        if log.has_aborts() {
            let window = Window {
                generation,
                from: offsets.start,
                aborts: AbortedTxnIndex::new(Vec::new(), offsets.end),
            };
            let _building = self.txn_indexes().building.enter().await;
            self.store_window(log, &window, true).await;
        }
    }

    pub(crate) async fn index_txns_forever(self: Rc<Self>) {
        let (due, mut pause) = (&self.txn_indexes().due, PAUSES.start);
        loop {
            if due.goals.borrow().is_empty() {
                due.arrived.until(|| !due.goals.borrow().is_empty()).await;
                pause = PAUSES.start;
            }
            sleep(pause).await;
            pause = (2 * pause).min(PAUSES.end);
            let incarnations: Vec<u64> = due.goals.borrow().keys().copied().collect();
            for incarnation in incarnations {
                let goal = due.goals.borrow()[&incarnation].start;
                let reached = match self.log_table().get(incarnation) {
                    Some(log) => self.index_if_settled(&log, goal).await,
                    None => Some(Offset::MAX),
                };
                if let Some(reached) = reached {
                    let goals = &mut *due.goals.borrow_mut();
                    let last = goals
                        .remove(&incarnation)
                        .expect("only this task removes it")
                        .end;
                    goals.extend((last > reached).then_some((incarnation, last..last)));
                    pause = PAUSES.start;
                }
                yield_if_due().await;
            }
        }
    }

    /// Returns the offset up to which nothing is left to do, or `None` if the log has to wait.
    async fn index_if_settled(&self, log: &Log<S>, goal: Offset) -> Option<Offset> {
        let settled = log.producer_state().settled_txns()?;
        let (end_offset, from) = (log.flushed_offset(), log.contents().indexer.offset);
        let until = settled.until.min(end_offset);
        let from = from.unwrap_or(settled.aborts_known_from).min(until);
        // A scan may read to the log's end, so it waits until most of what it reads can be indexed.
        let is_scan_early = from < settled.aborts_known_from && until - from < end_offset - until;
        if until < goal.min(log.log_end_offset()) || is_scan_early {
            return None;
        }
        let is_at_end = until == log.log_end_offset();
        // After a failure, the next reader or the next time that the log is due makes up for it.
        if let Err(error) = self.index_range(log, from..until).await {
            tracing::debug!(%error, "aborted transactions are not indexed");
        }
        // A truncation may have left the goal past the end.
        Some(if is_at_end { until.max(goal) } else { until })
    }

    async fn index_range(&self, log: &Log<S>, mut offsets: Range<Offset>) -> Result<(), ReadError> {
        let generation = log.generation();
        loop {
            let building = self.txn_indexes().building.enter().await;
            if log.generation() != generation {
                return Err(ReadError::Gone);
            }
            offsets.start = offsets.start.max(log.log_start_offset());
            log.contents_mut().indexer.offset = Some(offsets.start);
            if offsets.start >= offsets.end.min(self.txn_index_limit(log)) || log.is_damaged() {
                return Ok(());
            }
            let segment = log.contents().segment_at(offsets.start).cloned();
            let segment = segment.expect("the offset is within the log");
            let from = self.txn_index_end(log, &segment).await?;
            if from <= offsets.start {
                let (window, _) = self.find_aborts(log, from).await?;
                if !self.store_window(log, &window, true).await {
                    return Ok(());
                }
            }
            let end = self.txn_index_end(log, &segment).await?;
            if end <= from && from <= offsets.start {
                return Ok(());
            }
            offsets.start = offsets
                .start
                .max(end.min(segment.borrow().info.next_offset));
            drop(building);
            // Readers that wait for a build get their turn.
            sleep(Duration::from_micros(100)).await;
        }
    }
}

impl<S: ProducerTracker> Log<S> {
    /// Whether any of the log's transactions may have been aborted.
    fn has_aborts(&self) -> bool {
        self.producer_state().settled_txns().is_some_and(|it| {
            it.aborts_in_memory > 0 || it.aborts_known_from > self.log_start_offset()
        })
    }
}
