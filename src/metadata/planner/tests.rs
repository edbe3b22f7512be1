//! Seeded clusters, on which plans are made and carried out.

use fastrand::Rng;

use super::*;

const GIB: u64 = 1 << 30;
const SEEDS: u64 = 200;

#[derive(Clone, Debug, PartialEq)]
struct TestPartition {
    topic: usize,
    bytes: u64,
    nodes: Vec<i32>,
    is_pinned: bool,
}

#[derive(Clone, Default)]
struct TestCluster {
    nodes: BTreeMap<i32, NodeInfo>,
    disk_bytes: BTreeMap<i32, u64>,
    parts: Vec<TestPartition>,
}

fn by_id(nodes: BTreeMap<i32, NodeInfo>) -> BTreeMap<NodeId, NodeInfo> {
    (nodes.into_iter().map(|(id, info)| (NodeId(id), info))).collect()
}

impl TestCluster {
    fn of(nodes: i32) -> Self {
        Self {
            nodes: (1..=nodes).map(|id| (id, NodeInfo::default())).collect(),
            ..Self::default()
        }
    }

    fn add(&mut self, topic: usize, bytes: u64, nodes: &[i32]) {
        self.parts.push(TestPartition {
            topic,
            bytes,
            nodes: nodes.into(),
            is_pinned: false,
        });
    }

    /// Topics on the first few nodes. Sizes are up to `max_bytes`, and differ widely.
    fn random(random: &mut Rng, max_bytes: u64) -> Self {
        Self::random_with(random, max_bytes, 1..4)
    }

    fn random_with(random: &mut Rng, max_bytes: u64, replicas: Range<usize>) -> Self {
        let old = random.i32(3..6);
        let mut cluster = Self::of(old + random.i32(0..4));
        for topic in 0..random.usize(1..8) {
            let (replicas, scale) = (random.usize(replicas.clone()), max_bytes >> random.u8(..8));
            for _ in 0..[1, 1, 3, 6, 20][random.usize(..5)] {
                let mut nodes = random.choose_multiple(1..=old, replicas);
                random.shuffle(&mut nodes);
                cluster.add(topic, random.u64(..=scale) >> random.u8(..3), &nodes);
            }
        }
        cluster
    }

    /// With racks, small disks, nodes that are not available, and pinned partitions.
    fn random_with_constraints(random: &mut Rng) -> Self {
        let mut cluster = Self::random(random, 100 * GIB);
        let racks = random.i32(0..4);
        for id in 1..=cluster.nodes.len() as i32 {
            let size = cluster.bytes_on(id) * random.u64(101..200) / 100;
            cluster
                .disk_bytes
                .insert(id, size.max(random.u64(1..300) * GIB));
            let node = cluster.nodes.get_mut(&id).unwrap();
            node.rack = (racks > 0).then(|| (id % racks).to_string());
            node.availability = match random.u8(..10) {
                0 => Availability::Impaired,
                1 => Availability::Down,
                _ => Availability::Available,
            };
        }
        (cluster.parts.iter_mut()).for_each(|it| it.is_pinned = random.u8(..10) == 0);
        cluster
    }

    fn layout(&self) -> Layout {
        let mut nodes = self.nodes.clone();
        for (&id, &total_bytes) in &self.disk_bytes {
            nodes.get_mut(&id).unwrap().disk = Some(DiskSpace {
                total_bytes,
                free_bytes: total_bytes - self.bytes_on(id),
            });
        }
        let placement = |part: &TestPartition| Placement {
            nodes: NodeId::from_raw_list(&part.nodes),
            stored: Vec::from_iter(part.nodes.iter().map(|&node| StoredReplica {
                node: NodeId(node),
                bytes: part.bytes,
                shard: None,
            })),
            is_pinned: part.is_pinned,
        };
        let topics = self.parts.chunk_by(|one, next| one.topic == next.topic);
        Layout::new(
            by_id(nodes),
            topics
                .map(|it| it.iter().map(placement).collect())
                .collect(),
        )
    }

    fn after(&self, mut layout: Layout, plan: impl FnOnce(&mut Layout)) -> Self {
        plan(&mut layout);
        let mut after = self.clone();
        for (part, nodes) in after.parts.iter_mut().zip(layout.into_nodes()) {
            assert_eq!(BTreeSet::from_iter(&nodes).len(), nodes.len());
            part.nodes = NodeId::to_raw_list(&nodes);
        }
        after
    }

    fn rebalanced(&self) -> Self {
        self.after(self.layout(), Layout::rebalance)
    }

    fn bytes_on(&self, node: i32) -> u64 {
        let held = self.parts.iter().filter(|it| it.nodes.contains(&node));
        held.map(|it| it.bytes).sum()
    }

    fn fill(&self, node: i32) -> f64 {
        self.bytes_on(node) as f64 / self.disk_bytes[&node] as f64
    }

    /// For each node, in how many partitions of the topic, or of all, it has the role.
    fn counts(&self, role: Role, topic: Option<usize>) -> Vec<usize> {
        let parts = || (self.parts.iter()).filter(|it| topic.is_none_or(|topic| topic == it.topic));
        let has_role = |part: &TestPartition, node: &i32| match role {
            Role::Replica => part.nodes.contains(node),
            Role::Leader => part.nodes[0] == *node,
        };
        let count = |node| parts().filter(|it| has_role(it, node)).count();
        self.nodes.keys().map(count).collect()
    }

    fn topics(&self) -> impl Iterator<Item = Option<usize>> + use<> {
        (0..=self.parts.last().unwrap().topic).map(Some)
    }

    /// The new replicas: their partitions and nodes.
    fn copies_since(&self, before: &Self) -> Vec<(usize, i32)> {
        let all = self.parts.iter().enumerate();
        let all = all.flat_map(|(position, it)| it.nodes.iter().map(move |&node| (position, node)));
        (all.filter(|(position, node)| !before.parts[*position].nodes.contains(node))).collect()
    }

    fn racks_of(&self, part: &TestPartition) -> usize {
        BTreeSet::from_iter(part.nodes.iter().map(|it| &self.nodes[it].rack)).len()
    }
}

fn gap(counts: &[usize]) -> usize {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

#[test]
fn one_node_to_three_spreads_the_leaders_of_the_only_real_topic() {
    let mut cluster = TestCluster::of(3);
    (0..50).for_each(|_| cluster.add(0, 0, &[2, 3, 1]));
    (0..6).for_each(|_| cluster.add(1, GIB, &[1]));
    let after = cluster.after(cluster.layout(), |layout| {
        assert_eq!(layout.grow_to(3, PlacementMode::Requested), None);
        layout.rebalance()
    });
    assert_eq!(after.counts(Role::Leader, Some(1)), [2, 2, 2]);
    assert_eq!(gap(&after.counts(Role::Leader, Some(0))), 1);
}

#[test]
fn each_topic_is_spread_and_a_second_plan_is_empty() {
    for seed in 0..SEEDS {
        let after =
            TestCluster::random(&mut Rng::with_seed(seed), [0, 100 * GIB][seed as usize % 2])
                .rebalanced();
        for topic in after.topics() {
            let [replicas, leaders] =
                [Role::Replica, Role::Leader].map(|it| after.counts(it, topic));
            assert!(gap(&replicas) <= 1, "seed {seed}: {replicas:?}");
            assert!(gap(&leaders) <= 1, "seed {seed}: {leaders:?}");
        }
        assert_eq!(after.rebalanced().parts, after.parts, "seed {seed}");
    }
}

#[test]
fn small_partitions_are_evened_out_by_number() {
    for seed in 0..SEEDS {
        let replicas = seed as usize % 3 + 1;
        let after =
            TestCluster::random_with(&mut Rng::with_seed(seed), 1000, replicas..replicas + 1)
                .rebalanced();
        for role in [Role::Replica, Role::Leader] {
            let counts = after.counts(role, None);
            assert!(gap(&counts) <= 1, "seed {seed}, {role:?}: {counts:?}");
        }
    }
}

#[test]
fn a_topic_is_copied_only_to_the_nodes_that_gain() {
    for seed in 0..SEEDS {
        let mut before = TestCluster::random(&mut Rng::with_seed(seed), 0);
        before.parts.iter_mut().for_each(|it| it.topic = 0);
        let after = before.rebalanced();
        let [then, now] = [&before, &after].map(|it| it.counts(Role::Replica, None));
        let gained = now
            .iter()
            .zip(then)
            .map(|(now, then)| now.saturating_sub(then));
        assert_eq!(
            after.copies_since(&before).len(),
            gained.sum::<usize>(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_node_that_joins_gets_its_share_of_bytes_for_little_more_copying() {
    let (mut copied, mut gained) = (0, 0);
    for seed in 0..SEEDS {
        let (random, mut cluster) = (&mut Rng::with_seed(seed), TestCluster::of(4));
        for topic in 0..30 {
            let scale = (10 * GIB) >> random.u8(..6);
            for _ in 0..random.u8(1..5) {
                cluster.add(
                    topic,
                    random.u64(..scale),
                    &random.choose_multiple(1..=4, 2),
                );
            }
        }
        let mut before = cluster.rebalanced();
        before.nodes.insert(5, NodeInfo::default());
        let after = before.rebalanced();
        let bytes = Vec::from_iter((1..=5).map(|node| after.bytes_on(node)));
        let mean = bytes.iter().sum::<u64>() / 5;
        assert!(
            bytes.iter().all(|it| it.abs_diff(mean) < mean / 4),
            "seed {seed}: {bytes:?}"
        );
        let copies = after.copies_since(&before);
        copied += copies.iter().map(|it| after.parts[it.0].bytes).sum::<u64>();
        gained += bytes[4];
    }
    assert!(copied < gained + gained / 10, "{copied} for {gained}");
}

#[test]
fn large_partitions_change_places_with_small_ones_of_their_topic() {
    let mut cluster = TestCluster::of(2);
    (0..4).for_each(|_| cluster.add(0, GIB, &[1]));
    (0..4).for_each(|_| cluster.add(0, 0, &[2]));
    let after = cluster.rebalanced();
    assert_eq!([after.bytes_on(1), after.bytes_on(2)], [2 * GIB; 2]);
    assert_eq!(after.counts(Role::Replica, None), [4, 4]);
}

#[test]
fn sizes_that_drift_a_little_move_nothing_back() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let before = TestCluster::random(random, 100 * GIB);
        let mut after = before.rebalanced();
        let (mut copies, mut rounds_with_moves) = (0, 0);
        for _ in 0..20 {
            for (part, original) in after.parts.iter_mut().zip(&before.parts) {
                part.bytes = original.bytes / 100 * random.u64(99..=101);
            }
            let next = after.rebalanced();
            let new = next.copies_since(&after).len();
            (copies, rounds_with_moves) = (copies + new, rounds_with_moves + new.min(1));
            after = next;
        }
        // A difference that was just within the tolerance may cross it, but does not cross back.
        assert!(rounds_with_moves <= 3, "seed {seed}: {copies} copies");
    }
}

#[test]
fn plans_within_a_budget_end_and_harm_no_rack_disk_or_pinned_partition() {
    for seed in 0..3 * SEEDS {
        let mut before = TestCluster::random_with_constraints(&mut Rng::with_seed(seed));
        let mut seen = Vec::new();
        while !seen.contains(&before.parts) {
            seen.push(before.parts.clone());
            let after = before.after(before.layout().with_budget(3, 5), Layout::rebalance);
            let copies = after.copies_since(&before);
            assert!(copies.len() <= 3 && seen.len() < 200, "seed {seed}");
            let is_available =
                |node: &i32| before.nodes[node].availability == Availability::Available;
            let fills = before
                .nodes
                .keys()
                .filter(|it| is_available(it))
                .map(|&it| before.fill(it));
            let limit = (fills.fold(1.0, f64::min) + 0.02).max(0.8) + 1e-9;
            for (_, node) in copies {
                assert!(
                    is_available(&node) && after.fill(node) <= limit,
                    "seed {seed}"
                );
            }
            for (then, now) in before.parts.iter().zip(&after.parts) {
                assert!(!then.is_pinned || then == now, "seed {seed}");
                assert_eq!(then.nodes.len(), now.nodes.len());
                assert!(after.racks_of(now) >= before.racks_of(then), "seed {seed}");
                let is_down = |node: &&i32| before.nodes[node].availability == Availability::Down;
                assert!(
                    then.nodes
                        .iter()
                        .filter(is_down)
                        .all(|it| now.nodes.contains(it))
                );
            }
            before = after;
        }
        assert!(seen.last() == Some(&before.parts), "seed {seed} goes round");
    }
}

#[test]
fn replicas_end_in_different_racks_also_after_a_node_has_left() {
    for seed in 0..SEEDS {
        let (random, mut cluster) = (&mut Rng::with_seed(seed), TestCluster::of(7));
        (cluster.nodes.iter_mut()).for_each(|(id, it)| it.rack = Some((id % 3).to_string()));
        for index in 0..40 {
            cluster.add(
                index / 20,
                random.u64(..GIB),
                &random.choose_multiple(1..=7, 3),
            );
        }
        let mut after = cluster.rebalanced();
        after.nodes.get_mut(&1).unwrap().availability = Availability::Leaving;
        let vacated = after.after(after.layout(), |it| {
            assert!(it.vacate(PlacementMode::Requested).is_empty())
        });
        assert!(vacated.parts.iter().all(|it| !it.nodes.contains(&1)));
        assert!((after.parts.iter().chain(&vacated.parts)).all(|it| cluster.racks_of(it) == 3));
    }
}

#[test]
fn a_filling_disk_gives_away_little_and_only_to_a_node_with_room() {
    let mut cluster = TestCluster::of(3);
    cluster.disk_bytes = [(1, 100 * GIB), (2, 100 * GIB), (3, 100 * GIB)].into();
    for (topic, (gib, node)) in [(70, 1), (10, 1), (4, 1), (79, 2), (60, 3)]
        .into_iter()
        .enumerate()
    {
        cluster.add(topic, gib * GIB, &[node]);
    }
    let relieved = |cluster: &TestCluster| cluster.after(cluster.layout(), Layout::relieve_disks);
    assert_eq!(relieved(&cluster).parts, cluster.parts);
    cluster.parts[0].bytes += 2 * GIB;
    assert_eq!(relieved(&cluster).copies_since(&cluster), [(1, 3)]);
}

#[test]
fn only_a_request_takes_the_last_of_a_disk_or_an_impaired_node() {
    let vacated = |used_gib, availability, mode| {
        let mut cluster = TestCluster::of(3);
        cluster.nodes.get_mut(&1).unwrap().availability = Availability::Leaving;
        cluster.nodes.get_mut(&3).unwrap().availability = availability;
        cluster.disk_bytes = [(2, 100 * GIB), (3, 100 * GIB)].into();
        cluster.add(0, 10 * GIB, &[1, 2]);
        cluster.add(1, used_gib * GIB, &[3]);
        cluster.layout().vacate(mode).is_empty()
    };
    let both = |used_gib, state| {
        [PlacementMode::Automatic, PlacementMode::Requested].map(|it| vacated(used_gib, state, it))
    };
    assert_eq!(both(70, Availability::Available), [true, true]);
    assert_eq!(both(80, Availability::Available), [false, true]);
    assert_eq!(both(90, Availability::Available), [false, false]);
    assert_eq!(both(0, Availability::Impaired), [false, true]);
    assert_eq!(both(0, Availability::Down), [false, false]);
}

#[test]
fn replacing_a_gone_node_stops_before_the_other_disks_fill_together() {
    let mut cluster = TestCluster::of(4);
    cluster.nodes.get_mut(&4).unwrap().availability = Availability::Leaving;
    cluster.disk_bytes = (1..=3).map(|node| (node, 100 * GIB)).collect();
    for first in 0..96 {
        cluster.add(0, GIB, &[0, 1, 2].map(|it| (first + it) % 4 + 1));
    }
    for _ in 0..10 {
        cluster = cluster.after(cluster.layout(), |it| {
            drop(it.vacate(PlacementMode::Automatic))
        });
    }
    assert_eq!([1, 2, 3].map(|it| cluster.bytes_on(it) / GIB), [85; 3]);
}

#[test]
fn new_partitions_even_out_their_topic_and_avoid_impaired_nodes_while_others_will_do() {
    let mut cluster = TestCluster::of(4);
    cluster.nodes.get_mut(&2).unwrap().availability = Availability::Impaired;
    cluster.add(0, 0, &[1, 3]);
    cluster.add(0, 0, &[1, 3]);
    let placed = |count, replicas| {
        let mut layout = cluster.layout();
        layout.add_partitions(count, replicas);
        layout.into_nodes()
    };
    let leaders = |node| placed(4, 3).iter().filter(|it| it[0] == node).count();
    assert_eq!([1, 2, 3, 4].map(NodeId).map(leaders), [2, 0, 2, 2]);
    assert!(placed(4, 3).iter().all(|it| !it.contains(&NodeId(2))));
    assert!(placed(4, 4)[2..].iter().all(|it| it[3] == NodeId(2)));
}

#[test]
fn leaders_are_spread_over_the_shards_where_those_are_known() {
    let partition = |index: u32| Placement {
        nodes: vec![NodeId(1), NodeId(2)],
        stored: Vec::from_iter([(1, index / 4), (2, index / 2 % 2)].map(|(node, shard)| {
            StoredReplica {
                node: NodeId(node),
                bytes: 0,
                shard: Some(shard),
            }
        })),
        is_pinned: false,
    };
    let mut layout = Layout::new(
        by_id(TestCluster::of(2).nodes),
        vec![(0..8).map(partition).collect()],
    );
    layout.spread_leaders();
    let mut led = BTreeMap::<_, usize>::new();
    for (index, nodes) in (0..).zip(layout.into_nodes()) {
        let shard = partition(index).stored[nodes[0].0 as usize - 1].shard;
        *led.entry((nodes[0], shard)).or_default() += 1;
    }
    assert_eq!(Vec::from_iter(led.into_values()), [2; 4]);
}

/// Planning runs on the controller's thread, which also answers heartbeats.
#[test]
fn a_round_takes_time_in_proportion_to_the_partitions() {
    let time_for = |partitions: usize| {
        let (random, mut cluster) = (&mut Rng::with_seed(0), TestCluster::of(10));
        for index in 0..partitions {
            // One large topic, and many small ones.
            let topic = index.saturating_sub(partitions / 2) / 3;
            cluster.add(topic, random.u64(..GIB), &random.choose_multiple(1..=9, 3));
        }
        let cpu = || rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        let began = cpu();
        cluster.layout().with_budget(5, 50).rebalance();
        cluster.layout().with_budget(0, 50).spread_leaders();
        std::time::Duration::try_from(cpu() - began).unwrap()
    };
    let (small, large) = (time_for(1000), time_for(16_000));
    assert!(large < 64 * small, "{small:?} and {large:?}");
}

#[test]
fn partitions_that_are_only_counted_bear_on_new_ones_as_listed_ones_do() {
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let mut ids = Vec::from_iter((1..=5).map(NodeId));
        let mut nodes = BTreeMap::from_iter(ids.iter().map(|&id| (id, NodeInfo::default())));
        let mut present = Vec::new();
        for _ in 0..random.usize(..20) {
            random.shuffle(&mut ids);
            nodes.get_mut(&ids[0]).unwrap().leaders += 1;
            (ids[..3].iter()).for_each(|id| nodes.get_mut(id).unwrap().replicas += 1);
            present.push(ids[..3].to_vec());
        }
        let placement = |nodes: &Vec<NodeId>| Placement {
            nodes: nodes.clone(),
            ..Placement::default()
        };
        let mut listed = Layout::new(nodes.clone(), vec![present.iter().map(placement).collect()]);
        let mut counted = Layout::after(nodes, present.iter().map(|it| it.iter().copied()));
        listed.add_partitions(20, 3);
        counted.add_partitions(20, 3);
        assert_eq!(counted.into_nodes(), listed.into_nodes()[present.len()..]);
    }
}
