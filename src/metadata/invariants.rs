//! What holds of every partition record that the controller writes.

use ringlane_protocol::NodeId;

use crate::Partition;

fn is_distinct(nodes: impl Iterator<Item = NodeId>) -> bool {
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_unstable();
    nodes.is_sorted_by(|one, next| one < next)
}

impl Partition {
    /// The first rule that the record breaks.
    pub fn broken_rule(&self) -> Option<&'static str> {
        let are_replicas =
            |nodes: &[NodeId]| nodes.iter().all(|&node| self.slot_on(node).is_some());
        let candidates = self.candidates();
        let rules = [
            (is_distinct(self.nodes()), "a node holds one replica"),
            (
                are_replicas(&self.isr) && are_replicas(&self.elr),
                "candidates are replicas",
            ),
            (
                is_distinct(candidates),
                "a candidate is in the ISR or the ELR, once",
            ),
            (
                self.elr.is_empty() || !self.has_min_isr(),
                "the ELR is empty while the ISR can commit",
            ),
            (
                self.leader.is_none_or(|it| self.isr.contains(&it)),
                "the leader is in the ISR",
            ),
            (
                self.leader.is_none_or(|it| !self.is_in_doubt(it)),
                "the leader is not in doubt",
            ),
            (
                self.doubts
                    .iter()
                    .all(|doubt| self.is_candidate(doubt.node)),
                "only candidates are in doubt",
            ),
            (
                are_replicas(&self.target_replicas) && are_replicas(&self.adding_replicas),
                "a reassignment names replicas",
            ),
            (
                self.adding_replicas.is_empty() || !self.target_replicas.is_empty(),
                "only a reassignment adds replicas",
            ),
            (
                self.adding_replicas.len() < self.replicas.len(),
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
            assert!(
                self.partition_epoch > before.partition_epoch,
                "{before:?} to {self:?}"
            );
            let least = before.leader_epoch.0 + i32::from(self.leader != before.leader);
            assert!(self.leader_epoch.0 >= least, "{before:?} to {self:?}");
        }
        if let Some(rule) = self.broken_rule() {
            assert!(
                before.is_some_and(|before| before.broken_rule().is_some()),
                "it must hold that {rule}: {before:?} to {self:?}"
            );
        }
    }
}
