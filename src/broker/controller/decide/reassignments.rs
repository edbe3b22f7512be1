//! AlterPartitionReassignments (KIP-455): starting and cancelling reassignments. [`super::reconcile`]
//! completes them.

use ringlane_metadata::planner::PlacementMode;
use ringlane_metadata::{AUDIT_TOPIC, GROUPS_TOPIC, Partition, REGISTRY_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, NodeId};

use super::{ApiError, Draft, Steps};

impl Draft {
    pub(super) fn reassign(
        &mut self,
        request: AlterPartitionReassignmentsRequest,
    ) -> Steps<AlterPartitionReassignmentsResponse> {
        let may_resize = request.allow_replication_factor_change;
        let (mut responses, mut wanted) = (Vec::new(), Vec::new());
        for ReassignableTopic { name, partitions } in request.topics {
            wanted.extend(partitions.into_iter().map(|it| (responses.len(), it)));
            responses.push(ReassignableTopicResponse {
                name,
                partitions: Vec::new(),
            });
        }
        let edits = Steps::fold(
            wanted,
            responses,
            move |draft, responses, (place, wanted)| {
                let (response, partition_index) = (&mut responses[place], wanted.partition_index);
                let edit = |draft: &Self, partition: &mut Partition| match wanted.replicas {
                    Some(target) => draft.start_reassignment(
                        partition,
                        NodeId::from_raw_list(&target),
                        may_resize,
                    ),
                    None => draft.cancel_reassignment(partition),
                };
                let (error_code, error_message) =
                    ApiError::fields(draft.edit_named(&response.name, partition_index, edit));
                response.partitions.push(ReassignablePartitionResponse {
                    partition_index,
                    error_code,
                    error_message,
                });
            },
        );
        edits.map(move |responses| AlterPartitionReassignmentsResponse {
            allow_replication_factor_change: may_resize,
            error_message: None,
            responses,
            ..Default::default()
        })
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
        for topic in [
            GROUPS_TOPIC,
            TRANSACTIONS_TOPIC,
            AUDIT_TOPIC,
            REGISTRY_TOPIC,
        ]
        .into_iter()
        .filter_map(|name| image.topic(name))
        {
            let replicas = self
                .internal_shape(&topic.name)
                .map_or(self.reserved_replicas(), |it| it.replicas as usize);
            let wanted = replicas.min(image.live_brokers().count());
            let is_short =
                |it: &Partition| it.target_replicas.is_empty() && it.replicas.len() < wanted;
            if !topic.partitions.iter().any(|it| is_short(it)) {
                continue;
            }
            // A node that is impaired or has no room gets no replica now, and is tried again when the cluster
            // next changes.
            let mut layout = self.layout_of(topic, is_short);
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
