//! AlterPartition (KIP-497): a leader asks to shrink or expand an ISR. Also replicas that report their own loss.

use ringlane_metadata::{BrokerSession, Partition};
use ringlane_protocol::{NodeId, PartitionEpoch};
use ringlane_schema::cluster::{AlterPartitionT, IsrChangeT, LostReplicasT};

use super::{Begun, Draft, Steps, done};

impl Draft {
    /// The response says nothing of each change: the leader learns the outcome from the partition's record.
    pub(super) fn alter_partition(
        &mut self,
        AlterPartitionT { leader, proposals }: AlterPartitionT,
    ) -> Begun {
        let leader = BrokerSession::from(&leader);
        self.check_session(leader)?;
        let edits = Steps::fold(proposals, (), move |draft, (), proposal| {
            draft.edit((&proposal.partition).into(), |draft, partition| {
                if partition.is_led_by(leader.node)
                    && partition.partition_epoch == PartitionEpoch(proposal.epoch)
                {
                    // The epoch rises even if the ISR stays as it is, so that a late copy of the request is void.
                    partition.partition_epoch = partition.partition_epoch.next();
                    draft.apply_isr_change(partition, &proposal);
                }
            });
        });
        Ok(edits.map(|()| done()))
    }

    fn apply_isr_change(&self, partition: &mut Partition, proposal: &IsrChangeT) {
        // A follower that has restarted since the leader heard from it may have lost its log, so it joins
        // only under the broker epoch that the leader names (KIP-903).
        let joins = |node| {
            let session = self.image.live_broker(node).map(|broker| broker.session());
            !partition.isr.contains(&node)
                && self.is_present(node)
                && proposal
                    .joining
                    .iter()
                    .any(|named| Some(named.into()) == session)
        };
        let leaves =
            |node: NodeId| !partition.is_led_by(node) && proposal.leaving.contains(&node.0);
        let staying = self.shrunk_isr(partition, leaves);
        let staying = staying.as_ref().unwrap_or(&partition.isr);
        let joined: Vec<_> = partition.nodes().filter(|&node| joins(node)).collect();
        let isr = partition
            .nodes()
            .filter(|node| staying.contains(node) || joined.contains(node))
            .collect();
        partition
            .doubts
            .retain(|doubt| !joined.contains(&doubt.node));
        partition.set_isr(isr);
    }

    /// Takes a node's damaged replicas out of the ISR and the ELR. A partition's last candidate stays one,
    /// since no other replica has more of its records.
    pub(super) fn record_lost_replicas(
        &mut self,
        LostReplicasT {
            session,
            partitions,
        }: LostReplicasT,
    ) -> Begun {
        let session = BrokerSession::from(&session);
        self.check_session(session)?;
        let edits = Steps::fold(partitions, (), move |draft, (), id| {
            draft.edit((&id).into(), |_, partition| {
                if partition.slot_on(session.node).is_some()
                    && partition.has_candidate_besides(session.node)
                {
                    partition.disqualify(session.node);
                    // A new leader epoch makes the leader forget how far this replica had come.
                    partition.leader_epoch = partition.leader_epoch.next();
                }
            });
        });
        Ok(edits.map(|()| done()))
    }
}
