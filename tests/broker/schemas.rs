//! The schema registry on one broker: its port, its commands, validation and mirrors.

use std::fs;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Compression, Producer};
use serde_json::{Value, json};

use crate::support::*;

const TOPIC: &str = "__ringlane_schemas";

fn started() -> (Broker, Registry) {
    let mut broker = Broker::new(&["--shards=2", "--set=mirror.refresh.interval.ms=100"]);
    let registry = broker.serve_registry();
    broker.start();
    (broker, registry)
}

#[test]
fn what_was_acknowledged_outlives_a_crash_and_an_id_is_never_used_again() {
    let (mut broker, registry) = started();
    let ids = [&["a"][..], &["a", "b"]].map(|it| registry.register("a%2Fb", &avro_with(it)));
    let gone = registry.register("gone", &avro_with(&["z"]));
    for line in [
        "DELETE /subjects/gone",
        "DELETE /subjects/gone?permanent=true",
        "DELETE /subjects/a%2Fb/versions/1",
    ] {
        registry.ask(line);
    }
    broker.kill_and_start();
    assert_eq!(registry.ask("GET /subjects"), json!(["a/b"]));
    assert_eq!(registry.ask("GET /subjects/a%2Fb/versions"), json!([2]));
    assert!(registry.ask(&format!("GET /schemas/ids/{}", ids[0]))["schema"].is_string());
    assert_eq!(registry.register("other", &avro_with(&["a", "b"])), ids[1]);
    assert!(registry.register("new", &avro_with(&["n"])) > gone);
    assert_eq!(broker.metrics().sum("ringlane_schemas"), 3.0);
}

#[test]
fn refusals_are_json_and_name_their_cause() {
    let (_broker, registry) = started();
    registry.register("s", &avro_with(&["a"]));
    let (status, answer) = registry.call("POST /subjects/s/versions", &avro_with(&["other"]));
    assert!(
        status == 409 && answer["message"].as_str().unwrap().contains("other"),
        "{answer}"
    );
    assert_eq!(
        registry
            .call("GET /associations/resources/-/t", &Value::Null)
            .1["error_code"],
        404
    );
    assert_eq!(
        registry
            .call(
                "POST /subjects/s/versions",
                &json!({"schema": "[".repeat(100_000)})
            )
            .0,
        422
    );
    assert_eq!(
        registry
            .send(
                "GET /subjects",
                "Origin: http://a.example\r\n",
                &Value::Null
            )
            .0,
        403
    );
}

#[test]
fn no_client_changes_the_registrys_topic() {
    let (broker, registry) = started();
    let (mut client, session) = (broker.client(), Session::at(&broker.port));
    assert!(session.pipe(&format!("topic create {TOPIC}"), "").is_err());
    registry.register("s", &avro_with(&["a"]));
    assert!(client.produce(TOPIC, 0, batch(["{}"])).is_err());
    assert!(
        !client.call(&trim_request(TOPIC, 0, 1)).topics[0].partitions[0]
            .error_code
            .is_ok()
    );
    assert!(
        !client.call(&delete_topic_request(TOPIC)).responses[0]
            .error_code
            .is_ok()
    );
    assert!(
        session
            .pipe(&format!("topic alter {TOPIC} --set retention.ms=1"), "")
            .is_err()
    );
    assert_eq!(client.values(TOPIC, 0).len(), 1);
}

#[test]
fn validation_names_the_records_that_it_refuses() {
    let (broker, registry) = started();
    let mut client = broker.client();
    let foreign = registry.register("other-value", &avro_with(&["z"]));
    for (level, expected) in [("id", vec![1, 2, 3]), ("payload", vec![1, 2, 3, 4])] {
        client.create_topic(
            level,
            1,
            &[
                ("confluent.value.schema.validation", "true"),
                ("schema.validation.level", level),
            ],
        );
        let id = registry.register(&format!("{level}-value"), &avro_with(&["a"]));
        let values = [
            framed(id, &[2]),
            b"plain".into(),
            framed(foreign, &[2]),
            framed(999, &[2]),
            framed(id, &[0x80]),
        ];
        for compression in Compression::ALL {
            let batch_of = |values: &[Vec<u8>]| batch_with(compression, Producer::NONE, values);
            let response = client.call(&produce_request(level, -1, [(0, batch_of(&values))]));
            let refused = &response.responses[0].partition_responses[0];
            assert_eq!(refused.error_code, ErrorCode::INVALID_RECORD);
            assert_eq!(
                Vec::from_iter(refused.record_errors.iter().map(|it| it.batch_index)),
                expected
            );
            client.produce(level, 0, batch_of(&values[..1])).unwrap();
        }
        assert_eq!(client.values(level, 0).len(), Compression::ALL.len());
        registry.ask(&format!("DELETE /subjects/{level}-value"));
        assert_eq!(
            client.produce(level, 0, batch(&values[..1])),
            Err(ErrorCode::INVALID_RECORD)
        );
    }
}

#[test]
fn the_commands_register_encode_and_decode_each_format() {
    // They need no port for the registry.
    let broker = Broker::started(&["--shards=2"]);
    let session = Session::at(&broker.port);
    let file = |name: &str, text: &str| {
        // As Windows editors save it.
        fs::write(broker.home.path().join(name), format!("\u{feff}{text}\r\n")).unwrap();
        broker.home.path().join(name).display().to_string()
    };
    for (topic, name, text, type_name, other_type) in [
        (
            "avro",
            "a.avsc",
            r#"{"type": "record", "name": "A", "fields": [{"name": "n", "type": "int"}]}"#,
            r#""int""#,
            r#""string""#,
        ),
        (
            "protobuf",
            "a.proto",
            "syntax = \"proto3\";\r\nmessage A { int32 n = 1; }",
            "int32",
            "string",
        ),
        (
            "json",
            "a.schema.json",
            r#"{"type": "object", "properties": {"n": {"type": "integer"}}}"#,
            "integer",
            "string",
        ),
    ] {
        session.run(&format!(
            "schema register {topic}-value {}",
            file(name, text)
        ));
        session.run(&format!("schema check {topic}-value {}", file(name, text)));
        session.assert_fails(
            &format!(
                "schema check {topic}-value {}",
                file(name, &text.replace(type_name, other_type))
            ),
            "not compatible",
        );
        assert!(
            session
                .run(&format!("schema get {topic}-value"))
                .contains(type_name)
        );
        session.run(&format!("topic create {topic} --set confluent.value.schema.validation=true --set schema.validation.level=payload"));
        let produce = format!("produce {topic} --value-schema");
        session.pipe(&produce, "{\"n\": 42}\n").unwrap();
        assert!(
            session
                .pipe(&produce, "{\"n\": \"many\"}\n")
                .unwrap_err()
                .contains("line 1")
        );
        let consume = format!("consume {topic} --from start --max-records 1");
        assert_eq!(
            serde_json::from_str::<Value>(&session.run(&consume)).unwrap(),
            json!({"n": 42})
        );
        assert_eq!(
            serde_json::from_str::<Value>(&session.run(&format!("{consume} --json"))).unwrap()["value_json"],
            json!({"n": 42})
        );
        assert!(session.run(&format!("{consume} --raw")).starts_with('\0'));
        let (line, replay) = (
            session.run(&format!("{consume} --json")),
            format!("produce {topic} --input json"),
        );
        session.pipe(&replay, &line).unwrap();
        let edited = line.replace(r#""value_json":{"n":42}"#, r#""value_json":{"n":43}"#);
        assert!(
            session
                .pipe(&replay, &edited)
                .unwrap_err()
                .contains("--value-schema")
        );
        session
            .pipe(&format!("{replay} --value-schema"), &edited)
            .unwrap();
        assert!(
            session
                .run(&format!("consume {topic} --from 2 --max-records 1"))
                .contains("43")
        );
        let page = broker
            .get(&format!("/console/search?name={topic}&field=n%3D42"))
            .unwrap()
            .body;
        assert_eq!(
            serde_json::from_str::<Value>(&page).expect(&page)["rows"][0]["value"]["form"],
            "json"
        );
    }
    session.run("schema delete json-value");
    assert_eq!(
        serde_json::from_str::<Value>(&session.run("schema list --json")).unwrap(),
        json!(["avro-value", "protobuf-value"])
    );
    session.assert_fails("schema get json-value", "json-value");
}

#[test]
fn a_mirror_copies_schemas_with_their_ids_until_it_is_promoted() {
    let ((source, old), (copy, new)) = (started(), started());
    // The copy would give other ids by itself.
    old.register("gone", &avro_with(&["z"]));
    old.ask("DELETE /subjects/gone");
    old.ask("DELETE /subjects/gone?permanent=true");
    let first = old.register("t-value", &avro_with(&["a"]));
    let session = Session::at(&copy.port);
    session.run(&format!(
        "mirror create m --source {} --registry http://{}",
        source.port, old.port
    ));
    let has = |id: i64| new.call(&format!("GET /schemas/ids/{id}"), &Value::Null).0 == 200;
    wait_until("the first schema", || has(first));
    assert_eq!(
        new.call("POST /subjects/own/versions", &avro_with(&["o"]))
            .0,
        422
    );

    let last = old.register("t-value", &avro_with(&["a", "b"]));
    old.ask("DELETE /subjects/t-value/versions/1");
    session.run("mirror promote m");
    for line in [
        "GET /subjects/t-value/versions",
        "GET /subjects/t-value/versions/latest",
        &format!("GET /schemas/ids/{first}"),
    ] {
        assert_eq!(new.ask(line), old.ask(line));
    }
    assert!(new.register("own", &avro_with(&["o"])) > last);
}

#[test]
fn a_mirror_never_replaces_a_version() {
    let ((source, old), (copy, new)) = (started(), started());
    old.register("first", &avro_with(&["z"]));
    old.register("t-value", &avro_with(&["a"]));
    new.register("t-value", &avro_with(&["own"]));
    new.register("t-value", &avro_with(&["own", "b"]));
    let before = new.ask("GET /schemas");
    let session = Session::at(&copy.port);
    session.run(&format!(
        "mirror create m --source {} --registry http://{}",
        source.port, old.port
    ));
    wait_until("the problem", || {
        session
            .run("mirror describe m")
            .contains("2 subject(s) are not copied")
    });
    assert_eq!(new.ask("GET /schemas"), before);
}

#[test]
fn a_schema_at_which_the_protobuf_library_panics_is_only_refused() {
    let (_broker, registry) = started();
    let schema = r#"syntax = "proto3"; import "google/protobuf/descriptor.proto";
        message A { option map_entry = true; } message B { repeated A a = 1; }
        extend google.protobuf.FileOptions { B b = 5000; } option (b) = { a: {} };"#;
    let body = json!({"schemaType": "PROTOBUF", "schema": schema});
    assert_eq!(registry.call("POST /subjects/s/versions", &body).0, 422);
    assert_eq!(registry.register("s", &avro_with(&["a"])), 1);
}
