//! One budget: nothing is refused or starved while memory is free, and nothing takes the broker past it.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ringlane_common::security::acl::{Operation, Permission, Resource};
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request, encode_request};

use crate::support::*;

#[track_caller]
pub fn assert_within(broker: &Broker, memory_mib: u64) {
    let peak_mib = broker.peak_rss_bytes() >> 20;
    assert!(peak_mib <= memory_mib * 5 / 4, "{peak_mib} MiB");
}

/// The error of the last partition.
fn commit(client: &mut Client, group: &str, partitions: i32, metadata_bytes: usize) -> ErrorCode {
    let mut request = commit_request(group, "t", 0, 0);
    let offset = |partition_index| OffsetCommitRequestPartition {
        partition_index,
        committed_offset: 7,
        committed_metadata: Some("m".repeat(metadata_bytes)),
        ..Default::default()
    };
    request.topics[0].partitions = (0..partitions).map(offset).collect();
    let mut response = client.call(&request);
    response.topics[0].partitions.pop().unwrap().error_code
}

fn with_coordinators(flags: &[&str], partitions: i32) -> (Broker, Client) {
    let broker = Broker::started(flags);
    let mut client = broker.client();
    client.create_topic("t", partitions, &[]);
    (0..64).for_each(|group| client.commit(&format!("warm-{group}"), "t", 0, 1));
    (broker, client)
}

#[test]
fn one_group_can_use_more_than_its_shards_share() {
    let (_broker, mut client) = with_coordinators(&["--shards=16", "--memory=128MiB"], 1000);
    assert_eq!(commit(&mut client, "large", 1000, 2000), ErrorCode::NONE);
    assert_eq!(client.committed("large", "t", 999), 7);
}

#[test]
fn abandoned_groups_take_little_memory() {
    let (broker, mut client) = with_coordinators(&["--shards=2", "--memory=128MiB"], 100);
    for group in 0..800 {
        assert_eq!(
            commit(&mut client, &group.to_string(), 100, 0),
            ErrorCode::NONE
        );
    }
    let held = broker.metrics().sum_with("ringlane_memory_bytes", "groups");
    assert!((800.0 * 2400.0..800.0 * 6000.0).contains(&held), "{held}");
}

#[test]
fn groups_that_fill_their_memory_get_a_retriable_error_and_the_pool_is_named() {
    let (broker, mut client) = with_coordinators(&["--shards=2", "--memory=128MiB"], 100);
    let mut errors = (0..1000).map(|group| commit(&mut client, &group.to_string(), 100, 4000));
    let (count, error) = (0..)
        .zip(&mut errors)
        .find(|(_, it)| it.is_error())
        .unwrap();
    assert!(count > 75 && error.is_retriable(), "{error} after {count}");
    assert!(broker.log().contains("pool=\"groups\""));
    let shortages = "ringlane_memory_shortages_total";
    assert_eq!(broker.metrics().sum_with(shortages, "groups"), 1.0);
    assert_eq!(commit(&mut client, "0", 100, 4000), ErrorCode::NONE);
    client.produce("t", 0, batch([vec![0; 900_000]])).unwrap();

    // All their offsets in one response would double what the groups take.
    let of = |group: i32| OffsetFetchRequestGroup {
        group_id: group.to_string(),
        topics: None,
        ..Default::default()
    };
    let mut request = OffsetFetchRequest {
        groups: (0..count).map(of).collect(),
        ..Default::default()
    };
    while !request.groups.is_empty() {
        let answers = client.call(&request).groups.into_iter();
        let (told, rest): (Vec<_>, Vec<_>) = answers.partition(|it| it.error_code.is_ok());
        assert!(!told.is_empty() && rest.iter().all(|it| it.error_code.is_retriable()));
        assert!(told.iter().all(|it| it.topics[0].partitions.len() == 100));
        (request.groups).retain(|it| rest.iter().any(|other| other.group_id == it.group_id));
    }
    assert_within(&broker, 128);
}

#[test]
fn idle_consumers_are_not_answered_early_and_hold_up_no_producer() {
    const CONSUMERS: usize = 150;
    let broker = Broker::started(&["--shards=2", "--memory=256MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 500, &[]);
    client.create_topic("other", 1, &[]);
    let poll = FetchRequest {
        max_wait_ms: 600_000,
        min_bytes: 1,
        ..fetch_request("t", (0..500).map(|partition| (partition, 0)))
    };
    let mut consumers: Vec<_> = (0..CONSUMERS).map(|_| broker.client()).collect();
    consumers
        .iter_mut()
        .for_each(|it| _ = it.send(&poll).unwrap());
    let fetches = |metric| {
        broker
            .metrics()
            .try_sum_with(metric, "Fetch")
            .unwrap_or(0.0)
    };
    wait_until("every poll", || {
        fetches("ringlane_requests_total") == CONSUMERS as f64
    });
    client.produce("other", 0, batch(["v"])).unwrap();
    thread::sleep(Duration::from_millis(1500));
    assert_eq!(fetches("ringlane_request_seconds_count"), 0.0);
}

/// The uploads would fill every pool for frames, and none ends before the test does.
#[test]
fn slow_uploads_hold_up_nobody() {
    let broker = Broker::started(&["--shards=2", "--memory=128MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 2, &[]);
    let upload = produce_request("t", -1, [(1, batch([vec![0; 1_000_000]]))]);
    let upload = encode_request(1, "slow", usual_version::<ProduceRequest>(), &upload).to_vec();
    let mut uploaders: Vec<_> = (0..120).map(|_| broker.client().stream).collect();
    uploaders
        .iter()
        .for_each(|it| it.set_nonblocking(true).unwrap());
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut sent, began) = (vec![0; uploaders.len()], Instant::now());
            while !is_done.load(Ordering::Relaxed) && began.elapsed() < TIMEOUT {
                let due =
                    (40_000 + 25 * began.elapsed().as_millis() as usize).min(upload.len() - 1);
                for (uploader, sent) in uploaders.iter_mut().zip(&mut sent) {
                    *sent += uploader.write(&upload[*sent..due]).unwrap_or(0);
                }
                thread::sleep(Duration::from_millis(50));
            }
        });
        wait_until("the uploads to wait for memory", || {
            broker.metrics().sum("ringlane_memory_shortages_total") > 0.0
        });
        for offset in 0..10 {
            assert_eq!(
                client.produce("t", 0, batch([vec![0; 1_000_000]])),
                Ok(offset)
            );
        }
        assert_eq!(client.offset("t", 1, LATEST), Ok(0));
        is_done.store(true, Ordering::Relaxed);
    });
    assert_within(&broker, 128);
}

/// Slow uploads fill their own pool, and others stop when nearly half sent, which would fill the pool for fast ones.
#[test]
fn uploads_that_stop_while_they_wait_among_the_slow_are_disconnected() {
    let broker = Broker::started(&["--shards=1", "--memory=64MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    let upload = produce_request("t", -1, [(0, batch([vec![0; 1_000_000]]))]);
    let upload = encode_request(1, "slow", usual_version::<ProduceRequest>(), &upload).to_vec();
    let start = |count, bytes| -> Vec<_> {
        let start_one = |_| {
            let mut stream = broker.client().stream;
            stream.set_nonblocking(true).unwrap();
            let sent = stream.write(&upload[..bytes]).unwrap();
            (stream, sent)
        };
        (0..count).map(start_one).collect()
    };
    let held = |pool| broker.metrics().sum_with("ringlane_memory_bytes", pool);
    let (mut slow, is_done) = (start(16, 20_000), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let began = Instant::now();
            while !is_done.load(Ordering::Relaxed) && began.elapsed() < TIMEOUT {
                for (stream, sent) in &mut slow {
                    let due = (*sent + 1200).min(upload.len() - 1);
                    *sent += stream.write(&upload[*sent..due]).unwrap_or(0);
                }
                thread::sleep(Duration::from_millis(50));
            }
        });
        wait_until("the slow uploads to move", || held("slow_frames") > 15e6);
        let _stopped = start(50, 450_000);
        wait_until("a disconnection", || {
            broker.log().contains("it stopped after 449")
        });
        let produced = client.produce("t", 0, batch([vec![0; 1_000_000]]));
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(produced, Ok(0));
    });
}

#[test]
fn small_batches_that_inflate_hugely_are_compacted_and_searched_within_memory() {
    let flags = [
        "--shards=4",
        "--memory=128MiB",
        "--set=log.cleaner.backoff.ms=100",
    ];
    let broker = Broker::started(&flags);
    let settings = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "100"),
    ];
    broker.client().create_topic("t", 4, &settings);
    let of = |codec, bytes| {
        let mut builder = BatchBuilder::new(codec);
        builder.push(1, Some(b"k"), Some(&vec![0; bytes]), &[]);
        builder.push(2, Some(b"j"), Some(b"v"), &[]);
        builder.finish(Producer::NONE)
    };
    let batches = [
        of(Compression::Zstd, 60 << 20),
        of(Compression::Lz4, 60 << 20),
    ];
    thread::scope(|scope| {
        for partition in 0..4 {
            let (mut client, batches) = (broker.client(), &batches);
            scope.spawn(move || {
                for batch in batches {
                    client.produce("t", partition, batch.clone()).unwrap();
                }
                wait_until("compaction", || client.offset("t", partition, 2) == Ok(3));
            });
        }
    });
    assert_within(&broker, 128);
}

fn ask_at_once<R: Request + Sync>(
    broker: &Broker,
    count: usize,
    request: &R,
    check: impl Fn(R::Response) + Sync,
) {
    let clients: Vec<_> = (0..count).map(|_| broker.client()).collect();
    thread::scope(|scope| {
        for mut client in clients {
            let check = &check;
            scope.spawn(move || check(client.call(request)));
        }
    });
}

#[test]
fn many_callers_list_all_transactions_and_settings_within_memory() {
    let broker = Broker::started(&["--shards=2", "--memory=128MiB"]);
    broker.client().create_topic("t", 2, &[]);
    crate::transactions::open(&mut broker.client(), "first", "v");
    thread::scope(|scope| {
        for thread in 0..20 {
            let mut client = broker.client();
            scope.spawn(move || {
                for number in 0..100 {
                    let request = InitProducerIdRequest {
                        transactional_id: Some(format!("{thread}-{number:01000}")),
                        transaction_timeout_ms: 1000,
                        ..Default::default()
                    };
                    wait_until("an id", || client.call(&request).error_code.is_ok());
                }
            });
        }
    });
    ask_at_once(&broker, 100, &ListTransactionsRequest::default(), |it| {
        assert_eq!(it.transaction_states.len(), 2001)
    });
    let topic = DescribeConfigsResource {
        resource_type: 2,
        resource_name: "t".into(),
        configuration_keys: None,
    };
    let request = DescribeConfigsRequest {
        resources: vec![topic; 2000],
        ..Default::default()
    };
    ask_at_once(&broker, 4, &request, |it| {
        assert!(it.results.iter().all(|it| it.error_code.is_ok()))
    });
    assert_within(&broker, 128);
}

#[test]
fn acls_are_refused_before_they_outgrow_memory() {
    let broker = Broker::started(&[
        "--shards=1",
        "--memory=128MiB",
        "--set=authorizer.enable=true",
        "--set=super.users=User:ANONYMOUS",
    ]);
    let mut client = broker.client();
    let long = |number: usize| format!("{number:01000}");
    let refusal = (0..100).find_map(|round| {
        let numbers = round * 200..(round + 1) * 200;
        let of = |it| {
            acl(
                Permission::Allow,
                &long(it),
                Operation::Read,
                Resource::Topic,
                &long(it),
            )
        };
        let creations = numbers.map(of).collect();
        let results = client.call(&CreateAclsRequest { creations }).results;
        results.into_iter().find_map(|it| it.error_message)
    });
    assert!(refusal.unwrap().contains("--memory"));
    assert!(
        broker
            .metrics()
            .sum_with("ringlane_memory_bytes", "metadata")
            > 12e6
    );
    assert_within(&broker, 128);
}

#[test]
fn with_little_memory_the_default_is_fewer_shards() {
    let mut broker = Broker::new(&["--memory=48MiB"]);
    broker.flags.retain(|flag| !flag.starts_with("--shards"));
    broker.start();
    // The line is written after the admin port says that the node is ready.
    wait_until("the number of shards in the log", || {
        broker.log().contains("shards=")
    });
    assert!(broker.log().contains("shards=1 "), "{}", broker.log());
}
