//! The log cleaner: it removes the records that a later record of the same key has replaced.
//!
//! A pass builds an offset map from the first dirty offset on, as far as memory allows. It then rewrites the
//! segments up to there, and each new segment replaces old ones in one journal entry. Only after all of them does
//! the first dirty offset move, and only a tombstone before it can expire. So a crash at any step loses work, but no
//! record, and brings no deleted key back. Test:
//! `power_cuts_during_compaction_lose_no_latest_value_and_bring_no_key_back`.

pub(crate) mod checkpoint;
mod cleanable;
mod cleaned_segment;
mod filter;
mod offset_map;
mod reader;
mod transactions;

use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::{BatchError, HEADER_BYTES};
use ringlane_runtime::{BLOCK, Gate, yield_if_due};

use crate::clock::wall_time;
use crate::compaction::checkpoint::{CleanerResult, TombstoneRange, start_of_step};
use crate::compaction::cleaned_segment::CleanedSegment;
use crate::compaction::filter::RecordFilter;
use crate::compaction::offset_map::OffsetMap;
use crate::compaction::reader::Batches;
use crate::compaction::transactions::{BatchRetention, CleanedTransactions};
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
    generation: Generation,
    /// No tombstone or marker from this offset on expires.
    expires_below: Offset,
}

impl<S: ProducerTracker> Store<S> {
    /// Runs one cleaner pass, if [`Log::compaction_priority`] calls for one, and returns its result. A store runs one
    /// pass at a time.
    ///
    /// No record at or after `last_stable_offset` is removed, or causes another to be. Besides `memory_bytes` the
    /// pass holds one batch, as read and as rewritten, and one decompressed record.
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
        let pass = CleanerPass {
            store: self,
            log,
            config,
            io_bytes: (memory_bytes / 16).clamp(BLOCK, MAX_IO_BYTES),
            generation: log.generation(),
            expires_below: log.expires_below(config, wall_time()),
        };
        let table_bytes = memory_bytes.saturating_sub(4 * pass.io_bytes);
        match pass.run(last_stable_offset, table_bytes).await {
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

    async fn run(
        &self,
        last_stable_offset: Offset,
        table_bytes: usize,
    ) -> Result<Option<CleanerResult>, CompactError> {
        let cleanable = self
            .log
            .cleanable(self.config, last_stable_offset, wall_time());
        if cleanable.dirty.is_empty() && cleanable.expired.is_empty() {
            return Ok(None);
        }
        let mut keys = OffsetMap::new(cleanable.dirty.clone(), table_bytes);
        let (first_dirty_offset, tombstones) = self
            .build_offset_map(&mut keys, cleanable.dirty.clone())
            .await?;
        let filter = RecordFilter {
            keys,
            start_offset: self.log.log_start_offset(),
            expired_before: cleanable.expired.end,
        };
        let range = match cleanable.dirty.is_empty() {
            true => cleanable.expired.clone(),
            false => Offset::ZERO..first_dirty_offset,
        };
        self.rewrite_all(&filter, range).await?;

        self.check_log()?;
        let now = wall_time().saturating_add(self.config.clock_error_ms);
        let pass = CleanerResult {
            first_dirty_offset,
            expired_before: cleanable.expired.end,
            tombstones: TombstoneRange {
                from: tombstones.start,
                to: tombstones.end,
                since: now,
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

    /// Fills the offset map. Returns the offset at which the map ends, and a range that holds the tombstones in it.
    async fn build_offset_map(
        &self,
        keys: &mut OffsetMap,
        dirty: Range<Offset>,
    ) -> Result<(Offset, Range<Offset>), CompactError> {
        let (mut tombstones, mut transactions) =
            (Offset::ZERO..Offset::ZERO, CleanedTransactions::default());
        let mut batches = Batches::new(self, dirty.clone());
        while let Some(batch) = batches.next().await? {
            let retention = transactions.retention(self, &batch.header).await?;
            let mut records = batch.records()?;
            while retention == BatchRetention::ByKey
                && let Some(record) = records.next_record()?
            {
                if let Some(key) = record.key.filter(|_| record.offset() >= dirty.start) {
                    if !keys.try_insert(key, record.offset()) {
                        return Ok((record.offset(), tombstones));
                    }
                    if record.value.is_none() {
                        if tombstones.is_empty() {
                            tombstones.start = record.offset();
                        }
                        tombstones.end = record.offset() + 1;
                    }
                }
                yield_if_due().await;
            }
        }
        Ok((dirty.end, tombstones))
    }

    /// Cleans the segments in `range`. It goes on past those for which the disk has no room, since later ones may
    /// free some.
    async fn rewrite_all(
        &self,
        filter: &RecordFilter,
        mut range: Range<Offset>,
    ) -> Result<(), CompactError> {
        let mut outcome = Ok(());
        let mut transactions = match range.start <= filter.start_offset {
            true => CleanedTransactions::dropping_markers(),
            false => CleanedTransactions::default(),
        };
        while let Some(group) = self.next_group(range.clone()) {
            self.check_log()?;
            // A failed group keeps batches that were not tracked, so the tracking is reset and later markers are
            // kept.
            match self
                .rewrite(filter, &group, std::mem::take(&mut transactions))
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
        filter: &RecordFilter,
        group: &SegmentGroup,
        mut transactions: CleanedTransactions,
    ) -> Result<CleanedTransactions, CompactError> {
        let mut unchanged = transactions.clone();
        if !self
            .is_worth_rewriting(filter, group, &mut unchanged)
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
                cleaned.push(&filtered.apply(batch).await?).await?;
            }
        }
        cleaned.finish().await.map(|()| transactions)
    }

    /// Whether cleaning would change the group. It reads until it also knows that the result would fit, because
    /// running out of space while writing would take the last of the disk from producers.
    async fn is_worth_rewriting(
        &self,
        filter: &RecordFilter,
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
