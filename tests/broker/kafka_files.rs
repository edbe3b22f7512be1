//! Kafka's `server.properties` and `client.properties`, and `serve --check`.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const SERVER: &str = "# A broker of three
process.roles=broker,controller
broker.id = 4
listeners=OUTSIDE://127.0.0.1:19092,\\
  CONTROLLER://127.0.0.1:19093
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,OUTSIDE:SASL_PLAINTEXT
log.dirs=data
num.network.threads=3
num.partitions: 6
log.retention.hours=1
log.retention.hours=48
ssl.keystore.password=hunter2
create.topic.policy.class.name=com.example.Policy
authorizer.class.name=com.example.Authorizer
";

/// The exit code, the output, and the errors.
fn run(directory: &Path, words: &str, variables: &[(&str, &str)]) -> (i32, String, String) {
    let output = clean_command(BINARY)
        .current_dir(directory)
        .args(words.split(' '))
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), out, errors)
}

#[test]
fn a_converted_file_has_a_verdict_on_each_line_and_passes_the_check() {
    let home = TempDir::new().unwrap();
    let (home, as_windows_saves_it) = (
        home.path(),
        format!("\u{feff}{}", SERVER.replace('\n', "\r\n")),
    );
    fs::write(home.join("server.properties"), SERVER).unwrap();
    fs::write(home.join("windows.properties"), as_windows_saves_it).unwrap();
    let (code, _, errors) = run(home, "serve --config server.properties", &[]);
    assert!(
        code == 1 && errors.contains("ringlane config convert server.properties"),
        "{errors}"
    );

    let json: Value =
        serde_json::from_str(&run(home, "config convert server.properties --json", &[]).1).unwrap();
    let verdict = |line: u64| {
        json.as_array()
            .unwrap()
            .iter()
            .find(|it| it["line"] == line)
            .unwrap()["verdict"]
            .as_str()
            .unwrap()
    };
    assert_eq!(
        [3, 4, 9, 10, 11, 12, 14, 15].map(verdict),
        [
            "translated",
            "translated",
            "no_meaning",
            "kept",
            "no_meaning",
            "kept",
            "not_supported",
            "not_supported"
        ]
    );
    assert_eq!(json.as_array().unwrap().len(), 13);

    let (code, converted, errors) = run(home, "config convert server.properties", &[]);
    assert_eq!(
        (code, &run(home, "config convert windows.properties", &[]).1),
        (0, &converted)
    );
    assert!(!(converted.clone() + &errors).contains("hunter2"));
    for line in [
        r#""listen" = "sasl_plaintext://127.0.0.1:19092""#,
        r#""authorizer.enable" = "true""#,
        r#""log.retention.hours" = "48""#,
    ] {
        assert!(converted.contains(line), "{converted}");
    }
    fs::write(home.join("ringlane.toml"), converted).unwrap();
    let checked = run(home, "serve --check --config ringlane.toml", &[]);
    assert_eq!(
        (checked.0, &*checked.1),
        (0, "No problem was found.\n"),
        "{}",
        checked.2
    );
    assert!(!home.join("data").exists());
}

#[test]
fn the_check_reports_every_problem_at_once() {
    let home = TempDir::new().unwrap();
    let file = "num.partitons = 3\nlog.segment.bytes = \"many\"\ndata.dir = \"ringlane.toml\"\nlisten = \"127.0.0.1:19092\"\nadmin.listen = \"127.0.0.1:19092\"\n";
    fs::write(home.path().join("ringlane.toml"), file).unwrap();
    let (code, _, errors) = run(home.path(), "serve --check --config ringlane.toml", &[]);
    assert_eq!(code, 1);
    for cause in [
        "num.partitions",
        "log.segment.bytes",
        "is not a directory",
        "has that port",
    ] {
        assert!(errors.contains(cause), "{errors}");
    }
}

#[test]
fn a_command_takes_its_brokers_and_its_login_from_a_clients_file() {
    let mut broker = Broker::new(&["--shards=1"]);
    let sasl = broker.listen("sasl_plaintext");
    broker.bootstrap_admin();
    broker.start();
    broker.client().create_topic("found", 1, &[]);
    let (home, address, password) = (
        TempDir::new().unwrap(),
        sasl.to_string(),
        password_of("admin"),
    );
    let list = |file: &str, variables: &[(&str, &str)]| {
        fs::write(
            home.path().join("client.properties"),
            format!("security.protocol=SASL_PLAINTEXT\n{file}"),
        )
        .unwrap();
        run(
            home.path(),
            "topic list --command-config client.properties",
            variables,
        )
    };
    let java = format!(
        "sasl.mechanism=SCRAM-SHA-512\r\nsasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n  username=\"admin\" \\\r\n  password=\"{password}\";\r\n"
    );
    let librdkafka = format!(
        "bootstrap.servers={address}\nsasl.mechanisms=PLAIN\nsasl.username=admin\nsasl.password={password}\n"
    );
    for listed in [
        list(&java, &[("RINGLANE_BOOTSTRAP", &address)]),
        list(&librdkafka, &[]),
    ] {
        assert!(listed.0 == 0 && listed.1.contains("found"), "{listed:?}");
    }
    for (wrong, cause) in [
        (librdkafka.replace("PLAIN", "GSSAPI"), "GSSAPI"),
        (librdkafka.replace("word\n", "ward\n"), "admin"),
    ] {
        let (code, _, errors) = list(&wrong, &[]);
        assert!(
            code == 1 && errors.contains(cause) && !errors.contains("pass:w"),
            "{errors}"
        );
    }
}

#[test]
fn one_listeners_oauth_settings_become_those_of_all() {
    let home = TempDir::new().unwrap();
    let file = "node.id=1
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.client.sasl.enabled.mechanisms=OAUTHBEARER
listener.name.client.oauthbearer.sasl.oauthbearer.expected.audience=kafka
listener.name.other.sasl.oauthbearer.expected.audience=other
";
    fs::write(home.path().join("server.properties"), file).unwrap();
    let (_, converted, warnings) = run(home.path(), "config convert server.properties", &[]);
    let settings = Vec::from_iter(converted.lines().filter(|it| it.starts_with("\"sasl")));
    assert_eq!(
        settings,
        [
            r#""sasl.enabled.mechanisms" = "SCRAM-SHA-512,OAUTHBEARER""#,
            r#""sasl.oauthbearer.expected.audience" = "kafka""#
        ]
    );
    assert!(
        warnings.contains("line 4 gives another value"),
        "{warnings}"
    );
}
