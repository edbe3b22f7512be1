//! Checking a node's time of day against the majority's.
//!
//! Heartbeats carry each node's time, and the controller answers with the time on which a majority
//! agrees. A node carries that forward by its monotonic clock, so it sees a jump of its own at once.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Instant;

use ringlane_runtime::{now, wall_ms};

pub const MAX_SKEW_MS: u64 = 5 * 60_000;
/// An answer that took longer was held up, and its time is stale.
const MAX_DELAY_MS: u64 = 10_000;
const NOT_HEARD: i64 = i64::MIN;

/// The median of the times, if more than half of `node_count` nodes are close to it.
pub fn majority_ms(mut times_ms: Vec<i64>, node_count: usize) -> Option<i64> {
    times_ms.sort_unstable();
    let median = *times_ms.get(times_ms.len() / 2)?;
    let close = times_ms
        .iter()
        .filter(|it| it.abs_diff(median) <= MAX_SKEW_MS);
    (2 * close.count() > node_count).then_some(median)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockCheck {
    /// The node's clock is close to the majority's, or the node is alone.
    Passed,
    /// It is this far ahead of the majority's, or behind if that is negative.
    Skewed { by_ms: i64 },
    /// No majority has agreed on the time since the node started.
    Pending,
}

#[derive(Clone, Copy, Debug)]
pub struct Time {
    /// The majority's if the node's clock is skewed, and otherwise its own.
    pub ms: i64,
    pub check: ClockCheck,
}

impl Time {
    /// Only this may decide that something has expired.
    pub fn checked_ms(self) -> Option<i64> {
        (self.check == ClockCheck::Passed).then_some(self.ms)
    }
}

/// The controller's thread sets it, and the shards read it.
pub struct MajorityClock {
    origin: Instant,
    at_origin_ms: AtomicI64,
}

impl MajorityClock {
    pub fn new() -> Self {
        Self {
            origin: now(),
            at_origin_ms: NOT_HEARD.into(),
        }
    }

    fn elapsed_ms(&self) -> i64 {
        (now() - self.origin).as_millis() as i64
    }

    /// `asked_ms` is this node's time when it sent the heartbeat that was answered.
    pub fn set(&self, majority_ms: i64, asked_ms: i64) {
        if wall_ms().abs_diff(asked_ms) <= MAX_DELAY_MS {
            self.at_origin_ms
                .store(majority_ms.saturating_sub(self.elapsed_ms()), Relaxed);
        }
    }

    /// The time of a node that is one of `node_count`.
    pub fn time(&self, node_count: usize) -> Time {
        let own_ms = wall_ms();
        let (ms, check) = match self.at_origin_ms.load(Relaxed) {
            _ if node_count <= 1 => (own_ms, ClockCheck::Passed),
            NOT_HEARD => (own_ms, ClockCheck::Pending),
            at_origin_ms => match at_origin_ms.saturating_add(self.elapsed_ms()) {
                ms if ms.abs_diff(own_ms) <= MAX_SKEW_MS => (own_ms, ClockCheck::Passed),
                ms => (
                    ms,
                    ClockCheck::Skewed {
                        by_ms: own_ms.saturating_sub(ms),
                    },
                ),
            },
        };
        Time { ms, check }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_more_than_half_of_all_nodes_make_a_majority() {
        const FAR: i64 = MAX_SKEW_MS as i64 + 1;
        assert_eq!(majority_ms(vec![-FAR, 5, 0], 3), Some(0));
        assert_eq!(majority_ms(vec![0, 5], 3), Some(5));
        assert_eq!(majority_ms(vec![0, FAR], 3), None);
        assert_eq!(majority_ms(vec![0, FAR, 2 * FAR], 3), None);
        assert_eq!(majority_ms(vec![0, 0, FAR, FAR], 4), None);
        assert_eq!(majority_ms(vec![0], 2), None);
        assert_eq!(majority_ms(Vec::new(), 0), None);
    }
}
