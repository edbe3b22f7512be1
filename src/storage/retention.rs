//! Deleting a log's oldest segments, by age and by size.

use std::rc::Rc;

use super::log::{Derived, Log, SegmentSummary};
use super::store::Store;
use crate::protocol::batch::BatchHeader;

#[derive(Clone, Copy, Debug)]
pub struct RetentionRule {
    /// A segment is deleted once its newest record is older than this.
    pub retention_ms: Option<i64>,
    /// A segment is deleted if this much would remain.
    pub retention_bytes: Option<u64>,
    /// The last segment is sealed at this age, even if nothing is appended.
    pub segment_ms: i64,
}

/// The age of a segment's newest record. A record with no timestamp, or with one in the future,
/// counts from when it was appended, so that it cannot keep a segment for ever.
pub(super) fn newest_age_ms(segment: &SegmentSummary, now_ms: i64) -> i64 {
    now_ms.saturating_sub(match segment.max_timestamp {
        ..0 => segment.last_append_ms,
        timestamp => timestamp.min(segment.last_append_ms),
    })
}

/// Whether the segment took its first batch more than `age_ms` ago.
pub(super) fn began_over(segment: &SegmentSummary, age_ms: i64, now_ms: i64) -> bool {
    segment.bytes > 0 && now_ms.saturating_sub(segment.first_append_ms) > age_ms
}

/// Whether the batch is dated more than `span_ms` after the segment's first, as when old records are loaded.
pub(super) fn is_far_later(segment: &SegmentSummary, header: &BatchHeader, span_ms: i64) -> bool {
    segment.first_timestamp >= 0
        && header.max_timestamp.saturating_sub(segment.first_timestamp) > span_ms
}

impl<S: Derived> Store<S> {
    /// Deletes nothing at or after `high_watermark`, and leaves a damaged or deleted log alone.
    pub fn apply_retention(
        &self,
        log: &Rc<Log<S>>,
        rule: RetentionRule,
        high_watermark: i64,
        now_ms: i64,
    ) {
        if !self.is_serving(log) {
            return;
        }
        let limit = high_watermark.min(log.flushed_offset());
        let (mut start_offset, mut remaining) = (log.start_offset(), log.size_bytes());
        for segment in log.segments() {
            remaining -= segment.bytes;
            let age_ms = newest_age_ms(&segment, now_ms);
            let is_due = rule.retention_ms.is_some_and(|most| age_ms > most)
                || rule.retention_bytes.is_some_and(|most| remaining >= most);
            if !is_due || segment.next_offset > limit {
                break;
            }
            start_offset = segment.next_offset;
        }
        self.trim(log, start_offset);
        self.roll_at_age(log, rule.segment_ms, now_ms);
    }

    pub(super) fn roll_at_age(&self, log: &Rc<Log<S>>, age_ms: i64, now_ms: i64) {
        let active = log.contents.borrow().active().borrow().info.clone();
        if began_over(&active, age_ms, now_ms) {
            self.roll(log);
        }
    }
}
