//! Seeded changes to schemas and to records, none of which may panic. `SEED_OFFSET` tries others.

use base64::prelude::*;

use super::formats::{AVRO, AVRO_VALUE, JSON, PROTO, PROTO2, encoded};
use crate::containment::PARSER_FAILED;
use crate::format::{Format, Parsed};

/// Removes, repeats or exchanges words, which keeps more texts well-formed than changing bytes does.
fn with_other_words(text: &str, random: &mut fastrand::Rng) -> String {
    let is_word = |it: &u8| it.is_ascii_alphanumeric();
    let mut words = Vec::from_iter(
        text.as_bytes()
            .chunk_by(|one, other| is_word(one) && is_word(other)),
    );
    let names = Vec::from_iter(words.iter().copied().filter(|it| is_word(&it[0])).chain([
        &b"99999999999"[..],
        b"-1",
        b"",
    ]));
    for _ in 0..random.usize(1..3) {
        let place = random.usize(..words.len());
        let place = (place..words.len())
            .find(|&it| random.u8(..20) == 0 || words[it].first().is_some_and(is_word))
            .unwrap_or(place);
        words[place] = names[random.usize(..names.len())];
    }
    String::from_utf8_lossy(&words.concat()).into()
}

fn with_other_bytes(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..3) {
        let place = random.usize(..bytes.len());
        bytes[place] = [
            random.u8(..),
            random.u8(..20),
            bytes[place] ^ 1 << random.u8(..8),
        ][random.usize(..3)];
    }
    bytes
}

#[test]
fn no_schema_and_no_record_panics_and_what_is_accepted_reads_itself() {
    let random = &mut fastrand::Rng::with_seed(
        std::env::var("SEED_OFFSET").map_or(0, |it| it.parse().unwrap()),
    );
    let order = r#"{"id": 1, "tags": {"a": 1}, "cash": {"units": 5}, "lines": [{"N": "a"}]}"#;
    for (format, text, value, message) in [
        (Format::Avro, AVRO, AVRO_VALUE, None),
        (Format::Protobuf, PROTO, order, Some("Order")),
        (
            Format::Protobuf,
            PROTO2,
            r#"{"s": "a", "g": [{"i": 1}]}"#,
            None,
        ),
        (
            Format::Json,
            JSON,
            r#"{"id": 1, "next": {"id": 2, "enum": "a"}}"#,
            None,
        ),
    ] {
        let original = Parsed::new(format, text, &[]).unwrap();
        let (record, descriptor) = (
            encoded(&original, value, message).unwrap(),
            original
                .serialized()
                .map(|it| BASE64_STANDARD.decode(it).unwrap()),
        );
        let mut accepted = 0;
        for _ in 0..600 {
            let changed = match &descriptor {
                Some(bytes) if random.bool() => {
                    BASE64_STANDARD.encode(with_other_bytes(bytes, random))
                }
                _ => with_other_words(text, random),
            };
            let parsed = Parsed::with_texts(format, &changed, &[]);
            // Such input gets an error either way, but should get one that names the cause.
            let has_panicked = |it: &String| it.starts_with(PARSER_FAILED);
            assert!(!parsed.as_ref().is_err_and(has_panicked), "{changed}");
            let schema = parsed.as_ref().map_or(&original, |it| &it.0);
            if let Ok((_, texts)) = &parsed {
                accepted += 1;
                let again = Parsed::new(format, &texts.normalized, &[])
                    .unwrap_or_else(|it| panic!("{it}: {changed} became {}", texts.normalized));
                assert_eq!(again.can_read(schema), Ok(()), "{changed}");
                let _ = (
                    schema.can_read(&original),
                    original.can_read(schema),
                    schema.check_new(),
                    schema.serialized(),
                );
            }
            let value = with_other_words(value, random);
            assert!(
                !encoded(schema, &value, message)
                    .as_ref()
                    .is_err_and(has_panicked),
                "{changed} {value}"
            );
            let other = with_other_bytes(&record, random);
            match schema
                .check(None, &other)
                .and_then(|()| schema.decode(None, &other))
            {
                Ok(json) => _ = serde_json::from_str::<serde::de::IgnoredAny>(&json).unwrap(),
                Err(problem) => assert!(!has_panicked(&problem), "{changed} {other:?}"),
            }
        }
        assert!(accepted > 20, "only {accepted} of {format:?} were accepted");
    }
}
