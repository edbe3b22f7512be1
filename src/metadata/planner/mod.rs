//! Plans which nodes hold and lead each partition, for the controller and for the commands. It does no I/O.
//!
//! In order of priority: a partition's replicas are in different racks, no disk fills up, each topic is
//! spread evenly, and the nodes hold and lead similar bytes. Every step improves one of these and harms
//! none before it, so planning ends, and a plan that has been carried out leaves nothing to undo.

mod balance;
mod capacity;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use capacity::DiskSpace;
use capacity::{Capacity, Limits};
use ringlane_protocol::NodeId;
use rustc_hash::FxHashMap;

/// The least weight that a replica has besides its bytes, so that small partitions are evened out by number.
const MIN_BASE_BYTES: u64 = 1 << 20;

/// Whether a node can take replicas. The variants are in order of preference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Availability {
    #[default]
    Available,
    Impaired,
    /// The node's replicas stay where they are.
    Down,
    /// [`Layout::vacate`] moves the node's replicas off it.
    Leaving,
}

#[derive(Clone, Debug, Default)]
pub struct NodeInfo {
    pub availability: Availability,
    pub rack: Option<String>,
    pub disk: Option<DiskSpace>,
    /// How many more replicas the node's memory allows.
    pub spare_replicas: Option<u32>,
    /// The node's replica and leader counts over all topics, for a layout that lists only some topics.
    pub replicas: u32,
    pub leaders: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The replicas once any reassignment under way has ended. The preferred leader is first.
    pub nodes: Vec<NodeId>,
    /// What each node held of the partition when the disks were measured.
    pub stored: Vec<StoredReplica>,
    /// The partition counts towards its nodes' loads, but is not changed.
    pub is_pinned: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct StoredReplica {
    pub node: NodeId,
    pub bytes: u64,
    /// `None` in the commands, because Kafka's protocol does not report it.
    pub shard: Option<u32>,
}

/// Which nodes may take a replica that must go somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlacementMode {
    /// An available node whose disk does not come to count as filling.
    Automatic,
    /// Any running node on which the replica fits, though available nodes are preferred.
    Requested,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Role {
    Replica,
    Leader,
}

impl Role {
    /// Of the node in that position among a partition's.
    fn at(position: usize) -> &'static [Self] {
        match position {
            0 => &[Self::Replica, Self::Leader],
            _ => &[Self::Replica],
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Load {
    count: u32,
    bytes: u64,
}

struct Node {
    info: NodeInfo,
    capacity: Capacity,
    /// The partitions that the node holds and that it leads, indexed by [`Role`].
    partitions: [BTreeSet<usize>; 2],
    loads: [Load; 2],
}

struct Entry {
    topic: usize,
    placement: Placement,
    /// The size of the partition's largest replica.
    bytes: u64,
    original: Vec<NodeId>,
}

impl Entry {
    fn stored_on(&self, node: NodeId) -> Option<&StoredReplica> {
        self.placement.stored.iter().find(|it| it.node == node)
    }

    fn bytes_on(&self, node: NodeId) -> u64 {
        self.stored_on(node).map_or(0, |it| it.bytes)
    }
}

/// The cluster's nodes and partitions, as a plan changes them. Partitions are numbered through all topics, in
/// the order given.
pub struct Layout {
    nodes: BTreeMap<NodeId, Node>,
    entries: Vec<Entry>,
    topics: Vec<Range<usize>>,
    topic_loads: FxHashMap<(Role, usize, NodeId), Load>,
    /// The partitions before the first entry that are only counted.
    counted: usize,
    base_bytes: u64,
    limits: Limits,
    /// By role, how many more changes may be planned.
    budgets: [usize; 2],
}

impl Layout {
    /// A node that holds replicas but is not in `nodes` counts as down.
    pub fn new(nodes: BTreeMap<NodeId, NodeInfo>, topics: Vec<Vec<Placement>>) -> Self {
        let available = nodes
            .values()
            .filter(|it| it.availability == Availability::Available);
        let limits = Limits::new(available.filter_map(|it| it.disk));
        let node = |(id, info): (NodeId, NodeInfo)| {
            let node = Node {
                capacity: Capacity::new(info.disk, info.spare_replicas),
                partitions: Default::default(),
                loads: Default::default(),
                info,
            };
            (id, node)
        };
        let mut layout = Self {
            nodes: nodes.into_iter().map(node).collect(),
            entries: Vec::new(),
            topics: Vec::new(),
            topic_loads: FxHashMap::default(),
            counted: 0,
            base_bytes: MIN_BASE_BYTES,
            limits,
            budgets: [usize::MAX; 2],
        };
        for partitions in topics {
            layout
                .topics
                .push(layout.entries.len()..layout.entries.len());
            partitions.into_iter().for_each(|it| _ = layout.push(it));
        }
        for Node { info, loads, .. } in layout.nodes.values_mut() {
            for (load, total) in loads.iter_mut().zip([info.replicas, info.leaders]) {
                load.count = load.count.max(total);
            }
        }
        // The base weight grows with the mean size, so that among large partitions no node collects all the
        // empty ones.
        let bytes: u64 = layout.entries.iter().map(|it| it.bytes).sum();
        layout.base_bytes += bytes / layout.entries.len().max(1) as u64 / 8;
        layout
    }

    /// For adding partitions to one topic. Those that it has are only counted, which is far quicker in a large
    /// topic, and are not part of the layout.
    pub fn after(
        nodes: BTreeMap<NodeId, NodeInfo>,
        partitions: impl Iterator<Item = impl Iterator<Item = NodeId>>,
    ) -> Self {
        let mut layout = Self::new(nodes, vec![Vec::new()]);
        for nodes in partitions {
            layout.counted += 1;
            for (position, id) in nodes.enumerate() {
                for &role in Role::at(position) {
                    layout.topic_loads.entry((role, 0, id)).or_default().count += 1;
                }
            }
        }
        layout
    }

    /// Plans at most this many new replicas, and this many other changes of preferred leader.
    pub fn with_budget(self, copies: usize, leader_changes: usize) -> Self {
        Self {
            budgets: [copies, leader_changes],
            ..self
        }
    }

    /// The nodes of each partition.
    pub fn into_nodes(self) -> Vec<Vec<NodeId>> {
        (self.entries.into_iter().map(|it| it.placement.nodes)).collect()
    }

    /// Adds partitions to the last topic. They are empty, so any node will do if no better one is left.
    pub fn add_partitions(&mut self, count: usize, replicas: usize) {
        for _ in 0..count {
            let partition = self.push(Placement::default());
            for _ in 0..replicas {
                let node = self.best_node(partition, None, |_| true);
                let node = node.expect("there are as many nodes as replicas");
                self.edit(partition, |nodes| nodes.push(node));
            }
        }
    }

    /// Gives each partition at least `count` replicas. Returns the first that is left with fewer.
    pub fn grow_to(&mut self, count: usize, mode: PlacementMode) -> Option<usize> {
        let mut short = None;
        for partition in 0..self.entries.len() {
            while self.nodes_of(partition).len() < count && !self.is_pinned(partition) {
                let Some(node) = self.required_node(partition, None, mode) else {
                    short = short.or(Some(partition));
                    break;
                };
                self.edit(partition, |nodes| nodes.push(node));
            }
        }
        short
    }

    /// Moves replicas off the nodes that are leaving. Returns the partitions for which no node is left.
    pub fn vacate(&mut self, mode: PlacementMode) -> Vec<usize> {
        let mut stuck = Vec::new();
        for from in self.ids(Availability::Leaving) {
            let mut held = Vec::from_iter(self.movable(Role::Replica, from, 0..usize::MAX));
            held.sort_by_key(|&partition| std::cmp::Reverse(self.entries[partition].bytes));
            for partition in held {
                match self.required_node(partition, Some(from), mode) {
                    Some(to) if self.transfer(Role::Replica, &[(partition, from, to)]) => {}
                    Some(_) => return stuck,
                    None => stuck.push(partition),
                }
            }
        }
        stuck
    }

    fn push(&mut self, placement: Placement) -> usize {
        let partition = self.entries.len();
        self.topics.last_mut().expect("there is a topic").end += 1;
        for stored in &placement.stored {
            if let Some(node) = self.nodes.get_mut(&stored.node) {
                node.capacity.stored_bytes += stored.bytes;
            }
        }
        self.entries.push(Entry {
            topic: self.topics.len() - 1,
            bytes: placement
                .stored
                .iter()
                .map(|it| it.bytes)
                .max()
                .unwrap_or(0),
            original: placement.nodes.clone(),
            placement,
        });
        self.count(partition, true);
        partition
    }

    fn edit(&mut self, partition: usize, edit: impl FnOnce(&mut Vec<NodeId>)) {
        self.count(partition, false);
        edit(&mut self.entries[partition].placement.nodes);
        self.count(partition, true);
    }

    /// Adds the partition to its nodes' loads, or takes it out.
    fn count(&mut self, partition: usize, adds: bool) {
        let entry = &self.entries[partition];
        let change = |total: &mut u64, by| *total = if adds { *total + by } else { *total - by };
        for (position, &id) in entry.placement.nodes.iter().enumerate() {
            let Some(node) = self.nodes.get_mut(&id) else {
                continue;
            };
            let (capacity, stored) = (&mut node.capacity, entry.bytes_on(id));
            change(&mut capacity.incoming_bytes, entry.bytes - stored);
            change(&mut capacity.kept_bytes, stored);
            change(
                &mut capacity.new_replicas,
                (!entry.original.contains(&id)).into(),
            );
            for &role in Role::at(position) {
                let of_topic = self.topic_loads.entry((role, entry.topic, id)).or_default();
                for load in [&mut node.loads[role as usize], of_topic] {
                    load.count = if adds { load.count + 1 } else { load.count - 1 };
                    change(&mut load.bytes, entry.bytes);
                }
                match adds {
                    true => node.partitions[role as usize].insert(partition),
                    false => node.partitions[role as usize].remove(&partition),
                };
            }
        }
    }

    /// Passes the role in each partition from one node to another. If the budget is too small, does nothing.
    fn transfer(&mut self, role: Role, step: &[Transfer]) -> bool {
        let Some(left) = self.budgets[role as usize].checked_sub(step.len()) else {
            return false;
        };
        self.budgets[role as usize] = left;
        for &(partition, from, to) in step {
            self.edit(partition, |nodes| match role {
                Role::Replica => {
                    (nodes.iter_mut().filter(|it| **it == from)).for_each(|it| *it = to)
                }
                Role::Leader => nodes.sort_by_key(|&node| node != to),
            });
        }
        true
    }

    fn required_node(
        &self,
        partition: usize,
        leaving: Option<NodeId>,
        mode: PlacementMode,
    ) -> Option<NodeId> {
        let is_within =
            |fill| move |node| self.is_available(node) && self.has_room(partition, node, fill);
        let fits = |node| {
            self.nodes[&node].info.availability <= Availability::Impaired
                && self.has_room(partition, node, Limits::MAX_FILL)
        };
        match mode {
            PlacementMode::Automatic => {
                let fill = self.limits.replacing(self.entries[partition].bytes);
                self.best_node(partition, leaving, is_within(fill))
            }
            PlacementMode::Requested => self.best_node(partition, leaving, fits),
        }
    }

    /// The best of the allowed nodes to add to the partition. A partition's first node is its preferred
    /// leader.
    fn best_node(
        &self,
        partition: usize,
        leaving: Option<NodeId>,
        is_allowed: impl Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        let (topic, held) = (self.entries[partition].topic, self.nodes_of(partition));
        let role = if held.is_empty() {
            Role::Leader
        } else {
            Role::Replica
        };
        let round = (self.counted + partition - self.topics[topic].start) / self.nodes.len().max(1);
        let free = (self.nodes.iter().enumerate())
            .filter(|(_, (id, _))| !held.contains(id) && is_allowed(**id));
        let best = free.min_by_key(|&(position, (&id, node))| {
            (
                !self.has_room(partition, id, Limits::MAX_FILL),
                node.info.availability,
                self.replicas_in_rack(partition, id, leaving),
                !self.has_room(partition, id, self.limits.receiving),
                self.topic_load(role, topic, id).count,
                self.weight(role, id),
                // Ties rotate, so that a node's partitions do not all fail over to the same other node.
                (position + round) % self.nodes.len(),
            )
        });
        best.map(|(_, (&id, _))| id)
    }

    fn has_room(&self, partition: usize, node: NodeId, max_fill: f64) -> bool {
        let entry = &self.entries[partition];
        let (bytes, is_new) = (
            entry.bytes - entry.bytes_on(node),
            !entry.original.contains(&node),
        );
        self.nodes[&node].capacity.can_take(bytes, is_new, max_fill)
    }

    /// How many of the partition's replicas, apart from `leaving`, are in the node's rack.
    fn replicas_in_rack(&self, partition: usize, node: NodeId, leaving: Option<NodeId>) -> usize {
        let rack = |node| self.nodes.get(&node)?.info.rack.as_deref();
        let Some(own) = rack(node) else { return 0 };
        let is_in_rack = |&&other: &&NodeId| Some(other) != leaving && rack(other) == Some(own);
        self.nodes_of(partition).iter().filter(is_in_rack).count()
    }

    /// The partitions within `among` in which the node has the role, and which are not pinned.
    fn movable(
        &self,
        role: Role,
        node: NodeId,
        among: Range<usize>,
    ) -> impl Iterator<Item = usize> {
        let held = self.nodes[&node].partitions[role as usize].range(among);
        held.copied().filter(|&it| !self.is_pinned(it))
    }

    fn ids(&self, availability: Availability) -> Vec<NodeId> {
        let nodes = self
            .nodes
            .iter()
            .filter(|(_, it)| it.info.availability == availability);
        nodes.map(|(&id, _)| id).collect()
    }

    fn is_available(&self, node: NodeId) -> bool {
        (self.nodes.get(&node)).is_some_and(|it| it.info.availability == Availability::Available)
    }

    fn is_pinned(&self, partition: usize) -> bool {
        self.entries[partition].placement.is_pinned
    }

    fn nodes_of(&self, partition: usize) -> &[NodeId] {
        &self.entries[partition].placement.nodes
    }

    fn topic_load(&self, role: Role, topic: usize, node: NodeId) -> Load {
        (self.topic_loads.get(&(role, topic, node)).copied()).unwrap_or_default()
    }

    fn weight(&self, role: Role, node: NodeId) -> u64 {
        let Load { count, bytes } = self.nodes[&node].loads[role as usize];
        bytes + u64::from(count) * self.base_bytes
    }
}

/// A partition, the node that gives up its role in it, and the node that takes it.
type Transfer = (usize, NodeId, NodeId);
