//! The state, with the schemas that were last needed kept parsed.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use crate::format::{Parsed, Source};
use crate::limits::{MAX_REFERENCE_DEPTH, MAX_REFERENCED_BYTES, MAX_REFERENCES};
use crate::log::{Change, Entry, Reference, Schema};
use crate::state::State;

#[derive(Default)]
struct Cache {
    by_id: HashMap<i32, Arc<Parsed>>,
    by_age: VecDeque<i32>,
    bytes: usize,
}

pub struct Catalog {
    state: State,
    cache: RefCell<Cache>,
    max_cached_bytes: usize,
}

#[derive(Default)]
struct Gathered<'a> {
    sources: Vec<Source<'a>>,
    seen: BTreeSet<&'a Reference>,
    bytes: usize,
}

impl Catalog {
    pub fn new(max_cached_bytes: usize) -> Self {
        Self {
            state: State::default(),
            cache: RefCell::default(),
            max_cached_bytes,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// As [`State::apply`].
    pub fn apply(&mut self, entry: Entry) -> bool {
        // An import can give a freed id to another schema.
        if entry.changes.iter().any(|it| {
            matches!(
                it,
                Change::Deletion {
                    is_permanent: true,
                    ..
                }
            )
        }) {
            self.cache.take();
        }
        self.state.apply(entry)
    }

    pub fn held_bytes(&self) -> usize {
        self.state.held_bytes() + self.cache.borrow().bytes
    }

    pub fn parsed(&self, schema: &Schema) -> Result<Arc<Parsed>, String> {
        let cache = &mut *self.cache.borrow_mut();
        if let Some(known) = cache.by_id.get(&schema.id) {
            return Ok(known.clone());
        }
        let parsed = Arc::new(Parsed::new(
            schema.format,
            &schema.text,
            &self.sources(&schema.references)?,
        )?);
        cache.bytes += parsed.held_bytes();
        while cache.bytes > self.max_cached_bytes
            && let Some(oldest) = cache.by_age.pop_front()
        {
            cache.bytes -= cache.by_id.remove(&oldest).map_or(0, |it| it.held_bytes());
        }
        cache.by_age.push_back(schema.id);
        cache.by_id.insert(schema.id, parsed.clone());
        Ok(parsed)
    }

    /// All that the references lead to, each after what it refers to.
    pub(crate) fn sources<'a>(
        &'a self,
        references: &'a [Reference],
    ) -> Result<Vec<Source<'a>>, String> {
        let mut gathered = Gathered::default();
        self.gather(references, 1, &mut gathered)
            .map(|()| gathered.sources)
    }

    fn gather<'a>(
        &'a self,
        references: &'a [Reference],
        depth: usize,
        gathered: &mut Gathered<'a>,
    ) -> Result<(), String> {
        for reference @ Reference {
            name,
            subject,
            version,
        } in references
        {
            if !gathered.seen.insert(reference) {
                continue;
            }
            let found = self.state.version(subject, *version).ok_or_else(|| {
                format!("it refers to version {version} of {subject:?}, which does not exist")
            })?;
            let schema = self.state.schema_of(found);
            gathered.bytes += schema.text.len();
            if depth > MAX_REFERENCE_DEPTH
                || gathered.seen.len() > MAX_REFERENCES
                || gathered.bytes > MAX_REFERENCED_BYTES
            {
                return Err(format!(
                    "its references, with theirs, may be {MAX_REFERENCES} schemas of {MAX_REFERENCED_BYTES} bytes in all, {MAX_REFERENCE_DEPTH} deep"
                ));
            }
            self.gather(&schema.references, depth + 1, gathered)?;
            gathered.sources.push(Source {
                name,
                text: &schema.text,
            });
        }
        Ok(())
    }
}
