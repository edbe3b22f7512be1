//! Nodes that are live but impaired, by a full disk or failing connections, and when they stay out of the
//! ISR.

use ringlane_protocol::NodeId;

use super::{Image, Partition};

impl Image {
    pub fn is_impaired(&self, node: NodeId) -> bool {
        self.brokers.get(&node).is_some_and(|it| it.is_impaired())
    }

    /// Whether the node is to stay out of the ISR: it cannot follow, and enough of the others can.
    /// Otherwise it stays, so that offset commits and deletion go on when every disk is full.
    pub fn is_excluded(&self, partition: &Partition, node: NodeId) -> bool {
        let can_follow = |node| self.live_broker(node).is_some_and(|it| it.can_follow());
        let others = || partition.isr.iter().filter(|&&it| it != node);
        self.brokers.get(&node).is_some_and(|it| !it.can_follow())
            && others().filter(|&&it| can_follow(it)).count() >= partition.min_isr.max(1).into()
    }
}
