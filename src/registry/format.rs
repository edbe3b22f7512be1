//! One interface to the three formats.

use serde::{Deserialize, Serialize};

use crate::avro::Avro;
use crate::containment::contained;
use crate::incompatibility::{Verdict, broken};
use crate::json::JsonSchema;
use crate::limits::{MAX_SCHEMA_BYTES, parsed_json_bytes, require_memory, require_size};
use crate::protobuf::Protobuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Format {
    #[default]
    Avro,
    Protobuf,
    Json,
}

/// A schema that another refers to, by the name that is used for it there.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

enum Inner {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(JsonSchema),
}

/// A valid schema, with all that it refers to.
pub struct Parsed {
    inner: Inner,
    held_bytes: usize,
    /// What the values of one record may take while it is checked or decoded.
    record_bytes: usize,
}

/// Two spellings of a schema that has just been parsed.
pub(crate) struct Texts {
    /// As near to what was given as clients expect it back.
    pub given: String,
    /// The same for any two spellings of one schema.
    pub normalized: String,
    /// It came as a Protobuf descriptor.
    pub was_serialized: bool,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Avro => "AVRO",
            Self::Protobuf => "PROTOBUF",
            Self::Json => "JSON",
        }
    }
}

/// Valid JSON, without its white space but with its keys in their order.
pub(crate) fn compact(json: &str) -> String {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_kept = |&it: &char| {
        is_quoted ^= it == '"' && !is_escaped;
        is_escaped = it == '\\' && !is_escaped;
        is_quoted || !it.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}

pub(crate) fn parse_json(text: &str) -> Result<serde_json::Value, String> {
    serde_json::from_str(text).map_err(|it| format!("it is not JSON: {it}"))
}

impl Parsed {
    /// Each of `sources` comes after those that it refers to. Nothing else is ever read.
    pub fn new(format: Format, text: &str, sources: &[Source]) -> Result<Self, String> {
        Self::parse(format, text, sources).map(|it| it.0)
    }

    pub(crate) fn with_texts(
        format: Format,
        text: &str,
        sources: &[Source],
    ) -> Result<(Self, Texts), String> {
        let (parsed, mut texts) = Self::parse(format, text, sources)?;
        // It compiles again, which a stored schema has no need of.
        if let Inner::Protobuf(it) = &parsed.inner
            && let Some(text) = contained(|| Ok(it.normalized(sources)))?
        {
            texts.normalized = text;
        }
        // It may be stored, and must then parse again.
        require_size(&texts.normalized)?;
        Ok((parsed, texts))
    }

    fn parse(format: Format, text: &str, sources: &[Source]) -> Result<(Self, Texts), String> {
        /// An estimate of the bytes of a parsed schema for each byte of its text.
        const GROWTH: usize = 24;
        if text.len() > MAX_SCHEMA_BYTES {
            return Err(format!(
                "it has {} bytes, and the limit is {MAX_SCHEMA_BYTES}",
                text.len()
            ));
        }
        let text = text.trim_start_matches('\u{feff}');
        let (inner, texts, extra_bytes) = contained(|| match format {
            Format::Avro => {
                Avro::parse(text, sources).map(|(it, texts)| (Inner::Avro(it), texts, 0))
            }
            Format::Protobuf => Protobuf::parse(text, sources)
                .map(|(it, texts)| (it.imported_bytes(), it, texts))
                .map(|(bytes, it, texts)| (Inner::Protobuf(it), texts, bytes)),
            Format::Json => JsonSchema::parse(text, sources)
                .map(|(it, texts)| (it.pattern_bytes(), it, texts))
                .map(|(bytes, it, texts)| (Inner::Json(it), texts, bytes)),
        })
        .map_err(|it| format!("{it:.1000}"))?;
        let text_bytes = text.len() + sources.iter().map(|it| it.text.len()).sum::<usize>();
        Ok((
            Self {
                inner,
                held_bytes: 4096 + GROWTH * text_bytes + extra_bytes,
                record_bytes: 2 << 30,
            },
            texts,
        ))
    }

    pub(crate) fn limit_records(&mut self, memory_bytes: usize) {
        self.record_bytes = memory_bytes;
    }

    pub fn format(&self) -> Format {
        match self.inner {
            Inner::Avro(_) => Format::Avro,
            Inner::Protobuf(_) => Format::Protobuf,
            Inner::Json(_) => Format::Json,
        }
    }

    /// An estimate.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// What is wrong with it that registries have let pass before, and that stored schemas may therefore have.
    pub(crate) fn check_new(&self) -> Result<(), String> {
        match &self.inner {
            Inner::Avro(it) => it.check_names().and_then(|()| it.check_defaults()),
            _ => Ok(()),
        }
    }

    /// Whether a reader with this schema can read all that `writer` allows.
    pub fn can_read(&self, writer: &Self) -> Verdict {
        contained(|| Ok(self.compare(writer))).unwrap_or_else(|it| broken("NOT_COMPARABLE", it))
    }

    fn compare(&self, writer: &Self) -> Verdict {
        match (&self.inner, &writer.inner) {
            (Inner::Avro(reader), Inner::Avro(writer)) => reader.can_read(writer),
            (Inner::Protobuf(reader), Inner::Protobuf(writer)) => reader.can_read(writer),
            (Inner::Json(reader), Inner::Json(writer)) => reader.can_read(writer),
            _ => broken(
                "SCHEMA_TYPE_CHANGED",
                format!(
                    "{} cannot read {}",
                    self.format().name(),
                    writer.format().name()
                ),
            ),
        }
    }

    /// The names that serializers make subjects from, under the strategies that use a record's name.
    pub fn record_names(&self) -> Vec<String> {
        match &self.inner {
            Inner::Avro(it) => Vec::from_iter(it.name()),
            Inner::Protobuf(it) => it.message_names(),
            Inner::Json(it) => Vec::from_iter(it.title()),
        }
    }

    /// For Protobuf: the file's descriptor, in base64.
    pub(crate) fn serialized(&self) -> Option<String> {
        match &self.inner {
            Inner::Protobuf(it) => contained(|| Ok(it.serialized())).ok(),
            _ => None,
        }
    }

    /// Whether the payload is exactly one value of the schema. `after_id` is what follows the id if that is in a header.
    pub fn check(&self, after_id: Option<&[u8]>, payload: &[u8]) -> Result<(), String> {
        contained(|| match &self.inner {
            Inner::Avro(it) => it.decode(payload, None),
            Inner::Protobuf(it) => it.check(after_id, payload),
            Inner::Json(it) => require_memory(parsed_json_bytes(payload), self.record_bytes)
                .and_then(|()| it.check(payload)),
        })
    }

    /// Whether a decoded record may have an object with only this key, around the value of an Avro union.
    pub fn is_branch_name(&self, key: &str) -> bool {
        matches!(&self.inner, Inner::Avro(it) if it.branch_names.contains(key))
    }

    /// For Protobuf: the full name of the message that a record's indexes lead to.
    pub fn message_name(&self, after_id: Option<&[u8]>, mut payload: &[u8]) -> Option<String> {
        match &self.inner {
            Inner::Protobuf(it) => Some(
                it.message_of(after_id, &mut payload)
                    .ok()?
                    .full_name()
                    .into(),
            ),
            _ => None,
        }
    }

    /// The payload as one line of JSON.
    pub fn decode(&self, after_id: Option<&[u8]>, payload: &[u8]) -> Result<String, String> {
        contained(|| match &self.inner {
            Inner::Avro(it) => {
                let mut json = String::new();
                it.decode(payload, Some(&mut json)).map(|()| json)
            }
            Inner::Protobuf(it) => it.to_json(after_id, payload, self.record_bytes),
            Inner::Json(_) => {
                let text = str::from_utf8(payload).map_err(|it| it.to_string())?;
                serde_json::from_str::<serde::de::IgnoredAny>(text)
                    .map_err(|it| format!("it is not JSON: {it}"))?;
                Ok(compact(text))
            }
        })
    }

    /// Appends what follows the id. `message` names a Protobuf message; the default is the first.
    pub fn encode(
        &self,
        json: &[u8],
        message: Option<&str>,
        out: &mut Vec<u8>,
    ) -> Result<(), String> {
        let text = str::from_utf8(json).map_err(|it| it.to_string())?;
        contained(|| match &self.inner {
            Inner::Avro(it) => it.encode(text, out),
            Inner::Protobuf(it) => it.encode(text, message, out),
            Inner::Json(it) => it.check(json).map(|()| out.extend(compact(text).bytes())),
        })
    }
}
