//! `repair` never lets a transaction take the outcome of its producer's next one.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Marker, Producer, Serial, batches};
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::files::snapshot;
use crate::lost_metadata::assert_does_not_start;
use crate::repair::offline;
use crate::support::*;
use crate::transactions::{end, open, stable, write};

/// Partition 0 of `t`, as a `read_committed` consumer sees it.
fn committed(broker: &Broker) -> Vec<Bytes> {
    let (mut client, mut values, mut offset) = (broker.client(), Vec::new(), 0);
    let end_offset = client.offset("t", 0, LATEST).unwrap();
    assert_eq!(stable(broker, 0).0, end_offset);
    while offset < end_offset {
        let request = FetchRequest {
            isolation_level: 1,
            ..fetch_request("t", [(0, offset)])
        };
        let data = client.call(&request).responses[0].partitions[0].clone();
        assert_eq!(data.error_code, ErrorCode::NONE);
        let mut listed = data.aborted_transactions.unwrap_or_default();
        let mut aborting = BTreeSet::new();
        for batch in batches(&data.records.0.concat().into()).map(Result::unwrap) {
            offset = batch.header.next_offset();
            let begun = listed.extract_if(.., |it| it.first_offset < offset);
            aborting.extend(begun.map(|it| it.producer_id));
            if let Some(marker) = Marker::read(&batch.header, &batch.body) {
                aborting.retain(|id| marker.commits || *id != marker.producer_id);
            } else if batch.header.is_transactional()
                && !aborting.contains(&batch.header.producer_id)
            {
                let mut records = batch.records().unwrap();
                let record = records.next_record().unwrap().unwrap();
                values.push(Bytes::copy_from_slice(record.value.unwrap()));
            }
        }
    }
    values
}

/// Ends the producer's open transaction, and makes it ready for the next.
fn finish(client: &mut Client, producer: &mut Producer, commits: bool) {
    assert_eq!(end(client, "id", *producer, commits), ErrorCode::NONE);
    // The test's client speaks KIP-890's protocol.
    (producer.epoch, producer.base_sequence) = (producer.epoch + 1, 0);
}

fn begin(client: &mut Client, producer: Producer, value: &str) {
    wait_until("the transaction to begin", || {
        write(client, "id", producer, value)
            .iter()
            .all(Result::is_ok)
    });
}

/// One producer's transactions "first" and "second", at offsets 0 and 2, each followed by its marker.
fn broker_with_transactions(first_commits: bool, padding_batches: usize) -> (Broker, Producer) {
    let mut broker = Broker::started(&["--shards", "1", "--memory", "16MiB"]);
    let client = &mut broker.client();
    client.create_topic("t", 2, &[]);
    let mut producer = open(client, "id", "first");
    finish(client, &mut producer, first_commits);
    begin(client, producer, "second");
    finish(client, &mut producer, !first_commits);
    wait_until("the markers", || stable(&broker, 0).0 == 4);
    for _ in 0..padding_batches {
        client.produce("t", 0, batch([vec![0; 300_000]])).unwrap();
    }
    broker.stop();
    (broker, producer)
}

/// Flips a bit of each stored copy of the marker that ends the producer's transaction of that number.
fn damage_marker(directory: &Path, kind: &str, number: i32, commits: bool) {
    let marker = Marker {
        producer_id: 0,
        producer_epoch: 0,
        serial: Serial(number),
        commits,
    };
    let (body, mut count) = (marker.to_batch(0).body, 0);
    for (path, mut bytes) in snapshot(directory) {
        let places = bytes.windows(body.len()).enumerate();
        let places: Vec<_> = places
            .filter(|(_, it)| *it == body)
            .map(|it| it.0)
            .collect();
        if path.to_str().unwrap().contains(kind) && !places.is_empty() {
            places.iter().for_each(|at| bytes[*at] ^= 1);
            fs::write(path, bytes).unwrap();
            count += 1;
        }
    }
    assert!(count > 0, "no {kind} holds the marker");
}

/// Returns the first offset and the outcome of each transaction that is reported for partition 0.
fn repair_and_start(broker: &mut Broker) -> Vec<(i64, String)> {
    let session = offline(broker);
    assert!(session.run("repair --dry-run").contains("their markers"));
    let plan: Value = serde_json::from_str(&session.run("repair --yes --json")).unwrap();
    broker.start();
    let reported = plan["transactions"].as_array().unwrap().iter();
    let describe = |it: &Value| {
        assert_eq!(
            keys_of(it),
            "first_offset last_offset outcome partition producer_id topic"
        );
        let outcome = it["outcome"].as_str().unwrap();
        (it["first_offset"].as_i64().unwrap(), outcome.to_owned())
    };
    reported
        .filter(|it| it["partition"] == 0)
        .map(describe)
        .collect()
}

#[test]
fn an_abort_that_a_segment_lost_stays_an_abort_and_the_next_commit_counts() {
    for loses_checkpoint in [false, true] {
        let (mut broker, _) = broker_with_transactions(false, 40);
        damage_marker(&broker.data_dir.join("logs"), ".log", 0, false);
        if loses_checkpoint {
            for (path, _) in snapshot(&broker.data_dir.join("shards-1")) {
                fs::remove_file(path).unwrap();
            }
        }
        assert_eq!(repair_and_start(&mut broker), [(0, "aborted".into())]);
        assert_eq!(committed(&broker), ["second"]);
    }
}

#[test]
fn a_commit_that_a_segment_lost_is_written_again_from_the_checkpoint() {
    let (mut broker, _) = broker_with_transactions(true, 40);
    damage_marker(&broker.data_dir.join("logs"), ".log", 0, true);
    assert_eq!(repair_and_start(&mut broker), [(0, "committed".into())]);
    assert_eq!(committed(&broker), ["first"]);
}

#[test]
fn an_abort_that_a_journal_lost_stays_an_abort_and_the_next_commit_counts() {
    let (mut broker, _) = broker_with_transactions(false, 0);
    damage_marker(&broker.data_dir.join("shards-1"), "journal", 0, false);
    assert_eq!(repair_and_start(&mut broker), [(0, "aborted".into())]);
    assert_eq!(committed(&broker), ["second"]);
}

#[test]
fn an_abort_that_was_lost_at_the_end_of_a_log_is_not_undone_by_a_later_commit() {
    let (mut broker, mut producer) = broker_with_transactions(true, 0);
    damage_marker(&broker.data_dir.join("shards-1"), "journal", 1, false);
    assert_eq!(repair_and_start(&mut broker), [(2, "aborted".into())]);
    let client = &mut broker.client();
    begin(client, producer, "third");
    finish(client, &mut producer, true);
    wait_until("the marker", || stable(&broker, 0).0 >= 6);
    assert_eq!(committed(&broker), ["first", "third"]);
}

#[test]
fn a_transaction_that_is_aborted_while_open_cannot_commit_in_its_other_partitions() {
    let mut broker = Broker::started(&["--shards", "2"]);
    broker.client().create_topic("t", 2, &[]);
    let producer = open(&mut broker.client(), "id", "open");
    broker.stop();
    fs::write(broker.data_dir.join("shards-1/0/checkpoint"), [7; 4096]).unwrap();
    assert_eq!(repair_and_start(&mut broker), [(0, "aborted".into())]);
    assert_ne!(
        end(&mut broker.client(), "id", producer, true),
        ErrorCode::NONE
    );
    assert_eq!(stable(&broker, 1), (2, vec![producer.id]));
    assert_eq!(committed(&broker), [""; 0]);
}

#[test]
fn a_repair_that_is_cut_short_still_fences_the_producers_of_what_it_aborted() {
    let mut broker = Broker::started(&["--shards", "2"]);
    broker.client().create_topic("t", 2, &[]);
    let producer = open(&mut broker.client(), "id", "open");
    broker.stop();
    fs::write(broker.data_dir.join("shards-1/0/checkpoint"), [7; 4096]).unwrap();
    let obstacle = broker.data_dir.join("repair.draft");
    fs::write(&obstacle, "").unwrap();
    offline(&broker).assert_fails("repair --yes", "Not a directory");
    fs::remove_file(obstacle).unwrap();
    assert_does_not_start(&mut broker);
    let note = broker.data_dir.join("repair.unfenced");
    let noted = fs::read(&note).unwrap();
    offline(&broker).run("repair --yes");

    // As if that run had been cut short at its very end, when no log is damaged any more.
    fs::write(note, noted).unwrap();
    assert_does_not_start(&mut broker);
    offline(&broker).run("repair --yes");
    broker.start();
    assert_ne!(
        end(&mut broker.client(), "id", producer, true),
        ErrorCode::NONE
    );
}
