//! Decides whether the shard's disk counts as full.

use std::time::{Duration, Instant};

use ringlane_runtime::now;

use super::ReplicaManager;
use crate::shard::Store;

/// A full disk counts as having room again with this much more, so that it does not flap.
const HYSTERESIS_BYTES: i64 = 4 << 20;
/// After a batch has not fitted, the disk counts as full for this long unless there is room for it. A follower
/// retries much sooner.
const REJECTION_MEMORY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub(super) struct DiskSpace {
    is_full: bool,
    /// The size of the last batch that did not fit.
    refused: Option<(usize, Instant)>,
}

impl DiskSpace {
    fn check(&mut self, spare_bytes: i64, now: Instant) -> bool {
        self.refused
            .take_if(|(_, at)| now - *at >= REJECTION_MEMORY);
        let wanted = self.refused.map_or(1, |(bytes, _)| bytes as i64);
        self.is_full = spare_bytes < wanted + if self.is_full { HYSTERESIS_BYTES } else { 0 };
        self.is_full
    }
}

impl ReplicaManager {
    pub fn has_disk_space(&self, store: &Store, bytes: usize) -> bool {
        let fits = store.spare_bytes() >= bytes as i64;
        if !fits {
            self.disk_space.borrow_mut().refused = Some((bytes, now()));
            self.is_disk_full(store);
        }
        fits
    }

    /// Also logs when the answer changes.
    pub fn is_disk_full(&self, store: &Store) -> bool {
        let room = &mut *self.disk_space.borrow_mut();
        match (room.is_full, room.check(store.spare_bytes(), now())) {
            (false, true) => tracing::warn!(
                shard = self.context.index,
                "the disk is full: refusing produces until space is freed"
            ),
            (true, false) => tracing::info!(shard = self.context.index, "the disk has room again"),
            _ => {}
        }
        room.is_full
    }

    /// What may still be added to the disk before produces are refused.
    pub(super) fn spare_disk_bytes(&self) -> u64 {
        self.store
            .as_ref()
            .map_or(0, |store| store.spare_bytes().max(0) as u64)
    }
}
