//! A record as the page shows it: each part by its schema, as text, or else in hexadecimal.

use std::collections::HashMap;
use std::fmt::Write;

use ringlane_protocol::batch::{Excerpt, Record};
use ringlane_protocol::{Offset, dead_letter};

use ringlane_registry::wire::{Part, SchemaId};
use serde_json::{Value, json};

use super::scan::Fate;
use super::{Console, exact};
use crate::registry::{Found, Purpose};

/// Binary records can look as if each named another schema.
const MAX_SCHEMAS: usize = 1000;
/// Of the parsed schemas that one request keeps, besides the one in use.
const MAX_HELD_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub bytes: usize,
    pub headers: usize,
}

pub(super) const IN_A_LIST: Limits = Limits {
    bytes: 512,
    headers: 4,
};

/// A part's schema, and its JSON or why it has none.
pub(super) type Decoded = Option<(Found, Result<String, String>)>;

/// A schema, and the part whose subject it must be in.
type Wanted = (SchemaId, Option<Part>);

/// The schemas that one request has met.
pub(super) struct Decoder<'a> {
    console: &'a Console<'a>,
    topic: &'a str,
    schemas: HashMap<Wanted, Option<Found>>,
    held_bytes: usize,
}

/// `None` for binary, which may well be valid UTF-8: the integer 42 in eight bytes is.
pub(super) fn as_text(bytes: &[u8], is_cut: bool) -> Option<&str> {
    let text = match str::from_utf8(bytes) {
        // An excerpt may end within a character.
        Err(it) if is_cut && it.error_len().is_none() => str::from_utf8(&bytes[..it.valid_up_to()]),
        outcome => outcome,
    };
    text.ok()
        .filter(|it| !it.contains(|it: char| it.is_control() && !matches!(it, '\n' | '\r' | '\t')))
}

/// As Kafka's serializers write an Integer and a Long.
pub(super) fn as_integer(bytes: &[u8]) -> Option<i64> {
    bytes
        .try_into()
        .map(i64::from_be_bytes)
        .or(bytes.try_into().map(|it| i32::from_be_bytes(it).into()))
        .ok()
}

fn field(bytes: Option<&[u8]>, whole_bytes: usize, decoded: Decoded, limit: usize) -> Value {
    let Some(bytes) = bytes else {
        return Value::Null;
    };
    let (schema, problem) = (
        decoded.as_ref().map(|it| it.0.id),
        decoded.as_ref().and_then(|it| it.1.clone().err()),
    );
    let hex = |bytes: &[u8]| {
        bytes.iter().fold(String::new(), |mut text, it| {
            let _ = write!(text, "{it:02x} ");
            text
        })
    };
    let (form, text) = match (decoded, as_text(bytes, bytes.len() < whole_bytes)) {
        (Some((_, Ok(json))), _) => ("json", json),
        (_, Some(text)) => ("text", text[..text.floor_char_boundary(limit + 4)].into()),
        _ => (
            "hex",
            hex(&bytes[..bytes.len().min(limit / 3 + 2)])
                .trim_end()
                .into(),
        ),
    };
    json!({
        "form": form,
        "text": text[..text.floor_char_boundary(limit)],
        "is_cut": text.len() > limit || bytes.len() < whole_bytes,
        "bytes": whole_bytes,
        "integer": as_integer(bytes).filter(|_| form == "hex").map(|it| it.to_string()),
        "schema": schema,
        "problem": problem,
    })
}

/// Where a dead letter says that it comes from.
fn original(record: &Record) -> Option<Value> {
    let header = |name: &str| {
        str::from_utf8(
            record
                .headers
                .iter()
                .filter(|it| it.key == name.as_bytes())
                .last()?
                .value?,
        )
        .ok()
    };
    let (partition, offset) = (
        header(dead_letter::PARTITION)?.parse::<i32>().ok()?,
        header(dead_letter::OFFSET)?.parse().ok()?,
    );
    Some(
        json!({"topic": header(dead_letter::TOPIC).filter(|it| it.len() < 256)?, "partition": partition, "offset": exact(Some(Offset(offset)))}),
    )
}

pub(super) fn row(
    partition: i32,
    excerpt: &Excerpt,
    fate: Fate,
    [key, value]: [Decoded; 2],
    limits: Limits,
) -> Value {
    let record = &excerpt.record;
    let plain =
        |bytes: Option<&[u8]>| field(bytes, bytes.map_or(0, <[u8]>::len), None, limits.bytes);
    json!({
        "partition": partition,
        "offset": exact(Some(Offset(record.offset))),
        "timestamp": record.timestamp,
        "fate": fate,
        "key": field(record.key, excerpt.key_bytes, key, limits.bytes),
        "value": field(record.value, excerpt.value_bytes, value, limits.bytes),
        "headers": Value::from_iter(record.headers.iter().take(limits.headers).map(|it| json!([plain(Some(it.key)), plain(it.value)]))),
        "header_count": excerpt.is_whole().then(|| record.headers.iter().count()),
        "original": original(record),
    })
}

impl<'a> Decoder<'a> {
    pub fn new(console: &'a Console<'a>, topic: &'a str) -> Self {
        Self {
            console,
            topic,
            schemas: HashMap::new(),
            held_bytes: 0,
        }
    }

    pub async fn decode(&mut self, excerpt: &Excerpt<'_>) -> [Decoded; 2] {
        [
            self.part(excerpt, Part::Key).await,
            self.part(excerpt, Part::Value).await,
        ]
    }

    async fn part(&mut self, excerpt: &Excerpt<'_>, part: Part) -> Decoded {
        let (framed, registry) = (part.framed(&excerpt.record)?, self.console.registry);
        let wanted = (framed.id, framed.may_be_a_long().then_some(part));
        if !self.schemas.contains_key(&wanted)
            && self.schemas.len() < MAX_SCHEMAS
            && registry.size().0 > 0
        {
            let found = registry
                .find(
                    framed.id,
                    Purpose::Display {
                        principal: self.console.visitor.principal.clone(),
                        subject: wanted.1.map(|it| it.subject(self.topic)),
                    },
                )
                .await;
            let found = found.ok().flatten();
            let bytes = found
                .as_ref()
                .and_then(|it| Some(it.parsed.as_ref()?.held_bytes()))
                .unwrap_or(0);
            if bytes > 0 && self.held_bytes > MAX_HELD_BYTES {
                self.schemas.retain(|_, it| it.is_none());
                self.held_bytes = 0;
            }
            self.held_bytes += bytes;
            self.schemas.insert(wanted, found);
        }
        let found = self.schemas.get(&wanted)?.as_ref()?;
        let json = match &found.parsed {
            None => Err("you may describe no subject that has its schema".into()),
            Some(_) if !excerpt.is_whole() => Err("it is too large to decode here".into()),
            Some(schema) => schema.decode(framed.after_id, framed.payload),
        };
        Some((found.clone(), json))
    }
}
