//! Raising the cluster version, once every registered node knows the next.

use super::{Draft, Quorum};
use ringlane_metadata::{Broker, ClusterVersion, Image};
use ringlane_schema::cluster::{MetadataRecordT, VersionRangeT, VersionT};

impl Quorum {
    /// The version to raise the cluster to now.
    pub fn due_version(&self, image: &Image) -> Option<ClusterVersion> {
        (image.next_version())
            .filter(|_| image.outdated_nodes().is_empty() && self.is_registered(image))
    }
}

impl Draft {
    /// For a range that a heartbeat has stated, and an older controller has dropped from the record.
    pub fn set_versions(&mut self, node: i32, versions: Option<VersionRangeT>) {
        if let Some(broker) = self.image.brokers.get(&node) {
            self.write(MetadataRecordT::Broker(Box::new(Broker {
                versions,
                ..(**broker).clone()
            })));
        }
    }

    pub fn raise_version(&mut self) {
        while let Some(next) = self.context.quorum.due_version(&self.image) {
            let number = next.number();
            self.write(MetadataRecordT::Version(Box::new(VersionT { number })));
        }
    }
}
