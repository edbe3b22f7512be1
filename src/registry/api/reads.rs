//! The routes that only read.

use serde_json::{Value, json};

use super::{Answer, Context, Outcome, Query, Refusal, Right};
use crate::format::Format;
use crate::log::Schema;
use crate::state::Version;
use crate::wire::SchemaId;

/// In one answer of `GET /schemas`.
const MAX_LISTED_SCHEMAS: usize = 1000;
const MAX_LISTED_BYTES: usize = 16 << 20;

/// `None` stands for the latest.
pub(super) fn version_number(text: &str) -> Outcome<Option<i32>> {
    match text.parse() {
        _ if matches!(text, "latest" | "-1") => Ok(None),
        Ok(number @ 1..) => Ok(Some(number)),
        _ => Err(Refusal::new(
            42202,
            format!(
                "The version {text:.40} is not valid: it must be from 1 to 2147483647, or latest."
            ),
        )),
    }
}

impl Context<'_> {
    pub(super) fn require_subject(&self, subject: &str, with_deleted: bool) -> Outcome<()> {
        self.state()
            .versions(subject, with_deleted)
            .next()
            .map(drop)
            .ok_or_else(|| Refusal::new(40401, format!("Subject '{subject}' not found.")))
    }

    pub(super) fn find_version(
        &self,
        subject: &str,
        number: Option<i32>,
        with_deleted: bool,
    ) -> Outcome<(i32, Version)> {
        self.require_subject(subject, with_deleted)?;
        let found = match number {
            None => self.state().versions(subject, with_deleted).next_back(),
            Some(number) => self
                .state()
                .version(subject, number)
                .filter(|it| with_deleted || !it.is_deleted)
                .map(|it| (number, it)),
        };
        found.ok_or_else(|| {
            Refusal::new(
                40402,
                format!("Version {} not found.", number.unwrap_or(-1)),
            )
        })
    }

    fn text_of(&self, schema: &Schema, query: &Query) -> Outcome<String> {
        let serialized = match schema.format == Format::Protobuf
            && query.get("format").is_some_and(|it| it == "serialized")
        {
            true => self
                .catalog
                .parsed(schema)
                .map_err(|it| Refusal::new(50001, it))?
                .serialized(),
            false => None,
        };
        Ok(serialized.unwrap_or_else(|| schema.text.to_string()))
    }

    /// `place` is its subject and version.
    pub(super) fn describe(
        &self,
        schema: &Schema,
        place: Option<(&str, i32)>,
        query: &Query,
    ) -> Outcome<Value> {
        let [metadata, rule_set] = schema.attachments();
        let is_deleted = place
            .and_then(|(subject, number)| self.state().version(subject, number))
            .is_some_and(|it| it.is_deleted);
        let mut described = json!({
            "subject": place.map(|it| it.0),
            "version": place.map(|it| it.1),
            "id": schema.id,
            "guid": schema.guid,
            "schemaType": schema.format,
            "references": Some(&schema.references).filter(|it| !it.is_empty()),
            "metadata": metadata,
            "ruleSet": rule_set,
            "schema": self.text_of(schema, query)?,
            "deleted": is_deleted.then_some(true),
        });
        described
            .as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| !value.is_null()));
        Ok(described)
    }

    /// A softly deleted schema is still found, since records name it.
    pub(super) fn by_id(&self, id: SchemaId, rest: &[&str], query: &Query) -> Outcome {
        let schema = self
            .state()
            .schema(id)
            .ok_or_else(|| Refusal::new(40403, format!("Schema {id} not found")))?;
        if !self.may_read_any([schema.id].into_iter()) {
            self.require(Right::Read, None).map_err(|it| Refusal {
                message: format!("Schema {id} is in no subject that this user may describe."),
                ..it
            })?;
        }
        let is_listed = |&(subject, number): &(&str, i32)| {
            self.may_read(subject)
                && self
                    .state()
                    .version(subject, number)
                    .is_some_and(|it| !it.is_deleted || query.has("deleted"))
        };
        let uses = self.state().uses(schema.id).filter(is_listed);
        Ok(match rest {
            [] => self.describe(schema, None, query)?.into(),
            ["schema"] => Answer {
                body: self.text_of(schema, query)?,
                changes: Vec::new(),
            },
            ["subjects"] => Value::from_iter(query.page(
                std::collections::BTreeSet::from_iter(uses.map(|it| it.0)).into_iter(),
                usize::MAX,
            ))
            .into(),
            ["versions"] => Value::from_iter(
                query
                    .page(uses, usize::MAX)
                    .map(|(subject, version)| json!({"subject": subject, "version": version})),
            )
            .into(),
            _ => return Err(Refusal::no_route()),
        })
    }

    pub(super) fn by_version(
        &self,
        subject: &str,
        version: &str,
        rest: &[&str],
        query: &Query,
    ) -> Outcome {
        let number = version_number(version)?;
        self.require_version(subject, number)?;
        let (number, found) = self.find_version(subject, number, query.has("deleted"))?;
        let schema = self.state().schema_of(found);
        Ok(match rest {
            [] => self
                .describe(schema, Some((subject, number)), query)?
                .into(),
            ["schema"] => Answer {
                body: self.text_of(schema, query)?,
                changes: Vec::new(),
            },
            ["referencedby"] => {
                let ids = self
                    .state()
                    .referrers(subject, number)
                    .filter(|&it| self.state().live_uses(it).next().is_some());
                Value::from_iter(query.page(ids, usize::MAX)).into()
            }
            _ => return Err(Refusal::no_route()),
        })
    }

    /// The latest version whose metadata has each `key` with its `value`.
    pub(super) fn by_metadata(&self, subject: &str, query: &Query) -> Outcome {
        self.require(Right::Read, Some(subject))?;
        self.require_subject(subject, query.has("deleted"))?;
        let all = |name: &'static str| {
            form_urlencoded::parse(query.0.as_bytes())
                .filter(move |it| it.0 == name)
                .map(|it| it.1)
        };
        let wanted = Vec::from_iter(all("key").zip(all("value")));
        let has_all = |it: &(i32, Version)| {
            let [metadata, _] = self.state().schema_of(it.1).attachments();
            metadata.is_some_and(|it| {
                wanted
                    .iter()
                    .all(|(key, value)| it["properties"][&**key] == **value)
            })
        };
        let (number, found) = self
            .state()
            .versions(subject, query.has("deleted"))
            .rfind(has_all)
            .ok_or_else(|| Refusal::new(40403, "Schema not found"))?;
        self.describe(
            self.state().schema_of(found),
            Some((subject, number)),
            query,
        )
        .map(Into::into)
    }

    fn listed_versions(
        &self,
        subject: &str,
        query: &Query,
    ) -> impl DoubleEndedIterator<Item = (i32, Version)> {
        let only_deleted = query.has("deletedOnly");
        self.state()
            .versions(subject, only_deleted || query.has("deleted"))
            .filter(move |it| it.1.is_deleted || !only_deleted)
    }

    fn readable_subjects(&self, query: &Query) -> Vec<&str> {
        let prefix = query.get("subjectPrefix").unwrap_or_default();
        let prefix = [":*:", ":.:"]
            .iter()
            .find_map(|it| prefix.strip_prefix(it))
            .unwrap_or(&prefix);
        let all = self.state().subjects_from(prefix);
        all.filter(|it| self.may_read(it)).collect()
    }

    pub(super) fn subjects(&self, query: &Query) -> Answer {
        let (with_deleted, only_deleted) = (query.has("deleted"), query.has("deletedOnly"));
        let is_listed = |it: &&str| {
            if self.state().versions(it, false).next().is_some() {
                !only_deleted
            } else {
                with_deleted || only_deleted
            }
        };
        Value::from_iter(query.page(
            self.readable_subjects(query).into_iter().filter(is_listed),
            usize::MAX,
        ))
        .into()
    }

    pub(super) fn versions(&self, subject: &str, query: &Query) -> Outcome {
        self.require(Right::Read, Some(subject))?;
        self.require_subject(subject, query.has("deleted") || query.has("deletedOnly"))?;
        Ok(Value::from_iter(query.page(
            self.listed_versions(subject, query).map(|it| it.0),
            usize::MAX,
        ))
        .into())
    }

    pub(super) fn schemas(&self, query: &Query) -> Outcome {
        let (only_latest, with_deleted) = (query.has("latestOnly"), query.has("deleted"));
        let all = self
            .readable_subjects(query)
            .into_iter()
            .flat_map(|subject| {
                let from = self
                    .state()
                    .versions(subject, with_deleted)
                    .next_back()
                    .filter(|_| only_latest)
                    .map_or(0, |it| it.0);
                self.state()
                    .versions(subject, with_deleted)
                    .filter(move |it| it.0 >= from)
                    .map(move |it| (subject, it))
            });
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for (subject, (number, version)) in query.page(all, MAX_LISTED_SCHEMAS) {
            let schema = self.state().schema_of(version);
            bytes += schema.held_bytes();
            if bytes > MAX_LISTED_BYTES {
                return Err(Refusal::new(
                    413,
                    format!(
                        "These schemas have over {MAX_LISTED_BYTES} bytes: ask for fewer, with limit and offset."
                    ),
                ));
            }
            listed.push(self.describe(schema, Some((subject, number)), query)?);
        }
        Ok(Value::from(listed).into())
    }
}
