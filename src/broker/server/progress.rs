//! Judges a client that holds memory while the broker waits for its socket.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How often a wait on a socket is interrupted to ask.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Moving less than this in [`TIMEOUT`] is a stall. It matters only while others wait for memory.
const STEP_BYTES: usize = 32 << 10;
/// Longer than a healthy client's garbage collection, or a few retransmissions.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Once one client has had to go, hundreds like it may stand between the others and their turn.
const SHORT_TIMEOUT: Duration = Duration::from_millis(250);
const SHORT_FOR: Duration = Duration::from_secs(3);

thread_local! {
    static LAST_EVICTION: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(super) struct Progress {
    bytes: usize,
    /// Set by the first question since the last step, so that a socket that never blocks reads no clock.
    slow_since: Option<Instant>,
}

impl Progress {
    pub fn since(start: Instant) -> Self {
        Self {
            bytes: 0,
            slow_since: Some(start),
        }
    }

    pub fn note(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes >= STEP_BYTES {
            *self = Self::default();
        }
    }

    /// Whether to close the connection. `is_wanted`: others wait for the memory that it holds.
    pub fn must_go(&mut self, now: Instant, is_wanted: bool) -> bool {
        let patience = match LAST_EVICTION.get() {
            Some(last) if now - last < SHORT_FOR => SHORT_TIMEOUT,
            _ => TIMEOUT,
        };
        let must_go = now - *self.slow_since.get_or_insert(now) >= patience && is_wanted;
        if must_go {
            LAST_EVICTION.set(Some(now));
        }
        must_go
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_forgiven_except_right_after_a_stall() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let must_go = |from, to| Progress::since(at(from)).must_go(at(to), true);
        assert!(!must_go(0, 1900));
        assert!(must_go(0, 2000));
        assert!(!must_go(2000, 2200));
        assert!(must_go(2000, 2300));
        assert!(!must_go(5000, 6000));
    }

    #[test]
    fn a_trickle_is_a_stall_but_only_if_it_is_in_the_way() {
        let start = Instant::now();
        let (mut trickle, mut flow) = (Progress::since(start), Progress::since(start));
        trickle.note(STEP_BYTES - 1);
        flow.note(STEP_BYTES);
        assert!(!flow.must_go(start + TIMEOUT, true));
        assert!(!trickle.must_go(start + TIMEOUT, false));
        assert!(trickle.must_go(start + TIMEOUT, true));
    }
}
