//! Nodes die, freeze and restart, and nothing that was acknowledged or seen is lost.

use std::process::Stdio;
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Compression;
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::harness::*;
use crate::load::{Load, TOPIC};
use crate::support::*;

/// Runs `upset` under load, and checks every replica once all are back in sync.
fn under_load(upset: impl FnOnce(&mut Cluster, &Load)) {
    let mut cluster = Cluster::started(&[]);
    let load = Load::start(&cluster);
    upset(&mut cluster, &load);
    load.finish_and_check(&cluster);
    assert!(
        cluster
            .settle(TOPIC)
            .iter()
            .all(|partition| partition.isr_nodes.len() == 3)
    );
}

/// With writes in flight.
fn leader(cluster: &Cluster, load: &Load) -> i32 {
    let leader = cluster.settle(TOPIC)[0].leader_id;
    load.advance();
    leader
}

#[test]
fn killed_leaders_lose_nothing() {
    under_load(|cluster, load| {
        for _ in 0..2 {
            let victim = leader(cluster, load);
            cluster.kill(&[victim]);
            load.advance();
            cluster.start(&[victim]);
        }
    });
}

#[test]
fn a_leader_that_restarts_before_it_is_missed_loses_nothing() {
    under_load(|cluster, load| {
        for _ in 0..3 {
            let victim = leader(cluster, load);
            cluster.kill(&[victim]);
            cluster.start(&[victim]);
        }
    });
}

#[test]
fn a_leader_that_wakes_after_it_was_replaced_loses_nothing() {
    under_load(|cluster, load| {
        let victim = leader(cluster, load);
        cluster.freeze(victim);
        cluster.settle(TOPIC);
        load.advance();
        cluster.thaw(victim);
    });
}

#[test]
fn a_killed_controller_is_replaced_and_loses_nothing() {
    under_load(|cluster, load| {
        let victim = cluster.controller();
        load.advance();
        cluster.kill(&[victim]);
        load.advance();
        cluster.create("meanwhile", 1, 2);
        cluster.start(&[victim]);
        cluster.settle("meanwhile");
    });
}

#[test]
fn a_wiped_node_refills_and_votes_again() {
    under_load(|cluster, load| {
        // The lowest id, which must not found a second cluster.
        cluster.kill(&[1]);
        cluster.wipe(1);
        cluster.start(&[1]);
        cluster.wait_for_voters(&ALL);
        cluster.settle(TOPIC);
        load.advance();
        cluster.kill(&[2]);
        load.advance();
        cluster.start(&[2]);
    });
}

#[test]
fn killing_all_three_loses_nothing() {
    under_load(|cluster, load| {
        cluster.kill(&ALL);
        cluster.start(&ALL);
        cluster.settle(TOPIC);
        load.advance();
        cluster.kill(&ALL);
        cluster.start(&[2, 3]);
        load.advance();
        cluster.start(&[1]);
    });
}

#[test]
fn a_rolling_restart_hands_over_first_and_fails_no_produce() {
    // No session runs out, so only a handover can move a leader.
    let mut cluster = Cluster::started(&["broker.session.timeout.ms=600000"]);
    let load = Load::start(&cluster);
    for node in ALL {
        cluster.settle(TOPIC);
        load.advance();
        cluster.stop(node);
        load.advance();
        cluster.node(node).set_flag("--shards", node % 2 + 1);
        cluster.start(&[node]);
    }
    load.finish_and_check(&cluster);
}

#[test]
fn a_lone_survivor_serves_reads_acknowledges_nothing_and_stops_when_told() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 1, 3);
    cluster.produce("t", 0, ["kept"]);
    let survivor = cluster.settle("t")[0].leader_id;
    cluster.kill(&others(survivor));

    // It takes longer than a session, so the second write meets whatever the silence has led to.
    for timeout_ms in [4000, 500] {
        let request = ProduceRequest {
            timeout_ms,
            ..produce_request("t", -1, [(0, batch(["unsure"]))])
        };
        let outcome = appended(&cluster.client(survivor).call(&request))[0];
        assert!(outcome.is_err_and(ErrorCode::is_retriable), "{outcome:?}");
    }
    assert_eq!(cluster.client(survivor).values("t", 0), ["kept"]);
    let description = cluster.description();
    assert_eq!(description["controller_id"], Value::Null);
    assert_eq!(description["partitions"], 1);

    cluster.stop(survivor);
    cluster.start(&ALL);
    assert_eq!(cluster.agreed_values("t", 0)[0], "kept");
}

#[test]
fn a_new_leader_knows_the_batches_that_a_producer_repeats() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 1, 3);
    let id = cluster.any_client().producer_id();
    let send = |cluster: &Cluster, sequence: i32| {
        let batch = batch_with(
            Compression::None,
            idempotent(id, sequence),
            [sequence.to_string()],
        );
        cluster.at_leader("t", 0, |mut leader| {
            match leader.produce("t", 0, batch.clone()) {
                Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER) => Ok(None),
                outcome => outcome.map(Some),
            }
        })
    };
    assert_eq!(
        [0, 1].map(|sequence| send(&cluster, sequence)),
        [Some(0), Some(1)]
    );
    cluster.kill(&[cluster.settle("t")[0].leader_id]);
    assert_eq!(
        [0, 1, 3, 2].map(|sequence| send(&cluster, sequence)),
        [Some(0), Some(1), None, Some(2)]
    );
    assert_eq!(cluster.agreed_values("t", 0), ["0", "1", "2"]);
    assert_ne!(cluster.any_client().producer_id(), id);
}

#[test]
fn members_and_offsets_outlive_their_coordinator() {
    let mut cluster = Cluster::started(&[
        "group.consumer.max.session.timeout.ms=600000",
        "group.consumer.session.timeout.ms=600000",
    ]);
    cluster.create("t", 2, 3);
    cluster.commit("g", "t", 1);
    cluster.settle("__consumer_offsets");
    cluster.commit("g", "t", 7);
    let beat = |cluster: &Cluster, member_epoch: i32| {
        let is_joining = member_epoch == 0;
        let request = ConsumerGroupHeartbeatRequest {
            group_id: "g".into(),
            member_id: "member".into(),
            member_epoch,
            instance_id: None,
            rack_id: None,
            rebalance_timeout_ms: 600_000,
            subscribed_topic_names: is_joining.then(|| vec!["t".into()]),
            subscribed_topic_regex: None,
            server_assignor: None,
            topic_partitions: is_joining.then(Vec::new),
        };
        cluster.at_coordinator("g", |mut client| {
            let response = client.call(&request);
            unless_error(response.error_code, response.member_epoch)
        })
    };
    let (coordinator, epoch) = beat(&cluster, 0);
    cluster.kill(&[coordinator]);
    assert_eq!(cluster.committed("g", "t"), 7);
    assert!(epoch > 0 && beat(&cluster, epoch).1 >= epoch);
}

#[test]
fn three_thousand_partitions_fail_over_and_come_back() {
    let mut cluster = Cluster::new(&[]);
    for node in ALL {
        cluster.node(node).set_flag("--memory", "512MiB");
    }
    cluster.start(&ALL);
    cluster.create("wide", 3000, 3);
    let write_to_all = |cluster: &Cluster, value: &str| {
        let mut left: Vec<i32> = (0..3000).collect();
        let batch = batch_with(
            Compression::None,
            idempotent(cluster.any_client().producer_id(), 0),
            [value],
        );
        wait_until("every partition to take a write", || {
            let partitions = cluster.partitions("wide");
            for &node in &cluster.up {
                let led =
                    left.extract_if(.., |index| partitions[*index as usize].leader_id == node);
                let request = produce_request("wide", -1, led.map(|index| (index, batch.clone())));
                let topics = cluster.client(node).call(&request).responses;
                let results = topics.iter().flat_map(|topic| &topic.partition_responses);
                left.extend(
                    results
                        .filter(|result| !result.error_code.is_ok())
                        .map(|result| result.index),
                );
            }
            left.is_empty()
        });
    };
    write_to_all(&cluster, "before");
    cluster.kill(&[1]);
    write_to_all(&cluster, "after");
    cluster.start(&[1]);
    cluster.settle("wide");
    wait_until("node 1 to serve everything", || {
        let request = FetchRequest {
            rack_id: rack(1),
            ..fetch_request("wide", (0..3000).map(|index| (index, 0)))
        };
        let found = cluster
            .client(1)
            .call(&request)
            .responses
            .remove(0)
            .partitions;
        let is_whole =
            |data: &&PartitionData| records(data) == [(0, "before".into()), (1, "after".into())];
        found.iter().filter(is_whole).count() == 3000
    });
}

#[test]
fn the_load_generator_rides_through_a_kill_and_a_freeze() {
    let mut cluster = Cluster::started(&[]);
    cluster.create("t", 3, 3);
    let words = "bench --topic t --rate 500 --record-size 100 --keys 100 --duration 10m --timeout 24s --json";
    let mut command = cluster.command(words);
    let mut bench = Bench(Some(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    ));
    let mut move_on = |cluster: &Cluster| {
        let end = || cluster.at_leader("t", 0, |mut leader| leader.offset("t", 0, LATEST));
        let before = end();
        wait_until("the load to go on", || {
            std::thread::sleep(Duration::from_millis(50));
            end() > before + 50 || bench.0.as_mut().unwrap().try_wait().unwrap().is_some()
        });
    };
    move_on(&cluster);
    let victim = cluster.settle("t")[0].leader_id;
    cluster.kill(&[victim]);
    move_on(&cluster);
    cluster.start(&[victim]);
    cluster.freeze(cluster.settle("t")[0].leader_id);
    move_on(&cluster);

    let bench = bench.0.take().unwrap();
    let _ = rustix::process::kill_process(
        rustix::process::Pid::from_child(&bench),
        rustix::process::Signal::INT,
    );
    let report: Value =
        serde_json::from_str(&succeeded(bench.wait_with_output().unwrap())).unwrap();
    assert_eq!(
        (&report["lost"], &report["duplicated"]),
        (&0.into(), &0.into()),
        "{report}"
    );
}

/// Ends with a test that fails.
struct Bench(Option<std::process::Child>);

impl Drop for Bench {
    fn drop(&mut self) {
        if let Some(process) = &mut self.0 {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
