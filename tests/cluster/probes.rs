//! What the probes, the gauges and the commands say of a cluster in trouble.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use serde_json::json;

use crate::files::damage;
use crate::harness::*;
use crate::support::*;

#[track_caller]
fn wait_for_refusal(node: &Broker, route: &str, reason: &str) {
    wait_until(&format!("{route} to say {reason:?}"), || {
        (node.get(route)).is_ok_and(|page| page.status == 503 && page.body.contains(reason))
    });
}

#[track_caller]
fn wait_until_healthy(node: &Broker) {
    wait_until("/healthy", || {
        node.get("/healthy").is_ok_and(|page| page.status == 200)
    });
}

#[track_caller]
fn wait_for_gauge(node: &Broker, name: &str, value: f64) {
    let name = format!("ringlane_{name}");
    wait_until(&name, || node.metrics().sum(&name) == value);
}

#[test]
fn a_node_without_the_other_voters_is_live_but_not_ready_and_says_why() {
    let mut cluster = Cluster::new(&[]);
    let assert_alone = |node: &Broker| {
        wait_for_refusal(node, "/ready", "no controller");
        wait_for_refusal(node, "/healthy", "no controller");
        assert_eq!(node.get("/live").unwrap().status, 200);
        let metrics = node.metrics();
        let gauge = |name| metrics.sum_with(name, r#"node_id="2""#);
        let gauges = ["ringlane_has_controller", "ringlane_ready"];
        assert_eq!(gauges.map(gauge), [0.0; 2]);
    };
    cluster.node(2).spawn();
    assert_alone(cluster.node(2));

    cluster.start(&[1, 3]);
    cluster.up.insert(2);
    wait_until_healthy(cluster.node(2));
    wait_for_gauge(cluster.node(2), "has_controller", 1.0);

    cluster.kill(&[1, 3]);
    assert_alone(cluster.node(2));
    cluster.assert_fails("cluster describe", "no controller answers");
    let listed = cluster.command("topic list").output().unwrap();
    assert!(String::from_utf8_lossy(&listed.stderr).contains("may be out of date"));
    cluster.start(&[1]);
    wait_until_healthy(cluster.node(2));
}

#[test]
fn a_stopped_node_is_counted_and_waited_for() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[]);
    cluster.create_on("alone", &[&[3]], &[]);
    cluster.stop(3);
    wait_for_gauge(cluster.node(1), "fenced_nodes", 1.0);
    wait_for_gauge(cluster.node(1), "leaderless_partitions", 1.0);
    // Its own replicas are in sync.
    wait_until_healthy(cluster.node(1));
    cluster.assert_fails("cluster wait --timeout 3s", "node 3: cannot connect");

    // It asks only the node that is down.
    let mut wait = clean_command(BINARY);
    wait.args(["cluster", "wait", "--timeout=60s", "--bootstrap"]);
    wait.arg(cluster.node(3).port.to_string());
    let waiting = wait.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    cluster.fill("t", 0, 4);
    cluster.node(3).spawn();
    let output = waiting.unwrap().wait_with_output().unwrap();
    let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(succeeded(output).contains("3 nodes healthy"));
    assert!(warnings.contains("waiting: "), "{warnings}");
    assert!(warnings.contains("1 partition with one replica"));
    assert_eq!(
        sorted(&cluster.client(3).topic("t").partitions[0].isr_nodes),
        ALL
    );
    wait_for_gauge(cluster.node(1), "fenced_nodes", 0.0);
    wait_for_gauge(cluster.node(1), "leaderless_partitions", 0.0);
}

#[test]
fn a_node_that_cannot_catch_up_is_ready_but_not_healthy() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[1]], &[]);
    cluster.fill("t", 0, 8);
    cluster.text("cluster reassign --topic t --to 1,2 --throttle 1KiB --no-wait");
    wait_for_refusal(cluster.node(2), "/healthy", "1 replica(s) out of sync");
    cluster.node(2).wait_ready();
    cluster.assert_fails("cluster wait --timeout 3s", "node 2: it has 1 replica(s)");
    cluster.text("cluster reassign --topic t --to 1,2 --throttle 1GiB");
    wait_until_healthy(cluster.node(2));
}

#[test]
fn once_a_wiped_voter_is_healthy_the_cluster_survives_the_loss_of_another() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[]);
    cluster.fill("t", 0, 8);
    cluster.stop(3);
    cluster.wipe(3);
    cluster.node(3).spawn();
    wait_until_healthy(cluster.node(3));
    cluster.up.insert(3);
    cluster.kill(&[1]);
    assert_eq!(cluster.produce("t", 0, ["after"]), 16);
    assert_eq!(cluster.agreed_log("t", 0).len(), 17);
}

#[test]
fn damage_that_nothing_can_repair_shows_in_the_probe_and_in_both_descriptions() {
    let mut cluster = Cluster::started(&["log.scrubber.interval.ms=1000"]);
    cluster.create_on("t", &[&[1], &[2]], &[("segment.bytes", "1000000")]);
    cluster.produce("t", 1, ["the marker"]);
    cluster.fill("t", 1, 3);
    cluster.stop(2);
    damage(&cluster.node(2).data_dir, ".log", "the marker");
    cluster.start(&[2]);
    cluster.settle("t");
    wait_for_refusal(cluster.node(2), "/healthy", "1 damaged replica(s)");
    // A read takes it offline.
    wait_until("the read to fail", || {
        let code = cluster.client(2).fetch("t", 1, 0).error_code;
        code == ringlane_protocol::ErrorCode::KAFKA_STORAGE_ERROR
    });
    wait_until("the cluster's description", || {
        let description = cluster.description();
        description["damaged_replicas"] == 1
            && description["brokers"][1]["problems"] == json!(["it has 1 damaged replica(s)"])
    });
    let partitions = &cluster.json("topic describe t")["partitions"];
    assert_eq!(partitions[0]["damaged"], json!([]));
    assert_eq!(partitions[1]["damaged"], json!([2]));
}

#[test]
fn top_and_sizes_add_up_over_the_nodes_and_count_one_copy() {
    let cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[1, 2, 3], &[2, 3, 1]], &[]);
    cluster.fill("t", 0, 1);
    cluster.fill("t", 1, 3);
    let top = cluster.json("cluster top");
    let produced = |row: &serde_json::Value| row["produced_bytes_per_s"].as_f64().unwrap();
    let [busier, other] = [0, 1].map(|place| &top["partitions"][place]);
    assert!(busier["partition"] == 1 && other["partition"] == 0, "{top}");
    assert!((produced(busier) + produced(other) - produced(&top["topics"][0])).abs() < 1.0);
    let size = cluster.json("topic list")[0]["size_bytes"]
        .as_u64()
        .unwrap();
    assert!((4_190_000..4_200_000).contains(&size), "{size}");
    assert_eq!(
        cluster.metric("ringlane_topic_produced_bytes_total"),
        size as f64
    );
}

#[test]
fn a_node_that_others_cannot_dial_is_counted_and_described() {
    let (mut cluster, nowhere) = (Cluster::started(&[]), Port::reserve());
    cluster.add(4);
    cluster.node(4).set_flag("--cluster-advertise", &nowhere);
    cluster.start(&[4]);
    wait_for_gauge(cluster.node(1), "unreachable_nodes", 1.0);
    wait_for_refusal(cluster.node(4), "/healthy", "other nodes cannot dial it");
    wait_until("its state", || {
        cluster.description()["brokers"][3]["unreachable"] == true
    });
    cluster.assert_fails("cluster wait --timeout 3s", "other nodes cannot dial it");
}

/// Freezes the filesystem at the first line of its input, and thaws it when that closes, however the test ends.
const HOLD_DISK: &str = r#"PATH=$PATH:/usr/sbin; truncate -s 300M disk.img && mkfs.ext4 -q disk.img &&
    mkdir disk && mount -o loop disk.img disk && echo mounted && read _ && fsfreeze -f disk || exit
    read _; fsfreeze -u disk"#;

#[test]
#[ignore = "needs root, for a loop device"]
fn a_node_whose_disk_hangs_still_answers_and_says_so() {
    let mut cluster = Cluster::new(&[]);
    let home = cluster.node(2).home.path().to_owned();
    let mut holder = clean_command("unshare");
    holder.args(["--mount", "sh", "-c", HOLD_DISK]);
    holder.current_dir(&home).process_group(0);
    let mut holder = (holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
    let mut said = BufReader::new(holder.stdout.take().unwrap()).lines();
    assert_eq!(said.next().expect("a mounted disk").unwrap(), "mounted");
    let enter = ["nsenter", "--mount", "--target", &holder.id().to_string()];
    cluster.node(2).wrapper = enter.map(String::from).into();
    cluster.node(2).data_dir = home.join("disk/data");
    cluster.start(&ALL);
    cluster.create_on("t", &[&ALL], &[]);
    wait_until_healthy(cluster.node(2));

    writeln!(holder.stdin.as_ref().unwrap()).unwrap();
    wait_until("the stall", || {
        cluster.produce("t", 0, ["a write"]);
        cluster.node(2).metrics().sum("ringlane_disk_stalled") == 1.0
    });
    assert_eq!(cluster.node(2).get("/live").unwrap().status, 200);
    wait_for_refusal(cluster.node(2), "/ready", "its disk makes no progress");
    wait_for_refusal(cluster.node(2), "/healthy", "it is fenced");
    wait_for_gauge(cluster.node(2), "fenced_nodes", 1.0);

    // Waiting closes its input.
    assert!(holder.wait().unwrap().success());
    wait_until_healthy(cluster.node(2));
}
