//! What a partition's record says of its replicas.

use uuid::Uuid;

use super::Partition;
use crate::schema::cluster::PartitionNameT;
use crate::storage::LogKey;

pub const NO_LEADER: i32 = -1;

impl Partition {
    pub fn nodes(&self) -> impl Iterator<Item = i32> + Clone {
        self.replicas.iter().map(|replica| replica.node)
    }

    pub fn slot_on(&self, node: i32) -> Option<u32> {
        Some(
            self.replicas
                .iter()
                .find(|replica| replica.node == node)?
                .slot,
        )
    }

    /// The number of replicas, without those that a reassignment is adding.
    pub fn settled_count(&self) -> usize {
        self.replicas.len() - self.adding.len()
    }

    /// Its nodes once any reassignment has ended, the preferred leader first.
    pub fn headed_for(&self) -> Vec<i32> {
        match self.target.is_empty() {
            true => self.nodes().collect(),
            false => self.target.clone(),
        }
    }

    /// Whether the node counts as having every committed record.
    pub fn is_candidate(&self, node: i32) -> bool {
        self.in_sync.contains(&node) || self.eligible.contains(&node)
    }

    pub fn has_candidate_besides(&self, node: i32) -> bool {
        self.in_sync
            .iter()
            .chain(&self.eligible)
            .any(|&other| other != node)
    }

    pub fn can_commit(&self) -> bool {
        self.in_sync.len() >= self.min_in_sync.into()
    }

    /// Nothing is committed while an in-sync follower is in doubt. An election compares where its log
    /// ended at its start, and would pass over records that it has copied since.
    pub fn in_sync_doubts(&self) -> impl Iterator<Item = i32> {
        let doubted = self.doubts.iter().map(|doubt| doubt.node);
        doubted.filter(|node| self.in_sync.contains(node))
    }

    pub fn key(&self) -> LogKey {
        LogKey {
            topic_id: Uuid::from(&self.topic),
            partition: self.index,
        }
    }
}

impl From<LogKey> for PartitionNameT {
    fn from(key: LogKey) -> Self {
        Self {
            topic: key.topic_id.into(),
            index: key.partition,
        }
    }
}

impl From<&PartitionNameT> for LogKey {
    fn from(name: &PartitionNameT) -> Self {
        Self {
            topic_id: Uuid::from(&name.topic),
            partition: name.index,
        }
    }
}
