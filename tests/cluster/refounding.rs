//! `ringlane repair --refound`, after two of three voters have lost their disks.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::{Value, json};

use crate::files::snapshot;
use crate::harness::*;
use crate::support::*;

fn refound(node: &Broker, flags: &[&str], answer: &str) -> Output {
    let mut command = clean_command(BINARY);
    command.args(["repair", "--refound", "--data-dir"]);
    command.arg(&node.data_dir).args(flags);
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = piped.stderr(Stdio::piped()).spawn().unwrap();
    // It may end without asking.
    let _ = process.stdin.take().unwrap().write_all(answer.as_bytes());
    process.wait_with_output().unwrap()
}

#[track_caller]
fn assert_failed(output: Output, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains(cause), "{error}");
}

#[test]
fn a_survivor_serves_all_that_it_holds_and_the_others_join_empty() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 3, 3);
    for partition in 0..3 {
        cluster.produce("t", partition, ["a", "b"]);
    }
    cluster.commit("g", "t", 1);
    cluster.settle("__consumer_offsets");
    assert_failed(refound(cluster.node(3), &["--yes"], ""), "is locked");
    cluster.kill(&ALL);
    [1, 2].into_iter().for_each(|node| cluster.wipe(node));

    let survivor = &*cluster.node(3);
    let untouched = snapshot(&survivor.data_dir);
    let plan = succeeded(refound(survivor, &["--dry-run", "--json"], ""));
    let plan: Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["lost_nodes"], json!([1, 2]));
    let last = plan["partitions"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (&last["kept_on"], &last["end_offset"]),
        (&json!([3]), &json!(2))
    );
    assert_failed(refound(survivor, &[], "n\n"), "nothing was changed");
    assert_failed(refound(survivor, &[], ""), "nothing was changed");
    assert_failed(refound(survivor, &["--intact=9"], ""), "names node 9");
    assert_failed(refound(survivor, &["--intact=1,2"], ""), "are a majority");
    assert!(snapshot(&survivor.data_dir) == untouched);

    // As if it were cut short between the metadata log and its copy.
    let before = cluster.back_up(3);
    assert!(succeeded(refound(cluster.node(3), &[], "y\n")).contains("any from offset 2 on"));
    let copy = cluster.node(3).data_dir.join("metadata-copy");
    std::fs::remove_dir_all(&copy).unwrap();
    std::fs::rename(before.join("metadata-copy"), copy).unwrap();

    cluster.start(&[3]);
    cluster.wait_for_voters(&[3]);
    assert_eq!(cluster.committed("g", "t"), 1);
    for partition in 0..3 {
        assert_eq!(cluster.produce("t", partition, ["c"]), 2);
        assert_eq!(cluster.agreed_values("t", partition), ["a", "b", "c"]);
    }
    cluster.start(&[1, 2]);
    cluster.wait_for_voters(&ALL);
    cluster.settle("t");
    cluster.settle("__consumer_offsets");
    cluster.text("cluster reassignments --wait");
    cluster.kill(&[3]);
    cluster.produce("t", 0, ["d"]);
    assert_eq!(cluster.agreed_values("t", 0), ["a", "b", "c", "d"]);
    assert_eq!(cluster.committed("g", "t"), 1);
}

#[test]
fn a_survivor_that_was_behind_repeats_no_id_or_epoch_and_shuts_the_old_majority_out() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[1, 2, 3]], &[]);
    cluster.produce("t", 0, ["held"]);
    cluster.kill(&[1]);
    cluster.produce("t", 0, ["missed"]);
    cluster.stop(2);
    cluster.start(&[2]);
    let epoch = cluster.settle("t")[0].leader_epoch;
    let producer_id = [2, 3].map(|node| cluster.client(node).producer_id());
    cluster.kill(&[2, 3]);

    // Running it again, as after a crash, does no harm.
    for _ in 0..2 {
        succeeded(refound(cluster.node(1), &["--yes"], ""));
    }
    // With the survivor down, nothing can tell the old voters.
    cluster.start(&[2, 3]);
    cluster.start(&[1]);
    for node in [2, 3] {
        cluster.assert_exits(node, "refounded without this data directory");
    }
    cluster.wait_for_voters(&[1]);
    assert!(cluster.settle("t")[0].leader_epoch > epoch);
    assert!(cluster.client(1).producer_id() > producer_id[0].max(producer_id[1]));
    cluster.produce("t", 0, ["new"]);

    for node in [2, 3] {
        cluster.node(node).spawn();
    }
    for node in [2, 3] {
        cluster.assert_exits(node, "refounded without this data directory");
        let mut inspect = clean_command(BINARY);
        inspect.args(["inspect", "--records", "--topic=t", "--data-dir"]);
        let records = inspect.arg(&cluster.node(node).data_dir).output();
        assert!(succeeded(records.unwrap()).contains("missed"));
        cluster.wipe(node);
    }
    cluster.start(&[2, 3]);
    cluster.wait_for_voters(&ALL);
    assert_eq!(cluster.agreed_values("t", 0), ["held", "new"]);
}

#[test]
fn a_plain_broker_comes_back_with_its_data_and_the_longer_replica_leads() {
    let mut cluster = Cluster::started_with_a_plain_broker();
    cluster.create_on("shared", &[&[1, 2, 4]], &[]);
    cluster.create_on("own", &[&[4]], &[]);
    cluster.create_on("gone", &[&[2, 3]], &[]);
    cluster.produce("own", 0, ["only here"]);
    cluster.produce("shared", 0, ["on both"]);
    cluster.kill(&[1]);
    cluster.produce("shared", 0, ["on node 4"]);
    cluster.kill(&[2, 3]);
    [2, 3].into_iter().for_each(|node| cluster.wipe(node));

    let plan = succeeded(refound(cluster.node(1), &["--yes"], ""));
    assert!(plan.contains("all: no replica is left") && plan.contains("their data: node(s) 4"));
    cluster.start(&[1]);
    // It was left running, and its session is from before.
    cluster.assert_exits(4, "the cluster has been refounded");
    cluster.start(&[2, 3, 4]);
    cluster.wait_for_voters(&ALL);
    assert_eq!(cluster.agreed_values("own", 0), ["only here"]);
    assert_eq!(cluster.agreed_values("shared", 0), ["on both", "on node 4"]);
    cluster.text("cluster elect --unclean --topic gone");
    assert_eq!(cluster.produce("gone", 0, ["anew"]), 0);
}
