//! Answers the calls to the registry's thread, and makes their changes one at a time.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::config::SubjectStrategy;
use ringlane_metadata::Image;
use ringlane_protocol::ErrorCode;
use ringlane_registry::api::{Answer, Context, Refusal, Request, Rights};
use ringlane_registry::wire::SchemaId;
use ringlane_registry::{Catalog, Change};
use ringlane_runtime::{Gate, now, sleep, spawn, timeout_at};
use serde_json::json;

use super::link::{Asker, Call, Found, Purpose};
use super::replica::Replica;
use super::rights::AclRights;
use crate::audit::{self, Actor, Intent};
use crate::shard::{MEMORY_PER_REPLICA, MemoryPlan, NodeShared};

/// Past it, a read is answered from what this node has, unless that is to say that something does not exist.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for a new leader to be elected.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(8);
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// After losing to another node, a writer pauses for up to this long, so that they do not stay in step.
const MAX_BACKOFF_MS: u64 = 10;

pub struct Service {
    pub(super) replica: Replica,
    writer: Gate,
}

fn unavailable(problem: String) -> Refusal {
    Refusal::new(
        503,
        format!("The registry is not available for now: {problem}."),
    )
}

/// The operation and its resource, by the first change that is not just a schema's text.
fn audited(changes: &[Change]) -> Option<(&'static str, audit::Change)> {
    let of = |subject: Option<&String>| {
        subject.map_or(audit::Change::new("Registry", ""), |it| {
            audit::Change::new("Subject", it)
        })
    };
    changes.iter().find_map(|change| {
        Some(match change {
            Change::Schema(_) => return None,
            Change::Version {
                subject,
                version,
                id,
                ..
            } => (
                "RegisterSchema",
                of(Some(subject)).with(json!({"version": version, "id": id})),
            ),
            Change::Deletion {
                subject,
                versions,
                is_permanent,
            } => (
                "DeleteSchemas",
                of(Some(subject)).with(json!({"versions": versions, "permanent": is_permanent})),
            ),
            Change::Config { subject, config } => (
                "AlterSchemaConfig",
                of(subject.as_ref()).with(json!({"config": config})),
            ),
            Change::Reservation { highest_id, .. } => (
                "ReserveSchemaIds",
                of(None).with(json!({"highest_id": highest_id})),
            ),
            Change::Mode { subject, mode } => (
                "AlterSchemaMode",
                of(subject.as_ref()).with(json!({"mode": mode})),
            ),
        })
    })
}

pub(super) fn context<'a>(
    catalog: &'a Catalog,
    rights: &'a dyn Rights,
    image: &'a Image,
) -> Context<'a> {
    // Every node holds the whole registry.
    let least_memory = image
        .brokers
        .values()
        .map(|it| it.max_replicas as usize * MEMORY_PER_REPLICA)
        .min();
    let mirror = image
        .mirrors
        .by_name
        .values()
        .find(|it| it.registry.is_some() && !it.is_promoted);
    Context {
        catalog,
        rights,
        max_bytes: MemoryPlan {
            total: least_memory.unwrap_or_default(),
            shards: 1,
        }
        .schemas(),
        mirror: mirror.map(|it| &*it.name),
        cluster_id: &image.cluster_id,
        is_restored: image.remote.restoration.is_some(),
    }
}

impl Service {
    pub fn start(node: Arc<NodeShared>) -> Rc<Self> {
        let service = Rc::new(Self {
            replica: Replica::new(node),
            writer: Gate::default(),
        });
        let own = service.clone();
        spawn(async move { own.replica.follow_forever().await });
        service
    }

    /// Each call has a task, so a caller that leaves cuts no change short.
    pub async fn answer_forever(self: Rc<Self>) {
        while let Some(call) = self.replica.node.registry.0.calls.1.next().await {
            let this = self.clone();
            spawn(async move {
                match call {
                    Call::Api(request, asker, reply) => {
                        reply.send(this.call(&request, &asker).await)
                    }
                    Call::Find(id, purpose, reply) => reply.send(this.find(id, &purpose).await),
                    Call::Copy(source, reply) => reply.send(this.copy(&source).await),
                }
                this.replica.account();
            });
        }
    }

    async fn call(&self, request: &Request, asker: &Asker) -> Result<String, Refusal> {
        let (node, began) = (&self.replica.node, now());
        let decide = |is_final: bool| {
            let image = node.image();
            let rights = AclRights {
                image: &image,
                principal: &asker.principal,
                audit: Some((&*node.audit, &asker.actor)).filter(|_| is_final),
            };
            context(&self.replica.catalog(), &rights, &image).answer(request)
        };
        if request.is_by_id()
            && self.replica.has_caught_up.get()
            && let Ok(answer) = decide(false)
        {
            return Ok(answer.body);
        }
        if self.replica.catch_up(began + READ_TIMEOUT).await.is_err() {
            // A verdict on old versions would let a bad schema into a release.
            let may_be_stale = self.replica.has_caught_up.get() && !request.is_check();
            match decide(false) {
                Ok(answer) if may_be_stale && answer.changes.is_empty() => return Ok(answer.body),
                Err(refusal) if refusal.code < 1000 && refusal.code != 409 => return Err(refusal),
                _ => self
                    .replica
                    .catch_up(began + LOOKUP_TIMEOUT)
                    .await
                    .map_err(unavailable)?,
            }
        }
        self.commit(&asker.actor, || decide(true)).await
    }

    /// Makes the changes that `decide` asks for, and asks it again if the state has moved on.
    pub(super) async fn commit(
        &self,
        actor: &Actor,
        decide: impl Fn() -> Result<Answer, Refusal>,
    ) -> Result<String, Refusal> {
        let (replica, deadline) = (&self.replica, now() + WRITE_TIMEOUT);
        let sequence = || replica.catalog().state().sequence();
        let (mut answer, mut decided_on) = (decide()?, sequence());
        let Some((operation, mut change)) = audited(&answer.changes) else {
            return Ok(answer.body);
        };
        let _turn = timeout_at(deadline, self.writer.enter())
            .await
            .ok_or_else(|| unavailable("earlier changes are still waiting".into()))?;
        let intent = match replica.node.image().settings.audit_log_enable {
            true => Some(
                Intent::record(
                    &replica.node,
                    actor.clone(),
                    operation,
                    std::slice::from_ref(&change),
                )
                .await
                .map_err(|it| unavailable(it.to_string()))?,
            ),
            false => None,
        };
        let outcome = loop {
            if decided_on != sequence() {
                match decide() {
                    Ok(anew) => (answer, decided_on) = (anew, sequence()),
                    Err(refusal) => break Some((Err(refusal), ErrorCode::INVALID_REQUEST)),
                }
            }
            // Another node may have made the same change.
            let Some((_, planned)) = audited(&answer.changes) else {
                break None;
            };
            change = planned;
            match replica
                .append(std::mem::take(&mut answer.changes), deadline)
                .await
            {
                Ok(true) => break Some((Ok(()), ErrorCode::NONE)),
                Ok(false) if now() < deadline => {
                    sleep(Duration::from_millis(fastrand::u64(..MAX_BACKOFF_MS))).await
                }
                Ok(false) => {
                    break Some((
                        Err(unavailable("other nodes keep changing it".into())),
                        ErrorCode::INVALID_REQUEST,
                    ));
                }
                Err(problem) => {
                    break Some((
                        Err(Refusal::new(
                            50002,
                            format!("The change may or may not have been made: {problem}."),
                        )),
                        ErrorCode::REQUEST_TIMED_OUT,
                    ));
                }
            }
        };
        if let Some(intent) = intent {
            let made = outcome.as_ref().map(|it| change.ended(it.1));
            intent.complete(made.as_slice()).await.map_err(|it| {
                Refusal::new(
                    50002,
                    format!("The change's outcome could not be audited: {it}"),
                )
            })?;
        }
        outcome.map_or(Ok(()), |it| it.0).map(|()| answer.body)
    }

    async fn find(&self, id: SchemaId, purpose: &Purpose) -> Result<Option<Found>, String> {
        match self.look_for(id, purpose) {
            // The producer may have registered it a moment ago, through another node.
            Ok(None) if matches!(purpose, Purpose::Produce { .. }) => {
                self.replica.catch_up(now() + LOOKUP_TIMEOUT).await?;
                self.look_for(id, purpose)
            }
            outcome => outcome,
        }
    }

    fn look_for(&self, id: SchemaId, purpose: &Purpose) -> Result<Option<Found>, String> {
        let (catalog, image) = (self.replica.catalog(), self.replica.node.image());
        let Some(schema) = catalog.state().schema(id) else {
            return Ok(None);
        };
        let (is_allowed, is_decoded) = match purpose {
            Purpose::Display { principal, subject } => {
                let rights = AclRights {
                    image: &image,
                    principal,
                    audit: None,
                };
                let is_in = |name: &String| catalog.state().uses(schema.id).any(|it| it.0 == name);
                (
                    subject.as_ref().is_none_or(is_in),
                    context(&catalog, &rights, &image).may_read_any([schema.id].into_iter()),
                )
            }
            Purpose::Produce {
                topic,
                part,
                strategy,
                is_decoded,
            } => {
                let subjects = match strategy {
                    SubjectStrategy::Topic => vec![part.subject(topic)],
                    SubjectStrategy::Record => catalog.parsed(schema)?.record_names(),
                    SubjectStrategy::TopicRecord => catalog
                        .parsed(schema)?
                        .record_names()
                        .iter()
                        .map(|it| format!("{topic}-{it}"))
                        .collect(),
                };
                (
                    subjects.iter().any(|it| {
                        catalog
                            .state()
                            .versions(it, false)
                            .any(|it| it.1.id == schema.id)
                    }),
                    *is_decoded,
                )
            }
        };
        let parsed = (is_allowed && is_decoded)
            .then(|| catalog.parsed(schema))
            .transpose()?;
        Ok(is_allowed.then_some(Found {
            id: schema.id,
            parsed,
        }))
    }
}
