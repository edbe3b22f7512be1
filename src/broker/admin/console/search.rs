//! One step of a search through a topic. The page asks for the next step with the cursor that this one returns, so the
//! broker keeps nothing, and a search stops when the page does.

use regex::bytes::{Regex, RegexBuilder};
use ringlane_common::position::Position;
use ringlane_common::security::acl::Operation;
use ringlane_protocol::batch::Excerpt;
use serde_json::{Value, json};

use super::fields::{Decoded, Decoder, IN_A_LIST, as_integer, as_text, row};
use super::scan::{Allowance, Log, position_in};
use super::{Answer, Console, not_understood};
use crate::http::{Request, Response};

const MATCHES_PER_STEP: usize = 50;
/// With nothing to match, the partitions share about this many rows.
const UNFILTERED_ROWS: usize = 100;
const MAX_WANTED_BYTES: usize = 1024;

/// A record must meet all that is given.
struct Filter {
    key: Option<String>,
    text: Option<Regex>,
    /// A path into the value, and what is there.
    field: Option<(String, String)>,
}

fn is_value(found: &Value, wanted: &str) -> bool {
    match found {
        Value::String(text) => {
            text == wanted
                || wanted.strip_prefix('"').and_then(|it| it.strip_suffix('"')) == Some(text)
        }
        Value::Number(number) if number.is_f64() => wanted.parse().ok() == number.as_f64(),
        Value::Array(items) => items.iter().any(|it| is_value(it, wanted)),
        other => serde_json::from_str::<Value>(wanted).is_ok_and(|it| it == *other),
    }
}

/// A name may hold dots itself, and a path leads through every item of an array.
fn has_field(found: &Value, path: &str, wanted: &str) -> bool {
    match found {
        Value::Array(items) => items.iter().any(|it| has_field(it, path, wanted)),
        Value::Object(fields) => {
            let is_within = |(at, _)| {
                fields
                    .get(&path[..at])
                    .is_some_and(|it| has_field(it, &path[at + 1..], wanted))
            };
            fields.get(path).is_some_and(|it| is_value(it, wanted))
                || path.match_indices('.').any(is_within)
        }
        _ => false,
    }
}

fn json_or<'a>(decoded: &'a Decoded, bytes: Option<&'a [u8]>) -> Option<&'a [u8]> {
    decoded
        .as_ref()
        .and_then(|it| it.1.as_ref().ok())
        .map(String::as_bytes)
        .or(bytes)
}

impl Filter {
    fn new(request: &Request) -> Result<Self, Response> {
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
        let split = |it: String| {
            it.split_once('=')
                .map(|(path, wanted)| (path.trim().to_owned(), wanted.trim().to_owned()))
                .filter(|it| !it.0.is_empty())
        };
        Ok(Self {
            key,
            text: text.map(|it| RegexBuilder::new(&regex::escape(&it)).case_insensitive(true).build().map_err(not_understood)).transpose()?,
            field: field.map(|it| split(it).ok_or_else(|| not_understood("The field is not understood: expected PATH=VALUE, such as customer.id=42."))).transpose()?,
        })
    }

    fn is_empty(&self) -> bool {
        self.key.is_none() && self.text.is_none() && self.field.is_none()
    }

    fn admits(&self, excerpt: &Excerpt, decoded: &[Decoded; 2]) -> bool {
        let record = &excerpt.record;
        let (key, value) = (
            json_or(&decoded[0], record.key),
            json_or(&decoded[1], record.value),
        );
        let is_key = |wanted: &String| {
            key.is_some_and(|key| match as_text(key, false) {
                Some(text) => {
                    text == wanted
                        || (decoded[0].is_some()
                            && serde_json::from_str(text).is_ok_and(|it| is_value(&it, wanted)))
                }
                None => {
                    key == wanted.as_bytes()
                        || as_integer(key).is_some_and(|it| wanted.trim().parse() == Ok(it))
                }
            })
        };
        let mut parts = [key, value]
            .into_iter()
            .chain(
                record
                    .headers
                    .iter()
                    .flat_map(|it| [Some(it.key), it.value]),
            )
            .flatten();
        self.key.as_ref().is_none_or(is_key)
            && self
                .text
                .as_ref()
                .is_none_or(|text| parts.any(|it| text.is_match(it)))
            && self.field.as_ref().is_none_or(|(path, wanted)| {
                value
                    .filter(|it| it.len() <= 1 << 20)
                    .and_then(|it| serde_json::from_slice(it).ok())
                    .is_some_and(|it| has_field(&it, path, wanted))
            })
    }
}

impl Console<'_> {
    pub(super) async fn search(&self, request: &Request) -> Answer {
        let (topic, filter) = (
            self.named_topic(request, Operation::Read)?,
            Filter::new(request)?,
        );
        let (from, to) = (
            position_in(request, "from")?.unwrap_or(Position::Start),
            position_in(request, "to")?.unwrap_or(Position::End),
        );
        let partitions = match request.parameter("partition").trim() {
            "" => 0..topic.partitions.len() as i64,
            only => Log::new(self, topic, only)
                .map(|it| i64::from(it.partition.index))
                .map(|it| it..it + 1)?,
        };
        // The partition, and within it the first offset of the search, the next one and the end.
        let cursor = Vec::from_iter(
            request
                .parameter("cursor")
                .split(':')
                .map_while(|it| it.parse::<i64>().ok().filter(|it| *it >= 0)),
        );
        let (mut index, mut range) = (
            cursor
                .first()
                .map_or(partitions.start, |&it| it.max(partitions.start)),
            cursor.get(1..).and_then(|it| <[i64; 3]>::try_from(it).ok()),
        );
        let count = partitions.end - partitions.start;
        let per_partition = if filter.is_empty() {
            UNFILTERED_ROWS.div_ceil(count as usize)
        } else {
            usize::MAX
        };
        let (mut rows, mut problems, mut read, mut cut, mut decoder, allowance) = (
            Vec::new(),
            Vec::new(),
            0,
            0,
            Decoder::new(self),
            &mut Allowance::default(),
        );
        while index < partitions.end && rows.len() < MATCHES_PER_STEP && allowance.is_left() {
            let (log, before) = (Log::new(self, topic, &index.to_string())?, rows.len());
            let step = async {
                let bounds = log.bounds().await?;
                let [first, next, end] = match range {
                    Some(known) => known,
                    None => futures::try_join!(log.resolve(from, bounds), log.resolve(to, bounds))
                        .map(|(first, end)| [first, first, end])?,
                };
                let visit = async |excerpt: &Excerpt<'_>, fate| {
                    let decoded = decoder.decode(excerpt).await;
                    (read, cut) = (read + 1, cut + usize::from(!excerpt.is_whole()));
                    if filter.admits(excerpt, &decoded) {
                        rows.push(row(log.partition.index, excerpt, fate, decoded, IN_A_LIST));
                    }
                    if filter.is_empty() {
                        rows.len() - before < per_partition
                    } else {
                        rows.len() < MATCHES_PER_STEP
                    }
                };
                // Retention may have passed the cursor.
                let next = log
                    .scan(next.max(bounds.0), end.min(bounds.1), allowance, visit)
                    .await?;
                Ok(Some([first, next, end]).filter(|_| next < end.min(bounds.1)))
            };
            // One partition that cannot be read must not hide the others.
            range = step.await.unwrap_or_else(|refusal: Response| {
                problems.push(String::from_utf8_lossy(&refusal.body).trim().to_owned());
                None
            });
            range.take_if(|_| filter.is_empty() && rows.len() > before);
            index += i64::from(range.is_none());
        }
        let within = range.map_or(0.0, |[first, next, end]| {
            (next - first) as f64 / (end - first).max(1) as f64
        });
        let cursor = [index]
            .into_iter()
            .chain(range.into_iter().flatten())
            .map(|it| it.to_string());
        Ok(json!({
            "rows": rows,
            "read": read,
            "cut": cut,
            "problems": problems,
            "per_partition": filter.is_empty().then_some(per_partition),
            "progress": ((index - partitions.start) as f64 + within) / count as f64,
            "cursor": (index < partitions.end).then(|| Vec::from_iter(cursor).join(":")),
        }))
    }
}
