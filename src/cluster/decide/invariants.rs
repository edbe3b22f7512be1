//! What holds of every partition record that the controller writes.

use crate::cluster::{NO_LEADER, Partition};

fn is_distinct(nodes: impl Iterator<Item = i32>) -> bool {
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_unstable();
    nodes.is_sorted_by(|one, next| one < next)
}

impl Partition {
    /// The first rule that the record breaks.
    pub(super) fn broken_rule(&self) -> Option<&'static str> {
        let are_replicas = |nodes: &[i32]| nodes.iter().all(|&node| self.slot_on(node).is_some());
        let candidates = self.in_sync.iter().chain(&self.eligible).copied();
        let rules = [
            (is_distinct(self.nodes()), "a node holds one replica"),
            (
                are_replicas(&self.in_sync) && are_replicas(&self.eligible),
                "candidates are replicas",
            ),
            (
                is_distinct(candidates),
                "a candidate is in sync or eligible, once",
            ),
            (
                self.eligible.is_empty() || !self.can_commit(),
                "no replica is eligible while records can be committed without it",
            ),
            (
                self.leader == NO_LEADER || self.in_sync.contains(&self.leader),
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
    pub(super) fn assert_may_follow(&self, before: Option<&Self>) {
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
