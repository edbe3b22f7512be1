//! What was acknowledged survives kill -9. Power cuts are tested on the simulated disk.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Compression;
use ringlane_protocol::messages::*;

use crate::load::Load;
use crate::support::*;

/// With this little memory, journals wrap around and checkpoints are frequent.
const CRAMPED: &[&str] = &["--shards", "2", "--memory", "48MiB"];
const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const GROUP_RESOURCE: i8 = 32;

fn timed_start(broker: &mut Broker) -> Duration {
    let began = Instant::now();
    broker.start();
    began.elapsed()
}

fn kill_while_starting(broker: &mut Broker, usual: Duration, random: &mut fastrand::Rng) {
    broker.spawn();
    sleep(usual.mul_f64(random.f64()));
    broker.kill();
}

#[test]
fn twenty_kills_under_load_lose_and_double_nothing() {
    let mut broker = Broker::new(CRAMPED);
    let mut start_time = timed_start(&mut broker);
    let (load, random) = (Load::start(&broker), &mut fastrand::Rng::with_seed(1));
    for round in 0..20 {
        load.advance(random.usize(20..400));
        broker.kill();
        for _ in 0..round % 3 {
            kill_while_starting(&mut broker, start_time, random);
        }
        start_time = timed_start(&mut broker);
    }
    load.advance(100);
    load.finish_and_check(&broker);
}

#[test]
fn the_number_of_shards_can_change_after_a_kill_or_a_stop() {
    let mut broker = Broker::new(CRAMPED);
    let mut start_time = timed_start(&mut broker);
    let (load, random) = (Load::start(&broker), &mut fastrand::Rng::with_seed(2));
    for (round, shards) in (0..).zip([1, 4, 3, 2, 5, 1]) {
        broker.client().commit("g", "load", 0, round);
        load.advance(200);
        match round % 3 {
            2 => broker.stop(),
            _ => broker.kill(),
        }
        // A change that was cut short may be followed by another.
        for cut_short in [shards, shards % 5 + 1] {
            broker.set_flag("--shards", cut_short);
            kill_while_starting(&mut broker, start_time, random);
        }
        broker.set_flag("--shards", shards);
        start_time = timed_start(&mut broker);
        assert_eq!(broker.client().committed("g", "load", 0), round);
    }
    load.advance(100);
    load.finish_and_check(&broker);
}

#[test]
fn a_kill_during_the_very_first_start_leaves_a_usable_directory() {
    let mut broker = Broker::new(CRAMPED);
    let start_time = timed_start(&mut broker);
    let random = &mut fastrand::Rng::with_seed(3);
    for _ in 0..10 {
        let mut broker = Broker::new(CRAMPED);
        kill_while_starting(&mut broker, start_time, random);
        broker.start();
        let mut client = broker.client();
        client.create_topic("t", 1, &[]);
        assert_eq!(client.produce("t", 0, batch(["a"])), Ok(0));
    }
}

#[test]
fn a_duplicate_is_recognised_after_a_kill_and_after_a_stop() {
    let mut broker = Broker::started(CRAMPED);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    let id = client.producer_id();
    for _ in 0..2 {
        for end in [Broker::kill, Broker::stop] {
            let mut client = broker.client();
            for sequence in 0..5 {
                let batch = batch_with(Compression::None, idempotent(id, sequence), ["a"]);
                assert_eq!(client.produce("t", 0, batch), Ok(sequence.into()));
            }
            assert_eq!(client.offset("t", 0, LATEST), Ok(5));
            end(&mut broker);
            broker.start();
        }
    }
}

#[test]
fn no_producer_id_is_handed_out_twice() {
    let mut broker = Broker::started(CRAMPED);
    let mut ids = BTreeSet::new();
    for count in [1, 1100, 1, 10] {
        // Connections are dealt to the shards in turn, and each shard has ids of its own.
        for mut client in [broker.client(), broker.client()] {
            for _ in 0..count {
                let id = client.producer_id();
                assert!(id >= 0 && ids.insert(id), "{id} again");
            }
        }
        broker.kill_and_start();
    }
}

fn setting(client: &mut Client, resource_type: i8, resource: &str, name: &str) -> String {
    let mut response = client.call(&DescribeConfigsRequest {
        resources: vec![DescribeConfigsResource {
            resource_type,
            resource_name: resource.into(),
            configuration_keys: Some(vec![name.into()]),
        }],
        ..Default::default()
    });
    response.results[0].configs.remove(0).value.unwrap()
}

#[test]
fn each_admin_change_survives_a_kill_right_after_it() {
    let mut broker = Broker::started(CRAMPED);
    let mut client = broker.client();
    let mut crash = || {
        broker.kill_and_start();
        broker.client()
    };

    client.create_topic("t", 2, &[("retention.bytes", "123456")]);
    client = crash();
    let created = client.topic("t");
    assert_eq!(created.partitions.len(), 2);
    let kept = setting(&mut client, TOPIC_RESOURCE, "t", "retention.bytes");
    assert_eq!(kept, "123456");

    client.call(&CreatePartitionsRequest {
        topics: vec![CreatePartitionsTopic {
            name: "t".into(),
            count: 5,
            assignments: None,
        }],
        timeout_ms: 30_000,
        validate_only: false,
    });
    client = crash();
    assert_eq!(client.produce("t", 4, batch(["old"])), Ok(0));

    for (resource_type, resource, name) in [
        (TOPIC_RESOURCE, "t", "max.message.bytes"),
        (BROKER_RESOURCE, "1", "fetch.max.bytes"),
        (GROUP_RESOURCE, "g", "consumer.session.timeout.ms"),
    ] {
        client.call(&IncrementalAlterConfigsRequest {
            resources: vec![IncrementalAlterConfigsResource {
                resource_type,
                resource_name: resource.into(),
                configs: vec![IncrementalAlterableConfig {
                    name: name.into(),
                    config_operation: 0,
                    value: Some("50000".into()),
                }],
            }],
            validate_only: false,
        });
        client = crash();
        assert_eq!(setting(&mut client, resource_type, resource, name), "50000");
    }

    client.call(&delete_topic_request("t"));
    client = crash();
    let gone = client.topic("t").error_code;
    assert_eq!(gone, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);

    client.create_topic("t", 5, &[]);
    client = crash();
    assert_ne!(client.topic("t").topic_id, created.topic_id);
    assert_eq!(client.offset("t", 4, LATEST), Ok(0));
}

#[test]
fn a_trim_survives_a_kill_right_after_it() {
    let mut broker = Broker::started(CRAMPED);
    let mut client = broker.client();
    client.create_topic("t", 1, &[("segment.bytes", "4096")]);
    for n in 0..20 {
        client.produce("t", 0, batch([[n; 1000]])).unwrap();
    }
    for start in [1, 13, 20] {
        client.call(&trim_request("t", 0, start));
        broker.kill_and_start();
        client = broker.client();
        assert_eq!(client.offset("t", 0, EARLIEST), Ok(start));
        let below = client.fetch("t", 0, start - 1).error_code;
        assert_eq!(below, ErrorCode::OFFSET_OUT_OF_RANGE);
        let kept: Vec<_> = (start..20)
            .map(|n| (n, vec![n as u8; 1000].into()))
            .collect();
        assert_eq!(client.read_from("t", 0, start), kept);
    }
    assert_eq!(client.produce("t", 0, batch(["next"])), Ok(20));
}

#[test]
fn offset_commits_and_deletions_survive_a_kill_right_after_them() {
    let mut broker = Broker::started(CRAMPED);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    let groups: Vec<_> = (0..20).map(|n| format!("group-{n}")).collect();
    for round in 0..3 {
        let offsets = || groups.iter().zip(100 * round..);
        offsets().for_each(|(group, offset)| client.commit(group, "t", 0, offset));
        broker.kill_and_start();
        client = broker.client();
        offsets().for_each(|(group, at)| assert_eq!(client.committed(group, "t", 0), at));
    }
    client.call(&DeleteGroupsRequest {
        groups_names: vec![groups[0].clone()],
    });
    broker.kill_and_start();
    assert_eq!(broker.client().committed(&groups[0], "t", 0), -1);
    assert_eq!(broker.client().committed(&groups[1], "t", 0), 201);
}

/// Repeats a request while its coordinator is loading.
fn settled<R: ringlane_protocol::Request>(
    client: &mut Client,
    request: &R,
    code: impl Fn(&R::Response) -> ErrorCode,
) -> R::Response {
    let response = eventually("the coordinator", || {
        Some(client.call(request)).filter(|response| !code(response).is_retriable())
    });
    assert_eq!(code(&response), ErrorCode::NONE);
    response
}

fn assert_may_commit(client: &mut Client, member_id: &str, generation: i32) {
    let request = OffsetCommitRequest {
        member_id: member_id.into(),
        generation_id_or_member_epoch: generation,
        ..commit_request("g", "t", 0, 5)
    };
    settled(client, &request, |r| r.topics[0].partitions[0].error_code);
}

#[test]
fn a_classic_member_carries_on_after_a_kill() {
    let mut broker = Broker::started(&["--set", "group.initial.rebalance.delay.ms=0"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    client.find_coordinator("g");
    let join = JoinGroupRequest {
        group_id: "g".into(),
        group_instance_id: Some("static".into()),
        session_timeout_ms: 300_000,
        rebalance_timeout_ms: 300_000,
        protocol_type: "test".into(),
        protocols: vec![JoinGroupRequestProtocol {
            name: "any".into(),
            ..Default::default()
        }],
        ..Default::default()
    };
    let joined = settled(&mut client, &join, |r| r.error_code);
    let mut sync = SyncGroupRequest {
        group_id: "g".into(),
        generation_id: joined.generation_id,
        member_id: joined.member_id.clone(),
        protocol_type: Some("test".into()),
        protocol_name: Some("any".into()),
        assignments: vec![SyncGroupRequestAssignment {
            member_id: joined.member_id.clone(),
            assignment: "all of it".into(),
        }],
        ..Default::default()
    };
    settled(&mut client, &sync, |r| r.error_code);

    broker.kill_and_start();
    let mut client = broker.client();
    let heartbeat = HeartbeatRequest {
        group_id: "g".into(),
        generation_id: joined.generation_id,
        member_id: joined.member_id.clone(),
        group_instance_id: None,
    };
    settled(&mut client, &heartbeat, |r| r.error_code);
    sync.assignments.clear();
    let synced = settled(&mut client, &sync, |r| r.error_code);
    assert_eq!(synced.assignment, "all of it");
    assert_may_commit(&mut client, &joined.member_id, joined.generation_id);
}

#[test]
fn a_consumer_protocol_member_carries_on_after_a_kill() {
    let mut broker = Broker::started(CRAMPED);
    let mut client = broker.client();
    client.create_topic("t", 3, &[]);
    client.find_coordinator("g");
    let mut heartbeat = ConsumerGroupHeartbeatRequest {
        group_id: "g".into(),
        member_id: "member".into(),
        rebalance_timeout_ms: 300_000,
        subscribed_topic_names: Some(vec!["t".into()]),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    };
    let assigned = eventually("an assignment", || {
        let response = settled(&mut client, &heartbeat, |r| r.error_code);
        heartbeat.member_epoch = response.member_epoch;
        let assignment = response.assignment;
        assignment.filter(|assigned| !assigned.topic_partitions.is_empty())
    });
    assert_eq!(assigned.topic_partitions[0].partitions, [0, 1, 2]);
    heartbeat.topic_partitions = Some(assigned.topic_partitions.clone());

    broker.kill_and_start();
    let mut client = broker.client();
    let response = settled(&mut client, &heartbeat, |r| r.error_code);
    assert_eq!(response.member_epoch, heartbeat.member_epoch);
    assert_eq!(response.assignment, Some(assigned));
    assert_may_commit(&mut client, "member", heartbeat.member_epoch);
}

#[test]
fn with_only_the_ring_features_of_linux_5_15_acknowledged_records_survive_kill_9() {
    let mut broker = Broker::new(CRAMPED);
    broker.variables = vec![("RINGLANE_IO_URING".into(), "5.15".into())];
    broker.spawn();
    assert!(!broker.wait_exit().success());
    assert!(broker.log().contains("auto or baseline"));

    broker.variables[0].1 = "baseline".into();
    broker.start();
    assert!(broker.log().contains("features=Baseline"));
    let load = Load::start(&broker);
    for _ in 0..3 {
        load.advance(100);
        broker.freeze();
        broker.thaw();
        load.advance(100);
        broker.kill_and_start();
    }
    load.finish_and_check(&broker);
}
