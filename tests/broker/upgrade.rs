//! A data directory of each released format, with every kind of state, must open whole.

use std::path::Path;

use ringlane_common::security::acl::{Operation, Permission, Resource};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer, batches};
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;
use crate::transactions::{end, open, stable};
use crate::worker::{ACCEPT, REJECT, RELEASE, Worker};

/// With these, records, tombstones, offsets and producers do not expire, however much later the test runs.
const FLAGS: [&str; 10] = [
    "--shards=2",
    "--memory=16MiB",
    "--set=log.retention.ms=-1",
    "--set=log.cleaner.backoff.ms=50",
    "--set=log.cleaner.delete.retention.ms=9000000000000",
    "--set=offsets.retention.minutes=2000000000",
    "--set=producer.id.expiration.check.interval.ms=2147483647",
    "--set=offsets.topic.num.partitions=2",
    "--set=transaction.state.log.num.partitions=2",
    "--set=group.initial.rebalance.delay.ms=0",
];
const BATCHES: usize = 60;

fn value(number: usize) -> Vec<u8> {
    vec![number as u8; 30_000]
}

fn stored_format(broker: &Broker) -> Value {
    let text = std::fs::read(broker.data_dir.join("manifest.json")).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()["format"].take()
}

fn tar(verb: &str, archive: &Path, broker: &Broker) {
    let mut command = clean_command("tar");
    command
        .args([
            verb,
            "--gzip",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
            "--file",
        ])
        .arg(archive);
    command
        .arg("--directory")
        .arg(broker.home.path())
        .arg("data");
    assert!(command.status().unwrap().success());
}

/// `cargo test --test broker make_a_directory -- --ignored`, once for each new format. Old ones stay as they are.
#[test]
#[ignore = "it writes into the source tree"]
fn make_a_directory_of_this_format() {
    let mut broker = Broker::started(&FLAGS);
    let (client, session) = (&mut broker.client(), Session::at(&broker.port));
    client.create_topic("long", 1, &[("segment.bytes", "500000")]);
    client.create_topic(
        "table",
        1,
        &[
            ("cleanup.policy", "compact"),
            ("max.compaction.lag.ms", "1"),
        ],
    );
    client.create_topic("t", 2, &[]);
    for topic in ["codecs", "deleted"] {
        client.create_topic(topic, 1, &[]);
    }
    for (key, value) in [
        ("a", Some("old")),
        ("b", Some("gone")),
        ("a", Some("new")),
        ("b", None),
    ] {
        let mut builder = BatchBuilder::default();
        builder.push(1, Some(key.as_bytes()), value.map(str::as_bytes), &[]);
        client
            .produce("table", 0, builder.finish(Producer::NONE))
            .unwrap();
    }
    wait_until("compaction", || client.read_from("table", 0, 0).len() == 2);
    let [aborted, committed, _] = ["a", "c", "u"].map(|id| open(client, id, id));
    end(client, "a", aborted, false);
    end(client, "c", committed, true);
    // More than the journal holds, so that all the above is in a checkpoint.
    (0..BATCHES).for_each(|number| _ = client.produce("long", 0, batch([value(number)])).unwrap());
    client.call(&trim_request("long", 0, 20));
    let producer = client.producer_id();
    for (sequence, codec) in (0..).zip(Compression::ALL) {
        client
            .produce(
                "codecs",
                0,
                batch_with(codec, idempotent(producer, sequence), [codec.name()]),
            )
            .unwrap();
    }
    client.call(&delete_topic_request("deleted"));
    session.run("consume codecs --group=classic --max-records=2");
    client.call(&ConsumerGroupHeartbeatRequest {
        group_id: "modern".into(),
        member_id: "member".into(),
        rebalance_timeout_ms: 1000,
        subscribed_topic_names: Some(vec!["long".into()]),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    });
    client
        .set_group("queue", &[("share.auto.offset.reset", "earliest")])
        .unwrap();
    let mut worker = Worker::join(broker.client(), "queue", "codecs");
    assert_eq!(worker.take().len(), 5);
    worker.acknowledge(&[
        (0, ACCEPT),
        (1, RELEASE),
        (2, REJECT),
        (3, ACCEPT),
        (4, ACCEPT),
    ]);
    client.create_user("ann");
    client
        .set_quota(Some("ann"), "producer_byte_rate", Some(1e6))
        .unwrap();
    broker.stop();
    broker.flags.extend([
        "--set=authorizer.enable=true".into(),
        "--set=super.users=User:ANONYMOUS".into(),
    ]);
    broker.start();
    broker.client().create_acls([acl(
        Permission::Allow,
        "ann",
        Operation::Read,
        Resource::Topic,
        "codecs",
    )]);
    broker.kill();
    let archive = format!(
        "{}/tests/released/format-{}.tar.gz",
        env!("CARGO_MANIFEST_DIR"),
        stored_format(&broker)
    );
    tar("--create", Path::new(&archive), &broker);
}

#[test]
fn format_1_opens_whole() {
    let mut broker = Broker::new(&FLAGS);
    tar(
        "--extract",
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/format-1.tar.gz"),
        &broker,
    );
    assert!(
        clean_command(BINARY)
            .arg("inspect")
            .arg("--data-dir")
            .arg(&broker.data_dir)
            .output()
            .unwrap()
            .status
            .success()
    );
    broker.flags.extend([
        "--set=authorizer.enable=true".into(),
        "--set=super.users=User:ANONYMOUS".into(),
    ]);
    let sasl = broker.listen("sasl_plaintext");
    broker.start();
    let (client, session) = (&mut broker.client(), Session::at(&broker.port));

    assert_eq!(stored_format(&broker), 2);
    assert_eq!(
        broker.metrics().sum("ringlane_cluster_version"),
        2.0 * 2.0,
        "on each of two shards"
    );
    assert!(
        session
            .run("cluster describe --json")
            .contains(r#""cluster_version":2"#)
    );

    assert_eq!(client.offset("long", 0, EARLIEST), Ok(20));
    assert!(
        client
            .read_from("long", 0, 20)
            .into_iter()
            .eq((20..BATCHES).map(|at| (at as i64, value(at).into())))
    );
    assert!(session.run("topic describe long").contains("500000"));
    assert_eq!(
        client.read_from("table", 0, 0),
        [(2, "new".into()), (3, "".into())]
    );
    assert!(!session.run("topic list").contains("deleted"));

    // The open transaction may have timed out by now, but cannot have committed.
    let (stable_offset, aborted) = eventually("the markers", || {
        Some(stable(&broker, 0)).filter(|it| it.0 >= 2)
    });
    assert!([(2, 1), (6, 2)].contains(&(stable_offset, aborted.len())));
    assert!(client.producer_id() > *aborted.iter().max().unwrap());

    assert_eq!(client.committed("classic", "codecs", 0), 2);
    assert!(session.run("group list").contains("modern"));
    let stored = client.fetch("codecs", 0, 4).records.0.concat().into();
    let last = batches(&stored).last().unwrap().unwrap();
    let again = batch_with(
        Compression::ALL[4],
        idempotent(last.header.producer_id, 4),
        ["again"],
    );
    assert_eq!(
        client.produce("codecs", 0, again),
        Ok(4),
        "the producer was forgotten"
    );
    let mut worker = Worker::join(broker.client(), "queue", "codecs");
    assert_eq!(worker.take(), [(1, 2)]);

    let mut ann = Client::connect(sasl.address).unwrap().logged_in("ann");
    assert_eq!(
        records(&ann.fetch("codecs", 0, 0))
            .into_iter()
            .map(|it| it.1)
            .collect::<Vec<_>>(),
        Compression::ALL.map(Compression::name)
    );
    assert_eq!(
        ann.fetch("long", 0, 20).error_code,
        ErrorCode::TOPIC_AUTHORIZATION_FAILED
    );
    let quotas = client
        .call(&DescribeClientQuotasRequest::default())
        .entries
        .unwrap();
    assert_eq!(quotas[0].values[0].value, 1e6);
}
