//! The commands' use of the schema registry: its calls, and records that are decoded and encoded by its schemas.

use std::cell::{Cell, RefCell};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use std::time::{Duration, Instant};

use ringlane_client::Client;
use ringlane_protocol::batch::Record;
use ringlane_registry::api::subject_path;
use ringlane_registry::wire::{Framed, Part, SchemaId};
use ringlane_registry::{Format, Parsed, Reference, Referred};
use serde::Deserialize;
use serde_json::Value;

use super::Outcome;
use super::record_format::InputRecord;
use super::warn;

/// Binary records can look as if each named another schema. After this many that did not, few more are looked up.
const FREE_MISSES: usize = 100;
const MISS_INTERVAL: Duration = Duration::from_secs(1);
const MAX_MISSES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
#[error("{message} (error {error_code})")]
#[derive(Deserialize)]
pub struct Refused {
    error_code: u32,
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    id: i32,
    schema: String,
    schema_type: Format,
    #[serde(default)]
    references: Vec<Reference>,
}

pub async fn call(
    client: &Client,
    method: &str,
    target: &str,
    body: Option<&Value>,
) -> Outcome<Value> {
    match client
        .call_registry(
            method,
            target,
            body.map(Value::to_string).unwrap_or_default().into(),
        )
        .await?
    {
        (200, body) => Ok(serde_json::from_slice(&body)?),
        (_, body) => Err(serde_json::from_slice::<Refused>(&body)?.into()),
    }
}

async fn fetch(client: &Client, target: &str) -> Outcome<(i32, Parsed)> {
    let describe = async |target: &str| -> Outcome<Described> {
        Ok(serde_json::from_value(
            call(client, "GET", target, None).await?,
        )?)
    };
    let (found, mut referred) = (describe(target).await?, BTreeMap::new());
    let mut left = found.references.clone();
    while let Some(reference) = left.pop() {
        if let Entry::Vacant(entry) = referred.entry(reference) {
            let Reference {
                subject, version, ..
            } = entry.key();
            let target = format!(
                "{}/versions/{version}?deleted=true",
                subject_path("subjects", subject)
            );
            left.extend_from_slice(&entry.insert(describe(&target).await?).references);
        }
    }
    let sources = Referred::follow(&found.references, |it| {
        referred.get(it).map(|it| (&*it.schema, &*it.references))
    })?;
    Ok((
        found.id,
        Parsed::new(found.schema_type, &found.schema, &sources.sources())?,
    ))
}

/// For a part of an [`InputRecord`].
pub fn framed<'a>(
    part: Part,
    bytes: &'a [u8],
    headers: &'a [(String, Option<Vec<u8>>)],
) -> Option<Framed<'a>> {
    part.framed_among(
        bytes,
        headers.iter().map(|it| (it.0.as_bytes(), it.1.as_deref())),
    )
}

/// Writes JSON with the latest schema of a subject.
pub struct Encoder {
    id: i32,
    schema: Parsed,
    message: Option<String>,
    has_several_messages: bool,
}

impl Encoder {
    pub async fn new(client: &Client, subject: &str, message: Option<String>) -> Outcome<Self> {
        let (id, schema) = fetch(
            client,
            &format!("{}/versions/latest", subject_path("subjects", subject)),
        )
        .await?;
        let names = schema.record_names();
        if let Some(name) = &message
            && !names
                .iter()
                .any(|it| it == name || it.ends_with(&format!(".{name}")))
        {
            return Err(format!(
                "--message {name:?} is none of those in {subject:?}: {}",
                names.join(", ")
            )
            .into());
        }
        Ok(Self {
            id,
            has_several_messages: names.len() > 1,
            schema,
            message,
        })
    }

    /// An edited record stays the Protobuf message that its `original` bytes were.
    fn message_for(&self, original: Option<Framed>) -> Result<Option<String>, String> {
        match original.filter(|_| self.message.is_none() && self.has_several_messages) {
            Some(it) if it.id == SchemaId::Number(self.id) => {
                Ok(self.schema.message_name(it.after_id, it.payload))
            }
            Some(it)
                if it
                    .after_id
                    .unwrap_or(it.payload)
                    .first()
                    .is_some_and(|it| *it != 0) =>
            {
                Err(format!(
                    "was written with schema {}, and may be any message of schema {}: give --message",
                    it.id, self.id
                ))
            }
            _ => Ok(self.message.clone()),
        }
    }

    pub fn encode(&self, json: &[u8], original: Option<Framed>) -> Result<Vec<u8>, String> {
        let mut bytes = SchemaId::prefix(self.id);
        (self
            .schema
            .encode(json, self.message_for(original)?.as_deref(), &mut bytes))
        .map(|()| bytes)
        .map_err(|it| format!("does not fit schema {}: {it}", self.id))
    }
}

/// A record's key and value as JSON, where they name a schema and decode by it.
pub type Decoded = [Option<String>; 2];

struct Known {
    schema: Parsed,
    subjects: BTreeSet<String>,
}

pub struct Decoder {
    /// `None` if nothing is to be decoded.
    client: Option<Client>,
    /// Or what is the matter with it.
    schemas: RefCell<HashMap<SchemaId, Result<Known, &'static str>>>,
    misses: Cell<(usize, Instant)>,
    has_warned: Cell<bool>,
}

impl Decoder {
    pub async fn new(client: &Client, is_wanted: bool) -> Outcome<Self> {
        let client = (is_wanted && client.has_own_apis().await?).then(|| client.clone());
        Ok(Self {
            client,
            schemas: RefCell::default(),
            misses: Cell::new((0, Instant::now())),
            has_warned: Cell::default(),
        })
    }

    /// The schemas that must be [loaded](Self::load) before the record is decoded.
    pub fn missing(&self, record: &Record) -> impl Iterator<Item = SchemaId> + use<> {
        let ids = [Part::Key, Part::Value].map(|it| {
            self.client
                .as_ref()
                .and_then(|_| it.framed(record))
                .map(|it| it.id)
        });
        ids.map(|it| {
            it.filter(|it| {
                !matches!(it, SchemaId::Number(..=0)) && !self.schemas.borrow().contains_key(it)
            })
        })
        .into_iter()
        .flatten()
    }

    pub async fn load(&self, id: SchemaId) -> Outcome {
        let (misses, last_miss) = self.misses.get();
        let is_due = misses < FREE_MISSES || last_miss.elapsed() >= MISS_INTERVAL;
        let Some(client) = self
            .client
            .as_ref()
            .filter(|_| is_due && !self.schemas.borrow().contains_key(&id))
        else {
            return Ok(());
        };
        let known = async {
            let (_, schema) = fetch(client, &id.path()).await?;
            let subjects =
                call(client, "GET", &(id.path() + "/subjects?deleted=true"), None).await?;
            Outcome::Ok(Known {
                schema,
                subjects: serde_json::from_value(subjects)?,
            })
        };
        let known = match known.await {
            Ok(known) => Ok(known),
            Err(error) => match error.downcast_ref::<Refused>().map(|it| it.error_code) {
                Some(40403) => Err("is not registered"),
                Some(40301) => Err("this user may not read"),
                _ => return Err(format!(
                    "cannot get schema {id}: {error}; --raw prints records without their schemas"
                )
                .into()),
            },
        };
        if known.is_err() {
            self.misses.set((misses + 1, Instant::now()));
        }
        if known.is_ok() || misses < MAX_MISSES {
            self.schemas.borrow_mut().insert(id, known);
        }
        Ok(())
    }

    /// `None` if the part names no schema.
    fn decode_part(
        &self,
        topic: &str,
        part: Part,
        record: &Record,
    ) -> Option<Result<String, String>> {
        let (framed, schemas) = (
            self.client.as_ref().and_then(|_| part.framed(record))?,
            self.schemas.borrow(),
        );
        let (id, known) = (framed.id, schemas.get(&framed.id)?.as_ref());
        if framed.may_be_a_long()
            && !known.is_ok_and(|it| it.subjects.contains(&part.subject(topic)))
        {
            return None;
        }
        Some(match known {
            Ok(it) => it
                .schema
                .decode(framed.after_id, framed.payload)
                .map_err(|it| format!("does not fit schema {id}: {it}")),
            Err(cause) => Err(format!("seems to name schema {id}, which {cause}")),
        })
    }

    pub fn decode(&self, topic: &str, record: &Record) -> Decoded {
        [Part::Key, Part::Value].map(|part| {
            let decoded = self.decode_part(topic, part, record)?;
            if let Err(cause) = &decoded
                && !self.has_warned.replace(true)
            {
                let (name, offset) = (part.name(), record.offset);
                warn(format!(
                    "the {name} at offset {offset} {cause}; such records are printed as they are"
                ));
            }
            decoded.ok()
        })
    }

    /// Refuses a record whose decoded JSON has been edited, since it is its bytes that would be written.
    pub async fn check_unedited(&self, record: &InputRecord) -> Outcome {
        for (part, bytes) in [(Part::Key, &record.key), (Part::Value, &record.value)] {
            let (Some(json), Some(bytes)) = (&record.json[part as usize], bytes) else {
                continue;
            };
            let Some(framed) = framed(part, bytes, &record.headers) else {
                continue;
            };
            self.load(framed.id).await?;
            let decoded = self.schemas.borrow().get(&framed.id).and_then(|it| {
                it.as_ref()
                    .ok()?
                    .schema
                    .decode(framed.after_id, framed.payload)
                    .ok()
            });
            let parsed = |text: &str| serde_json::from_str::<Value>(text).ok();
            if decoded.is_some_and(|it| !is_same(&parsed(&it).into(), &parsed(json.get()).into())) {
                let name = part.name();
                return Err(format!("a record's {name}_json is not what its bytes decode to: give --{name}-schema to encode it").into());
            }
        }
        Ok(())
    }
}

/// Tools such as jq rewrite numbers, as 1.0 to 1.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => {
            one.as_f64() == other.as_f64()
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|it| is_same(it.0, it.1))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one
                    .iter()
                    .all(|(key, it)| other.get(key).is_some_and(|other| is_same(it, other)))
        }
        _ => one == other,
    }
}
