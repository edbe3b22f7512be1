//! The commands' use of the schema registry: its calls, and records that are decoded and encoded by its schemas.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_client::Client;
use ringlane_protocol::batch::Record;
use ringlane_registry::api::subject_path;
use ringlane_registry::wire::{Part, SchemaId};
use ringlane_registry::{Format, Parsed, Reference, Source};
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

/// Adds each reference after those that it leads to.
async fn gather(
    client: &Client,
    references: Vec<Reference>,
    seen: &mut BTreeSet<Reference>,
    texts: &mut Vec<(String, String)>,
) -> Outcome {
    for reference in references {
        if seen.insert(reference.clone()) {
            let target = format!(
                "{}/versions/{}?deleted=true",
                subject_path("subjects", &reference.subject),
                reference.version
            );
            let found: Described =
                serde_json::from_value(call(client, "GET", &target, None).await?)?;
            Box::pin(gather(client, found.references, seen, texts)).await?;
            texts.push((reference.name, found.schema));
        }
    }
    Ok(())
}

async fn fetch(client: &Client, target: &str) -> Outcome<(i32, Parsed)> {
    let (found, mut texts): (Described, _) = (
        serde_json::from_value(call(client, "GET", target, None).await?)?,
        Vec::new(),
    );
    gather(client, found.references, &mut BTreeSet::new(), &mut texts).await?;
    let sources = Vec::from_iter(texts.iter().map(|(name, text)| Source { name, text }));
    Ok((
        found.id,
        Parsed::new(found.schema_type, &found.schema, &sources)?,
    ))
}

/// Writes JSON with the latest schema of a subject.
#[derive(Clone)]
pub struct Encoder {
    id: i32,
    schema: Arc<Parsed>,
    message: Option<String>,
}

impl Encoder {
    pub async fn new(client: &Client, subject: &str, message: Option<String>) -> Outcome<Self> {
        let (id, schema) = fetch(
            client,
            &format!("{}/versions/latest", subject_path("subjects", subject)),
        )
        .await?;
        Ok(Self {
            id,
            schema: schema.into(),
            message,
        })
    }

    pub fn encode(&self, json: &[u8]) -> Result<Vec<u8>, String> {
        let mut bytes = SchemaId::prefix(self.id);
        (self
            .schema
            .encode(json, self.message.as_deref(), &mut bytes))
        .map(|()| bytes)
        .map_err(|it| format!("does not fit schema {}: {it}", self.id))
    }
}

/// A record's key and value as JSON, where they name a schema and decode by it.
pub type Decoded = [Option<String>; 2];

pub struct Decoder {
    /// `None` if nothing is to be decoded.
    client: Option<Client>,
    schemas: RefCell<HashMap<SchemaId, Option<Parsed>>>,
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
        let schema =
            match fetch(client, &id.path()).await {
                Ok((_, schema)) => Some(schema),
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(Refused {
                            error_code: 40403 | 40301,
                            ..
                        })
                    ) =>
                {
                    self.misses.set((misses + 1, Instant::now()));
                    None
                }
                Err(error) => return Err(format!(
                    "cannot get schema {id}: {error}; --raw prints records without their schemas"
                )
                .into()),
            };
        if schema.is_some() || misses < MAX_MISSES {
            self.schemas.borrow_mut().insert(id, schema);
        }
        Ok(())
    }

    pub fn decode(&self, record: &Record) -> Decoded {
        [Part::Key, Part::Value].map(|part| {
            let (framed, schemas) = (
                self.client.as_ref().and_then(|_| part.framed(record))?,
                self.schemas.borrow(),
            );
            let decoded = schemas.get(&framed.id)?.as_ref()?.decode(framed.after_id, framed.payload);
if let Err(cause) = &decoded && !self.has_warned.replace(true) {
let (name, offset, id) = (part.name(), record.offset, framed.id);
warn(format!("the {name} at offset {offset} does not fit schema {id}: {cause}; such records are printed as they are"));
}
decoded.ok() })
    }

    /// Refuses a record whose decoded JSON has been edited, since it is its bytes that would be written.
    pub async fn check_unedited(&self, record: &InputRecord) -> Outcome {
        for (part, bytes) in [(Part::Key, &record.key), (Part::Value, &record.value)] {
            let (Some(json), Some(bytes)) = (&record.json[part as usize], bytes) else {
                continue;
            };
            let headers = record
                .headers
                .iter()
                .map(|it| (it.0.as_bytes(), it.1.as_deref()));
            let Some(framed) = part.framed_among(bytes, headers) else {
                continue;
            };
            self.load(framed.id).await?;
            let decoded = self
                .schemas
                .borrow()
                .get(&framed.id)
                .and_then(|it| it.as_ref()?.decode(framed.after_id, framed.payload).ok());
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
