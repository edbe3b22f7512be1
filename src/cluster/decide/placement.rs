//! Which nodes hold a new partition, and on which of their shards.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::{Draft, Fault};
use crate::cluster::Partition;
use crate::protocol::ErrorCode;
use crate::schema::cluster::{ChangeT, ReplicaT};

/// For each partition its nodes, the preferred leader first.
pub(super) type Assignment = Vec<Vec<i32>>;

impl Draft {
    pub(super) fn place(&self, partitions: usize, replicas: usize) -> Result<Assignment, Fault> {
        let nodes: Vec<i32> = self.image.brokers.keys().copied().collect();
        if replicas > nodes.len() {
            let problem = format!(
                "The replication factor is {replicas}, but the cluster has only {} broker(s).",
                nodes.len()
            );
            return Err(Fault::new(ErrorCode::INVALID_REPLICATION_FACTOR, problem));
        }
        let starting_at = |first: usize| {
            (0..replicas)
                .map(|replica| nodes[(first + replica) % nodes.len()])
                .collect()
        };
        Ok((0..partitions).map(starting_at).collect())
    }

    /// Checks nodes that a client chose.
    pub(super) fn check_assignment(
        &self,
        assignment: &Assignment,
        replicas: usize,
    ) -> Result<(), Fault> {
        let refuse =
            |problem: String| Err(Fault::new(ErrorCode::INVALID_REPLICA_ASSIGNMENT, problem));
        for nodes in assignment {
            if nodes.is_empty() {
                return refuse("The assignment gives a partition no replicas.".into());
            }
            for (place, node) in nodes.iter().enumerate() {
                if !self.image.brokers.contains_key(node) {
                    return refuse(format!(
                        "The assignment names broker {node}, which is not in the cluster."
                    ));
                }
                if nodes[..place].contains(node) {
                    return refuse(format!(
                        "The assignment gives broker {node} two replicas of one partition."
                    ));
                }
            }
            if nodes.len() != replicas {
                return refuse(format!(
                    "The assignment gives a partition {} replica(s), but others have {replicas}.",
                    nodes.len()
                ));
            }
        }
        Ok(())
    }

    pub(super) fn check_capacity(&self, assignment: &Assignment) -> Result<(), Fault> {
        let mut added = BTreeMap::<i32, u32>::new();
        assignment
            .iter()
            .flatten()
            .for_each(|&node| *added.entry(node).or_default() += 1);
        for (node, added) in added {
            let held = self
                .image
                .usage
                .get(&node)
                .map_or(0, |usage| usage.replicas);
            let limit = self.image.brokers[&node].max_replicas;
            if held + added > limit {
                let problem = format!(
                    "Broker {node} holds {held} partitions, and its --memory allows {limit}, so it cannot take {added} more."
                );
                return Err(Fault::new(ErrorCode::POLICY_VIOLATION, problem));
            }
        }
        Ok(())
    }

    pub(super) fn add_partitions(&mut self, topic: Uuid, first_index: i32, assignment: Assignment) {
        for (index, nodes) in (first_index..).zip(assignment) {
            let replica = |&node| ReplicaT {
                node,
                slot: self
                    .image
                    .usage
                    .get(&node)
                    .map_or(0, |usage| usage.next_slot),
            };
            let replicas = nodes.iter().map(replica).collect();
            let partition = Partition {
                topic: topic.into(),
                index,
                replicas,
                leader: nodes[0],
                in_sync: nodes,
                leader_epoch: 0,
            };
            self.write(ChangeT::Partition(Box::new(partition)));
        }
    }
}
