//! When a log's records were appended by their leader. Followers copy these times with the records,
//! so that retention, compaction and producer expiry do not depend on when a replica got its copy.
//!
//! The list is sparse. Each entry is an upper bound for the records since the entry before, so a
//! decision taken from it can be late, but never early. It is exact at both ends of every segment,
//! and elsewhere late by at most a quarter of the record's age.

use std::collections::VecDeque;
use std::ops::Range;

use super::segment::SharedSegment;
use ringlane_schema::storage::AppendTimeT;

/// The time of records that no leader with a checked clock has dated yet, such as those of format 1.
/// They count as just appended, and take the next time that is known.
const UNKNOWN_MS: i64 = i64::MAX;
/// Appends this close together may share an entry, however young they are.
pub(super) const RESOLUTION_MS: i64 = 250;
/// With this, a week of steady appends takes about 70 entries besides those at segments' ends.
const AGE_FRACTION: u64 = 4;

#[derive(Debug, Default)]
pub(super) struct AppendTimes {
    /// By offset, up to the log's end. Those of unknown time come last.
    entries: Vec<AppendTimeT>,
    /// How many the last thinning left.
    thinned: usize,
}

/// Format 1 tells only of each segment's first batch whether its producer dated it.
pub(super) fn times_of_format_1(segments: &VecDeque<SharedSegment>) -> Vec<AppendTimeT> {
    let mut times = AppendTimes::default();
    for segment in segments {
        let info = &segment.borrow().info;
        if info.next_offset > info.base_offset {
            times.note(info.next_offset, None, info.first_timestamp < 0);
        }
    }
    times.entries
}

impl AppendTimes {
    /// `None` if the entries are not those of a log that ends at `end_offset`.
    pub fn restore(entries: Vec<AppendTimeT>, end_offset: i64) -> Option<Self> {
        let is_valid = entries.is_sorted_by(|one, next| one.end_offset < next.end_offset)
            && entries.last().is_none_or(|it| it.end_offset <= end_offset);
        let mut times = Self {
            thinned: entries.len(),
            entries,
        };
        if times.entries.last().map_or(0, |it| it.end_offset) < end_offset {
            times.note(end_offset, None, false);
        }
        is_valid.then_some(times)
    }

    pub fn entries(&self) -> &[AppendTimeT] {
        &self.entries
    }

    /// Accounts for a batch that ends at `end_offset`.
    pub fn note(&mut self, end_offset: i64, time_ms: Option<i64>, is_undated: bool) {
        if let Some(time_ms) = time_ms {
            self.date_unknown(time_ms);
        }
        let time_ms = time_ms.unwrap_or(UNKNOWN_MS);
        match self.entries.last_mut() {
            Some(last) if (last.time_ms, last.is_undated) == (time_ms, is_undated) => {
                last.end_offset = end_offset;
            }
            _ => {
                if self.entries.len() == self.entries.capacity() {
                    self.entries.reserve_exact(self.entries.len() / 4 + 1);
                }
                self.entries.push(AppendTimeT {
                    end_offset,
                    time_ms,
                    is_undated,
                });
            }
        }
    }

    pub fn has_unknown(&self) -> bool {
        (self.entries.last()).is_some_and(|it| it.time_ms == UNKNOWN_MS)
    }

    pub fn has_known(&self) -> bool {
        (self.entries.first()).is_some_and(|it| it.time_ms != UNKNOWN_MS)
    }

    /// Every record so far had been appended by `time_ms`.
    pub fn date_unknown(&mut self, time_ms: i64) {
        let latest_first = self.entries.iter_mut().rev();
        for entry in latest_first.take_while(|it| it.time_ms == UNKNOWN_MS) {
            entry.time_ms = time_ms;
        }
    }

    pub fn truncate(&mut self, end_offset: i64) {
        let staying = self
            .entries
            .partition_point(|it| it.end_offset < end_offset);
        self.entries.truncate(staying + 1);
        if let Some(last) = self.entries.get_mut(staying) {
            last.end_offset = end_offset;
        }
    }

    fn covering(&self, offsets: Range<i64>) -> &[AppendTimeT] {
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
    pub fn known(&self, offsets: Range<i64>) -> impl Iterator<Item = (i64, i64)> {
        let entries = self.covering(offsets).iter();
        (entries.take_while(|it| it.time_ms != UNKNOWN_MS)).map(|it| (it.end_offset, it.time_ms))
    }

    /// The time by which all of these offsets had been appended. It is `i64::MAX` if unknown.
    pub fn latest(&self, offsets: Range<i64>) -> i64 {
        let times = self.covering(offsets).iter().map(|it| it.time_ms);
        times.max().unwrap_or(UNKNOWN_MS)
    }

    /// As [`Self::latest`], of the batches that have no timestamp from their producer.
    pub fn latest_undated(&self, offsets: Range<i64>) -> Option<i64> {
        let undated = self.covering(offsets).iter().filter(|it| it.is_undated);
        undated.map(|it| it.time_ms).max()
    }

    /// The offset before which every record had been appended by `time_ms`.
    pub fn end_at(&self, time_ms: i64) -> i64 {
        // From the back, so that one time from a clock that was far ahead holds nothing up.
        let is_due = |it: &&AppendTimeT| it.time_ms <= time_ms && it.time_ms != UNKNOWN_MS;
        self.entries
            .iter()
            .rfind(is_due)
            .map_or(0, |it| it.end_offset)
    }

    /// Thinning after growth by a quarter keeps its cost for each append constant.
    pub fn is_crowded(&self) -> bool {
        self.entries.len() > self.thinned + self.thinned / 4 + 16
    }

    /// Merges neighbours that are close for their age. The times of the `exact` offsets, which are sorted, stay.
    pub fn thin(&mut self, exact: &[i64]) {
        let latest = self.entries.iter().rfind(|it| it.time_ms != UNKNOWN_MS);
        let latest_ms = latest.map_or(0, |it| it.time_ms);
        let mut exact = exact.iter().peekable();
        let (mut kept, mut start_offset, mut is_last_exact) = (0, i64::MIN, true);
        for place in 0..self.entries.len() {
            let mut entry = self.entries[place].clone();
            if let [.., before, last] = &self.entries[..kept]
                && !is_last_exact
            {
                let times = [before.time_ms, last.time_ms, entry.time_ms];
                let (earliest, latest) = (times.iter().min(), times.iter().max());
                let spread_ms = earliest.zip(latest).map_or(0, |(a, b)| a.abs_diff(*b));
                let allowed_ms = match entry.time_ms {
                    UNKNOWN_MS => 0,
                    time_ms => {
                        (latest_ms.abs_diff(time_ms) / AGE_FRACTION).max(RESOLUTION_MS as u64)
                    }
                };
                if spread_ms <= allowed_ms {
                    entry.time_ms = entry.time_ms.max(last.time_ms);
                    entry.is_undated |= last.is_undated;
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
        let mut times = AppendTimes::restore(Vec::new(), 10).unwrap();
        assert_eq!((times.end_at(i64::MAX), times.known(0..10).count()), (0, 0));
        times.note(11, Some(500), false);
        assert_eq!((times.end_at(499), times.end_at(500)), (0, 11));
    }

    #[test]
    fn a_year_of_appends_takes_few_entries() {
        let mut times = AppendTimes::default();
        for offset in 0..300_000 {
            times.note(offset + 1, Some(offset * 100_000), offset % 2 == 0);
            if times.is_crowded() {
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
            let (mut times, mut truth, mut now_ms) = (AppendTimes::default(), Vec::new(), 0);
            let exact = Vec::from_iter(exact);
            for (shift, step_ms, is_undated) in steps {
                now_ms += (step_ms << 10) >> shift;
                truth.push((now_ms, is_undated));
                times.note(truth.len() as i64, Some(now_ms), is_undated);
                if times.is_crowded() {
                    times.thin(&exact);
                }
            }
            for (offset, (time_ms, is_undated)) in (0..).zip(truth) {
                let late_ms = times.latest(offset..offset + 1) - time_ms;
                let allowed_ms = if exact.contains(&offset) { 0 } else { ((now_ms - time_ms) / 4).max(RESOLUTION_MS) };
                prop_assert!((0..=allowed_ms).contains(&late_ms), "{late_ms} ms late at {offset}");
                prop_assert!(times.end_at(time_ms - 1) <= offset);
                prop_assert!(!is_undated || times.latest_undated(offset..offset + 1) >= Some(time_ms));
            }
        }
    }
}
