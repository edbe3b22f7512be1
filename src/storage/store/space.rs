//! Owns the accounting of free disk space. Appends are refused while there is still room for everything already
//! accepted, so that write-behind, checkpoints, deletion and recovery keep working on a full disk. Test:
//! `appends_stop_before_the_disk_is_full_and_go_on_after_a_deletion`.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringlane_runtime::{BLOCK, Disk, now};

use crate::log::producer_tracker::ProducerTracker;
use crate::store::Store;

/// Space that producers may not use. It is kept for the controller, the filesystem and the broker's own records.
const RESERVE_BYTES: i64 = 8 << 20;
/// The part of the reserve that not even the broker's own records may use.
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
    /// The number of stores. Each also claims [`SAMPLE_BYTES`], for what it takes between two samples.
    stores: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Space {
    claims: SpaceClaims,
    own_claim: Cell<u64>,
    /// Bytes that have been appended to segments, but not yet written to their files.
    unwritten_bytes: Cell<u64>,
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

    pub fn unwritten_bytes(&self) -> u64 {
        self.unwritten_bytes.get()
    }

    /// Accounts for newly appended bytes.
    pub fn take_unwritten(&self, bytes: usize) {
        self.take(bytes as u64);
        self.add_unwritten(bytes as u64);
    }

    pub fn add_unwritten(&self, bytes: u64) {
        self.unwritten_bytes.update(|total| total + bytes);
    }

    pub fn remove_unwritten(&self, bytes: u64) {
        self.unwritten_bytes.update(|total| total - bytes);
    }

    /// Counts `bytes` as used until the filesystem is next asked.
    pub fn take(&self, bytes: u64) {
        self.taken_since.set(self.taken_since.get() + bytes);
    }

    /// What offset commits and markers may take once producers may take nothing. They are too small to
    /// need the claims for what is taken between samples.
    fn reserve_for_own_records(&self) -> i64 {
        RESERVE_BYTES - LAST_BYTES + (self.claims.0.stores.load(Relaxed) * SAMPLE_BYTES) as i64
    }

    /// Free bytes beyond the reserve and all claims, of which `claim` is this store's.
    fn spare(&self, disk: &dyn Disk, claim: impl FnOnce() -> u64) -> i64 {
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

/// The disk space reserved for each log: its directory, and the padding of a segment and of its index.
const CLAIM_PER_LOG: u64 = 3 * BLOCK as u64;

impl<S: ProducerTracker> Store<S> {
    /// The bytes that producers may still add to the disk. Negative once it counts as full.
    pub fn spare_bytes(&self) -> i64 {
        self.space().spare(self.disk(), || {
            let logs = self.log_table().count() as u64;
            let checkpoint = 2 * self.checkpointer().latest_bytes().max(logs * BLOCK as u64);
            self.space().unwritten_bytes() + checkpoint + logs * CLAIM_PER_LOG
        })
    }

    /// As [`Self::spare_bytes`], for offset commits and transaction records, which are the last to be refused.
    pub fn spare_bytes_for_own_records(&self) -> i64 {
        self.spare_bytes() + self.space().reserve_for_own_records()
    }

    /// As [`Self::spare_bytes`], for compaction and repairs, which may use half of the reserve.
    pub(crate) fn spare_bytes_with_reserve(&self) -> i64 {
        self.spare_bytes() + RESERVE_BYTES / 2
    }
}
