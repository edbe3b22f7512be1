//! Bounds on what a client can make the broker log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ringlane_runtime::now;

const LINES_PER_WINDOW: u64 = 20;
const WINDOW: Duration = Duration::from_secs(10);
/// Clients choose names of up to 32 KiB.
const SHOWN_BYTES: usize = 300;

/// Keeps a client that retries for ever from flooding the log.
#[derive(Default)]
pub struct LogLimit {
    since: Cell<Option<Instant>>,
    logged: Cell<u64>,
    suppressed: Cell<u64>,
}

impl LogLimit {
    /// `None` if the line must be suppressed, or else the number of lines suppressed since the last
    /// one.
    pub fn admit(&self) -> Option<u64> {
        if self.since.get().is_none_or(|since| now() - since >= WINDOW) {
            self.since.set(Some(now()));
            self.logged.set(0);
        }
        if self.logged.get() == LINES_PER_WINDOW {
            self.suppressed.update(|count| count + 1);
            return None;
        }
        self.logged.update(|count| count + 1);
        Some(self.suppressed.take())
    }

    /// Admits only the first line of each window.
    pub fn admit_first(&self) -> bool {
        self.admit().is_some() && self.logged.get() == 1
    }
}

/// Truncates text from a client for the log.
pub fn shown(text: &str) -> &str {
    &text[..text.floor_char_boundary(SHOWN_BYTES)]
}
