//! Damaged and empty disks are refilled, and a loss past mending is not hidden.

use std::fs;

use crate::files::{damage, snapshot};
use crate::harness::*;
use crate::support::*;

const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1000000");

#[test]
fn a_damaged_segment_is_repaired() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[SMALL_SEGMENTS]);
    cluster.produce("t", 0, ["the marker"]);
    cluster.fill("t", 0, 3);
    let before = cluster.agreed_log("t", 0);
    cluster.stop(1);
    damage(&cluster.node(1).data_dir, ".log", "the marker");
    cluster.start(&[1]);
    assert!(cluster.agreed_log("t", 0) == before);
    assert!(cluster.node(1).log().contains("repaired a damaged replica"));
}

#[test]
fn the_scrubber_finds_a_flipped_bit_on_every_replica_and_each_fetches_only_that_batch() {
    let mut cluster = Cluster::started(&["log.scrubber.interval.ms=1000"]);
    cluster.create_on("t", &[&ALL], &[SMALL_SEGMENTS]);
    let markers = ALL.map(|node| format!("the marker of node {node}"));
    markers
        .iter()
        .for_each(|marker| _ = cluster.produce("t", 0, [marker]));
    cluster.fill("t", 0, 3);
    let before = cluster.agreed_log("t", 0);
    let holds = |cluster: &mut Cluster, node, marker: &str| {
        let pattern = regex::bytes::Regex::new(marker).unwrap();
        let logs = cluster.node(node).data_dir.join("logs");
        let directories = fs::read_dir(logs).unwrap().map(|it| it.unwrap().path());
        let mut files = directories.flat_map(|it| fs::read_dir(it).unwrap());
        // A repair may remove a file meanwhile.
        files.any(|it| fs::read(it.unwrap().path()).is_ok_and(|bytes| pattern.is_match(&bytes)))
    };
    for (node, marker) in ALL.into_iter().zip(&markers) {
        wait_until("the segment", || holds(&mut cluster, node, marker));
    }
    cluster.kill(&ALL);
    for (node, marker) in ALL.into_iter().zip(&markers) {
        damage(&cluster.node(node).data_dir, ".log", marker);
    }
    cluster.start(&ALL);
    for (node, marker) in ALL.into_iter().zip(&markers) {
        wait_until("the repair", || holds(&mut cluster, node, marker));
    }
    wait_until("every log to be whole", || {
        cluster.metric("ringlane_offline_partitions") == 0.0
    });
    let fetched_bytes = cluster.metric("ringlane_repair_fetched_bytes_total");
    assert!((200.0..1000.0).contains(&fetched_bytes), "{fetched_bytes}");
    assert!(cluster.agreed_log("t", 0) == before);
}

#[test]
fn a_shard_with_a_damaged_journal_is_refilled_only_if_others_hold_it_all() {
    let mut cluster = Cluster::started(&[]);
    // It has one shard.
    let victim = 2;
    let crash_and_damage = |cluster: &mut Cluster, marker: &str| {
        cluster.settle("t");
        cluster.produce("t", 0, [marker]);
        cluster.produce("t", 0, ["a later write"]);
        let before = cluster.agreed_log("t", 0);
        cluster.kill(&[victim]);
        let path = damage(&cluster.node(victim).data_dir, "journal-", marker);
        let bytes = fs::read(&path).unwrap();
        cluster.start(&[victim]);
        (before, path, bytes)
    };
    cluster.create_on("t", &[&[2, 1, 3]], &[]);
    let (before, ..) = crash_and_damage(&mut cluster, "the first marker");
    assert_eq!(cluster.agreed_log("t", 0), before);

    cluster.create_on("only-here", &[&[victim]], &[]);
    cluster.produce("only-here", 0, ["precious"]);
    let (before, path, bytes) = crash_and_damage(&mut cluster, "the second marker");
    assert_eq!(cluster.produce("t", 0, ["goes on"]), before.len() as i64);
    assert!(
        !cluster
            .client(victim)
            .fetch("only-here", 0, 0)
            .error_code
            .is_ok()
    );
    assert!(
        fs::read(path).unwrap() == bytes,
        "the last copy was touched"
    );
}

#[test]
fn a_damaged_metadata_log_is_copied_from_the_other_voters() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 1, 3);
    cluster.produce("t", 0, ["kept"]);
    cluster.stop(1);
    let checkpoint = cluster.node(1).data_dir.join("controller/checkpoint");
    fs::write(checkpoint, [7; 4096]).unwrap();
    cluster.start(&[1]);
    assert!(
        cluster
            .node(1)
            .log()
            .contains("setting the metadata log aside")
    );
    cluster.wait_for_voters(&ALL);
    cluster.settle("t");
    cluster.kill(&[2]);
    cluster.produce("t", 0, ["with its vote"]);
    assert_eq!(cluster.agreed_values("t", 0), ["kept", "with its vote"]);
}

#[test]
fn a_refill_of_more_than_memory_stays_within_it_while_writes_go_on() {
    const MEMORY_MIB: usize = 64;
    let mut cluster = Cluster::new(&[]);
    for node in ALL {
        cluster.node(node).set_flag("--shards", 1);
        cluster
            .node(node)
            .set_flag("--memory", format!("{MEMORY_MIB}MiB"));
    }
    cluster.start(&ALL);
    cluster.create_on("big", &[&ALL, &[3, 2, 1]], &[]);
    (0..2).for_each(|partition| cluster.fill("big", partition, MEMORY_MIB));
    let load = crate::load::Load::start(&cluster);
    cluster.stop(2);
    cluster.wipe(2);
    cluster.start(&[2]);
    load.advance();
    cluster.settle("big");
    for (id, node) in &cluster.nodes {
        let peak = node.peak_rss_bytes() >> 20;
        // The margin that the manual gives, for the program itself.
        assert!(
            peak <= MEMORY_MIB as u64 * 5 / 4,
            "node {id} took {peak} MiB"
        );
    }
    load.finish_and_check(&cluster);
    assert_eq!(cluster.agreed_log("big", 1).len(), 2 * MEMORY_MIB);
}

#[test]
fn a_replica_that_lacks_records_leads_only_after_an_unclean_election() {
    let mut cluster = Cluster::started(&[]);
    let topics = ["waits", "by-request", "by-setting"];
    for topic in topics {
        let is_unclean = (topic == "by-setting").to_string();
        cluster.create_on(
            topic,
            &[&[1, 2]],
            &[("unclean.leader.election.enable", &is_unclean)],
        );
        cluster.produce(topic, 0, ["on both"]);
        cluster.settle(topic);
    }
    cluster.stop(2);
    for topic in topics {
        cluster.produce(topic, 0, ["on node 1"]);
    }
    cluster.kill(&[1]);
    cluster.start(&[2]);

    assert_eq!(cluster.produce("by-setting", 0, ["instead"]), 1);
    for topic in &topics[..2] {
        wait_until("the leader to go", || {
            cluster.partitions(topic)[0].leader_id == -1
        });
    }
    cluster.assert_fails("cluster elect --topic waits", "down or out of sync");
    wait_until("an unclean election", || {
        let mut elect = cluster.command("cluster elect --topic by-request --partition 0 --unclean");
        elect.output().unwrap().status.success()
    });
    assert_eq!(cluster.produce("by-request", 0, ["instead"]), 1);
    assert_eq!(cluster.partitions("waits")[0].leader_id, -1);

    cluster.start(&[1]);
    assert_eq!(cluster.agreed_values("waits", 0), ["on both", "on node 1"]);
    for topic in &topics[1..] {
        assert_eq!(cluster.agreed_values(topic, 0), ["on both", "instead"]);
    }
    let logs: String = cluster.nodes.values().map(Broker::log).collect();
    assert!(logs.contains("after an unclean election, so records may be lost"));
}

#[test]
fn a_partition_whose_only_copy_is_wiped_stays_offline_until_an_unclean_election() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&[3]], &[]);
    cluster.produce("t", 0, ["lost"]);
    cluster.stop(3);
    cluster.wipe(3);
    cluster.start(&[3]);
    cluster.wait_for_voters(&ALL);
    assert_eq!(cluster.client(3).topic("t").partitions[0].leader_id, -1);
    let logs: String = cluster.nodes.values().map(Broker::log).collect();
    assert!(logs.contains("its last complete copy is lost"));
    assert_eq!(
        cluster.json("cluster elect --unclean"),
        serde_json::json!([{ "topic": "t", "partition": 0, "error": null }])
    );
    assert_eq!(cluster.produce("t", 0, ["anew"]), 0);
}

#[test]
fn a_topic_deleted_while_a_node_was_down_leaves_its_disk_too() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[SMALL_SEGMENTS]);
    cluster.fill("t", 0, 2);
    cluster.settle("t");
    cluster.stop(3);
    let logs = cluster.node(3).data_dir.join("logs");
    assert!(!snapshot(&logs).is_empty());
    cluster.text("topic delete t");
    cluster.start(&[3]);
    wait_until("the segments to go", || {
        fs::read_dir(&logs).unwrap().next().is_none()
    });
}

#[test]
fn a_node_catches_up_on_the_largest_records_within_its_memory() {
    const MEMORY_MIB: u64 = 128;
    let mut cluster = Cluster::new(&["message.max.bytes=30000000"]);
    for node in ALL {
        cluster.node(node).set_flag("--shards", 4);
        (cluster.node(node)).set_flag("--memory", format!("{MEMORY_MIB}MiB"));
    }
    cluster.start(&ALL);
    let replicas: Vec<&[i32]> = [&ALL[..], &[2, 1, 3]].repeat(4);
    cluster.create_on("big", &replicas, &[]);
    cluster.settle("big");
    cluster.stop(3);
    for partition in 0..8 {
        cluster.produce("big", partition, [vec![7; 22 << 20]]);
    }
    cluster.start(&[3]);
    cluster.settle("big");
    for (id, node) in &cluster.nodes {
        let peak = node.peak_rss_bytes() >> 20;
        assert!(peak <= MEMORY_MIB * 5 / 4, "node {id} took {peak} MiB");
    }
}
