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
const ACLS: [&str; 2] = [
    "--set=authorizer.enable=true",
    "--set=super.users=User:ANONYMOUS",
];
const BATCHES: usize = 60;

fn value(number: usize) -> Vec<u8> {
    vec![number as u8; 30_000]
}

fn tiered_lines() -> String {
    (0..5)
        .map(|it| format!("\"{}\"\n", it.to_string().repeat(700)))
        .collect()
}

fn store_of(broker: &Broker) -> String {
    format!("file://{}/objects", broker.home.path().display())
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
        .args(if verb == "--create" {
            &["data", "objects"][..]
        } else {
            &[]
        });
    assert!(command.status().unwrap().success());
}

/// `cargo test --test broker make_a_directory -- --ignored`, once for each new format. Old ones stay as they are.
#[test]
#[ignore = "it writes into the source tree"]
fn make_a_directory_of_this_format() {
    let mut broker = Broker::new(&FLAGS);
    std::fs::create_dir(broker.home.path().join("objects")).unwrap();
    // The URL is stored, so it names no place on this machine.
    broker.set_flag("--object-store", "file:///proc/self/cwd/objects");
    broker.flags.extend(
        [
            "object.store.backup.enable=true",
            "object.store.backup.interval.ms=1000",
        ]
        .map(|it| format!("--set={it}")),
    );
    broker.start();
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
    session
        .pipe("schema register tiered-value - --type avro", r#""string""#)
        .unwrap();
    let settings = [
        ("remote.storage.enable", "true"),
        ("segment.bytes", "1024"),
        ("local.retention.ms", "1"),
        ("confluent.value.schema.validation", "true"),
    ];
    client.create_topic("tiered", 1, &settings);
    for line in tiered_lines().lines() {
        session.pipe("produce tiered --value-schema", line).unwrap();
    }
    wait_until("the tier", || {
        broker.metrics().sum("ringlane_tiered_bytes") > 0.0
    });
    client.create_user("ann");
    client
        .set_quota(Some("ann"), "producer_byte_rate", Some(1e6))
        .unwrap();
    broker.stop();
    broker.flags.extend(ACLS.map(Into::into));
    broker.start();
    broker.client().create_acls([acl(
        Permission::Allow,
        "ann",
        Operation::Read,
        Resource::Topic,
        "codecs",
    )]);
    let point = || {
        serde_json::from_str::<Value>(&session.run("backup describe --json")).unwrap()["latest_point"]["number"].as_i64()
    };
    let before = point().unwrap_or(0);
    wait_until("a restore point", || point() > Some(before + 1));
    broker.kill();
    let archive = format!(
        "{}/tests/released/format-{}.tar.gz",
        env!("CARGO_MANIFEST_DIR"),
        stored_format(&broker)
    );
    tar("--create", Path::new(&archive), &broker);
}

fn extracted(format: u32) -> Broker {
    let broker = Broker::new(&FLAGS);
    let archive = format!(
        "{}/tests/released/format-{format}.tar.gz",
        env!("CARGO_MANIFEST_DIR")
    );
    tar("--extract", Path::new(&archive), &broker);
    broker
}

#[test]
fn format_1_opens_whole() {
    assert_opens_whole(&mut extracted(1));
}

#[test]
fn format_2_opens_whole_with_its_tier_and_its_backup_restores() {
    let (mut opened, backed_up) = (extracted(2), extracted(2));
    opened.set_flag("--object-store", store_of(&opened));
    assert_opens_whole(&mut opened);
    let restored = Broker::started(
        &[
            &FLAGS[..],
            &ACLS,
            &["--restore-from", &store_of(&backed_up)],
        ]
        .concat(),
    );
    for broker in [opened, restored] {
        let session = Session::at(&broker.port);
        assert_eq!(
            session.run("consume tiered --from start --until-end"),
            tiered_lines()
        );
        assert_eq!(broker.client().committed("classic", "codecs", 0), 2);
        assert!(session.run("user list").contains("ann"));
    }
}

fn assert_opens_whole(broker: &mut Broker) {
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
    broker.flags.extend(ACLS.map(Into::into));
    let sasl = broker.listen("sasl_plaintext");
    broker.start();
    let (client, session) = (&mut broker.client(), Session::at(&broker.port));

    assert_eq!(stored_format(broker), 2);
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
        Some(stable(broker, 0)).filter(|it| it.0 >= 2)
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
