//! The schema registry on one broker: its port, its commands, validation and mirrors.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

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
    let withdrawn = old.register("withdrawn", &avro_with(&["w"]));
    let session = Session::at(&copy.port);
    session.run(&format!(
        "mirror create m --source {} --registry http://{}",
        source.port, old.port
    ));
    let has = |id: i64| new.call(&format!("GET /schemas/ids/{id}"), &Value::Null).0 == 200;
    wait_until("the first schema", || has(first) && has(withdrawn));
    session.run("mirror alter m --registry none");
    old.ask("DELETE /subjects/withdrawn");
    old.ask("DELETE /subjects/withdrawn?permanent=true");
    session.run(&format!("mirror alter m --registry http://{}", old.port));

    assert_eq!(
        new.call("POST /subjects/own/versions", &avro_with(&["o"]))
            .0,
        422
    );

    let last = old.register("t-value", &avro_with(&["a", "b"]));
    old.ask("DELETE /subjects/t-value/versions/1");
    session.run("mirror promote m");
    assert!(has(withdrawn), "copied records may name it");
    for line in [
        "GET /subjects",
        "GET /subjects/t-value/versions",
        "GET /subjects/t-value/versions/latest",
        &format!("GET /schemas/ids/{first}"),
    ] {
        assert_eq!(new.ask(line), old.ask(line));
    }
    // Neither a deleted id of the source, nor one that it gives out later, goes to another schema.
    let own = new.register("own", &avro_with(&["o"]));
    assert!(own > old.register("late", &avro_with(&["l"])).max(last));

    // Another mirror with the same name has no say in what the first has copied.
    let ((other, empty), subjects) = (started(), new.ask("GET /subjects"));
    session.run("mirror delete m");
    session.run(&format!(
        "mirror create m --source {} --registry http://{}",
        other.port, empty.port
    ));
    session.run("mirror promote m");
    assert_eq!(new.ask("GET /subjects"), subjects);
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

#[test]
fn the_payload_level_is_refused_where_it_would_check_nothing() {
    let broker = Broker::started(&["--shards=1"]);
    let (session, on) = (
        Session::at(&broker.port),
        "confluent.value.schema.validation",
    );
    let create = "topic create t --set schema.validation.level=payload";
    session.assert_fails(create, on);
    session.run(&format!("{create} --set {on}=true"));
    session.assert_fails(&format!("topic alter t --set {on}=false"), on);
}

#[test]
fn a_field_is_found_by_its_name_in_generated_code_and_an_unknown_id_is_named() {
    let broker = Broker::started(&["--shards=1"]);
    let session = Session::at(&broker.port);
    let schema =
        r#"syntax = "proto3"; message A { B the_buyer = 1; } message B { string first_name = 1; }"#;
    session
        .pipe("schema register t-value - --type protobuf", schema)
        .unwrap();
    session
        .pipe(
            "produce t --value-schema",
            r#"{"theBuyer": {"firstName": "Ann"}}"#,
        )
        .unwrap();
    for (path, count) in [
        ("theBuyer.firstName", 1),
        ("the_buyer.first_name", 1),
        ("theBuyer.name", 0),
        ("_the_buyer.first_name", 0),
    ] {
        let found = search(&broker, &format!("name=t&field={path}%3DAnn"));
        assert_eq!(found["rows"].as_array().unwrap().len(), count, "{path}");
    }

    broker
        .client()
        .produce("t", 0, batch([framed(99, b"x"), framed(98, b"x")]))
        .unwrap();
    let output = clean_command(BINARY)
        .args("consume t --from start --until-end".split(' '))
        .args(&session.flags)
        .output()
        .unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && warnings.contains("schema 99, which is not registered"),
        "{warnings}"
    );
    assert!(!warnings.contains("schema 98"), "{warnings}");
}

#[test]
fn a_body_that_never_comes_frees_its_room() {
    let (_broker, registry) = started();
    let head = "POST /subjects/s/versions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 2097152\r\n\r\n{";
    let stalled = [(); 4].map(|()| {
        let mut socket = TcpStream::connect(registry.port.address).unwrap();
        socket.write_all(head.as_bytes()).unwrap();
        socket
    });
    for mut socket in stalled {
        let mut page = String::new();
        socket.read_to_string(&mut page).unwrap();
        assert!(page.starts_with("HTTP/1.1 408"), "{page}");
    }
    assert_eq!(
        registry.register("s", &avro_with(&[&"a".repeat(100_000)])),
        1
    );
}

fn search(broker: &Broker, query: &str) -> Value {
    serde_json::from_str(
        &broker
            .get(&format!("/console/search?{query}"))
            .unwrap()
            .body,
    )
    .unwrap()
}

#[test]
fn a_long_is_not_taken_for_a_record_with_another_topics_schema() {
    let (broker, registry) = started();
    let (mut client, session) = (broker.client(), Session::at(&broker.port));
    let bytes = framed(
        registry.register("own-value", &avro_with(&["a"])),
        &[0x81, 0x81, 1],
    );
    for (topic, is_decoded) in [("own", true), ("longs", false)] {
        client.create_topic(topic, 1, &[]);
        client.produce(topic, 0, batch([&bytes])).unwrap();
        let printed = session.run(&format!("consume {topic} --from start --until-end --json"));
        assert_eq!(printed.contains("value_json"), is_decoded, "{printed}");
        let form = search(&broker, &format!("name={topic}"))["rows"][0]["value"]["form"].take();
        assert_eq!(form, if is_decoded { "json" } else { "hex" });
    }
}

#[test]
fn a_search_finds_other_spellings_and_counts_what_it_could_not_read() {
    let broker = Broker::started(&["--shards=2", "--memory=64MiB"]);
    let lines = format!(
        "k6.a|{}\nb|{{\"id\": 1, \"all\": [{}0]}}",
        r#"{"id": 1, "big": 9007199254740993, "name": "Caf\u00e9 \u003c\"a\/b\""}"#,
        r#"{"":0},"#.repeat(100_000)
    );
    Session::at(&broker.port)
        .pipe("produce t -K |", &lines)
        .unwrap();
    for field in ["a[0].b%3D1", "$.id%3D1", "id%3D%3D1", "id!%3D2"] {
        assert_eq!(
            broker
                .get(&format!("/console/search?name=t&field={field}"))
                .unwrap()
                .status,
            400
        );
    }
    let key = i32::from_be_bytes(*b"k6.a");
    for (query, found, cut) in [
        (&*format!("key={key}"), 1, 0),
        ("text=CAF%C3%89+%3C%22a/b", 1, 0),
        ("field=id%3D1.0", 1, 1),
        ("field=big%3D9007199254740992", 0, 1),
    ] {
        let step = search(&broker, &format!("name=t&{query}"));
        assert_eq!(
            (step["rows"].as_array().unwrap().len(), &step["cut"]),
            (found, &json!(cut)),
            "{query}"
        );
    }
}

#[test]
fn a_record_of_many_small_values_is_checked_and_listed_within_the_memory() {
    let mut broker = Broker::new(&["--shards=2", "--memory=64MiB"]);
    let registry = broker.serve_registry();
    broker.start();
    let mut client = broker.client();
    let settings = [
        ("confluent.value.schema.validation", "true"),
        ("schema.validation.level", "payload"),
    ];
    let proto = r#"syntax = "proto3"; message L { repeated P p = 1; } message P { int32 x = 1; }"#;
    for (topic, schema, payload, outcome) in [
        (
            "PROTOBUF",
            proto,
            [vec![0], [0x0a, 2, 8, 1].repeat(250_000)].concat(),
            Ok(0),
        ),
        (
            "JSON",
            "{}",
            format!("[{}0]", r#"{"":0},"#.repeat(140_000)).into(),
            Err(ErrorCode::INVALID_RECORD),
        ),
    ] {
        client.create_topic(topic, 1, &settings);
        let id = registry.register(
            &format!("{topic}-value"),
            &json!({"schemaType": topic, "schema": schema}),
        );
        assert_eq!(
            client.produce(topic, 0, batch([framed(id, &payload)])),
            outcome
        );
    }
    let problem = search(&broker, "name=PROTOBUF")["rows"][0]["value"]["problem"].to_string();
    assert!(problem.contains("bytes of memory"), "{problem}");
    assert!(broker.peak_rss_bytes() < 80 << 20);
}

#[test]
fn an_edited_record_stays_its_message_and_an_old_version_passes_the_check() {
    let broker = Broker::started(&["--shards=1"]);
    let session = Session::at(&broker.port);
    let first = r#"syntax = "proto3"; message A { int32 id = 1; } message B { int32 id = 7; }"#;
    let send = |verb: &str, text: &str| {
        session.pipe(&format!("schema {verb} t-value - --type protobuf"), text)
    };
    send("register", first).unwrap();
    session
        .pipe("produce t --value-schema --message B", r#"{"id": 1}"#)
        .unwrap();
    let (line, replay) = (
        session.run("consume t --from start --until-end --json"),
        "produce t --input json --value-schema",
    );
    session.pipe(replay, &line).unwrap();
    let values = broker.client().values("t", 0);
    assert_eq!(values[0], values[1]);

    send("register", &format!("{first} message C {{}}")).unwrap();
    assert!(
        session
            .pipe(replay, &line)
            .unwrap_err()
            .contains("--message")
    );
    send("check", first).unwrap();
}

#[test]
fn a_path_leads_through_unions_and_lists() {
    let broker = Broker::started(&["--shards=1"]);
    let session = Session::at(&broker.port);
    let record = |name: &str, field: &str, of: Value| json!({"type": "record", "name": name, "fields": [{"name": field, "type": of}]});
    let events = ["a.Created", "a.Deleted"].map(|it| record(it, "id", json!(["int", "long"])));
    let schema = record("R", "all", json!({"type": "array", "items": events}));
    session
        .pipe("schema register t-value - --type avro", &schema.to_string())
        .unwrap();
    session
        .pipe(
            "produce t --value-schema",
            r#"{"all": [{"a.Created": {"id": 1}}, {"a.Deleted": {"id": 2}}]}"#,
        )
        .unwrap();
    session
        .pipe(
            "produce t",
            &format!("{}1{}", "[".repeat(60), "]".repeat(60)),
        )
        .unwrap();
    for (field, count) in [
        ("all.id%3D2", 1),
        ("all.a.Deleted.id%3D2", 1),
        ("all.a.Created.id%3D2", 0),
        ("all.1.id%3D2", 1),
        ("all.0.id%3D2", 0),
        ("id%3D2", 0),
        (&format!("{}0%3D2", "0.".repeat(30)), 0),
    ] {
        let found = search(&broker, &format!("name=t&field={field}"));
        assert_eq!(found["rows"].as_array().unwrap().len(), count, "{field}");
    }
}

#[test]
fn a_mirror_that_never_reached_its_sources_registry_leaves_its_ids_free() {
    let ((source, old), (copy, new)) = (started(), started());
    let session = Session::at(&copy.port);
    session.run(&format!(
        "mirror create m --source {} --registry http://{}/wrong",
        source.port, old.port
    ));
    wait_until("the problem", || {
        session
            .run("mirror describe m")
            .contains("has no /subjects")
    });
    session.run("mirror promote m --force");
    assert!(new.register("own", &avro_with(&["o"])) > 1_000_000);
}
