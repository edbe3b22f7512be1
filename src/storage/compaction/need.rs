//! How far a log has been compacted, and whether it is due again.

use std::ops::Range;

use super::CompactionRule;
use crate::log::{Derived, Log, SegmentSummary};
use ringlane_schema::storage::{CompactionPassT, TombstonesT};

/// Tombstones expire in this many steps per retention time, which bounds what a log has to remember.
const EXPIRY_STEPS: i64 = 32;

#[derive(Default)]
pub(crate) struct Progress {
    /// No two records before this offset have the same key.
    pub clean_offset: i64,
    /// Where the tombstones before it are, oldest first.
    pub tombstones: Vec<TombstonesT>,
}

impl Progress {
    pub fn note(&mut self, pass: &CompactionPassT) {
        self.clean_offset = pass.clean_offset;
        self.forget_before(pass.expired_before);
        let new = &pass.tombstones;
        match self.tombstones.last_mut() {
            _ if new.from == new.to => {}
            Some(last) if last.since_ms >= pass.joins_since_ms => {
                (last.to, last.since_ms) = (new.to, new.since_ms.max(last.since_ms))
            }
            _ => self.tombstones.push(new.clone()),
        }
    }

    pub fn truncate(&mut self, end_offset: i64) {
        self.clean_offset = self.clean_offset.min(end_offset);
        self.tombstones.retain_mut(|range| {
            range.to = range.to.min(end_offset);
            range.from < range.to
        });
    }

    pub fn forget_before(&mut self, offset: i64) {
        self.tombstones.retain(|range| range.to > offset);
    }
}

pub(super) fn start_of_step(time_ms: i64, rule: CompactionRule) -> i64 {
    let step_ms = (rule.delete_retention_ms / EXPIRY_STEPS).max(1);
    time_ms - time_ms % step_ms
}

pub(super) struct Need {
    /// The offsets whose keys are due to be mapped. It starts at the clean offset.
    pub dirty: Range<i64>,
    /// The offsets among which tombstones are due to go.
    pub expired: Range<i64>,
    urgency: Option<f64>,
}

impl<S: Derived> Log<S> {
    /// `None` if compaction is not due. Otherwise the share of the log that is uncompacted, plus one
    /// if some of that is overdue.
    pub fn compaction_need(
        &self,
        rule: CompactionRule,
        stable_offset: i64,
        now_ms: i64,
    ) -> Option<f64> {
        let urgency = self.need(rule, stable_offset, now_ms).urgency;
        urgency.filter(|_| self.may_be_compacted())
    }

    pub(super) fn may_be_compacted(&self) -> bool {
        !self.is_damaged() && self.pins.get() == 0
    }

    /// The offset before which every replica has the tombstones and markers, and their leader
    /// appended them at least `delete.retention.ms` ago.
    pub(super) fn expires_below(&self, rule: CompactionRule, now_ms: i64) -> i64 {
        let old_before = self.end_at_time(now_ms.saturating_sub(rule.delete_retention_ms));
        match rule.trusts_clock {
            true => old_before.min(rule.tombstones_below),
            false => 0,
        }
    }

    pub(super) fn need(&self, rule: CompactionRule, stable_offset: i64, now_ms: i64) -> Need {
        let contents = self.contents.borrow();
        let times = &contents.append_times;
        let is_late = |segment: &SegmentSummary| {
            rule.trusts_clock && times.began_over(segment, rule.max_lag_ms, now_ms)
        };
        let limit = stable_offset.min(contents.flushed_offset);
        let clean_offset = contents.compaction.clean_offset.max(contents.start_offset);
        let mut dirty = clean_offset..clean_offset;
        let (mut bytes, mut dirty_bytes, mut is_overdue) = (0.0, 0.0, false);
        for segment in contents.segments.iter().map(|segment| segment.borrow()) {
            let info = &segment.info;
            if info.next_offset > clean_offset {
                let is_young = rule.min_lag_ms > 0
                    && (!rule.trusts_clock || times.newest_age_ms(info, now_ms) < rule.min_lag_ms);
                if !segment.sealed || info.next_offset > limit || is_young {
                    break;
                }
                let span = info.next_offset - info.base_offset;
                let share = span.min(info.next_offset - clean_offset) as f64 / span as f64;
                dirty_bytes += share * info.bytes as f64;
                dirty.end = info.next_offset;
                is_overdue |= is_late(info);
            }
            bytes += info.bytes as f64;
        }
        let ratio = dirty_bytes / f64::max(bytes, 1.0);
        if ratio < rule.min_dirty_ratio && !is_overdue {
            dirty.end = dirty.start;
        }

        let tombstones = &contents.compaction.tombstones;
        let expires_below = limit.min(self.expires_below(rule, now_ms));
        // A consumer may have read a key's old value here until the pass that met its tombstone.
        // So that time counts too. It can only delay the expiry.
        let has_expired = |range: &&TombstonesT| {
            now_ms.saturating_sub(range.since_ms) >= rule.delete_retention_ms
                && range.to <= expires_below
        };
        let last = tombstones.iter().take_while(has_expired).last();
        let expired = last.map_or(0..0, |last| tombstones[0].from..last.to);

        is_overdue |= is_late(&contents.active().borrow().info);
        let is_due = is_overdue || !dirty.is_empty() || !expired.is_empty();
        Need {
            dirty,
            expired,
            urgency: is_due.then_some(ratio + f64::from(is_overdue)),
        }
    }
}
