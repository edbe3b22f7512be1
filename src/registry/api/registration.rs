//! Registering, importing, looking up and testing a schema.

use std::sync::Arc;

use serde_json::{Value, json};
use uuid::Uuid;

use super::candidate::{Candidate, Given};
use super::reads::version_number;
use super::{Answer, Context, Outcome, Query, Refusal, Right, subject_name};
use crate::limits::MAX_IMPORTED_ID;
use crate::log::{Change, Mode, Schema};
use crate::wire::SchemaId;

fn not_permitted(message: String) -> Refusal {
    Refusal::new(42205, message)
}

impl Context<'_> {
    pub(super) fn require_writable(&self, subject: &str) -> Outcome<()> {
        match (self.mirror, self.state().mode(Some(subject))) {
            (Some(mirror), _) => Err(not_permitted(format!(
                "The registry is read-only until mirror {mirror} is promoted."
            ))),
            (_, Mode::ReadOnly | Mode::ReadOnlyOverride) => Err(not_permitted(format!(
                "Subject {subject} is in read-only mode."
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn look_up(&self, subject: &str, given: Given, query: &Query) -> Outcome {
        if !self.may_read_any(
            self.state()
                .versions(subject, true)
                .flat_map(|it| self.state().referrers(subject, it.0)),
        ) {
            self.require(Right::Read, Some(subject))?;
        }
        self.require_subject(subject, query.has("deleted"))?;
        let (number, found) = self
            .find(subject, &self.candidate(given)?, query.has("deleted"))
            .ok_or_else(|| Refusal::new(40403, "Schema not found"))?;
        self.require_version(subject, Some(number))?;
        self.describe(
            self.state().schema_of(found),
            Some((subject, number)),
            query,
        )
        .map(Into::into)
    }

    pub(super) fn test(&self, subject: &str, version: Option<&str>, given: Given) -> Outcome {
        self.require(Right::Read, Some(subject))?;
        let only = match version.map(version_number).transpose()? {
            Some(None) => self.state().versions(subject, false).next_back(),
            Some(number) => Some(self.find_version(subject, number, false)?),
            None => None,
        };
        let candidate = self.candidate(given)?;
        self.check_new(&candidate)?;
        let reasons = self.incompatibilities(subject, &candidate, only)?;
        Ok(json!({"is_compatible": reasons.is_empty(), "messages": reasons}).into())
    }

    pub(super) fn register(&self, subject: &str, given: Given, query: &Query) -> Outcome {
        self.require(Right::Register, Some(subject))?;
        let (id, version, guid) = (
            given.id.filter(|it| *it > 0),
            given.version.filter(|it| *it > 0),
            given.guid,
        );
        let mut candidate = self.candidate(given)?;
        let normalizes = query.has("normalize") || self.state().normalizes(Some(subject));
        // Serializers cache the answer's schema, and expect it in the form that they gave.
        let query = if candidate.was_serialized() {
            &Query("format=serialized")
        } else {
            query
        };
        if let Some((number, found)) = self.find(subject, &candidate, false)
            && id.is_none_or(|it| it == found.id)
            && version.is_none_or(|it| it == number)
        {
            return self
                .describe(
                    self.state().schema_of(found),
                    Some((subject, number)),
                    query,
                )
                .map(Into::into);
        }
        self.require_writable(subject)?;
        let next = self
            .state()
            .versions(subject, true)
            .next_back()
            .map_or(Some(1), |it| it.0.checked_add(1));
        let number = version.or(next).ok_or_else(|| {
            not_permitted(format!("Subject {subject} has no version number left."))
        })?;
        let descriptor = candidate
            .was_serialized()
            .then(|| candidate.parsed.serialized())
            .flatten();
        let mut reservation = None;
        let schema = match (self.state().mode(Some(subject)), id) {
            (Mode::Import, Some(id)) => {
                self.require(Right::Import, None)?;
                self.require_free(subject, number, id)?;
                self.imported(candidate, id, guid, normalizes)?
            }
            (Mode::Import, None) => {
                return Err(not_permitted(format!(
                    "Subject {subject} is in import mode, so a schema needs its id."
                )));
            }
            _ if id.is_some() || Some(number) != next => {
                return Err(not_permitted(format!(
                    "Subject {subject} is not in import mode, so it chooses ids and versions itself."
                )));
            }
            _ => {
                self.state()
                    .versions(subject, false)
                    .next_back()
                    .inspect(|it| candidate.inherit_from(self.state().schema_of(it.1)));
                self.admit(subject, &candidate)?;
                let known = self
                    .state()
                    .id_with(candidate.fingerprint())
                    .map(|it| (it, None));
                let id;
                (id, reservation) = known
                    .or_else(|| self.next_id())
                    .ok_or_else(|| not_permitted("The registry has no id left.".into()))?;
                self.imported(candidate, id, None, normalizes)?
            }
        };
        let mut described = self.describe(&schema, Some((subject, number)), &Query(""))?;
        if let Some(descriptor) = descriptor {
            described["schema"] = descriptor.into();
        }
        described
            .as_object_mut()
            .and_then(|it| it.remove("deleted"));
        let mut changes = self.additions(subject, number, schema, None);
        changes.extend(reservation);
        Ok(Answer::after(changes, described))
    }

    /// For a mirror: adds a version as another registry has described it, whatever the mode.
    pub fn copy(&self, source: &str, subject: &str, described: Value) -> Outcome<Vec<Change>> {
        let given: Given = serde_json::from_value(described)
            .map_err(|it| Refusal::invalid_schema(it.to_string()))?;
        let (Some(id @ 1..), Some(number @ 1..), guid) = (given.id, given.version, given.guid)
        else {
            return Err(Refusal::invalid_schema("it has no id or no version".into()));
        };
        self.require_free(subject, number, id)?;
        let mut changes = self.additions(
            subject_name(subject)?,
            number,
            self.imported(self.candidate(given)?, id, guid, false)?,
            Some(source.into()),
        );
        changes.extend(self.reservation_above(id));
        self.check_room(&changes).map(|()| changes)
    }

    /// Records and references depend on a version's id, so it never changes.
    fn require_free(&self, subject: &str, number: i32, id: i32) -> Outcome<()> {
        match self.state().version(subject, number) {
            _ if id > MAX_IMPORTED_ID => Err(not_permitted(format!(
                "An imported id may be at most {MAX_IMPORTED_ID}."
            ))),
            Some(taken) if taken.id != id => Err(not_permitted(format!(
                "Version {number} of {subject} exists, with the id {} and not {id}.",
                taken.id
            ))),
            _ => Ok(()),
        }
    }

    fn additions(
        &self,
        subject: &str,
        version: i32,
        schema: Arc<Schema>,
        source: Option<String>,
    ) -> Vec<Change> {
        let added = Change::Version {
            subject: subject.into(),
            version,
            id: schema.id,
            source,
        };
        let is_new = self.state().schema(SchemaId::Number(schema.id)).is_none();
        is_new
            .then_some(Change::Schema(schema))
            .into_iter()
            .chain([added])
            .collect()
    }

    fn admit(&self, subject: &str, candidate: &Candidate) -> Outcome<()> {
        self.check_new(candidate)?;
        if let reasons @ [_, ..] = &self.incompatibilities(subject, candidate, None)?[..] {
            let (level, reasons) = (json!(self.state().level(Some(subject))), reasons.join("; "));
            return Err(Refusal::new(
                409,
                format!(
                    "Schema being registered is incompatible with an earlier schema for subject \"{subject}\", whose compatibility is {level}: {reasons}"
                ),
            ));
        }
        Ok(())
    }

    /// The schema with that id, which is the candidate if the id is free.
    fn imported(
        &self,
        candidate: Candidate,
        id: i32,
        guid: Option<Uuid>,
        normalizes: bool,
    ) -> Outcome<Arc<Schema>> {
        let fingerprint = candidate.fingerprint();
        match self.state().schema(SchemaId::Number(id)) {
            Some(known) if known.fingerprint == fingerprint => Ok(known.clone()),
            Some(_) => Err(not_permitted(format!(
                "The id {id} belongs to another schema."
            ))),
            None => {
                // The first choice is the same for the same schema in any registry.
                let choices = guid.into_iter().chain(
                    (0..).map(|it| Uuid::from_u128(fingerprint.as_u128() ^ (it * id as u128))),
                );
                let guid = choices
                    .into_iter()
                    .find(|&it| self.state().schema(SchemaId::Guid(it)).is_none())
                    .expect("the choices have no end");
                Ok(candidate.into_schema(id, guid, normalizes).into())
            }
        }
    }
}
