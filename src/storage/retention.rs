//! Deleting a log's oldest segments, by age and by size.
//!
//! Ages come from the records' timestamps and the leader's append times, never from when this
//! replica wrote its copy.

use std::rc::Rc;

use super::append_times::AppendTimes;
use super::log::{Derived, Log, SegmentSummary};
use super::store::Store;
use ringlane_protocol::batch::BatchHeader;

#[derive(Clone, Copy, Debug)]
pub struct RetentionRule {
    /// A segment is deleted once its newest record is older than this.
    pub retention_ms: Option<i64>,
    /// A segment is deleted if this much would remain.
    pub retention_bytes: Option<u64>,
    /// The last segment is sealed at this age, even if nothing is appended.
    pub segment_ms: i64,
}

/// Why retention deleted a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    Time { age_ms: i64 },
    Size { remaining_bytes: u64 },
}

impl AppendTimes {
    /// The age of a segment's newest record. One that its producer did not date counts from its
    /// append. So does one whose timestamp is still in the future, which would keep the segment for ever.
    pub(super) fn newest_age_ms(&self, segment: &SegmentSummary, now_ms: i64) -> i64 {
        let offsets = segment.base_offset..segment.next_offset;
        let newest_ms = match (0..=now_ms).contains(&segment.max_timestamp) {
            true => segment
                .max_timestamp
                .max(self.latest_undated(offsets).unwrap_or(0)),
            false => self.latest(offsets),
        };
        now_ms.saturating_sub(newest_ms)
    }

    /// Whether the segment's first batch was appended more than `age_ms` ago.
    pub(super) fn began_over(&self, segment: &SegmentSummary, age_ms: i64, now_ms: i64) -> bool {
        let first = segment.base_offset..segment.base_offset + 1;
        segment.bytes > 0 && now_ms.saturating_sub(self.latest(first)) > age_ms
    }
}

/// Whether the batch is dated more than `span_ms` after the segment's first, as when old records are loaded.
pub(super) fn is_far_later(segment: &SegmentSummary, header: &BatchHeader, span_ms: i64) -> bool {
    segment.first_timestamp >= 0
        && header.max_timestamp.saturating_sub(segment.first_timestamp) > span_ms
}

impl<S: Derived> Store<S> {
    /// Returns the segments that it deletes. It deletes nothing at or after `high_watermark`, nothing
    /// by age without `now_ms`, and leaves an offline or deleted log alone.
    pub fn apply_retention(
        &self,
        log: &Rc<Log<S>>,
        rule: RetentionRule,
        high_watermark: i64,
        now_ms: Option<i64>,
    ) -> Vec<(SegmentSummary, Breach)> {
        if !self.is_serving(log) {
            return Vec::new();
        }
        let limit = high_watermark.min(log.flushed_offset());
        let (mut due, mut remaining_bytes) = (Vec::new(), log.size_bytes());
        for segment in log.segments() {
            remaining_bytes -= segment.bytes;
            let times = &log.contents.borrow().append_times;
            let age_ms = now_ms.map(|now_ms| times.newest_age_ms(&segment, now_ms));
            let breach = match age_ms.zip(rule.retention_ms) {
                _ if segment.bytes == 0 || segment.next_offset > limit => break,
                Some((age_ms, most)) if age_ms > most => Breach::Time { age_ms },
                _ if rule
                    .retention_bytes
                    .is_some_and(|most| remaining_bytes >= most) =>
                {
                    Breach::Size { remaining_bytes }
                }
                _ => break,
            };
            due.push((segment, breach));
        }
        if let Some((last, _)) = due.last() {
            self.trim(log, last.next_offset);
        }
        if let Some(now_ms) = now_ms {
            self.roll_at_age(log, rule.segment_ms, now_ms);
        }
        due
    }

    pub(super) fn roll_at_age(&self, log: &Rc<Log<S>>, age_ms: i64, now_ms: i64) {
        let is_due = {
            let contents = log.contents.borrow();
            (contents.append_times).began_over(&contents.active().borrow().info, age_ms, now_ms)
        };
        if is_due {
            self.roll(log);
        }
    }
}
