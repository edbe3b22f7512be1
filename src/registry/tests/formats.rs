//! Each format's identity, verdicts, encoding and limits.

use serde_json::{Value, json};

use crate::format::{Format, Parsed, Source};
use Format::*;

pub const AVRO: &str = r#"{"type": "record", "name": "Order", "namespace": "shop", "doc": "a \" b", "fields": [
    {"name": "id", "type": "long"},
    {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}, "default": "NEW"},
    {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    {"name": "hash", "type": {"type": "fixed", "name": "Hash", "size": 2}},
    {"name": "tags", "type": {"type": "map", "values": {"type": "array", "items": ["null", "double", "string"]}}},
    {"name": "next", "type": ["null", "Order"], "default": null}]}"#;
pub const AVRO_VALUE: &str = r#"{"id":9007199254740993,"state":"PAID","total":-1.28,"hash":"ÿ\u0000","tags":{"a":[null,1.5,"NaN?"]},"next":{"id":1,"state":"NEW","total":0.05,"hash":"ab","tags":{},"next":null}}"#;
pub const PROTO: &str = r#"syntax = "proto3"; package shop; option java_package = "a\"b";
    import "google/type/money.proto"; import "confluent/meta.proto";
    message First { reserved 4, 7 to max; reserved "old"; }
    message Order { message Before {} map<string, int32> tags = 9; message Line { optional string name = 1 [json_name = "N"]; }
      int64 id = 1 [(confluent.field_meta) = { tags: "PII" params: [{key: "b", value: "1"}, {key: "a", value: "2"}] }];
      oneof payment { google.type.Money cash = 3; State state = 2; } repeated Line lines = 5;
      enum State { option allow_alias = true; NEW = 0; BAD = -1; FRESH = 0 [deprecated = true]; reserved 5 to max; } }
    service Shop { rpc Buy(stream Order) returns (First); }"#;
pub const PROTO2: &str = r#"message A { required string s = 1 [default = "é\n"]; optional bytes b = 2 [default = "\377"]; optional double d = 5 [default = -inf];
    repeated group G = 3 { required int32 i = 4; } extensions 100 to 200; } extend A { optional int32 more = 100; }"#;
pub const JSON: &str = r##"{"title": "Order", "type": "object", "required": ["id"], "additionalProperties": false,
    "properties": {"id": {"type": "integer", "minimum": 1}, "enum": {"$ref": "#/definitions/name"}, "next": {"oneOf": [{"type": "null"}, {"$ref": "#"}]}},
    "definitions": {"name": {"type": "string", "pattern": "^[a-z]+$"}}}"##;

fn parse(format: Format, text: &str) -> Parsed {
    Parsed::new(format, text, &[]).unwrap_or_else(|it| panic!("{it}: {text}"))
}

fn identity(format: Format, text: &str) -> String {
    Parsed::with_texts(format, text, &[]).unwrap().1.normalized
}

pub fn encoded(schema: &Parsed, json: &str, message: Option<&str>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    schema
        .encode(json.as_bytes(), message, &mut bytes)
        .map(|()| bytes)
}

#[test]
fn identity_is_of_the_parsed_schema_with_its_defaults() {
    let record =
        |name: &str, field: Value| format!(r#"{{"type": "record", {name}, "fields": [{field}]}}"#);
    let usual = identity(
        Avro,
        &record(r#""name": "a.R""#, json!({"name": "f", "type": "int"})),
    );
    assert_eq!(
        usual,
        identity(
            Avro,
            &record(
                r#""namespace": "a", "name": "R""#,
                json!({"type": {"type": "int"}, "name": "f"})
            )
        )
    );
    assert_ne!(
        usual,
        identity(
            Avro,
            &record(
                r#""name": "a.R""#,
                json!({"name": "f", "type": "int", "default": 1})
            )
        )
    );
    for (format, text) in [
        (Avro, AVRO),
        (Protobuf, PROTO),
        (Protobuf, PROTO2),
        (Json, JSON),
    ] {
        let normalized = identity(format, text);
        assert_eq!(identity(format, &normalized), normalized);
        assert_eq!(
            identity(
                format,
                &format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))
            ),
            normalized
        );
        parse(format, text)
            .serialized()
            .inspect(|it| assert_eq!(identity(format, it), normalized));
        parse(format, text)
            .can_read(&parse(format, &normalized))
            .unwrap();
    }
}

#[test]
fn a_value_is_encoded_and_comes_back() {
    let avro = parse(Avro, AVRO);
    let bytes = encoded(&avro, AVRO_VALUE, None).unwrap();
    assert_eq!(avro.decode(None, &bytes).unwrap(), AVRO_VALUE);
    assert!((0..bytes.len()).all(|length| avro.check(None, &bytes[..length]).is_err()));
    assert!(
        avro.check(None, &[&bytes[..], &[0]].concat())
            .unwrap_err()
            .contains("follow its end")
    );
    assert_eq!(
        encoded(&parse(Avro, r#"["int", "long"]"#), r#"{"long": -1}"#, None).unwrap(),
        [2, 1]
    );
    for (wrong, cause) in [
        ("\"id\":9007199254740993", "the field id is missing"),
        ("PAID", "state: \"\" is not"),
        ("\"state\"", "not JSON"),
    ] {
        let problem = encoded(
            &avro,
            &AVRO_VALUE.replacen(wrong, "", 1).replace("{,", "{"),
            None,
        )
        .unwrap_err();
        assert!(problem.contains(cause), "{problem}");
    }
    assert!(
        encoded(&avro, &AVRO_VALUE.replace("-1.28", "1.285"), None)
            .unwrap_err()
            .contains("total")
    );

    // The map's entry has index 1, in the printed text too.
    let proto = parse(Protobuf, &parse(Protobuf, PROTO).serialized().unwrap());
    let bytes = encoded(&proto, r#"{"N": "a"}"#, Some("Line")).unwrap();
    assert_eq!(bytes, [4, 2, 4, 10, 1, b'a']);
    assert_eq!(proto.decode(None, &bytes).unwrap(), r#"{"name":"a"}"#);
    assert_eq!(
        proto.decode(Some(&bytes[..3]), &bytes[3..]).unwrap(),
        r#"{"name":"a"}"#
    );
    assert!(proto.check(None, &[2, 18]).is_err() && proto.check(None, &bytes[..5]).is_err());
    assert!(
        parse(Protobuf, PROTO2)
            .check(None, &[0])
            .unwrap_err()
            .contains("A.s")
    );

    let json = parse(Json, JSON);
    json.check(None, br#"{"id": 1, "next": {"id": 2, "enum": "a"}}"#)
        .unwrap();
    assert!(
        json.check(None, br#"{"id": 1, "enum": "A"}"#)
            .unwrap_err()
            .starts_with("/enum")
    );
}

#[test]
fn a_refusal_names_the_field_and_the_rule() {
    let avro = |fields: &str| {
        (
            Avro,
            format!(r#"{{"type": "record", "name": "R", "fields": [{fields}]}}"#),
        )
    };
    let proto = |body: &str| {
        (
            Protobuf,
            format!("syntax = 'proto3'; message M {{ {body} }}"),
        )
    };
    let open = |properties: &str| {
        (
            Json,
            format!(r#"{{"type": "object", "properties": {{{properties}}}}}"#),
        )
    };
    let closed = |properties: &str| {
        (
            Json,
            format!(
                r#"{{"type": "object", "additionalProperties": false, "properties": {{{properties}}}}}"#
            ),
        )
    };
    let of = |schema: &str| open(&format!(r#""a": {schema}"#));
    // The reader, the writer, and what is wrong.
    for ((format, reader), (_, writer), expected) in [
        (
            avro(r#"{"name": "a", "type": "int"}"#),
            avro(""),
            "READER_FIELD_MISSING_DEFAULT_VALUE at 'a'",
        ),
        (
            avro(r#"{"name": "a", "type": "int"}"#),
            avro(r#"{"name": "a", "type": "long"}"#),
            "TYPE_MISMATCH at 'a'",
        ),
        (
            avro(r#"{"name": "b", "aliases": ["a"], "type": ["null", "long"]}"#),
            avro(r#"{"name": "a", "type": "int"}"#),
            "",
        ),
        (
            proto("int64 b = 1; string c = 2;"),
            proto("bool a = 1; int32 d = 3;"),
            "",
        ),
        (
            proto("string a = 1;"),
            proto("int32 a = 1;"),
            "FIELD_SCALAR_KIND_CHANGED at 'M.a'",
        ),
        (proto(""), proto("message N {}"), "MESSAGE_REMOVED at 'M.N'"),
        (
            proto("map<string, string> a = 1;"),
            proto("map<string, int32> b = 1;"),
            "FIELD_SCALAR_KIND_CHANGED",
        ),
        (
            proto("oneof o { int32 a = 1; int32 b = 2; }"),
            proto("int32 a = 1; int32 b = 2;"),
            "MULTIPLE_FIELDS_MOVED_TO_ONEOF at 'M.o'",
        ),
        (
            proto("oneof o { int32 a = 1; int32 b = 2; }"),
            proto("optional int32 a = 1;"),
            "",
        ),
        (
            proto("oneof o { int32 a = 1; }"),
            proto("oneof o { int32 a = 1; int32 b = 2; }"),
            "ONEOF_FIELD_REMOVED at 'M.b'",
        ),
        (
            of(r#"{"type": "string"}"#),
            open(""),
            "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL at 'a'",
        ),
        (open(""), of(r#"{"type": "string"}"#), ""),
        (closed(r#""a": {"type": "string"}"#), closed(""), ""),
        (
            closed(""),
            closed(r#""a": {}"#),
            "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL at 'a'",
        ),
        (closed(""), open(""), "ADDITIONAL_PROPERTIES_NARROWED"),
        (
            of(r#"{"type": "integer"}"#),
            of(r#"{"type": "number"}"#),
            "TYPE_NARROWED at 'a'",
        ),
        (
            of(r#"{"type": ["number", "null"], "maximum": 5}"#),
            of(r#"{"type": "integer", "exclusiveMaximum": 5}"#),
            "",
        ),
        (
            of(r#"{"exclusiveMinimum": 5}"#),
            of(r#"{"minimum": 5}"#),
            "MINIMUM_INCREASED at 'a'",
        ),
        (
            of(r#"{"enum": [1]}"#),
            of(r#"{"enum": [1, 2]}"#),
            "ENUM_ARRAY_NARROWED at 'a'",
        ),
        (
            of(r#"{"oneOf": [{"type": "null"}, {"type": "string"}]}"#),
            of(r#"{"type": "string"}"#),
            "",
        ),
        (
            of(r#"{"type": "string"}"#),
            of(r#"{"oneOf": [{"type": "null"}, {"type": "string"}]}"#),
            "TYPE_NARROWED at 'a'",
        ),
        (
            of(r#"{"items": {"maxLength": 1}}"#),
            of(r#"{"items": {"maxLength": 2}}"#),
            "MAX_LENGTH_DECREASED at 'a.[]'",
        ),
        (
            of(r#"{"required": ["b"]}"#),
            of("{}"),
            "REQUIRED_ATTRIBUTE_ADDED at 'a.b'",
        ),
        (
            (Json, JSON.replace("^[a-z]", "^[a-y]")),
            (Json, JSON.into()),
            "PATTERN_CHANGED at 'enum'",
        ),
    ] {
        let verdict = parse(format, &reader)
            .can_read(&parse(format, &writer))
            .map_err(|it| it.to_string());
        assert!(
            verdict.is_ok() == expected.is_empty()
                && verdict
                    .clone()
                    .err()
                    .unwrap_or_default()
                    .starts_with(expected),
            "{reader} after {writer}: {verdict:?}"
        );
    }
}

#[test]
fn a_reference_is_only_ever_another_registered_schema() {
    let file = format!("{}/Cargo.toml", env!("CARGO_MANIFEST_DIR"));
    for (format, text) in [
        (Json, json!({"$ref": format!("file://{file}")}).to_string()),
        (Json, json!({"$ref": "http://127.0.0.1:1/a"}).to_string()),
        (Protobuf, "import 'Cargo.toml';".into()),
    ] {
        let problem = Parsed::new(format, &text, &[]).err().unwrap();
        assert!(
            problem.contains("not among") || problem.contains("not found"),
            "{problem}"
        );
    }
    for (format, text, name, referred, value) in [
        (
            Avro,
            r#"["null", "a.B"]"#,
            "a.B",
            r#"{"type": "enum", "name": "a.B", "symbols": ["X"]}"#,
            r#""X""#,
        ),
        (
            Protobuf,
            "import 'a/b.proto'; message A { optional B b = 1; }",
            "a/b.proto",
            "message B { required int32 i = 1; }",
            r#"{"b":{"i":1}}"#,
        ),
        (
            Json,
            r#"{"items": {"$ref": "b.json#/definitions/b"}}"#,
            "b.json",
            r#"{"definitions": {"b": {"const": 1}}}"#,
            "[1]",
        ),
    ] {
        let schema = Parsed::new(
            format,
            text,
            &[Source {
                name,
                text: referred,
            }],
        )
        .unwrap();
        assert_eq!(
            schema
                .decode(None, &encoded(&schema, value, None).unwrap())
                .unwrap(),
            value
        );
        assert!(encoded(&schema, &value.replace(['X', '1'], "\"\""), None).is_err());
    }
}

#[test]
fn small_input_takes_neither_the_stack_nor_long() {
    let nested = |open: &str, close: &str| open.repeat(20_000) + &close.repeat(20_000);
    let option = "import 'google/protobuf/descriptor.proto'; message R { optional R r = 1; } extend google.protobuf.FileOptions { optional R o = 5000; } option (o)";
    for (format, text) in [
        (Avro, nested("[", "]")),
        (Json, nested(r#"{"not":"#, "}")),
        (Protobuf, nested("message M {", "}")),
        (
            Protobuf,
            format!("{option} = {{ {} }};", nested("r < /* > */ ", ">")),
        ),
        (
            Protobuf,
            format!("{option}{} = {{}};", ".r".repeat(100_000)),
        ),
        (Avro, " ".repeat(2 << 20)),
    ] {
        assert!(Parsed::new(format, &text, &[]).is_err());
    }
    let nulls = parse(Avro, r#"{"type": "array", "items": "null"}"#);
    assert!(
        nulls
            .check(None, &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01, 0])
            .is_err()
    );
    let list = parse(
        Avro,
        r#"{"type": "record", "name": "L", "fields": [{"name": "l", "type": ["null", "L"]}]}"#,
    );
    assert!(list.check(None, &[2; 100_000]).is_err());

    let chain = |length: usize, link: fn(Value) -> Value| {
        let links = (0..length).map(|it| {
            (
                it.to_string(),
                link(json!({"$ref": format!("#/definitions/{}", it + 1)})),
            )
        });
        json!({"$ref": "#/definitions/0", "definitions": Value::from_iter(links.chain([(length.to_string(), json!({}))]))}).to_string()
    };
    for text in [
        chain(60, |it| json!({"allOf": [it, it]})),
        chain(9000, |it| json!({"allOf": [it]})),
    ] {
        let schema = parse(Json, &text);
        schema
            .check(None, b"1")
            .err()
            .inspect(|it| assert!(it.contains("too many references"), "{it}"));
        schema
            .can_read(&schema)
            .err()
            .inspect(|it| assert_eq!(it.rule, "TOO_COMPLEX"));
    }
}

#[test]
fn small_input_does_not_grow_past_the_limits() {
    use prost_reflect::prost::Message;
    let mut any = parse(
        Protobuf,
        "syntax = \"proto3\"; import \"google/protobuf/any.proto\"; message M { google.protobuf.Any a = 1; }",
    );
    let wrapped = |value: Vec<u8>| {
        prost_reflect::prost_types::Any {
            type_url: "/google.protobuf.Any".into(),
            value,
        }
        .encode_to_vec()
    };
    let nested = (0..3000).fold(Vec::new(), |inner, _| wrapped(inner));
    let record = [vec![0, 0x0a], nested.encode_to_vec()[1..].into()].concat();
    assert!(any.decode(None, &record).unwrap_err().contains("memory"));
    any.limit_records(usize::MAX);
    assert!(
        any.decode(None, &record)
            .unwrap_err()
            .contains("too deeply")
    );

    let fields =
        String::from_iter((1..=100).map(|it| format!("int32 {}{it} = {it};", "f".repeat(1000))));
    let wide = parse(
        Protobuf,
        &format!("syntax = \"proto3\"; message M {{ repeated W w = 1; }} message W {{ {fields} }}"),
    );
    assert!(
        wide.decode(None, &[vec![0], [0x0a, 0].repeat(200)].concat())
            .unwrap_err()
            .contains("as JSON it has over")
    );

    let aliases = json!({"type": "fixed", "size": 1, "name": "F", "namespace": "n".repeat(1000), "aliases": vec!["a"; 2000]});
    let hidden = json!({"$ref": "#/definitions/x/enum/0", "definitions": {"x": {"enum": [{"$ref": "#/definitions/x/enum/1"}, {}]}}});
    for (format, text, cause) in [
        (Avro, aliases, "written in full"),
        (Json, hidden, "where no schema stands"),
    ] {
        assert!(Parsed::new(format, &text.to_string(), &[]).is_err_and(|it| it.contains(cause)));
    }
}

#[test]
fn a_json_schema_cannot_narrow_unnoticed_beside_or_behind_another_keyword() {
    let with = |mut schema: Value, definition: Value| {
        schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
        schema["$defs"] = json!({"d": definition});
        parse(Json, &schema.to_string())
    };
    let (reference, one, two) = (
        json!({"$ref": "#/$defs/d"}),
        json!({"properties": {"a": {}}}),
        json!({"properties": {"a": {}, "b": {}}}),
    );
    let closed = |mut it: Value| {
        it["unevaluatedProperties"] = false.into();
        it
    };
    for (reader, writer) in [
        (
            with(json!({"$ref": "#/$defs/d", "required": ["x"]}), json!({})),
            with(reference.clone(), json!({})),
        ),
        (
            with(closed(one.clone()), json!({})),
            with(closed(two.clone()), json!({})),
        ),
        (
            with(closed(reference.clone()), one),
            with(closed(reference.clone()), two),
        ),
        (
            with(json!({"contains": reference}), json!({"type": "integer"})),
            with(json!({"contains": reference}), json!({"type": "number"})),
        ),
        (
            with(
                json!({"oneOf": [{}], "anyOf": [{"type": "null"}]}),
                json!({}),
            ),
            with(json!({"oneOf": [{}]}), json!({})),
        ),
    ] {
        assert_eq!(
            (reader.can_read(&reader), writer.can_read(&writer)),
            (Ok(()), Ok(()))
        );
        assert!(reader.can_read(&writer).is_err());
    }
}

#[test]
fn a_number_that_does_not_fit_its_type_is_refused() {
    let schema = parse(
        Avro,
        r#"{"type": "record", "name": "R", "fields": [{"name": "f", "type": "float", "default": 0},
        {"name": "d", "type": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}, "default": "1"}]}"#,
    );
    for value in [
        r#"{"d": "12.345"}"#,
        r#"{"d": "12,34"}"#,
        r#"{"d": "1e2"}"#,
        r#"{"d": 100}"#,
        r#"{"f": 1e60}"#,
    ] {
        assert!(encoded(&schema, value, None).is_err(), "{value}");
    }
    // A default gives a decimal's bytes.
    for (value, expected) in [(r#"{"d": "-99.99"}"#, "-99.99"), ("{}", "0.49")] {
        assert!(
            schema
                .decode(None, &encoded(&schema, value, None).unwrap())
                .unwrap()
                .contains(expected)
        );
    }
}

#[test]
fn an_avro_file_may_have_comments_which_are_not_stored() {
    let commented = format!(
        "/* Licence é\n * text */\n{} // end",
        AVRO.replace("\n", " // a \" b\n")
    );
    let [one, other] = [AVRO, &commented].map(|it| Parsed::with_texts(Avro, it, &[]).unwrap().1);
    assert_eq!((one.given, one.normalized), (other.given, other.normalized));
    let problem = Parsed::new(Avro, "/*\n*/\n{]", &[]).err().unwrap();
    assert!(problem.contains("line 3"), "{problem}");
}

#[test]
fn what_avro_prints_is_encoded_to_the_same_bytes() {
    let decimal =
        r#"["null", {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 18}]"#;
    let event = |name: &str| json!({"type": "record", "name": name, "fields": [{"name": "id", "type": "int"}]});
    let events = &json!([
        event("Created"),
        event("Deleted"),
        "long",
        "double",
        "string"
    ])
    .to_string();
    for (schema, typed, printed) in [
        (decimal, "1.000000000000000001", "1.000000000000000001"),
        (
            decimal,
            "-12345678901234567890.123456789",
            "-12345678901234567890.123456789000000000",
        ),
        (decimal, "1500e-5", "0.015000000000000000"),
        (
            r#"{"type": "record", "name": "R", "fields": [{"name": "b", "type": {"type": "fixed", "name": "D", "size": 4, "logicalType": "decimal", "precision": 5, "scale": 1}}, {"name": "a", "type": "D"}]}"#,
            r#"{"a": 1, "b": -2.5}"#,
            r#"{"b":-2.5,"a":1.0}"#,
        ),
        (decimal, "-0.0", "0.000000000000000000"),
        (decimal, "\"100\"", "100.000000000000000000"),
        (
            events,
            r#"{"Deleted": {"id": 1}}"#,
            r#"{"Deleted":{"id":1}}"#,
        ),
        (events, r#""Infinity""#, r#""Infinity""#),
        (events, "1.0", r#"{"double":1}"#),
        (events, r#""1.5 \" 2.5""#, r#""1.5 \" 2.5""#),
    ] {
        let schema = parse(Avro, schema);
        let bytes = encoded(&schema, typed, None).unwrap();
        assert_eq!(schema.decode(None, &bytes).unwrap(), printed);
        assert_eq!(encoded(&schema, printed, None), Ok(bytes));
    }
    for (schema, typed, cause) in [
        (
            decimal,
            "1.0000000000000000001",
            "1.0000000000000000001 is not a decimal",
        ),
        (decimal, "1e20", "is not a decimal"),
        (events, r#"{"id": 1}"#, "both Created and Deleted"),
        (
            r#"{"type": "map", "values": "string"}"#,
            "1.5",
            "1.5 is not of the type map",
        ),
    ] {
        let problem = encoded(&parse(Avro, schema), typed, None).unwrap_err();
        assert!(problem.contains(cause), "{problem}");
    }
}

#[test]
fn the_schema_bytes_has_no_length_as_in_confluents_serializers() {
    let schema = parse(Avro, r#""bytes""#);
    assert_eq!(encoded(&schema, r#""hello""#, None).unwrap(), b"hello");
    assert_eq!(
        schema
            .check(None, b"hello")
            .and_then(|()| schema.decode(None, b"hello"))
            .unwrap(),
        r#""hello""#
    );
}
