//! The state, with the schemas that were last needed kept parsed.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::format::Parsed;
use crate::log::{Change, Entry, Reference, Schema};
use crate::references::Referred;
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
    record_bytes: usize,
}

impl Catalog {
    /// `record_bytes` is the memory that one record may take while one of these schemas checks or decodes it.
    pub fn new(max_cached_bytes: usize, record_bytes: usize) -> Self {
        Self {
            state: State::default(),
            cache: RefCell::default(),
            max_cached_bytes,
            record_bytes,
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
        let mut parsed = Parsed::new(
            schema.format,
            &schema.text,
            &self.referred(&schema.references)?.sources(),
        )?;
        parsed.limit_records(self.record_bytes);
        let parsed = Arc::new(parsed);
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

    pub(crate) fn referred<'a>(
        &'a self,
        references: &'a [Reference],
    ) -> Result<Referred<'a>, String> {
        Referred::follow(references, |it| {
            let schema = self
                .state
                .schema_of(self.state.version(&it.subject, it.version)?);
            Some((&schema.text, &schema.references))
        })
    }
}
