//! Connections that move to the shard that owns their partition.

use std::time::{Duration, Instant};

use ringlane_common::security::acl::{Operation, Permission, Resource};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::Secured;
use crate::support::*;

fn moves(broker: &Broker) -> f64 {
    broker.metrics().sum("ringlane_moved_connections_total")
}

#[test]
fn a_connection_that_moves_keeps_its_order_its_user_and_the_expiry_of_its_login() {
    const LOGIN_LIFETIME: Duration = Duration::from_secs(20);
    let lifetime = format!("connections.max.reauth.ms={}", LOGIN_LIFETIME.as_millis());
    let secured = Secured::started(&[&lifetime]);
    let mut admin = secured.client("admin");
    admin.create_topic("t", 2, &[]);
    admin.create_topic("other", 1, &[]);
    let write = Operation::Write;
    admin.create_acls([acl(Permission::Allow, "ann", write, Resource::Topic, "t")]);
    let (mut ann, logged_in) = (secured.new_user("ann"), Instant::now());

    // The two partitions are on different shards, so the connection must move for at least one.
    let mut next = [0; 2];
    for partition in [0, 1].into_iter().cycle() {
        let request = produce_request("t", -1, [(partition, batch(["a"]))]);
        for _ in 0..12 {
            let ids: Vec<_> = (0..50).map(|_| ann.send(&request).unwrap()).collect();
            for id in ids {
                let response = ann.receive::<ProduceRequest>(id).unwrap();
                assert_eq!(appended(&response), [Ok(next[partition as usize])]);
                next[partition as usize] += 1;
            }
        }
        if moves(&secured.broker) >= 2.0 {
            break;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    let denied = ann.produce("other", 0, batch(["a"]));
    assert_eq!(denied, Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    std::thread::sleep(LOGIN_LIFETIME.saturating_sub(logged_in.elapsed()));
    assert!(ann.try_call(&metadata_request("t")).is_err());
}

#[test]
fn producers_and_consumers_lose_nothing_as_their_tls_connections_move() {
    let authority = Authority::new("ca");
    let mut broker = Broker::new(&["--shards=4"]);
    broker.flags.extend(authority.identity("broker"));
    let port = broker.listen("ssl");
    broker.start();
    let trust = format!("--tls-ca={}", authority.path("ca.pem"));
    let bench = "bench --json --partitions=1 --producers=2 --groups=2 --rate=1000 --duration=4s";
    wait_until("a connection to move", || {
        let report = Session::at(&port).with([&trust]).run(bench);
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert_eq!(
            (&report["lost"], &report["duplicated"]),
            (&0.into(), &0.into())
        );
        moves(&broker) > 0.0
    });
    let dropped = (broker.metrics()).try_sum_with("ringlane_dropped_connections_total", "");
    assert_eq!(dropped, None);
}
