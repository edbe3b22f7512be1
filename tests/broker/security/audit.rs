//! The audit log. `every_api` shows that each change is in it.

use std::collections::BTreeSet;
use std::thread;

use ringlane_common::config::Mechanism;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::Secured;
use crate::support::*;

pub const AUDITED: &str = "audit.log.enable=true";

fn has(record: &Value, fields: &Value) -> bool {
    fields
        .as_object()
        .unwrap()
        .iter()
        .all(|(name, value)| record[name] == *value)
}

#[track_caller]
fn wait_for_record(admin: &mut Client, fields: Value) -> Value {
    eventually(&fields.to_string(), || {
        admin.audit_log().into_iter().find(|it| has(it, &fields))
    })
}

#[test]
fn it_tells_who_did_what_from_where_and_holds_no_secret() {
    let secured = Secured::started(&[AUDITED]);
    let (admin, ann) = (&mut secured.client("admin"), &mut secured.new_user("ann"));
    admin.create_topic("t", 2, &[("retention.ms", "5")]);
    let created = wait_for_record(
        admin,
        json!({"operation": "CreateTopics", "resource_name": "t"}),
    );
    assert_eq!(
        keys_of(&created),
        "address client_id details id listener node operation outcome port principal resource_name resource_type time type"
    );
    let expected = json!({
        "type": "change", "outcome": "success", "principal": "User:admin", "address": "127.0.0.1",
        "port": admin.stream.local_addr().unwrap().port(), "listener": "sasl_plaintext", "client_id": "test",
        "details": {"partitions": 2, "replication_factor": -1, "settings": {"retention.ms": "5"}},
    });
    assert!(has(&created, &expected), "{created}");

    ann.call(&delete_topic_request("t"));
    wait_for_record(
        admin,
        json!({"type": "denial", "principal": "User:ann", "resource_type": "Topic", "resource_name": "t"}),
    );
    wait_for_record(
        admin,
        json!({"type": "login", "outcome": "success", "principal": "User:ann", "mechanism": "SCRAM-SHA-256"}),
    );
    wait_for_record(
        admin,
        json!({"resource_type": "User", "resource_name": "admin", "principal": "Node:bootstrap"}),
    );
    wait_for_record(
        admin,
        json!({"resource_type": "User", "resource_name": "ann", "principal": "User:admin"}),
    );
    admin.call(&MetadataRequest {
        allow_auto_topic_creation: true,
        ..metadata_request("automatic")
    });
    wait_for_record(
        admin,
        json!({"resource_name": "automatic", "outcome": "success", "principal": "User:admin"}),
    );
    admin.call(&create_topic_request(
        "u",
        1,
        1,
        &[("ssl.key.password", "hunter2")],
    ));
    wait_for_record(
        admin,
        json!({"resource_name": "u", "outcome": "failure", "reason": "INVALID_CONFIG"}),
    );

    let file = secured.broker.home.path().join("source.properties");
    let source = Secured::started(&[]);
    let login = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.username=admin\nsasl.password={}",
        password_of("admin")
    );
    std::fs::write(&file, login).unwrap();
    source.client("admin").create_topic("theirs", 1, &[]);
    Session::at(&secured.sasl).as_user("admin").run(&format!(
        "mirror create m --source {} --source-config {}",
        source.sasl,
        file.display()
    ));
    wait_for_record(
        admin,
        json!({"resource_type": "Mirror", "resource_name": "m", "outcome": "success"}),
    );
    wait_for_record(
        admin,
        json!({"resource_name": "theirs", "principal": "Mirror:m"}),
    );

    secured
        .stranger()
        .try_log_in(Mechanism::Plain, "ann\n\"}", "hunter2");
    wait_for_record(
        admin,
        json!({"type": "login", "outcome": "failure", "principal": "User:ann\n\"}"}),
    );
    let whole = json!(admin.audit_log()).to_string();
    for secret in ["hunter2", "pass:word", "0123456789abc"] {
        assert!(!whole.contains(secret), "{secret} is in {whole}");
    }
}

#[test]
fn no_client_writes_trims_alters_or_deletes_it_even_once_it_is_off() {
    let mut secured = Secured::started(&[AUDITED]);
    for is_on in [true, false] {
        let before = secured.client("admin").audit_log();
        let admin = Session::at(&secured.sasl).as_user("admin");
        for command in [
            "produce",
            "topic delete",
            "topic trim --before end",
            "topic alter --set retention.ms=1",
            "topic alter --partitions 2",
        ] {
            let error = admin
                .pipe(&format!("{command} {AUDIT_TOPIC}"), "x\n")
                .expect_err(command);
            assert!(
                error.contains("INVALID_") || error.contains("POLICY_VIOLATION"),
                "{command}: {error}"
            );
        }
        let set = |name: &str, value: &str| {
            let configs = vec![IncrementalAlterableConfig {
                name: name.into(),
                value: Some(value.into()),
                ..Default::default()
            }];
            let resources = vec![IncrementalAlterConfigsResource {
                resource_type: 4,
                resource_name: String::new(),
                configs,
            }];
            let response = secured
                .client("admin")
                .call(&IncrementalAlterConfigsRequest {
                    resources,
                    validate_only: false,
                });
            response.responses[0].error_code.is_ok()
        };
        assert!(!set("audit.log.enable", "false") && !set("audit.log.retention.ms", "1"));
        // The cluster's defaults for topics do not reach it.
        assert!(set("message.max.bytes", "100") && set("min.insync.replicas", "3"));
        assert!(
            set("log.retention.ms", "1")
                && set("log.retention.bytes", "1")
                && set("log.cleanup.policy", "compact")
        );
        let settings: Value =
            serde_json::from_str(&admin.run(&format!("topic describe {AUDIT_TOPIC} --json")))
                .unwrap();
        for (name, value) in [
            ("retention.ms", "31536000000"),
            ("retention.bytes", "-1"),
            ("cleanup.policy", "delete"),
        ] {
            assert!(
                settings["settings"]
                    .as_array()
                    .unwrap()
                    .contains(&json!({"name": name, "source": "topic", "value": value})),
                "{settings}"
            );
        }
        let after = secured.client("admin").audit_log();
        assert_eq!(after[..before.len()], before);
        assert_eq!(after.len() > before.len(), is_on);
        secured.broker.flags.retain(|it| !it.ends_with(AUDITED));
        secured.broker.stop();
        secured.broker.start();
    }
    let mut off = Broker::started(&[]);
    assert!(
        off.client()
            .call(&create_topic_request(AUDIT_TOPIC, 1, 1, &[]))
            .topics[0]
            .error_code
            .is_error()
    );
    off.stop();
}

#[test]
fn an_acknowledged_change_is_in_it_after_any_crash_and_so_is_every_other_that_was_made() {
    let mut secured = Secured::started(&[AUDITED]);
    let mut acknowledged = BTreeSet::new();
    for round in 0..8 {
        let clients = [(); 3].map(|()| secured.client("admin"));
        thread::scope(|scope| {
            let creators =
                Vec::from_iter(clients.into_iter().enumerate().map(|(place, mut client)| {
                    scope.spawn(move || {
                        let create = |number| {
                            let name = format!("t-{round}-{place}-{number}");
                            let response = client
                                .try_call(&create_topic_request(&name, 1, 1, &[]))
                                .ok()?;
                            response.topics[0].error_code.is_ok().then_some(name)
                        };
                        Vec::from_iter((0..20).map_while(create))
                    })
                }));
            wait_until("some changes", || {
                secured
                    .client("admin")
                    .topic(&format!("t-{round}-0-{round}"))
                    .error_code
                    .is_ok()
            });
            secured.broker.kill();
            acknowledged.extend(creators.into_iter().flat_map(|it| it.join().unwrap()));
        });
        secured.broker.start();
    }
    let admin = &mut secured.client("admin");
    let all = admin
        .call(&MetadataRequest {
            topics: None,
            ..Default::default()
        })
        .topics;
    let made = BTreeSet::from_iter(
        all.into_iter()
            .filter(|it| !it.is_internal)
            .filter_map(|it| it.name),
    );
    assert!(acknowledged.len() > 20 && acknowledged.is_subset(&made));
    wait_until("every change to be in the audit log", || {
        let log = admin.audit_log();
        let named = |outcomes: &[&str]| {
            let records = log.iter().filter(|it| {
                it["operation"] == "CreateTopics"
                    && outcomes.iter().any(|wanted| it["outcome"] == *wanted)
            });
            BTreeSet::from_iter(records.map(|it| it["resource_name"].as_str().unwrap().to_owned()))
        };
        assert!(named(&["success"]).is_subset(&made));
        acknowledged.is_subset(&named(&["success"]))
            && made.is_subset(&named(&["success", "unknown"]))
    });
}

#[test]
fn a_flood_of_failures_is_counted_and_a_stop_loses_none_of_the_count() {
    let mut secured = Secured::started(&[AUDITED, "connection.failed.authentication.delay.ms=0"]);
    let ann = &mut secured.new_user("ann");
    secured.client("admin").create_topic("t", 1, &[]);
    for number in 0..1000 {
        assert_eq!(
            ann.produce("t", 0, batch(["a"])),
            Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
        );
        if number < 300 {
            let mut stranger = secured.stranger();
            stranger.call(&SaslHandshakeRequest {
                mechanism: "SCRAM-SHA-256".into(),
            });
            assert!(stranger.send_token("nonsense").error_code.is_error());
        }
    }
    secured.broker.stop();
    secured.broker.start();
    let log = secured.client("admin").audit_log();
    for (kind, expected) in [("denial", 1000), ("login", 300)] {
        let records = log
            .iter()
            .filter(|it| it["type"] == kind && it["outcome"] == "failure");
        let counts = Vec::from_iter(records.map(|it| it["count"].as_u64().unwrap_or(1)));
        assert_eq!(counts.iter().sum::<u64>(), expected, "{kind}");
        assert!(counts.len() < 150, "{} records of {kind}", counts.len());
    }
}

#[test]
fn a_command_that_has_the_rights_it_needs_causes_no_denial() {
    let secured = Secured::started(&[AUDITED]);
    secured.new_user("ann");
    let [admin, ann] = ["admin", "ann"].map(|it| Session::at(&secured.sasl).as_user(it));
    admin.run("topic create t");
    admin.run("acl allow --principal ann --operation read,write --topic t");
    ann.pipe("produce t", "a\n").unwrap();
    ann.run("consume t --until-end");
    ann.run("topic list");
    assert_eq!(
        secured
            .broker
            .metrics()
            .try_sum_with("ringlane_denials_total", "")
            .unwrap_or(0.0),
        0.0
    );
}
