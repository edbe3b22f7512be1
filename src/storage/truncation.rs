//! Taking records off the end of a follower's log.
//!
//! No stored byte is written again. The segment that is cut is first sealed and written whole, so
//! one journal entry can shorten it, and appends go on in a segment with a new id. What was cut off
//! stays in the file, unread, for as long as the segment does.

use std::rc::Rc;

use super::ReadError;
use super::entry::Change;
use super::error::{halt, is_passing};
use super::index::INTERVAL_BYTES;
use super::log::{Derived, Log};
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_schema::storage::SegmentInfoT;

impl<S: Derived> Store<S> {
    /// Removes every batch that has an offset at or past `end_offset`, and returns once all of the
    /// log is durable. Nothing may be appended to it meanwhile.
    ///
    /// The log ends earlier if a batch spans `end_offset`, but not before its start. If `end_offset`
    /// is before that, the log starts and ends there.
    pub async fn truncate(&self, log: &Rc<Log<S>>, end_offset: i64) -> Result<(), ReadError> {
        let end_offset = end_offset.max(0);
        loop {
            if let Some(problem) = log.damage() {
                return Err(ReadError::Damaged(problem));
            } else if !self.holds(log) {
                return Err(ReadError::Gone);
            } else if end_offset >= log.end_offset() {
                break;
            } else if end_offset <= log.start_offset() {
                self.cut(log, end_offset, None);
                break;
            }
            let prepare = async |segment: &SharedSegment| {
                let kept = self.prepare_cut(log, segment, end_offset).await?;
                Ok((segment.clone(), kept))
            };
            let (segment, kept) = match self.with_segment_at(log, end_offset, prepare).await {
                Err(ReadError::Gone) => continue,
                prepared => prepared?,
            };
            // A trim, a deletion or compaction may have come between.
            let current = log.contents.borrow().segment_at(end_offset).cloned();
            let is_current = current.is_some_and(|current| Rc::ptr_eq(&current, &segment));
            if is_current && self.is_serving(log) && end_offset > log.start_offset() {
                let end_offset = kept.next_offset.max(log.start_offset());
                let has_records = kept.bytes > 0 && end_offset > log.start_offset();
                self.cut(log, end_offset, has_records.then_some(kept));
                break;
            }
        }
        self.settled().await;
        Ok(())
    }

    /// Empties the log, which then starts and ends at `start_offset` and knows no epoch or producer.
    pub fn restart_at(&self, log: &Rc<Log<S>>, start_offset: i64) {
        if self.holds(log) {
            let (number, start_offset) = (self.take_number(), start_offset.max(0));
            let removed = log.contents.borrow_mut().restart(number, start_offset);
            self.enqueue(log, number, Change::Restart { start_offset }, removed);
        }
    }

    pub(super) fn cut(&self, log: &Rc<Log<S>>, end_offset: i64, kept: Option<SegmentInfoT>) {
        let number = self.take_number();
        let removed = (log.contents.borrow_mut()).truncate(number, end_offset, kept.clone());
        self.enqueue(log, number, Change::Truncate { end_offset, kept }, removed);
    }

    /// Returns what stays of the segment, once that is durable in its files.
    async fn prepare_cut(
        &self,
        log: &Rc<Log<S>>,
        segment: &SharedSegment,
        end_offset: i64,
    ) -> Result<SegmentInfoT, ReadError> {
        let kept = self.describe_before(log, segment, end_offset).await?;
        if kept.bytes > 0 && self.holds(log) {
            if Rc::ptr_eq(segment, log.contents.borrow().active()) {
                self.roll(log);
            }
            match self.write_segment(log, segment).await {
                Ok(()) => {}
                Err(error) if is_passing(&error) => return Err(ReadError::Unavailable(error)),
                Err(error) => halt(&error),
            }
        }
        Ok(kept)
    }

    /// The segment as it was with only the batches that lie wholly before `end_offset`.
    async fn describe_before(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        end_offset: i64,
    ) -> Result<SegmentInfoT, ReadError> {
        let whole = segment.borrow().info.clone();
        let (mut latest, mut step) = (whole.bytes, INTERVAL_BYTES);
        loop {
            let (index_entries, from) = self
                .search_index(log, segment, |entry| {
                    entry.offset < end_offset && entry.position <= latest
                })
                .await?;
            let mut part = Segment::stored(SegmentInfoT {
                next_offset: from.offset,
                records_end: whole.base_offset,
                bytes: from.position,
                max_timestamp: from.max_timestamp_before,
                index_entries: index_entries as u32,
                indexed_position: from.position,
                ..whole
            });
            self.retrace(log, segment, &mut part, end_offset).await?;
            // Otherwise the last record is further back, behind empty batches.
            if part.info.records_end > from.offset || from.position == 0 {
                return Ok(SegmentInfoT {
                    first_append_ms: whole.first_append_ms,
                    last_append_ms: whole.last_append_ms,
                    ..part.info
                });
            }
            (latest, step) = (from.position.saturating_sub(step), 2 * step);
        }
    }
}
