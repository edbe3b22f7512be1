//! What the registry's log adds up to. All of it is in memory, and none of it is parsed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use uuid::Uuid;

use crate::log::{Change, Config, Entry, Level, Mode, Schema};
use crate::wire::SchemaId;

/// A version's entries in the indexes, and its share of a subject's.
const VERSION_BYTES: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub id: i32,
    /// Softly.
    pub is_deleted: bool,
    /// An index into [`State::sources`].
    source: Option<u32>,
}

#[derive(Debug, Default, PartialEq)]
pub struct State {
    sequence: u64,
    /// An id is never used again, since records may still name it.
    highest_id: i32,
    /// These two are from [`Change::Reservation`].
    reserved_id: i32,
    restored_as: Option<String>,
    schemas: BTreeMap<i32, Arc<Schema>>,
    by_guid: BTreeMap<Uuid, i32>,
    /// An import can give one schema several ids.
    by_fingerprint: BTreeSet<(Uuid, i32)>,
    subjects: BTreeMap<Arc<str>, BTreeMap<i32, Version>>,
    /// Each id with a subject and a version that has it.
    uses: BTreeSet<(i32, Arc<str>, i32)>,
    /// Each subject and version with the id of a schema that refers to it.
    referrers: BTreeSet<(String, i32, i32)>,
    /// These two have the whole registry's under the empty name.
    configs: BTreeMap<String, Config>,
    modes: BTreeMap<String, Mode>,
    /// The registries that versions have ever been copied from.
    sources: Vec<String>,
    held_bytes: usize,
}

fn set<T>(
    all: &mut BTreeMap<String, T>,
    subject: Option<String>,
    value: Option<T>,
    held_bytes: &mut usize,
) {
    let subject = subject.unwrap_or_default();
    let bytes = VERSION_BYTES + subject.len();
    *held_bytes += bytes * usize::from(value.is_some());
    let before = match value {
        Some(value) => all.insert(subject, value),
        None => all.remove(&subject),
    };
    *held_bytes -= bytes * usize::from(before.is_some());
}

impl State {
    /// False if another entry was decided on the same state, and came first.
    pub fn apply(&mut self, entry: Entry) -> bool {
        // A sequence jumps only where a repair has dropped damaged records, and what follows them is still good.
        if entry.sequence <= self.sequence {
            return false;
        }
        self.sequence = entry.sequence;
        for change in entry.changes {
            match change {
                Change::Schema(schema) => self.add_schema(schema),
                Change::Version {
                    subject,
                    version,
                    id,
                    source,
                } => self.add_version(&subject, version, id, source),
                Change::Deletion {
                    subject,
                    versions,
                    is_permanent: false,
                } => {
                    let all = self.subjects.get_mut(&*subject).into_iter().flatten();
                    let versions = BTreeSet::from_iter(versions);
                    all.for_each(|(number, it)| it.is_deleted |= versions.contains(number));
                }
                Change::Deletion {
                    subject,
                    versions,
                    is_permanent: true,
                } => {
                    for version in versions {
                        if let Some(id) = self.remove_version(&subject, version)
                            && self.uses(id).next().is_none()
                        {
                            self.remove_schema(id);
                        }
                    }
                }
                Change::Config { subject, config } => {
                    set(&mut self.configs, subject, config, &mut self.held_bytes)
                }
                Change::Reservation {
                    highest_id,
                    restored_as,
                } => {
                    self.reserved_id = self.reserved_id.max(highest_id);
                    self.restored_as = restored_as.or(self.restored_as.take());
                }
                Change::Mode { subject, mode } => {
                    set(&mut self.modes, subject, mode, &mut self.held_bytes)
                }
            }
        }
        true
    }

    fn add_schema(&mut self, schema: Arc<Schema>) {
        let id = schema.id;
        self.remove_schema(id);
        self.highest_id = self.highest_id.max(id);
        self.held_bytes += schema.held_bytes();
        self.by_guid.insert(schema.guid, id);
        self.by_fingerprint.insert((schema.fingerprint, id));
        self.referrers.extend(
            schema
                .references
                .iter()
                .map(|it| (it.subject.clone(), it.version, id)),
        );
        self.schemas.insert(id, schema);
    }

    fn remove_schema(&mut self, id: i32) {
        if let Some(schema) = self.schemas.remove(&id) {
            self.held_bytes -= schema.held_bytes();
            self.by_guid.remove(&schema.guid);
            self.by_fingerprint.remove(&(schema.fingerprint, id));
            schema
                .references
                .iter()
                .for_each(|it| _ = self.referrers.remove(&(it.subject.clone(), it.version, id)));
        }
    }

    fn add_version(&mut self, subject: &str, version: i32, id: i32, source: Option<String>) {
        let source = source.map(|name| {
            self.sources
                .iter()
                .position(|it| *it == name)
                .unwrap_or_else(|| {
                    self.sources.push(name);
                    self.sources.len() - 1
                }) as u32
        });
        self.remove_version(subject, version);
        if self.schemas.contains_key(&id) {
            let name = self
                .subjects
                .get_key_value(subject)
                .map_or_else(|| subject.into(), |it| it.0.clone());
            self.held_bytes += VERSION_BYTES + subject.len();
            self.uses.insert((id, name.clone(), version));
            self.subjects.entry(name).or_default().insert(
                version,
                Version {
                    id,
                    is_deleted: false,
                    source,
                },
            );
        }
    }

    /// Returns its id.
    fn remove_version(&mut self, subject: &str, version: i32) -> Option<i32> {
        let versions = self.subjects.get_mut(subject)?;
        let id = versions.remove(&version)?.id;
        if versions.is_empty() {
            self.subjects.remove(subject);
        }
        self.held_bytes -= VERSION_BYTES + subject.len();
        self.uses.remove(&(id, subject.into(), version));
        Some(id)
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// An estimate.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn schema_count(&self) -> usize {
        self.schemas.len()
    }

    /// The highest id that is in use, has been, or is reserved.
    pub(crate) fn last_taken_id(&self) -> i32 {
        self.highest_id.max(self.reserved_id)
    }

    pub(crate) fn reserved_id(&self) -> i32 {
        self.reserved_id
    }

    pub(crate) fn restored_as(&self) -> Option<&str> {
        self.restored_as.as_deref()
    }

    pub fn schema(&self, id: SchemaId) -> Option<&Arc<Schema>> {
        match id {
            SchemaId::Number(id) => self.schemas.get(&id),
            SchemaId::Guid(guid) => self.schemas.get(self.by_guid.get(&guid)?),
        }
    }

    pub(crate) fn schema_of(&self, version: Version) -> &Arc<Schema> {
        &self.schemas[&version.id]
    }

    pub(crate) fn id_with(&self, fingerprint: Uuid) -> Option<i32> {
        self.by_fingerprint
            .range((fingerprint, i32::MIN)..=(fingerprint, i32::MAX))
            .next()
            .map(|it| it.1)
    }

    /// In order, deleted ones too.
    pub fn subjects_from<'a>(&'a self, prefix: &str) -> impl Iterator<Item = &'a str> {
        let from = self.subjects.range::<str, _>((
            std::ops::Bound::Included(prefix),
            std::ops::Bound::Unbounded,
        ));
        from.map(|it| &**it.0)
            .take_while(move |it| it.starts_with(prefix))
    }

    /// In order. Softly deleted ones count only `with_deleted`.
    pub fn versions<'a>(
        &'a self,
        subject: &str,
        with_deleted: bool,
    ) -> impl DoubleEndedIterator<Item = (i32, Version)> + use<'a> {
        let all = self.subjects.get(subject).into_iter().flatten();
        all.filter(move |it| with_deleted || !it.1.is_deleted)
            .map(|(number, it)| (*number, *it))
    }

    pub fn version(&self, subject: &str, number: i32) -> Option<Version> {
        self.subjects.get(subject)?.get(&number).copied()
    }

    pub fn is_copied_from(&self, version: Version, source: &str) -> bool {
        version
            .source
            .is_some_and(|it| self.sources[it as usize] == source)
    }

    /// The subjects and versions that have the id, deleted ones too.
    pub fn uses(&self, id: i32) -> impl Iterator<Item = (&str, i32)> {
        self.uses
            .range((id, "".into(), i32::MIN)..)
            .take_while(move |it| it.0 == id)
            .map(|it| (&*it.1, it.2))
    }

    /// The same, without deleted ones.
    pub fn live_uses(&self, id: i32) -> impl Iterator<Item = (&str, i32)> {
        self.uses(id).filter(|&(subject, number)| {
            self.version(subject, number)
                .is_some_and(|it| !it.is_deleted)
        })
    }

    /// The ids of the schemas that refer to a version.
    pub(crate) fn referrers<'a>(
        &'a self,
        subject: &str,
        version: i32,
    ) -> impl Iterator<Item = i32> + use<'a> {
        self.referrers
            .range((subject.into(), version, i32::MIN)..=(subject.into(), version, i32::MAX))
            .map(|it| it.2)
    }

    /// As it has been set. No subject stands for the whole registry, here and below.
    pub fn own_config(&self, subject: Option<&str>) -> Option<Config> {
        self.configs.get(subject.unwrap_or_default()).copied()
    }

    pub(crate) fn own_mode(&self, subject: Option<&str>) -> Option<Mode> {
        self.modes.get(subject.unwrap_or_default()).copied()
    }

    pub fn level(&self, subject: Option<&str>) -> Level {
        [subject, None]
            .into_iter()
            .find_map(|it| self.own_config(it)?.level)
            .unwrap_or_default()
    }

    pub(crate) fn normalizes(&self, subject: Option<&str>) -> bool {
        [subject, None]
            .into_iter()
            .find_map(|it| self.own_config(it)?.normalize)
            .unwrap_or_default()
    }

    pub(crate) fn mode(&self, subject: Option<&str>) -> Mode {
        let general = self.own_mode(None).unwrap_or_default();
        self.own_mode(subject)
            .filter(|_| general != Mode::ReadOnlyOverride)
            .unwrap_or(general)
    }
}
