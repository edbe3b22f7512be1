//! `ringlane user` and `ringlane acl`, and the options with which commands log in.

use serde_json::{Value, json};

use super::Secured;
use crate::support::*;

#[test]
fn users_are_created_changed_and_deleted() {
    let secured = Secured::started(&[]);
    let (stranger, home) = (Session::at(&secured.sasl), secured.broker.home.path());
    let (admin, ann) = (stranger.as_user("admin"), stranger.as_user("ann"));
    stranger.assert_fails("topic list", "log in with --user");
    ann.assert_fails("topic list", "invalid user name or password");
    Session::at(&secured.broker.port)
        .as_user("admin")
        .assert_fails("topic list", "has no SASL");

    admin
        .pipe("user create ann", &format!("\u{feff}{}\r\n", ann.password))
        .unwrap();
    for mechanism in ["scram-sha-256", "SCRAM-SHA-512", "PLAIN"] {
        ann.run(&format!("topic list --mechanism={mechanism}"));
    }
    admin.assert_fails("user create ann", "exists");
    admin.assert_fails("user alter bob", "does not exist");
    admin.assert_fails("user create ANONYMOUS", "meaning of its own");
    assert!(
        admin
            .pipe("user create bob", "\n")
            .unwrap_err()
            .contains("is empty")
    );
    ann.assert_fails("user alter admin", "CLUSTER_AUTHORIZATION_FAILED");
    let listed: Value = serde_json::from_str(&admin.run("user list --json")).unwrap();
    assert_eq!(
        listed[1],
        json!({"name": "ann", "mechanisms": ["SCRAM-SHA-256", "SCRAM-SHA-512"]})
    );

    admin.pipe("user alter ann", "new one").unwrap();
    ann.assert_fails("topic list", "SASL_AUTHENTICATION_FAILED");
    std::fs::write(home.join("password"), "new one\r\n").unwrap();
    let ann = ann.with([format!(
        "--password-file={}",
        home.join("password").display()
    )]);
    ann.run("topic list");
    admin.run("user delete ann");
    ann.assert_fails("topic list", "SASL_AUTHENTICATION_FAILED");
}

#[test]
fn acls_are_made_listed_and_deleted() {
    let secured = Secured::started(&[
        "group.consumer.min.heartbeat.interval.ms=100",
        "group.consumer.heartbeat.interval.ms=100",
    ]);
    secured.new_user("ann");
    let [admin, ann] = ["admin", "ann"].map(|user| Session::at(&secured.sasl).as_user(user));
    let count = |words| {
        serde_json::from_str::<Vec<Value>>(&admin.run(words))
            .unwrap()
            .len()
    };
    admin.run("topic create app-1");
    ann.assert_fails("produce app-1", "TOPIC_AUTHORIZATION_FAILED");

    admin.run("acl allow --principal ann --operation read,Write --topic app- --prefixed");
    admin.run("acl allow --principal User:ann --operation read --group g --host 127.0.0.0/8");
    ann.pipe("produce app-1", "one\n").unwrap();
    assert_eq!(ann.run("consume app-1 --group g --max-records 1"), "one\n");
    admin.run("acl deny --principal * --operation write --topic app-1");
    ann.assert_fails("produce app-1", "AUTHORIZATION_FAILED");

    admin.assert_fails("acl allow --principal ann --operation read", "--topic");
    admin.assert_fails(
        "acl allow --principal ann --operation read --topic app* --prefixed",
        "leave it out",
    );
    admin.assert_fails(
        "acl deny --principal ann --operation all --cluster --host here",
        "host",
    );
    admin.assert_fails("acl delete", "which ACLs");
    assert_eq!(
        [
            count("acl list --json"),
            count("acl delete --principal ann --dry-run --json")
        ],
        [4, 3]
    );
    assert_eq!(
        [
            count("acl delete --topic app-1 --json"),
            count("acl list --json")
        ],
        [1, 3]
    );
    ann.pipe("produce app-1", "two\n").unwrap();
}
