//! Changes to ISRs that nodes ask for: leaders for their followers, and replicas for themselves.

use super::{ApiError, Draft, done};
use crate::controller::ControllerResponse;
use ringlane_metadata::{BrokerSession, Partition};
use ringlane_schema::cluster::{AlterPartitionT, IsrChangeT, LostReplicasT};

impl Draft {
    /// A leader learns each outcome from the partition's record.
    pub(super) fn alter_partition(
        &mut self,
        AlterPartitionT { leader, proposals }: AlterPartitionT,
    ) -> Result<ControllerResponse, ApiError> {
        self.check_session(&leader)?;
        for proposal in proposals {
            self.edit((&proposal.partition).into(), |draft, partition| {
                if (partition.leader, partition.epoch) == (leader.node, proposal.epoch) {
                    // Even if it is refused, so that a late copy of the proposal is void.
                    partition.epoch += 1;
                    draft.apply_isr_change(partition, &proposal);
                }
            });
        }
        Ok(done())
    }

    fn apply_isr_change(&self, partition: &mut Partition, proposal: &IsrChangeT) {
        // What the leader knows of a follower holds only for the start of it that the leader heard from.
        let is_current = |session: &BrokerSession| {
            self.image
                .live_broker(session.node)
                .is_some_and(|broker| broker.epoch == session.epoch)
        };
        let joins = |node| {
            !partition.isr.contains(&node)
                && self.is_present(node)
                && proposal
                    .joining
                    .iter()
                    .any(|session| session.node == node && is_current(session))
        };
        let leaves = |node| node != partition.leader && proposal.leaving.contains(&node);
        let staying = self.shrunk_isr(partition, leaves);
        let staying = staying.as_ref().unwrap_or(&partition.isr);
        let joined: Vec<i32> = partition.nodes().filter(|&node| joins(node)).collect();
        let isr = partition
            .nodes()
            .filter(|node| staying.contains(node) || joined.contains(node))
            .collect();
        partition
            .doubts
            .retain(|doubt| !joined.contains(&doubt.node));
        partition.set_isr(isr);
    }

    /// The last candidate stays one, damaged as it is: nothing better can take its place.
    pub(super) fn record_lost_replicas(
        &mut self,
        LostReplicasT {
            session,
            partitions,
        }: LostReplicasT,
    ) -> Result<ControllerResponse, ApiError> {
        self.check_session(&session)?;
        for name in &partitions {
            self.edit(name.into(), |_, partition| {
                if partition.slot_on(session.node).is_some()
                    && partition.has_candidate_besides(session.node)
                {
                    partition.disqualify(session.node);
                    // The leader must forget how far the replica had come.
                    partition.leader_epoch += 1;
                }
            });
        }
        Ok(done())
    }
}
