//! Brings a partition's record in line with its nodes: its leader, its ISR, its reassignment.
//!
//! Every rule here keeps one thing true: each candidate, in sync or eligible, holds every committed
//! record. The exception is a replica in doubt, which may lack its last write.

use super::Draft;
use ringlane_metadata::{Broker, Impairment, NO_LEADER, Partition, Topic};
use ringlane_protocol::TopicIdPartition;
use ringlane_schema::cluster::MetadataRecordT;

/// A topic's settings, as far as they bear on its partitions' records.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    min_isr: Option<usize>,
    pub allows_unclean: bool,
}

impl Policy {
    fn min_isr(self, replicas: usize) -> u16 {
        ringlane_metadata::effective_min_isr(self.min_isr, replicas) as u16
    }
}

impl Draft {
    pub(super) fn policy(&self, topic: &Topic) -> Policy {
        Policy {
            min_isr: self.image.layers.given_min_isr(&topic.overrides),
            allows_unclean: topic.settings.unclean_leader_election_enable,
        }
    }

    /// A node that is live but not present may have died, with its session yet to run out.
    pub(super) fn is_present(&self, node: i32) -> bool {
        self.image.is_live(node) && self.context.present.contains(&node)
    }

    pub(super) fn can_lead(&self, partition: &Partition, node: i32) -> bool {
        partition.isr.contains(&node) && self.is_present(node) && !partition.is_in_doubt(node)
    }

    pub fn set_impairment(&mut self, node: i32, impairment: Impairment) {
        self.write(MetadataRecordT::Broker(Box::new(Broker {
            is_disk_full: impairment.is_disk_full,
            is_unreachable: impairment.is_unreachable,
            cannot_dial: impairment.cannot_dial,
            ..Broker::clone(&self.image.brokers[&node])
        })));
    }

    /// The replica that is to take over from an impaired leader. One that cannot follow gives way only
    /// if it may then leave the ISR, since it would hold every write up from there.
    fn successor(&self, partition: &Partition) -> Option<i32> {
        let leader = (self.image.brokers.get(&partition.leader)).filter(|it| it.is_impaired())?;
        (leader.can_follow() || self.image.is_excluded(partition, leader.id)).then_some(())?;
        (partition.nodes())
            .find(|&node| self.can_lead(partition, node) && !self.image.is_impaired(node))
    }

    /// Mends every partition, if `always` or if a change of this draft calls for it.
    pub fn reconcile_all(&mut self, always: bool) {
        if std::mem::take(&mut self.needs_reconciling) || always {
            self.edit_all(|_, _| ());
        }
    }

    pub(super) fn edit_all(&mut self, mut edit: impl FnMut(&Self, &mut Partition)) {
        for topic in self.image.clone().topics() {
            let policy = self.policy(topic);
            for before in &topic.partitions {
                let mut after = (**before).clone();
                edit(self, &mut after);
                self.put(before, after, policy);
            }
        }
    }

    /// `None` if there is no such partition. `edit` must change nothing if it fails.
    pub(super) fn edit<T>(
        &mut self,
        key: TopicIdPartition,
        edit: impl FnOnce(&Self, &mut Partition) -> T,
    ) -> Option<T> {
        let topic = self.image.topic_by_id(key.topic_id)?;
        let (before, policy) = (topic.partition(key.partition)?.clone(), self.policy(topic));
        let mut after = (*before).clone();
        let outcome = edit(self, &mut after);
        self.put(&before, after, policy);
        Some(outcome)
    }

    fn put(&mut self, before: &Partition, mut after: Partition, policy: Policy) {
        let is_forced = after.leader != before.leader
            && (!before.is_candidate(after.leader) || before.is_in_doubt(after.leader));
        let is_unclean = self.reconcile(&mut after, policy) || is_forced;
        if after == *before {
            return;
        }
        // A new epoch also makes the leader forget how far a dropped replica had come, and keeps it from
        // counting a follower before it has heard that the follower is in doubt.
        let has_new_doubt = after.leader != NO_LEADER
            && after.doubted_in_isr().any(|node| !before.is_in_doubt(node));
        if after.leader != before.leader
            || has_new_doubt
            || before.nodes().any(|node| after.slot_on(node).is_none())
        {
            after.leader_epoch = before.leader_epoch + 1;
        }
        after.epoch = before.epoch + 1;
        tracing::debug!(partition = ?after, "changing a partition");
        let had_candidates = before.has_candidate_besides(NO_LEADER);
        if is_unclean {
            self.warn(
                &after,
                format!(
                    "node {} leads after an unclean election, so records may be lost",
                    after.leader
                ),
            );
        } else if had_candidates && !after.has_candidate_besides(NO_LEADER) {
            self.warn(
                &after,
                "its last complete copy is lost, and it is offline until an unclean election"
                    .into(),
            );
        }
        self.write(MetadataRecordT::Partition(Box::new(after)));
    }

    fn warn(&mut self, partition: &Partition, problem: String) {
        if let Some(topic) = self.image.topic_by_id(partition.key().topic_id) {
            self.warnings.push(format!(
                "partition {} of {}: {problem}",
                partition.index, topic.name
            ));
        }
    }

    /// True if it took an unclean election.
    pub(super) fn reconcile(&self, partition: &mut Partition, policy: Policy) -> bool {
        let mut is_unclean = false;
        self.finish_reassignment(partition, policy);
        let min_isr = policy.min_isr(partition.replication_factor());
        partition.min_isr = partition.min_isr.max(min_isr);
        if !self.image.is_live(partition.leader) || !partition.isr.contains(&partition.leader) {
            partition.leader = NO_LEADER;
            is_unclean = self.elect(partition, policy.allows_unclean);
        }
        partition.leader = self.successor(partition).unwrap_or(partition.leader);
        if self.is_present(partition.leader) {
            let leaves = |node| {
                !self.image.is_live(node)
                    || partition.is_in_doubt(node)
                    || node != partition.leader && self.image.is_excluded(partition, node)
            };
            if let Some(staying) = self.shrunk_isr(partition, leaves) {
                partition.set_isr(staying);
            }
        }
        // A lower minimum drops the eligible replicas, so it waits for a leader that is heard from. Those
        // in sync may have lost their disks.
        if partition.elr.is_empty() || self.is_present(partition.leader) {
            partition.min_isr = min_isr;
        }
        partition.tidy();
        is_unclean
    }

    /// `None` if no replica leaves, or none may yet: when nodes die together, none leaves the set in
    /// favour of another that is dead too, and may have lost its disk.
    pub(super) fn shrunk_isr(
        &self,
        partition: &Partition,
        leaves: impl Fn(i32) -> bool,
    ) -> Option<Vec<i32>> {
        let members = || partition.isr.iter().copied();
        (members().any(&leaves) && members().all(|node| leaves(node) || self.is_present(node)))
            .then(|| members().filter(|&node| !leaves(node)).collect())
    }

    /// For a partition with no leader. True if the election is unclean.
    pub(super) fn elect(&self, partition: &mut Partition, allows_unclean: bool) -> bool {
        let present = || partition.nodes().filter(|&node| self.is_present(node));
        let sure = present()
            .filter(|&node| partition.is_candidate(node) && !partition.is_in_doubt(node))
            .min_by_key(|node| !partition.isr.contains(node));
        let doubted = || {
            present().filter_map(|node| partition.doubts.iter().find(|doubt| doubt.node == node))
        };
        let longest = doubted()
            .min_by_key(|doubt| std::cmp::Reverse((doubt.end.epoch, doubt.end.offset)))
            .map(|doubt| doubt.node);
        let is_unrivalled = |&node: &i32| {
            doubted().count() > 1
                || partition.isr == [node]
                || !partition.has_candidate_besides(node)
        };
        let may_yet_answer = |node| {
            partition.is_candidate(node) && self.image.is_live(node) && !self.is_present(node)
        };

        if let Some(leader) = sure.or(longest.filter(is_unrivalled)) {
            partition.leader = leader;
            partition.doubts.retain(|doubt| doubt.node != leader);
            if !partition.isr.contains(&leader) {
                partition.set_isr(vec![leader]);
            }
        } else if allows_unclean
            && !partition.nodes().any(may_yet_answer)
            && let Some(leader) = longest.or_else(|| present().next())
        {
            (partition.leader, partition.isr) = (leader, vec![leader]);
            (partition.elr, partition.doubts) = (Vec::new(), Vec::new());
            return true;
        }
        false
    }

    /// It ends once the new replicas are in sync, unless that would leave fewer in sync than need be.
    fn finish_reassignment(&self, partition: &mut Partition, policy: Policy) {
        let Partition {
            target,
            adding,
            isr,
            ..
        } = &*partition;
        if target.is_empty() {
            return;
        }
        let staying = target
            .iter()
            .filter(|node| isr.contains(node) && !partition.is_in_doubt(**node))
            .count();
        let original = isr.iter().filter(|node| !adding.contains(node)).count();
        let is_only_reordered = adding.is_empty() && target.len() == partition.replicas.len();
        let is_filled = target
            .iter()
            .all(|node| isr.contains(node) || !adding.contains(node))
            && staying
                >= original
                    .min(target.len())
                    .max(policy.min_isr(target.len()).into())
            && target.iter().any(|&node| self.can_lead(partition, node));
        if is_only_reordered || is_filled {
            partition.settle_on(&target.clone());
        }
    }
}
