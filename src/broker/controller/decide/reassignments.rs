//! AlterPartitionReassignments (KIP-455): starting and cancelling reassignments. [`super::reconcile`]
//! completes them.

use ringlane_metadata::Partition;
use ringlane_metadata::planner::PlacementMode;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, NodeId};

use super::{ApiError, Draft};

impl Draft {
    pub(super) fn reassign(
        &mut self,
        request: AlterPartitionReassignmentsRequest,
    ) -> AlterPartitionReassignmentsResponse {
        let may_resize = request.allow_replication_factor_change;
        let mut responses = Vec::new();
        for ReassignableTopic { name, partitions } in request.topics {
            let reassign = |ReassignablePartition {
                                partition_index,
                                replicas,
                            }| {
                let (error_code, error_message) = ApiError::fields(self.edit_named(
                    &name,
                    partition_index,
                    |draft, partition| match replicas {
                        Some(target) => draft.start_reassignment(
                            partition,
                            NodeId::from_raw_list(&target),
                            may_resize,
                        ),
                        None => draft.cancel_reassignment(partition),
                    },
                ));
                ReassignablePartitionResponse {
                    partition_index,
                    error_code,
                    error_message,
                }
            };
            let partitions = partitions.into_iter().map(reassign).collect();
            responses.push(ReassignableTopicResponse { name, partitions });
        }
        AlterPartitionReassignmentsResponse {
            allow_replication_factor_change: may_resize,
            error_message: None,
            responses,
            ..Default::default()
        }
    }

    pub(super) fn start_reassignment(
        &self,
        partition: &mut Partition,
        target: Vec<NodeId>,
        may_resize: bool,
    ) -> Result<(), ApiError> {
        self.check_assignment(&vec![target.clone()], target.len())?;
        if !may_resize && target.len() != partition.replication_factor() {
            let problem = format!(
                "The replication factor would change from {} to {}.",
                partition.replication_factor(),
                target.len()
            );
            return Err(ApiError::new(
                ErrorCode::INVALID_REPLICATION_FACTOR,
                problem,
            ));
        }
        let added: Vec<NodeId> = target
            .iter()
            .copied()
            .filter(|&node| partition.slot_on(node).is_none())
            .collect();
        self.check_capacity(&vec![added.clone()])?;
        partition.replicas.extend(
            added
                .iter()
                .map(|&node| self.new_replica(node, node == target[0])),
        );
        partition.adding_replicas.extend(added);
        (partition.target_replicas, partition.is_rebalancing) = (target, false);
        Ok(())
    }

    pub(super) fn cancel_reassignment(&self, partition: &mut Partition) -> Result<(), ApiError> {
        let original: Vec<NodeId> = partition
            .nodes()
            .filter(|node| !partition.adding_replicas.contains(node))
            .collect();
        if partition.target_replicas.is_empty() {
            Err(ApiError::new(
                ErrorCode::NO_REASSIGNMENT_IN_PROGRESS,
                "The partition is not being reassigned.",
            ))
        } else if partition
            .adding_replicas
            .iter()
            .any(|&node| partition.is_candidate(node))
            && !original.iter().any(|&node| self.can_lead(partition, node))
        {
            Err(ApiError::new(
                ErrorCode::INVALID_REPLICA_ASSIGNMENT,
                "None of the original replicas is running and in sync, so going back to them could lose records.",
            ))
        } else {
            partition.end_reassignment(&original);
            Ok(())
        }
    }

    /// Gives internal topics the replicas that a grown cluster can hold.
    pub fn grow_internal_topics(&mut self) {
        let image = self.image.clone();
        for topic in image.topics() {
            let Some(internal) = self.internal_shape(&topic.name) else {
                continue;
            };
            let wanted = (internal.replicas as usize).min(image.live_brokers().count());
            let is_short =
                |it: &Partition| it.target_replicas.is_empty() && it.replicas.len() < wanted;
            if !topic.partitions.iter().any(|it| is_short(it)) {
                continue;
            }
            // A node that is impaired or has no room gets no replica now, and is tried again when the cluster
            // next changes.
            let mut layout = self.layout_of(Some(topic), is_short);
            layout.grow_to(wanted, PlacementMode::Automatic);
            // Leaders are spread too, so that the new nodes coordinate their share of the groups.
            layout.spread_leaders();
            for (partition, target) in topic.partitions.iter().zip(layout.into_nodes()) {
                if is_short(partition) && target.len() > partition.replicas.len() {
                    self.edit(partition.key(), |draft, partition| {
                        draft.start_reassignment(partition, target, true)
                    });
                }
            }
        }
    }
}
