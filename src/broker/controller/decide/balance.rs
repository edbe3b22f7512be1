//! The reassignments that the controller starts by itself, with `auto.rebalance.enable`.
//!
//! A partition's record marks such a reassignment, and a node's record says whether the node has had its
//! share of replicas. So a new controller goes on where the last one stopped, and can tell its own
//! reassignments from an operator's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ringlane_metadata::planner::{
    Availability, DiskSpace, Layout, Placement, PlacementMode, StoredReplica,
};
use ringlane_metadata::{Broker, Partition};
use ringlane_protocol::{NodeId, TopicIdPartition};
use ringlane_schema::cluster::MetadataRecordT;
use ringlane_schema::peer::DiskUsageT;
use rustc_hash::FxHashMap;

use super::Draft;

/// A change of leader copies nothing, so a round makes this many for each move that it may make.
const LEADER_CHANGES_PER_MOVE: usize = 10;

/// What the controller has seen over time.
pub struct Observations<'a> {
    /// The recent reports.
    pub usage: BTreeMap<NodeId, &'a DiskUsageT>,
    /// The nodes that have been down for `auto.rebalance.node.gone.ms`.
    pub gone: BTreeSet<NodeId>,
    /// An operator's move was under way at the last round. `retire` may be about to remove its node.
    pub had_other_moves: bool,
}

/// Why the controller starts a reassignment.
#[derive(Clone, Copy)]
enum Reason {
    NodeGone,
    DiskFilling,
    GoneOrFilling,
    Unbalanced,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::NodeGone => "a node is gone",
            Self::DiskFilling => "a disk is filling",
            Self::GoneOrFilling => "a node is gone or a disk is filling",
            Self::Unbalanced => "a node has yet to get its share",
        })
    }
}

impl Observations<'_> {
    fn disk(&self, node: NodeId) -> Option<DiskSpace> {
        self.usage.get(&node).map(|it| DiskSpace {
            total_bytes: it.total_bytes,
            free_bytes: it.free_bytes,
        })
    }
}

impl Draft {
    /// Runs one round. If a node has yet to get its share and the round must wait, returns the reason.
    pub fn rebalance(&mut self, seen: &Observations) -> Option<String> {
        self.cancel_stuck_reassignments(seen);
        let image = self.image.clone();
        let max_moves = image.settings.auto_rebalance_max_moves as usize;
        // A reassignment of a leaderless partition copies nothing, so it does not count toward the limit.
        let is_running = |it: &&Partition| it.is_rebalancing && it.leader.is_some();
        let mut moving = image.partitions().filter(is_running).count();
        for &node in &seen.gone {
            self.set_has_share(node, false);
        }

        let holds_any = |node| image.usage.get(node).is_some_and(|it| it.replicas > 0);
        let may_be_filling =
            |&node: &NodeId| seen.disk(node).is_some_and(DiskSpace::may_be_filling);
        // Full disks are not relieved during an operator's reassignment: `retire` empties a node, which would
        // then look like the best place for other replicas.
        let may_relieve = !seen.had_other_moves && !image.has_other_moves();
        let reason = match (
            seen.gone.iter().any(holds_any),
            may_relieve && seen.usage.keys().any(may_be_filling),
        ) {
            (true, true) => Some(Reason::GoneOrFilling),
            (true, false) => Some(Reason::NodeGone),
            (false, true) => Some(Reason::DiskFilling),
            (false, false) => None,
        };
        if let Some(reason) = reason.filter(|_| moving < max_moves) {
            let mut layout = self.layout(seen).with_budget(max_moves - moving, 0);
            layout.vacate(PlacementMode::Automatic);
            if may_relieve {
                layout.relieve_disks();
            }
            moving += self.start_reassignments(layout, reason);
        }
        if moving > 0 {
            return None;
        }

        image.live_brokers().find(|it| !it.has_share)?;
        if let Some(obstacle) = self.obstacle_to_balance(seen) {
            return Some(obstacle);
        }
        let leader_changes = LEADER_CHANGES_PER_MOVE * max_moves;
        let mut layout = self.layout(seen).with_budget(max_moves, leader_changes);
        layout.rebalance();
        let started = self.start_reassignments(layout, Reason::Unbalanced);
        if self.elect_some_preferred(leader_changes) + started == 0 {
            tracing::info!("the cluster is balanced");
            (image.live_brokers()).for_each(|it| self.set_has_share(it.id, true));
        }
        None
    }

    fn cancel_stuck_reassignments(&mut self, seen: &Observations) {
        for partition in self
            .image
            .clone()
            .partitions()
            .filter(|it| it.is_rebalancing)
        {
            let can_fill = |node: NodeId| {
                self.image
                    .live_broker(node)
                    .is_some_and(|it| it.can_follow())
                    && !seen.disk(node).is_some_and(DiskSpace::is_nearly_full)
            };
            let mut unfilled =
                (partition.adding_replicas.iter()).filter(|it| !partition.isr.contains(it));
            let is_stuck = unfilled.any(|&node| !can_fill(node))
                || partition.leader.is_none()
                || partition
                    .target_replicas
                    .iter()
                    .any(|it| seen.gone.contains(it))
                    && partition
                        .adding_replicas
                        .iter()
                        .all(|it| partition.isr.contains(it));
            if is_stuck && self.edit(partition.key(), Self::cancel_reassignment) == Some(Ok(())) {
                tracing::warn!(
                    topic = self.topic_name(partition),
                    partition = partition.index,
                    to = ?partition.target_replicas,
                    "cancelling an automatic move, since a node that it needs is down, sick or nearly full"
                );
            }
        }
    }

    /// Why replicas may not be evened out now. That is never urgent, so it waits until all is well and
    /// nothing moves.
    fn obstacle_to_balance(&self, seen: &Observations) -> Option<String> {
        let mut nodes = self
            .image
            .brokers
            .keys()
            .filter(|it| !seen.gone.contains(it));
        let of_node = nodes.find_map(|&node| {
            let problem = match () {
                _ if !self.is_present(node) => "is down",
                _ if self.image.is_impaired(node) => "is impaired",
                _ if !seen.usage.contains_key(&node) => {
                    "has not reported its disk; every node needs auto.rebalance.enable"
                }
                _ => return None,
            };
            Some(format!("node {node} {problem}"))
        });
        if of_node.is_some() {
            return of_node;
        }
        if seen.had_other_moves || self.image.has_other_moves() {
            return Some("other moves are under way".into());
        }
        // A partition whose replicas are all on gone nodes cannot be helped, so it is not waited for.
        let is_out_of_sync = |it: &&Partition| {
            !self.may_move(it, seen) && it.nodes().any(|node| !seen.gone.contains(&node))
        };
        let unwell = self.image.partitions().find(is_out_of_sync)?;
        let (index, topic) = (unwell.index, self.topic_name(unwell));
        Some(format!(
            "partition {index} of {topic} has replicas out of sync"
        ))
    }

    /// Whether the partition has a leader to copy from, and no replica that is catching up. Replicas on gone
    /// or full nodes cannot catch up, so they do not count.
    fn may_move(&self, partition: &Partition, seen: &Observations) -> bool {
        let broker = |node| self.image.live_broker(node);
        let is_settled = |node| {
            partition.isr.contains(&node) && self.is_present(node)
                || seen.gone.contains(&node)
                || broker(node).is_some_and(|it| it.impairment.is_disk_full)
        };
        partition.target_replicas.is_empty()
            && partition.doubts.is_empty()
            && self.has_present_leader(partition)
            && partition
                .leader
                .and_then(broker)
                .is_some_and(|it| !it.impairment.is_unreachable)
            && partition.nodes().all(is_settled)
    }

    fn layout(&self, seen: &Observations) -> Layout {
        let mut nodes = self.node_infos();
        for (&id, node) in &mut nodes {
            node.disk = seen.disk(id);
            if node.disk.is_none() || !self.is_present(id) {
                node.availability = Availability::Down;
            }
        }
        for &id in &seen.gone {
            nodes.entry(id).or_default().availability = Availability::Leaving;
        }
        let mut sizes = FxHashMap::<TopicIdPartition, Vec<(NodeId, u64)>>::default();
        for (&node, usage) in &seen.usage {
            for replica in &usage.replicas {
                let of_partition = sizes
                    .entry(TopicIdPartition::from(&replica.partition))
                    .or_default();
                of_partition.push((node, replica.bytes));
            }
        }
        let placement = |partition: &Partition| {
            let stored = |&(node, bytes): &(NodeId, u64)| StoredReplica {
                node,
                bytes,
                shard: (partition.slot_on(node).zip(self.image.brokers.get(&node)))
                    .map(|(slot, broker)| slot % broker.shards),
            };
            let sizes = sizes.get(&partition.key()).map_or(&[][..], Vec::as_slice);
            Placement {
                nodes: partition.target_nodes(),
                stored: sizes.iter().map(stored).collect(),
                is_pinned: sizes.is_empty() || !self.may_move(partition, seen),
            }
        };
        let topics = self
            .image
            .topics()
            .map(|it| it.partitions.iter().map(|it| placement(it)).collect());
        Layout::new(nodes, topics.collect())
    }

    /// Returns the number of reassignments that it started.
    fn start_reassignments(&mut self, layout: Layout, reason: Reason) -> usize {
        let (image, mut started) = (self.image.clone(), 0);
        for (partition, target) in image.partitions().zip(layout.into_nodes()) {
            let from = partition.target_nodes();
            let start = |draft: &Self, partition: &mut Partition| {
                let outcome = draft.start_reassignment(partition, target.clone(), false);
                partition.is_rebalancing = outcome.is_ok();
                outcome.is_ok()
            };
            if target != from && self.edit(partition.key(), start) == Some(true) {
                started += 1;
                let (topic, partition) = (self.topic_name(partition), partition.index);
                tracing::info!(topic, partition, ?from, to = ?target, "moving a partition, since {reason}");
            }
        }
        started
    }

    /// Returns how many leaders changed.
    fn elect_some_preferred(&mut self, most: usize) -> usize {
        let image = self.image.clone();
        let not_preferred = (image.partitions())
            .filter(|it| it.target_replicas.is_empty() && !it.is_led_by(it.replicas[0].node));
        let elected =
            not_preferred.filter(|it| self.edit(it.key(), Self::elect_preferred) == Some(Ok(())));
        elected.take(most).count()
    }

    fn set_has_share(&mut self, node: NodeId, has_share: bool) {
        if let Some(broker) = (self.image.brokers.get(&node)).filter(|it| it.has_share != has_share)
        {
            self.write(MetadataRecordT::from(Broker {
                has_share,
                ..Broker::clone(broker)
            }));
        }
    }

    fn topic_name(&self, partition: &Partition) -> &str {
        (self.image.topic_by_id(partition.topic_id)).map_or("", |topic| &topic.name)
    }
}
