//! When a log's records were appended by their leader. Followers copy these times with the records,
//! so that retention, compaction and producer expiry do not depend on when a replica got its copy.
//!
//! The list is sparse. Each entry is an upper bound for the records since the entry before, so a
//! decision taken from it can be late, but never early. It is exact at both ends of every segment,
//! and elsewhere late by at most a quarter of the record's age.

use std::collections::VecDeque;
use std::ops::Range;

use ringlane_protocol::{Offset, Timestamp};
use ringlane_schema::storage as stored;

use crate::log::segment::SharedSegment;

/// The time of records for which no leader with a checked clock has given one yet, such as those of format 1. They
/// count as just appended, and take the next time that is known.
const UNKNOWN_TIME: Timestamp = Timestamp::MAX;
/// Appends this close together may share an entry, however young they are.
pub(crate) const RESOLUTION_MS: i64 = 250;
/// An entry may be late by its age divided by this. A week of steady appends then takes about 70 entries, besides
/// those at the ends of segments.
const AGE_FRACTION: u64 = 4;

/// The leader had appended the records before `end_offset` by `time`.
#[derive(Clone, Debug)]
pub(crate) struct AppendTime {
    end_offset: Offset,
    time: Timestamp,
    /// Some batch since the previous entry has no timestamp from its producer.
    lacks_timestamp: bool,
}

impl AppendTime {
    pub fn from_stored(stored: &stored::AppendTimeT) -> Self {
        Self {
            end_offset: Offset(stored.end_offset),
            time: Timestamp(stored.time_ms),
            lacks_timestamp: stored.lacks_timestamp,
        }
    }

    pub fn to_stored(&self) -> stored::AppendTimeT {
        stored::AppendTimeT {
            end_offset: self.end_offset.0,
            time_ms: self.time.0,
            lacks_timestamp: self.lacks_timestamp,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct AppendTimes {
    /// Sorted by offset, up to the log end offset. Entries of unknown time come last.
    entries: Vec<AppendTime>,
    /// The number of entries that the last thinning left.
    thinned: usize,
}

/// Format 1 has no append times, and tells only of each segment's first batch whether it has a timestamp.
pub(crate) fn times_of_format_1(segments: &VecDeque<SharedSegment>) -> Vec<AppendTime> {
    let mut times = AppendTimes::default();
    for segment in segments {
        let info = &segment.borrow().info;
        if info.next_offset > info.base_offset {
            times.note(info.next_offset, None, info.first_timestamp.is_none());
        }
    }
    times.entries
}

impl AppendTimes {
    /// `None` if the entries are not those of a log that ends at `end_offset`.
    pub fn restore(entries: Vec<AppendTime>, end_offset: Offset) -> Option<Self> {
        let is_valid = entries.is_sorted_by(|one, next| one.end_offset < next.end_offset)
            && entries.last().is_none_or(|it| it.end_offset <= end_offset);
        let mut times = Self {
            thinned: entries.len(),
            entries,
        };
        if times
            .entries
            .last()
            .map_or(Offset::ZERO, |it| it.end_offset)
            < end_offset
        {
            times.note(end_offset, None, false);
        }
        is_valid.then_some(times)
    }

    pub fn entries(&self) -> &[AppendTime] {
        &self.entries
    }

    /// Accounts for a batch that ends at `end_offset`.
    pub fn note(&mut self, end_offset: Offset, time: Option<Timestamp>, lacks_timestamp: bool) {
        if let Some(time) = time {
            self.set_unknown_append_times(time);
        }
        let time = time.unwrap_or(UNKNOWN_TIME);
        match self.entries.last_mut() {
            Some(last) if (last.time, last.lacks_timestamp) == (time, lacks_timestamp) => {
                last.end_offset = end_offset;
            }
            _ => {
                if self.entries.len() == self.entries.capacity() {
                    self.entries.reserve_exact(self.entries.len() / 4 + 1);
                }
                self.entries.push(AppendTime {
                    end_offset,
                    time,
                    lacks_timestamp,
                });
            }
        }
    }

    pub fn has_unknown(&self) -> bool {
        (self.entries.last()).is_some_and(|it| it.time == UNKNOWN_TIME)
    }

    pub fn has_known(&self) -> bool {
        (self.entries.first()).is_some_and(|it| it.time != UNKNOWN_TIME)
    }

    /// Sets the unknown times: every record so far had been appended by `time`.
    pub fn set_unknown_append_times(&mut self, time: Timestamp) {
        let latest_first = self.entries.iter_mut().rev();
        for entry in latest_first.take_while(|it| it.time == UNKNOWN_TIME) {
            entry.time = time;
        }
    }

    pub fn truncate(&mut self, end_offset: Offset) {
        let staying = self
            .entries
            .partition_point(|it| it.end_offset < end_offset);
        self.entries.truncate(staying + 1);
        if let Some(last) = self.entries.get_mut(staying) {
            last.end_offset = end_offset;
        }
    }

    fn covering(&self, offsets: Range<Offset>) -> &[AppendTime] {
        let before = |offset| self.entries.partition_point(|it| it.end_offset <= offset);
        match offsets.is_empty() {
            true => &[],
            false => {
                &self.entries
                    [before(offsets.start)..self.entries.len().min(before(offsets.end - 1) + 1)]
            }
        }
    }

    /// Each known time of these offsets, with the offset at which it ends.
    pub fn known(&self, offsets: Range<Offset>) -> impl Iterator<Item = (Offset, Timestamp)> {
        let entries = self.covering(offsets).iter();
        (entries.take_while(|it| it.time != UNKNOWN_TIME)).map(|it| (it.end_offset, it.time))
    }

    /// The time by which all of these offsets had been appended, or [`Timestamp::MAX`] if that is unknown.
    pub fn latest(&self, offsets: Range<Offset>) -> Timestamp {
        let times = self.covering(offsets).iter().map(|it| it.time);
        times.max().unwrap_or(UNKNOWN_TIME)
    }

    /// As [`Self::latest`], of the batches that have no timestamp from their producer.
    pub fn latest_without_timestamp(&self, offsets: Range<Offset>) -> Option<Timestamp> {
        let undated = self
            .covering(offsets)
            .iter()
            .filter(|it| it.lacks_timestamp);
        undated.map(|it| it.time).max()
    }

    /// The offset before which every record had been appended by `time`.
    pub fn end_at(&self, time: Timestamp) -> Offset {
        // Searches from the back, so that one time from a clock that was far ahead does not block expiry.
        let is_due = |it: &&AppendTime| it.time <= time && it.time != UNKNOWN_TIME;
        self.entries
            .iter()
            .rfind(is_due)
            .map_or(Offset::ZERO, |it| it.end_offset)
    }

    /// Thinning after growth by a quarter keeps its cost for each append constant.
    pub fn needs_thinning(&self) -> bool {
        self.entries.len() > self.thinned + self.thinned / 4 + 16
    }

    /// Merges neighbouring entries whose times are close for their age. The times of the sorted `exact` offsets do
    /// not change.
    pub fn thin(&mut self, exact: &[Offset]) {
        let latest = self.entries.iter().rfind(|it| it.time != UNKNOWN_TIME);
        let newest = latest.map_or(Timestamp::ZERO, |it| it.time);
        let mut exact = exact.iter().peekable();
        let (mut kept, mut start_offset, mut is_last_exact) = (0, Offset(i64::MIN), true);
        for index in 0..self.entries.len() {
            let mut entry = self.entries[index].clone();
            if let [.., before, last] = &self.entries[..kept]
                && !is_last_exact
            {
                let times = [before.time, last.time, entry.time];
                let (earliest, latest) = (times.iter().min(), times.iter().max());
                let spread_ms = earliest.zip(latest).map_or(0, |(a, b)| a.0.abs_diff(b.0));
                let allowed_ms = match entry.time {
                    UNKNOWN_TIME => 0,
                    time => (newest.0.abs_diff(time.0) / AGE_FRACTION).max(RESOLUTION_MS as u64),
                };
                if spread_ms <= allowed_ms {
                    entry.time = entry.time.max(last.time);
                    entry.lacks_timestamp |= last.lacks_timestamp;
                    kept -= 1;
                }
            }
            is_last_exact = false;
            while let Some(&offset) = exact.next_if(|&&offset| offset < entry.end_offset) {
                is_last_exact |= offset >= start_offset;
            }
            start_offset = entry.end_offset;
            self.entries[kept] = entry;
            kept += 1;
        }
        self.entries.truncate(kept);
        self.thinned = kept;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn records_of_unknown_time_never_expire_until_they_take_the_next_known_one() {
        let mut times = AppendTimes::restore(Vec::new(), Offset(10)).unwrap();
        assert_eq!(
            (
                times.end_at(Timestamp::MAX),
                times.known(Offset::ZERO..Offset(10)).count()
            ),
            (Offset(0), 0)
        );
        times.note(Offset(11), Some(Timestamp(500)), false);
        assert_eq!(
            (times.end_at(Timestamp(499)), times.end_at(Timestamp(500))),
            (Offset(0), Offset(11))
        );
    }

    #[test]
    fn a_year_of_appends_takes_few_entries() {
        let mut times = AppendTimes::default();
        for offset in 0..300_000 {
            times.note(
                Offset(offset + 1),
                Some(Timestamp(offset * 100_000)),
                offset % 2 == 0,
            );
            if times.needs_thinning() {
                times.thin(&[]);
            }
        }
        assert!(times.entries.len() < 120, "{}", times.entries.len());
    }

    proptest! {
        #[test]
        fn a_time_is_never_early_and_is_late_by_a_quarter_of_its_age_at_most(
            steps in prop::collection::vec((0..20u32, 0..1000i64, any::<bool>()), 1..400),
            exact in prop::collection::btree_set(0..400i64, 0..10),
        ) {
            let (mut times, mut truth, mut now) = (AppendTimes::default(), Vec::new(), 0);
            let exact = Vec::from_iter(exact);
            for (shift, step_ms, lacks_timestamp) in steps {
                now += (step_ms << 10) >> shift;
                truth.push((now, lacks_timestamp));
                times.note(Offset(truth.len() as i64), Some(Timestamp(now)), lacks_timestamp);
                if times.needs_thinning() {
                    times.thin(&exact.iter().copied().map(Offset).collect::<Vec<_>>());
                }
            }
            for (offset, (time, lacks_timestamp)) in (0..).zip(truth) {
                let late_ms = times.latest(Offset(offset)..Offset(offset + 1)) - Timestamp(time);
                let allowed_ms = if exact.contains(&offset) { 0 } else { ((now - time) / 4).max(RESOLUTION_MS) };
                prop_assert!((0..=allowed_ms).contains(&late_ms), "{late_ms} ms late at {offset}");
                prop_assert!(times.end_at(Timestamp(time - 1)) <= Offset(offset));
                prop_assert!(!lacks_timestamp || times.latest_without_timestamp(Offset(offset)..Offset(offset + 1)) >= Some(Timestamp(time)));
            }
        }
    }
}
