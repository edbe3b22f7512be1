//! Plans where replicas go. It counts replicas, not bytes, and leaves those of absent nodes in place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::client::{Assignment, TopicPartition};

/// The nodes that may take replicas, with their racks.
pub type Racks = BTreeMap<i32, Option<String>>;

pub struct Layout<'a> {
    names: Vec<&'a TopicPartition>,
    replicas: Vec<Vec<i32>>,
    racks: Racks,
    held: FxHashMap<i32, i64>,
    held_of_topic: FxHashMap<(i32, &'a str), i64>,
}

impl<'a> Layout<'a> {
    pub fn new(assignment: &'a Assignment, racks: Racks) -> Self {
        let mut layout = Self {
            names: assignment.keys().collect(),
            replicas: assignment.values().cloned().collect(),
            racks,
            held: FxHashMap::default(),
            held_of_topic: FxHashMap::default(),
        };
        for (partition, nodes) in assignment.values().enumerate() {
            nodes
                .iter()
                .for_each(|&node| layout.count(partition, node, 1));
        }
        layout
    }

    pub fn assignment(self) -> Assignment {
        self.names.into_iter().cloned().zip(self.replicas).collect()
    }

    pub fn grow_to(&mut self, count: usize) {
        for partition in 0..self.replicas.len() {
            while self.replicas[partition].len() < count
                && let Some(node) = self.newcomer(partition, None)
            {
                self.replicas[partition].push(node);
                self.count(partition, node, 1);
            }
        }
    }

    /// Returns a partition that is left with fewer replicas, if any is.
    pub fn vacate(&mut self, node: i32) -> Option<&'a TopicPartition> {
        let mut shrunk = None;
        for partition in 0..self.replicas.len() {
            if !self.replicas[partition].contains(&node) {
                continue;
            }
            if let Some(heir) = self.newcomer(partition, Some(node)) {
                self.replace(partition, node, heir);
            } else {
                self.replicas[partition].retain(|&other| other != node);
                shrunk = shrunk.or(Some(self.names[partition]));
            }
        }
        shrunk
    }

    pub fn spread_over_racks(&mut self) {
        for partition in 0..self.replicas.len() {
            let mut nodes = self.replicas[partition].clone();
            nodes.retain(|node| self.racks.contains_key(node));
            nodes.sort_by_key(|&node| Reverse(self.held(node)));
            for from in nodes {
                let crowd = |node| self.rack_mates(partition, node, Some(from));
                let to = self.newcomer(partition, Some(from));
                if let Some(to) = to.filter(|&to| crowd(to) < crowd(from)) {
                    self.replace(partition, from, to);
                }
            }
        }
    }

    /// Always from the fullest node to the emptiest that the racks allow.
    pub fn even_out_replicas(&mut self) {
        while let Some((partition, from, to)) = self.best_move() {
            self.replace(partition, from, to);
        }
    }

    /// Only reorders replicas. A leadership may have to pass along a chain of nodes.
    pub fn even_out_leaders(&mut self) {
        loop {
            let mut led: BTreeMap<i32, Vec<usize>> =
                self.racks.keys().map(|&node| (node, Vec::new())).collect();
            for (partition, nodes) in self.replicas.iter().enumerate() {
                if let Some(led) = nodes.first().and_then(|leader| led.get_mut(leader)) {
                    led.push(partition);
                }
            }
            let mut nodes: Vec<i32> = led.keys().copied().collect();
            nodes.sort_by_key(|node| Reverse(led[node].len()));
            let Some(chain) = nodes.into_iter().find_map(|from| self.chain(from, &led)) else {
                return;
            };
            for (partition, heir) in chain {
                self.replicas[partition].sort_by_key(|&node| node != heir);
            }
        }
    }

    /// The fewest changes of leader that take one leadership from a node to one that has two fewer.
    fn chain(&self, from: i32, led: &BTreeMap<i32, Vec<usize>>) -> Option<Vec<(usize, i32)>> {
        let (mut reached, mut queue) = (vec![from], VecDeque::from([(from, Vec::new())]));
        while let Some((node, chain)) = queue.pop_front() {
            if led[&node].len() + 1 < led[&from].len() {
                return Some(chain);
            }
            for &partition in &led[&node] {
                for &heir in &self.replicas[partition] {
                    if led.contains_key(&heir) && !reached.contains(&heir) {
                        reached.push(heir);
                        queue.push_back((heir, [&chain[..], &[(partition, heir)]].concat()));
                    }
                }
            }
        }
        None
    }

    fn best_move(&self) -> Option<(usize, i32, i32)> {
        let nodes = || self.racks.keys().copied();
        let gap = |&(from, to): &(i32, i32)| self.held(from) - self.held(to);
        let pairs = nodes().flat_map(|from| nodes().map(move |to| (from, to)));
        let mut pairs: Vec<_> = pairs.filter(|pair| gap(pair) > 1).collect();
        pairs.sort_by_key(|pair| Reverse(gap(pair)));
        pairs.into_iter().find_map(|(from, to)| {
            let may_move = |&partition: &usize| {
                let crowd = |node| self.rack_mates(partition, node, Some(from));
                let nodes = &self.replicas[partition];
                nodes.contains(&from) && !nodes.contains(&to) && crowd(to) <= crowd(from)
            };
            // Topics differ in size, so each is evened out too.
            let partition = (0..self.replicas.len())
                .filter(may_move)
                .min_by_key(|&partition| {
                    self.held_of_topic(partition, to) - self.held_of_topic(partition, from)
                })?;
            Some((partition, from, to))
        })
    }

    /// The best node to add to a partition.
    fn newcomer(&self, partition: usize, leaving: Option<i32>) -> Option<i32> {
        let nodes = self.racks.keys().copied();
        nodes
            .filter(|node| !self.replicas[partition].contains(node))
            .min_by_key(|&node| {
                let crowd = self.rack_mates(partition, node, leaving);
                (crowd, self.held(node), self.held_of_topic(partition, node))
            })
    }

    /// How many of the partition's replicas, apart from `leaving`, are in the node's rack.
    fn rack_mates(&self, partition: usize, node: i32, leaving: Option<i32>) -> usize {
        let rack = |node| self.racks.get(&node).and_then(Option::as_ref);
        let is_mate = |&&other: &&i32| {
            Some(other) != leaving && rack(other).is_some() && rack(other) == rack(node)
        };
        self.replicas[partition].iter().filter(is_mate).count()
    }

    fn held(&self, node: i32) -> i64 {
        self.held.get(&node).copied().unwrap_or(0)
    }

    fn held_of_topic(&self, partition: usize, node: i32) -> i64 {
        let key = (node, &*self.names[partition].topic);
        self.held_of_topic.get(&key).copied().unwrap_or(0)
    }

    fn replace(&mut self, partition: usize, from: i32, to: i32) {
        for node in self.replicas[partition]
            .iter_mut()
            .filter(|node| **node == from)
        {
            *node = to;
        }
        self.count(partition, from, -1);
        self.count(partition, to, 1);
    }

    fn count(&mut self, partition: usize, node: i32, change: i64) {
        let name: &'a TopicPartition = self.names[partition];
        *self.held.entry(node).or_default() += change;
        *self.held_of_topic.entry((node, &name.topic)).or_default() += change;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random_assignment(random: &mut fastrand::Rng, nodes: i32, replicas: usize) -> Assignment {
        let partition = |index| {
            let mut chosen = random.choose_multiple(1..=nodes, replicas);
            random.shuffle(&mut chosen);
            (
                TopicPartition::new(["a", "b"][index as usize % 2], index),
                chosen,
            )
        };
        (0..40).map(partition).collect()
    }

    fn rebalanced(before: &Assignment, racks: &Racks) -> Assignment {
        let mut layout = Layout::new(before, racks.clone());
        layout.spread_over_racks();
        layout.even_out_replicas();
        layout.even_out_leaders();
        layout.assignment()
    }

    #[test]
    fn a_rebalance_is_even_and_copies_only_to_nodes_that_gain() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (old, replicas) = (random.i32(3..6), random.usize(1..4));
            let before = random_assignment(&mut random, old, replicas);
            let racks: Racks = (1..=old + random.i32(0..4))
                .map(|node| (node, None))
                .collect();
            let after = rebalanced(&before, &racks);
            let tally = |of: &Assignment, places: usize| -> Vec<usize> {
                let held = |node| {
                    of.values()
                        .filter(|nodes| nodes[..places].contains(node))
                        .count()
                };
                racks.keys().map(held).collect()
            };
            for counts in [tally(&after, replicas), tally(&after, 1)] {
                let gap = counts.iter().max().unwrap() - counts.iter().min().unwrap();
                assert!(gap <= 1, "seed {seed}: {counts:?}");
            }
            let counts = tally(&after, replicas)
                .into_iter()
                .zip(tally(&before, replicas));
            let gained: usize = counts.map(|(now, then)| now.saturating_sub(then)).sum();
            let copies = after
                .iter()
                .flat_map(|(name, nodes)| nodes.iter().filter(|node| !before[name].contains(node)));
            assert_eq!(copies.count(), gained, "seed {seed}");
            assert_eq!(rebalanced(&after, &racks), after, "seed {seed}");
        }
    }

    #[test]
    fn replicas_end_in_different_racks_also_after_a_node_has_left() {
        for seed in 0..100 {
            let before = random_assignment(&mut fastrand::Rng::with_seed(seed), 7, 3);
            let mut racks: Racks = (1..=7)
                .map(|node| (node, Some((node % 3).to_string())))
                .collect();
            let after = rebalanced(&before, &racks);
            racks.remove(&1);
            let mut layout = Layout::new(&after, racks);
            assert_eq!(layout.vacate(1), None);
            let vacated = layout.assignment();
            assert!(vacated.values().all(|nodes| !nodes.contains(&1)));
            for nodes in after.values().chain(vacated.values()) {
                assert_eq!(
                    BTreeSet::from_iter(nodes.iter().map(|node| node % 3)).len(),
                    3
                );
            }
        }
    }
}
