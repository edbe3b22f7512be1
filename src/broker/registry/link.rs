//! How other threads reach the registry's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ringlane_common::config::SubjectStrategy;
use ringlane_common::security::Principal;
use ringlane_registry::Parsed;
use ringlane_registry::api::{Refusal, Request};
use ringlane_registry::wire::{Part, SchemaId};
use ringlane_runtime::{Inbox, ReplyTo, Sender, inbox};

use super::SourceRegistry;
use crate::audit::Actor;

const STOPPING: &str = "the node is stopping";

#[derive(Clone)]
pub struct Asker {
    pub principal: Principal,
    pub actor: Actor,
}

/// What a schema is wanted for.
pub enum Purpose {
    /// It must be registered for the topic.
    Produce {
        topic: Arc<str>,
        part: Part,
        strategy: SubjectStrategy,
        is_decoded: bool,
    },
    /// It must be in the subject, if one is given.
    Display {
        principal: Principal,
        subject: Option<String>,
    },
}

#[derive(Clone)]
pub struct Found {
    pub id: i32,
    /// Absent for a produce that is not decoded, and for a user who may not read it.
    pub parsed: Option<Arc<Parsed>>,
}

pub(super) enum Call {
    Api(Request, Asker, ReplyTo<Result<String, Refusal>>),
    Find(SchemaId, Purpose, ReplyTo<Result<Option<Found>, String>>),
    Copy(SourceRegistry, ReplyTo<Result<(), String>>),
}

pub(super) struct Shared {
    pub calls: (Sender<Call>, Inbox<Call>),
    pub generation: AtomicU64,
    pub schemas: AtomicUsize,
    pub bytes: AtomicUsize,
}

#[derive(Clone)]
pub struct RegistryLink(pub(super) Arc<Shared>);

impl Default for RegistryLink {
    fn default() -> Self {
        let (generation, schemas, bytes) = Default::default();
        Self(Arc::new(Shared {
            calls: inbox(),
            generation,
            schemas,
            bytes,
        }))
    }
}

impl RegistryLink {
    /// One request of the REST API. Returns the answer's body.
    pub async fn call(&self, request: Request, asker: Asker) -> Result<String, Refusal> {
        (self
            .0
            .calls
            .0
            .ask(|reply| Call::Api(request, asker, reply))
            .await)
            .unwrap_or_else(|| Err(Refusal::new(503, STOPPING)))
    }

    /// An error says why it is not known whether there is such a schema.
    pub async fn find(&self, id: SchemaId, purpose: Purpose) -> Result<Option<Found>, String> {
        self.0
            .calls
            .0
            .ask(|reply| Call::Find(id, purpose, reply))
            .await
            .ok_or(STOPPING)?
    }

    /// Brings this registry up to date with a mirror's source.
    pub async fn copy(&self, source: SourceRegistry) -> Result<(), String> {
        self.0
            .calls
            .0
            .ask(|reply| Call::Copy(source, reply))
            .await
            .ok_or(STOPPING)?
    }

    /// It changes whenever something that has been found may no longer hold.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.generation.load(Relaxed)
    }

    /// The number of schemas, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.0.schemas.load(Relaxed), self.0.bytes.load(Relaxed))
    }
}
