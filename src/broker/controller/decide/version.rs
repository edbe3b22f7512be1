//! Raising the cluster version, once every registered node knows the next.

use ringlane_metadata::{Broker, ClusterVersion, Image};
use ringlane_protocol::NodeId;
use ringlane_schema::cluster::{MetadataRecordT, VersionRangeT, VersionT};

use super::{Draft, Quorum};

impl Quorum {
    /// The version to raise the cluster to now.
    pub fn due_version(&self, image: &Image) -> Option<ClusterVersion> {
        (image.next_version())
            .filter(|_| image.outdated_nodes().is_empty() && self.is_registered(image))
    }
}

impl Draft {
    /// Records the versions that a node's heartbeat states. A controller of the first release drops them from
    /// the registration.
    pub fn set_versions(&mut self, node: NodeId, versions: Option<VersionRangeT>) {
        if let Some(broker) = self.image.brokers.get(&node) {
            self.write(MetadataRecordT::from(Broker {
                versions,
                ..(**broker).clone()
            }));
        }
    }

    pub fn raise_version(&mut self) {
        while let Some(next) = self.context.quorum.due_version(&self.image) {
            let number = next.number();
            self.write(MetadataRecordT::Version(Box::new(VersionT { number })));
        }
    }
}
