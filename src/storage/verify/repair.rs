//! Repairing a damaged segment with batches from other replicas.
//!
//! A new segment is written from the old one's intact batches, and from other replicas' batches for each hole. Only
//! when it is durable does one journal entry put it in the old one's place. Batches of the same offset and leader
//! epoch are the same on every replica, so each may come from any of them.
//!
//! Compacted logs are the exception, because replicas compact independently. Another replica's copy of a hole may
//! hold a value whose tombstone is gone here, or lack a tombstone or marker that is still needed here. So in a
//! compacted log a hole takes only a copy of exactly its size. If there is none, all segments are copied from one
//! replica, and replaced together. If no replica is intact, copies are mixed after all, but only where the records
//! are too young for any tombstone or marker among or after them to have expired. Test:
//! `a_repair_from_replicas_that_are_compacted_differently_brings_no_deleted_key_back`.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, Marker};
use ringlane_protocol::{LeaderEpoch, Offset, batch};
use ringlane_runtime::yield_if_due;

use crate::journal::entry::Change;
use crate::log::Log;
use crate::log::filler::{fillers, is_filler};
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::log::segment_info::SegmentInfo;
use crate::store::Store;
use crate::verify::segment_scan::ScanItem;
use crate::write::new_segment::{NewSegment, RewriteError};

/// One write delays a journal commit by no more than a bulk append does.
const WRITE_BYTES: usize = 256 << 10;

/// What a repair asks of another replica.
#[derive(Clone, Debug)]
pub struct RepairRequest {
    pub offsets: Range<Offset>,
    /// The leader epoch of the first offset, unless any will do.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The request is part of a copy of the whole log, which must not be compacted until the copy ends.
    pub is_part_of_full_copy: bool,
}

/// The other replicas of a log, by number.
pub trait OtherReplicas {
    fn count(&self) -> usize;
    /// Some of the replica's intact batches, from the one that holds the first offset, or none. `None` if the
    /// replica does not answer, and for every later call.
    fn fetch(
        &mut self,
        replica: usize,
        repair_request: RepairRequest,
    ) -> impl Future<Output = Option<Bytes>>;
}

#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    #[error("no other replica that answers has offset {} intact", .0.start)]
    Missing(Range<Offset>),
    #[error(
        "the other replicas are compacted differently, and none that answers is intact from start to end"
    )]
    CompactedDifferently,
    #[error(transparent)]
    Rewrite(#[from] RewriteError),
    #[error(transparent)]
    Open(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Any replica, starting with this one.
    Any(usize),
    /// This replica alone, as part of a copy of the whole log.
    Only(usize),
}

/// One attempt to repair the damaged segments of one log.
pub struct Repair<'a, S, R> {
    store: &'a Store<S>,
    log: &'a Rc<Log<S>>,
    others: R,
    is_compacted: bool,
    last_truncation: u64,
    /// Records from here on are to be truncated, and need no repair.
    end_offset: Offset,
    /// No replica has removed a tombstone or marker at or after this offset.
    pub unexpired_from: Offset,
    /// A hole was filled with more or fewer bytes than it had.
    differs: bool,
    /// An abort marker has been fetched since the last segment was replaced.
    has_new_abort: bool,
    pub fetched_bytes: u64,
    /// The bytes written to new segments, including those that were abandoned.
    pub written_bytes: u64,
}

impl<'a, S: ProducerTracker, R: OtherReplicas> Repair<'a, S, R> {
    /// `is_compacted` is what the topic's settings say.
    pub fn new(store: &'a Store<S>, log: &'a Rc<Log<S>>, others: R, is_compacted: bool) -> Self {
        Self {
            store,
            log,
            others,
            is_compacted: is_compacted || log.first_dirty_offset() > Offset::ZERO,
            last_truncation: log.last_truncation(),
            end_offset: Offset::MAX,
            unexpired_from: Offset::MAX,
            differs: false,
            has_new_abort: false,
            fetched_bytes: 0,
            written_bytes: 0,
        }
    }

    /// Repairs each damaged segment that it can, durably. The error is that of the last that it cannot.
    pub async fn run(&mut self) -> Result<(), RepairError> {
        let mut damaged = self.log.contents().segments().clone();
        let mut outcome = Ok(());
        while let Some(segment) = damaged.pop_front() {
            let id = segment.borrow().info.id;
            if self.log.contents().damage.contains(id) {
                outcome = self.repair(&segment).await.and(outcome);
            }
        }
        outcome
    }

    /// As [`Store::truncate`], for when the segment to truncate is damaged. The records after `end_offset` are not
    /// fetched, since no other replica may have them. Test:
    /// `a_follower_truncates_a_segment_whose_file_is_gone_though_no_other_has_its_end`.
    pub async fn truncate(&mut self, end_offset: Offset) -> Result<(), RepairError> {
        self.end_offset = end_offset;
        let segment = self.log.contents().segment_at(end_offset).cloned();
        self.repair(&segment.ok_or(RewriteError::LogChanged)?).await
    }

    async fn repair(&mut self, old: &SharedSegment) -> Result<(), RepairError> {
        self.check_log(old)?;
        let id = old.borrow().info.id;
        self.check_missing(id).await?;
        if !old.borrow().sealed {
            self.store.roll(self.log);
        }
        let is_empty = old.borrow().info.bytes == 0;
        let outcome = if is_empty {
            Ok(())
        } else {
            self.replace(old).await
        };
        match &outcome {
            Ok(()) => self.log.contents_mut().damage.remove(id),
            Err(RepairError::Missing(offsets)) => self
                .log
                .contents_mut()
                .damage
                .set_missing(id, offsets.clone()),
            Err(_) => {}
        }
        outcome
    }

    /// Asks first for the offsets that stopped the last attempt, so that retries copy nothing while no replica has
    /// them.
    async fn check_missing(&mut self, id: u64) -> Result<(), RepairError> {
        let missing = {
            let contents = self.log.contents();
            let missing = contents.damage.missing(id);
            let end_offset = contents.log_end_offset().min(self.end_offset);
            missing.map(|it| it.start.max(contents.log_start_offset())..it.end.min(end_offset))
        };
        match missing.filter(|offsets| !offsets.is_empty()) {
            Some(offsets) => self
                .fetch(Offset::ZERO, offsets, Source::Any(0))
                .await
                .map(drop),
            None => Ok(()),
        }
    }

    async fn replace(&mut self, old: &SharedSegment) -> Result<(), RepairError> {
        let mixes_from = if self.is_compacted {
            Offset::MAX
        } else {
            Offset::ZERO
        };
        for first in 0..self.others.count().max(1) {
            match self.fill_holes(old, first, mixes_from).await {
                Err(RepairError::CompactedDifferently) => {}
                new => return self.commit(vec![(old.clone(), new?)]).await,
            }
        }
        let error = match self.replace_all().await {
            Err(
                error @ (RepairError::CompactedDifferently
                | RepairError::Rewrite(RewriteError::Full)),
            ) => error,
            outcome => return outcome,
        };
        if old.borrow().info.next_offset <= self.unexpired_from {
            return Err(error);
        }
        let new = self.fill_holes(old, 0, self.unexpired_from).await?;
        self.commit(vec![(old.clone(), new)]).await
    }

    async fn replace_all(&mut self) -> Result<(), RepairError> {
        // Checks for space first, because running out while copying would take the last of the disk from producers.
        if self.store.spare_bytes() < self.log.size_bytes() as i64 {
            return Err(RewriteError::Full)?;
        }
        self.store.roll(self.log);
        let mut all = Vec::from(self.log.contents().segments().clone());
        let end_offset = self.end_offset;
        all.retain(|it| it.borrow().sealed && it.borrow().info.base_offset <= end_offset);
        for replica in 0..self.others.count() {
            match self.copy_all(&all, replica).await {
                Err(RepairError::Missing(_)) => {}
                new => return self.commit(all.into_iter().zip(new?).collect()).await,
            }
        }
        Err(RepairError::CompactedDifferently)
    }

    fn start_segment(&self, old: &SegmentInfo) -> Result<NewSegment<'a, S>, RepairError> {
        if !self.store.holds(self.log) {
            Err(RewriteError::LogChanged)?
        } else if self.store.spare_bytes_with_reserve() < old.bytes as i64 {
            Err(RewriteError::Full)?
        }
        Ok(NewSegment::start(
            self.store,
            self.log,
            old.base_offset,
            WRITE_BYTES,
        ))
    }

    /// Copies the segment, and fills its holes from other replicas, starting with `first`. A hole before
    /// `mixes_from` takes only a copy of its own size.
    async fn fill_holes(
        &mut self,
        old: &SharedSegment,
        first: usize,
        mixes_from: Offset,
    ) -> Result<NewSegment<'a, S>, RepairError> {
        let (info, source) = (old.borrow().info.clone(), Source::Any(first));
        self.differs = false;
        let new = self.start_segment(&info)?;
        let mut scan = self.store.scan_segment_file(self.log, old, None).await?;
        while new.offsets().end < self.end_offset
            && let Some(item) = scan.next().await
        {
            self.check_log(old)?;
            match item {
                ScanItem::Batch(batch) if batch.header.end_offset() > self.end_offset => {
                    if is_filler(&batch.header) {
                        self.pad(&new, self.end_offset).await?;
                    }
                    break;
                }
                ScanItem::Batch(batch) => self.push(&new, &batch).await?,
                ScanItem::Hole(hole) => {
                    let before = new.bytes();
                    self.fill(&new, hole.offsets.end, source).await?;
                    self.differs = hole.offsets.end > self.log.log_start_offset()
                        && new.bytes() - before != hole.positions.end - hole.positions.start;
                    if self.differs && hole.offsets.start < mixes_from {
                        return Err(RepairError::CompactedDifferently);
                    } else if self.differs {
                        // The batch that ended the hole may be the value of a damaged record, so the rest of the
                        // segment is fetched too.
                        self.fill(&new, info.next_offset, source).await?;
                        break;
                    }
                }
            }
            yield_if_due().await;
        }
        new.seal(&info, &info).await?;
        Ok(new)
    }

    async fn copy_all(
        &mut self,
        all: &[SharedSegment],
        replica: usize,
    ) -> Result<Vec<NewSegment<'a, S>>, RepairError> {
        let mut copies = Vec::new();
        for old in all {
            let info = old.borrow().info.clone();
            let new = self.start_segment(&info)?;
            self.fill(&new, info.next_offset, Source::Only(replica))
                .await?;
            new.seal(&info, &info).await?;
            copies.push(new);
        }
        Ok(copies)
    }

    /// Continues the new segment up to `until` with other replicas' batches.
    async fn fill(
        &mut self,
        new: &NewSegment<'a, S>,
        until: Offset,
        source: Source,
    ) -> Result<(), RepairError> {
        let until = until.min(self.end_offset);
        while new.offsets().end < until {
            let offsets = new.offsets().end.max(self.log.log_start_offset())..until;
            if offsets.is_empty() {
                return self.pad(new, until).await;
            }
            for batch in self.fetch(new.offsets().end, offsets, source).await? {
                if is_filler(&batch.header) {
                    self.pad(new, batch.header.end_offset().min(until)).await?;
                } else {
                    self.has_new_abort |=
                        Marker::read(&batch.header, &batch.body).is_some_and(|it| !it.commits);
                    // The padding covers only records before the log start offset.
                    self.pad(new, batch.header.base_offset()).await?;
                    self.push(new, &batch).await?;
                }
            }
        }
        Ok(())
    }

    /// Fetches at least one batch for the start of `offsets`. No batch with records begins before `earliest`.
    async fn fetch(
        &mut self,
        earliest: Offset,
        offsets: Range<Offset>,
        source: Source,
    ) -> Result<Vec<Batch>, RepairError> {
        let count = self.others.count();
        let (Source::Any(first) | Source::Only(first)) = source;
        let is_part_of_full_copy = source == Source::Only(first);
        let repair_request = RepairRequest {
            offsets: offsets.clone(),
            leader_epoch: self.log.epoch_at(offsets.start),
            is_part_of_full_copy,
        };
        let (mut filler, mut have_all_answered) = (None, true);
        for turn in 0..if is_part_of_full_copy { 1 } else { count } {
            let answer = self
                .others
                .fetch((first + turn) % count, repair_request.clone())
                .await;
            have_all_answered &= answer.is_some();
            let mut batches = self.fitting(&answer.unwrap_or_default(), earliest, &offsets);
            // In a log that is not compacted, a filler stands for records that `ringlane repair` gave up on that
            // replica. Another replica may have them.
            if !self.is_compacted
                && let Some(index) = batches.iter().position(|it| is_filler(&it.header))
            {
                let given_up = batches.drain(index..).next();
                filler = filler.or(given_up.filter(|_| index == 0));
            }
            if !batches.is_empty() {
                self.fetched_bytes += batches.iter().map(|it| it.header.size as u64).sum::<u64>();
                return Ok(batches);
            }
        }
        let filler = filler.filter(|_| have_all_answered);
        filler
            .map(|it| vec![it])
            .ok_or(RepairError::Missing(offsets))
    }

    /// The batches at the start of an answer that are intact, and are this log's for `offsets`.
    fn fitting(&self, answer: &Bytes, earliest: Offset, offsets: &Range<Offset>) -> Vec<Batch> {
        let mut offset = offsets.start;
        let fits = |batch: &Batch| {
            let header = &batch.header;
            let (from, until) = (offset, header.end_offset().min(offsets.end));
            offset = header.end_offset();
            let is_own_epoch = |offset| self.log.epoch_at(offset) == Some(header.leader_epoch());
            let lies_within =
                earliest <= header.base_offset() && header.end_offset() <= offsets.end;
            from < until
                && (header.base_offset() == from
                    || (from == offsets.start && header.base_offset() < from))
                && (lies_within || is_filler(header))
                && is_own_epoch(from)
                && is_own_epoch(until - 1)
                && batch.checksum_matches()
        };
        batch::batches(answer)
            .map_while(Result::ok)
            .take_while(fits)
            .collect()
    }

    async fn pad(&mut self, new: &NewSegment<'a, S>, until: Offset) -> Result<(), RepairError> {
        for filler in fillers(self.log, new.offsets().end..until) {
            self.push(new, &filler).await?;
        }
        Ok(())
    }

    async fn push(&mut self, new: &NewSegment<'a, S>, batch: &Batch) -> Result<(), RepairError> {
        self.written_bytes += batch.header.size as u64;
        Ok(new.push(batch).await?)
    }

    /// Fails if `old` has left the log, or the log has been truncated.
    fn check_log(&self, old: &SharedSegment) -> Result<(), RewriteError> {
        let contents = self.log.contents();
        let current = contents.segment_at(old.borrow().info.base_offset);
        let is_same = self.store.holds(self.log)
            && contents.last_truncation() == self.last_truncation
            && current.is_some_and(|current| Rc::ptr_eq(current, old));
        is_same.then_some(()).ok_or(RewriteError::LogChanged)
    }

    /// Replaces the segments. The changes are queued together, and so are committed together.
    async fn commit(
        &mut self,
        mut segments: Vec<(SharedSegment, NewSegment<'a, S>)>,
    ) -> Result<(), RepairError> {
        let (store, log) = (self.store, self.log);
        if let Some((_, first)) = segments.first()
            && std::mem::take(&mut self.has_new_abort)
        {
            (store.remove_txn_indexes_before(log, first.offsets().start)).await?;
        }
        // Retention may have deleted the first segments meanwhile.
        segments.retain(|(old, _)| old.borrow().info.next_offset > log.log_start_offset());
        segments
            .iter()
            .try_for_each(|(old, _)| self.check_log(old))?;
        let Some((_, last)) = segments.last() else {
            return Err(RewriteError::LogChanged)?;
        };
        if self.differs {
            let end_offset = last.offsets().end;
            log.contents_mut().note_recopied(end_offset);
            store.enqueue(
                log,
                store.take_change_number(),
                Change::Recopied { end_offset },
                Vec::new(),
            );
        }
        for (old, new) in segments {
            if old.borrow().info.next_offset <= self.end_offset {
                assert_eq!(new.offsets().end, old.borrow().info.next_offset);
                new.commit()?;
            } else {
                let end_offset = new
                    .offsets()
                    .end
                    .max(log.log_start_offset().min(self.end_offset));
                let has_records = new.bytes() > 0 && end_offset > log.log_start_offset();
                store.apply_truncation(log, end_offset, has_records.then(|| new.keep()));
            }
        }
        store.until_durable().await;
        Ok(())
    }
}
