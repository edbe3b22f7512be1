//! Free space. Appends are refused while there is still room for everything already accepted, so
//! that write-behind, checkpoints, deletion and restart keep working on a full disk.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringlane_runtime::{Disk, now};

/// For the controller, the filesystem's own needs, and the broker's own records.
pub(super) const RESERVE_BYTES: i64 = 8 << 20;
/// The part of that which not even the broker's own records take.
const LAST_BYTES: i64 = 2 << 20;
/// The filesystem is asked again after this many bytes or this long.
const SAMPLE_BYTES: u64 = 1 << 20;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The bytes that the stores on one disk have yet to write, in all.
#[derive(Clone, Default)]
pub struct SpaceClaims(Arc<Claims>);

#[derive(Default)]
struct Claims {
    bytes: AtomicU64,
    /// Each also claims what it may take before its next sample.
    stores: AtomicU64,
}

#[derive(Default)]
pub(super) struct Space {
    claims: SpaceClaims,
    own_claim: Cell<u64>,
    spare_at_sample: Cell<i64>,
    taken_since: Cell<u64>,
    sampled: Cell<Option<Instant>>,
}

impl Space {
    pub fn new(claims: SpaceClaims) -> Self {
        Self {
            claims,
            ..Self::default()
        }
    }

    pub fn take(&self, bytes: u64) {
        self.taken_since.set(self.taken_since.get() + bytes);
    }

    /// What offset commits and markers may take once producers may take nothing. They are too small to
    /// need the claims for what is taken between samples.
    pub fn reserve_for_own_records(&self) -> i64 {
        RESERVE_BYTES - LAST_BYTES + (self.claims.0.stores.load(Relaxed) * SAMPLE_BYTES) as i64
    }

    /// Free bytes beyond the reserve and all claims, of which `claim` is this store's.
    pub fn spare(&self, disk: &dyn Disk, claim: impl FnOnce() -> u64) -> i64 {
        let now = now();
        let is_stale = self
            .sampled
            .get()
            .is_none_or(|sampled| now - sampled >= SAMPLE_INTERVAL);
        if is_stale || self.taken_since.get() >= SAMPLE_BYTES {
            let claim = claim() + SAMPLE_BYTES;
            let (all, before) = (&self.claims.0, self.own_claim.replace(claim));
            all.stores.fetch_add(u64::from(before == 0), Relaxed);
            let change = claim.wrapping_sub(before);
            let claims = all.bytes.fetch_add(change, Relaxed).wrapping_add(change);
            // A filesystem that cannot say how much is free is not one to accept data for.
            let free = disk.free_bytes().unwrap_or(0).min(i64::MAX as u64);
            self.spare_at_sample
                .set(free as i64 - claims as i64 - RESERVE_BYTES);
            self.taken_since.set(0);
            self.sampled.set(Some(now));
        }
        self.spare_at_sample.get() - self.taken_since.get() as i64
    }
}
