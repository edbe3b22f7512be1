//! Nodes that start.

use super::Draft;
use crate::cluster::{Broker, Verdict};
use crate::schema::cluster::ChangeT;

impl Draft {
    /// Records appended before a crash may be gone, so each start opens a new leader epoch.
    pub(super) fn register(&mut self, mut broker: Broker) -> Verdict {
        let node = broker.id;
        broker.epoch = self.image.index as i64 + 1;
        self.write(ChangeT::Broker(Box::new(broker)));
        let image = self.image.clone();
        for partition in image
            .topics()
            .flat_map(|topic| &topic.partitions)
            .filter(|partition| partition.leader == node)
        {
            let mut partition = Box::new((**partition).clone());
            partition.leader_epoch += 1;
            self.write(ChangeT::Partition(partition));
        }
        Verdict::Done(Box::default())
    }
}
