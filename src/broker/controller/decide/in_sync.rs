//! Changes to in-sync sets that nodes ask for: leaders for their followers, and replicas for themselves.

use super::{Draft, Fault, done};
use crate::controller::Verdict;
use ringlane_metadata::{Partition, Session};
use ringlane_schema::cluster::{InSyncProposalT, InSyncProposalsT, LossesT};

impl Draft {
    /// A leader learns each outcome from the partition's record.
    pub(super) fn alter_in_sync(
        &mut self,
        InSyncProposalsT { leader, proposals }: InSyncProposalsT,
    ) -> Result<Verdict, Fault> {
        self.check_session(&leader)?;
        for proposal in proposals {
            self.edit((&proposal.partition).into(), |draft, partition| {
                if (partition.leader, partition.epoch) == (leader.node, proposal.epoch) {
                    // Even if it is refused, so that a late copy of the proposal is void.
                    partition.epoch += 1;
                    draft.adopt(partition, &proposal);
                }
            });
        }
        Ok(done())
    }

    fn adopt(&self, partition: &mut Partition, proposal: &InSyncProposalT) {
        // What the leader knows of a follower holds only for the start of it that the leader heard from.
        let is_current = |session: &Session| {
            self.image
                .live_broker(session.node)
                .is_some_and(|broker| broker.epoch == session.epoch)
        };
        let joins = |node| {
            !partition.in_sync.contains(&node)
                && self.is_present(node)
                && proposal
                    .joining
                    .iter()
                    .any(|session| session.node == node && is_current(session))
        };
        let leaves = |node| node != partition.leader && proposal.leaving.contains(&node);
        let staying = self.in_sync_without(partition, leaves);
        let staying = staying.as_ref().unwrap_or(&partition.in_sync);
        let joined: Vec<i32> = partition.nodes().filter(|&node| joins(node)).collect();
        let in_sync = partition
            .nodes()
            .filter(|node| staying.contains(node) || joined.contains(node))
            .collect();
        partition
            .doubts
            .retain(|doubt| !joined.contains(&doubt.node));
        partition.set_in_sync(in_sync);
    }

    /// The last candidate stays one, damaged as it is: nothing better can take its place.
    pub(super) fn note_losses(
        &mut self,
        LossesT {
            session,
            partitions,
        }: LossesT,
    ) -> Result<Verdict, Fault> {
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
