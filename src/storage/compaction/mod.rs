//! The log cleaner: it removes the records that a later record of the same key has replaced.
//!
//! A pass finds the records that those from the first dirty offset on supersede. It then rewrites the segments, and
//! each new segment replaces old ones in one journal entry. Only after all of them does the first dirty offset move,
//! and only a tombstone before it can expire. So a crash at any step loses work, but no record, and brings no deleted
//! key back. Test:
//! `power_cuts_during_compaction_lose_no_latest_value_and_bring_no_key_back`.

pub(crate) mod checkpoint;
mod cleanable;
mod cleaned_segment;
mod filter;
mod key_filter;
mod keys;
mod offset_map;
mod reader;
mod recompress;
pub(crate) mod scratch;
mod sort;
mod spill;
mod superseded;
mod transactions;

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::{BatchError, HEADER_BYTES};
use ringlane_runtime::{BLOCK, Gate};

use crate::clock::wall_time;
use crate::compaction::checkpoint::{CleanerResult, TombstoneRange, start_of_step};
use crate::compaction::cleaned_segment::CleanedSegment;
use crate::compaction::filter::RecordFilter;
use crate::compaction::keys::KeyHasher;
use crate::compaction::reader::Batches;
use crate::compaction::scratch::ScratchError;
use crate::compaction::transactions::CleanedTransactions;
use crate::error::ReadError;
use crate::journal::entry::Change;
use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment_info::SegmentInfo;
use crate::store::Store;
use crate::write::new_segment::RewriteError;

/// One read or write delays a journal commit by no more than a bulk append does.
const MAX_IO_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct CleanerConfig {
    /// Neighbouring segments are merged up to this size.
    pub segment_bytes: u64,
    /// Segments are merged only if they were appended within this time, because retention waits for a segment's
    /// newest record.
    pub merge_within_ms: i64,
    pub delete_retention_ms: i64,
    /// No tombstone from this offset on expires, because a replica that missed it would keep its key for ever. Test:
    /// `a_tombstone_outlives_its_retention_until_every_replica_has_it`.
    pub tombstones_below: Offset,
    pub min_lag_ms: i64,
    pub max_lag_ms: i64,
    pub min_dirty_ratio: f64,
    /// If false, no tombstone or marker expires, and the minimum and maximum compaction lags never elapse.
    pub trusts_clock: bool,
    /// What to add to this node's clock, if it is known to be wrong.
    pub clock_error_ms: i64,
}

/// After any of these errors, the log still holds every record that it should.
#[derive(Debug, thiserror::Error)]
pub enum CompactError {
    #[error("the transaction at offset {0} has no marker")]
    Undecided(Offset),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("a batch cannot be read: {0}")]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Rewrite(#[from] RewriteError),
    #[error(transparent)]
    Scratch(#[from] ScratchError),
}

impl CompactError {
    fn is_log_changed(&self) -> bool {
        matches!(
            self,
            Self::Read(ReadError::Gone) | Self::Rewrite(RewriteError::LogChanged)
        )
    }
}

#[derive(Default)]
pub(crate) struct LogCleaner {
    /// Held during a pass, so that the store's passes share one memory budget.
    lock: Gate,
}

struct CleanerPass<'a, S> {
    store: &'a Store<S>,
    log: &'a Rc<Log<S>>,
    config: CleanerConfig,
    io_bytes: usize,
    /// The memory for the offset map, or for sorting.
    table_bytes: usize,
    hasher: KeyHasher,
    generation: Generation,
    /// No tombstone or marker from this offset on expires.
    expires_below: Offset,
    /// A batch has kept records that should go, because it would have grown too much without them.
    has_left_records: Cell<bool>,
}

impl<S: ProducerTracker> Store<S> {
    /// Runs one cleaner pass, if [`Log::compaction_priority`] calls for one, and returns its result. A store runs one
    /// pass at a time.
    ///
    /// No record at or after `last_stable_offset` is removed, or causes another to be. Besides `memory_bytes`, or
    /// 160 KiB if that is more, the pass holds one batch as read and as rewritten, and its codec's working memory. A
    /// rewritten batch takes at most about twice the size of the original and 1 MiB.
    pub async fn compact(
        &self,
        log: &Rc<Log<S>>,
        config: CleanerConfig,
        last_stable_offset: Offset,
        memory_bytes: usize,
    ) -> Result<Option<CleanerResult>, CompactError> {
        let _only_pass = self.cleaner().lock.enter().await;
        if !self.is_serving(log) {
            return Ok(None);
        } else if config.trusts_clock {
            self.roll_at_age(log, config.max_lag_ms, wall_time());
        }
        let io_bytes = (memory_bytes / 16).clamp(BLOCK, MAX_IO_BYTES);
        let pass = CleanerPass {
            store: self,
            log,
            config,
            io_bytes,
            table_bytes: memory_bytes.saturating_sub(4 * io_bytes),
            hasher: KeyHasher::random(),
            generation: log.generation(),
            expires_below: log.expires_below(config, wall_time()),
            has_left_records: Cell::new(false),
        };
        match pass.run(last_stable_offset).await {
            // The log was deleted or truncated during the pass. The next pass starts from what is left.
            Err(error) if error.is_log_changed() => Ok(None),
            outcome => outcome,
        }
    }
}

impl<S: ProducerTracker> CleanerPass<'_, S> {
    /// Fails once what the pass has learnt of the log may no longer be true.
    fn check_log(&self) -> Result<(), ReadError> {
        let is_same = self.store.holds(self.log)
            && self.log.may_be_compacted()
            && self.log.generation() == self.generation
            && self.log.fully_replicated_offset() >= self.config.tombstones_below;
        is_same.then_some(()).ok_or(ReadError::Gone)
    }

    async fn run(&self, last_stable_offset: Offset) -> Result<Option<CleanerResult>, CompactError> {
        let cleanable = self
            .log
            .cleanable(self.config, last_stable_offset, wall_time());
        if cleanable.dirty.is_empty() && cleanable.expired.is_empty() {
            return Ok(None);
        }
        let dirty = cleanable.dirty.clone();
        // Pinned tombstones are mapped again, to find out whether the records that they supersede can go by now.
        let pinned = self.log.contents().compaction.pinned_tombstones();
        let pinned = pinned
            .map(|it| it.start.max(self.log.log_start_offset())..it.end)
            .filter(|it| !it.is_empty() && !dirty.is_empty());
        let from = pinned.as_ref().map_or(dirty.start, |it| it.start);
        let mapped = self.map_keys(from, dirty).await?;
        let (first_dirty_offset, mut tombstones) = (mapped.offsets.end, mapped.tombstones.0);
        if let Some(pinned) = pinned.filter(|it| it.start == mapped.offsets.start) {
            tombstones = pinned.start..pinned.end.max(tombstones.end);
        }
        let filter = RecordFilter {
            hasher: self.hasher,
            superseded: mapped.superseded,
            start_offset: self.log.log_start_offset(),
            expired_before: cleanable.expired.end,
        };
        let range = match cleanable.dirty.is_empty() {
            true => cleanable.expired.clone(),
            false => Offset::ZERO..first_dirty_offset,
        };
        self.rewrite_all(filter, range).await?;

        self.check_log()?;
        let now = wall_time().saturating_add(self.config.clock_error_ms);
        let pass = CleanerResult {
            first_dirty_offset,
            expired_before: cleanable.expired.end,
            tombstones: TombstoneRange {
                from: tombstones.start,
                to: tombstones.end,
                since: match self.has_left_records.get() {
                    true => TombstoneRange::PINNED,
                    false => now,
                },
            },
            joins_since: start_of_step(now, self.config),
        };
        self.log.contents_mut().compaction.note(&pass);
        let (number, change) = (
            self.store.take_change_number(),
            Change::Compacted(pass.clone()),
        );
        self.store.enqueue(self.log, number, change, Vec::new());
        self.store.counters().record_compaction();
        Ok(Some(pass))
    }

    /// Cleans the segments in `range`. It goes on past those for which the disk has no room, since later ones may
    /// free some.
    async fn rewrite_all(
        &self,
        mut filter: RecordFilter<'_, S>,
        mut range: Range<Offset>,
    ) -> Result<(), CompactError> {
        let mut outcome = Ok(());
        let mut transactions = match range.start <= filter.start_offset {
            true => CleanedTransactions::dropping_markers(),
            false => CleanedTransactions::default(),
        };
        while let Some(group) = self.next_group(range.clone()) {
            self.check_log()?;
            filter.superseded.skip_to(group.offsets().start).await?;
            // A failed group keeps batches that were not tracked, so the tracking is reset and later markers are
            // kept.
            match self
                .rewrite(filter.clone(), &group, std::mem::take(&mut transactions))
                .await
            {
                Ok(after) => transactions = after,
                Err(full @ CompactError::Rewrite(RewriteError::Full)) => outcome = Err(full),
                Err(error) if error.is_log_changed() => continue,
                Err(error) => return Err(error),
            }
            range.start = group.offsets().end;
        }
        outcome
    }

    /// The first segments with records in `range`, as many as should become one.
    fn next_group(&self, range: Range<Offset>) -> Option<SegmentGroup> {
        let contents = self.log.contents();
        let start = range.start.max(contents.log_start_offset());
        let passed = contents
            .segments()
            .partition_point(|segment| segment.borrow().info.next_offset <= start);
        let mut segments = contents
            .segments()
            .range(passed..)
            .map(|segment| segment.borrow().info.clone())
            .take_while(|segment| start.max(segment.base_offset) < range.end);
        let mut group = SegmentGroup::of(&segments.next()?);
        for segment in segments {
            let time_of = |offset| contents.append_times.latest(offset..offset + 1);
            let span_ms =
                time_of(segment.next_offset - 1).saturating_since(time_of(group.first.base_offset));
            if group.bytes + segment.bytes > self.config.segment_bytes
                || span_ms > self.config.merge_within_ms
            {
                break;
            }
            group.merge(&segment);
        }
        Some(group)
    }

    async fn rewrite(
        &self,
        mut filter: RecordFilter<'_, S>,
        group: &SegmentGroup,
        mut transactions: CleanedTransactions,
    ) -> Result<CleanedTransactions, CompactError> {
        if group.first.id == group.last.id && filter.is_known_to_keep(group.offsets()) {
            return Ok(transactions);
        }
        let mut unchanged = transactions.clone();
        if !self
            .is_worth_rewriting(filter.clone(), group, &mut unchanged)
            .await?
        {
            return Ok(unchanged);
        }
        let mut cleaned = CleanedSegment::start(self, group)?;
        let mut batches = Batches::new(self, group.offsets());
        while let Some(batch) = batches.next().await? {
            let retention = transactions.retention(self, &batch.header).await?;
            let filtered = filter.filter_batch(&batch, retention).await?;
            if filtered.is_empty() && !self.log.producer_state().needs_batch(&batch.header) {
                cleaned.skip(&batch.header).await?;
            } else {
                transactions.note_kept(&batch.header);
                let rewritten = filtered.apply(&batch).await?;
                self.has_left_records.update(|it| it || rewritten.is_none());
                cleaned.push(&rewritten.unwrap_or(batch)).await?;
            }
        }
        cleaned.finish().await.map(|()| transactions)
    }

    /// Whether cleaning would change the group. It reads until it also knows that the result would fit, because
    /// running out of space while writing would take the last of the disk from producers.
    async fn is_worth_rewriting(
        &self,
        mut filter: RecordFilter<'_, S>,
        group: &SegmentGroup,
        transactions: &mut CleanedTransactions,
    ) -> Result<bool, CompactError> {
        let (mut changes, mut bytes) = (group.first.id != group.last.id, group.bytes as i64);
        let mut batches = Batches::new(self, group.offsets());
        while !changes || bytes > self.store.spare_bytes_with_reserve() {
            let Some(batch) = batches.next().await? else {
                return if changes {
                    Err(RewriteError::Full.into())
                } else {
                    Ok(false)
                };
            };
            let retention = transactions.retention(self, &batch.header).await?;
            let (header, filtered) = (&batch.header, filter.filter_batch(&batch, retention).await?);
            changes |= !filtered.is_unchanged();
            bytes -= (filtered.dropped_share() * batch.body.len() as f64) as i64;
            if filtered.is_empty() && !self.log.producer_state().needs_batch(header) {
                changes |= header.has_producer_id();
                bytes -= HEADER_BYTES as i64;
            } else {
                transactions.note_kept(header);
            }
        }
        Ok(true)
    }
}

/// Neighbouring segments that become one.
struct SegmentGroup {
    first: SegmentInfo,
    last: SegmentInfo,
    bytes: u64,
}

impl SegmentGroup {
    fn of(segment: &SegmentInfo) -> Self {
        Self {
            first: segment.clone(),
            last: segment.clone(),
            bytes: segment.bytes,
        }
    }

    fn merge(&mut self, next: &SegmentInfo) {
        self.last = next.clone();
        self.bytes += next.bytes;
    }

    fn offsets(&self) -> Range<Offset> {
        self.first.base_offset..self.last.next_offset
    }
}
