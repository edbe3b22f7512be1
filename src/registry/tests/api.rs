//! The REST API, on a state that takes each answer's changes at once.

use serde_json::{Value, json};
use uuid::Uuid;

use crate::api::{Context, Request, Right, Rights, Unrestricted};
use crate::wire::SchemaId;
use crate::{Catalog, Entry};

struct Registry {
    catalog: Catalog,
    log: Vec<String>,
    rights: Box<dyn Rights>,
    max_bytes: usize,
    restored_as: Option<&'static str>,
}

impl Registry {
    fn new() -> Self {
        Self {
            catalog: Catalog::new(1 << 20, 1 << 20),
            log: Vec::new(),
            rights: Box::new(Unrestricted),
            max_bytes: 1 << 20,
            restored_as: None,
        }
    }

    /// The answer, or the error's code.
    fn call(&mut self, line: &str, body: Value) -> Result<Value, u16> {
        let (method, target) = line.split_once(' ').unwrap();
        let context = Context {
            catalog: &self.catalog,
            rights: &*self.rights,
            max_bytes: self.max_bytes,
            mirror: None,
            cluster_id: self.restored_as.unwrap_or("first"),
            is_restored: self.restored_as.is_some(),
        };
        let answer = context
            .answer(&Request::new(method, target.into(), Some(&body)))
            .map_err(|it| it.code)?;
        if !answer.changes.is_empty() {
            let entry = Entry {
                sequence: self.catalog.state().sequence() + 1,
                id: Uuid::nil(),
                changes: answer.changes,
            };
            self.log.push(serde_json::to_string(&entry).unwrap());
            assert!(self.catalog.apply(entry));
        }
        Ok(serde_json::from_str(&answer.body).unwrap())
    }

    fn ask(&mut self, line: &str) -> Result<Value, u16> {
        self.call(line, Value::Null)
    }

    fn register(&mut self, subject: &str, body: Value) -> Result<i64, u16> {
        self.call(&format!("POST /subjects/{subject}/versions"), body)
            .map(|it| it["id"].as_i64().unwrap())
    }
}

/// A field whose name is a capital has a default.
fn record(fields: &str) -> Value {
    let field = |name: char| {
        if name.is_uppercase() {
            json!({"name": name.to_ascii_lowercase(), "type": "int", "default": 0})
        } else {
            json!({"name": name, "type": "int"})
        }
    };
    json!({"schema": json!({"type": "record", "name": "R", "fields": Value::from_iter(fields.chars().map(field))}).to_string()})
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

fn referring(subject: &str) -> Value {
    json!({"schema": r#"["null", "R"]"#, "references": [{"name": "R", "subject": subject, "version": -1}]})
}

#[test]
fn each_of_the_seven_levels_allows_what_it_says() {
    // After "a" and "AB", each of these is wrong for another level.
    let candidates = ["ABc", "Ab", "B", "ABC"];
    for (level, expected) in [
        ("NONE", [true, true, true, true]),
        ("BACKWARD", [false, true, true, true]),
        ("BACKWARD_TRANSITIVE", [false, false, true, true]),
        ("FORWARD", [true, true, true, true]),
        ("forward_transitive", [true, true, false, true]),
        ("FULL", [false, true, true, true]),
        ("FULL_TRANSITIVE", [false, false, false, true]),
    ] {
        let verdicts = candidates.map(|candidate| {
            let registry = &mut Registry::new();
            registry
                .call("PUT /config/s", json!({"compatibility": level}))
                .unwrap();
            assert_eq!(
                ["a", "AB"].map(|it| registry.register("s", record(it))),
                [Ok(1), Ok(2)]
            );
            let tested = registry
                .call("POST /compatibility/subjects/s/versions", record(candidate))
                .unwrap()["is_compatible"]
                == true;
            assert_eq!(
                registry.register("s", record(candidate)),
                if tested { Ok(3) } else { Err(409) }
            );
            tested
        });
        assert_eq!(verdicts, expected, "{level}");
    }
}

#[test]
fn an_id_is_global_survives_a_soft_deletion_and_is_never_used_again() {
    let registry = &mut Registry::new();
    assert_eq!(
        ["a%2Fb", "a%2Fb", "c"].map(|it| registry.register(it, record("a"))),
        [Ok(1); 3]
    );
    assert_eq!(registry.register("d", referring("c")), Ok(2));
    for (line, expected) in [
        ("GET /subjects", Ok(json!(["a/b", "c", "d"]))),
        ("GET /subjects/c/versions/1/referencedby", Ok(json!([2]))),
        ("GET /subjects/c/versions/0", Err(42202)),
        ("GET /subjects/c/versions/2", Err(40402)),
        ("GET /associations/resources/-/c", Err(404)),
        ("GET /config/c", Err(40408)),
        (
            "GET /config/c?defaultToGlobal=True",
            Ok(json!({"compatibilityLevel": "BACKWARD"})),
        ),
        ("DELETE /subjects/c", Err(42206)),
        ("DELETE /subjects/d?permanent=true", Err(40405)),
        ("DELETE /subjects/d", Ok(json!([1]))),
        ("DELETE /subjects/d", Err(40404)),
        ("GET /subjects/d/versions", Err(40401)),
        ("GET /subjects?deletedOnly=true", Ok(json!(["d"]))),
        ("GET /schemas/ids/2/schema", Ok(json!(["null", "R"]))),
        ("DELETE /subjects/c/versions/latest", Ok(json!(1))),
        ("DELETE /subjects/c/versions/1?permanent=true", Err(42206)),
        ("DELETE /subjects/d?permanent=true", Ok(json!([1]))),
        ("DELETE /subjects/c/versions/1?permanent=true", Ok(json!(1))),
        ("GET /schemas/ids/2", Err(40403)),
        (
            "GET /schemas/ids/1/versions",
            Ok(json!([{"subject": "a/b", "version": 1}])),
        ),
    ] {
        assert_eq!(registry.ask(line), expected, "{line}");
    }
    assert_eq!(registry.register("d", record("b")), Ok(3));
}

#[test]
fn an_import_keeps_ids_and_never_replaces_a_schema() {
    let (registry, old) = (
        &mut Registry::new(),
        json!({"schema": r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "string", "default": null}]}"#}),
    );
    assert_eq!(registry.register("s", old.clone()), Err(42201));
    assert_eq!(
        registry.register("s", with(record("a"), json!({"id": 7}))),
        Err(42205)
    );
    registry
        .call("PUT /mode", json!({"mode": "IMPORT"}))
        .unwrap();
    assert_eq!(
        registry.register(
            "s",
            with(old, json!({"id": 70, "version": 5, "guid": Uuid::max()}))
        ),
        Ok(70)
    );
    for clash in [
        json!({"id": 70, "version": 6}),
        json!({"id": 71, "version": 5}),
        json!({}),
    ] {
        assert_eq!(registry.register("s", with(record("b"), clash)), Err(42205));
    }
    assert_eq!(
        registry
            .ask(&format!("GET /schemas/guids/{}", Uuid::max()))
            .unwrap()["id"],
        70
    );
    registry.ask("DELETE /mode").unwrap();
    assert_eq!(registry.register("s", record("")), Ok(71));
    assert_eq!(registry.ask("GET /subjects/s/versions"), Ok(json!([5, 6])));
    assert_eq!(
        registry.call("PUT /mode", json!({"mode": "IMPORT"})),
        Err(42205)
    );
    registry
        .call("PUT /mode/s", json!({"mode": "READONLY"}))
        .unwrap();
    assert_eq!(
        [record(""), record("C")].map(|it| registry.register("s", it)),
        [Ok(71), Err(42205)]
    );
}

#[test]
fn a_new_version_keeps_the_rules_of_the_last() {
    let (registry, rules) = (
        &mut Registry::new(),
        json!({"domainRules": [{"name": "encrypt"}]}),
    );
    assert_eq!(
        [
            with(record("a"), json!({"ruleSet": rules})),
            record("a"),
            record("aB"),
            record("aB")
        ]
        .map(|it| registry.register("s", it)),
        [Ok(1), Ok(1), Ok(2), Ok(2)]
    );
    assert_eq!(
        registry.ask("GET /schemas/ids/2").unwrap()["ruleSet"],
        rules
    );
}

#[test]
fn a_user_reads_its_subjects_and_what_they_refer_to() {
    struct Only(&'static str);
    impl Rights for Only {
        fn may(&self, right: Right, subject: Option<&str>) -> bool {
            subject == Some(self.0) && matches!(right, Right::Read | Right::Register)
        }
        fn deny(&self, _: Right, _: Option<&str>) -> String {
            String::new()
        }
    }
    let registry = &mut Registry::new();
    assert_eq!(
        [
            ("shared", record("a")),
            ("own", referring("shared")),
            ("secret", record("b"))
        ]
        .map(|(name, it)| registry.register(name, it)),
        [Ok(1), Ok(2), Ok(3)]
    );
    registry.rights = Box::new(Only("own"));
    assert_eq!(registry.ask("GET /subjects"), Ok(json!(["own"])));
    for line in [
        "GET /schemas/ids/1",
        "GET /schemas/ids/2",
        "GET /subjects/shared/versions/1",
        "GET /config",
    ] {
        assert!(registry.ask(line).is_ok(), "{line}");
    }
    assert!(registry.call("POST /subjects/shared", record("a")).is_ok());
    for line in [
        "GET /schemas/ids/3",
        "GET /subjects/secret/versions",
        "GET /subjects/absent/versions/1",
        "DELETE /subjects/own",
        "PUT /config",
        "DELETE /config/own",
        "PUT /mode/own",
    ] {
        assert_eq!(registry.ask(line), Err(40301), "{line}");
    }
    assert_eq!(registry.register("own", referring("secret")), Err(40301));
    assert!(
        !registry
            .ask("GET /schemas")
            .unwrap()
            .to_string()
            .contains("secret")
    );
}

#[test]
fn any_history_replays_to_the_same_state_with_repeats_and_frees_all_its_memory() {
    for seed in 0..20 {
        let (registry, random) = (&mut Registry::new(), &mut fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            let (subject, permanent) = (random.u8(..3).to_string(), random.bool());
            let _ = match random.u8(..5) {
                0 => registry
                    .ask(&format!("DELETE /subjects/{subject}?permanent={permanent}"))
                    .map(drop),
                1 => registry
                    .ask(&format!(
                        "DELETE /subjects/{subject}/versions/{}?permanent={permanent}",
                        random.u8(1..4)
                    ))
                    .map(drop),
                2 => registry
                    .register(&format!("user-{subject}"), referring(&subject))
                    .map(drop),
                3 => registry
                    .ask(&format!(
                        "DELETE /subjects/user-{subject}?permanent={permanent}"
                    ))
                    .map(drop),
                _ => registry
                    .register(&subject, record(&"ABCD"[..random.usize(..4)]))
                    .map(drop),
            };
        }
        let mut replayed = Catalog::new(0, 0);
        for (place, entry) in registry.log.iter().enumerate() {
            assert!(replayed.apply(serde_json::from_str(entry).unwrap()));
            assert!(
                !replayed
                    .apply(serde_json::from_str(&registry.log[random.usize(..=place)]).unwrap())
            );
        }
        assert_eq!(replayed.state(), registry.catalog.state());
        for subject in ["user-0", "user-1", "user-2", "0", "1", "2"] {
            replayed
                .state()
                .versions(subject, true)
                .for_each(|it| drop(replayed.parsed(replayed.state().schema_of(it.1)).unwrap()));
            let _ = ["false", "true"]
                .map(|it| registry.ask(&format!("DELETE /subjects/{subject}?permanent={it}")));
        }
        assert_eq!(registry.catalog.state().held_bytes(), 0);
    }
}

#[test]
fn an_import_takes_names_that_a_new_schema_may_not_have() {
    let avro = |namespace: &str, field: &str| {
        let fields = json!([{"name": field, "type": "int"}]);
        json!({"schema": json!({"type": "record", "name": "R", "namespace": namespace, "fields": fields}).to_string()})
    };
    let registry = &mut Registry::new();
    assert_eq!(
        registry.register("debezium", avro("my-db.shop", "größe")),
        Ok(1)
    );
    for name in ["a-b", "1a", "", "a\"b"] {
        assert_eq!(registry.register("old", avro("", name)), Err(42201));
    }
    registry
        .call("PUT /mode/old", json!({"mode": "IMPORT"}))
        .unwrap();
    let imported = |id: i32| with(avro("", "a\"b"), json!({"id": id}));
    assert_eq!(
        registry.register("old", imported(2_000_000_001)),
        Err(42205)
    );
    assert_eq!(registry.register("old", imported(7)), Ok(7));
    assert_eq!(registry.register("new", referring("old")), Ok(8));
    let schema = registry
        .catalog
        .state()
        .schema(SchemaId::Number(7))
        .unwrap();
    let decoded = registry.catalog.parsed(schema).unwrap().decode(None, &[2]);
    assert_eq!(decoded.unwrap(), r#"{"a\"b":1}"#);
}

#[test]
fn a_check_of_too_many_large_versions_is_refused() {
    let registry = &mut Registry::new();
    registry.max_bytes = usize::MAX;
    let large = |number: usize| json!({"schema": format!(r#"{{"type": "fixed", "name": "F", "size": 1, "doc": "{number}{}"}}"#, "x".repeat(1_000_000))});
    registry
        .call("PUT /config", json!({"compatibility": "NONE"}))
        .unwrap();
    (0..23).for_each(|it| _ = registry.register("s", large(it)).unwrap());
    registry
        .call("PUT /config", json!({"compatibility": "FULL_TRANSITIVE"}))
        .unwrap();
    assert_eq!(registry.register("s", large(23)), Err(42201));
    registry.ask("DELETE /subjects/s/versions/1").unwrap();
    assert_eq!(registry.register("s", large(23)), Ok(24));
}

/// `stored.jsonl` is the topic as a release wrote it, and never changes. A schema's fingerprint depends on how libraries
/// print it, and with another fingerprint a producer's unchanged schema would no longer be found.
#[test]
fn a_stored_log_opens_and_each_of_its_schemas_is_known_again() {
    let registry = &mut Registry::new();
    for line in include_str!("stored.jsonl").lines() {
        assert!(registry.catalog.apply(serde_json::from_str(line).unwrap()));
    }
    assert_eq!(
        registry.ask("GET /config/avro"),
        Ok(json!({"compatibilityLevel": "NONE", "normalize": true}))
    );
    assert_eq!(
        registry.ask("GET /mode/imported"),
        Ok(json!({"mode": "IMPORT"}))
    );
    assert_eq!(
        registry.ask("GET /subjects?deletedOnly=true"),
        Ok(json!(["soft"]))
    );
    let all = registry.ask("GET /schemas").unwrap();
    assert_eq!(registry.register("new", record("n")), Ok(1_000_010));
    assert_eq!(all.as_array().unwrap().len(), 8);
    for stored in all.as_array().unwrap() {
        let line = format!("POST /subjects/{}", stored["subject"].as_str().unwrap());
        assert_eq!(registry.call(&line, stored.clone()).as_ref(), Ok(stored));
    }
}

#[test]
fn a_name_stands_for_the_version_that_a_schema_itself_refers_to() {
    let proto = |text: &str, references: &[(&str, i32)]| {
        let references = references
            .iter()
            .map(|(name, version)| json!({"name": name, "subject": name, "version": version}));
        json!({"schemaType": "PROTOBUF", "schema": format!("syntax = 'proto3'; {text}"), "references": Value::from_iter(references)})
    };
    for references in [[("common", 2), ("mid", 1)], [("mid", 1), ("common", 2)]] {
        let registry = &mut Registry::new();
        for (subject, text, references) in [
            ("common", "message C { int32 a = 1; }", &[][..]),
            ("common", "message C { int32 a = 1; int32 added = 2; }", &[]),
            (
                "mid",
                "import 'common'; message M { C c = 1; }",
                &[("common", 1)],
            ),
            (
                "top",
                "import 'common'; import 'mid'; message T { C c = 1; M m = 2; }",
                &references,
            ),
        ] {
            registry.register(subject, proto(text, references)).unwrap();
        }
        let top = registry
            .catalog
            .state()
            .schema(SchemaId::Number(4))
            .unwrap();
        let decoded = registry
            .catalog
            .parsed(top)
            .unwrap()
            .decode(None, &[0, 0x0a, 2, 0x10, 5]);
        assert_eq!(decoded.unwrap(), r#"{"c":{"a":0,"added":5}}"#);
    }
}

#[test]
fn the_order_of_references_has_no_effect_and_one_name_is_not_two_files() {
    let schema = |kind: &str, text: Value, references: &[(&str, &str, i32)]| {
        let references = references.iter().map(|(name, subject, version)| json!({"name": name, "subject": subject, "version": version}));
        json!({"schemaType": kind, "schema": text.to_string(), "references": Value::from_iter(references)})
    };
    let record = |name: &str, types: &[&str]| {
        let fields = types
            .iter()
            .enumerate()
            .map(|(place, it)| json!({"name": format!("f{place}"), "type": it}));
        json!({"type": "record", "name": name, "fields": Value::from_iter(fields)})
    };
    for label in ["M", "m.avsc"] {
        for own in [
            [("M", "m", 2), ("Z", "z", 1)],
            [("Z", "z", 1), ("M", "m", 2)],
        ] {
            let registry = &mut Registry::new();
            registry
                .call("PUT /config", json!({"compatibility": "NONE"}))
                .unwrap();
            // `Z` has `Base` only by way of the older `M`.
            for (subject, text, references) in [
                ("base", record("Base", &[]), &[][..]),
                ("m", record("M", &["Base"]), &[("Base", "base", 1)]),
                ("m", record("M", &["int"]), &[]),
                ("z", record("Z", &["Base", "M"]), &[(label, "m", 1)]),
                ("top", record("T", &["M", "Z"]), &own),
            ] {
                registry
                    .register(subject, schema("AVRO", text, references))
                    .unwrap();
            }
            let top = registry
                .catalog
                .state()
                .schema(SchemaId::Number(5))
                .unwrap();
            let decoded = registry.catalog.parsed(top).unwrap().decode(None, &[2, 4]);
            assert_eq!(
                decoded.unwrap(),
                r#"{"f0":{"f0":1},"f1":{"f0":{},"f1":{"f0":2}}}"#
            );
        }
    }

    let registry = &mut Registry::new();
    for (subject, kind) in [("a", "string"), ("b", "integer"), ("same", "string")] {
        registry
            .register(subject, schema("JSON", json!({"type": kind}), &[]))
            .unwrap();
    }
    let both = |other| {
        schema(
            "JSON",
            json!({"$ref": "c.json"}),
            &[("c.json", "a", 1), ("c.json", other, 1)],
        )
    };
    assert_eq!(registry.register("top", both("b")), Err(42201));
    assert_eq!(registry.register("top", both("same")), Ok(3));
}

#[test]
fn each_restore_skips_the_ids_that_other_clusters_may_have_given_out() {
    let firsts = ["x", "y"].map(|cluster| {
        let registry = &mut Registry::new();
        registry.register("a", record("a")).unwrap();
        registry.restored_as = Some(cluster);
        let [known, first, second] =
            ["a", "b", "c"].map(|it| registry.register(&format!("{it}2"), record(it)).unwrap());
        assert!(known == 1 && first > 1_000_000 && second == first + 1);
        registry.restored_as = Some("later");
        assert!(registry.register("d", record("d")).unwrap() > second + 1_000_000);
        first
    });
    assert!(firsts[0].abs_diff(firsts[1]) > 1000);
}
