//! Logins with tokens, the provider's keys, and groups.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ringlane_common::security::acl::{CLUSTER, Operation, Permission, Resource};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::{Secured, wait_for_log};
use crate::support::*;

const OPEN: &str = "allow.everyone.if.no.acl.found=true";

fn is_taken(secured: &Secured, token: &str) -> bool {
    secured.stranger().try_bearer(token).is_some()
}

fn group_acl(
    permission: Permission,
    group: &str,
    operation: Operation,
    resource: Resource,
    name: &str,
) -> AclCreation {
    AclCreation {
        principal: format!("Group:{group}"),
        ..acl(permission, "", operation, resource, name)
    }
}

#[test]
fn a_bad_token_is_refused_in_two_steps_and_the_log_gives_the_reason_but_not_the_token() {
    let (provider, elsewhere) = (Provider::started(), Provider::started());
    let secured = Secured::trusting(&provider, &["audit.log.enable=true"]);
    let claims = provider.claims("ann", json!({}));
    let changed = |changes| provider.token_with("ann", changes);
    let unsigned = |algorithm: &str| {
        [&json!({"alg": algorithm, "kid": "first"}), &claims]
            .map(|it| base64url(it.to_string()))
            .join(".")
    };
    let symmetric = {
        let key = ring::hmac::Key::new(
            ring::hmac::HMAC_SHA256,
            provider.jwks()["keys"][0].to_string().as_bytes(),
        );
        format!(
            "{}.{}",
            unsigned("HS256"),
            base64url(ring::hmac::sign(&key, unsigned("HS256").as_bytes()))
        )
    };
    let self_certified = {
        let (state, url) = (elsewhere.state(), format!("{}/jwks", elsewhere.url));
        state.keys[0].sign_with(&json!({"alg": "ES256", "kid": "own", "jku": url, "x5u": url, "jwk": state.keys[0].public()}), &claims)
    };
    let cases = [
        (changed(json!({"exp": now_s() - 100})), "expired"),
        (changed(json!({"nbf": now_s() + 1000})), "not valid yet"),
        (changed(json!({"exp": null})), "exp"),
        (changed(json!({"sub": ""})), "missing or unusable"),
        (changed(json!({"iss": elsewhere.url})), "issuer is"),
        (changed(json!({"aud": ["other"]})), "audience is"),
        (changed(json!({"aud": null})), "audience is missing"),
        (changed(json!({"sub": "admin"})), "name of a SCRAM user"),
        (
            changed(json!({"padding": "x".repeat(50_000)})),
            "larger than",
        ),
        (unsigned("none") + ".", "unsigned"),
        (symmetric, "symmetric"),
        (SigningKey::new("first").sign(&claims), "signature is wrong"),
        (self_certified, "unknown key"),
        ("opaque-access-token-1234".into(), "not a JWT"),
        (
            format!("{}.e30.AAAAAAAAAAAAAAAA", base64url("[".repeat(40_000))),
            "not a JWT",
        ),
    ];
    for (token, reason) in &cases {
        assert!(!is_taken(&secured, token), "{reason}");
        wait_for_log(&secured.broker, reason);
    }
    let as_other = format!(
        "n,a=admin,\x01auth=Bearer {}\x01\x01",
        provider.token("ann")
    );
    assert_eq!(secured.stranger().try_oauth_message(as_other), None);
    let with_extension = format!(
        "n,a=ann,\x01auth=Bearer {}\x01traceId=1\x01\x01",
        provider.token("ann")
    );
    assert!(
        secured
            .stranger()
            .try_oauth_message(with_extension)
            .is_some()
    );
    assert!(is_taken(
        &secured,
        &changed(json!({"groups": vec!["a group of a usual length"; 1000]}))
    ));

    let admin = &mut secured.client("admin");
    let audited = eventually("the failures to be audited", || {
        Some(admin.audit_log()).filter(|all| {
            all.iter().filter(|it| it["outcome"] == "failure").count() == cases.len() + 1
        })
    });
    let written = secured.broker.log() + &json!(audited).to_string();
    for (token, reason) in &cases {
        assert!(!written.contains(&token[token.len() - 16..]), "{reason}");
    }
    assert_eq!(elsewhere.state().requests, [""; 0]);
}

#[test]
fn a_session_ends_with_its_token_unless_the_client_logs_in_again() {
    let provider = Provider::started();
    let secured = Secured::trusting(&provider, &[OPEN]);
    secured.client("admin").create_topic("t", 1, &[]);
    let brief = provider.token_with("ann", json!({"exp": now_s() + 4}));
    let [mut renewing, mut lapsing, mut changing] =
        [(); 3].map(|()| secured.stranger().bearing(&brief));
    let mut waiting = secured.stranger();
    assert!((1..=4000).contains(&waiting.try_bearer(&brief).unwrap()));
    let wait = FetchRequest {
        max_wait_ms: 600_000,
        min_bytes: 1,
        ..fetch_request("t", [(0, 0)])
    };
    assert_eq!(records(&waiting.call(&wait).responses[0].partitions[0]), []);
    thread::sleep(Duration::from_millis(100));

    assert!(renewing.try_bearer(&provider.token("ann")).unwrap() > 3_000_000);
    renewing.produce("t", 0, batch(["a"])).unwrap();
    assert!(lapsing.try_call(&fetch_request("t", [(0, 0)])).is_err());
    assert_eq!(changing.try_bearer(&provider.token("bob")), None);
}

#[test]
fn keys_rotate_at_once_and_outlast_the_provider_and_a_restart() {
    let provider = Provider::started();
    let mut secured = Secured::trusting(&provider, &[]);
    let old = provider.token("ann");
    assert!(is_taken(&secured, &old));
    provider.state().keys = vec![SigningKey::new("second")];
    let new = provider.token("ann");
    assert!(is_taken(&secured, &new));
    assert!(!is_taken(&secured, &old));

    let saved = secured.broker.data_dir.join("oauth-keys.json");
    wait_until("the keys to be saved", || {
        fs::read_to_string(&saved).is_ok_and(|it| it.contains("second"))
    });
    provider.state().is_down = true;
    secured.broker.kill_and_start();
    assert!(is_taken(&secured, &new) && !is_taken(&secured, &old));
    wait_until("the failure to show", || {
        secured
            .broker
            .metrics()
            .sum("ringlane_oauth_refresh_failing")
            == 1.0
    });
    assert_eq!(secured.broker.metrics().sum("ringlane_oauth_keys"), 1.0);

    // The saved keys are of one provider.
    let other = format!(
        "--set=sasl.oauthbearer.jwks.endpoint.url={}/other",
        provider.url
    );
    secured
        .broker
        .flags
        .retain(|it| !it.contains("endpoint.url"));
    secured.broker.flags.push(other);
    secured.broker.kill_and_start();
    assert!(!is_taken(&secured, &new));
}

#[test]
fn a_node_that_starts_without_its_provider_takes_tokens_once_that_is_back() {
    let provider = Provider::started();
    provider.state().is_down = true;
    let secured = Secured::trusting(
        &provider,
        &["sasl.oauthbearer.jwks.endpoint.refresh.ms=1000"],
    );
    let token = provider.token("ann");
    assert!(!is_taken(&secured, &token));
    assert!(
        secured
            .broker
            .get("/healthy")
            .unwrap()
            .body
            .contains("no OAuth keys")
    );
    provider.state().is_down = false;
    wait_until("the keys", || is_taken(&secured, &token));
    provider.state().keys.clear();
    wait_until("the key to be withdrawn", || !is_taken(&secured, &token));
}

#[test]
fn unknown_keys_neither_flood_the_provider_nor_keep_a_new_one_out() {
    let provider = Provider::started();
    let began = Instant::now();
    let secured = Secured::trusting(&provider, &["connection.failed.authentication.delay.ms=0"]);
    let (claims, good) = (provider.claims("ann", json!({})), provider.token("ann"));
    thread::scope(|scope| {
        let forge = || {
            (0..3).for_each(|it| {
                assert!(!is_taken(
                    &secured,
                    &SigningKey::new(&it.to_string()).sign(&claims)
                ))
            })
        };
        (0..50).for_each(|_| _ = scope.spawn(forge));
        wait_until("the burst of fetches", || {
            is_taken(&secured, &good) && provider.count("/jwks") >= 4
        });
        // A new key waits for the next fetch, and is not refused.
        provider.state().keys.push(SigningKey::new("second"));
        assert!(is_taken(&secured, &provider.token("ann")));
    });
    assert!(provider.count("/jwks") <= 5 + began.elapsed().as_secs() as usize / 5);
}

#[test]
fn keys_come_from_a_file_that_may_change() {
    let (provider, home) = (Provider::started(), tempfile::tempdir().unwrap());
    let path = home.path().join("the keys.json");
    fs::write(&path, format!("\u{feff}{:#}\r\n", provider.jwks())).unwrap();
    let secured = Secured::trusting(
        &provider,
        &[&format!(
            "sasl.oauthbearer.jwks.endpoint.url=file://{}",
            path.display()
        )],
    );
    let old = provider.token("ann");
    assert!(is_taken(&secured, &old));

    fs::write(&path, "{").unwrap();
    wait_for_log(&secured.broker, "not a JWKS");
    assert!(is_taken(&secured, &old));
    provider.state().keys = vec![SigningKey::new("second")];
    fs::write(&path, provider.jwks().to_string()).unwrap();
    assert!(is_taken(&secured, &provider.token("ann")) && !is_taken(&secured, &old));
    assert_eq!(provider.state().requests, [""; 0]);
}

#[test]
fn unsafe_or_missing_settings_stop_the_start() {
    let provider = Provider::started();
    for (name, value, cause) in [
        (
            "expected.issuer",
            "",
            "needs sasl.oauthbearer.expected.issuer",
        ),
        (
            "expected.audience",
            "",
            "needs sasl.oauthbearer.expected.audience",
        ),
        (
            "jwks.endpoint.url",
            "",
            "needs sasl.oauthbearer.jwks.endpoint.url",
        ),
        (
            "jwks.endpoint.url",
            "http://keys.invalid/jwks",
            "only on loopback",
        ),
        ("jwks.endpoint.url", "file:///no/such/file", "/no/such/file"),
    ] {
        let mut broker = Broker::new(&[]);
        let others = provider
            .settings()
            .into_iter()
            .filter(|it| !it.contains(name));
        let settings = others.chain([format!("sasl.oauthbearer.{name}={value}")]);
        broker
            .flags
            .extend(settings.map(|it| format!("--set={it}")));
        let _port = broker.listen("sasl_plaintext");
        broker.spawn();
        assert!(!broker.wait_exit().success());
        assert!(broker.log().contains(cause), "{}", broker.log());
    }
}

#[test]
fn acls_name_a_tokens_groups_which_change_with_each_login() {
    let provider = Provider::started();
    let secured = Secured::trusting(&provider, &["super.users=Group:root"]);
    let token = |groups: Value| provider.token_with("ann", json!({"groups": groups}));
    let root = &mut secured.stranger().bearing(&token(json!(["root"])));
    root.create_topic("t", 1, &[]);
    root.create_acls([
        group_acl(
            Permission::Allow,
            "Shop Staff",
            Operation::Write,
            Resource::Topic,
            "t",
        ),
        group_acl(
            Permission::Deny,
            "interns",
            Operation::Write,
            Resource::Topic,
            "t",
        ),
    ]);
    let ann = &mut secured.stranger();
    for (groups, is_allowed) in [
        (json!(["other", "Shop Staff"]), true),
        (json!(["Shop Staff", "interns"]), false),
        (json!("Shop Staff"), true),
        (json!(["Shop", "User:admin", "*"]), false),
        (json!(null), false),
    ] {
        ann.try_bearer(&token(groups.clone())).unwrap();
        assert_eq!(
            ann.produce("t", 0, batch(["a"])).is_ok(),
            is_allowed,
            "{groups}"
        );
    }
    // A user is not the group of its name.
    let mut namesake = secured.stranger().bearing(&provider.token("Shop Staff"));
    assert_eq!(
        namesake.produce("t", 0, batch(["a"])),
        Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
    );
}

#[test]
fn a_token_has_a_scram_users_name_only_if_a_setting_allows_it() {
    let provider = Provider::started();
    let mut secured = Secured::trusting(&provider, &[]);
    let mut ann = secured.stranger().bearing(&provider.token("ann"));
    secured.client("admin").create_user("ann");
    ann.assert_closed();
    assert!(!is_taken(&secured, &provider.token("ann")));

    secured
        .broker
        .flags
        .push("--set=sasl.oauthbearer.allow.scram.user.names=true".into());
    secured.broker.kill_and_start();
    secured
        .stranger()
        .bearing(&provider.token("admin"))
        .create_topic("t", 1, &[]);
}

#[test]
fn the_admin_port_takes_the_same_tokens() {
    let provider = Provider::started();
    let secured = Secured::trusting(
        &provider,
        &["admin.login.enable=true", "admin.metrics.login.enable=true"],
    );
    secured.client("admin").create_acls([group_acl(
        Permission::Allow,
        "ops",
        Operation::Describe,
        Resource::Cluster,
        CLUSTER,
    )]);
    let status = |changes| {
        let request = format!(
            "GET /metrics HTTP/1.1\r\nauthorization: Bearer {}\r\n\r\n",
            provider.token_with("ann", changes)
        );
        secured.broker.http(request.as_bytes()).unwrap().status
    };
    assert_eq!(
        status(json!({"groups": ["ops"], "padding": "x".repeat(40_000)})),
        200
    );
    assert_eq!(status(json!({})), 403);
    assert_eq!(
        status(json!({"groups": ["ops"], "exp": now_s() - 100})),
        401
    );
    assert_eq!(status(json!({"sub": "admin"})), 401);
    assert!(
        secured
            .broker
            .get("/")
            .unwrap()
            .head
            .to_lowercase()
            .contains("www-authenticate: bearer")
    );
}

fn client_flags(provider: &Provider, secured: &Secured, id: &str) -> [String; 3] {
    let secret = secured.broker.home.path().join("secret");
    fs::write(&secret, password_of("shop") + "\r\n").unwrap();
    [
        format!("--oauth-token-endpoint={}/token", provider.url),
        format!("--oauth-client-id={id}"),
        format!("--oauth-client-secret-file={}", secret.display()),
    ]
}

#[test]
fn commands_log_in_with_a_token_file_or_client_credentials() {
    let provider = Provider::started();
    let secured = Secured::trusting(&provider, &[OPEN]);
    let (stranger, file) = (
        Session::at(&secured.sasl),
        secured.broker.home.path().join("token"),
    );
    let from_file = stranger.with([format!("--oauth-token-file={}", file.display())]);
    from_file.assert_fails("topic list", "token");
    fs::write(&file, format!("\u{feff}{}\r\n", provider.token("ann"))).unwrap();
    from_file.run("topic create t");
    fs::write(&file, format!("Bearer {}", provider.token("ann"))).unwrap();
    from_file.assert_fails("topic list", "holds more than a token");
    fs::write(&file, provider.token_with("ann", json!({"exp": 1}))).unwrap();
    from_file.assert_fails("topic list", "SASL_AUTHENTICATION_FAILED");

    stranger
        .with(client_flags(&provider, &secured, "other"))
        .assert_fails("topic list", "invalid_client");
    let shop = stranger.with(client_flags(&provider, &secured, "shop"));
    shop.pipe("produce t", "one\n").unwrap();
    assert_eq!(shop.run("consume t --from start --max-records 1"), "one\n");
}

#[test]
fn commands_that_run_for_long_outlive_their_tokens() {
    let provider = Provider::started();
    provider.state().lifetime_s = 2;
    let secured = Secured::trusting(&provider, &[OPEN, "sasl.oauthbearer.clock.skew.seconds=0"]);
    let shop = Session::at(&secured.sasl).with(client_flags(&provider, &secured, "shop"));
    shop.run("topic create t --partitions 1");
    thread::scope(|scope| {
        let consumers = ["", " --group g"].map(|group| {
            scope.spawn({
                let shop = &shop;
                move || shop.run(&format!("consume t --from start --max-records 1{group}"))
            })
        });
        let report = shop.pipe("bench --rate 50 --duration 7s --warmup 0s --json", "");
        secured
            .client("admin")
            .produce("t", 0, batch(["late"]))
            .unwrap();
        let report: Value = serde_json::from_str(&report.unwrap()).unwrap();
        assert_eq!(
            (&report["lost"], &report["duplicated"]),
            (&json!(0), &json!(0))
        );
        assert_eq!(consumers.map(|it| it.join().unwrap()), ["late\n"; 2]);
    });
}

#[test]
fn a_mirror_outlives_its_tokens() {
    let provider = Provider::started();
    provider.state().lifetime_s = 1;
    let source = Secured::trusting(&provider, &[OPEN, "sasl.oauthbearer.clock.skew.seconds=0"]);
    let copy = Broker::started(&["--set=mirror.refresh.interval.ms=100"]);
    let (admin, file) = (
        &mut source.client("admin"),
        copy.home.path().join("source.properties"),
    );
    admin.create_topic("t", 1, &[]);
    let properties = |url: &str| {
        let login = format!(
            "sasl.oauthbearer.client.credentials.client.id=shop\nsasl.oauthbearer.client.credentials.client.secret={}",
            password_of("shop")
        );
        format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={url}\n{login}\n"
        )
    };
    let (session, create) = (
        Session::at(&copy.port),
        format!(
            "mirror create m --source {} --source-config {}",
            source.sasl,
            file.display()
        ),
    );
    // Whoever may create a mirror must not be able to send a node's files to a source of their own.
    let token = copy.home.path().join("token");
    fs::write(&token, provider.token("shop")).unwrap();
    fs::write(&file, properties(&format!("file://{}", token.display()))).unwrap();
    session.assert_fails(&create, "mirror.token.files");

    fs::write(&file, properties(&format!("{}/token", provider.url))).unwrap();
    session.run(&create);
    let mut sent = 0;
    wait_until("several tokens to expire", || {
        sent = 1 + admin.produce("t", 0, batch(["a"])).unwrap();
        provider.count("/token") > 5
    });
    wait_until("the copy", || {
        copy.client().offset("t", 0, LATEST) == Ok(sent)
    });
    assert!(!session.run("mirror describe m --json").contains("pass"));
}
