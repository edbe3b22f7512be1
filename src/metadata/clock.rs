//! Checks a node's wall clock against the majority's, so that one wrong clock cannot expire data.
//!
//! Heartbeats carry each node's time, and the controller answers with the time on which a majority agrees. A
//! node advances that time by its monotonic clock, so it notices a jump of its own wall clock at once.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringlane_protocol::Timestamp;
use ringlane_runtime::{now, wall_ms};

pub const MAX_SKEW_MS: u64 = 5 * 60_000;
/// The time in a heartbeat response that took longer than this is stale, and is ignored.
const MAX_DELAY_MS: u64 = 10_000;
const NOT_HEARD: i64 = i64::MIN;

/// The median of the times, if more than half of `node_count` nodes are close to it.
pub fn majority_ms(mut times_ms: Vec<Timestamp>, node_count: usize) -> Option<Timestamp> {
    times_ms.sort_unstable();
    let median = *times_ms.get(times_ms.len() / 2)?;
    let close = times_ms
        .iter()
        .filter(|it| it.0.abs_diff(median.0) <= MAX_SKEW_MS);
    (2 * close.count() > node_count).then_some(median)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockCheck {
    /// The node's clock is close to the majority's, or the node is alone.
    Passed,
    /// The node's clock is this far ahead of the majority's, or behind if negative.
    Skewed { by_ms: i64 },
    /// No majority has agreed on the time since the node started.
    Pending,
}

#[derive(Clone, Copy, Debug)]
pub struct Time {
    /// The majority's time if the node's clock is skewed, and otherwise the node's own.
    pub ms: Timestamp,
    pub check: ClockCheck,
}

impl Time {
    /// The time, if a majority confirms it. Retention and expiry must use no other.
    pub fn checked_ms(self) -> Option<Timestamp> {
        (self.check == ClockCheck::Passed).then_some(self.ms)
    }
}

/// The majority's time. The controller's thread sets it, and the shards read it.
pub struct MajorityClock {
    origin: Instant,
    at_origin_ms: AtomicI64,
}

impl Default for MajorityClock {
    fn default() -> Self {
        Self {
            origin: now(),
            at_origin_ms: NOT_HEARD.into(),
        }
    }
}

impl MajorityClock {
    fn elapsed_ms(&self) -> i64 {
        (now() - self.origin).as_millis() as i64
    }

    /// `asked_ms` is this node's time when it sent the heartbeat that was answered.
    pub fn set(&self, majority_ms: Timestamp, asked_ms: Timestamp) {
        if wall_ms().abs_diff(asked_ms.0) <= MAX_DELAY_MS {
            self.at_origin_ms
                .store(majority_ms.saturating_sub(self.elapsed_ms()).0, Relaxed);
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
        Time {
            ms: Timestamp(ms),
            check,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_more_than_half_of_all_nodes_make_a_majority() {
        const FAR: i64 = MAX_SKEW_MS as i64 + 1;
        let majority_ms = |times: Vec<i64>, node_count| {
            majority_ms(times.into_iter().map(Timestamp).collect(), node_count).map(|it| it.0)
        };
        assert_eq!(majority_ms(vec![-FAR, 5, 0], 3), Some(0));
        assert_eq!(majority_ms(vec![0, 5], 3), Some(5));
        assert_eq!(majority_ms(vec![0, FAR], 3), None);
        assert_eq!(majority_ms(vec![0, FAR, 2 * FAR], 3), None);
        assert_eq!(majority_ms(vec![0, 0, FAR, FAR], 4), None);
        assert_eq!(majority_ms(vec![0], 2), None);
        assert_eq!(majority_ms(Vec::new(), 0), None);
    }
}
