//! What programs may rely on: flags, JSON keys, routes, metrics, settings, variables and protocol versions.
//!
//! `UPDATE_CONTRACT=1 cargo test --test broker contract` adds what is new. No line may ever leave the file.

use std::collections::BTreeSet;

use regex::Regex;
use ringlane_common::config::Scope;
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;
use crate::transactions::open;

const PINNED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/contract.txt");

fn matches(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|it| it[1].to_owned())
        .collect()
}

fn add_flags(command: &str, found: &mut BTreeSet<String>) {
    let help = clean_command(BINARY)
        .args(command.split(' ').skip(1))
        .arg("--help")
        .output()
        .unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    found.extend(
        matches(r"(?m)^ +(?:-\w, )?(--[a-z-]+)", &help)
            .iter()
            .map(|flag| format!("flag {command} {flag}")),
    );
    let listed = help
        .split("\n\n")
        .find(|part| part.starts_with("Commands:"))
        .unwrap_or_default();
    for name in matches(r"(?m)^  ([a-z-]+)", listed)
        .iter()
        .filter(|name| *name != "help")
    {
        add_flags(&format!("{command} {name}"), found);
    }
}

fn add_keys(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items
            .iter()
            .for_each(|item| add_keys(&format!("{path}[]"), item, found)),
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, item)| add_keys(&format!("{path}.{key}"), item, found)),
        _ => drop(found.insert(path.into())),
    }
}

#[test]
fn nothing_that_was_released_has_gone_and_all_that_is_new_is_pinned() {
    let flags = [
        "--shards=1",
        "--set=authorizer.enable=true",
        "--set=super.users=User:ANONYMOUS",
        "--set=group.initial.rebalance.delay.ms=0",
    ];
    let (mut broker, mut found) = (Broker::started(&flags), BTreeSet::new());
    add_flags("ringlane", &mut found);
    let mut add_json = |session: &Session, line: &str| {
        let output = session.pipe(&format!("{line} --json"), "text\n").unwrap();
        let name: Vec<_> = line
            .split(' ')
            .take_while(|it| !it.starts_with('-'))
            .collect();
        add_keys(
            &format!("json {}: ", name.join(" ")),
            &serde_json::from_str(&output).unwrap(),
            &mut found,
        );
    };
    let session = Session::at(&broker.port);
    add_json(
        &session,
        "topic create t --partitions=2 --set=retention.ms=-1",
    );
    open(&mut broker.client(), "id", "value");
    for line in [
        "produce t --header=a=b --partition=0",
        "cluster top",
        "consume t --partition=0 --from=-1 --until-end",
        "consume t --group=g --max-records=1",
        "consume t --share-group=queue --max-records=1",
        "topic list",
        "topic describe t",
        "topic alter t --set=segment.ms=1000000",
        "topic trim t --before=0",
        "group list",
        "group describe g",
        "group describe queue",
        "group alter queue --set=share.ordering=key",
        "group reset g --to=start",
        "group delete g",
        "transaction list",
        "transaction blocking",
        "transaction abort id",
        "cluster describe",
        "cluster wait",
        "cluster rebalance",
        "user create ann",
        "user alter ann",
        "user list",
        "user delete ann",
        "acl allow --principal=ann --operation=read --topic=t",
        "acl deny --principal=bob --operation=read --topic=t",
        "acl list",
        "acl delete --principal=bob --operation=read --topic=t",
        "cluster reassign --cancel",
        "bench --records=10 --transaction-size=5",
        "topic delete t",
    ] {
        add_json(&session, line);
    }
    let (metrics, apis) = (
        broker.get("/metrics").unwrap().body,
        broker
            .client()
            .call(&ApiVersionsRequest::default())
            .api_keys,
    );
    let routes = ["/", "/live", "/ready", "/healthy", "/metrics"]
        .map(|it| format!("route {it} {}", broker.get(it).unwrap().status));
    broker.stop();
    let offline = Session {
        flags: vec![format!("--data-dir={}", broker.data_dir.display())],
        ..session
    };
    ["doctor", "inspect"]
        .into_iter()
        .for_each(|line| add_json(&offline, line));

    found.extend(routes);
    for series in matches(r"(?m)^(\w+\{.*)\}", &metrics) {
        let (name, labels) = series.split_once('{').unwrap();
        found.extend(
            matches(r#"(\w+)=""#, labels)
                .iter()
                .map(|label| format!("label {name} {label}")),
        );
    }
    found.extend(
        matches(r"(?m)^# TYPE (.*)", &metrics)
            .iter()
            .map(|it| format!("metric {it}")),
    );
    for scope in [Scope::Broker, Scope::Topic, Scope::Group] {
        for name in scope.names() {
            found.extend([format!("setting {name}"), format!("scope {scope} {name}")]);
        }
    }
    let settings = include_str!("../../docs/settings.md");
    found.extend(
        matches(r"`(RINGLANE_[A-Z_]+)`", settings)
            .iter()
            .map(|it| format!("variable {it}")),
    );
    found.extend(apis.iter().flat_map(|it| {
        (it.min_version..=it.max_version).map(|version| format!("api {} v{version}", it.api_key))
    }));

    let pinned: BTreeSet<String> = std::fs::read_to_string(PINNED)
        .unwrap()
        .lines()
        .map(String::from)
        .collect();
    assert_eq!(
        Vec::from_iter(pinned.difference(&found)),
        [""; 0],
        "these have gone"
    );
    if std::env::var_os("UPDATE_CONTRACT").is_some() {
        std::fs::write(PINNED, Vec::from_iter(found).join("\n") + "\n").unwrap();
    } else {
        assert_eq!(
            Vec::from_iter(found.difference(&pinned)),
            [""; 0],
            "these are not pinned"
        );
    }
}
