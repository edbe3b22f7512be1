//! Damage is reported, never served or silently cut away, and takes down only what it must.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ringlane_protocol::ErrorCode;

use crate::files::{damage, snapshot};
use crate::support::*;

pub const BATCHES: i64 = 40;

pub fn value(partition: i32, offset: i64) -> Bytes {
    (format!("<{partition}:{offset}>") + &"x".repeat(300_000)).into()
}

/// Stopped. It has written far more than its journal holds, so old records are only in segments.
pub fn broker_with_segments() -> Broker {
    let mut broker = Broker::started(&["--shards", "1", "--memory", "16MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 2, &[("segment.bytes", "2000000")]);
    for offset in 0..BATCHES {
        for partition in 0..2 {
            let batch = batch([value(partition, offset)]);
            assert_eq!(client.produce("t", partition, batch), Ok(offset));
        }
    }
    broker.stop();
    broker
}

pub fn segment_holding(broker: &Broker, marker: &str) -> PathBuf {
    let path = damage(&broker.data_dir, ".log", marker);
    let flipped = marker.replacen('<', "=", 1);
    assert_eq!(damage(&broker.data_dir, ".log", &flipped), path);
    path
}

#[track_caller]
fn assert_reported(broker: &Broker, path: &Path) {
    let (log, name) = (broker.log(), path.file_name().unwrap().to_str().unwrap());
    let is_report = |line: &str| line.contains("ERROR") && line.contains(name);
    assert!(log.lines().any(is_report), "{name} is not reported");
}

/// Partition 0 serves only true records up to the damage, and is then offline. Partition 1 is whole.
fn assert_contained(broker: &mut Broker, path: &Path, damaged_offset: i64) {
    broker.start();
    let mut client = broker.client();
    let mut next = 0;
    let code = loop {
        let data = client.fetch("t", 0, next);
        if data.error_code.is_error() {
            break data.error_code;
        }
        let records = records(&data);
        assert!(!records.is_empty());
        for record in records {
            assert!(record == (next, value(0, next)) && next < damaged_offset);
            next += 1;
        }
    };
    assert_eq!(code, ErrorCode::KAFKA_STORAGE_ERROR);
    assert_eq!(client.produce("t", 0, batch(["more"])), Err(code));
    assert_reported(broker, path);
    assert_eq!(broker.metrics().sum("ringlane_offline_partitions"), 1.0);

    let intact = (0..BATCHES).map(|offset| value(1, offset));
    assert!(client.values("t", 1).into_iter().eq(intact));
    assert_eq!(client.produce("t", 1, batch(["more"])), Ok(BATCHES));
}

#[test]
fn a_flipped_bit_in_a_segment_takes_its_partition_offline() {
    let mut broker = broker_with_segments();
    let path = damage(&broker.data_dir, ".log", "<0:9>");
    let damaged = fs::read(&path).unwrap();
    assert_contained(&mut broker, &path, 9);
    assert!(fs::read(&path).unwrap() == damaged);

    // With the file restored, nothing is missing.
    broker.stop();
    damage(&broker.data_dir, ".log", "=0:9>");
    broker.start();
    assert_eq!(broker.client().values("t", 0).len() as i64, BATCHES);
}

#[test]
fn a_cut_segment_takes_its_partition_offline() {
    let mut broker = broker_with_segments();
    let path = segment_holding(&broker, "<0:9>");
    fs::write(&path, &fs::read(&path).unwrap()[..4096]).unwrap();
    assert_contained(&mut broker, &path, 9);
}

#[test]
fn a_missing_segment_takes_its_partition_offline() {
    let mut broker = broker_with_segments();
    let path = segment_holding(&broker, "<0:9>");
    fs::remove_file(&path).unwrap();
    assert_contained(&mut broker, &path, 9);
}

#[test]
fn damaged_indexes_never_give_a_wrong_record() {
    let mut broker = broker_with_segments();
    let mut files = snapshot(&broker.data_dir);
    files.retain(|path, _| path.extension().is_some_and(|kind| kind == "index"));
    assert!(files.len() > 2);
    for (n, (path, bytes)) in files.into_iter().enumerate() {
        match n % 3 {
            0 => fs::remove_file(path),
            1 => fs::write(path, vec![0x55; bytes.len()]),
            _ => fs::write(path, []),
        }
        .unwrap();
    }
    broker.start();
    let mut client = broker.client();
    for offset in (0..BATCHES).rev() {
        assert!(records(&client.fetch("t", 0, offset))[0] == (offset, value(0, offset)));
    }
}

#[test]
fn damage_inside_a_journal_takes_its_shard_offline_and_changes_no_file() {
    let mut broker = Broker::started(&["--shards", "2"]);
    let mut client = broker.client();
    client.create_topic("t", 2, &[]);
    for (partition, value) in [(0, "<first>"), (0, "<second>"), (1, "<other>")] {
        client.produce("t", partition, batch([value])).unwrap();
    }
    broker.kill();
    let path = damage(&broker.data_dir, "journal", "<first>");
    let before = snapshot(path.parent().unwrap());

    broker.start();
    let mut client = broker.client();
    let code = ErrorCode::KAFKA_STORAGE_ERROR;
    assert_eq!(client.fetch("t", 0, 0).error_code, code);
    assert_eq!(client.offset("t", 0, LATEST), Err(code));
    assert_eq!(client.produce("t", 0, batch(["more"])), Err(code));
    assert_eq!(client.values("t", 1), ["<other>"]);
    assert_reported(&broker, &path);
    assert_eq!(broker.metrics().sum("ringlane_offline_partitions"), 1.0);
    broker.stop();

    // Its partitions cannot be handed to other shards either.
    broker.set_flag("--shards", 1);
    broker.spawn();
    assert_eq!(broker.wait_exit().code(), Some(1));
    assert!(snapshot(path.parent().unwrap()) == before);

    damage(&broker.data_dir, "journal", "=first>");
    broker.start();
    assert_eq!(broker.client().values("t", 0), ["<first>", "<second>"]);
}

#[test]
fn after_a_stop_even_the_last_write_is_known_to_be_damaged_and_not_torn() {
    let mut broker = Broker::started(&["--shards", "1"]);
    broker.client().create_topic("t", 1, &[]);
    broker.client().produce("t", 0, batch(["<last>"])).unwrap();
    broker.stop();
    let path = damage(&broker.data_dir, "journal", "<last>");
    broker.start();
    let code = broker.client().fetch("t", 0, 0).error_code;
    assert_eq!(code, ErrorCode::KAFKA_STORAGE_ERROR);
    assert_reported(&broker, &path);
}

#[test]
fn damaged_metadata_stops_the_start_and_changes_no_file() {
    for topic in ["first-topic", "last-topic"] {
        let mut broker = Broker::started(&["--shards", "1"]);
        broker.client().create_topic("first-topic", 1, &[]);
        broker.client().create_topic("last-topic", 1, &[]);
        let mut client = broker.client();
        client.produce(topic, 0, batch(["precious"])).unwrap();
        broker.stop();
        let path = damage(&broker.data_dir.join("controller"), "journal", topic);
        let before = snapshot(&broker.data_dir);
        broker.spawn();
        wait_until("the start to fail", || {
            assert!(!broker.is_ready(), "{topic} was dropped");
            broker.exit_status().is_some()
        });
        assert_eq!(broker.wait_exit().code(), Some(1));
        let report = format!("{} is damaged", path.display());
        assert!(broker.log().contains(&report));
        assert!(snapshot(&broker.data_dir) == before);
    }
}
