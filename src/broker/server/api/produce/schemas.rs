//! Refuses records that name no schema of their topic, or do not decode by it.
//!
//! A shard remembers the schemas that it has admitted, so the usual batch is checked without a word to the registry.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use ringlane_common::config::{SubjectStrategy, ValidationLevel};
use ringlane_metadata::Topic;
use ringlane_protocol::batch::{
    Batch, BatchError, Compression, Excerpt, RecordError, RecordErrors,
};
use ringlane_registry::Parsed;
use ringlane_registry::wire::{Part, SchemaId};
use ringlane_runtime::yield_if_due;
use rustc_hash::FxHashMap;
use uuid::Uuid;

use crate::registry::{Found, Purpose};
use crate::server::request_context::RequestContext;

const MAX_REMEMBERED: usize = 4096;
/// A batch is checked no further once it has named this many unregistered schemas, since each costs a request.
const MAX_UNREGISTERED: usize = 20;

type Key = (Uuid, Part, u8, SchemaId);

/// A shard's. A parsed schema stays only as long as the registry keeps it.
#[derive(Default)]
pub(in crate::server) struct AdmittedSchemas {
    generation: Cell<u64>,
    known: RefCell<FxHashMap<Key, Weak<Parsed>>>,
}

pub(super) enum Refusal {
    Batch(BatchError),
    /// The registry cannot tell, so the producer is to try again.
    Unavailable(String),
}

impl From<BatchError> for Refusal {
    fn from(error: BatchError) -> Self {
        Self::Batch(error)
    }
}

#[inline]
pub(super) fn validated_parts(
    topic: &Topic,
) -> impl Iterator<Item = (Part, SubjectStrategy)> + use<> {
    let settings = &topic.settings;
    let key = settings
        .confluent_key_schema_validation
        .then_some((Part::Key, settings.confluent_key_subject_name_strategy));
    key.into_iter().chain(
        settings
            .confluent_value_schema_validation
            .then_some((Part::Value, settings.confluent_value_subject_name_strategy)),
    )
}

fn admitted(context: &RequestContext) -> &RefCell<FxHashMap<Key, Weak<Parsed>>> {
    let (admitted, generation) = (
        &context.connection.server.admitted_schemas,
        context.shard().node.registry.generation(),
    );
    if admitted.generation.replace(generation) != generation {
        admitted.known.take();
    }
    &admitted.known
}

/// True if the batch is known to be good without [`check`].
pub(super) fn passes_at_once(context: &RequestContext, topic: &Topic, batch: &Batch) -> bool {
    let is_simple = topic.settings.schema_validation_level == ValidationLevel::Id
        && batch.header.compression() == Ok(Compression::None);
    let (true, Ok(mut records)) = (is_simple, batch.records()) else {
        return false;
    };
    let known = admitted(context).borrow();
    while let Ok(Some(record)) = records.next_record() {
        for (part, strategy) in validated_parts(topic).filter(|it| it.0.of(&record).is_some()) {
            if !part
                .framed(&record)
                .is_some_and(|it| known.contains_key(&(topic.id, part, strategy as u8, it.id)))
            {
                return false;
            }
        }
    }
    true
}

/// The check of one batch.
struct Check<'a> {
    context: &'a RequestContext,
    topic: &'a Topic,
    /// The last schema of each part, which the next record most likely has too.
    last: [Option<(SchemaId, Option<Arc<Parsed>>)>; 2],
    unregistered: Vec<(Part, SchemaId)>,
}

pub(super) async fn check(
    context: &RequestContext,
    topic: &Topic,
    batch: &Batch,
) -> Result<(), Refusal> {
    let (mut check, mut errors) = (
        Check {
            context,
            topic,
            last: [None, None],
            unregistered: Vec::new(),
        },
        RecordErrors::default(),
    );
    let read_bytes = context.shard().node.memory.largest_validated();
    let _memory = match batch.inflation_bytes() {
        0 => None,
        bytes => Some(
            context
                .shard()
                .pools
                .inflation
                .reserve(bytes + read_bytes.min(16 * batch.header.size))
                .await,
        ),
    };
    let mut records = batch.records()?;
    for index in 0.. {
        let Some(excerpt) = records
            .next_excerpt(read_bytes)?
            .filter(|_| check.unregistered.len() < MAX_UNREGISTERED)
        else {
            break;
        };
        for (part, strategy) in validated_parts(topic) {
            if let Some(problem) = check
                .problem_of(&excerpt, part, strategy)
                .await
                .map_err(Refusal::Unavailable)?
            {
                errors.push(
                    index,
                    RecordError::Schema(
                        format!("has a {} that {problem:.400}", part.name()).into(),
                    ),
                );
                break;
            }
        }
        yield_if_due().await;
    }
    if errors.listed.is_empty() {
        Ok(())
    } else {
        Err(BatchError::from(errors).into())
    }
}

impl Check<'_> {
    async fn problem_of(
        &mut self,
        excerpt: &Excerpt<'_>,
        part: Part,
        strategy: SubjectStrategy,
    ) -> Result<Option<String>, String> {
        let framed = match part.framed(&excerpt.record) {
            _ if part.of(&excerpt.record).is_none() => return Ok(None),
            _ if !excerpt.is_whole() => {
                let limit = self.context.shard().node.memory.largest_validated();
                return Ok(Some(format!(
                    "is too large to validate: the broker's --memory allows {limit} bytes"
                )));
            }
            None => return Ok(Some("names no schema, by a prefix or by a header".into())),
            Some(framed) => framed,
        };
        let id = framed.id;
        if self.last[part as usize]
            .as_ref()
            .is_none_or(|it| it.0 != id)
        {
            match self.find(part, strategy, id).await? {
                Some(parsed) => self.last[part as usize] = Some((id, parsed)),
                None if strategy == SubjectStrategy::Topic => {
                    return Ok(Some(format!(
                        "names schema {id}, which is not registered under the subject {}",
                        part.subject(&self.topic.name)
                    )));
                }
                None => {
                    return Ok(Some(format!(
                        "names schema {id}, which is not registered under the subject that its record's name gives"
                    )));
                }
            }
        }
        match &self.last[part as usize] {
            Some((_, Some(schema))) => Ok(schema
                .check(framed.after_id, framed.payload)
                .err()
                .map(|it| format!("does not fit schema {id}: {it}"))),
            _ => Ok(None),
        }
    }

    /// `None` if it is not registered for the topic. Otherwise it is parsed, if the topic's level needs that.
    async fn find(
        &mut self,
        part: Part,
        strategy: SubjectStrategy,
        id: SchemaId,
    ) -> Result<Option<Option<Arc<Parsed>>>, String> {
        let (key, is_decoded) = (
            (self.topic.id, part, strategy as u8, id),
            self.topic.settings.schema_validation_level == ValidationLevel::Payload,
        );
        match admitted(self.context).borrow().get(&key).map(Weak::upgrade) {
            Some(_) if !is_decoded => return Ok(Some(None)),
            Some(Some(parsed)) => return Ok(Some(Some(parsed))),
            _ if self.unregistered.contains(&(part, id)) => return Ok(None),
            _ => {}
        }
        let registry = &self.context.shard().node.registry;
        let generation = registry.generation();
        let Some(Found { parsed, .. }) = registry
            .find(
                id,
                Purpose::Produce {
                    topic: self.topic.name.clone(),
                    part,
                    strategy,
                    is_decoded,
                },
            )
            .await?
        else {
            self.unregistered.push((part, id));
            return Ok(None);
        };
        let known = &mut *admitted(self.context).borrow_mut();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        // It may have been deleted since it was found.
        if generation
            == self
                .context
                .connection
                .server
                .admitted_schemas
                .generation
                .get()
        {
            known.insert(key, parsed.as_ref().map_or_else(Weak::new, Arc::downgrade));
        }
        Ok(Some(parsed))
    }
}
