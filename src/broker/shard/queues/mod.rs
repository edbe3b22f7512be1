//! The queues of the partitions that this shard leads, one for each share group that reads them.
//!
//! A queue is loaded from its group's coordinator when it is first asked for, and lives for one
//! leader epoch, or until the coordinator fences it. An acknowledgement is answered once the
//! coordinator has committed it.

mod census;
mod dead_letters;
mod delivery;
mod host;
mod intake;
mod message;
mod sessions;
mod stock;
mod storing;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rustc_hash::FxHashMap;

pub use message::{Acknowledging, Claim, Demand, Findings, Grant, QueueMessage, ShareMember};
pub use sessions::{ShareConnection, ShareSession};

use super::Shard;
use host::{HOST_BYTES, QueueHost};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::messages::{AcknowledgementBatch, InspectedQueue};
use ringlane_runtime::{now, spawn, timeout_at};

/// Longer than a coordinator's failover, and within the clients' own timeouts.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(15);
/// For a queue to be loaded and confirmed.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);

type Hosts = FxHashMap<TopicIdPartition, Rc<QueueHost>>;

#[derive(Default)]
pub(super) struct Queues {
    by_group: RefCell<HashMap<Arc<str>, Hosts>>,
    count: Cell<usize>,
    sessions: sessions::Sessions,
}

impl Queues {
    fn get(&self, group: &str, key: TopicIdPartition) -> Option<Rc<QueueHost>> {
        self.by_group.borrow().get(group)?.get(&key).cloned()
    }

    fn all(&self) -> Vec<Rc<QueueHost>> {
        let by_group = self.by_group.borrow();
        by_group
            .values()
            .flat_map(|it| it.values())
            .cloned()
            .collect()
    }

    fn insert(&self, host: &Rc<QueueHost>) {
        let by_group = &mut *self.by_group.borrow_mut();
        let hosts = by_group.entry(host.group.clone()).or_default();
        hosts.insert(host.replica.log.key(), host.clone());
        self.count.update(|count| count + 1);
    }

    fn remove(&self, host: &QueueHost) {
        let by_group = &mut *self.by_group.borrow_mut();
        let hosts = by_group.get_mut(&host.group).expect("a host ends once");
        hosts.remove(&host.replica.log.key());
        if hosts.is_empty() {
            by_group.remove(&host.group);
        }
        self.count.update(|count| count - 1);
    }
}

impl Shard {
    pub(super) fn handle_queue_message(self: &Rc<Self>, message: QueueMessage) {
        let shard = self.clone();
        match message {
            QueueMessage::Acknowledge(member, partitions, reply) => {
                let apply =
                    |(key, batches): Acknowledging| self.acknowledge(&member, key, &batches);
                let hosts: Vec<_> = partitions.into_iter().map(apply).collect();
                let deadline = now() + ACKNOWLEDGE_TIMEOUT;
                spawn(async move {
                    let mut outcomes = Vec::with_capacity(hosts.len());
                    for host in hosts {
                        outcomes.push(match host {
                            Ok((host, store)) => (timeout_at(deadline, host.until_stored(store))
                                .await)
                                .unwrap_or_else(|| Err(unstored())),
                            Err(fault) => Err(fault),
                        });
                    }
                    reply.send(outcomes);
                });
            }
            QueueMessage::Inspect(group, keys, reply) => spawn(async move {
                let inspect = |key| shard.inspect(&group, key);
                reply.send(join_all(keys.into_iter().map(inspect)).await);
            }),
            QueueMessage::Take(demand, keys, reply) => {
                spawn(async move { reply.send(shard.take_records(demand, keys).await) })
            }
            QueueMessage::Await(demand, keys, claim) => self.await_records(demand, keys, claim),
            QueueMessage::Release(member) => {
                let by_group = self.queues.by_group.borrow();
                for host in by_group
                    .get(&member.group)
                    .into_iter()
                    .flat_map(|it| it.values())
                {
                    host.change(|queue, now_ms, settings| {
                        queue.release(&member.id, now_ms, settings)
                    });
                }
            }
            QueueMessage::GiveUpSession(member, reply) => {
                reply.send(self.queues.sessions.give_up(&member))
            }
        }
    }

    /// The queue, which may yet have to be loaded.
    fn queue_host(
        self: &Rc<Self>,
        group: &Arc<str>,
        key: TopicIdPartition,
    ) -> Result<Rc<QueueHost>, ApiError> {
        if let Some(host) = self.queues.get(group, key) {
            if host.is_current() {
                return Ok(host);
            }
            host.end(host::deposed());
        }
        let (replica, store) = self.serving(key).map_err(ApiError::from)?;
        if self.queues.count.get() * HOST_BYTES > self.pools.queues.capacity() / 2 {
            return Err(ApiError::new(
                ErrorCode::UNKNOWN_SERVER_ERROR,
                "The broker has as many queues as its --memory allows.",
            ));
        }
        let host = Rc::new(QueueHost::new(self, store, replica, group));
        self.queues.insert(&host);
        spawn(host.clone().run());
        Ok(host)
    }

    /// Returns the number of the store that will hold the change.
    fn acknowledge(
        self: &Rc<Self>,
        member: &ShareMember,
        key: TopicIdPartition,
        batches: &[AcknowledgementBatch],
    ) -> Result<(Rc<QueueHost>, i64), ApiError> {
        let host = self.queue_host(&member.group, key)?;
        let refusal = |cause| ApiError::new(ErrorCode::INVALID_RECORD_STATE, cause);
        if !host.is_loaded() {
            return Err(refusal(
                "The partition's leader has changed, which ends all locks.".into(),
            ));
        }
        host.change(|queue, now_ms, settings| {
            queue.acknowledge(&member.id, batches, now_ms, settings)
        })
        .map_err(refusal)?;
        let store = host.ask_for_store();
        Ok((host, store))
    }

    /// Also makes sure that the queue has not been altered or deleted since it was loaded.
    async fn inspect(
        self: &Rc<Self>,
        group: &Arc<str>,
        key: TopicIdPartition,
    ) -> Result<InspectedQueue, ApiError> {
        let confirm = async {
            loop {
                let host = self.queue_host(group, key)?;
                match host.until_stored(host.ask_for_store()).await {
                    Ok(()) => return Ok(host.inspect()),
                    Err(fault) if fault == host::fenced() => {}
                    Err(fault) => return Err(fault),
                }
            }
        };
        (timeout_at(now() + CONFIRM_TIMEOUT, confirm).await).unwrap_or_else(|| Err(unstored()))
    }
}

fn unstored() -> ApiError {
    ApiError::new(
        ErrorCode::REQUEST_TIMED_OUT,
        "The group's coordinator did not store the queue in time. It may yet do so.",
    )
}
