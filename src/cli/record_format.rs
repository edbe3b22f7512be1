//! A record as one line of text or JSON. What `consume` prints as JSON, `produce` reads back exactly.

use std::borrow::Cow;

use base64::prelude::*;
use ringlane_client::TopicPartition;
use ringlane_protocol::batch::Record;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Outcome;
use super::output::printable;
use super::registry::Decoded;

const JSON_EXAMPLE: &str = r#"{"key": "k", "value": "v", "timestamp": WHOLE_MILLISECONDS}"#;

#[derive(Default)]
pub struct InputRecord {
    pub timestamp: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    /// The key and the value as JSON, for a schema to encode.
    pub json: [Option<Box<RawValue>>; 2],
}

/// Bytes that are not UTF-8 go in a `_base64` field, beside a null in the plain one. What has a schema is also in a `_json`
/// field, decoded.
#[derive(Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with a key, a value and headers"
)]
struct JsonRecord<'a> {
    topic: Option<Cow<'a, str>>,
    partition: Option<i32>,
    offset: Option<i64>,
    timestamp: Option<i64>,
    key: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_json: Option<Box<RawValue>>,
    value: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_json: Option<Box<RawValue>>,
    #[serde(default)]
    headers: Vec<JsonHeader<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a key and a value")]
struct JsonHeader<'a> {
    key: Cow<'a, str>,
    value: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
}

fn text_or_base64(bytes: Option<&[u8]>) -> (Option<Cow<'_, str>>, Option<String>) {
    match bytes.map(str::from_utf8).transpose() {
        Ok(text) => (text.map(Cow::from), None),
        Err(_) => (None, bytes.map(|bytes| BASE64_STANDARD.encode(bytes))),
    }
}

fn bytes_of(
    field: &str,
    text: Option<Cow<str>>,
    base64: Option<String>,
) -> Outcome<Option<Vec<u8>>> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(format!("it has both {field} and {field}_base64").into()),
        (text, None) => Ok(text.map(|text| text.into_owned().into_bytes())),
        (None, Some(base64)) => match BASE64_STANDARD.decode(base64) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(cause) => Err(format!("{field}_base64 is not base64: {cause}").into()),
        },
    }
}

pub enum Format {
    Json,
    Text {
        key_separator: Option<String>,
        /// Print the headers first, then a tab.
        headers: bool,
        /// Print for a terminal, with escapes. In a pipe the bytes go as they are.
        escaped: bool,
    },
}

impl Format {
    /// `None` for a blank line in a format where that cannot be a record.
    pub fn parse(&self, line: &[u8]) -> Outcome<Option<InputRecord>> {
        let (key, value) = match self {
            Self::Text {
                key_separator: None,
                ..
            } => (None, line),
            Self::Text {
                key_separator: Some(separator),
                ..
            } => {
                match line
                    .windows(separator.len())
                    .position(|window| window == separator.as_bytes())
                {
                    Some(at) => (Some(&line[..at]), &line[at + separator.len()..]),
                    None if line.trim_ascii().is_empty() => return Ok(None),
                    None => return Err(format!("it has no key separator {separator:?}").into()),
                }
            }
            Self::Json if line.trim_ascii().is_empty() => return Ok(None),
            Self::Json => return parse_json(line).map(Some),
        };
        Ok(Some(InputRecord {
            key: key.map(Vec::from),
            value: Some(value.to_vec()),
            ..Default::default()
        }))
    }

    pub fn print(
        &self,
        partition: &TopicPartition,
        record: &Record,
        decoded: Decoded,
        out: &mut Vec<u8>,
    ) -> Outcome {
        match self {
            Self::Json => serde_json::to_writer(&mut *out, &to_json(partition, record, decoded))?,
            Self::Text {
                key_separator,
                headers,
                escaped,
            } => {
                let put = |out: &mut Vec<u8>, bytes: Option<&[u8]>| match bytes {
                    Some(bytes) if *escaped => out.extend_from_slice(printable(bytes).as_bytes()),
                    bytes => out.extend_from_slice(bytes.unwrap_or_default()),
                };
                if *headers {
                    for (index, header) in record.headers.iter().enumerate() {
                        out.extend((index > 0).then_some(b','));
                        put(out, Some(header.key));
                        out.extend(header.value.and(Some(b'=')));
                        put(out, header.value);
                    }
                    out.push(b'\t');
                }
                if let Some(separator) = key_separator {
                    put(out, decoded[0].as_deref().map(str::as_bytes).or(record.key));
                    out.extend_from_slice(separator.as_bytes());
                }
                put(
                    out,
                    decoded[1].as_deref().map(str::as_bytes).or(record.value),
                );
            }
        }
        out.push(b'\n');
        Ok(())
    }
}

fn parse_json(line: &[u8]) -> Outcome<InputRecord> {
    let record: JsonRecord = serde_json::from_slice(line)
        // The parser sees one line at a time, so its line number would mislead.
        .map_err(|cause| {
            let cause = cause
                .to_string()
                .replace(" at line 1 column ", " at column ");
            format!("{cause} (each line must be one JSON object, like {JSON_EXAMPLE})")
        })?;
    if record.timestamp.is_some_and(|timestamp| timestamp < -1) {
        return Err("its timestamp is before 1970".into());
    }
    let header = |header: JsonHeader| {
        Ok((
            header.key.into_owned(),
            bytes_of("value", header.value, header.value_base64)?,
        ))
    };
    Ok(InputRecord {
        json: [record.key_json, record.value_json],
        timestamp: record.timestamp,
        key: bytes_of("key", record.key, record.key_base64)?,
        value: bytes_of("value", record.value, record.value_base64)?,
        headers: record
            .headers
            .into_iter()
            .map(header)
            .collect::<Outcome<_>>()?,
    })
}

fn to_json<'a>(
    partition: &'a TopicPartition,
    record: &Record<'a>,
    decoded: Decoded,
) -> JsonRecord<'a> {
    let [key_json, value_json] = decoded.map(|it| RawValue::from_string(it?).ok());
    let (key, key_base64) = text_or_base64(record.key);
    let (value, value_base64) = text_or_base64(record.value);
    let headers = record.headers.iter().map(|header| {
        let (value, value_base64) = text_or_base64(header.value);
        JsonHeader {
            key: String::from_utf8_lossy(header.key),
            value,
            value_base64,
        }
    });
    JsonRecord {
        topic: Some(partition.topic.as_str().into()),
        partition: Some(partition.partition),
        offset: Some(record.offset),
        timestamp: Some(record.timestamp),
        key,
        key_base64,
        key_json,
        value,
        value_base64,
        value_json,
        headers: headers.collect(),
    }
}
