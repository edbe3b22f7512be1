//! What a partition's record says of its replicas.

use uuid::Uuid;

use crate::cluster::{PartitionIdT, PartitionT as Partition};
use ringlane_protocol::TopicIdPartition;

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
    pub fn replication_factor(&self) -> usize {
        self.replicas.len() - self.adding.len()
    }

    /// Its nodes once any reassignment has ended, the preferred leader first.
    pub fn target_nodes(&self) -> Vec<i32> {
        match self.target.is_empty() {
            true => self.nodes().collect(),
            false => self.target.clone(),
        }
    }

    /// Whether the node counts as having every committed record.
    pub fn is_candidate(&self, node: i32) -> bool {
        self.isr.contains(&node) || self.elr.contains(&node)
    }

    pub fn has_candidate_besides(&self, node: i32) -> bool {
        self.isr.iter().chain(&self.elr).any(|&other| other != node)
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr.into()
    }

    /// Nothing is committed while an in-sync follower is in doubt. An election compares where its log
    /// ended at its start, and would pass over records that it has copied since.
    pub fn doubted_in_isr(&self) -> impl Iterator<Item = i32> {
        let doubted = self.doubts.iter().map(|doubt| doubt.node);
        doubted.filter(|node| self.isr.contains(node))
    }

    pub fn key(&self) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: Uuid::from(&self.topic),
            partition: self.index,
        }
    }
}

impl From<TopicIdPartition> for PartitionIdT {
    fn from(key: TopicIdPartition) -> Self {
        Self {
            topic: key.topic_id.into(),
            index: key.partition,
        }
    }
}

impl From<&PartitionIdT> for TopicIdPartition {
    fn from(name: &PartitionIdT) -> Self {
        Self {
            topic_id: Uuid::from(&name.topic),
            partition: name.index,
        }
    }
}

impl Partition {
    pub fn is_in_doubt(&self, node: i32) -> bool {
        self.doubts.iter().any(|doubt| doubt.node == node)
    }

    pub fn set_isr(&mut self, nodes: Vec<i32>) {
        let before = std::mem::replace(&mut self.isr, nodes);
        self.elr.extend(before);
        self.tidy();
    }

    /// For a replica whose log is gone.
    pub fn disqualify(&mut self, node: i32) {
        self.isr.retain(|&other| other != node);
        self.elr.retain(|&other| other != node);
        self.tidy();
    }

    /// Drops every other replica, and ends the reassignment.
    pub fn settle_on(&mut self, nodes: &[i32]) {
        let dropped: Vec<i32> = self.nodes().filter(|node| !nodes.contains(node)).collect();
        dropped.into_iter().for_each(|node| self.disqualify(node));
        self.replicas
            .retain(|replica| nodes.contains(&replica.node));
        self.replicas
            .sort_by_key(|replica| nodes.iter().position(|&node| node == replica.node));
        (self.target, self.adding) = (Vec::new(), Vec::new());
        self.is_rebalancing = false;
    }

    pub fn tidy(&mut self) {
        let (has_min_isr, isr) = (self.has_min_isr(), &self.isr);
        self.elr.retain(|node| !has_min_isr && !isr.contains(node));
        let elr = &self.elr;
        self.doubts
            .retain(|doubt| isr.contains(&doubt.node) || elr.contains(&doubt.node));
    }
}

fn is_distinct(nodes: impl Iterator<Item = i32>) -> bool {
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_unstable();
    nodes.is_sorted_by(|one, next| one < next)
}

impl Partition {
    /// The first rule that the record breaks.
    pub fn broken_rule(&self) -> Option<&'static str> {
        let are_replicas = |nodes: &[i32]| nodes.iter().all(|&node| self.slot_on(node).is_some());
        let candidates = self.isr.iter().chain(&self.elr).copied();
        let rules = [
            (is_distinct(self.nodes()), "a node holds one replica"),
            (
                are_replicas(&self.isr) && are_replicas(&self.elr),
                "candidates are replicas",
            ),
            (
                is_distinct(candidates),
                "a candidate is in sync or eligible, once",
            ),
            (
                self.elr.is_empty() || !self.has_min_isr(),
                "no replica is eligible while records can be committed without it",
            ),
            (
                self.leader == NO_LEADER || self.isr.contains(&self.leader),
                "the leader is in sync",
            ),
            (!self.is_in_doubt(self.leader), "the leader is not in doubt"),
            (
                self.doubts
                    .iter()
                    .all(|doubt| self.is_candidate(doubt.node)),
                "only candidates are in doubt",
            ),
            (
                are_replicas(&self.target) && are_replicas(&self.adding),
                "a reassignment names replicas",
            ),
            (
                self.adding.is_empty() || !self.target.is_empty(),
                "only a reassignment adds replicas",
            ),
            (
                self.adding.len() < self.replicas.len(),
                "an original replica remains",
            ),
        ];
        let broken = rules.into_iter().find(|(holds, _)| !holds);
        broken.map(|(_, rule)| rule)
    }

    /// Panics before a wrong record is proposed, since one that commits reaches every node for good.
    ///
    /// `before` comes from a disk or a peer. If it is unsound already, that is no fault of this change.
    pub fn assert_may_follow(&self, before: Option<&Self>) {
        if let Some(before) = before {
            assert!(self.epoch > before.epoch, "{before:?} to {self:?}");
            let least = before.leader_epoch + i32::from(self.leader != before.leader);
            assert!(self.leader_epoch >= least, "{before:?} to {self:?}");
        }
        if let Some(rule) = self.broken_rule() {
            assert!(
                before.is_some_and(|before| before.broken_rule().is_some()),
                "it must hold that {rule}: {before:?} to {self:?}"
            );
        }
    }
}
