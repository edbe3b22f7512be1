//! Judges a client that holds memory while the broker waits for its socket.

use std::time::{Duration, Instant};

use crate::runtime::now;

/// How often a wait on a socket is interrupted to ask.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Moving less than this in [`PATIENCE`] is a stall. It matters only while others wait for memory.
const STEP_BYTES: usize = 32 << 10;
const PATIENCE: Duration = Duration::from_millis(250);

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

    pub fn is_stalled(&mut self) -> bool {
        let now = now();
        now - *self.slow_since.get_or_insert(now) >= PATIENCE
    }
}
