//! What a broker's record says of its health.

use crate::cluster::BrokerT as Broker;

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
