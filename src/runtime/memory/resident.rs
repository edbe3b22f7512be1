//! Keeps the process's resident memory near what the pools account for. The allocator holds on to freed memory for
//! some seconds, and not everything that is allocated has a pool.

use std::time::Duration;

use super::MemoryLimits;
use crate::host::resident_bytes;

const INTERVAL: Duration = Duration::from_millis(500);
/// The interval while resident memory is above three quarters of its limit.
const SHORT_INTERVAL: Duration = Duration::from_millis(25);
/// At each check with room to spare, one part in this many of the limit goes back to the caches.
const RECOVERY_DIVISOR: usize = 256;

/// Returns the resident bytes afterwards.
pub(super) fn make_room(limit: usize, bytes: usize) -> usize {
    let resident = resident_bytes();
    if resident + bytes <= limit {
        return resident;
    }
    mimalloc::collect(true);
    resident_bytes()
}

pub(super) struct Watch {
    limits: MemoryLimits,
    is_near_limit: bool,
    untracked: usize,
}

impl Watch {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            limits,
            is_near_limit: false,
            untracked: 0,
        }
    }

    pub fn interval(&self) -> Duration {
        match self.is_near_limit {
            true => SHORT_INTERVAL,
            false => INTERVAL,
        }
    }

    /// Returns how much the caches are to do without.
    pub fn check(&mut self) -> usize {
        let Some(limit) = self.limits.resident else {
            return 0;
        };
        let resident = make_room(limit, 0);
        self.is_near_limit = resident > limit / 4 * 3;
        if resident > limit {
            self.untracked = (self.untracked + resident - limit).min(self.limits.total);
        } else if resident < limit - limit / 16 {
            self.untracked = self.untracked.saturating_sub(limit / RECOVERY_DIVISOR);
        }
        self.untracked
    }
}
