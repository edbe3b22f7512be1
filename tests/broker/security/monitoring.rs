//! What monitoring shows of users and certificates, and to whom.

use ringlane_common::security::acl::{CLUSTER, Operation, Permission, Resource};
use serde_json::Value;

use super::Secured;
use crate::support::*;

#[test]
fn top_needs_the_right_to_describe_the_cluster_and_leaves_out_hidden_topics() {
    let secured = Secured::started(&[]);
    let mut admin = secured.client("admin");
    admin.create_user("ann");
    let allow = |resource, name| {
        acl(
            Permission::Allow,
            "ann",
            Operation::Describe,
            resource,
            name,
        )
    };
    admin.create_acls([allow(Resource::Topic, "shown")]);
    for topic in ["shown", "hidden"] {
        admin.create_topic(topic, 1, &[]);
    }
    let ann = Session::at(&secured.sasl).as_user("ann");
    ann.assert_fails("cluster top", "CLUSTER_AUTHORIZATION_FAILED");
    assert!(
        ann.run("topic list --json")
            .contains(r#""size_bytes":null"#)
    );
    assert!(ann.run("cluster describe").contains("unknown"));
    ann.run("cluster wait");

    admin.create_acls([allow(Resource::Cluster, CLUSTER)]);
    for topic in ["shown", "hidden"] {
        admin.produce(topic, 0, batch([[0; 50_000]])).unwrap();
    }
    let text = ann.run("cluster top --json");
    assert!(!text.contains("hidden"), "{text}");
    let top: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(top["topics"][0]["name"], "shown");
    assert_eq!(top["users"][0]["name"], "admin");
}

#[test]
fn the_expiry_of_certificates_is_a_metric_that_follows_their_renewal() {
    let authority = Authority::new("ca");
    let issue = |year| {
        let mut params = certificate_for("broker");
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        authority.issue("broker", params);
    };
    issue(2100);
    let client_ca = format!("--tls-client-ca={}", authority.path("ca.pem"));
    let mut broker = Broker::new(&["--shards=1", &client_ca]);
    let _port = broker.listen("ssl");
    broker.flags.extend(authority.identity("broker"));
    broker.start();
    let expiry =
        |file| (broker.metrics()).sum_with("ringlane_certificate_expiry_timestamp_seconds", file);
    let start_of = |year| rcgen::date_time_ymd(year, 1, 1).unix_timestamp() as f64;
    assert_eq!(expiry("tls-cert"), start_of(2100));
    assert_eq!(expiry("tls-client-ca"), start_of(4096));
    issue(2200);
    wait_until("the renewal", || expiry("tls-cert") == start_of(2200));
}
