//! The admin port's login and TLS.

use std::io::{Read, Write};

use base64::prelude::*;
use ringlane_common::security::acl::{CLUSTER, Operation, Permission, Resource};

use super::{Secured, tls};
use crate::support::*;

#[test]
fn a_login_guards_all_but_readiness_and_by_default_metrics() {
    let mut secured = Secured::started(&["admin.login.enable=true"]);
    let status = |broker: &Broker, path: &str| broker.get(path).unwrap().status;
    assert_eq!(
        ["/live", "/ready", "/healthy", "/metrics", "/"].map(|path| status(&secured.broker, path)),
        [200, 200, 200, 200, 401]
    );

    secured
        .broker
        .flags
        .push("--set=admin.metrics.login.enable=true".into());
    secured.broker.kill_and_start();
    assert!(
        secured
            .broker
            .get("/metrics?x")
            .unwrap()
            .head
            .to_lowercase()
            .contains("www-authenticate: basic")
    );
    let metrics = |user: &str, password: &str| {
        let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
        let request = format!("GET /metrics HTTP/1.1\r\nauthorization: Basic {login}\r\n\r\n");
        secured.broker.http(request.as_bytes()).unwrap().status
    };
    secured.new_user("ann");
    assert_eq!(
        ["admin", "ann", "missing"].map(|user| metrics(user, &password_of(user))),
        [200, 403, 401]
    );
    assert_eq!(metrics("admin", ""), 401);
    secured.client("admin").create_acls([acl(
        Permission::Allow,
        "ann",
        Operation::Describe,
        Resource::Cluster,
        CLUSTER,
    )]);
    assert_eq!(metrics("ann", &password_of("ann")), 200);
}

#[test]
fn with_tls_nothing_is_served_in_the_clear() {
    let authority = Authority::new("ca");
    let mut broker = Broker::new(&["--shards=1", "--set=admin.tls.enable=true"]);
    broker.flags.extend(authority.identity("broker"));
    broker.spawn();
    super::wait_for_log(&broker, " ready ");
    assert!(broker.get("/ready").is_err());

    let (mut stream, mut page) = (
        tls::connect(&authority, &broker.admin_port, &rustls::version::TLS13),
        String::new(),
    );
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.starts_with("HTTP/1.1 200") && page.contains("ringlane_stalls_total"));
}

#[test]
fn it_lets_in_only_whom_a_kafka_listener_would() {
    let authority = Authority::new("ca");
    let client_ca = format!("--tls-client-ca={}", authority.path("ca.pem"));
    // The statuses without a login, and with a user's password.
    for (schemes, setting, expected) in [
        ("sasl_plaintext", None, [401, 200]),
        ("ssl sasl_ssl", None, [401, 200]),
        ("ssl", None, [401, 401]),
        ("ssl", Some("admin.login.enable=true"), [401, 200]),
        ("ssl", Some("ssl.client.auth=requested"), [200, 200]),
        ("sasl_plaintext plaintext", None, [200, 200]),
        (
            "plaintext",
            Some("max.connections.per.ip.overrides=127.0.0.1:0"),
            [401, 401],
        ),
    ] {
        let mut broker = Broker::new(&["--shards=1", &client_ca]);
        let _ports: Vec<_> = schemes.split(' ').map(|it| broker.listen(it)).collect();
        broker.bootstrap_admin();
        let mut flags = broker.flags.clone();
        flags.extend(authority.identity("broker"));
        flags.extend(setting.map(|it| format!("--set={it}")));
        flags.push(format!("--admin-listen={}", broker.admin_port));
        broker.spawn_with_only(&flags);
        broker.wait_ready();

        assert_eq!(broker.get("/metrics").unwrap().status, 200);
        let login = BASE64_STANDARD.encode(format!("admin:{}", password_of("admin")));
        for path in ["/", "/console/topics", "/console/overview"] {
            let statuses = ["", &format!("Authorization: Basic {login}\r\n")].map(|header| {
                let request = format!("GET {path} HTTP/1.1\r\n{header}\r\n");
                broker.http(request.as_bytes()).unwrap().status
            });
            assert_eq!(statuses, expected, "{path} with {schemes} and {setting:?}");
        }
    }
}
