//! Raising the cluster version, once every registered node knows the next.

use super::{Draft, Quorum};
use crate::cluster::{Broker, ClusterVersion, Image};
use crate::schema::cluster::{ChangeT, VersionRangeT, VersionT};

impl Image {
    /// `None` at the latest version.
    fn next_version(&self) -> Option<ClusterVersion> {
        ClusterVersion::known(self.version().number() + 1)
    }

    /// The nodes, fenced or not, that are not recorded as knowing the next version.
    pub fn outdated_nodes(&self) -> Vec<i32> {
        let Some(next) = self.next_version() else {
            return Vec::new();
        };
        self.brokers
            .values()
            .filter(|broker| !VersionRangeT::or_first_release(&broker.versions).contains(next))
            .map(|broker| broker.id)
            .collect()
    }

    /// The version to raise the cluster to now.
    pub(in crate::cluster) fn due_version(&self, quorum: &Quorum) -> Option<ClusterVersion> {
        self.next_version()
            .filter(|_| self.outdated_nodes().is_empty() && quorum.is_registered(self))
    }
}

impl Draft {
    /// For a range that a heartbeat has stated, and an older controller has dropped from the record.
    pub fn set_versions(&mut self, node: i32, versions: Option<VersionRangeT>) {
        if let Some(broker) = self.image.brokers.get(&node) {
            self.write(ChangeT::Broker(Box::new(Broker {
                versions,
                ..(**broker).clone()
            })));
        }
    }

    pub fn raise_version(&mut self) {
        while let Some(next) = self.image.due_version(&self.outlook.quorum) {
            let number = next.number();
            self.write(ChangeT::Version(Box::new(VersionT { number })));
        }
    }
}
