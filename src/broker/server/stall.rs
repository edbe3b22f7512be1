//! Detects a client that has stopped sending or reading while it holds memory that others wait for.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How often a wait on a socket is interrupted to check for a stall.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Moving less than this in [`TIMEOUT`] is a stall. It matters only while others wait for memory.
const STEP_BYTES: usize = 32 << 10;
/// Longer than a healthy client's garbage collection, or a few retransmissions.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout for a while after a stalled client was closed. Hundreds like it may be queued for
/// the same memory, and each would cost a full timeout.
const SHORT_TIMEOUT: Duration = Duration::from_millis(250);
const SHORT_TIMEOUT_PERIOD: Duration = Duration::from_secs(3);

thread_local! {
    static LAST_EVICTION: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(super) struct StallDetector {
    bytes: usize,
    /// Set by the first check after the last [`STEP_BYTES`], so that a socket that never blocks
    /// reads no clock.
    slow_since: Option<Instant>,
}

impl StallDetector {
    pub fn since(start: Instant) -> Self {
        Self {
            bytes: 0,
            slow_since: Some(start),
        }
    }

    pub fn record(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes >= STEP_BYTES {
            *self = Self::default();
        }
    }

    /// Whether to close the connection. `is_wanted`: others wait for the memory that it holds.
    pub fn should_close(&mut self, now: Instant, is_wanted: bool) -> bool {
        let timeout = match LAST_EVICTION.get() {
            Some(last) if now - last < SHORT_TIMEOUT_PERIOD => SHORT_TIMEOUT,
            _ => TIMEOUT,
        };
        let should_close = now - *self.slow_since.get_or_insert(now) >= timeout && is_wanted;
        if should_close {
            LAST_EVICTION.set(Some(now));
        }
        should_close
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_is_shorter_right_after_another_client_stalled() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let should_close = |from, to| StallDetector::since(at(from)).should_close(at(to), true);
        assert!(!should_close(0, 1900));
        assert!(should_close(0, 2000));
        assert!(!should_close(2000, 2200));
        assert!(should_close(2000, 2300));
        assert!(!should_close(5000, 6000));
    }

    #[test]
    fn a_slow_client_is_closed_only_if_others_wait_for_its_memory() {
        let start = Instant::now();
        let (mut slow, mut fast) = (StallDetector::since(start), StallDetector::since(start));
        slow.record(STEP_BYTES - 1);
        fast.record(STEP_BYTES);
        assert!(!fast.should_close(start + TIMEOUT, true));
        assert!(!slow.should_close(start + TIMEOUT, false));
        assert!(slow.should_close(start + TIMEOUT, true));
    }
}
