//! Rebalancing: moves replicas off filling disks, out of shared racks, and towards even loads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ringlane_protocol::NodeId;
use rustc_hash::FxHashMap;

use super::{Availability, Layout, Role, Transfer};

/// Moving a smaller replica frees too little space to be worth it.
const MIN_OFFLOAD_BYTES: u64 = 64 << 10;
/// Two nodes count as even within this part of their mean bytes, so that sizes can drift without moves.
const TOLERANCE_DIVISOR: u64 = 10;
/// Bounds the search for ways to pass a leadership on within one topic, which is made for each node and topic.
const MAX_ROUTE_TRANSFERS: usize = 3;

impl Layout {
    pub fn rebalance(&mut self) {
        self.relieve_disks();
        while self.spread_over_racks() | self.even_out(Role::Replica) {}
        // If the budget for copies ran out, replicas will move again, so spreading leaders waits for a later
        // plan.
        if self.budgets[Role::Replica as usize] > 0 {
            self.spread_leaders();
        }
    }

    /// Evens out the preferred leaders. This only reorders replicas, and copies nothing.
    pub fn spread_leaders(&mut self) {
        while self.even_out(Role::Leader) {}
    }

    /// Moves replicas off each disk that is filling, until it is back at the limit for receiving.
    pub fn relieve_disks(&mut self) {
        let running = [Availability::Impaired, Availability::Available].map(|it| self.ids(it));
        for from in running.concat() {
            if self.nodes[&from].capacity.excess_bytes(self.limits.filling) > 0 {
                while self
                    .next_to_offload(from)
                    .is_some_and(|it| self.transfer(Role::Replica, &[it]))
                {}
            }
        }
    }

    /// The next replica to move off a filling disk: the smallest that frees enough, or else the largest.
    fn next_to_offload(&self, from: NodeId) -> Option<Transfer> {
        let excess = self.nodes[&from]
            .capacity
            .excess_bytes(self.limits.receiving);
        let bytes = |partition: usize| self.entries[partition].bytes_on(from);
        let mut held: Vec<usize> = (self.movable(Role::Replica, from, 0..usize::MAX))
            .filter(|&partition| excess > 0 && bytes(partition) >= MIN_OFFLOAD_BYTES)
            .collect();
        held.sort_by_key(|&it| (bytes(it) < excess, bytes(it).abs_diff(excess)));
        held.into_iter().find_map(|partition| {
            let may_take = |to| self.may_transfer(Role::Replica, (partition, from, to));
            Some((
                partition,
                from,
                self.best_node(partition, Some(from), may_take)?,
            ))
        })
    }

    fn spread_over_racks(&mut self) -> bool {
        let mut has_changed = false;
        for partition in 0..self.entries.len() {
            let in_same_rack = |node| self.replicas_in_rack(partition, node, Some(node));
            let mut sharing_racks = self.nodes_of(partition).to_vec();
            sharing_racks.retain(|&it| {
                self.is_available(it) && !self.is_pinned(partition) && in_same_rack(it) > 0
            });
            let topic = self.entries[partition].topic;
            sharing_racks.sort_by_key(|&node| self.rank(Role::Replica, topic, node));
            let better = sharing_racks.into_iter().rev().find_map(|from| {
                let is_better = |to| {
                    self.replicas_in_rack(partition, to, Some(from)) < in_same_rack(from)
                        && self.may_transfer(Role::Replica, (partition, from, to))
                };
                Some((
                    partition,
                    from,
                    self.best_node(partition, Some(from), is_better)?,
                ))
            });
            has_changed |= better.is_some_and(|it| self.transfer(Role::Replica, &[it]));
        }
        has_changed
    }

    /// Evens out each topic over the nodes, and then the nodes' weights. True if anything changed.
    fn even_out(&mut self, role: Role) -> bool {
        let (nodes, budget) = (
            self.ids(Availability::Available),
            self.budgets[role as usize],
        );
        let mut topics = Vec::from_iter(0..self.topics.len());
        // Large topics go first, and the small ones then fill the gaps that those leave.
        topics.sort_by_cached_key(|&topic| {
            let bytes = self.entries[self.topics[topic].clone()]
                .iter()
                .map(|it| it.bytes);
            Reverse(bytes.sum::<u64>() / self.base_bytes)
        });
        for topic in topics {
            while self.budgets[role as usize] > 0
                && (self.topic_step(role, topic, &nodes)).is_some_and(|it| self.transfer(role, &it))
            {
            }
        }
        // Weights wait until the topics are spread, which would otherwise move the same replicas again.
        if self.budgets[role as usize] == budget {
            while self.budgets[role as usize] > 0 && self.even_out_weights(role, &nodes) {}
        }
        self.budgets[role as usize] < budget
    }

    fn may_transfer(&self, role: Role, (partition, from, to): Transfer) -> bool {
        let in_rack = |node| self.replicas_in_rack(partition, node, Some(from));
        let is_held = self.nodes_of(partition).contains(&to);
        self.is_available(to)
            && match role {
                Role::Leader => is_held,
                Role::Replica => {
                    !is_held
                        && in_rack(to) <= in_rack(from)
                        && self.has_room(partition, to, self.limits.receiving)
                }
            }
    }

    fn rank(&self, role: Role, topic: usize, node: NodeId) -> (u32, u64) {
        (
            self.topic_load(role, topic, node).count,
            self.weight(role, node),
        )
    }

    /// Moves one of the topic's replicas or leaderships from a node to another that has at least two fewer.
    fn topic_step(&self, role: Role, topic: usize, nodes: &[NodeId]) -> Option<Vec<Transfer>> {
        let count = |node| self.topic_load(role, topic, node).count;
        let mut nodes = nodes.to_vec();
        nodes.sort_by_cached_key(|&node| self.rank(role, topic, node));
        let least = count(*nodes.first()?);
        let mut sources = nodes.iter().rev().take_while(|&&it| count(it) > least + 1);
        sources.find_map(|&first| {
            let is_end = |to| count(to) + 1 < count(first);
            // Passing a leadership through another node is free. Passing a replica is one more copy.
            let pick = |from, to| {
                (role == Role::Leader || is_end(to) && from == first).then_some(())?;
                Some(vec![(self.pick_of_topic(role, topic, from, to)?, from, to)])
            };
            chain(first, &nodes, pick, |step| is_end(step[step.len() - 1].2))
        })
    }

    /// Prefers a replica that was to be copied anyway, then a size that evens the topic's bytes out, then
    /// a move from a shard that has many of the topic to one that has few.
    fn pick_of_topic(&self, role: Role, topic: usize, from: NodeId, to: NodeId) -> Option<usize> {
        let held = |node| self.movable(role, node, self.topics[topic].clone());
        let shard = |partition: usize, node| self.entries[partition].stored_on(node)?.shard;
        let mut on_shard = FxHashMap::<(NodeId, u32), i64>::default();
        for node in [from, to] {
            let shards = held(node).filter_map(|partition| shard(partition, node));
            shards.for_each(|shard| *on_shard.entry((node, shard)).or_default() += 1);
        }
        let sharing = |partition, node| {
            let found = shard(partition, node).and_then(|shard| on_shard.get(&(node, shard)));
            found.copied().unwrap_or(0)
        };
        let [source, target] = [from, to].map(|node| self.topic_load(role, topic, node));
        let ideal = source.bytes.saturating_sub(target.bytes)
            / u64::from(source.count.saturating_sub(target.count).max(1));
        let allowed = held(from).filter(|&it| self.may_transfer(role, (it, from, to)));
        allowed.min_by_key(|&partition| {
            let entry = &self.entries[partition];
            (
                role == Role::Replica && entry.original.contains(&from),
                4 * entry.bytes.abs_diff(ideal) / (ideal + 4 * self.base_bytes),
                sharing(partition, to) - sharing(partition, from),
            )
        })
    }

    /// Evens out two nodes' weights, and leaves each topic at least as well spread. True if anything changed.
    fn even_out_weights(&mut self, role: Role, nodes: &[NodeId]) -> bool {
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|&node| self.weight(role, node));
        let between_two = nodes.iter().rev().find_map(|&from| {
            let lighter = nodes.iter().filter(|&&to| self.is_heavier(role, from, to));
            lighter
                .map(|&to| self.exchanges(role, from, to))
                .find(|it| !it.is_empty())
        });
        let Some(exchanges) = between_two else {
            let step = (role == Role::Leader).then(|| self.leader_chain(&nodes));
            return step.flatten().is_some_and(|it| self.transfer(role, &it));
        };
        let mean = nodes.iter().map(|&it| self.weight(role, it)).sum::<u64>() / nodes.len() as u64;
        let has_changed = self.transfer(role, &exchanges[0]);
        // A search costs as much as the nodes hold, so a wide gap is closed with the results of one.
        for step in &exchanges[1..] {
            let (partition, from, to) = step[0];
            let weight = self.entries[partition].bytes + self.base_bytes;
            let is_possible = |&(partition, from, to): &Transfer| {
                self.nodes[&from].partitions[role as usize].contains(&partition)
                    && self.may_transfer(role, (partition, from, to))
            };
            if self.weight(role, from) < mean + weight || self.weight(role, to) + weight > mean {
                break;
            } else if step.iter().all(is_possible)
                && (step.len() > 1 || self.keeps_spread(role, step[0]))
                && self.gain(role, step).is_some()
            {
                self.transfer(role, step);
            }
        }
        has_changed
    }

    fn is_heavier(&self, role: Role, one: NodeId, other: NodeId) -> bool {
        self.weight(role, one)
            > self.weight(role, other) + self.base_bytes + self.tolerance(role, one, other)
    }

    /// Passes leadership through other nodes, where a heavy and a light node share no suitable partition.
    /// `nodes` are in order of weight.
    fn leader_chain(&self, nodes: &[NodeId]) -> Option<Vec<Transfer>> {
        let is_source = |&&node: &&NodeId| self.is_heavier(Role::Leader, node, nodes[0]);
        let mut sources = nodes.iter().rev().filter(is_source).peekable();
        sources.peek()?;
        let routes: BTreeMap<_, _> = nodes
            .iter()
            .map(|&it| (it, self.leader_routes(it)))
            .collect();
        let is_complete = |step: &[Transfer]| {
            // Each chain takes a search of all partitions, so it must close a fair part of the gap.
            let (partition, first, _) = step[0];
            let gap = self.weight(Role::Leader, first) - self.weight(Role::Leader, nodes[0]);
            (self.entries[partition].bytes + self.base_bytes) * 2 * nodes.len() as u64 >= gap
                && BTreeSet::from_iter(step.iter().map(|it| it.0)).len() == step.len()
                && self.gain(Role::Leader, step).is_some()
        };
        let route = |from, to| routes[&from].get(&to).cloned();
        sources.find_map(|&from| chain(from, nodes, route, is_complete))
    }

    /// For each node, a short series of transfers that passes it one of `first`'s leaderships, in a topic
    /// where it leads fewer partitions.
    fn leader_routes(&self, first: NodeId) -> BTreeMap<NodeId, Vec<Transfer>> {
        let (role, mut routes) = (Role::Leader, BTreeMap::<NodeId, Vec<Transfer>>::new());
        let cost = |route: &[Transfer]| (route.len(), self.entries[route[0].0].bytes);
        let led = self.movable(role, first, 0..usize::MAX);
        for topic in BTreeSet::from_iter(led.map(|it| self.entries[it].topic)) {
            let count = |node| self.topic_load(role, topic, node).count;
            let (mut reached, mut queue) = (vec![first], VecDeque::from([(first, Vec::new())]));
            while let Some((from, so_far)) = queue.pop_front() {
                for partition in self.movable(role, from, self.topics[topic].clone()) {
                    for &to in self.nodes_of(partition) {
                        if reached.contains(&to) || !self.is_available(to) {
                            continue;
                        }
                        let route = [&so_far[..], &[(partition, from, to)]].concat();
                        if count(to) < count(first)
                            && routes.get(&to).is_none_or(|it| cost(&route) < cost(it))
                        {
                            routes.insert(to, route.clone());
                        }
                        reached.push(to);
                        if route.len() < MAX_ROUTE_TRANSFERS {
                            queue.push_back((to, route));
                        }
                    }
                }
            }
        }
        routes
    }

    /// The single transfers, and swaps of a large partition for a small one of its topic, that help. The best is first.
    fn exchanges(&self, role: Role, from: NodeId, to: NodeId) -> Vec<Vec<Transfer>> {
        let key = |partition: usize| (self.entries[partition].topic, self.entries[partition].bytes);
        let mut returnable = Vec::from_iter(self.transferable(role, to, from));
        returnable.sort_by_key(|&it| key(it));
        let half_gap = (self.weight(role, from) - self.weight(role, to)) / 2;
        let steps = self.transferable(role, from, to).flat_map(|partition| {
            let ((topic, bytes), there) = (key(partition), (partition, from, to));
            let ideal = (topic, bytes.saturating_sub(half_gap));
            let position = returnable.partition_point(|&it| key(it) < ideal);
            let nearest = returnable[position.saturating_sub(1)..].iter().take(2);
            // Two partitions of about one size are not worth copying for their difference.
            let swaps = nearest.filter(move |&&it| key(it).0 == topic && key(it).1 < bytes / 3 * 2);
            let swaps = swaps.map(move |&back| vec![there, (back, to, from)]);
            swaps.chain(self.keeps_spread(role, there).then(|| vec![there]))
        });
        let rated = steps.filter_map(|step| {
            let is_copied_anyway = !self.entries[step[0].0].original.contains(&from);
            let gain = self.gain(role, &step)? / step.len() as i128;
            Some(((role == Role::Replica && is_copied_anyway, gain), step))
        });
        let mut rated = Vec::from_iter(rated);
        rated.sort_by_key(|&(rating, _)| Reverse(rating));
        rated.into_iter().map(|(_, step)| step).collect()
    }

    fn transferable(&self, role: Role, from: NodeId, to: NodeId) -> impl Iterator<Item = usize> {
        let held = self.movable(role, from, 0..usize::MAX);
        held.filter(move |&it| self.may_transfer(role, (it, from, to)))
    }

    fn keeps_spread(&self, role: Role, (partition, from, to): Transfer) -> bool {
        let count = |node| {
            self.topic_load(role, self.entries[partition].topic, node)
                .count
        };
        count(from) > count(to)
    }

    fn tolerance(&self, role: Role, one: NodeId, other: NodeId) -> u64 {
        let bytes = |node| self.nodes[&node].loads[role as usize].bytes;
        self.base_bytes / 2 + bytes(one).midpoint(bytes(other)) / TOLERANCE_DIVISOR
    }

    /// By how much the step lowers the sum of the squared weights. `None` if that is within the tolerance.
    fn gain(&self, role: Role, step: &[Transfer]) -> Option<i128> {
        let mut changes = BTreeMap::<NodeId, i128>::new();
        for &(partition, from, to) in step {
            let weight = i128::from(self.entries[partition].bytes + self.base_bytes);
            *changes.entry(from).or_default() -= weight;
            *changes.entry(to).or_default() += weight;
        }
        let fall = |(&node, &change): (&NodeId, &i128)| {
            -change * (2 * i128::from(self.weight(role, node)) + change)
        };
        let (gain, (_, from, to)) = (changes.iter().map(fall).sum::<i128>(), step[0]);
        let least = -2 * changes[&from] * i128::from(self.tolerance(role, from, to));
        (least > 0 && gain > least).then_some(gain)
    }
}

/// The shortest series of transfers from `first` through distinct nodes that `is_complete` accepts.
fn chain(
    first: NodeId,
    nodes: &[NodeId],
    pick: impl Fn(NodeId, NodeId) -> Option<Vec<Transfer>>,
    is_complete: impl Fn(&[Transfer]) -> bool,
) -> Option<Vec<Transfer>> {
    let (mut reached, mut queue) = (
        BTreeSet::from([first]),
        VecDeque::from([(first, Vec::new())]),
    );
    while let Some((from, so_far)) = queue.pop_front() {
        for &to in nodes {
            if !reached.contains(&to)
                && let Some(further) = pick(from, to)
            {
                let step = [&so_far[..], &further].concat();
                if is_complete(&step) {
                    return Some(step);
                }
                reached.insert(to);
                queue.push_back((to, step));
            }
        }
    }
    None
}
