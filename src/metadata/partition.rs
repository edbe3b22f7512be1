//! A partition's leader, ISR and replicas: Kafka's `PartitionRegistration`.
//!
//! A *candidate* is a replica in the ISR or among the eligible leader replicas (ELR, KIP-966). Every candidate
//! holds every committed record, except that one in doubt may have lost its last write.

use ringlane_protocol::{LeaderEpoch, NodeId, Offset, PartitionEpoch, TopicIdPartition};
use ringlane_schema::cluster::{DoubtT, LogEndT, MetadataRecordT, PartitionT, ReplicaT};
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    pub topic_id: Uuid,
    pub index: i32,
    /// The first is the preferred leader.
    pub replicas: Vec<Replica>,
    pub isr: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// While the ISR is smaller, the high watermark stands still.
    pub min_isr: u16,
    /// Replicas that left the ISR while it was below `min_isr`, and so still hold every committed record.
    pub elr: Vec<NodeId>,
    pub doubts: Vec<Doubt>,
    /// The replicas that a reassignment (KIP-455) leads to. Empty if there is none.
    pub target_replicas: Vec<NodeId>,
    pub adding_replicas: Vec<NodeId>,
    /// The controller itself began the reassignment, for `auto.rebalance.enable`.
    pub is_rebalancing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replica {
    pub node: NodeId,
    /// The node's shard of this number, modulo its count of shards, holds the replica.
    pub slot: u32,
}

/// A replica that may have lost its last write to damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doubt {
    pub node: NodeId,
    /// Where its log ended when the node registered. `None` after a refounding, until it has.
    pub end: Option<LogEnd>,
}

/// Where a log ends. Of two logs of one partition, the one with the greater end is the more complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogEnd {
    /// The leader epoch of the last record. `None` if there has been no record.
    pub epoch: Option<LeaderEpoch>,
    pub offset: Offset,
}

impl Partition {
    pub fn key(&self) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: self.topic_id,
            partition: self.index,
        }
    }

    pub fn is_led_by(&self, node: NodeId) -> bool {
        self.leader == Some(node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + Clone {
        self.replicas.iter().map(|replica| replica.node)
    }

    pub fn slot_on(&self, node: NodeId) -> Option<u32> {
        Some(
            self.replicas
                .iter()
                .find(|replica| replica.node == node)?
                .slot,
        )
    }

    /// The number of replicas, without those that a reassignment is adding.
    pub fn replication_factor(&self) -> usize {
        self.replicas.len() - self.adding_replicas.len()
    }

    /// The nodes that it has once any reassignment has ended, the preferred leader first.
    pub fn target_nodes(&self) -> Vec<NodeId> {
        match self.target_replicas.is_empty() {
            true => self.nodes().collect(),
            false => self.target_replicas.clone(),
        }
    }

    pub fn candidates(&self) -> impl Iterator<Item = NodeId> {
        self.isr.iter().chain(&self.elr).copied()
    }

    pub fn is_candidate(&self, node: NodeId) -> bool {
        self.candidates().any(|candidate| candidate == node)
    }

    pub fn has_candidate_besides(&self, node: NodeId) -> bool {
        self.candidates().any(|candidate| candidate != node)
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr.into()
    }

    pub fn is_in_doubt(&self, node: NodeId) -> bool {
        self.doubts.iter().any(|doubt| doubt.node == node)
    }

    /// The leader commits nothing while an ISR member is in doubt. An election would judge that replica by
    /// the log end that it registered with, and so overlook committed records that it has copied since.
    /// The model in the controller's `decide/tests/elections.rs` covers this.
    pub fn doubted_in_isr(&self) -> impl Iterator<Item = NodeId> {
        let doubted = self.doubts.iter().map(|doubt| doubt.node);
        doubted.filter(|node| self.isr.contains(node))
    }

    /// Replicas that leave the ISR join the ELR if the new ISR is below `min_isr`.
    pub fn set_isr(&mut self, nodes: Vec<NodeId>) {
        let before = std::mem::replace(&mut self.isr, nodes);
        self.elr.extend(before);
        self.prune_elr_and_doubts();
    }

    /// Takes a replica whose log is gone out of the ISR and the ELR.
    pub fn disqualify(&mut self, node: NodeId) {
        self.isr.retain(|&other| other != node);
        self.elr.retain(|&other| other != node);
        self.prune_elr_and_doubts();
    }

    /// Keeps only the replicas on `nodes`, in that order.
    pub fn end_reassignment(&mut self, nodes: &[NodeId]) {
        let dropped: Vec<_> = self.nodes().filter(|node| !nodes.contains(node)).collect();
        dropped.into_iter().for_each(|node| self.disqualify(node));
        self.replicas
            .retain(|replica| nodes.contains(&replica.node));
        self.replicas
            .sort_by_key(|replica| nodes.iter().position(|&node| node == replica.node));
        (self.target_replicas, self.adding_replicas) = (Vec::new(), Vec::new());
        self.is_rebalancing = false;
    }

    /// Empties the ELR once the ISR can commit records that its members would lack.
    pub fn prune_elr_and_doubts(&mut self) {
        let (has_min_isr, isr) = (self.has_min_isr(), &self.isr);
        self.elr.retain(|node| !has_min_isr && !isr.contains(node));
        let elr = &self.elr;
        self.doubts
            .retain(|doubt| isr.contains(&doubt.node) || elr.contains(&doubt.node));
    }
}

impl From<&LogEndT> for LogEnd {
    fn from(end: &LogEndT) -> Self {
        Self {
            epoch: LeaderEpoch::from_raw(end.epoch),
            offset: Offset(end.offset),
        }
    }
}

impl From<LogEnd> for LogEndT {
    fn from(end: LogEnd) -> Self {
        Self {
            epoch: LeaderEpoch::to_raw(end.epoch),
            offset: end.offset.0,
        }
    }
}

/// How a [`Doubt`] without an end is stored.
const UNKNOWN_END: LogEndT = LogEndT {
    epoch: -1,
    offset: -1,
};

impl From<&PartitionT> for Partition {
    fn from(record: &PartitionT) -> Self {
        let nodes = |ids: &[i32]| ids.iter().copied().map(NodeId).collect();
        let replica = |it: &ReplicaT| Replica {
            node: NodeId(it.node),
            slot: it.slot,
        };
        let doubt = |it: &DoubtT| Doubt {
            node: NodeId(it.node),
            end: (it.end != UNKNOWN_END).then(|| LogEnd::from(&it.end)),
        };
        Self {
            topic_id: Uuid::from(&record.topic),
            index: record.index,
            replicas: record.replicas.iter().map(replica).collect(),
            isr: nodes(&record.isr),
            leader: NodeId::from_raw(record.leader),
            leader_epoch: LeaderEpoch(record.leader_epoch),
            partition_epoch: PartitionEpoch(record.epoch),
            min_isr: record.min_isr,
            elr: nodes(&record.elr),
            doubts: record.doubts.iter().map(doubt).collect(),
            target_replicas: nodes(&record.target),
            adding_replicas: nodes(&record.adding),
            is_rebalancing: record.is_rebalancing,
        }
    }
}

impl From<&Partition> for MetadataRecordT {
    fn from(partition: &Partition) -> Self {
        let replica = |it: &Replica| ReplicaT {
            node: it.node.0,
            slot: it.slot,
        };
        let doubt = |it: &Doubt| DoubtT {
            node: it.node.0,
            end: it.end.map_or(UNKNOWN_END, LogEndT::from),
        };
        Self::Partition(Box::new(PartitionT {
            topic: partition.topic_id.into(),
            index: partition.index,
            replicas: partition.replicas.iter().map(replica).collect(),
            isr: NodeId::to_raw_list(&partition.isr),
            leader: NodeId::to_raw(partition.leader),
            leader_epoch: partition.leader_epoch.0,
            epoch: partition.partition_epoch.0,
            min_isr: partition.min_isr,
            elr: NodeId::to_raw_list(&partition.elr),
            doubts: partition.doubts.iter().map(doubt).collect(),
            target: NodeId::to_raw_list(&partition.target_replicas),
            adding: NodeId::to_raw_list(&partition.adding_replicas),
            is_rebalancing: partition.is_rebalancing,
        }))
    }
}
