//! `ringlane inspect` and `ringlane repair`, and backups.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::damage::{BATCHES, broker_with_segments, segment_holding, value};
use crate::files::{damage, snapshot, wipe};
use crate::support::*;

pub fn offline(broker: &Broker) -> Session {
    Session {
        flags: vec![format!("--data-dir={}", broker.data_dir.display())],
        password: String::new(),
    }
}

/// Checks that nothing changes without a yes, and returns each partition's lost offsets as they were announced.
fn repair(broker: &Broker) -> Vec<(i64, i64, Option<i64>)> {
    let (session, before) = (offline(broker), snapshot(&broker.data_dir));
    session.assert_fails("inspect", "damage in");
    session.assert_fails("repair", "nothing was changed");
    let plan: Value = serde_json::from_str(&session.run("repair --dry-run --json")).unwrap();
    assert_eq!(keys_of(&plan), "left_to_peers losses to_repair");
    assert!(snapshot(&broker.data_dir) == before);
    session.pipe("repair", "y\r\n").unwrap();
    assert!(session.run("inspect").contains("No damage"));
    // A log's last file gains what only the journal held.
    let kept = snapshot(&broker.data_dir.join("set-aside"));
    for file in plan["to_repair"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| Path::new(it["file"].as_str().unwrap()))
    {
        assert!(
            before
                .get(file)
                .is_none_or(|bytes| kept.values().any(|it| it.starts_with(bytes))),
            "{file:?} is not kept"
        );
    }
    let loss = |it: &Value| {
        assert_eq!(keys_of(it), "next_offset offset partition topic");
        (
            it["partition"].as_i64().unwrap(),
            it["offset"].as_i64().unwrap(),
            it["next_offset"].as_i64(),
        )
    };
    plan["losses"]
        .as_array()
        .unwrap()
        .iter()
        .map(loss)
        .collect()
}

/// Every record that was not announced as lost is at its offset, and writing goes on.
fn assert_only_lost(broker: &mut Broker, losses: &[(i64, i64, Option<i64>)]) {
    broker.start();
    let mut client = broker.client();
    for partition in 0..2 {
        let is_lost = |offset: &i64| {
            losses.iter().any(|&(at, from, to)| {
                at == i64::from(partition) && (from..to.unwrap_or(i64::MAX)).contains(offset)
            })
        };
        let more = client.produce("t", partition, batch(["more"])).unwrap();
        let kept = (0..BATCHES)
            .filter(|it| !is_lost(it))
            .map(|offset| (offset, value(partition, offset)));
        assert!(
            client
                .read_from("t", partition, 0)
                .into_iter()
                .eq(kept.chain([(more, Bytes::from("more"))]))
        );
    }
    broker.kill();
    assert!(offline(broker).run("inspect").contains("No damage"));
}

#[test]
fn inspecting_changes_nothing_and_sees_what_only_the_journal_holds() {
    let mut broker = Broker::started(&["--shards", "2"]);
    broker.client().create_topic("t", 2, &[]);
    broker.client().produce("t", 1, batch(["a", "b"])).unwrap();
    let session = offline(&broker);
    session.assert_fails("inspect", "is locked");
    broker.kill();
    let before = snapshot(&broker.data_dir);
    let line =
        |words| serde_json::from_str::<Value>(session.run(words).lines().last().unwrap()).unwrap();
    assert_eq!(line("inspect --json")["partitions"][1]["records"], 2);
    let listed = line("inspect --topic t --batches");
    assert_eq!(listed["last_offset"], 1);
    assert_eq!(
        keys_of(&listed),
        "base_offset base_sequence bytes compression control last_offset leader_epoch max_timestamp \
         partition producer_epoch producer_id records topic transactional"
    );
    assert_eq!(
        line("inspect --topic t --partition 1 --records")["value"],
        "b"
    );
    assert!(session.run("repair").contains("nothing to repair"));
    session.assert_fails("inspect --topic u", "no topic");
    session.assert_fails("inspect --topic t --partition 99", "no partition 99");
    assert!(snapshot(&broker.data_dir) == before);
    broker.data_dir.pop();
    offline(&broker).assert_fails("inspect", "no data directory");
}

#[test]
fn a_flipped_bit_is_located_and_costs_one_batch() {
    let mut broker = broker_with_segments();
    let path = damage(&broker.data_dir, ".log", "<0:9>");
    let output = clean_command(BINARY)
        .args(["inspect", "--json"])
        .args(offline(&broker).flags)
        .output()
        .unwrap();
    let found = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["damage"][0];
    assert_eq!(
        keys_of(found),
        "file next_offset offset partition problem shard topic"
    );
    assert_eq!(
        json!([
            found["file"],
            found["topic"],
            found["partition"],
            found["offset"]
        ]),
        json!([path, "t", 0, 9])
    );
    assert_eq!(repair(&broker), [(0, 9, Some(10))]);
    assert_only_lost(&mut broker, &[(0, 9, Some(10))]);
}

#[test]
fn any_damage_to_a_segment_costs_only_the_batches_that_it_touches() {
    let mut broker = broker_with_segments();
    // Six batches fill a segment.
    let [cut, missing, misnumbered, last] =
        ["<0:9>", "<1:13>", "<1:18>", "<0:37>"].map(|it| segment_holding(&broker, it));
    fs::write(&cut, &fs::read(&cut).unwrap()[..700_000]).unwrap();
    fs::remove_file(missing).unwrap();
    for (path, at) in [(misnumbered, 7), (last, 400_000)] {
        let mut bytes = fs::read(&path).unwrap();
        bytes[at] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    let losses = repair(&broker);
    assert_eq!(
        losses,
        [
            (0, 8, Some(12)),
            (0, 37, Some(38)),
            (1, 12, Some(18)),
            (1, 18, Some(19))
        ]
    );
    assert_only_lost(&mut broker, &losses);
}

#[test]
fn a_lost_checkpoint_is_made_good_from_the_segments_and_the_journal() {
    let mut broker = broker_with_segments();
    fs::write(broker.data_dir.join("shards-1/0/checkpoint"), [7; 4096]).unwrap();
    let losses = repair(&broker);
    assert_eq!(losses, [(0, BATCHES, None), (1, BATCHES, None)]);
    assert_only_lost(&mut broker, &losses);
}

#[test]
fn a_journal_that_was_wiped_is_damage_and_costs_no_segment() {
    let mut broker = Broker::started(&["--shards", "1"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    for offset in 0..2 {
        client.produce("t", 0, batch([value(0, offset)])).unwrap();
    }
    broker.stop();
    wipe(&broker.data_dir.join("shards-1/0/journal-0"), 0);
    broker.start();
    broker.stop();
    assert_eq!(repair(&broker), [(0, 1, None)]);
    broker.start();
    assert!(broker.client().values("t", 0) == [value(0, 0)]);
}

#[test]
fn a_rebuild_is_not_misled_by_an_epoch_that_no_checksum_covers() {
    let mut broker = broker_with_segments();
    let path = segment_holding(&broker, "<0:6>");
    let mut bytes = fs::read(&path).unwrap();
    bytes[12] ^= 0x40;
    fs::write(path, bytes).unwrap();
    fs::write(broker.data_dir.join("shards-1/0/checkpoint"), [7; 4096]).unwrap();
    let losses = repair(&broker);
    assert_eq!(losses, [(0, BATCHES, None), (1, BATCHES, None)]);
    assert_only_lost(&mut broker, &losses);
}

#[test]
fn a_segment_that_cannot_be_opened_is_not_taken_for_a_lost_one() {
    let broker = broker_with_segments();
    let path = segment_holding(&broker, "<0:6>");
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink(&path, &path).unwrap();
    offline(&broker).assert_fails("repair --yes", "symbolic links");
    fs::write(broker.data_dir.join("shards-1/0/checkpoint"), [7; 4096]).unwrap();
    offline(&broker).assert_fails("repair --yes", "symbolic links");
}

#[test]
fn a_damaged_commit_costs_only_its_own_records() {
    let mut broker = Broker::started(&["--shards", "1"]);
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    for value in ["<trimmed>", "<first>", "<second>", "<third>"] {
        client.produce("t", 0, batch([value])).unwrap();
    }
    client.call(&trim_request("t", 0, 1));
    broker.stop();
    damage(&broker.data_dir, "journal", "<second>");
    assert_eq!(repair(&broker), [(0, 2, Some(3)), (0, 4, None)]);
    broker.start();
    assert_eq!(
        broker.client().read_from("t", 0, 1),
        [(1, "<first>".into()), (3, "<third>".into())]
    );
    assert_eq!(broker.client().offset("t", 0, EARLIEST), Ok(1));
}

#[test]
fn a_backup_made_as_the_manual_says_restores_records_and_offsets() {
    let mut broker = broker_with_segments();
    broker.start();
    broker.client().commit("g", "t", 0, 7);
    broker.stop();
    let manual = include_str!("../../docs/recovery.md");
    let home = broker.home.path().to_owned();
    let follow = |heading: &str| {
        let steps = manual
            .split_once(heading)
            .unwrap()
            .1
            .split("```")
            .nth(1)
            .unwrap();
        let steps = steps
            .strip_prefix("sh")
            .unwrap()
            .replace("/var/lib/ringlane", "data");
        let script = format!("ringlane() {{ {BINARY} \"$@\"; }}; {steps}");
        assert!(
            clean_command("bash")
                .args(["-ec", &script])
                .current_dir(&home)
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    follow("## Back up");
    fs::remove_dir_all(&broker.data_dir).unwrap();
    follow("## Restore");
    broker.start();
    assert_eq!(broker.client().committed("g", "t", 0), 7);
    broker.stop();
    assert_only_lost(&mut broker, &[]);
}
