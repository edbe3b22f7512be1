//! A lone node whose manifest or metadata log is damaged does not start, and `repair` brings it back.

use std::fs;
use std::path::Path;

use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::files::{damage, snapshot, wipe};
use crate::repair::offline;
use crate::support::*;

const FLAGS: [&str; 5] = [
    "--shards",
    "3",
    "--node-id=7",
    "--set=authorizer.enable=true",
    "--set=super.users=User:ANONYMOUS",
];
const PARTITIONS: i32 = 4;

fn large() -> String {
    "x".repeat(300_000)
}

/// Stopped by kill -9, right after the first record of its last topic was acknowledged.
fn broker_with_metadata() -> Broker {
    let mut broker = Broker::started(&FLAGS);
    let (mut client, session) = (broker.client(), Session::at(&broker.port));
    client.create_topic("kept", PARTITIONS, &[("retention.ms", "-1")]);
    client.create_topic("table", 1, &[("cleanup.policy", "compact")]);
    client.create_topic("deleted", 1, &[]);
    for partition in 0..PARTITIONS {
        client.produce("kept", partition, batch([large()])).unwrap();
    }
    client.commit("g", "kept", 0, 1);
    client.call(&delete_topic_request("deleted"));
    client.create_user("ann");
    session.run("acl deny --principal=ann --operation=read --topic=kept");
    broker.kill_and_start();
    let mut client = broker.client();
    client.create_topic("last-topic", 1, &[]);
    client.produce("last-topic", 0, batch(["last"])).unwrap();
    broker.kill();
    broker
}

/// What must come back as it was, and what must have grown.
fn describe(broker: &Broker) -> (String, [i64; 2]) {
    let (mut client, session) = (broker.client(), Session::at(&broker.port));
    let metadata = client.call(&MetadataRequest {
        topics: None,
        ..Default::default()
    });
    let mut same = format!("{:?} {:?}", metadata.cluster_id, metadata.brokers);
    for topic in &metadata.topics {
        let (name, count) = (topic.name.as_ref().unwrap(), topic.partitions.len());
        let described = session.run(&format!("topic describe {name} --json"));
        let settings = &serde_json::from_str::<Value>(&described).unwrap()["settings"];
        assert!(!settings.is_null());
        same += &format!("{name} {} {count} {settings}\n", topic.topic_id);
    }
    assert!(same.contains("compact") && !same.contains("deleted"));
    same += &(session.run("user list") + &session.run("acl list"));
    assert_eq!(client.committed("g", "kept", 0), 1);
    assert_eq!(client.values("last-topic", 0), ["last"]);
    for partition in 0..PARTITIONS {
        assert!(client.values("kept", partition) == [large()]);
    }
    let leader_epoch = client.topic("kept").partitions[0].leader_epoch;
    (same, [client.producer_id(), leader_epoch.into()])
}

#[track_caller]
pub fn assert_does_not_start(broker: &mut Broker) {
    let (before, logged) = (snapshot(&broker.data_dir), broker.log().len());
    broker.spawn();
    wait_until("the start to fail", || {
        assert!(!broker.is_ready(), "the damage went unnoticed");
        broker.exit_status().is_some()
    });
    assert_eq!(broker.wait_exit().code(), Some(1));
    assert!(broker.log()[logged..].contains("ringlane repair"));
    assert!(snapshot(&broker.data_dir) == before);
}

#[track_caller]
fn repair_and_start(broker: &mut Broker) {
    assert_does_not_start(broker);
    let (session, before) = (offline(broker), snapshot(&broker.data_dir));
    session.assert_fails("inspect", "damage in");
    assert!(session.run("repair --dry-run").contains("No records would"));
    assert!(snapshot(&broker.data_dir) == before);
    session.run("repair --yes");
    assert!(session.run("inspect").contains("No damage"));
    broker.start();
}

fn replace_in(path: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(old));
    fs::write(path, text.replace(old, new)).unwrap();
}

#[test]
fn any_damage_to_the_manifest_or_the_metadata_log_is_repaired_with_nothing_lost_or_reused() {
    let harms: [fn(&Path); 9] = [
        |data| fs::remove_dir_all(data.join("controller")).unwrap(),
        |data| drop(damage(&data.join("controller"), "journal", "last-topic")),
        |data| fs::write(data.join("controller/checkpoint"), []).unwrap(),
        |data| wipe(&data.join("controller/journal-0"), 0),
        // What is left looks like a whole log.
        |data| wipe(&data.join("controller/journal-0"), 20 * 4096),
        |data| fs::remove_file(data.join("manifest.json")).unwrap(),
        |data| replace_in(&data.join("manifest.json"), "shards\": 3", "shards\": 1"),
        |data| replace_in(&data.join("manifest.json"), "format\": ", "format\": 9"),
        |data| {
            fs::write(data.join("manifest.json"), []).unwrap();
            fs::remove_dir_all(data.join("controller")).unwrap();
        },
    ];
    let mut broker = broker_with_metadata();
    let path = broker.data_dir.join("manifest.json");
    let (manifest, mut previous) = (fs::read(&path).unwrap(), None::<(String, [i64; 2])>);
    for harm in harms {
        harm(&broker.data_dir);
        repair_and_start(&mut broker);
        assert!(fs::read(&path).unwrap() == manifest);
        let (same, grown) = describe(&broker);
        assert!(same.contains("ann") && same.contains("-1"));
        if let Some((was, before)) = previous.replace((same.clone(), grown)) {
            assert_eq!(same, was);
            assert!(grown[0] > before[0] && grown[1] > before[1]);
        }
        broker.kill();
    }
}

#[test]
fn a_start_replaces_a_copy_that_is_missing_damaged_or_behind() {
    let mut broker = broker_with_metadata();
    let harms: [fn(&Path); 3] = [
        |copy| wipe(&copy.join("journal-0"), 12 * 4096),
        |copy| fs::remove_dir_all(copy).unwrap(),
        |copy| fs::write(copy.join("checkpoint"), [7; 4096]).unwrap(),
    ];
    for harm in harms {
        harm(&broker.data_dir.join("metadata-copy"));
        broker.start();
        let (before, _) = describe(&broker);
        broker.kill();
        fs::remove_dir_all(broker.data_dir.join("controller")).unwrap();
        repair_and_start(&mut broker);
        assert_eq!(describe(&broker).0, before);
        broker.kill();
    }
}

#[test]
fn the_copy_keeps_up_through_more_changes_than_its_journal_holds() {
    let mut broker = Broker::started(&["--shards", "1"]);
    let mut client = broker.client();
    // Each change takes two blocks of a journal of 4 MiB.
    const TOPICS: usize = 600;
    (0..TOPICS).for_each(|number| client.create_topic(&format!("t{number}"), 1, &[]));
    broker.kill();
    fs::remove_dir_all(broker.data_dir.join("controller")).unwrap();
    repair_and_start(&mut broker);
    let listed = Session::at(&broker.port).run("topic list --json");
    assert_eq!(listed.matches("\"t").count(), TOPICS);
}

#[test]
fn without_a_copy_nothing_starts_and_nothing_is_deleted() {
    let mut broker = broker_with_metadata();
    wipe(&broker.data_dir.join("controller/journal-0"), 0);
    fs::remove_dir_all(broker.data_dir.join("metadata-copy")).unwrap();
    assert_does_not_start(&mut broker);
    offline(&broker).assert_fails("repair --yes", "Restore a backup");
}

#[test]
fn a_manifest_is_rebuilt_beside_a_lost_shard_and_an_unfinished_change_of_shards() {
    let mut broker = broker_with_metadata();
    let (data, session) = (broker.data_dir.clone(), offline(&broker));
    let manifest = fs::read(data.join("manifest.json")).unwrap();
    let assert_rebuilt = || {
        fs::remove_file(data.join("manifest.json")).unwrap();
        session.run("repair --yes");
        assert!(fs::read(data.join("manifest.json")).unwrap() == manifest);
    };
    fs::create_dir_all(data.join("shards-2/0")).unwrap();
    assert_rebuilt();
    broker.start();
    describe(&broker);
    broker.kill();
    fs::remove_dir_all(data.join("shards-1/2")).unwrap();
    assert_rebuilt();
    broker.start();
    assert!(broker.client().values("kept", 0) == [large()]);
}
