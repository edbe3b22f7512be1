//! Tells a disk that is stuck from one that is only busy. A busy disk keeps writes waiting too, but moves
//! data all the while.

use std::time::{Duration, Instant};

use ringlane_runtime::{DiskProgress, Progress};

/// The longest that one operation may wait while the disk completes others.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Sample {
    /// For each thread.
    pub disks: Vec<DiskProgress>,
    /// Since when each journal commit, and a write of the metadata log, has made no progress. They may be
    /// retrying an operation that fails at once, which the disk does not show as waiting.
    pub blocked_since: Vec<Instant>,
}

impl Sample {
    /// The time from which the node counts as having made no progress, if it is waiting.
    fn stuck_since(&self) -> Option<Instant> {
        let kinds: [fn(&DiskProgress) -> Progress; 2] = [|it| it.reads, |it| it.writes];
        let of_kinds = kinds.into_iter().filter_map(|kind| {
            let oldest = (self.disks.iter().filter_map(|it| kind(it).waiting_since)).min()?;
            // Progress of writes excuses a waiting read, which may be queued behind them. Progress of reads
            // excuses no write, since a frozen filesystem still reads.
            let progress_of =
                |it: &DiskProgress| kind(it).last_progress.max(it.writes.last_progress);
            let last_progress = self.disks.iter().filter_map(progress_of).max();
            Some(last_progress.map_or(oldest, |at| at.clamp(oldest, oldest + LONGEST_WAIT)))
        });
        let blocked = self.blocked_since.iter().map(|&since| since + LONGEST_WAIT);
        of_kinds.chain(blocked).min()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskState {
    Moving,
    /// An operation has waited since before the last heartbeat, and the disk has made no progress.
    Waiting,
    /// As `Waiting`, for a whole session.
    Stalled,
}

#[derive(Default)]
pub struct StallDetector {
    last_moved: Option<Instant>,
    /// A node that has stalled sends no heartbeat before this time. With a disk that takes longer than a
    /// session for each write, it would otherwise be fenced and unfenced at every write.
    probation_ends: Option<Instant>,
}

impl StallDetector {
    /// Call once for each heartbeat interval. `None` is for a shard that has not answered.
    pub fn check(&mut self, sample: Option<&Sample>, session: Duration, now: Instant) -> DiskState {
        // At the first check the node has only just recovered, so its disk has moved.
        let is_first = self.last_moved.is_none();
        let last_moved = *self.last_moved.get_or_insert(now);
        let has_moved = sample
            .is_some_and(|it| is_first || it.stuck_since().is_none_or(|since| since >= last_moved));
        if has_moved {
            self.last_moved = Some(now);
            self.probation_ends.take_if(|at| *at <= now);
        } else if self.probation_ends.is_some() || now - last_moved >= session {
            self.probation_ends = Some(now + session / 2);
        }
        match (self.probation_ends, has_moved) {
            (Some(_), _) => DiskState::Stalled,
            (None, true) => DiskState::Moving,
            (None, false) => DiskState::Waiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: Duration = Duration::from_secs(3);

    /// The state at each half second, for writes that are `(waiting since, last progress)` in ms.
    fn states(steps: u64, writes: impl Fn(u64) -> Vec<(Option<u64>, u64)>) -> Vec<DiskState> {
        let (start, mut detector) = (Instant::now(), StallDetector::default());
        let at = |ms| start + Duration::from_millis(ms);
        let disk = |(waiting, last): (Option<u64>, u64)| DiskProgress {
            writes: Progress {
                waiting_since: waiting.map(at),
                last_progress: Some(at(last)),
                last_success: None,
            },
            ..Default::default()
        };
        let check = |ms| {
            let sample = Sample {
                disks: writes(ms).into_iter().map(disk).collect(),
                ..Default::default()
            };
            detector.check(Some(&sample), SESSION, at(ms))
        };
        (0..steps).map(|step| 500 * step).map(check).collect()
    }

    #[test]
    fn a_long_queue_that_moves_is_healthy() {
        let states = states(100, |ms| {
            let step = ms / 400 * 400;
            vec![(Some(ms.saturating_sub(8000)), 0), (Some(step), step)]
        });
        assert!(
            states.iter().all(|&it| it == DiskState::Moving),
            "{states:?}"
        );
    }

    #[test]
    fn a_hung_disk_stalls_until_it_has_moved_for_a_while() {
        let states = states(30, |ms| {
            vec![((200..10_000).contains(&ms).then_some(200), 0)]
        });
        assert_eq!(
            states[1..4],
            [DiskState::Moving, DiskState::Waiting, DiskState::Waiting]
        );
        assert!(states[7..22].iter().all(|&it| it == DiskState::Stalled));
        assert_eq!(states[22], DiskState::Moving);
    }

    #[test]
    fn one_write_that_hangs_among_others_stalls_the_node() {
        let states = states(40, |ms| vec![(Some(0), 0), (None, ms)]);
        assert_eq!(
            (states[20], states[28]),
            (DiskState::Moving, DiskState::Stalled)
        );
    }

    #[test]
    fn a_disk_that_takes_longer_than_a_session_for_each_write_stays_stalled() {
        let states = states(100, |ms| vec![(Some(ms / 4200 * 4200), ms / 4200 * 4200)]);
        assert!(states[7..].iter().all(|&it| it == DiskState::Stalled));
    }
}
