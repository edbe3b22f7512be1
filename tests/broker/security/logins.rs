//! SASL.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use ringlane_common::config::Mechanism::{self, *};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::{Secured, wait_for_log};
use crate::support::*;

const MECHANISMS: [Mechanism; 3] = [ScramSha256, ScramSha512, Plain];

fn holds(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| holds(&entry.unwrap().path(), text)),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(text),
    }
}

#[test]
fn each_mechanism_admits_the_password_and_treats_a_wrong_one_as_an_unknown_user() {
    let secured = Secured::started(&[]);
    let user = "a=b,é";
    secured.client("admin").create_user(user);
    for mechanism in MECHANISMS {
        let mut client = secured.stranger();
        assert_eq!(
            client
                .try_log_in(mechanism, user, &password_of(user))
                .error_code,
            ErrorCode::NONE
        );
        assert_eq!(
            client.topic("t").error_code,
            ErrorCode::TOPIC_AUTHORIZATION_FAILED
        );

        let [wrong, unknown] = [user, "missing"].map(|name| {
            let mut client = secured.stranger();
            let response = client.try_log_in(mechanism, name, &password_of("admin"));
            client.assert_closed();
            response
        });
        assert_eq!(wrong.error_code, ErrorCode::SASL_AUTHENTICATION_FAILED);
        assert_eq!(wrong, unknown);
    }
    wait_for_log(&secured.broker, "user=\"missing\"");
    assert!(!secured.broker.log().contains("pass:word"));
    let metadata = secured.broker.data_dir.join("controller");
    assert!(holds(&metadata, user) && !holds(&metadata, "pass:word"));
}

#[test]
fn an_unknown_users_salt_looks_real_and_outlasts_a_restart() {
    let mut secured = Secured::started(&[]);
    let challenge = |secured: &Secured, user: &str| {
        let mut client = secured.stranger();
        client.call(&SaslHandshakeRequest {
            mechanism: "SCRAM-SHA-512".into(),
        });
        let challenge = client.send_token(format!("n,,n={user},r=nonce")).auth_bytes;
        str::from_utf8(&challenge)
            .unwrap()
            .split_once(",s=")
            .unwrap()
            .1
            .to_owned()
    };
    let [real, one, other] = ["admin", "one", "other"].map(|user| challenge(&secured, user));
    assert_eq!(one.len(), real.len());
    assert_ne!(one, other);
    secured.broker.kill_and_start();
    assert_eq!(challenge(&secured, "one"), one);
}

#[test]
fn a_mechanism_that_is_not_enabled_is_refused_with_the_list() {
    let secured = Secured::started(&["sasl.enabled.mechanisms=SCRAM-SHA-512"]);
    let request = SaslHandshakeRequest {
        mechanism: "PLAIN".into(),
    };
    let mut client = secured.stranger();
    let response = client.call(&request);
    assert_eq!(response.error_code, ErrorCode::UNSUPPORTED_SASL_MECHANISM);
    assert_eq!(response.mechanisms, ["SCRAM-SHA-512"]);
    client.assert_closed();
    assert_eq!(
        secured.broker.client().call(&request).error_code,
        ErrorCode::ILLEGAL_SASL_STATE
    );
}

#[test]
fn after_the_oldest_handshake_tokens_have_no_headers() {
    let secured = Secured::started(&[]);
    let send = |token: &str| {
        let mut client = secured.stranger();
        client.call_version(
            0,
            &SaslHandshakeRequest {
                mechanism: "PLAIN".into(),
            },
        );
        let frame = [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat();
        client.stream.write_all(&frame).unwrap();
        client
    };
    let mut client = send(&format!("admin\0admin\0{}", password_of("admin")));
    assert_eq!(client.receive_frame().unwrap(), "");
    client.create_topic("t", 1, &[]);
    for token in [
        "",
        "\0a\0b",
        &format!("other\0admin\0{}", password_of("admin")),
    ] {
        send(token).assert_closed();
    }
}

#[test]
fn a_login_expires_and_is_renewed_only_by_the_same_user() {
    let secured = Secured::started(&["connections.max.reauth.ms=2000"]);
    secured.client("admin").create_user("ann");
    let [mut renewing, mut lapsing, mut changing] = ["ann"; 3].map(|user| secured.client(user));
    std::thread::sleep(Duration::from_millis(2050));

    assert_eq!(
        renewing
            .try_log_in(ScramSha256, "ann", &password_of("ann"))
            .session_lifetime_ms,
        2000
    );
    renewing.topic("t");
    assert!(lapsing.try_call(&metadata_request("t")).is_err());
    let changed = changing.try_log_in(ScramSha256, "admin", &password_of("admin"));
    assert_eq!(changed.error_code, ErrorCode::SASL_AUTHENTICATION_FAILED);
    changing.assert_closed();
}

#[test]
fn a_stranger_is_given_little_time_and_little_memory() {
    let secured = Secured::started(&["connection.setup.timeout.ms=2000"]);
    let (mut admin, mut silent, mut large) = (
        secured.client("admin"),
        secured.stranger(),
        secured.stranger(),
    );
    large
        .stream
        .write_all(&[&(1u32 << 20).to_be_bytes()[..], &[0; 32 << 10]].concat())
        .unwrap();
    large.assert_closed();
    wait_for_log(&secured.broker, "sasl.server.max.receive.size");
    silent.assert_closed();
    admin.create_topic("t", 1, &[]);
    admin.produce("t", 0, batch([vec![0; 900 << 10]])).unwrap();
}

#[test]
fn the_first_user_is_made_once_and_outlives_its_variable() {
    let mut secured = Secured::started(&[]);
    secured.broker.variables[0].1 = "admin:another".into();
    secured.broker.kill_and_start();
    secured.client("admin").create_topic("a", 1, &[]);

    secured.broker.variables[0].1 = "second:another".into();
    secured.broker.kill_and_start();
    assert!(
        secured
            .stranger()
            .try_log_in(Plain, "second", "another")
            .error_code
            .is_error()
    );
    wait_for_log(&secured.broker, "ignoring RINGLANE_BOOTSTRAP_USER");

    secured.broker.variables.clear();
    secured.broker.kill_and_start();
    secured.client("admin").create_topic("b", 1, &[]);
}

#[test]
fn plain_takes_only_the_password_that_was_set_last() {
    use ringlane_common::security::scram::Hash;
    let secured = Secured::started(&[]);
    let mut admin = secured.client("admin");
    admin.create_user("ann");
    let mut old = password_of("ann");
    for (hash, new) in [
        (Hash::Sha512, "a"),
        (Hash::Sha256, "b"),
        (Hash::Sha512, "c"),
    ] {
        admin.set_password("ann", new, &[hash]);
        let is_taken = |password| {
            secured
                .stranger()
                .try_log_in(Mechanism::Plain, "ann", password)
                .error_code
                .is_ok()
        };
        assert!(is_taken(new) && !is_taken(&old));
        old = new.into();
    }
}

#[test]
fn a_password_is_not_taken_for_a_delegation_token() {
    let secured = Secured::started(&[]);
    for (extension, code) in [
        ("tokenauth=true", ErrorCode::SASL_AUTHENTICATION_FAILED),
        (
            "other=1,tokenauth=TRUE",
            ErrorCode::SASL_AUTHENTICATION_FAILED,
        ),
        ("tokenauth=false", ErrorCode::NONE),
    ] {
        let mut client = secured.stranger();
        client.call(&SaslHandshakeRequest {
            mechanism: ScramSha256.name().into(),
        });
        let answer = client.send_token(format!("n,,n=admin,r=nonce,{extension}"));
        assert_eq!(answer.error_code, code, "{extension}");
    }
}

#[test]
fn a_new_password_or_a_deletion_ends_the_users_connections_and_no_others() {
    use ringlane_common::security::scram::Hash;
    let secured = Secured::started(&["allow.everyone.if.no.acl.found=true"]);
    let (admin, bob) = (&mut secured.client("admin"), &mut secured.new_user("bob"));
    admin.create_topic("t", 1, &[]);
    admin.create_user("ann");
    let connect = |password: &str| {
        [ScramSha256, Mechanism::ScramSha512, Plain].map(|mechanism| {
            let mut client = secured.stranger();
            client
                .try_log_in(mechanism, "ann", password)
                .error_code
                .is_ok()
                .then_some(client)
        })
    };
    let mut open = connect(&password_of("ann")).map(Option::unwrap);
    open[0]
        .send(&FetchRequest {
            max_wait_ms: 600_000,
            min_bytes: 1,
            ..fetch_request("t", [(0, 0)])
        })
        .unwrap();
    // As kafka-configs.sh does it, for one mechanism.
    admin.set_password("ann", "new", &[Hash::Sha512]);
    open.iter_mut().for_each(Client::assert_closed);
    assert!(connect(&password_of("ann")).iter().all(Option::is_none));

    let [_, Some(mut scram), Some(mut plain)] = connect("new") else {
        panic!("the new password is refused")
    };
    admin.set_password("ann", "new", &[Hash::Sha256]);
    scram.topic("t");
    Session::at(&secured.sasl)
        .as_user("admin")
        .run("user delete ann");
    scram.assert_closed();
    plain.assert_closed();
    bob.topic("t");

    // A user that changes its own password is told that it worked.
    admin.set_password("admin", "new", &Hash::ALL);
    admin.assert_closed();
}
