//! Which nodes hold a new partition, and on which of their shards.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::{Draft, Fault};
use crate::cluster::image::Usage;
use crate::cluster::{Image, Partition};
use crate::protocol::ErrorCode;
use crate::schema::cluster::{ChangeT, ReplicaT};

/// For each partition its nodes, the preferred leader first.
pub(super) type Assignment = Vec<Vec<i32>>;

impl Draft {
    /// Each leader goes to the node that leads least, of this topic and then of all. Each follower goes
    /// to a rack that has none, and there to the node that holds least. Fenced nodes come last.
    pub(super) fn place(&self, partitions: usize, replicas: usize) -> Result<Assignment, Fault> {
        let brokers = self.image.brokers.len();
        if replicas > brokers {
            let problem = format!(
                "The replication factor is {replicas}, but the cluster has only {brokers} broker(s)."
            );
            return Err(Fault::new(ErrorCode::INVALID_REPLICATION_FACTOR, problem));
        }
        let mut spread = Spread::new(&self.image);
        Ok((0..partitions)
            .map(|index| spread.extend(Vec::new(), replicas, index))
            .collect())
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

    pub(super) fn new_replica(&self, node: i32, is_preferred: bool) -> ReplicaT {
        let usage = self.image.usage.get(&node).copied().unwrap_or_default();
        ReplicaT {
            node,
            slot: usage.next_slots[usize::from(is_preferred)],
        }
    }

    pub(super) fn add_partitions(&mut self, topic: Uuid, first_index: i32, assignment: Assignment) {
        let policy = self.policy(
            self.image
                .topic_by_id(topic)
                .expect("the topic has been recorded"),
        );
        for (index, nodes) in (first_index..).zip(assignment) {
            let mut partition = Partition {
                topic: topic.into(),
                index,
                replicas: nodes
                    .iter()
                    .map(|&node| self.new_replica(node, node == nodes[0]))
                    .collect(),
                leader: nodes[0],
                in_sync: nodes,
                ..Partition::default()
            };
            self.mend(&mut partition, policy);
            self.write(ChangeT::Partition(Box::new(partition)));
        }
    }
}

struct Host<'a> {
    node: i32,
    rack: Option<&'a str>,
    is_fenced: bool,
    before: Usage,
    led: u32,
    held: u32,
}

/// Chooses nodes for the partitions of one topic.
pub(super) struct Spread<'a>(Vec<Host<'a>>);

impl<'a> Spread<'a> {
    pub fn new(image: &'a Image) -> Self {
        let hosts = image.brokers.values().map(|broker| Host {
            node: broker.id,
            rack: broker.rack.as_deref(),
            is_fenced: !image.is_live(broker.id),
            before: image.usage.get(&broker.id).copied().unwrap_or_default(),
            led: 0,
            held: 0,
        });
        Self(hosts.collect())
    }

    /// Adds to `nodes` until there are `count`, or no more.
    pub fn extend(&mut self, mut nodes: Vec<i32>, count: usize, partition: usize) -> Vec<i32> {
        let hosts = self.0.len();
        while nodes.len() < count {
            let chosen = || self.0.iter().filter(|host| nodes.contains(&host.node));
            let cost = |(place, host): &(usize, &Host)| {
                let in_rack = chosen()
                    .filter(|other| host.rack.is_some() && other.rack == host.rack)
                    .count();
                let load = match nodes.is_empty() {
                    true => (host.led, host.before.preferred_leaders),
                    false => (host.held, host.before.replicas),
                };
                // Ties go round, so that a node's partitions do not all fail over to one other.
                (
                    host.is_fenced,
                    in_rack,
                    load,
                    (place + partition / hosts) % hosts,
                )
            };
            let free = self
                .0
                .iter()
                .enumerate()
                .filter(|(_, host)| !nodes.contains(&host.node));
            let Some((place, _)) = free.min_by_key(cost) else {
                break;
            };
            let host = &mut self.0[place];
            host.led += u32::from(nodes.is_empty());
            host.held += 1;
            nodes.push(host.node);
        }
        nodes
    }
}
