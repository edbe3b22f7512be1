//! What followers take on, where replicas are placed, and who leads.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};
use ringlane_protocol::messages::*;

use crate::harness::*;
use crate::support::*;

#[test]
fn any_node_takes_admin_requests_and_shows_them_at_once() {
    let cluster = Cluster::started(&[]);
    for node in ALL {
        let (mut client, name) = (cluster.client(node), format!("through-{node}"));
        cluster.wait_for_voters(&ALL);
        client.create_topic(&name, 2, &[]);
        let partitions = client.topic(&name).partitions;
        let replicas: Vec<_> = partitions
            .iter()
            .map(|partition| sorted(&partition.replica_nodes))
            .collect();
        assert_eq!(replicas, [ALL, ALL]);
        client.call(&delete_topic_request(&name));
        assert_eq!(
            client.topic(&name).error_code,
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
        );
    }
}

#[test]
fn idle_partitions_cause_no_traffic() {
    let cluster = Cluster::started(&[]);
    cluster.create("t", 50, 3);
    cluster.produce("t", 0, ["something"]);
    let packets = || cluster.metric("ringlane_replication_packets_total");
    assert!(packets() > 0.0);
    wait_until("two seconds without a packet", || {
        let before = packets();
        sleep(Duration::from_secs(2));
        packets() == before
    });
}

#[test]
fn followers_take_on_the_start_of_the_log_even_if_they_were_away() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[]);
    cluster.produce("t", 0, ["0"]);
    cluster.stop(3);
    for offset in 1..6 {
        cluster.produce("t", 0, [offset.to_string()]);
    }
    cluster.at_leader("t", 0, |mut leader| {
        unless_error(
            leader.call(&trim_request("t", 0, 4)).topics[0].partitions[0].error_code,
            (),
        )
    });
    cluster.start(&[3]);
    for node in [3, 2] {
        cluster.settle("t");
        let [second, third] = others(node);
        cluster.text(&format!(
            "cluster reassign --topic t --to {node},{second},{third}"
        ));
        let start = eventually("it to lead", || {
            cluster.command("cluster elect").output().unwrap();
            cluster.client(node).offset("t", 0, EARLIEST).ok()
        });
        assert_eq!(start, 4);
    }
    assert_eq!(
        cluster.agreed_log("t", 0),
        [(4, "4".into()), (5, "5".into())]
    );
}

#[test]
fn followers_compact_and_an_empty_one_copies_a_compacted_log() {
    let mut cluster = Cluster::started(&[
        "log.cleaner.backoff.ms=50",
        "log.retention.check.interval.ms=100",
    ]);
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "100"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    cluster.create_on("t", &[&ALL], &settings);
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let mut latest = [0; 3].map(|_| (0, bytes::Bytes::new()));
    for round in 0..30 {
        let (key, value) = (round % 3, round.to_string());
        let mut builder = BatchBuilder::new(Compression::None);
        builder.push(now_ms, Some(&[key as u8]), Some(value.as_bytes()), &[]);
        let batch = builder.finish(Producer::NONE);
        latest[key] = (
            cluster.at_leader("t", 0, |mut leader| leader.produce("t", 0, batch.clone())),
            value.into(),
        );
    }
    let wait_for_compaction = |cluster: &Cluster, node| {
        wait_until(&format!("node {node} to hold only the latest"), || {
            cluster.replica(node, "t", 0, 0, latest[2].0 + 1) == latest
        });
    };
    ALL.into_iter()
        .for_each(|node| wait_for_compaction(&cluster, node));
    cluster.stop(2);
    cluster.wipe(2);
    cluster.start(&[2]);
    wait_for_compaction(&cluster, 2);
}

#[test]
fn a_follower_that_lags_leaves_the_set_and_too_few_take_no_write() {
    // No session runs out, so only lag can shrink the set.
    let mut cluster = Cluster::started(&[
        "broker.session.timeout.ms=600000",
        "replica.lag.time.max.ms=1000",
    ]);
    let [laggard, leader] = others(cluster.controller());
    let replicas = [leader, 6 - leader - laggard, laggard];
    cluster.create_on("two", &[&replicas], &[]);
    cluster.create_on("three", &[&replicas], &[("min.insync.replicas", "3")]);
    cluster.freeze(laggard);

    cluster.produce("two", 0, ["without the laggard"]);
    assert!(!cluster.settle("two")[0].isr_nodes.contains(&laggard));
    let write = |acks| {
        appended(&cluster.client(leader).call(&produce_request(
            "three",
            acks,
            [(0, batch(["early"]))],
        )))[0]
    };
    assert_eq!(write(1), Ok(0));
    cluster.settle("three");
    assert_eq!(write(-1), Err(ErrorCode::NOT_ENOUGH_REPLICAS));
    assert_eq!(
        cluster.client(leader).fetch("three", 0, 0).high_watermark,
        0
    );
    assert_eq!(cluster.metric("ringlane_under_min_in_sync_partitions"), 1.0);

    cluster.thaw(laggard);
    cluster.produce("three", 0, ["late"]);
    assert_eq!(cluster.agreed_values("three", 0), ["early", "late"]);
    assert_eq!(cluster.agreed_values("two", 0), ["without the laggard"]);
}

#[test]
fn replicas_are_spread_over_racks_and_a_consumer_is_sent_to_its_own() {
    let mut cluster = Cluster::new(&[]);
    cluster.add(4);
    let rack_of = |node: i32| (node + 1) / 2;
    for node in 1..=4 {
        cluster
            .node(node)
            .set_flag("--set", format!("broker.rack={}", rack(rack_of(node))));
    }
    cluster.start(&[1, 2, 3, 4]);
    cluster.wait_for_voters(&ALL);
    cluster.create("t", 8, 2);
    let partitions = cluster.partitions("t");
    for partition in &partitions {
        let racks = BTreeSet::from_iter(partition.replica_nodes.iter().copied().map(rack_of));
        assert_eq!(racks.len(), 2, "{partition:?}");
    }
    for node in 1..=4 {
        let held = partitions
            .iter()
            .filter(|partition| partition.replica_nodes.contains(&node));
        assert_eq!(held.clone().count(), 4, "{partitions:?}");
        assert_eq!(
            held.filter(|partition| partition.replica_nodes[0] == node)
                .count(),
            2
        );
    }

    cluster.produce("t", 0, ["near"]);
    wait_until("a follower to serve its rack", || {
        let partition = cluster.settle("t").remove(0);
        let leader = partition.leader_id;
        let follower = partition.replica_nodes.iter().sum::<i32>() - leader;
        let request = replica_fetch(rack_of(follower), "t", 0, 0);
        let answer = |node| {
            cluster
                .client(node)
                .call(&request)
                .responses
                .remove(0)
                .partitions
                .remove(0)
        };
        answer(leader).preferred_read_replica == follower
            && records(&answer(follower)) == [(0, "near".into())]
            && cluster.client(follower).fetch("t", 0, 0).error_code
                == ErrorCode::NOT_LEADER_OR_FOLLOWER
    });
}

#[test]
fn leadership_goes_back_on_request_and_by_itself() {
    let mut cluster = Cluster::started(&[
        "auto.leader.rebalance.enable=false",
        "leader.imbalance.check.interval.seconds=1",
    ]);
    cluster.create_on("t", &[&ALL, &ALL], &[]);
    cluster.stop(1);
    cluster.start(&[1]);
    let leaders = || -> Vec<_> {
        cluster
            .settle("t")
            .iter()
            .map(|partition| partition.leader_id)
            .collect()
    };
    assert!(!leaders().contains(&1));

    wait_until("the election", || {
        cluster
            .command("cluster elect --topic t --partition 1")
            .output()
            .unwrap();
        leaders()[1] == 1
    });
    assert_ne!(leaders()[0], 1);

    let request = IncrementalAlterConfigsRequest {
        resources: vec![IncrementalAlterConfigsResource {
            resource_type: 4,
            resource_name: String::new(),
            configs: vec![IncrementalAlterableConfig {
                name: "auto.leader.rebalance.enable".into(),
                config_operation: 0,
                value: Some("true".into()),
            }],
        }],
        validate_only: false,
    };
    assert_eq!(
        cluster.any_client().call(&request).responses[0].error_code,
        ErrorCode::NONE
    );
    wait_until("the automatic election", || leaders() == [1, 1]);
}
