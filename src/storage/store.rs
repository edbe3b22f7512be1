//! A shard's logs, and the changes that can be made to them.
//!
//! Every change shows in memory at once, and is queued for the committer. It is durable when
//! [`Store::settled`] returns or, for an append, when the log's flushed offset passes it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::aborts::Recalled;
use super::cache::Cache;
use super::committer::{CommitQueue, Queued};
use super::entry::{Append, Change};
use super::files::Files;
use super::journal::{Geometry, Journal};
use super::log::{BatchTime, Contents, Derived, Log, LogName};
use super::orphans::Orphans;
use super::removal::Removal;
use super::retention::is_far_later;
use super::segment::SharedSegment;
use super::space::{RESERVE_BYTES, Space};
use ringlane_common::metrics::Latencies;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::{BLOCK, Gate, Signal, wall_ms};

/// A log's directory, and the padding of a segment and of its index.
const CLAIM_PER_LOG: u64 = 3 * BLOCK as u64;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache_bytes: usize,
    pub journal: Geometry,
    pub open_files: usize,
    /// An append this large goes straight to its segment, and the journal records only its extent.
    pub bulk_bytes: u64,
}

impl Limits {
    /// Replay holds up to a journal's worth in memory, so the journal is no larger than the cache.
    pub fn new(cache_bytes: usize, open_files: usize) -> Self {
        let journal_bytes = cache_bytes.min(256 << 20) as u64;
        let file_bytes = (journal_bytes / 4)
            .next_power_of_two()
            .clamp(256 << 10, 4 << 20);
        let journal = Geometry {
            file_bytes,
            max_files: (journal_bytes / file_bytes).max(2),
        };
        Self {
            cache_bytes,
            journal,
            open_files,
            bulk_bytes: 256 << 10,
        }
    }
}

/// When a log starts a new segment.
#[derive(Clone, Copy, Debug)]
pub struct RollRule {
    pub segment_bytes: u64,
    pub segment_ms: i64,
}

/// Totals since the store was opened, and present levels.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreStats {
    pub flushes: Latencies,
    pub commits: u64,
    pub journal_bytes: u64,
    pub segment_bytes: u64,
    pub read_bytes: u64,
    pub checkpoints: u64,
    pub compactions: u64,
    pub cache_bytes: u64,
    pub unwritten_bytes: u64,
    pub open_files: u64,
    pub scrubbed_bytes: u64,
    /// When the scrubber last ended a pass, or else when it began its first.
    pub scrub_finished_ms: Option<i64>,
}

pub struct Store<S> {
    pub(super) directory: PathBuf,
    pub(super) limits: Limits,
    pub(super) files: Files,
    pub(super) journal: Journal,
    /// By incarnation.
    pub(super) logs: RefCell<FxHashMap<u64, Rc<Log<S>>>>,
    pub(super) next_change: Cell<u64>,
    pub(super) queue: CommitQueue<S>,
    /// Logs whose flushed offset has moved, for [`Self::next_flushed`].
    pub(super) flushed: RefCell<Vec<Rc<Log<S>>>>,
    pub(super) flushed_changed: Signal,
    pub(super) cache: RefCell<Cache<S>>,
    pub(super) room_freed: Signal,
    pub(super) due_writes: RefCell<Vec<(Rc<Log<S>>, SharedSegment)>>,
    pub(super) writes_due: Signal,
    /// Bytes of write-behind that are at the disk.
    pub(super) behind_bytes: Cell<u64>,
    pub(super) behind_ended: Signal,
    pub(super) removals: RefCell<VecDeque<Removal<S>>>,
    pub(super) removals_due: Signal,
    pub(super) compacting: Gate,
    pub(super) checkpointing: Gate,
    pub(super) orphans: RefCell<Orphans>,
    pub(super) recalled: Recalled,
    pub(super) space: Space,
    pub(super) checkpoint_bytes: Cell<u64>,
    pub(super) stats: RefCell<StoreStats>,
}

impl<S: Derived> Store<S> {
    pub fn logs(&self) -> Vec<Rc<Log<S>>> {
        self.logs.borrow().values().cloned().collect()
    }

    pub fn create(&self, key: TopicIdPartition, slot: u32) -> Rc<Log<S>> {
        let name = LogName {
            key,
            slot,
            incarnation: fastrand::u64(..),
        };
        let number = self.take_number();
        let log = Rc::new(Log::new(name, Contents::new(number)));
        self.logs.borrow_mut().insert(name.incarnation, log.clone());
        self.enqueue(&log, number, Change::Create { key, slot }, Vec::new());
        log
    }

    /// Copies in a batch whose base offset is the log's end. Callers first check that there is room
    /// in memory and on disk.
    ///
    /// `append_ms` is when the leader appended it, if that is known. Giving one takes format 2.
    pub fn append(&self, log: &Rc<Log<S>>, batch: &Batch, rule: RollRule, append_ms: Option<i64>) {
        let (header, now_ms) = (&batch.header, append_ms.unwrap_or_else(wall_ms));
        let time = BatchTime {
            ms: now_ms,
            is_leaders: append_ms.is_some(),
        };
        assert!(log.contents.borrow().is_continued_by(header));
        let is_full = {
            let contents = log.contents.borrow();
            let active = contents.active().borrow();
            active.info.bytes + header.size as u64 > rule.segment_bytes
                || now_ms.saturating_sub(active.info.first_append_ms) > rule.segment_ms
                || is_far_later(&active.info, header, rule.segment_ms)
                || !active.can_address(header)
        };
        if is_full {
            self.roll(log);
        }

        let contents = &mut *log.contents.borrow_mut();
        let segment = contents.active().clone();
        let start = segment.borrow().info.bytes;
        let allocated = |end, bytes| self.cache.borrow_mut().add(log, &segment, end, bytes);
        segment
            .borrow_mut()
            .resident
            .push(&[&header.to_bytes(), &batch.body], allocated);
        contents.note_batch(header, &batch.body, time);
        contents.change = self.take_number();
        self.note_unwritten(header.size);

        let positions = start..start + header.size as u64;
        let append = Append {
            positions,
            written: 0,
            heads_bytes: 0,
            time,
        };
        let merged = contents
            .open_append
            .is_some_and(|place| self.queue.merge(place, &append, contents));
        if !merged {
            contents.open_append = Some(self.queue.push(Queued {
                log: log.clone(),
                number: contents.change,
                change: Change::Append(append),
                end_offset: contents.end_offset,
                segments: vec![segment],
            }));
        }
    }

    /// Gives `time_ms` to the records whose append time is unknown, and says whether there were any.
    /// The leader had appended them all by then. It takes format 2.
    pub fn date_unknown(&self, log: &Rc<Log<S>>, time_ms: i64) -> bool {
        let is_due = log.contents.borrow().append_times.has_unknown() && self.is_serving(log);
        if is_due {
            log.contents.borrow_mut().append_times.date_unknown(time_ms);
            self.enqueue(
                log,
                self.take_number(),
                Change::Dated { time_ms },
                Vec::new(),
            );
        }
        is_due
    }

    /// Starts a new segment, unless the last is empty.
    pub fn roll(&self, log: &Rc<Log<S>>) {
        if log.contents.borrow().active().borrow().info.bytes > 0 {
            let number = self.take_number();
            let sealed = log.contents.borrow_mut().roll(number);
            self.cache.borrow_mut().add(log, &sealed, u64::MAX, BLOCK);
            self.space.take(BLOCK as u64);
            self.enqueue(log, number, Change::Roll, vec![sealed]);
        }
    }

    /// Deletes the records before `start_offset`, which is at most the flushed offset.
    pub fn trim(&self, log: &Rc<Log<S>>, start_offset: i64) {
        assert!(start_offset <= log.flushed_offset());
        if start_offset > log.start_offset() {
            if start_offset == log.end_offset() {
                self.roll(log);
            }
            let removed = log.contents.borrow_mut().trim(start_offset);
            self.enqueue(
                log,
                self.take_number(),
                Change::Trim { start_offset },
                removed,
            );
        }
    }

    /// The log must not be changed afterwards.
    pub fn delete(&self, log: &Rc<Log<S>>) {
        self.logs.borrow_mut().remove(&log.name.incarnation);
        let mut segments = Vec::from(log.contents.borrow().segments.clone());
        segments.append(&mut log.contents.borrow_mut().drafts);
        self.enqueue(log, self.take_number(), Change::Delete, segments);
    }

    /// False if recovery could have taken a damaged last commit for a torn one, so that logs may
    /// lack records that they acknowledged. It stays so, over restarts, until [`Self::clear_doubt`].
    pub fn was_sealed(&self) -> bool {
        !self.queue.is_in_doubt()
    }

    /// For when the logs have been compared with other replicas.
    pub fn clear_doubt(&self) {
        self.queue.clear_doubt();
    }

    /// Waits until every change made so far is durable.
    pub async fn settled(&self) {
        self.queue.drained().await;
    }

    /// Waits for appends or truncations to become durable, and returns their logs.
    pub async fn next_flushed(&self) -> Vec<Rc<Log<S>>> {
        self.flushed_changed
            .until_some(|| Some(self.flushed.take()).filter(|logs| !logs.is_empty()))
            .await
    }

    /// Whether memory allows another append.
    pub fn has_room(&self) -> bool {
        self.cache.borrow().has_room()
    }

    pub async fn until_room(&self) {
        self.writes_due.notify();
        self.room_freed.until(|| self.has_room()).await;
    }

    pub fn disk(&self) -> &dyn ringlane_runtime::Disk {
        &*self.files.disk
    }

    /// The bytes that producers may still add to the disk. Negative once it counts as full.
    pub fn spare_bytes(&self) -> i64 {
        self.space.spare(&*self.files.disk, || {
            let logs = self.logs.borrow().len() as u64;
            let checkpoint = 2 * self.checkpoint_bytes.get().max(logs * BLOCK as u64);
            self.stats.borrow().unwritten_bytes + checkpoint + logs * CLAIM_PER_LOG
        })
    }

    /// As [`Self::spare_bytes`], for offset commits and transactions' records, which go on longest.
    pub fn spare_bytes_for_own_records(&self) -> i64 {
        self.spare_bytes() + self.space.reserve_for_own_records()
    }

    /// As [`Self::spare_bytes`], for compaction and repairs, which go on for longer.
    pub fn spare_bytes_with_reserve(&self) -> i64 {
        self.spare_bytes() + RESERVE_BYTES / 2
    }

    pub fn stats(&self) -> StoreStats {
        StoreStats {
            cache_bytes: self.cache.borrow().used() as u64,
            open_files: self.files.open_count() as u64,
            ..*self.stats.borrow()
        }
    }

    /// False once the log is deleted.
    pub(super) fn holds(&self, log: &Log<S>) -> bool {
        self.logs.borrow().contains_key(&log.name.incarnation)
    }

    pub(super) fn is_serving(&self, log: &Log<S>) -> bool {
        self.holds(log) && log.damage().is_none()
    }

    pub(super) fn note_unwritten(&self, bytes: usize) {
        self.space.take(bytes as u64);
        self.stats.borrow_mut().unwritten_bytes += bytes as u64;
    }

    pub(super) fn take_number(&self) -> u64 {
        self.next_change.replace(self.next_change.get() + 1)
    }

    pub(super) fn enqueue(
        &self,
        log: &Rc<Log<S>>,
        number: u64,
        change: Change,
        segments: Vec<SharedSegment>,
    ) {
        let contents = &mut *log.contents.borrow_mut();
        contents.change = number;
        contents.open_append = None;
        self.queue.push(Queued {
            log: log.clone(),
            number,
            change,
            end_offset: contents.end_offset,
            segments,
        });
    }
}
