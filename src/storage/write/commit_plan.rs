//! Chooses what the committer writes next.
//!
//! A bulk append is written to its segment first, in a *round* with the others, and only its extent then goes into
//! the journal. One round and one journal commit may be in flight together, so small appends to other logs pass the
//! bulk ones. Nothing else is reordered: a log's changes keep their order, and no change passes, or is passed by, one
//! that is not an append. Test: `small_appends_are_committed_while_another_logs_segment_write_hangs`.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::journal::entry::Change;
use crate::write::commit_queue::{ENTRY_BYTES, MAX_COMMIT_BYTES, Queued};

const MAX_ROUND_BYTES: u64 = 16 << 20;
/// While a round is in flight, a larger append waits for it, and may grow into a bulk one meanwhile. Through the
/// journal it would be written twice, just when the disk is busy.
const MAX_PASSING_BYTES: u64 = 8 << 10;

/// How far a change has come on its way to a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Queued,
    InRound,
    /// Its round, which began at this time, has ended. What did not reach the segment goes through the journal.
    Written(Instant),
}

fn is_written<S>(queued: &Queued<S>) -> bool {
    matches!(queued.stage, Stage::Written(_))
}

/// Whether a shard has recently committed so much that the disk's bandwidth matters more than its latency.
#[derive(Clone, Copy, Default)]
pub(super) struct RecentRate {
    window_started: Option<Instant>,
    bytes: u64,
    was_busy: bool,
}

impl RecentRate {
    const WINDOW: Duration = Duration::from_millis(100);
    /// 40 MB/s.
    const BUSY_BYTES: u64 = 4 << 20;

    pub fn add(&mut self, bytes: u64, now: Instant) {
        let age = now - *self.window_started.get_or_insert(now);
        if age >= Self::WINDOW {
            *self = Self {
                window_started: Some(now),
                bytes: 0,
                was_busy: self.bytes >= Self::BUSY_BYTES && age < 2 * Self::WINDOW,
            };
        }
        self.bytes += bytes;
    }

    pub fn is_busy(&mut self, now: Instant) -> bool {
        self.add(0, now);
        self.was_busy || self.bytes >= Self::BUSY_BYTES
    }
}

pub(super) struct Planner {
    most_journaled: u64,
    bulk_bytes: u64,
}

impl Planner {
    /// An append of `usual_bulk_bytes` is written straight to its segment. That is slower than the journal, but writes
    /// the bytes once instead of twice, so the threshold drops when the queue is long or the shard `is_busy`.
    pub fn new<S>(
        waiting: &VecDeque<Queued<S>>,
        most_journaled: u64,
        usual_bulk_bytes: u64,
        is_busy: bool,
    ) -> Self {
        let mut bytes = 0;
        let is_crowded = is_busy
            || waiting.iter().any(|queued| {
                bytes += queued.appended_bytes();
                bytes > 2 * MAX_COMMIT_BYTES
            });
        Self {
            most_journaled,
            bulk_bytes: usual_bulk_bytes / if is_crowded { 4 } else { 1 },
        }
    }

    fn needs_round<S>(&self, queued: &Queued<S>) -> bool {
        queued.stage == Stage::Queued && queued.appended_bytes() >= self.bulk_bytes
    }

    /// The positions of the appends for the next round.
    pub fn round<S>(&self, waiting: &VecDeque<Queued<S>>) -> Vec<usize> {
        let (mut positions, mut bytes) = (Vec::new(), 0);
        for (position, queued) in waiting.iter().enumerate() {
            if self.needs_round(queued) {
                bytes += queued.appended_bytes();
                if bytes > MAX_ROUND_BYTES && !positions.is_empty() {
                    break;
                }
                positions.push(position);
            }
        }
        // Each round costs a flush of each of its files. A small one therefore waits for the last round's commit,
        // whose acknowledgements bring more.
        let commits_a_round =
            || (self.commit(waiting, false).iter()).any(|&it| is_written(&waiting[it]));
        if (1..MAX_ROUND_BYTES / 2).contains(&bytes) && commits_a_round() {
            positions.clear();
        }
        positions
    }

    /// The positions of the changes for the next commit. There may be none while a round is in flight.
    pub fn commit<S>(&self, waiting: &VecDeque<Queued<S>>, is_round_in_flight: bool) -> Vec<usize> {
        let only_small = is_round_in_flight && !waiting.iter().any(is_written);
        let (mut positions, mut passed_logs) = (Vec::<usize>::new(), FxHashSet::default());
        let (mut journaled, mut written) = (0, 0);
        for (position, queued) in waiting.iter().enumerate() {
            let (bytes, log) = (queued.appended_bytes(), Rc::as_ptr(&queued.log));
            if !matches!(queued.change, Change::Append(_)) {
                if !passed_logs.is_empty() {
                    break;
                }
            } else if queued.stage == Stage::InRound
                || self.needs_round(queued)
                || (only_small && bytes > MAX_PASSING_BYTES)
                || passed_logs.contains(&log)
            {
                passed_logs.insert(log);
                continue;
            }
            match is_written(queued) {
                true => written += bytes,
                false => journaled += bytes + ENTRY_BYTES + queued.snapshot_bytes(),
            }
            if (journaled > self.most_journaled || written > MAX_ROUND_BYTES)
                && (positions.last()).is_some_and(|&last| !waiting[last].must_commit_with(queued))
            {
                break;
            }
            positions.push(position);
        }
        positions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_counts_for_the_next_window_and_not_after_a_pause() {
        let (mut rate, start) = (RecentRate::default(), Instant::now());
        rate.add(RecentRate::BUSY_BYTES, start);
        let is_busy_after = |ms| { rate }.is_busy(start + Duration::from_millis(ms));
        assert_eq!([50, 150, 250].map(is_busy_after), [true, true, false]);
    }
}
