//! Transactions through kill -9, and the commands that show and end them.

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Compression, Producer};
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;

/// Starts a transaction that has written `value` to both partitions of topic `t`.
pub fn open(client: &mut Client, id: &str, value: &str) -> Producer {
    let find = FindCoordinatorRequest {
        key_type: 1,
        coordinator_keys: vec![id.into()],
        ..Default::default()
    };
    let init = InitProducerIdRequest {
        transactional_id: Some(id.into()),
        transaction_timeout_ms: 600_000,
        ..Default::default()
    };
    let given = eventually("a producer id", || {
        client.call(&find);
        Some(client.call(&init)).filter(|it| it.error_code.is_ok())
    });
    let producer = Producer {
        id: given.producer_id,
        epoch: given.producer_epoch,
        base_sequence: 0,
        transactional: true,
    };
    assert!(write(client, id, producer, value).iter().all(Result::is_ok));
    producer
}

pub fn write(
    client: &mut Client,
    id: &str,
    producer: Producer,
    value: &str,
) -> Vec<Result<i64, ErrorCode>> {
    let batch = batch_with(Compression::None, producer, [value]);
    let mut request = produce_request("t", -1, [(0, batch.clone()), (1, batch)]);
    request.transactional_id = Some(id.into());
    appended(&client.call(&request))
}

pub fn end(client: &mut Client, id: &str, producer: Producer, committed: bool) -> ErrorCode {
    let request = EndTxnRequest {
        transactional_id: id.into(),
        producer_id: producer.id,
        producer_epoch: producer.epoch,
        committed,
    };
    eventually("the coordinator", || {
        Some(client.call(&request).error_code).filter(|code| !code.is_retriable())
    })
}

fn run(broker: &Broker, words: &str) -> (bool, String) {
    let mut command = clean_command(BINARY);
    let output = command
        .args(words.split(' '))
        .arg(format!("--bootstrap={}", broker.port))
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn json(broker: &Broker, words: &str) -> Value {
    let (succeeded, text) = run(broker, &format!("{words} --json"));
    assert!(succeeded, "{text}");
    serde_json::from_str(&text).unwrap()
}

/// The last stable offset of a partition, and the producers of its aborted transactions.
pub fn stable(broker: &Broker, partition: i32) -> (i64, Vec<i64>) {
    let request = FetchRequest {
        isolation_level: 1,
        ..fetch_request("t", [(partition, 0)])
    };
    let data = broker
        .client()
        .call(&request)
        .responses
        .remove(0)
        .partitions
        .remove(0);
    let aborted = data.aborted_transactions.into_iter().flatten();
    (
        data.last_stable_offset,
        aborted.map(|it| it.producer_id).collect(),
    )
}

#[test]
fn a_crash_leaves_decided_transactions_decided_and_open_ones_open() {
    let mut broker = Broker::started(&["--shards=2"]);
    let client = &mut broker.client();
    client.create_topic("t", 2, &[]);
    let [aborted, committed, undecided] = ["a", "c", "u"].map(|id| open(client, id, id));
    assert_eq!(end(client, "a", aborted, false), ErrorCode::NONE);
    assert_eq!(end(client, "c", committed, true), ErrorCode::NONE);
    broker.kill_and_start();

    let client = &mut broker.client();
    for partition in [0, 1] {
        wait_until("the markers", || {
            stable(&broker, partition) == (2, vec![aborted.id])
        });
    }
    assert_eq!(
        end(client, "a", aborted, true),
        ErrorCode::INVALID_TXN_STATE
    );
    assert_eq!(end(client, "u", undecided, true), ErrorCode::NONE);
    wait_until("the last marker", || {
        stable(&broker, 0) == (6, vec![aborted.id])
    });
}

#[test]
fn commands_show_what_holds_readers_back_and_end_it() {
    let broker = Broker::started(&["--shards=2"]);
    let client = &mut broker.client();
    client.create_topic("t", 2, &[]);
    assert_eq!(json(&broker, "transaction blocking"), serde_json::json!([]));
    client.produce("t", 1, batch(["before"])).unwrap();
    let producer = open(client, "slow", "held");
    client.produce("t", 1, batch(["behind"])).unwrap();

    let blocker = &json(&broker, "transaction blocking t")[1];
    let shown = [
        "partition",
        "first_offset",
        "offsets_held_back",
        "transactional_id",
        "state",
    ]
    .map(|key| blocker[key].to_string());
    assert_eq!(shown, ["1", "1", "2", "\"slow\"", "\"Ongoing\""]);
    assert_eq!(
        json(&broker, "transaction list")[0]["producer_id"],
        producer.id
    );

    json(&broker, "transaction abort slow");
    wait_until("the abort", || stable(&broker, 1) == (4, vec![producer.id]));
    let late = write(
        client,
        "slow",
        Producer {
            base_sequence: 1,
            ..producer
        },
        "late",
    );
    assert_eq!(late, [Err(ErrorCode::INVALID_PRODUCER_EPOCH); 2]);
    let (succeeded, text) = run(&broker, "transaction abort slow");
    assert!(!succeeded && text.contains("no open transaction"), "{text}");
}

#[test]
fn the_load_generator_reads_back_every_transaction() {
    let broker = Broker::started(&["--shards=2"]);
    let report = json(
        &broker,
        "bench --producers=3 --records=600 --transaction-size=7 --batch-size=0",
    );
    assert_eq!(
        [&report["sent"], &report["received"], &report["duplicated"]],
        [600, 600, 0]
    );
    assert!(report["commit_to_visible_us"]["max"].as_u64().unwrap() > 0);
}
