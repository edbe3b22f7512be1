//! Spreading replicas and leaders: by `rebalance`, and by the controller.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use crate::harness::*;
use crate::load::{Load, TOPIC};
use crate::support::*;

const INTERVAL: Duration = Duration::from_millis(200);
const AUTOMATIC: [&str; 3] = [
    "auto.rebalance.enable=true",
    "auto.rebalance.interval.ms=200",
    "auto.rebalance.max.moves=2",
];

fn replicas(cluster: &Cluster, topic: &str) -> Vec<Vec<i32>> {
    let partitions = cluster.partitions(topic).into_iter();
    partitions.map(|it| it.replica_nodes).collect()
}

fn held(cluster: &Cluster, topic: &str, node: i32) -> usize {
    let all = replicas(cluster, topic).concat();
    all.into_iter().filter(|&it| it == node).count()
}

fn led(cluster: &Cluster, topic: &str, node: i32) -> usize {
    let partitions = cluster.partitions(topic);
    partitions.iter().filter(|it| it.leader_id == node).count()
}

fn logged(cluster: &Cluster, text: &str) -> usize {
    let logs = cluster.nodes.values().map(Broker::log);
    logs.map(|log| log.matches(text).count()).sum()
}

fn moving(cluster: &Cluster) -> usize {
    cluster
        .json("cluster reassignments")
        .as_array()
        .unwrap()
        .len()
}

/// Returns once the rebalance that turning the setting on causes has ended.
fn start_automatic(cluster: &mut Cluster) {
    cluster.start(&ALL);
    cluster.wait_for_voters(&ALL);
    wait_until("the first balance", || logged(cluster, "is balanced") > 0);
}

#[track_caller]
fn assert_nothing_moves(cluster: &Cluster) {
    let before = logged(cluster, "moving a partition");
    std::thread::sleep(8 * INTERVAL);
    assert_eq!(logged(cluster, "moving a partition"), before);
}

#[test]
fn rebalance_spreads_each_topics_leaders_over_nodes_and_shards() {
    let cluster = Cluster::started(&[]);
    // The totals are even already.
    for (topic, node) in [("a", 1), ("b", 2), ("c", 3)] {
        cluster.create_on(topic, &[&[node][..]; 6], &[]);
    }
    cluster.produce("a", 0, ["kept"]);
    cluster.text("cluster rebalance --replication-factor 3");
    for topic in ["a", "b", "c"] {
        cluster.settle(topic);
        wait_until("two leaders each", || {
            ALL.map(|it| led(&cluster, topic, it)) == [2; 3]
        });
    }
    assert_eq!(cluster.agreed_values("a", 0), ["kept"]);
    assert_eq!(
        cluster.text("cluster rebalance"),
        "Nothing needs to move.\n"
    );

    // Node 1 has three shards, and leads six partitions.
    let metrics = cluster.nodes[&1].get("/metrics").unwrap().body;
    let leaders = metrics
        .lines()
        .filter(|it| it.starts_with("ringlane_leaders{"));
    let leaders = Vec::from_iter(leaders.map(|it| it.rsplit(' ').next().unwrap()));
    assert_eq!(leaders, ["2"; 3]);
}

#[test]
fn rebalance_weighs_by_bytes() {
    let cluster = Cluster::started(&[]);
    cluster.create_on(
        "t",
        &[&[1], &[1], &[1], &[2], &[2], &[2], &[3], &[3], &[3]],
        &[],
    );
    (0..3).for_each(|partition| cluster.fill("t", partition, 3));
    let moves = cluster.json("cluster rebalance")["moves"].take();
    assert_eq!(moves.as_array().unwrap().len(), 4, "{moves}");
    cluster.settle("t");
    assert_eq!(sorted(&replicas(&cluster, "t")[..3].concat()), ALL);
    assert_eq!(ALL.map(|node| held(&cluster, "t", node)), [3; 3]);
    (0..3).for_each(|partition| assert_eq!(cluster.agreed_log("t", partition).len(), 6));
}

#[test]
fn a_node_that_joins_gets_its_share_a_little_at_a_time_across_a_change_of_controller() {
    let mut cluster = Cluster::new(&AUTOMATIC);
    cluster.add(4);
    start_automatic(&mut cluster);
    cluster.create("wide", 24, 2);
    let (load, controller) = (Load::start(&cluster), cluster.controller());
    cluster.start(&[4]);
    wait_until("the first move", || {
        held(&cluster, "wide", 4) + held(&cluster, TOPIC, 4) > 0
    });

    cluster.kill(&[controller]);
    wait_until("the reason to wait", || {
        logged(&cluster, &format!("since node {controller} is down")) > 0
    });
    assert_nothing_moves(&cluster);
    cluster.start(&[controller]);
    wait_until("the second balance", || {
        assert!(moving(&cluster) <= 2);
        logged(&cluster, "is balanced") > 1
    });
    cluster.settle("wide");
    assert_eq!(
        [1, 2, 3, 4].map(|node| held(&cluster, "wide", node)),
        [12; 4]
    );
    assert_eq!([1, 2, 3, 4].map(|node| led(&cluster, "wide", node)), [6; 4]);
    assert!(held(&cluster, TOPIC, 4) >= 2);
    assert_nothing_moves(&cluster);
    load.finish_and_check(&cluster);
}

#[test]
fn a_new_controller_cancels_the_moves_of_the_last_when_their_new_node_dies() {
    let mut cluster = Cluster::new(&AUTOMATIC);
    cluster.add(4);
    (cluster.node(4).flags).push("--set=follower.replication.throttled.rate=1024".into());
    start_automatic(&mut cluster);
    let throttled = [("follower.replication.throttled.replicas", "*")];
    cluster.create_on("t", &[&ALL[..]; 4], &throttled);
    (0..4).for_each(|partition| cluster.fill("t", partition, 3));
    cluster.start(&[4]);
    wait_until("two moves of the three", || moving(&cluster) == 2);

    let controller = cluster.controller();
    cluster.stop(controller);
    cluster.start(&[controller]);
    assert_nothing_moves(&cluster);
    assert_eq!(moving(&cluster), 2);
    cluster.kill(&[4]);
    wait_until("the moves to be cancelled", || moving(&cluster) == 0);
    assert!((cluster.settle("t").iter()).all(|it| it.replica_nodes == ALL));
}

#[test]
fn an_operators_moves_are_left_alone_while_they_run_and_afterwards() {
    let mut cluster = Cluster::new(&AUTOMATIC);
    cluster.add(4);
    start_automatic(&mut cluster);
    cluster.create("t", 4, 1);
    cluster.fill("t", 0, 3);
    cluster.text("cluster reassign --topic t --to 1");
    assert_nothing_moves(&cluster);
    assert_eq!(held(&cluster, "t", 1), 4);

    cluster.text("cluster reassign --topic t --partition 0 --to 2 --throttle 1KiB --no-wait");
    cluster.start(&[4]);
    wait_until("the reason to wait", || {
        logged(&cluster, "other moves are under way") > 0
    });
    assert_nothing_moves(&cluster);
    assert_eq!(
        cluster.json("cluster reassignments")[0]["target"],
        serde_json::json!([2])
    );
    cluster.text("cluster reassign --cancel");
    wait_until("a partition on each node", || {
        sorted(&replicas(&cluster, "t").concat()) == [1, 2, 3, 4] && moving(&cluster) == 0
    });
}

#[test]
fn the_replicas_of_a_node_that_is_gone_are_copied_and_it_gets_a_share_when_it_returns() {
    let mut cluster =
        Cluster::new(&[&AUTOMATIC[..], &["auto.rebalance.node.gone.ms=5000"]].concat());
    cluster.add(4);
    start_automatic(&mut cluster);
    cluster.start(&[4]);
    wait_until("the second balance", || logged(&cluster, "is balanced") > 1);
    cluster.create_on("alone", &[&[4]], &[]);
    let load = Load::start(&cluster);
    assert!(held(&cluster, TOPIC, 4) >= 2);
    cluster.stop(4);
    assert_nothing_moves(&cluster);
    wait_until("three live replicas", || held(&cluster, TOPIC, 4) == 0);
    assert!(
        cluster
            .settle(TOPIC)
            .iter()
            .all(|it| it.isr_nodes.len() == 3)
    );
    // Its only copy is on that node.
    assert_eq!(replicas(&cluster, "alone"), [[4]]);
    load.advance();
    cluster.start(&[4]);
    wait_until("the third balance", || logged(&cluster, "is balanced") > 2);
    assert!(
        cluster
            .settle(TOPIC)
            .iter()
            .any(|it| it.isr_nodes.contains(&4))
    );
    load.finish_and_check(&cluster);
}

/// Takes space on a node's own tmpfs until this share of it is used.
fn use_disk(node: &Broker, percent: u64) {
    let disk = format!("/proc/{}/root{}", node.pid(), node.data_dir.display());
    let space = rustix::fs::statvfs(&*disk).unwrap();
    let blocks = space.f_blocks * percent / 100 - (space.f_blocks - space.f_bavail);
    fs::write(
        format!("{disk}/ballast-{percent}"),
        vec![1; (blocks * space.f_frsize) as usize],
    )
    .unwrap();
}

#[test]
#[ignore = "needs user namespaces, and tmpfs with direct I/O"]
fn a_disk_that_fills_gives_replicas_to_the_node_with_room_and_gets_none_back() {
    let mut cluster = Cluster::new(&AUTOMATIC);
    for node in cluster.nodes.values_mut() {
        let script = r#"mkdir data && mount -t tmpfs -o size=160M tmpfs data && exec "$@""#;
        let wrapper = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
        ];
        node.wrapper = wrapper.map(String::from).into();
        node.set_flag("--shards", 1);
    }
    start_automatic(&mut cluster);
    cluster.create_on("t", &[&[1][..]; 4], &[]);
    (0..4).for_each(|partition| cluster.fill("t", partition, 6));
    let before = Vec::from_iter((0..4).map(|partition| cluster.agreed_log("t", partition)));
    use_disk(&cluster.nodes[&2], 82);
    std::thread::sleep(2 * INTERVAL);
    use_disk(&cluster.nodes[&1], 87);

    wait_until("a move to end", || {
        held(&cluster, "t", 1) < 4 && moving(&cluster) == 0
    });
    std::thread::sleep(4 * INTERVAL);
    assert_nothing_moves(&cluster);
    cluster.settle("t");
    assert_eq!(
        BTreeSet::from_iter(replicas(&cluster, "t").concat()),
        [1, 3].into()
    );
    assert!(
        (0..4).all(|partition| cluster.agreed_log("t", partition) == before[partition as usize])
    );

    use_disk(&cluster.nodes[&2], 88);
    cluster.assert_fails(
        "cluster rebalance --replication-factor 3",
        "room on its disk",
    );

    use_disk(&cluster.nodes[&3], 97);
    wait_until("node 3 to be impaired", || {
        logged(&cluster, "its disk is full") > 0
    });
    cluster.create("new", 6, 2);
    assert_eq!(ALL.map(|node| held(&cluster, "new", node)), [6, 6, 0]);
}
