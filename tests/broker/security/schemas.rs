//! The schema registry obeys the broker's logins and ACLs.

use std::io::{Read, Write};

use ringlane_common::security::acl::{Operation, Permission, Resource};
use serde_json::{Value, json};

use super::{Secured, tls};
use crate::support::*;

#[test]
fn a_subject_has_the_acls_of_its_topic_and_its_changes_are_audited() {
    let mut secured = Secured::started(&["audit.log.enable=true"]);
    let registry = secured.broker.serve_registry();
    secured.broker.kill_and_start();
    let mut admin = secured.client("admin");
    admin.create_user("ann");
    admin.create_acls(
        [(Operation::Write, "own"), (Operation::Read, "shared")].map(|(operation, topic)| {
            acl(Permission::Allow, "ann", operation, Resource::Topic, topic)
        }),
    );
    let [hidden, shared] = ["hidden", "shared"].map(|it| {
        registry
            .call_as(
                "admin",
                &format!("POST /subjects/{it}-value/versions"),
                &avro_with(&[it]),
            )
            .1["id"]
            .clone()
    });

    let (schema, level) = (avro_with(&["a"]), json!({"compatibility": "NONE"}));
    for (line, body, expected) in [
        ("POST /subjects/own-value/versions", &schema, 200),
        (&format!("GET /schemas/ids/{shared}"), &Value::Null, 200),
        (&format!("GET /schemas/ids/{hidden}"), &Value::Null, 403),
        ("GET /subjects/hidden-value/versions", &Value::Null, 403),
        ("GET /subjects/absent-value/versions", &Value::Null, 403),
        (
            "POST /subjects/shared-value/versions",
            &avro_with(&["shared", "b"]),
            403,
        ),
        ("DELETE /subjects/own-value", &Value::Null, 403),
        ("PUT /config/own-value", &level, 403),
        ("PUT /config", &level, 403),
        ("PUT /mode/new-value", &json!({"mode": "IMPORT"}), 403),
    ] {
        assert_eq!(registry.call_as("ann", line, body).0, expected, "{line}");
    }
    assert_eq!(
        registry.call_as("ann", "GET /subjects", &Value::Null).1,
        json!(["own-value", "shared-value"])
    );
    assert_eq!(registry.ask("GET /subjects"), json!([]));
    assert_eq!(
        registry.call_as("nobody", "GET /subjects", &Value::Null).0,
        401
    );
    let session = Session::at(&secured.sasl).as_user("ann");
    session.run("schema get own-value");
    session.assert_fails("schema get hidden-value", "lacks the right");

    let is_anns = |it: &Value| it["operation"] == "RegisterSchema" && it["principal"] == "User:ann";
    let record = eventually("the audit record", || {
        admin.audit_log().into_iter().find(is_anns)
    });
    assert_eq!(
        ["resource_name", "outcome", "listener"].map(|it| &record[it]),
        ["own-value", "success", "registry"]
    );
}

#[test]
fn a_broker_with_tls_and_logins_has_them_on_the_registry_by_default() {
    let authority = Authority::new("ca");
    let mut broker = Broker::new(&["--shards=1"]);
    let registry = broker.serve_registry();
    broker.flags.extend(authority.identity("broker"));
    broker.flags.extend([
        format!("--listen=sasl_ssl://{}", broker.port),
        format!("--admin-listen={}", broker.admin_port),
        "--data-dir=data".into(),
    ]);
    broker.bootstrap_admin();
    broker.spawn_with_only(&broker.flags.clone());
    broker.wait_ready();
    let (mut stream, mut page) = (
        tls::connect(&authority, &registry.port, &rustls::version::TLS13),
        String::new(),
    );
    stream
        .write_all(b"GET /subjects HTTP/1.1\r\nConnection: close\r\n\r\n")
        .unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(
        page.starts_with("HTTP/1.1 401") && page.contains(r#""error_code":401"#),
        "{page}"
    );
}
