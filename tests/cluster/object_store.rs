//! Tiered storage, the backup and restores on a directory. tests/interop has them on S3.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::*;
use crate::support::*;

const QUICK: [&str; 3] = [
    "remote.log.manager.task.interval.ms=100",
    "object.store.backup.interval.ms=200",
    "object.store.backup.grace.ms=2000",
];
const TIERED: &str =
    "--set remote.storage.enable=true --set segment.bytes=20000 --set local.retention.bytes=1";

struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn url(&self) -> String {
        format!("file://{}", self.0.path().display())
    }

    /// The files whose paths have `part`. One that is deleted meanwhile is left out.
    fn files(&self, part: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        fn walk(directory: &Path, found: &mut Vec<PathBuf>) {
            for path in fs::read_dir(directory)
                .into_iter()
                .flatten()
                .flatten()
                .map(|it| it.path())
            {
                if path.is_dir() {
                    walk(&path, found)
                } else {
                    found.push(path)
                }
            }
        }
        let mut paths = Vec::new();
        walk(self.0.path(), &mut paths);
        let named = paths
            .into_iter()
            .filter(|it| it.to_string_lossy().contains(part));
        named
            .filter_map(|path| Some((path.clone(), fs::read(path).ok()?)))
            .collect()
    }
}

fn broker_on(store: &Store) -> Broker {
    let mut broker = Broker::new(&["--shards=2", "--object-store", &store.url()]);
    broker.flags.extend(QUICK.map(|it| format!("--set={it}")));
    broker
}

fn assert_refuses(broker: &mut Broker, cause: &str) {
    broker.spawn();
    assert_eq!(broker.wait_exit().code(), Some(1));
    let log = broker.log();
    assert!(log.lines().last().unwrap().contains(cause), "{log}");
}

fn lines(range: std::ops::Range<usize>) -> String {
    range.map(|number| format!("{number:0>999}\n")).collect()
}

/// Ten records to a batch, and two batches to a segment.
fn produce(session: &Session, topic: &str, range: std::ops::Range<usize>) {
    for first in range.step_by(10) {
        session
            .pipe(&format!("produce {topic}"), &lines(first..first + 10))
            .unwrap();
    }
}

fn consume(session: &Session, topic: &str) -> String {
    session.run(&format!("consume {topic} --from start --until-end"))
}

fn backup(session: &Session) -> Value {
    serde_json::from_str(&session.run("backup describe --json")).unwrap()
}

fn until_next_point(session: &Session) {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    wait_until("a restore point", || {
        backup(session)["latest_point"]["time_ms"].as_i64() > Some(now)
    });
}

#[test]
fn an_outage_shows_in_the_metrics_and_a_restart_during_it_loses_nothing() {
    let store = Store::new();
    let mut broker = broker_on(&store);
    broker.start();
    let session = Session::at(&broker.port);
    session.run(&format!("topic create t {TIERED}"));
    produce(&session, "t", 0..100);
    wait_until("the tier", || {
        broker.metrics().sum("ringlane_stored_bytes") < 25_000.0
    });
    assert!(broker.metrics().sum("ringlane_tiered_bytes") > 75_000.0);

    let away = store.0.path().with_extension("away");
    fs::rename(store.0.path(), &away).unwrap();
    produce(&session, "t", 100..200);
    broker.kill_and_start();
    wait_until("the lag to show", || {
        broker.metrics().sum("ringlane_upload_lag_seconds") >= 1.0
    });
    assert!(broker.metrics().sum("ringlane_upload_lag_bytes") > 75_000.0);
    assert_eq!(
        session.run("consume t --from 100 --until-end"),
        lines(100..200)
    );
    assert!(!store.0.path().exists());

    fs::rename(away, store.0.path()).unwrap();
    wait_until("the uploads to resume", || {
        broker.metrics().sum("ringlane_stored_bytes") < 25_000.0
    });
    assert_eq!(broker.metrics().sum("ringlane_upload_lag_bytes"), 0.0);
    assert_eq!(consume(&session, "t"), lines(0..200));
    session.run("topic delete t");
    wait_until("the objects to go", || store.files("").len() == 2);
}

#[test]
fn a_start_is_refused_for_another_clusters_prefix_another_store_or_none() {
    let (store, other) = (Store::new(), Store::new());
    let mut owner = broker_on(&store);
    owner.start();
    let session = Session::at(&owner.port);
    session.run(&format!("topic create t {TIERED}"));
    produce(&session, "t", 0..50);
    wait_until("the tier", || {
        owner.metrics().sum("ringlane_tiered_bytes") > 0.0
    });
    owner.stop();
    let before = store.files("");

    let mut stranger = broker_on(&store);
    assert_refuses(&mut stranger, "belongs to cluster");
    stranger.set_flag("--restore-from", store.url());
    assert_refuses(&mut stranger, "must differ from --restore-from");
    stranger.set_flag("--object-store", other.url());
    assert_refuses(&mut stranger, "has no restore point");
    assert!(other.files("").is_empty());

    owner.set_flag("--object-store", other.url());
    assert_refuses(&mut owner, "is not this cluster's object store");
    let flags = std::mem::replace(&mut owner.flags, vec!["--shards=2".into()]);
    assert_refuses(&mut owner, "give this node --object-store");
    assert!(store.files("") == before && other.files("").is_empty());

    // A store may move, with all that it holds.
    fs::rename(store.0.path(), other.0.path()).unwrap();
    owner.flags = flags;
    owner.start();
    assert_eq!(consume(&session, "t"), lines(0..50));
}

#[test]
fn an_old_copy_of_the_data_directory_does_not_delete_newer_objects() {
    let store = Store::new();
    let (mut live, mut copy) = (broker_on(&store), broker_on(&store));
    live.start();
    let session = Session::at(&live.port);
    session.run(&format!("topic create t {TIERED}"));
    live.stop();
    succeeded(
        Command::new("cp")
            .arg("-aT")
            .args([&live.data_dir, &copy.data_dir])
            .output()
            .unwrap(),
    );
    live.start();
    produce(&session, "t", 0..100);
    let marker = || store.files("/store-").pop_first().unwrap();
    wait_until("the marker to follow", || marker().1 != b"\n");
    live.stop();

    let before = store.files("");
    (0..3).for_each(|_| assert_refuses(&mut copy, "is an old copy"));
    assert!(store.files("") == before);
    live.start();
    assert_eq!(consume(&session, "t"), lines(0..100));
    live.stop();

    fs::write(marker().0, "").unwrap();
    copy.start();
    let session = Session::at(&copy.port);
    produce(&session, "t", 500..700);
    wait_until("the newer objects to go", || {
        store
            .files(".segment")
            .keys()
            .all(|it| !before.contains_key(it))
    });
    assert_eq!(consume(&session, "t"), lines(500..700));
}

#[test]
fn nodes_that_do_not_share_their_directory_are_told_so() {
    let (stores, mut cluster) = ([Store::new(), Store::new()], Cluster::started(&[]));
    cluster.stop(1);
    cluster.node(1).set_flag("--object-store", stores[0].url());
    cluster.start(&[1]);
    cluster.assert_fails(
        "topic create t --set remote.storage.enable=true",
        "has no --object-store",
    );
    cluster.stop(2);
    cluster.node(2).set_flag("--object-store", stores[1].url());
    cluster.assert_refuses(2, "All nodes must reach the same one");
}

#[test]
fn a_backup_restores_to_three_nodes_and_from_there_to_one() {
    let stores = [Store::new(), Store::new()];
    let mut first = broker_on(&stores[0]);
    first
        .flags
        .push("--set=object.store.backup.enable=true".into());
    first.start();
    let session = Session::at(&first.port);
    session.run(&format!("topic create tiered {TIERED}"));
    session.run("topic create plain --set retention.ms=123456789");
    session.run("topic create empty --partitions 5");
    ["tiered", "plain"]
        .iter()
        .for_each(|topic| produce(&session, topic, 0..100));
    assert_eq!(
        session.run("consume plain --group readers --from start --max-records 30"),
        lines(0..30)
    );
    session.run("group alter senders --set share.auto.offset.reset=earliest");
    session.pipe("user create shop", "a password\n").unwrap();
    let register = |session: &Session, kind: &str| {
        let line = format!("schema register {kind} - --type avro --json");
        serde_json::from_str::<serde_json::Value>(
            &session.pipe(&line, &format!("{kind:?}")).unwrap(),
        )
        .unwrap()["id"]
            .as_i64()
    };
    assert_eq!(register(&session, "int"), Some(1));
    let (users, settings) = (
        session.run("user list"),
        session.run("topic describe plain --json"),
    );
    until_next_point(&session);
    assert_eq!(
        keys_of(&backup(&session)),
        "behind_ms enabled grace_ms interval_ms latest_point object_store problem restored"
    );
    assert!(session.run("backup verify").contains("is whole"));
    first.kill();
    let before = stores[0].files("");

    let mut cluster = Cluster::new(&[&QUICK[..], &["object.store.backup.enable=true"]].concat());
    for node in ALL {
        cluster
            .node(node)
            .set_flag("--object-store", stores[1].url());
        cluster
            .node(node)
            .set_flag("--restore-from", stores[0].url());
    }
    cluster.start(&ALL);
    let session = Session::at(&cluster.node(2).port);
    assert_eq!(
        ["tiered", "plain"].map(|topic| consume(&session, topic)),
        [lines(0..100), lines(0..100)]
    );
    assert_eq!(session.run("user list"), users);
    // The old cluster may have gone on to give out 2.
    let [int, long] = ["int", "long"].map(|it| register(&session, it).unwrap());
    assert!(int == 1 && long > 1_000_000);
    assert!(
        settings.contains("123456789")
            && session
                .run("topic describe plain --json")
                .contains("123456789")
    );
    assert_eq!(cluster.committed("readers", "plain"), 30);
    assert_eq!(
        (
            cluster.partitions("empty").len(),
            cluster.settle("__consumer_offsets")[0].replica_nodes.len()
        ),
        (5, 3)
    );
    produce(&session, "tiered", 100..150);
    until_next_point(&session);
    assert_eq!(backup(&session)["restored"]["partitions_left"], 0);
    assert!(stores[0].files("") == before);
    fs::remove_dir_all(stores[0].0.path()).unwrap();
    cluster.kill(&[1]);
    cluster.start(&[1]);
    cluster.kill(&ALL);

    let mut last = Broker::started(&["--shards=1", "--restore-from", &stores[1].url()]);
    let session = Session::at(&last.port);
    assert_eq!(
        ["tiered", "plain"].map(|topic| consume(&session, topic)),
        [lines(0..150), lines(0..100)]
    );
    assert_eq!(register(&session, "long"), Some(long));
    assert!(register(&session, "float") > Some(long + 1_000_000));
    last.stop();
    last.set_flag("--restore-from", stores[0].url());
    assert_refuses(&mut last, "was restored from point");
}

#[test]
fn verify_names_the_offsets_of_each_lost_object_and_describe_says_what_delays_a_point() {
    let store = Store::new();
    let mut broker = broker_on(&store);
    broker
        .flags
        .push("--set=object.store.backup.enable=true".into());
    broker.start();
    let session = Session::at(&broker.port);
    session.run(&format!("topic create t {TIERED}"));
    produce(&session, "t", 0..100);
    wait_until("the tier", || {
        broker.metrics().sum("ringlane_stored_bytes") < 25_000.0
    });
    until_next_point(&session);

    let away = store.0.path().with_extension("away");
    fs::rename(store.0.path(), &away).unwrap();
    wait_until("the reason", || {
        backup(&session)["problem"]
            .as_str()
            .is_some_and(|it| it.contains("store-"))
    });
    wait_until("the age", || {
        broker.metrics().sum("ringlane_backup_age_seconds") >= 1.0
    });
    broker.kill();
    fs::rename(away, store.0.path()).unwrap();

    let mut segments = store.files(".segment").into_iter();
    fs::remove_file(segments.next().unwrap().0).unwrap();
    let (path, mut contents) = segments.nth(1).unwrap();
    contents[100] ^= 1;
    fs::write(path, contents).unwrap();
    let output = clean_command(BINARY)
        .args(["backup", "verify", "--json", "--object-store", &store.url()])
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let problems = report["problems"].as_array().unwrap();
    let summary = |it: &Value| {
        let is_missing = it["problem"].as_str().unwrap().contains("is missing");
        (
            it["topic"] == "t",
            is_missing,
            it["first_offset"].as_i64() < it["last_offset"].as_i64(),
        )
    };
    assert_eq!(
        Vec::from_iter(problems.iter().map(summary)),
        [(true, true, true), (true, false, true)]
    );
    assert_eq!(
        (output.status.code(), &problems[0]["first_offset"]),
        (Some(1), &0.into())
    );
}

#[test]
fn a_partition_that_cannot_be_restored_shows_as_leaderless_until_its_object_is_back() {
    let store = Store::new();
    let mut first = broker_on(&store);
    first.flags.extend(
        [
            "object.store.backup.enable=true",
            "authorizer.enable=true",
            "super.users=User:ANONYMOUS",
        ]
        .map(|it| format!("--set={it}")),
    );
    first.start();
    let session = Session::at(&first.port);
    session.run("topic create t");
    session.run("acl allow --principal shop --operation read --topic t");
    produce(&session, "t", 0..20);
    until_next_point(&session);
    // Later points do without a tail that is lost.
    store
        .files(".tails")
        .keys()
        .for_each(|it| drop(fs::remove_file(it)));
    until_next_point(&session);
    first.kill();
    let lost = store.files(".tails");
    lost.keys().for_each(|it| fs::remove_file(it).unwrap());

    let mut restored = Broker::new(&["--shards=1", "--restore-from", &store.url()]);
    assert_refuses(&mut restored, "the backup has ACLs");
    restored.flags.push("--set=authorizer.enable=false".into());
    restored.start();
    let session = Session::at(&restored.port);
    wait_until("the metric", || {
        restored.metrics().sum("ringlane_leaderless_partitions") == 1.0
    });
    let problem = backup(&session)["problem"].to_string();
    assert!(
        problem.contains("t-0 cannot be restored") && problem.contains(".tails is missing"),
        "{problem}"
    );
    let described: Value = serde_json::from_str(&session.run("topic describe t --json")).unwrap();
    assert_eq!(described["partitions"][0]["leader"], Value::Null);

    for (path, contents) in lost {
        fs::write(path.with_extension("new"), contents).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    }
    wait_until("a leader", || {
        restored.metrics().sum("ringlane_leaderless_partitions") == 0.0
    });
    assert_eq!(consume(&session, "t"), lines(0..20));
}

#[test]
fn a_lost_catalog_shows_in_the_backup_until_its_records_are_given_up() {
    let store = Store::new();
    let mut broker = broker_on(&store);
    broker
        .flags
        .push("--set=object.store.backup.enable=true".into());
    broker.start();
    let session = Session::at(&broker.port);
    session.run(&format!("topic create t {TIERED}"));
    produce(&session, "t", 0..100);
    let local_start = || {
        let described: Value =
            serde_json::from_str(&session.run("topic describe t --json")).unwrap();
        described["partitions"][0]["local_start_offset"]
            .as_i64()
            .unwrap()
    };
    wait_until("the tier", || local_start() == 90);
    broker.stop();
    store
        .files(".catalog")
        .keys()
        .for_each(|it| fs::remove_file(it).unwrap());
    broker.start();
    produce(&session, "t", 100..150);
    wait_until("the loss to show", || {
        backup(&session)["problem"]
            .to_string()
            .contains(".catalog is missing")
    });

    session.run("topic trim t --before local-start");
    wait_until("uploads to go on", || local_start() == 140);
    until_next_point(&session);
    assert_eq!(backup(&session)["problem"], Value::Null);
    assert!(session.run("backup verify").contains("is whole"));
    assert_eq!(consume(&session, "t"), lines(90..150));
}
