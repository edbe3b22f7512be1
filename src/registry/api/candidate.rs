//! A schema that a request brings, and how it stands to those of a subject.

use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Context, Outcome, Refusal, subject_name};
use crate::format::{Format, Parsed, Texts};
use crate::limits::{MAX_ATTACHMENT_BYTES, MAX_COMPARED_BYTES, MAX_REFERENCES, MAX_SUBJECT_BYTES};
use crate::log::{Reference, Schema};
use crate::state::Version;

/// More reasons than these would only be left unread.
const MAX_REASONS: usize = 5;

/// Clients leave a field out, or give it as null.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Given {
    schema: Option<String>,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
    metadata: Option<Value>,
    rule_set: Option<Value>,
    /// These three are for an import.
    pub id: Option<i32>,
    pub version: Option<i32>,
    pub guid: Option<Uuid>,
}

pub(super) struct Candidate {
    pub parsed: Parsed,
    texts: Texts,
    references: Vec<Reference>,
    /// The metadata and the rules.
    attachments: [Option<Value>; 2],
}

impl Candidate {
    pub fn was_serialized(&self) -> bool {
        self.texts.was_serialized
    }

    pub fn fingerprint(&self) -> Uuid {
        self.fingerprint_with(&self.attachments)
    }

    fn fingerprint_with(&self, attachments: &[Option<Value>; 2]) -> Uuid {
        let references = std::collections::BTreeSet::from_iter(&self.references);
        let identity = json!([
            self.parsed.format(),
            self.texts.normalized,
            references,
            attachments
        ])
        .to_string();
        Uuid::from_slice(&digest(&SHA256, identity.as_bytes()).as_ref()[..16])
            .expect("it has 16 bytes")
    }

    /// What it has no metadata or no rules of its own for, it takes from `other`.
    fn attachments_beside(&self, other: &Schema) -> [Option<Value>; 2] {
        let ([metadata, rules], [others_metadata, others_rules]) =
            (self.attachments.clone(), other.attachments());
        [metadata.or(others_metadata), rules.or(others_rules)]
    }

    /// A serializer that registers a new version must not drop the rules that, say, encrypt a field.
    pub fn inherit_from(&mut self, latest: &Schema) {
        self.attachments = self.attachments_beside(latest);
    }

    pub fn into_schema(self, id: i32, guid: Uuid, normalizes: bool) -> Schema {
        let fingerprint = self.fingerprint();
        let [metadata, rule_set] = self.attachments.map(|it| Some(it?.to_string().into()));
        let text = if normalizes {
            self.texts.normalized
        } else {
            self.texts.given
        }
        .into();
        Schema {
            id,
            guid,
            fingerprint,
            format: self.parsed.format(),
            text,
            references: self.references,
            metadata,
            rule_set,
        }
    }
}

impl Context<'_> {
    pub(super) fn candidate(&self, given: Given) -> Outcome<Candidate> {
        let invalid = Refusal::invalid_schema;
        let format = match given.schema_type.as_deref().unwrap_or_default() {
            "" => Format::Avro,
            name => Format::deserialize(Value::from(name)).map_err(|_| {
                invalid(format!("the type {name:.40} is not AVRO, PROTOBUF or JSON"))
            })?,
        };
        let text = given
            .schema
            .filter(|it| !it.trim().is_empty())
            .ok_or_else(|| invalid("it is empty".into()))?;
        let mut references = given.references.unwrap_or_default();
        if references.len() > MAX_REFERENCES
            || references
                .iter()
                .any(|it| it.name.len() > MAX_SUBJECT_BYTES)
        {
            return Err(invalid(format!(
                "it may have {MAX_REFERENCES} references, with names of {MAX_SUBJECT_BYTES} bytes"
            )));
        }
        for Reference {
            subject, version, ..
        } in &mut references
        {
            *subject = subject_name(subject)?.into();
            let number = Some(*version).filter(|it| *it != -1);
            self.require_version(subject, number)?;
            let (number, found) = self.find_version(subject, number, true).map_err(|_| {
                invalid(format!(
                    "it refers to version {version} of {subject:?}, which does not exist"
                ))
            })?;
            if self.state().schema_of(found).format != format {
                return Err(invalid(format!(
                    "it refers to {subject:?}, which is not {}",
                    format.name()
                )));
            }
            *version = number;
        }
        let attachments = [given.metadata, given.rule_set];
        if attachments.iter().flatten().any(|it| !it.is_object())
            || json!(attachments).to_string().len() > MAX_ATTACHMENT_BYTES
        {
            return Err(invalid(format!(
                "its metadata and ruleSet must be objects, of {MAX_ATTACHMENT_BYTES} bytes together at most"
            )));
        }
        let sources = self
            .catalog
            .referred(&references)
            .map_err(invalid)?
            .sources();
        let (parsed, texts) = Parsed::with_texts(format, &text, &sources).map_err(invalid)?;
        Ok(Candidate {
            parsed,
            texts,
            references,
            attachments,
        })
    }

    /// For what an import lets pass.
    pub(super) fn check_new(&self, candidate: &Candidate) -> Outcome<()> {
        let names = match candidate.parsed.format() {
            Format::Avro => Ok(()),
            _ => self
                .catalog
                .referred(&candidate.references)
                .and_then(|it| it.check_names()),
        };
        names
            .and_then(|()| candidate.parsed.check_new())
            .map_err(Refusal::invalid_schema)
    }

    /// The subject's latest version that is this schema.
    pub(super) fn find(
        &self,
        subject: &str,
        candidate: &Candidate,
        with_deleted: bool,
    ) -> Option<(i32, Version)> {
        let plain = candidate.fingerprint();
        self.state()
            .versions(subject, with_deleted)
            .rfind(|&(_, version)| {
                let known = self.state().schema_of(version);
                let has_attachments = known.metadata.is_some() || known.rule_set.is_some();
                known.fingerprint
                    == if has_attachments {
                        candidate.fingerprint_with(&candidate.attachments_beside(known))
                    } else {
                        plain
                    }
            })
    }

    /// Why the subject's level does not allow the candidate after `only`, or else after its versions.
    pub(super) fn incompatibilities(
        &self,
        subject: &str,
        candidate: &Candidate,
        only: Option<(i32, Version)>,
    ) -> Outcome<Vec<String>> {
        let (level, mut reasons) = (self.state().level(Some(subject)), Vec::new());
        let versions = self
            .state()
            .versions(subject, false)
            .rev()
            .take(if level.is_transitive() { usize::MAX } else { 1 });
        let mut compared_bytes = 0;
        for (number, version) in only.map_or_else(|| versions.collect(), |it| vec![it]) {
            if reasons.len() >= MAX_REASONS || !(level.is_backward() || level.is_forward()) {
                break;
            }
            let old = self
                .catalog
                .parsed(self.state().schema_of(version))
                .map_err(|it| {
                    Refusal::new(50001, format!("Version {number} cannot be parsed: {it}"))
                })?;
            compared_bytes += old.held_bytes();
            if compared_bytes > MAX_COMPARED_BYTES {
                return Err(Refusal::invalid_schema(
                    "its subject has too many large versions to compare it with: delete old ones"
                        .into(),
                ));
            }
            if level.is_backward()
                && let Err(cause) = candidate.parsed.can_read(&old)
            {
                reasons.push(format!(
                    "the new schema cannot read what version {number} wrote: {cause}"
                ));
            }
            if level.is_forward()
                && let Err(cause) = old.can_read(&candidate.parsed)
            {
                reasons.push(format!(
                    "version {number} cannot read what the new schema writes: {cause}"
                ));
            }
        }
        Ok(reasons)
    }
}
