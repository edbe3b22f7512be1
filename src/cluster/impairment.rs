//! Nodes that are live but sick, and what they are then spared.

use super::{Broker, Image, Partition};

/// The part of a node's record that the controller sets from heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Impairment {
    pub is_disk_full: bool,
    pub is_unreachable: bool,
    pub cannot_dial: bool,
}

impl Broker {
    pub fn impairment(&self) -> Impairment {
        Impairment {
            is_disk_full: self.is_disk_full,
            is_unreachable: self.is_unreachable,
            cannot_dial: self.cannot_dial,
        }
    }

    /// Such a node leads only where no other can.
    pub fn is_impaired(&self) -> bool {
        self.impairment() != Impairment::default()
    }

    /// A follower dials its leader, so one that is only unreachable can still follow.
    pub fn can_follow(&self) -> bool {
        !self.is_disk_full && !self.cannot_dial
    }
}

impl Image {
    pub fn is_impaired(&self, node: i32) -> bool {
        self.brokers.get(&node).is_some_and(|it| it.is_impaired())
    }

    /// Whether the node is to stay out of the in-sync set: it cannot follow, and enough of the others can.
    /// Otherwise it stays, so that offset commits and deletion go on when every disk is full.
    pub fn is_excluded(&self, partition: &Partition, node: i32) -> bool {
        let can_follow = |node| self.live_broker(node).is_some_and(|it| it.can_follow());
        let others = || partition.in_sync.iter().filter(|&&it| it != node);
        self.brokers.get(&node).is_some_and(|it| !it.can_follow())
            && others().filter(|&&it| can_follow(it)).count() >= partition.min_in_sync.max(1).into()
    }
}
