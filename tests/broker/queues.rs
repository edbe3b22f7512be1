//! Share groups on the wire, and what Ringlane's queues do beyond Kafka's.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use crate::support::*;
use crate::worker::*;

const DEAD_LETTERS: [(&str, &str); 2] = [
    ("errors.deadletterqueue.topic.name", "dlq.jobs"),
    ("errors.deadletterqueue.copy.record.enable", "true"),
];
const TAKES_LETTERS: [(&str, &str); 1] = [("errors.deadletterqueue.group.enable", "true")];

/// With the topic `jobs`, which the group `g` reads from its start.
fn queue(flags: &[&str], partitions: i32, settings: &[(&str, &str)]) -> Broker {
    let broker = Broker::started(&[&["--shards=2"], flags].concat());
    let mut client = broker.client();
    client.create_topic("jobs", partitions, &[]);
    let settings = [&[("share.auto.offset.reset", "earliest")], settings].concat();
    client.set_group("g", &settings).unwrap();
    broker
}

fn worker(broker: &Broker) -> Worker {
    Worker::join(broker.client(), "g", "jobs")
}

fn add(broker: &Broker, values: &[&str]) {
    broker.client().produce("jobs", 0, batch(values)).unwrap();
}

fn keyed(keys: impl IntoIterator<Item = u32>, value_bytes: usize) -> Bytes {
    let mut builder = BatchBuilder::new(Compression::Zstd);
    for key in keys {
        builder.push(
            0,
            Some(&key.to_be_bytes()),
            Some(&vec![key as u8; value_bytes]),
            &[],
        );
    }
    builder.finish(Producer::NONE)
}

fn until_metric(broker: &Broker, name: &str, value: f64) {
    let name = format!("ringlane_queue_{name}");
    wait_until(&name, || {
        broker.metrics().try_sum_with(&name, "") == Some(value)
    });
}

#[test]
fn a_session_follows_its_epochs_across_connections_and_ends_with_the_last() {
    let broker = queue(&["--set=group.share.max.share.sessions=2"], 1, &[]);
    add(&broker, &["a", "b"]);
    let mut first = worker(&broker);
    first.epoch = 1;
    assert_eq!(
        first.try_fetch().unwrap(),
        Err(ErrorCode::SHARE_SESSION_NOT_FOUND)
    );
    first.epoch = 0;
    assert_eq!(first.take(), [(0, 1), (1, 1)]);
    first.epoch += 1;
    assert_eq!(
        first.try_fetch().unwrap(),
        Err(ErrorCode::INVALID_SHARE_SESSION_EPOCH)
    );
    first.epoch -= 2;
    // Connections take turns among the shards.
    for _ in 0..3 {
        let earlier = std::mem::replace(&mut first.client, broker.client());
        assert_eq!(first.fetch(), []);
        drop(earlier);
    }
    let mut second = worker(&broker);
    assert_eq!(second.fetch(), []);
    assert_eq!(
        worker(&broker).try_fetch().unwrap(),
        Err(ErrorCode::SHARE_SESSION_LIMIT_REACHED)
    );
    assert_eq!(
        second.try_acknowledge(0, &[(0, ACCEPT)]).unwrap(),
        ErrorCode::INVALID_RECORD_STATE
    );
    assert_eq!(
        first.try_acknowledge(0, &[(0, 9)]).unwrap(),
        ErrorCode::INVALID_REQUEST
    );
    first.acknowledge(&[(0, ACCEPT)]);
    drop(first);
    assert_eq!(second.take(), [(1, 2)]);
}

#[test]
fn a_fetch_that_waits_on_several_shards_is_woken_and_keeps_its_limit() {
    let broker = queue(&[], 4, &[]);
    let mut worker = worker(&broker);
    assert_eq!(worker.fetch(), []);
    (worker.request.max_wait_ms, worker.request.max_records) = (50_000, 3);
    let mut seen = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| worker.fetch());
        let everywhere = (0..4).map(|partition| (partition, batch(["a", "b"])));
        broker
            .client()
            .call(&produce_request("jobs", -1, everywhere));
        waiting.join().unwrap()
    });
    assert!((1..=3).contains(&seen.len()));
    while seen.len() < 8 {
        let more = worker.fetch();
        assert!((1..=3).contains(&more.len()));
        seen.extend(more);
    }
    assert!(seen.iter().all(|job| job.delivery == 1));
}

#[test]
fn a_retry_delay_and_the_counts_outlast_kill_9() {
    let delay = [
        ("share.release.backoff.mode", "fixed"),
        ("share.release.backoff.ms", "3000"),
    ];
    let mut broker = queue(&[], 1, &delay);
    add(&broker, &["retried", "done", "held", "rejected"]);
    let mut before = worker(&broker);
    before.take();
    let released = Instant::now();
    before.acknowledge(&[(0, RELEASE), (1, ACCEPT), (3, REJECT)]);
    until_metric(&broker, "in_flight", 1.0);
    broker.kill_and_start();
    // No consumer has come back yet.
    for (name, value) in [
        ("depth", 2.0),
        ("retrying", 1.0),
        ("in_flight", 0.0),
        ("dead", 1.0),
    ] {
        until_metric(&broker, name, value);
    }
    let (mut after, mut seen) = (worker(&broker), Vec::new());
    while !seen.contains(&(0, 2)) {
        seen.extend(after.take());
    }
    assert!(released.elapsed() >= Duration::from_millis(2990));
    seen.sort();
    assert_eq!(seen, [(0, 2), (2, 1)]);
}

#[test]
fn a_record_waits_for_its_dead_letter_topic_through_kill_9_and_holds_its_key() {
    let mut broker = queue(
        &[],
        1,
        &[&DEAD_LETTERS[..], &[("share.ordering", "key")]].concat(),
    );
    broker
        .client()
        .produce("jobs", 0, keyed([7, 7, 8], 5000))
        .unwrap();
    let mut before = worker(&broker);
    assert_eq!(before.take(), [(0, 1), (2, 1)]);
    before.acknowledge(&[(0, REJECT), (2, ACCEPT)]);
    broker.kill_and_start();
    until_metric(&broker, "dead_letters_waiting", 1.0);
    wait_until("the reason", || broker.log().contains("it does not exist"));
    let mut after = worker(&broker);
    assert_eq!(after.fetch(), []);
    let too_small = [&TAKES_LETTERS[..], &[("max.message.bytes", "1000")]].concat();
    broker.client().create_topic("dlq.jobs", 1, &too_small);
    assert_eq!(after.take(), [(1, 1)]);
    assert_eq!(broker.client().values("dlq.jobs", 0), [vec![7; 5000]]);
    until_metric(&broker, "dead_letters_waiting", 0.0);
}

#[test]
fn the_dead_letter_topic_is_created_if_the_broker_may() {
    let flag = "--set=errors.deadletterqueue.auto.create.topics.enable=true";
    let broker = queue(&[flag], 1, &DEAD_LETTERS);
    add(&broker, &["deleted", "kept"]);
    let mut worker = worker(&broker);
    worker.take();
    broker.client().call(&trim_request("jobs", 0, 1));
    worker.acknowledge(&[(0, REJECT), (1, REJECT)]);
    until_metric(&broker, "dead", 2.0);
    assert_eq!(broker.client().values("dlq.jobs", 0), ["", "kept"]);
}

#[test]
fn bad_settings_are_refused_with_the_reason() {
    let broker = queue(&[], 1, &[]);
    let mut client = broker.client();
    client.create_topic("dlq.jobs", 1, &TAKES_LETTERS);
    Worker::join(broker.client(), "reader", "dlq.jobs");
    let name = DEAD_LETTERS[0].0;
    let shrinking = [
        ("share.release.backoff.mode", "exponential"),
        ("share.release.backoff.max.ms", "10"),
    ];
    for (group, settings, reason) in [
        ("g", &[(name, "__consumer_offsets")][..], "__"),
        ("g", &[(name, "failures")], "dlq."),
        ("g", &[(name, "dlq.a b")], "dlq.a b"),
        ("reader", &[(name, "dlq.jobs")], "come back"),
        ("g", &[("share.ordering", "yes")], "none or key"),
        (
            "g",
            &[("share.auto.offset.reset", "by_duration:1h")],
            "PnDTnHnMn.nS",
        ),
        ("g", &shrinking, "share.release.backoff.ms"),
    ] {
        let refusal = client.set_group(group, settings).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
    client.set_group("g", &DEAD_LETTERS).unwrap();
    let refusal = client.share_heartbeat("g", "member", 0, "dlq.jobs");
    assert!(refusal.error_message.unwrap().contains("come back"));
}

#[test]
fn a_stuck_key_hides_what_lies_past_the_look_ahead_until_it_moves() {
    let settings = [
        ("share.ordering", "key"),
        ("share.partition.max.look.ahead", "100"),
    ];
    let broker = queue(&[], 1, &settings);
    let keys = [1; 100].into_iter().chain([2]);
    broker.client().produce("jobs", 0, keyed(keys, 1)).unwrap();
    let mut worker = worker(&broker);
    assert_eq!(worker.take(), [(0, 1)]);
    assert_eq!(worker.fetch(), []);
    worker.acknowledge(&[(0, ACCEPT)]);
    assert_eq!(worker.take(), [(1, 1), (100, 1)]);
}

#[test]
fn records_that_inflate_hugely_are_ordered_by_key_within_memory() {
    let broker = queue(&["--memory=64MiB"], 1, &[("share.ordering", "key")]);
    let mut client = broker.client();
    client.produce("jobs", 0, keyed([1], 60 << 20)).unwrap();
    client.produce("jobs", 0, keyed([1, 2], 10)).unwrap();
    let (mut worker, mut offsets) = (worker(&broker), Vec::new());
    wait_until("a record of each key", || {
        offsets.extend(worker.fetch().iter().map(|job| job.offset));
        offsets.len() >= 2
    });
    assert_eq!(offsets, [0, 2]);
    crate::memory::assert_within(&broker, 64);
}

/// Each fetch gathers large records from both shards, and together they need far more memory than there is.
#[test]
fn many_groups_read_large_records_with_little_memory() {
    // From 64 MiB up, state stops growing at a resident size that a debug build's own code nearly reaches.
    let broker = queue(&["--memory=63MiB"], 20, &[]);
    let mut client = broker.client();
    for partition in 0..20 {
        client
            .produce("jobs", partition, batch([vec![0; 800_000]]))
            .unwrap();
    }
    let join = |group: i32| {
        let (group, from_start) = (group.to_string(), [("share.auto.offset.reset", "earliest")]);
        client.set_group(&group, &from_start).unwrap();
        Worker::join(broker.client(), &group, "jobs")
    };
    let workers: Vec<_> = (0..40).map(join).collect();
    std::thread::scope(|scope| {
        for mut worker in workers {
            scope.spawn(move || {
                let mut count = 0;
                wait_until("every record", || {
                    count += worker.fetch().len();
                    count >= 20
                });
            });
        }
    });
}

#[test]
fn key_order_holds_when_the_records_do_not_fit_in_memory() {
    let broker = queue(&["--memory=16MiB"], 1, &[("share.ordering", "key")]);
    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), BTreeMap::<_, Vec<i64>>::new());
    for first in (0..2000).step_by(50) {
        let keys: Vec<u32> = (0..50).map(|_| random.u32(..40)).collect();
        for (offset, key) in (first..).zip(&keys) {
            expected
                .entry(key.to_be_bytes().to_vec())
                .or_default()
                .push(offset);
        }
        broker
            .client()
            .produce("jobs", 0, keyed(keys, 4000))
            .unwrap();
    }
    let (mut worker, mut seen) = (worker(&broker), BTreeMap::<_, Vec<i64>>::new());
    while seen.values().map(Vec::len).sum::<usize>() < 2000 {
        let jobs = worker.fetch();
        for job in &jobs {
            let key = job.key.clone().unwrap();
            assert_eq!(job.value, vec![key[3]; 4000]);
            seen.entry(key.to_vec()).or_default().push(job.offset);
        }
        worker.acknowledge(&Vec::from_iter(jobs.iter().map(|job| (job.offset, ACCEPT))));
        let held = broker.metrics().sum_with("ringlane_memory_bytes", "queues");
        assert!(held < 1_500_000.0, "{held}");
    }
    assert_eq!(seen, expected);
}

#[test]
fn a_groups_name_stays_text_in_the_metrics() {
    let (broker, group) = (queue(&[], 1, &[]), "a\"} 1\nb\\");
    Worker::join(broker.client(), group, "jobs").fetch();
    add(&broker, &["a"]);
    assert_eq!(
        broker
            .metrics()
            .sum_with("ringlane_queue_depth", r#"group="a\"} 1\nb\\""#),
        1.0
    );
}

#[test]
fn clients_cannot_make_the_nodes_own_requests() {
    let broker = queue(&[], 1, &[]);
    let mut client = broker.client();
    client.send(&WriteShareStateRequest::default()).unwrap();
    client.assert_closed();
}

#[test]
fn the_commands_work_a_queue_and_send_its_dead_letters_back() {
    for copies in ["true", "false"] {
        let broker = Broker::started(&["--shards=2"]);
        let run = |words: &str, input: &str| {
            let mut command = clean_command(BINARY);
            command
                .args(words.split(' '))
                .arg(format!("--bootstrap={}", broker.port));
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            child
                .stdin
                .take()
                .unwrap()
                .write_all(input.as_bytes())
                .unwrap();
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success(), "{words}");
            String::from_utf8(output.stdout).unwrap()
        };
        let counts = || {
            let group: Value = serde_json::from_str(&run("group describe g --json", "")).unwrap();
            json!([
                group["depth"],
                group["in_flight"],
                group["retrying"],
                group["dead"]
            ])
        };
        run(
            "topic create dlq.jobs --set errors.deadletterqueue.group.enable=true",
            "",
        );
        let letters = "errors.deadletterqueue";
        run(
            &format!(
                "group alter g --set {letters}.topic.name=dlq.jobs --set {letters}.copy.record.enable={copies}"
            ),
            "",
        );
        run("produce jobs -K:", "a:1\nb:2\nc:3\nd:4\n");
        assert_eq!(run("consume jobs --share-group g -n 1", ""), "1\n");
        assert_eq!(
            run("consume jobs --share-group g -n 1 --acknowledge reject", ""),
            "2\n"
        );
        assert_eq!(
            run(
                "consume jobs --share-group g -n 1 --acknowledge release",
                ""
            ),
            "3\n"
        );
        wait_until("the counts", || counts() == json!([2, 0, 1, 1]));
        assert!(run("group describe g", "").contains("RETRYING"));
        assert!(run("group list", "").contains("share"));
        assert_eq!(
            run("group redrive g --dry-run", ""),
            "Would send back 1 dead letter\n"
        );
        assert_eq!(run("group redrive g", ""), "Sent back 1 dead letter\n");
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&run("group redrive g --json", "")).unwrap(),
            json!({ "group": "g", "topic": "dlq.jobs", "sent": 0, "passed_over": 0 })
        );
        assert_eq!(
            run("consume jobs --share-group g -e -K: --headers", ""),
            "\tc:3\n\td:4\n\tb:2\n"
        );
        run("group reset g --to 3", "");
        assert_eq!(counts(), json!([2, 0, 0, 0]));
        assert_eq!(run("consume jobs --share-group g -e", ""), "4\n2\n");
        run("group delete g", "");
        assert_eq!(run("consume jobs --share-group g -n 1", ""), "1\n");

        // A record that fits only compressed goes back, and a letter whose topic is gone stops no other.
        run(
            &format!(
                "group alter h --set {letters}.topic.name=dlq.jobs --set {letters}.copy.record.enable={copies}"
            ),
            "",
        );
        let large = "x".repeat(3 << 20) + "\n";
        for (topic, value) in [("gone", "1\n"), ("large", &large)] {
            run(&format!("produce {topic} -z zstd"), value);
            run(
                &format!("consume {topic} --share-group h -n 1 --acknowledge reject"),
                "",
            );
        }
        wait_until("the letters", || {
            run("group redrive h --dry-run", "") == "Would send back 2 dead letters\n"
        });
        run("topic delete gone", "");
        assert_eq!(run("group redrive h", ""), "Sent back 1 dead letter\n");
        assert!(run("consume large --share-group h -n 1", "") == large);
    }
}

#[test]
fn depth_leaves_out_deleted_records_that_wait_for_a_retry() {
    let backoff = [
        ("share.release.backoff.mode", "fixed"),
        ("share.release.backoff.ms", "300000"),
    ];
    let broker = queue(&[], 1, &backoff);
    add(&broker, &["a", "b", "c"]);
    let mut worker = worker(&broker);
    assert_eq!(worker.take().len(), 3);
    worker.acknowledge(&[(0, RELEASE), (1, RELEASE), (2, RELEASE)]);
    broker.client().call(&trim_request("jobs", 0, 2));
    assert_eq!(broker.metrics().sum("ringlane_queue_depth"), 1.0);
}

#[test]
fn a_fetch_for_no_bytes_acquires_no_record() {
    let broker = queue(&[], 1, &[]);
    add(&broker, &["a"]);
    let mut worker = worker(&broker);
    let usual = std::mem::take(&mut worker.request.max_bytes);
    assert_eq!(worker.fetch(), []);
    worker.request.max_bytes = usual;
    assert_eq!(worker.take(), [(0, 1)]);
}
