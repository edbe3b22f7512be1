//! Quotas, and the limit on one address's connections.

use std::time::{Duration, Instant};

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::Secured;
use crate::support::*;

const PRODUCED: &str = "producer_byte_rate";
const FETCHED: &str = "consumer_byte_rate";

fn open_broker() -> (Secured, Client) {
    let secured = Secured::started(&["allow.everyone.if.no.acl.found=true"]);
    let mut admin = secured.client("admin");
    admin.create_topic("t", 1, &[]);
    (secured, admin)
}

/// Returns the pause that the broker asks for, in seconds.
fn produce(client: &mut Client, bytes: usize) -> i32 {
    let response = client.call(&produce_request("t", -1, [(0, batch([vec![0; bytes]]))]));
    assert!(appended(&response)[0].is_ok());
    response.throttle_time_ms / 1000
}

#[test]
fn a_users_connections_share_its_quota_across_shards_until_it_is_lifted() {
    let (mut secured, mut admin) = open_broker();
    ["ann", "bob"]
        .into_iter()
        .for_each(|user| admin.create_user(user));
    admin.set_quota(None, PRODUCED, Some(100.0)).unwrap();
    secured.broker.kill_and_start();

    // Connections are dealt to the shards in turn. Each produce is worth 1,000 s.
    let mut clients = ["ann", "ann", "bob"].map(|user| secured.client(user));
    let pauses = clients
        .each_mut()
        .map(|client| (produce(client, 100_000) + 500) / 1000);
    assert_eq!(pauses, [1, 2, 1]);

    let paused = &mut clients[0];
    let id = paused.send(&metadata_request("t")).unwrap();
    paused.set_patience(Duration::from_millis(300));
    assert!(paused.receive::<MetadataRequest>(id).is_err());
    paused.set_patience(TIMEOUT);
    secured
        .client("admin")
        .set_quota(None, PRODUCED, None)
        .unwrap();
    paused.receive::<MetadataRequest>(id).unwrap();
    assert_eq!(produce(paused, 100_000), 0);
    assert!(
        secured
            .broker
            .metrics()
            .sum("ringlane_throttled_seconds_total")
            > 3000.0
    );
}

#[test]
fn a_consumer_that_ignores_its_pauses_reads_no_faster_than_its_quota() {
    let (secured, mut admin) = open_broker();
    let mut ann = secured.new_user("ann");
    (0..30).for_each(|_| _ = produce(&mut admin, 10_000));
    admin
        .set_quota(Some("ann"), FETCHED, Some(100_000.0))
        .unwrap();
    let start = Instant::now();
    assert_eq!(ann.values("t", 0).len(), 30);
    assert!(start.elapsed() > Duration::from_millis(1900));

    admin.set_quota(Some("ann"), FETCHED, Some(1.0)).unwrap();
    let fetch = || secured.client("ann").call(&fetch_request("t", [(0, 0)]));
    assert_eq!(records(&fetch().responses[0].partitions[0]).len(), 1);
    let on_a_new_connection = fetch();
    assert!(
        on_a_new_connection.responses.is_empty()
            && on_a_new_connection.throttle_time_ms > 1_000_000
    );
    let in_a_session = secured.client("ann").call(&FetchRequest {
        session_id: 1,
        session_epoch: 1,
        ..fetch_request("t", [(0, 0)])
    });
    assert!(in_a_session.responses.is_empty() && in_a_session.throttle_time_ms > 1_000_000);
}

#[test]
fn a_quota_that_cannot_be_held_to_is_refused() {
    let (_secured, mut admin) = open_broker();
    for (key, rate) in [
        (PRODUCED, 0.0),
        (PRODUCED, 0.5),
        (FETCHED, f64::NAN),
        (FETCHED, 1e300),
        ("other", 1.0),
    ] {
        assert_eq!(
            admin.set_quota(None, key, Some(rate)),
            Err(ErrorCode::INVALID_REQUEST),
            "{key}={rate}"
        );
    }
    assert_eq!(
        admin.call(&DescribeClientQuotasRequest::default()).entries,
        Some(Vec::new())
    );
}

#[test]
fn an_address_has_only_so_many_connections_at_once() {
    for (setting, limit) in [
        ("max.connections.per.ip.overrides=192.0.2.1:9", 2),
        ("max.connections.per.ip.overrides=127.0.0.1:3", 3),
    ] {
        let broker = Broker::started(&[
            "--shards=2",
            "--set=max.connections.per.ip=2",
            "--set",
            setting,
        ]);
        let connect = || {
            Some(broker.client())
                .and_then(|mut client| client.try_call(&metadata_request("t")).ok().map(|_| client))
        };
        let mut open: Vec<_> = (0..limit + 2).filter_map(|_| connect()).collect();
        assert_eq!(open.len(), limit);
        open.pop();
        eventually("room for another", connect);
    }
}

#[test]
fn a_client_past_its_share_of_request_time_is_throttled_and_no_other() {
    let (secured, mut admin) = open_broker();
    let mut ann = secured.new_user("ann");
    let pause = |client: &mut Client| client.call(&metadata_request("t")).throttle_time_ms;
    admin
        .set_quota(Some("ann"), "request_percentage", Some(0.001))
        .unwrap();
    let first = eventually("a pause", || Some(pause(&mut ann)).filter(|it| *it > 100));
    let began = Instant::now();
    assert!(first <= 1000 && pause(&mut ann) <= 1000);
    assert!(began.elapsed() > Duration::from_millis(first as u64 / 2));
    assert_eq!(pause(&mut admin), 0);
    admin
        .set_quota(Some("ann"), "request_percentage", None)
        .unwrap();
    assert_eq!(pause(&mut ann), 0);
}

#[test]
fn creating_and_deleting_partitions_counts_against_the_mutation_rate() {
    let (secured, mut admin) = open_broker();
    admin.create_user("ann");
    admin
        .set_quota(Some("ann"), "controller_mutation_rate", Some(0.01))
        .unwrap();
    let create = |version, name: &str, validate_only| {
        let request = CreateTopicsRequest {
            validate_only,
            ..create_topic_request(name, 10, 1, &[])
        };
        let response = secured.client("ann").call_version(version, &request);
        (
            response.topics[0].error_code,
            response.throttle_time_ms > 100_000,
        )
    };
    // Neither a trial nor a refusal counts.
    assert_eq!(create(7, "a", true), (ErrorCode::NONE, false));
    assert_eq!(
        create(7, "t", false),
        (ErrorCode::TOPIC_ALREADY_EXISTS, false)
    );
    assert_eq!(create(7, "a", false).0, ErrorCode::NONE);
    assert_eq!(
        create(7, "b", false),
        (ErrorCode::THROTTLING_QUOTA_EXCEEDED, true)
    );
    let deleted = secured.client("ann").call(&delete_topic_request("a"));
    assert_eq!(
        deleted.responses[0].error_code,
        ErrorCode::THROTTLING_QUOTA_EXCEEDED
    );
    // A client too old to know that error is only throttled.
    assert_eq!(create(5, "b", false), (ErrorCode::NONE, true));
    admin.create_topic("c", 10, &[]);
}

#[test]
fn an_address_opens_connections_only_so_fast() {
    let (secured, mut admin) = open_broker();
    let mut limit = |address: Option<&str>, value: f64| {
        let entry = AlterQuotaEntry {
            entity: vec![EntityData {
                entity_type: "ip".into(),
                entity_name: address.map(Into::into),
            }],
            ops: vec![OpData {
                key: "connection_creation_rate".into(),
                value,
                remove: false,
            }],
        };
        admin
            .call(&AlterClientQuotasRequest {
                entries: vec![entry],
                validate_only: false,
            })
            .entries[0]
            .error_code
    };
    let admitted = || {
        let began = Instant::now();
        let clients = [(); 40].map(|()| secured.broker.client());
        let answers = clients.map(|mut it| it.try_call(&ApiVersionsRequest::default()));
        (answers.iter().flatten().count(), began.elapsed())
    };
    assert_eq!(limit(Some("a name"), 1.0), ErrorCode::INVALID_REQUEST);
    assert_eq!(limit(None, 2.0), ErrorCode::NONE);
    let (count, taken) = admitted();
    assert!(
        (2..=5 + 2 * taken.as_secs() as usize).contains(&count),
        "{count} in {taken:?}"
    );
    assert_eq!(limit(Some("127.0.0.1"), 1000.0), ErrorCode::NONE);
    assert_eq!(admitted().0, 40);
}

#[test]
fn a_request_whose_client_has_left_during_its_throttle_is_not_carried_out() {
    let (secured, mut admin) = open_broker();
    let mut ann = secured.new_user("ann");
    admin
        .set_quota(Some("ann"), "controller_mutation_rate", Some(0.01))
        .unwrap();
    assert!(
        ann.call_version(5, &create_topic_request("a", 10, 1, &[]))
            .throttle_time_ms
            > 0
    );
    Session::at(&secured.sasl)
        .as_user("ann")
        .assert_fails("topic delete a", "controller_mutation_rate is used up");
    ann.send(&delete_topic_request("a")).unwrap();
    ann.stream.shutdown(std::net::Shutdown::Write).unwrap();
    admin
        .set_quota(Some("ann"), "controller_mutation_rate", None)
        .unwrap();
    ann.assert_closed();
    assert_eq!(admin.topic("a").error_code, ErrorCode::NONE);
}
