//! The registry's parsers. An input is a schema, another, a record as JSON and a record's bytes, with NUL between them.

use ringlane_registry::api::{Context, Request, Unrestricted};
use ringlane_registry::{Catalog, Change, Format, Parsed};
use serde_json::json;

pub fn avro(input: &[u8]) {
    exercise(Format::Avro, input);
}

pub fn protobuf(input: &[u8]) {
    exercise(Format::Protobuf, input);
}

pub fn json_schema(input: &[u8]) {
    exercise(Format::Json, input);
}

/// The schema as a registration with `normalize=true` would store it.
fn stored(format: Format, text: &str) -> Option<std::sync::Arc<ringlane_registry::Schema>> {
    let context = Context {
        catalog: &Catalog::new(0, 0),
        rights: &Unrestricted,
        max_bytes: usize::MAX,
        mirror: None,
        cluster_id: "",
        is_restored: false,
    };
    let body = json!({"schemaType": format, "schema": text});
    let request = Request::new(
        "POST",
        "/subjects/s/versions?normalize=true".into(),
        Some(&body),
    );
    match context.answer(&request).ok()?.changes.remove(0) {
        Change::Schema(schema) => Some(schema),
        other => panic!("{other:?} comes before its schema"),
    }
}

fn exercise(format: Format, input: &[u8]) {
    let mut parts = input.splitn(4, |it| *it == 0);
    let [text, other, json, record] = [(); 4].map(|()| parts.next().unwrap_or_default());
    let [text, other] = [text, other].map(String::from_utf8_lossy);
    let Some(first) = stored(format, &text) else {
        return;
    };
    let again = stored(format, &first.text).expect("what is stored is valid");
    assert_eq!(
        first.fingerprint, again.fingerprint,
        "{} became {}",
        first.text, again.text
    );
    let schema = Parsed::new(format, &text, &[]).expect("it has been registered");
    if let Ok(other) = Parsed::new(format, &other, &[]) {
        let _ = (schema.can_read(&other), other.can_read(&schema));
    }
    let mut encoded = Vec::new();
    if schema.encode(json, None, &mut encoded).is_ok() {
        schema
            .check(None, &encoded)
            .expect("what is encoded passes validation");
    }
    if let Ok(decoded) = schema
        .check(None, record)
        .and_then(|()| schema.decode(None, record))
    {
        serde_json::from_str::<serde::de::IgnoredAny>(&decoded).expect("what is decoded is JSON");
    }
}
