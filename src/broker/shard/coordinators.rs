//! Hosts a coordinator on each partition of an internal topic that this shard leads.
//!
//! A coordinator lives for one leader epoch, and only while its memory is known to match the log.
//! After that every call that waits is refused, and a new one is loaded if the shard still leads.

mod host;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

pub(super) use host::Host;

use super::replica::Replica;
use super::{MemoryPlan, Shard};
use ringlane_coordinator::transaction::{self, Answer, TransactionCoordinator};
use ringlane_coordinator::{Context, Coordinator, Effects, GroupCoordinator};
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{ReplyTo, now, spawn, timeout, timeout_at, yield_if_due};

/// The pause after a failed load doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// A kind of coordinator, and its place on a shard.
pub(super) trait Hosted: Coordinator {
    const TOPIC: &str;

    fn hosts(shard: &Shard) -> &Hosts<Self>;
    /// What all of a shard's coordinators of this kind may hold.
    fn memory(plan: MemoryPlan) -> usize;
    /// Takes a reply to [`HOST_TASK`](ringlane_coordinator::ERRAND). It must not call the coordinator
    /// before it has yielded.
    fn start_errand(_shard: Rc<Shard>, _host: Rc<Host<Self>>, _errand: Self::Reply) {}
}

impl Hosted for GroupCoordinator {
    const TOPIC: &str = GROUPS_TOPIC;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.groups
    }

    fn memory(plan: MemoryPlan) -> usize {
        plan.groups()
    }
}

impl Hosted for TransactionCoordinator {
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.transactions
    }

    fn memory(plan: MemoryPlan) -> usize {
        plan.transactions()
    }

    fn start_errand(shard: Rc<Shard>, host: Rc<Host<Self>>, errand: transaction::Reply) {
        if let Ok(Answer::Decided(decision)) = errand {
            spawn(shard.deliver_markers(host, decision));
        }
    }
}

/// A shard's coordinators of one kind.
pub(super) struct Hosts<M: Coordinator> {
    by_partition: RefCell<BTreeMap<i32, Rc<Host<M>>>>,
    bytes: Cell<usize>,
}

impl<M: Coordinator> Default for Hosts<M> {
    fn default() -> Self {
        Self {
            by_partition: RefCell::default(),
            bytes: Cell::new(0),
        }
    }
}

impl<M: Coordinator> Hosts<M> {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Sums a measure over those that are loaded.
    pub fn total(&self, measure: impl Fn(&M) -> usize) -> usize {
        let of = |host: &Rc<Host<M>>| host.coordinator.borrow().as_ref().map_or(0, &measure);
        self.by_partition.borrow().values().map(of).sum()
    }

    fn weigh(&self, host: &Host<M>, bytes: usize) {
        self.bytes
            .update(|total| total + bytes - host.held_bytes.replace(bytes));
    }
}

impl Shard {
    /// Call after the topics or the ACLs of the image have changed, and the replicas have followed.
    pub(super) fn update_coordinators(self: &Rc<Self>, any_deleted: bool) {
        self.update_hosts::<GroupCoordinator>(any_deleted);
        self.update_hosts::<TransactionCoordinator>(any_deleted);
    }

    /// For a replica that has changed its role with no change to the image.
    pub(super) fn review_coordinator_of(self: &Rc<Self>, replica: &Replica) {
        self.review_host_on::<GroupCoordinator>(replica.log.key());
        self.review_host_on::<TransactionCoordinator>(replica.log.key());
    }

    pub(super) fn stop_coordinators(&self) {
        self.unload_all::<GroupCoordinator>();
        self.unload_all::<TransactionCoordinator>();
    }

    pub(super) fn call_coordinator<M: Hosted>(
        self: &Rc<Self>,
        partition: i32,
        call: M::Call,
        asker: ReplyTo<M::Reply>,
    ) {
        let ready = self.review_host::<M>(partition).and_then(|host| {
            host.coordinator.borrow().as_ref().map_err(|code| *code)?;
            let can_write = || {
                host.store.spare_bytes_for_own_records() >= 0
                    && host.replica.partition.borrow().has_min_isr()
            };
            if M::needs_disk_space(&call) && !can_write() {
                return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
            }
            Ok(host)
        });
        match ready {
            Ok(host) => {
                let ticket = host.tickets.borrow_mut().insert(asker) as u64;
                self.drive(&host, |coordinator, context| {
                    coordinator.handle(ticket, call, context)
                });
            }
            Err(code) => asker.send(M::refuse(&call, code)),
        }
    }

    fn update_hosts<M: Hosted>(self: &Rc<Self>, any_deleted: bool) {
        let count = self
            .image()
            .topic(M::TOPIC)
            .map_or(0, |it| it.partitions.len());
        // Hosts outlive the topic's partitions if it has been deleted.
        let hosted = M::hosts(self)
            .by_partition
            .borrow()
            .last_key_value()
            .map_or(0, |(last, _)| last + 1);
        for partition in 0..hosted.max(count as i32) {
            if let Ok(host) = self.review_host::<M>(partition) {
                self.drive(&host, |coordinator, context| {
                    coordinator.note_topics(any_deleted, context);
                    Effects::default()
                });
            }
        }
    }

    fn review_host_on<M: Hosted>(self: &Rc<Self>, key: TopicIdPartition) {
        if self
            .image()
            .topic(M::TOPIC)
            .is_some_and(|topic| topic.id == key.topic_id)
        {
            // An error means that there is to be none.
            let _ = self.review_host::<M>(key.partition);
        }
    }

    /// Whether a coordinator may run on the replica.
    fn check_leading(&self, replica: &Replica) -> Result<(), ErrorCode> {
        match replica.check_online() {
            _ if !replica.leads() || self.is_stopping.get() => Err(ErrorCode::NOT_COORDINATOR),
            Err(ErrorCode::KAFKA_STORAGE_ERROR) => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
            online => online.map_err(|_| ErrorCode::NOT_COORDINATOR),
        }
    }

    pub(super) fn is_current<M: Hosted>(&self, host: &Host<M>) -> bool {
        !host.is_over.get()
            && host.replica.leader_epoch() == host.leader_epoch
            && self.check_leading(&host.replica).is_ok()
    }

    /// Unloads the partition's host if its time is up, and starts one if there should be one.
    fn review_host<M: Hosted>(self: &Rc<Self>, partition: i32) -> Result<Rc<Host<M>>, ErrorCode> {
        let hosts = &M::hosts(self).by_partition;
        let host = hosts.borrow().get(&partition).cloned();
        match host {
            Some(host) if self.is_current(&host) => return Ok(host),
            Some(_) => self.unload::<M>(partition),
            None => {}
        }
        let store = self.store.clone();
        let store = store.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
        let replica = self.image().topic(M::TOPIC).and_then(|topic| {
            let key = TopicIdPartition {
                topic_id: topic.id,
                partition,
            };
            self.replicas.borrow().get(&key).cloned()
        });
        let replica = replica.ok_or(ErrorCode::NOT_COORDINATOR)?;
        self.check_leading(&replica)?;
        let host = Rc::new(Host::new(self, replica, store));
        hosts.borrow_mut().insert(partition, host.clone());
        spawn(self.clone().run_host(partition, host.clone()));
        Ok(host)
    }

    async fn run_host<M: Hosted>(self: Rc<Self>, partition: i32, host: Rc<Host<M>>) {
        self.load(partition, &host).await;
        while self.is_current(&host) {
            self.drive(&host, M::tick);
            yield_if_due().await;
            host.alarm.set(host.next_alarm());
            let hurried = host
                .hurried
                .until(|| host.is_over.get() || host.wants_earlier_alarm());
            match host.alarm.get() {
                Some(alarm) => drop(timeout_at(alarm, hurried).await),
                None => hurried.await,
            }
        }
        // Its successor, if the shard is to have one.
        let _ = self.review_host::<M>(partition);
    }

    /// Tries until it succeeds, or the host's time is up.
    async fn load<M: Hosted>(&self, partition: i32, host: &Rc<Host<M>>) {
        let mut pause = FIRST_RETRY;
        while self.is_current(host) {
            match host.replay().await {
                _ if !self.is_current(host) => return,
                Ok((mut coordinator, remainder)) => {
                    host.commit(remainder, Vec::new());
                    self.with_context::<M, _>(|context| coordinator.loaded(context));
                    M::hosts(self).weigh(host, coordinator.held_bytes());
                    *host.coordinator.borrow_mut() = Ok(coordinator);
                    return;
                }
                Err(problem) => tracing::error!(
                    topic = M::TOPIC,
                    partition,
                    %problem,
                    "cannot load a partition, so what it coordinates is unavailable"
                ),
            }
            *host.coordinator.borrow_mut() = Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
            // A repair may take less time than the pauses grow to.
            if host.replica.log.is_damaged() {
                pause = FIRST_RETRY;
            }
            timeout(pause, host.hurried.until(|| host.is_over.get())).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    fn unload<M: Hosted>(&self, partition: i32) {
        let removed = M::hosts(self).by_partition.borrow_mut().remove(&partition);
        if let Some(host) = removed {
            self.with_context::<M, _>(|context| host.unload(context));
            M::hosts(self).weigh(&host, 0);
        }
    }

    fn unload_all<M: Hosted>(&self) {
        let partitions: Vec<i32> = M::hosts(self)
            .by_partition
            .borrow()
            .keys()
            .copied()
            .collect();
        partitions
            .into_iter()
            .for_each(|partition| self.unload::<M>(partition));
    }

    fn with_context<M: Hosted, T>(&self, work: impl FnOnce(&Context) -> T) -> T {
        let (image, time) = (self.image(), self.time());
        work(&Context {
            now: now(),
            wall_ms: time.ms,
            clock: time.check,
            settings: &image.settings,
            metadata: &*image,
            spare_bytes: M::memory(self.node.memory).saturating_sub(M::hosts(self).bytes()),
        })
    }

    /// Does nothing unless the coordinator is loaded.
    fn drive<M: Hosted>(
        &self,
        host: &Rc<Host<M>>,
        step: impl FnOnce(&mut M, &Context) -> Effects<M::Reply>,
    ) {
        if let Ok(coordinator) = &mut *host.coordinator.borrow_mut() {
            host.carry_out(self.with_context::<M, _>(|context| step(coordinator, context)));
            M::hosts(self).weigh(host, coordinator.held_bytes());
        }
        if host.wants_earlier_alarm() {
            host.hurried.notify();
        }
    }
}
