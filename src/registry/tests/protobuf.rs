//! A Protobuf file's printed text, and the check of a record's bytes.

use prost_reflect::DynamicMessage;

use super::formats::{PROTO, PROTO2, encoded};
use crate::format::{Format, Parsed, Source};
use crate::protobuf::Protobuf;

fn with_identity(text: &str) -> Result<(Parsed, String), String> {
    Parsed::with_texts(Format::Protobuf, text, &[])
        .map(|(parsed, texts)| (parsed, texts.normalized))
}

#[test]
fn what_is_stored_parses_again_as_text_and_as_a_descriptor() {
    let methods = String::from_iter((0..100).map(|it| format!("rpc M{it}(R) returns (R) {{}}")));
    for text in [
        &format!("package com.acme.orders.v1; message R {{}} service S {{ {methods} }}"),
        "package io.confluent.demo; import 'confluent/meta.proto'; message M { optional int32 i = 1 [(.confluent.field_meta).doc = 'x']; }",
        "message M { optional double d = 1 [default = nan]; optional float f = 2 [default = nan]; }",
        "message M { extensions 100 to max; } extend M { optional int32 x = 100 [default = 1]; }",
    ] {
        let (parsed, identity) = with_identity(text).unwrap();
        assert_ne!(identity, text);
        for again in [&identity, &parsed.serialized().unwrap()] {
            assert_eq!(with_identity(again).unwrap().1, identity);
        }
    }
}

#[test]
fn files_whose_records_differ_never_share_an_identity() {
    let extended = |rest: &str| format!("message M {{ extensions 100; }} {rest}");
    let nested = |one: &str, other: &str| {
        [
            format!("message M {{ {one} {other} }}"),
            format!("message M {{ {other} {one} }}"),
        ]
    };
    for pair in [
        [1, 2].map(|it| {
            extended(&format!(
                "extend M {{ optional int32 x = 100 [default = {it}]; }}"
            ))
        }),
        [
            "extend M { optional group G = 100 {} }",
            "message G {} extend M { optional G g = 100; }",
        ]
        .map(extended),
        nested("message X {}", "oneof o { int32 a = 1; group G = 2 {} }"),
        nested("optional group G = 1 {}", "optional group H = 2 {}"),
        ["option message_set_wire_format = true;", ""]
            .map(|it| format!("message M {{ {it} extensions 4 to max; }}")),
    ] {
        let identities = pair.each_ref().map(|text| {
            let (parsed, identity) = with_identity(text).unwrap();
            assert_eq!(with_identity(&identity).unwrap().1, identity);
            match with_identity(&parsed.serialized().unwrap()) {
                Ok((_, other)) => assert_eq!(other, identity),
                Err(problem) => assert!(problem.contains("register that file"), "{problem}"),
            }
            identity
        });
        assert_ne!(identities[0], identities[1], "{pair:?}");
    }
}

#[test]
fn a_required_field_is_required_within_a_proto3_message_too() {
    let sources = [Source {
        name: "old",
        text: "message O { required int32 r = 1; }",
    }];
    let text = "syntax = 'proto3'; import 'old'; message M { O o = 1; }";
    let schema = Parsed::new(Format::Protobuf, text, &sources).unwrap();
    schema.check(None, &[0, 0x0a, 2, 8, 1]).unwrap();
    assert!(
        schema
            .check(None, &[0, 0x0a, 0])
            .unwrap_err()
            .contains("O.r is missing")
    );
}

#[test]
fn the_check_agrees_with_the_decoder_on_changed_records() {
    let random = &mut fastrand::Rng::with_seed(0);
    let lists = "syntax = 'proto3'; message M { repeated sint32 a = 1; repeated fixed32 b = 2; repeated string c = 3; double d = 4; M m = 5; }";
    for (text, value, name) in [
        (
            PROTO,
            r#"{"id": 1, "tags": {"a": 1}, "cash": {"units": 5}, "lines": [{"N": "a"}]}"#,
            Some("Order"),
        ),
        (PROTO2, r#"{"s": "a", "g": [{"i": 1}], "[more]": 3}"#, None),
        (
            lists,
            r#"{"a": [1, -300], "b": [7], "c": ["é"], "d": 1, "m": {"a": [1]}}"#,
            None,
        ),
    ] {
        let record = encoded(&with_identity(text).unwrap().0, value, name).unwrap();
        let (schema, mut passed) = (Protobuf::parse(text, &[]).unwrap().0, 0);
        for _ in 0..5000 {
            let mut changed = record.clone();
            changed[random.usize(1..record.len())] ^= 1 << random.u8(..8);
            let (mut payload, checked) = (&changed[..], schema.check(None, &changed));
            let message = schema.message_of(None, &mut payload).ok();
            let decodes = message.is_some_and(|it| DynamicMessage::decode(it, payload).is_ok());
            passed += usize::from(checked.is_ok());
            // The decoder checks neither required fields nor a map's wire type.
            if !checked
                .as_ref()
                .is_err_and(|it| it.contains("required") || it.starts_with("tags: its wire type"))
            {
                assert_eq!(checked.is_ok(), decodes, "{changed:?}: {checked:?}");
            }
        }
        assert!((500..4500).contains(&passed), "{passed}");
    }
}

#[test]
fn a_records_memory_is_estimated_by_what_would_be_built() {
    let text = "syntax = 'proto3'; import 'google/protobuf/any.proto'; message M { google.protobuf.Any a = 1; string s = 3; repeated M m = 4; }";
    let mut schema = with_identity(text).unwrap().0;
    schema.limit_records(1 << 20);
    let within_any = |content: &str| {
        encoded(
            &schema,
            &format!(r#"{{"a": {{"@type": "/M", {content}}}}}"#),
            None,
        )
        .unwrap()
    };
    schema
        .decode(
            None,
            &within_any(&format!(r#""s": "{}""#, "x".repeat(100_000))),
        )
        .unwrap();
    let content = [0x22, 0].repeat(5000);
    // Its content first, and then its type. The two lengths are 10,003 and 10,000.
    let split_any = [
        b"\0\x0a\x93\x4e\x12\x90\x4e",
        &content[..],
        b"\x0a\x04\x0a\x02/M",
    ]
    .concat();
    let unknown_group = [vec![0, 0x13], [0x13, 0x14].repeat(10_000), vec![0x14]].concat();
    for record in [
        within_any(&format!(r#""m": [{}{{}}]"#, "{},".repeat(10_000))),
        unknown_group,
        split_any,
    ] {
        schema.check(None, &record).unwrap();
        assert!(
            schema
                .decode(None, &record)
                .unwrap_err()
                .contains("bytes of memory")
        );
    }
}

#[test]
fn long_names_are_refused_before_they_are_written_in_full() {
    for (letters, fields) in [(20_000, 1), (1000, 5000)] {
        let fields = String::from_iter((1..=fields).map(|it| format!("M f{it} = {it};")));
        let text = format!(
            "syntax = 'proto3'; package {}; message M {{ {fields} }}",
            "p".repeat(letters)
        );
        assert!(with_identity(&text).is_err_and(|it| it.contains("a name may have")));
    }
}

#[test]
fn an_any_of_a_type_that_the_schema_lacks_is_printed_as_bytes() {
    let text = "syntax = 'proto3'; import 'google/protobuf/any.proto'; message M { repeated google.protobuf.Any a = 1; string s = 2; }";
    let decoded = with_identity(text)
        .unwrap()
        .0
        .decode(None, b"\0\x0a\x08\x0a\x02/X\x12\x02hi\x12\x01s");
    assert_eq!(
        decoded.unwrap(),
        r#"{"a":[{"type_url":"/X","value":"aGk="}],"s":"s"}"#
    );
}
