//! Retention and producer expiry decide alike on every replica, however it got its copy.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use ringlane_protocol::batch::{BatchBuilder, Producer};
use ringlane_protocol::messages::EARLIEST;

use crate::harness::*;
use crate::support::*;

fn days_old(days: i64, producer: Producer) -> Bytes {
    let now_ms = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_millis() as i64;
    let mut builder = BatchBuilder::default();
    builder.push(now_ms - days * 86_400_000, None, Some(b"late"), &[]);
    builder.finish(producer)
}

#[test]
fn a_replica_that_caught_up_on_late_records_keeps_the_fresh_ones_and_knows_every_producer() {
    let mut cluster = Cluster::started(&[
        "log.retention.check.interval.ms=100",
        "producer.id.expiration.check.interval.ms=100",
    ]);
    for topic in ["mixed", "old"] {
        cluster.create_on(topic, &[&ALL], &[]);
    }
    cluster.stop(2);
    cluster.produce("mixed", 0, ["fresh"; 10]);
    let late = days_old(8, idempotent(cluster.any_client().producer_id(), 0));
    let send = |cluster: &Cluster, topic| {
        cluster.at_leader(topic, 0, |mut leader| {
            leader.produce(topic, 0, late.clone())
        })
    };
    let start_of = |cluster: &Cluster, topic| {
        cluster.at_leader(topic, 0, |mut leader| leader.offset(topic, 0, EARLIEST))
    };
    assert_eq!(["mixed", "old"].map(|topic| send(&cluster, topic)), [10, 0]);
    wait_until("retention", || start_of(&cluster, "old") == 1);

    cluster.start(&[2]);
    ["mixed", "old"]
        .iter()
        .for_each(|topic| drop(cluster.settle(topic)));
    cluster.stop(1);
    // Once this one has gone too, the new leader has run retention.
    cluster.at_leader("old", 0, |mut leader| {
        leader.produce("old", 0, days_old(8, Producer::NONE))
    });
    wait_until("retention", || start_of(&cluster, "old") >= 2);
    assert_eq!(start_of(&cluster, "mixed"), 0);
    assert_eq!(["mixed", "old"].map(|topic| send(&cluster, topic)), [10, 0]);
    let logs: String = cluster.nodes.values().map(Broker::log).collect();
    assert!(
        logs.contains("which is past retention.ms") && logs.contains("the leader has deleted them")
    );
}
