//! Keeps the process's resident memory near what the pools account for. The allocator holds on to freed memory for
//! some seconds, and not everything that is allocated has a pool.

use std::ffi::c_long;
use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay;

use super::MemoryLimits;
use crate::host::resident_bytes;

const INTERVAL: Duration = Duration::from_millis(500);
/// The interval while resident memory is above three quarters of its limit, or rises fast.
const SHORT_INTERVAL: Duration = Duration::from_millis(25);
/// At each check with room to spare, one part in this many of the limit goes back to the caches.
const RECOVERY_DIVISOR: usize = 256;
/// Below this limit, what the allocator keeps between two checks could exceed the promised quarter.
const LEAST_TO_KEEP_FREED: usize = 192 << 20;

/// Returns the resident bytes afterwards.
pub(super) fn make_room(limit: usize, bytes: usize) -> usize {
    let resident = resident_bytes();
    if resident + bytes <= limit {
        return resident;
    }
    mimalloc::collect(true);
    resident_bytes()
}

/// Whether a cache may grow. Its chunks take more than they are charged, by as much as the allocator is fragmented.
pub(super) fn has_room_for_cache(limit: usize) -> bool {
    resident_bytes() < limit - limit / 8
}

/// What the watch asks of the pools.
#[derive(Clone, Copy, Default)]
pub(super) struct Pressure {
    /// What the caches are to do without.
    pub untracked: usize,
    /// Resident memory is well past its limit, so state must stop growing.
    pub is_critical: bool,
    /// Resident memory, if it is past what is promised.
    pub excessive_bytes: Option<usize>,
}

pub(super) struct Watch {
    limits: MemoryLimits,
    resident: usize,
    is_near_limit: bool,
    untracked: usize,
    /// The allocator's own setting for how long it keeps freed memory.
    purge_delay_ms: c_long,
}

impl Watch {
    pub fn new(limits: MemoryLimits) -> Self {
        let watch = Self {
            limits,
            resident: 0,
            is_near_limit: false,
            untracked: 0,
            purge_delay_ms: mimalloc::option_get(mi_option_purge_delay),
        };
        limits
            .resident
            .inspect(|&limit| watch.set_purge_delay(limit));
        watch
    }

    /// Returning freed memory at once costs a page fault for each page that is used again.
    fn set_purge_delay(&self, limit: usize) {
        let may_keep = limit >= LEAST_TO_KEEP_FREED && self.untracked == 0;
        let delay_ms = self.purge_delay_ms * c_long::from(may_keep);
        if mimalloc::option_get(mi_option_purge_delay) != delay_ms {
            mimalloc::option_set(mi_option_purge_delay, delay_ms);
        }
    }

    pub fn interval(&self) -> Duration {
        match self.is_near_limit {
            true => SHORT_INTERVAL,
            false => INTERVAL,
        }
    }

    pub fn check(&mut self) -> Pressure {
        let Some(limit) = self.limits.resident else {
            return Pressure::default();
        };
        let resident = make_room(limit, 0);
        let before = std::mem::replace(&mut self.resident, resident);
        self.is_near_limit = resident > limit / 4 * 3 || resident > before + limit / 64;
        if resident > limit {
            self.untracked = (self.untracked + resident - limit).min(self.limits.total);
        } else if resident < limit - limit / 16 {
            self.untracked = self.untracked.saturating_sub(limit / RECOVERY_DIVISOR);
        }
        self.set_purge_delay(limit);
        Pressure {
            untracked: self.untracked,
            is_critical: resident > limit + limit / 8,
            excessive_bytes: (resident > limit + limit / 4).then_some(resident),
        }
    }
}
