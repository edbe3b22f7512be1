//! The REST API that Confluent's serializers speak. A request is answered from the state, with the changes that must be
//! durable before that answer is sent.

mod access;
mod candidate;
mod deletion;
mod ids;
mod reads;
mod refusal;
mod registration;
mod settings;

pub use access::{Right, Rights, Unrestricted};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
pub use refusal::Refusal;
use serde_json::{Value, json};

use crate::catalog::Catalog;
use crate::limits::{MAX_REQUEST_BYTES, MAX_SUBJECT_BYTES};
use crate::log::Change;
use crate::state::State;
use crate::wire::SchemaId;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    /// The path and the query, as in HTTP.
    pub target: String,
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct Answer {
    pub body: String,
    pub changes: Vec<Change>,
}

/// What a request is answered in.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub rights: &'a dyn Rights,
    /// The most that the state may hold.
    pub max_bytes: usize,
    /// A mirror that copies another registry into this one, whose ids must therefore stay free.
    pub mirror: Option<&'a str>,
    pub cluster_id: &'a str,
    /// The cluster has started from another's backup.
    pub is_restored: bool,
}

type Outcome<T = Answer> = Result<T, Refusal>;

struct Query<'a>(&'a str);

impl Query<'_> {
    fn get(&self, name: &str) -> Option<String> {
        form_urlencoded::parse(self.0.as_bytes())
            .find(|it| it.0 == name)
            .map(|it| it.1.into())
    }

    fn has(&self, flag: &str) -> bool {
        self.get(flag)
            .is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }

    /// Applies `offset` and `limit`.
    fn page<T>(&self, all: impl Iterator<Item = T>, most: usize) -> impl Iterator<Item = T> {
        let number = |name| self.get(name)?.parse().ok();
        all.skip(number("offset").unwrap_or(0))
            .take(number("limit").unwrap_or(most).min(most))
    }
}

impl From<Value> for Answer {
    fn from(body: Value) -> Self {
        Self {
            body: body.to_string(),
            changes: Vec::new(),
        }
    }
}

impl Answer {
    fn after(changes: Vec<Change>, body: Value) -> Self {
        Self {
            changes,
            ..body.into()
        }
    }
}

/// Where the API has a subject, below `collection`.
pub fn subject_path(collection: &str, subject: &str) -> String {
    format!(
        "/{collection}/{}",
        utf8_percent_encode(subject, NON_ALPHANUMERIC)
    )
}

impl Request {
    pub fn new(method: &str, target: String, body: Option<&Value>) -> Self {
        Self {
            method: method.into(),
            target,
            body: body.map(Value::to_string).unwrap_or_default().into(),
        }
    }

    /// Whether it asks for a verdict on compatibility.
    pub fn is_check(&self) -> bool {
        let first = self.target.split(['/', '?']).find(|it| !it.is_empty());
        first.is_some_and(|it| percent_decode_str(it).eq(*b"compatibility"))
    }

    /// Whether a success would be the same however far the state lags behind the log.
    pub fn is_by_id(&self) -> bool {
        let path = self.target.split('?').next().unwrap_or_default();
        ["/schemas/ids/", "/schemas/guids/"]
            .iter()
            .any(|it| path.strip_prefix(it).is_some_and(|id| !id.contains('/')))
    }
}

fn subject_name(name: &str) -> Outcome<&str> {
    // The default context may be spelled out.
    let name = name.strip_prefix(":.:").unwrap_or(name);
    if name.starts_with(":.") {
        return Err(Refusal::new(
            42208,
            "Contexts other than the default are not supported.",
        ));
    }
    match (1..=MAX_SUBJECT_BYTES).contains(&name.len())
        && !name.contains(char::is_control)
        && !matches!(name, "*" | "." | "..")
    {
        true => Ok(name),
        false => Err(Refusal::new(
            42208,
            format!(
                "A subject has 1 to {MAX_SUBJECT_BYTES} bytes and no control character, and is none of *, . and .."
            ),
        )),
    }
}

fn body_of<T: serde::de::DeserializeOwned>(request: &Request) -> Outcome<T> {
    serde_json::from_slice(&request.body).map_err(|it| {
        Refusal::new(
            if it.is_data() { 422 } else { 400 },
            format!("The request's body is not as it should be: {it}."),
        )
    })
}

impl<'a> Context<'a> {
    fn state(&self) -> &'a State {
        self.catalog.state()
    }

    pub fn answer(&self, request: &Request) -> Outcome {
        if request.body.len() > MAX_REQUEST_BYTES {
            return Err(Refusal::too_large());
        }
        let (path, query) = request
            .target
            .split_once('?')
            .unwrap_or((&request.target, ""));
        let segments = path
            .split('/')
            .filter(|it| !it.is_empty())
            .take(8)
            .map(|it| percent_decode_str(it).decode_utf8());
        let segments: Vec<_> = segments
            .collect::<Result<_, _>>()
            .map_err(|_| Refusal::new(400, "The path is not UTF-8."))?;
        let (segments, query) = (
            Vec::from_iter(segments.iter().map(|it| &**it)),
            &Query(query),
        );
        let name = subject_name;
        let scope = |rest: &[&'_ str]| {
            rest.first()
                .map(|it| name(it).map(String::from))
                .transpose()
        };
        let unknown_id = || Refusal::new(40403, "Schema not found");
        let answer = match (&*request.method, &segments[..]) {
            ("GET", []) => json!({}).into(),
            ("GET", ["contexts"]) => json!(["."]).into(),
            ("GET", ["schemas"]) => self.schemas(query)?,
            ("GET", ["schemas", "types"]) => json!(["JSON", "PROTOBUF", "AVRO"]).into(),
            ("GET", ["schemas", "ids", id, rest @ ..]) => self.by_id(
                SchemaId::Number(id.parse().map_err(|_| unknown_id())?),
                rest,
                query,
            )?,
            ("GET", ["schemas", "guids", id, rest @ ..]) => self.by_id(
                SchemaId::Guid(id.parse().map_err(|_| unknown_id())?),
                rest,
                query,
            )?,
            ("GET", ["subjects"]) => self.subjects(query),
            ("GET", ["subjects", subject, "versions"]) => self.versions(name(subject)?, query)?,
            ("GET", ["subjects", subject, "versions", version, rest @ ..]) => {
                self.by_version(name(subject)?, version, rest, query)?
            }
            ("GET", ["subjects", subject, "metadata"]) => {
                self.by_metadata(name(subject)?, query)?
            }
            ("POST", ["subjects", subject]) => {
                self.look_up(name(subject)?, body_of(request)?, query)?
            }
            ("POST", ["subjects", subject, "versions"]) => {
                self.register(name(subject)?, body_of(request)?, query)?
            }
            (
                "POST",
                [
                    "compatibility",
                    "subjects",
                    subject,
                    "versions",
                    version @ ..,
                ],
            ) if version.len() < 2 => {
                self.test(name(subject)?, version.first().copied(), body_of(request)?)?
            }
            ("DELETE", ["subjects", subject]) => {
                self.delete_subject(name(subject)?, query.has("permanent"))?
            }
            ("DELETE", ["subjects", subject, "versions", version]) => {
                self.delete_version(name(subject)?, version, query.has("permanent"))?
            }
            (_, ["config", rest @ ..]) if rest.len() < 2 => {
                self.config(request, scope(rest)?.as_deref(), query)?
            }
            (_, ["mode", rest @ ..]) if rest.len() < 2 => {
                self.mode(request, scope(rest)?.as_deref(), query)?
            }
            _ => return Err(Refusal::no_route()),
        };
        self.check_room(&answer.changes).map(|()| answer)
    }

    fn check_room(&self, changes: &[Change]) -> Outcome<()> {
        let grows = changes.iter().any(|it| {
            matches!(
                it,
                Change::Version { .. }
                    | Change::Config {
                        config: Some(_),
                        subject: Some(_)
                    }
                    | Change::Mode {
                        mode: Some(_),
                        subject: Some(_)
                    }
            )
        });
        match grows && self.state().held_bytes() > self.max_bytes {
            true => Err(Refusal::new(
                42205,
                format!(
                    "The registry holds all that the smallest node's --memory allows, which is {} bytes. Delete schemas permanently, or add memory.",
                    self.max_bytes
                ),
            )),
            false => Ok(()),
        }
    }
}
