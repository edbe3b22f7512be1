//! `ringlane cluster`: describing, and moving replicas.

use std::time::{Duration, Instant};

use ringlane_protocol::messages::*;
use serde_json::json;

use crate::harness::*;
use crate::support::*;

/// The throttle settings of topic `t` and of the nodes that are not at their defaults.
fn throttles(cluster: &Cluster) -> Vec<String> {
    const DEFAULT_SOURCE: i8 = 5;
    let resources = ALL
        .into_iter()
        .flat_map(|node| [(node, 2, "t".to_owned()), (node, 4, node.to_string())]);
    let settings = resources.flat_map(|(node, resource_type, resource_name)| {
        let request = DescribeConfigsRequest {
            resources: vec![DescribeConfigsResource {
                resource_type,
                resource_name,
                configuration_keys: None,
            }],
            ..Default::default()
        };
        cluster
            .client(node)
            .call(&request)
            .results
            .remove(0)
            .configs
    });
    settings
        .filter(|setting| {
            setting.name.contains("throttled") && setting.config_source != DEFAULT_SOURCE
        })
        .map(|setting| setting.name)
        .collect()
}

#[test]
fn describe_names_the_controller_the_voters_and_the_fenced() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 3, 3);
    cluster.stop(3);
    cluster.settle("t");
    let description = eventually("only node 3 to be fenced", || {
        let description = cluster.description();
        let fenced = [0, 1, 2].map(|place| description["brokers"][place]["fenced"] == true);
        (fenced == [false, false, true] && !description["controller_id"].is_null())
            .then_some(description)
    });
    assert!(description["controller_id"] == 1 || description["controller_id"] == 2);
    assert_eq!(description["voters"], json!(ALL));
    assert_eq!(description["under_replicated_partitions"], 3);
    let text = cluster.text("cluster describe");
    let last: Vec<_> = text
        .lines()
        .find(|line| line.starts_with("3 "))
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!(
        last,
        [
            "3",
            &cluster.node(3).port.to_string(),
            "rack-3",
            "0",
            "3",
            "fenced"
        ]
    );
}

#[test]
fn a_throttled_move_shows_its_progress_can_be_cancelled_and_leaves_no_throttle() {
    let cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[1]], &[]);
    cluster.fill("t", 0, 6);
    let before = cluster.agreed_log("t", 0);

    let started =
        cluster.json("cluster reassign --topic t --partition 0 --to 2 --throttle 10KiB --no-wait");
    let moves = json!([{ "topic": "t", "partition": 0, "from": [1], "to": [2] }]);
    assert_eq!(started, json!({ "moves": moves, "state": "started" }));
    let row = eventually("the first bytes", || {
        let row = cluster.json("cluster reassignments")[0].take();
        (row["copied_bytes"].as_u64()? > 0).then_some(row)
    });
    assert_eq!(
        keys_of(&row),
        "adding copied_bytes partition removing target topic total_bytes"
    );
    assert_eq!(
        (&row["adding"], &row["removing"]),
        (&json!([2]), &json!([1]))
    );
    assert!(
        row["copied_bytes"].as_u64() < Some(3 << 20) && row["total_bytes"].as_u64() > Some(5 << 20),
        "{row}"
    );
    assert!(!throttles(&cluster).is_empty());

    assert_eq!(
        cluster.text("cluster reassign --cancel"),
        "1 move cancelled.\n"
    );
    assert_eq!(cluster.settle("t")[0].replica_nodes, [1]);
    wait_until("the throttle to go", || throttles(&cluster).is_empty());

    let began = Instant::now();
    cluster.text("cluster reassign --topic t --to 3,2 --throttle 4MiB");
    assert!(
        began.elapsed() > Duration::from_secs(2),
        "12 MiB passed the throttle"
    );
    assert_eq!(cluster.settle("t")[0].replica_nodes, [3, 2]);
    assert!(cluster.agreed_log("t", 0) == before);
    wait_until("the throttle to go", || throttles(&cluster).is_empty());
    let logs = cluster.nodes[&1].data_dir.join("logs");
    wait_until("the old replica to go", || {
        std::fs::read_dir(&logs).unwrap().next().is_none()
    });

    cluster.text("cluster reassign --topic t --to 1,2 --throttle 1GiB --no-wait");
    assert_eq!(
        cluster.text("cluster reassignments --wait"),
        "No partition is moving.\n"
    );
    assert_eq!(cluster.settle("t")[0].replica_nodes, [1, 2]);
    wait_until("the throttle to go", || throttles(&cluster).is_empty());
}

#[test]
fn a_move_that_cannot_be_made_is_refused_and_changes_nothing() {
    let cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[]);
    for (words, cause) in [
        (
            "reassign --topic t --to 1,9 --throttle 1MiB",
            "node 9 is not in the cluster",
        ),
        ("reassign --topic t --to 1,1", "names node 1 twice"),
        (
            "reassign --topic t --partition 1 --to 1",
            "has no partition 1",
        ),
        ("reassign --topic nothing --to 1", "does not exist"),
        ("reassign --to 1", "--topic"),
        ("reassign --topic t --to 1 --throttle 0", "more than zero"),
        ("elect --topic nothing", "does not exist"),
        (
            "rebalance --replication-factor 4",
            "--replication-factor is 4",
        ),
        ("retire 9", "node 9 is not in the cluster"),
        ("retire 3", "add a node first"),
        ("retire 3 --force", "add a node first"),
        ("retire 3 --shrink", "--force"),
        ("retire 3 --shrink --dry-run", "2 of 2 voter(s)"),
    ] {
        cluster.assert_fails(&format!("cluster {words}"), cause);
    }
    assert_eq!(
        cluster.json("cluster retire 3 --shrink --force --dry-run")["moves"][0]["to"],
        json!([1, 2])
    );
    assert_eq!(cluster.settle("t")[0].replica_nodes, ALL);
    assert_eq!(throttles(&cluster), [""; 0]);
}
