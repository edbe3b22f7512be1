//! Compaction: dropping the records that a later one of the same key has replaced.
//!
//! A pass maps the keys after the log's clean offset, as far as memory allows. It then rewrites the
//! segments up to there, and each new segment takes the place of old ones in one journal entry.
//! Only after all of them does the clean offset move, and only a tombstone before the clean offset
//! can expire. So a crash at any step loses work, but no record, and brings no deleted key back.

mod draft;
mod io;
mod key_map;
mod need;
mod outcomes;
mod sieve;

use std::ops::Range;
use std::rc::Rc;

pub(super) use need::Progress;

use self::draft::Draft;
use self::io::Batches;
use self::key_map::KeyMap;
use self::outcomes::{Fate, Outcomes};
use self::sieve::Sieve;
use super::ReadError;
use super::entry::Change;
use super::log::{Derived, Log, SegmentSummary};
use super::new_segment::RewriteError;
use super::store::Store;
use ringlane_protocol::batch::{BatchError, HEADER_BYTES};
use ringlane_runtime::{BLOCK, wall_ms, yield_if_due};
use ringlane_schema::storage::{CompactionPassT, TombstonesT};

/// One read or write keeps the disk from the journal for no longer than a bulk append does.
const MAX_IO_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct CompactionRule {
    /// Neighbouring segments are merged up to this size,
    pub segment_bytes: u64,
    /// if they were appended within this time. Retention waits for a segment's newest record.
    pub merge_within_ms: i64,
    pub delete_retention_ms: i64,
    /// No tombstone from this offset on expires. A replica that lacks one would keep its key for ever.
    pub tombstones_below: i64,
    pub min_lag_ms: i64,
    pub max_lag_ms: i64,
    pub min_dirty_ratio: f64,
    /// Without it no tombstone or marker expires, and no record comes of age.
    pub trusts_clock: bool,
    /// What to add to this node's clock, if it is known to be wrong.
    pub clock_error_ms: i64,
}

/// Whichever it is, the log holds every record that it should.
#[derive(Debug, thiserror::Error)]
pub enum CompactError {
    #[error("the transaction at offset {0} has no marker")]
    Undecided(i64),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("a batch cannot be read: {0}")]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Rewrite(#[from] RewriteError),
}

impl CompactError {
    fn is_overtaken(&self) -> bool {
        matches!(
            self,
            Self::Read(ReadError::Gone) | Self::Rewrite(RewriteError::Overtaken)
        )
    }
}

struct Pass<'a, S> {
    store: &'a Store<S>,
    log: &'a Rc<Log<S>>,
    rule: CompactionRule,
    io_bytes: usize,
    generation: (u64, u64),
    /// No tombstone or marker from this offset on expires.
    expires_below: i64,
}

impl<S: Derived> Store<S> {
    /// Makes one pass, if [`Log::compaction_need`] calls for one, and returns what it did. A store makes one at a time.
    ///
    /// No record at or after `stable_offset` is dropped, or causes another to be. Besides
    /// `memory_bytes` it holds one batch, as read and as rewritten, and one inflated record.
    pub async fn compact(
        &self,
        log: &Rc<Log<S>>,
        rule: CompactionRule,
        stable_offset: i64,
        memory_bytes: usize,
    ) -> Result<Option<CompactionPassT>, CompactError> {
        let _only_pass = self.compacting.enter().await;
        if !self.is_serving(log) {
            return Ok(None);
        } else if rule.trusts_clock {
            self.roll_at_age(log, rule.max_lag_ms, wall_ms());
        }
        let pass = Pass {
            store: self,
            log,
            rule,
            io_bytes: (memory_bytes / 16).clamp(BLOCK, MAX_IO_BYTES),
            generation: log.generation(),
            expires_below: log.expires_below(rule, wall_ms()),
        };
        let table_bytes = memory_bytes.saturating_sub(4 * pass.io_bytes);
        match pass.run(stable_offset, table_bytes).await {
            // Deletion or truncation overtook it. The next pass starts from what is left.
            Err(error) if error.is_overtaken() => Ok(None),
            outcome => outcome,
        }
    }
}

impl<S: Derived> Pass<'_, S> {
    /// Fails once what the pass has learnt of the log may no longer be true.
    fn check_log(&self) -> Result<(), ReadError> {
        let is_same = self.store.holds(self.log)
            && self.log.may_be_compacted()
            && self.log.generation() == self.generation
            && self.log.floor() >= self.rule.tombstones_below;
        is_same.then_some(()).ok_or(ReadError::Gone)
    }

    async fn run(
        &self,
        stable_offset: i64,
        table_bytes: usize,
    ) -> Result<Option<CompactionPassT>, CompactError> {
        let need = self.log.need(self.rule, stable_offset, wall_ms());
        if need.dirty.is_empty() && need.expired.is_empty() {
            return Ok(None);
        }
        let mut keys = KeyMap::new(need.dirty.clone(), table_bytes);
        let (clean_offset, tombstones) = self.map_keys(&mut keys, need.dirty.clone()).await?;
        let sieve = Sieve {
            keys,
            start_offset: self.log.start_offset(),
            expired_before: need.expired.end,
        };
        let range = match need.dirty.is_empty() {
            true => need.expired.clone(),
            false => 0..clean_offset,
        };
        self.rewrite_all(&sieve, range).await?;

        self.check_log()?;
        let now_ms = wall_ms().saturating_add(self.rule.clock_error_ms);
        let pass = CompactionPassT {
            clean_offset,
            expired_before: need.expired.end,
            tombstones: TombstonesT {
                from: tombstones.start,
                to: tombstones.end,
                since_ms: now_ms,
            },
            joins_since_ms: need::start_of_step(now_ms, self.rule),
        };
        self.log.contents.borrow_mut().compaction.note(&pass);
        let (number, change) = (self.store.take_number(), Change::Compacted(pass.clone()));
        self.store.enqueue(self.log, number, change, Vec::new());
        self.store.stats.borrow_mut().compactions += 1;
        Ok(Some(pass))
    }

    /// Returns the offset at which the map ends, and a range that holds the tombstones in it.
    async fn map_keys(
        &self,
        keys: &mut KeyMap,
        dirty: Range<i64>,
    ) -> Result<(i64, Range<i64>), CompactError> {
        let (mut tombstones, mut outcomes) = (0..0, Outcomes::default());
        let mut batches = Batches::new(self, dirty.clone());
        while let Some(batch) = batches.next().await? {
            let fate = outcomes.fate(self, &batch.header).await?;
            let mut records = batch.records()?;
            while fate == Fate::ByKey
                && let Some(record) = records.next_record()?
            {
                if let Some(key) = record.key.filter(|_| record.offset >= dirty.start) {
                    if !keys.try_insert(key, record.offset) {
                        return Ok((record.offset, tombstones));
                    }
                    if record.value.is_none() {
                        if tombstones.is_empty() {
                            tombstones.start = record.offset;
                        }
                        tombstones.end = record.offset + 1;
                    }
                }
                yield_if_due().await;
            }
        }
        Ok((dirty.end, tombstones))
    }

    /// Goes on past segments for which there is no room, since later ones may free some.
    async fn rewrite_all(&self, sieve: &Sieve, mut range: Range<i64>) -> Result<(), CompactError> {
        let mut outcome = Ok(());
        let mut outcomes = match range.start <= sieve.start_offset {
            true => Outcomes::dropping_markers(),
            false => Outcomes::default(),
        };
        while let Some(group) = self.next_group(range.clone()) {
            self.check_log()?;
            // After a failure, batches stay that the walk has not seen stay.
            match self
                .rewrite(sieve, &group, std::mem::take(&mut outcomes))
                .await
            {
                Ok(after) => outcomes = after,
                Err(full @ CompactError::Rewrite(RewriteError::Full)) => outcome = Err(full),
                Err(error) if error.is_overtaken() => continue,
                Err(error) => return Err(error),
            }
            range.start = group.offsets().end;
        }
        outcome
    }

    /// The first segments with records in `range`, as many as should become one.
    fn next_group(&self, range: Range<i64>) -> Option<Group> {
        let contents = self.log.contents.borrow();
        let start = range.start.max(contents.start_offset);
        let passed = contents
            .segments
            .partition_point(|segment| segment.borrow().info.next_offset <= start);
        let mut segments = contents
            .segments
            .range(passed..)
            .map(|segment| segment.borrow().info.clone())
            .take_while(|segment| start.max(segment.base_offset) < range.end);
        let mut group = Group::of(&segments.next()?);
        for segment in segments {
            let time_of = |offset| contents.append_times.latest(offset..offset + 1);
            let span_ms =
                time_of(segment.next_offset - 1).saturating_sub(time_of(group.first.base_offset));
            if group.bytes + segment.bytes > self.rule.segment_bytes
                || span_ms > self.rule.merge_within_ms
            {
                break;
            }
            group.merge(&segment);
        }
        Some(group)
    }

    async fn rewrite(
        &self,
        sieve: &Sieve,
        group: &Group,
        mut outcomes: Outcomes,
    ) -> Result<Outcomes, CompactError> {
        let mut unchanged = outcomes.clone();
        if !self
            .is_worth_rewriting(sieve, group, &mut unchanged)
            .await?
        {
            return Ok(unchanged);
        }
        let mut draft = Draft::start(self, group)?;
        let mut batches = Batches::new(self, group.offsets());
        while let Some(batch) = batches.next().await? {
            let fate = outcomes.fate(self, &batch.header).await?;
            let verdict = sieve.judge(&batch, fate).await?;
            if verdict.is_empty() && !self.log.state().needs_batch(&batch.header) {
                draft.skip(&batch.header).await?;
            } else {
                outcomes.note_kept(&batch.header);
                draft.push(&verdict.apply(batch).await?).await?;
            }
        }
        draft.finish().await.map(|()| outcomes)
    }

    /// Reads only until it knows both that something would change and that the result would fit.
    /// Finding that out by writing would take the last of the disk from producers.
    async fn is_worth_rewriting(
        &self,
        sieve: &Sieve,
        group: &Group,
        outcomes: &mut Outcomes,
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
            let fate = outcomes.fate(self, &batch.header).await?;
            let (header, verdict) = (&batch.header, sieve.judge(&batch, fate).await?);
            changes |= !verdict.is_whole();
            bytes -= (verdict.dropped_share() * batch.body.len() as f64) as i64;
            if verdict.is_empty() && !self.log.state().needs_batch(header) {
                changes |= header.producer_id >= 0;
                bytes -= HEADER_BYTES as i64;
            } else {
                outcomes.note_kept(header);
            }
        }
        Ok(true)
    }
}

/// Neighbouring segments that become one.
struct Group {
    first: SegmentSummary,
    last: SegmentSummary,
    bytes: u64,
}

impl Group {
    fn of(segment: &SegmentSummary) -> Self {
        Self {
            first: segment.clone(),
            last: segment.clone(),
            bytes: segment.bytes,
        }
    }

    fn merge(&mut self, next: &SegmentSummary) {
        self.last = next.clone();
        self.bytes += next.bytes;
    }

    fn offsets(&self) -> Range<i64> {
        self.first.base_offset..self.last.next_offset
    }
}
