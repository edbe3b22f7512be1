//! What a search looks for in a record.

use regex::bytes::{Regex, RegexBuilder};
use ringlane_protocol::batch::Excerpt;
use ringlane_registry::{Parsed, parsed_json_bytes};
use serde_json::Value;

use super::fields::{Decoded, as_integer};
use super::not_understood;
use crate::http::{Request, Response};

const MAX_WANTED_BYTES: usize = 1024;

/// A record must meet all that is given.
pub(super) struct Filter {
    key: Option<String>,
    text: Option<Regex>,
    field: Option<Field>,
    parsed_record_bytes: usize,
}

struct Field {
    path: String,
    /// Protobuf's generated code has in camel case what its schema has in snake case.
    in_snake_case: String,
    wanted: String,
}

fn is_value(found: &Value, wanted: &str) -> bool {
    match found {
        Value::String(text) => {
            text == wanted
                || wanted.strip_prefix('"').and_then(|it| it.strip_suffix('"')) == Some(text)
        }
        // Large integers that differ may be the same as floats.
        Value::Number(number) => match number.as_i128().zip(wanted.parse::<i128>().ok()) {
            Some((found, wanted)) => found == wanted,
            None => wanted.parse().ok() == number.as_f64(),
        },
        Value::Array(items) => items.iter().any(|it| is_value(it, wanted)),
        other => serde_json::from_str::<Value>(wanted).is_ok_and(|it| it == *other),
    }
}

/// The value of an Avro union, without the name of its branch.
fn within_branch<'a>(found: &'a Value, schema: Option<&Parsed>) -> Option<&'a Value> {
    let (key, inner) = found
        .as_object()
        .filter(|it| it.len() == 1)?
        .iter()
        .next()?;
    schema?.is_branch_name(key).then_some(inner)
}

/// A name may hold dots itself. A path leads through every item of an array, or that with an index, and may leave out
/// the name of a union's branch. No value is visited twice.
fn has_field(
    found: &Value,
    path: &str,
    schema: Option<&Parsed>,
    is_wanted: &dyn Fn(&Value) -> bool,
) -> bool {
    let follow = |found: &Value, rest: Option<&str>| match rest {
        Some(rest) => has_field(found, rest, schema, is_wanted),
        None => is_wanted(found) || within_branch(found, schema).is_some_and(is_wanted),
    };
    let mut splits = path
        .match_indices('.')
        .map(|(at, _)| (&path[..at], Some(&path[at + 1..])))
        .chain([(path, None)]);
    match found {
        Value::Array(items) => match splits
            .next()
            .and_then(|(first, rest)| Some((first.parse::<usize>().ok()?, rest)))
        {
            Some((index, rest)) => items.get(index).is_some_and(|it| follow(it, rest)),
            None => items.iter().any(|it| follow(it, Some(path))),
        },
        Value::Object(fields) => {
            let mut named = splits
                .filter_map(|(name, rest)| Some((fields.get(name)?, rest)))
                .peekable();
            match named.peek() {
                Some(_) => named.any(|(it, rest)| follow(it, rest)),
                None => within_branch(found, schema).is_some_and(|it| follow(it, Some(path))),
            }
        }
        _ => false,
    }
}

fn json_of(decoded: &Decoded) -> Option<&[u8]> {
    Some(decoded.as_ref()?.1.as_ref().ok()?.as_bytes())
}

/// It also matches the escapes that JSON's writers use: Python's for all but ASCII, and Go's for `<`, `>` and `&`.
fn pattern_for(text: &str) -> Result<Regex, Response> {
    let escaped =
        |text: String| String::from_iter(text.encode_utf16().map(|it| format!(r"\\u{it:04x}")));
    let spellings = |it: char| match regex::escape(it.encode_utf8(&mut [0; 4])) {
        plain if it.is_ascii_alphanumeric() || it == ' ' => plain,
        plain => format!(
            r"(?:\\?{plain}|{}|{})",
            escaped(it.to_lowercase().collect()),
            escaped(it.to_uppercase().collect())
        ),
    };
    let pattern = String::from_iter(text.chars().map(spellings));
    RegexBuilder::new(&pattern)
        .case_insensitive(true)
        .build()
        .map_err(not_understood)
}

impl Field {
    fn parse(text: &str) -> Result<Self, Response> {
        let is_plain = |(path, wanted): &(&str, &str)| {
            !path.is_empty()
                && !path.starts_with("$.")
                && !path.ends_with(['!', '<', '>', '~'])
                && !path.contains('[')
                && !wanted.starts_with('=')
        };
        let parts = text
            .split_once('=')
            .map(|(path, wanted)| (path.trim(), wanted.trim()));
        let (path, wanted) = parts.filter(is_plain).ok_or_else(|| not_understood("The field is not understood: expected PATH=VALUE, such as customer.id=42. For any item of a list, write items.id=7."))?;
        let in_snake_case = |it: char| {
            it.is_ascii_uppercase()
                .then_some('_')
                .into_iter()
                .chain([it.to_ascii_lowercase()])
        };
        Ok(Self {
            path: path.into(),
            in_snake_case: path.chars().flat_map(in_snake_case).collect(),
            wanted: wanted.into(),
        })
    }
}

impl Filter {
    pub fn new(request: &Request, parsed_record_bytes: usize) -> Result<Self, Response> {
        let [key, text, field] = ["key", "text", "field"]
            .map(|it| Some(request.parameter(it)).filter(|it| !it.is_empty()));
        if [&key, &text, &field]
            .into_iter()
            .flatten()
            .any(|it| it.len() > MAX_WANTED_BYTES)
        {
            return Err(not_understood(format!(
                "A key, a text and a field may each have {MAX_WANTED_BYTES} bytes."
            )));
        }
        Ok(Self {
            key,
            text: text.as_deref().map(pattern_for).transpose()?,
            field: field.as_deref().map(Field::parse).transpose()?,
            parsed_record_bytes,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.text.is_none() && self.field.is_none()
    }

    /// `None` if what could be read of the record does not match, but the rest might.
    pub fn admits(&self, excerpt: &Excerpt, decoded: &[Decoded; 2]) -> Option<bool> {
        let (record, [key, value]) = (&excerpt.record, decoded.each_ref().map(json_of));
        let mut is_whole = excerpt.is_whole() && decoded.iter().flatten().all(|it| it.1.is_ok());
        let mut parsed = |json: &[u8]| {
            let fits = parsed_json_bytes(json) <= self.parsed_record_bytes;
            is_whole &= fits;
            serde_json::from_slice::<Value>(fits.then_some(json)?).ok()
        };
        let schema = decoded[1].as_ref().and_then(|it| it.0.parsed.as_deref());
        let headers = record
            .headers
            .iter()
            .flat_map(|it| [Some(it.key), it.value]);
        let mut parts = [key.or(record.key), value.or(record.value)]
            .into_iter()
            .chain(headers)
            .flatten();
        let is_match = self.key.as_ref().is_none_or(|wanted| {
            [key, record.key].contains(&Some(wanted.as_bytes()))
                || record
                    .key
                    .and_then(as_integer)
                    .is_some_and(|it| wanted.trim().parse() == Ok(it))
                || key
                    .and_then(&mut parsed)
                    .is_some_and(|it| is_value(&it, wanted))
        }) && self
            .text
            .as_ref()
            .is_none_or(|text| parts.any(|it| text.is_match(it)))
            && self.field.as_ref().is_none_or(
                |Field {
                     path,
                     in_snake_case,
                     wanted,
                 }| {
                    value
                        .or(record.value)
                        .and_then(&mut parsed)
                        .is_some_and(|it| {
                            let is_as_typed =
                                value.is_none() || has_field(&it, path, schema, &|_| true);
                            has_field(
                                &it,
                                if is_as_typed { path } else { in_snake_case },
                                schema,
                                &|it| is_value(it, wanted),
                            )
                        })
                },
            );
        (is_match || is_whole).then_some(is_match)
    }
}
