//! What a shard tells the node's watch over itself, and what it is told.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Shard, Store};
use ringlane_metadata::Partition;
use ringlane_runtime::now;

/// A full disk counts as having room again with this much more, so that it does not flap.
const ROOM_BYTES: i64 = 4 << 20;
/// A batch that found no room counts for this long. A follower tries again much sooner.
const REFUSAL_MEMORY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default)]
pub struct ShardHealth {
    /// Since when changes have waited, with no commit ending.
    pub committing_since: Option<Instant>,
    pub is_disk_full: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Connectivity {
    /// Its image is current, or no controller can be changing the metadata.
    #[default]
    Informed,
    /// Its image shows that, and names the new leaders.
    Fenced,
    /// A majority of the voters is out of reach, and may have given its partitions to other leaders.
    CutOff { from: Arc<[i32]> },
}

#[derive(Clone, Copy, Default)]
pub(super) struct DiskRoom {
    is_full: bool,
    /// The size of the last batch that did not fit.
    refused: Option<(usize, Instant)>,
}

impl DiskRoom {
    fn check(&mut self, spare_bytes: i64, now: Instant) -> bool {
        self.refused.take_if(|(_, at)| now - *at >= REFUSAL_MEMORY);
        let wanted = self.refused.map_or(1, |(bytes, _)| bytes as i64);
        self.is_full = spare_bytes < wanted + if self.is_full { ROOM_BYTES } else { 0 };
        self.is_full
    }
}

impl Shard {
    pub(super) fn health(&self) -> ShardHealth {
        let of_store = |store: &std::rc::Rc<Store>| ShardHealth {
            committing_since: store.committing_since(),
            is_disk_full: self.check_disk_room(store),
        };
        self.store.as_ref().map(of_store).unwrap_or_default()
    }

    pub(super) fn has_disk_space(&self, store: &Store, bytes: usize) -> bool {
        let fits = store.spare_bytes() >= bytes as i64;
        if !fits {
            self.disk_room.borrow_mut().refused = Some((bytes, now()));
            self.check_disk_room(store);
        }
        fits
    }

    /// True if the disk is full.
    fn check_disk_room(&self, store: &Store) -> bool {
        let room = &mut *self.disk_room.borrow_mut();
        match (room.is_full, room.check(store.spare_bytes(), now())) {
            (false, true) => tracing::warn!(
                shard = self.index,
                "the disk is full: refusing produces until space is freed"
            ),
            (true, false) => tracing::info!(shard = self.index, "the disk has room again"),
            _ => {}
        }
        room.is_full
    }

    /// One that could not be taken out of the ISR. Records would wait for it in vain.
    pub(super) fn full_follower(&self, partition: &Partition) -> Option<i32> {
        let image = self.image.borrow();
        let is_full = |node| image.live_broker(node).is_some_and(|it| it.is_disk_full);
        let mut isr = partition.isr.iter().copied();
        isr.find(|&node| node != partition.leader && is_full(node))
    }

    /// Whether a replica that could have come to lead is out of reach. What is written here may then be lost.
    pub(super) fn is_cut_off_from(&self, partition: &Partition) -> bool {
        matches!(&*self.connectivity.borrow(), Connectivity::CutOff { from }
            if from.iter().any(|&node| partition.is_candidate(node)))
    }

    pub fn connectivity(&self) -> Connectivity {
        self.connectivity.borrow().clone()
    }

    pub async fn until_isolated(&self) {
        let is_isolated = || *self.connectivity.borrow() != Connectivity::Informed;
        self.connectivity_changed.until(is_isolated).await;
    }

    pub(super) fn set_connectivity(&self, connectivity: Connectivity) {
        self.connectivity.replace(connectivity);
        self.connectivity_changed.notify();
    }
}
