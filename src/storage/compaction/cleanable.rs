//! Decides whether a log is due for a cleaner pass, and which offsets the pass covers.

use std::ops::Range;

use ringlane_protocol::{Offset, Timestamp};

use crate::compaction::CleanerConfig;
use crate::compaction::checkpoint::TombstoneRange;
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment_info::SegmentInfo;

pub(super) struct CleanableRanges {
    /// The offsets that are due for the offset map. The range starts at the first dirty offset.
    pub dirty: Range<Offset>,
    /// The offsets whose tombstones are due for removal.
    pub expired: Range<Offset>,
    urgency: Option<f64>,
}

impl<S: ProducerTracker> Log<S> {
    /// `None` if compaction is not due. Otherwise the log's dirty ratio, plus one if `max.compaction.lag.ms` has
    /// passed (KIP-354).
    pub fn compaction_priority(
        &self,
        config: CleanerConfig,
        last_stable_offset: Offset,
        now: Timestamp,
    ) -> Option<f64> {
        let urgency = self.cleanable(config, last_stable_offset, now).urgency;
        urgency.filter(|_| self.may_be_compacted())
    }

    pub(super) fn may_be_compacted(&self) -> bool {
        !self.is_damaged() && !self.is_cleaner_paused()
    }

    /// The offset before which every replica has the tombstones and markers, and their leader
    /// appended them at least `delete.retention.ms` ago.
    pub(super) fn expires_below(&self, config: CleanerConfig, now: Timestamp) -> Offset {
        let old_before = self.end_at_time(now.saturating_sub(config.delete_retention_ms));
        match config.trusts_clock {
            true => old_before.min(config.tombstones_below),
            false => Offset::ZERO,
        }
    }

    pub(super) fn cleanable(
        &self,
        config: CleanerConfig,
        last_stable_offset: Offset,
        now: Timestamp,
    ) -> CleanableRanges {
        let contents = self.contents();
        let times = &contents.append_times;
        let is_late = |segment: &SegmentInfo| {
            config.trusts_clock && times.is_older_than(segment, config.max_lag_ms, now)
        };
        let limit = last_stable_offset.min(contents.flushed_offset());
        let first_dirty_offset = contents
            .compaction
            .first_dirty_offset()
            .max(contents.log_start_offset());
        let mut dirty = first_dirty_offset..first_dirty_offset;
        let (mut bytes, mut dirty_bytes, mut is_overdue) = (0.0, 0.0, false);
        for segment in contents.segments().iter().map(|segment| segment.borrow()) {
            let info = &segment.info;
            if info.next_offset > first_dirty_offset {
                let is_young = config.min_lag_ms > 0
                    && (!config.trusts_clock || times.newest_age_ms(info, now) < config.min_lag_ms);
                if !segment.sealed || info.next_offset > limit || is_young {
                    break;
                }
                let span = info.next_offset - info.base_offset;
                let share = span.min(info.next_offset - first_dirty_offset) as f64 / span as f64;
                dirty_bytes += share * info.bytes as f64;
                dirty.end = info.next_offset;
                is_overdue |= is_late(info);
            }
            bytes += info.bytes as f64;
        }
        let ratio = dirty_bytes / f64::max(bytes, 1.0);
        if ratio < config.min_dirty_ratio && !is_overdue {
            dirty.end = dirty.start;
        }

        let tombstones = contents.compaction.tombstones();
        let expires_below = limit.min(self.expires_below(config, now));
        // A consumer may have read a key's old value until the pass that first saw its tombstone, so the retention
        // counts from that pass too. Test:
        // `a_tombstone_stays_for_its_retention_after_the_pass_that_met_it_even_over_restarts`.
        let has_expired = |range: &&TombstoneRange| {
            range.since != TombstoneRange::PINNED
                && now.saturating_since(range.since) >= config.delete_retention_ms
                && range.to <= expires_below
        };
        let last = tombstones.iter().take_while(has_expired).last();
        let expired = last.map_or(Offset::ZERO..Offset::ZERO, |last| {
            tombstones[0].from..last.to
        });

        is_overdue |= is_late(&contents.active().borrow().info);
        let is_due = is_overdue || !dirty.is_empty() || !expired.is_empty();
        CleanableRanges {
            dirty,
            expired,
            urgency: is_due.then_some(ratio + f64::from(is_overdue)),
        }
    }
}
