//! Loads and unloads one kind of coordinator as leadership moves, and passes calls to it. Kafka's
//! CoordinatorRuntime.
//!
//! A coordinator lives for one leader epoch, and only while its memory is known to match the log. After that
//! every waiting call gets NOT_COORDINATOR, and a new one is loaded if the shard still leads.
//! Test: `a_new_epoch_refuses_waiting_calls_and_loads_the_groups_again`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringlane_coordinator::{Context, Effects};
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::{ErrorCode, TopicIdPartition};
use ringlane_runtime::{Charge, ReplyTo, now, spawn, timeout, timeout_at, yield_if_due};

use super::CoordinatorKind;
use super::host::CoordinatorHost;
use crate::replica::{Replica, ReplicaManager};
use crate::shard::{ShardClient, ShardContext};

/// The pause after a failed load doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// A shard's coordinators of one kind.
pub struct CoordinatorRuntime<M: CoordinatorKind> {
    pub(super) context: Rc<ShardContext>,
    pub(super) client: ShardClient,
    replicas: Rc<ReplicaManager>,
    by_partition: RefCell<BTreeMap<i32, Rc<CoordinatorHost<M>>>>,
    memory: RefCell<Charge>,
    /// The part of the pool that the node's coordinators may grow into. The rest is for those that it would take
    /// over from other nodes.
    own_part: Cell<f64>,
}

impl<M: CoordinatorKind> CoordinatorRuntime<M> {
    pub(super) fn new(
        context: Rc<ShardContext>,
        replicas: Rc<ReplicaManager>,
        client: ShardClient,
    ) -> Rc<Self> {
        Rc::new(Self {
            memory: RefCell::new(M::pool(&context.pools).overdraw(0)),
            own_part: Cell::new(1.0),
            context,
            client,
            replicas,
            by_partition: RefCell::default(),
        })
    }

    #[cfg(test)]
    pub(super) fn host(&self, partition: i32) -> Rc<CoordinatorHost<M>> {
        self.by_partition.borrow()[&partition].clone()
    }

    /// Sums a measure over those that are loaded.
    pub(super) fn total(&self, measure: impl Fn(&M) -> usize) -> usize {
        let of =
            |host: &Rc<CoordinatorHost<M>>| host.coordinator.borrow().as_ref().map_or(0, &measure);
        self.by_partition.borrow().values().map(of).sum()
    }

    fn account_memory(&self, host: &CoordinatorHost<M>, bytes: usize) {
        let memory = &mut *self.memory.borrow_mut();
        memory.resize(memory.bytes() + bytes - host.held_bytes.replace(bytes));
    }

    fn spare_bytes(&self) -> usize {
        let pool = M::pool(&self.context.pools);
        let limit = (pool.capacity() as f64 * self.own_part.get()) as usize;
        (pool.available()).min(limit.saturating_sub(pool.borrowed_by_node()))
    }

    fn count_own_part(&self) {
        let (image, node) = (self.context.image(), self.context.node.session.node);
        let partitions = image
            .topic(M::TOPIC)
            .into_iter()
            .flat_map(|it| &it.partitions);
        let (mut led, mut hosted) = (0, 0);
        for partition in partitions.filter(|it| it.slot_on(node).is_some()) {
            (led, hosted) = (led + u32::from(partition.is_led_by(node)), hosted + 1);
        }
        (self.own_part).set(f64::from(led.max(1)) / f64::from(hosted.max(1)));
    }

    pub fn call(self: &Rc<Self>, partition: i32, call: M::Call, reply_to: ReplyTo<M::Reply>) {
        let ready = self.load_or_unload(partition).and_then(|host| {
            host.coordinator.borrow().as_ref().map_err(|code| *code)?;
            let can_write = || {
                host.store.spare_bytes_for_own_records() >= 0
                    && host.replica.partition().has_min_isr()
            };
            if M::needs_disk_space(&call) && !can_write() {
                return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
            }
            Ok(host)
        });
        match ready {
            Ok(host) => {
                let call_id = host.pending_calls.borrow_mut().insert(reply_to) as u64;
                self.step(&host, |coordinator, context| {
                    coordinator.handle(call_id, call, context)
                });
            }
            Err(code) => reply_to.send(M::refuse(&call, code)),
        }
    }

    pub(super) fn on_metadata_change(self: &Rc<Self>, any_deleted: bool) {
        self.count_own_part();
        let count = self
            .context
            .image()
            .topic(M::TOPIC)
            .map_or(0, |it| it.partitions.len());
        // If the internal topic has been deleted, its coordinators must still be unloaded.
        let hosted = self
            .by_partition
            .borrow()
            .last_key_value()
            .map_or(0, |(last, _)| last + 1);
        for partition in 0..hosted.max(count as i32) {
            if let Ok(host) = self.load_or_unload(partition) {
                self.step(&host, |coordinator, context| {
                    coordinator.note_topics(any_deleted, context);
                    Effects::default()
                });
            }
        }
    }

    pub(super) fn on_role_change(self: &Rc<Self>, key: TopicIdPartition) {
        if self
            .context
            .image()
            .topic(M::TOPIC)
            .is_some_and(|topic| topic.id == key.topic_id)
        {
            // An error means only that this shard is not the partition's coordinator.
            let _ = self.load_or_unload(key.partition);
        }
    }

    /// Whether a coordinator may run on the replica.
    fn check_leader(&self, replica: &Replica) -> Result<(), ErrorCode> {
        match replica.check_online() {
            _ if !replica.is_leader() || self.context.is_stopping() => {
                Err(ErrorCode::NOT_COORDINATOR)
            }
            Err(ErrorCode::KAFKA_STORAGE_ERROR) => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
            online => online.map_err(|_| ErrorCode::NOT_COORDINATOR),
        }
    }

    pub(super) fn is_current(&self, host: &CoordinatorHost<M>) -> bool {
        !host.is_ended.get()
            && host.replica.leader_epoch() == host.leader_epoch
            && self.check_leader(&host.replica).is_ok()
    }

    /// Unloads the partition's coordinator if it is no longer current, and starts to load one if this shard
    /// leads.
    fn load_or_unload(
        self: &Rc<Self>,
        partition: i32,
    ) -> Result<Rc<CoordinatorHost<M>>, ErrorCode> {
        let hosts = &self.by_partition;
        let host = hosts.borrow().get(&partition).cloned();
        match host {
            Some(host) if self.is_current(&host) => return Ok(host),
            Some(_) => self.unload(partition),
            None => {}
        }
        let store = self.replicas.store().cloned();
        let store = store.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
        let replica = self.context.image().topic(M::TOPIC).and_then(|topic| {
            let key = TopicIdPartition {
                topic_id: topic.id,
                partition,
            };
            self.replicas.get(key)
        });
        let replica = replica.ok_or(ErrorCode::NOT_COORDINATOR)?;
        self.check_leader(&replica)?;
        let host = Rc::new(CoordinatorHost::new(self, replica, store));
        hosts.borrow_mut().insert(partition, host.clone());
        spawn(self.clone().run_host(partition, host.clone()));
        Ok(host)
    }

    async fn run_host(self: Rc<Self>, partition: i32, host: Rc<CoordinatorHost<M>>) {
        self.load(partition, &host).await;
        while self.is_current(&host) {
            self.step(&host, M::tick);
            yield_if_due().await;
            host.next_tick.set(host.next_deadline());
            let wakeup = host
                .wakeup
                .until(|| host.is_ended.get() || host.needs_earlier_tick());
            match host.next_tick.get() {
                Some(next_tick) => drop(timeout_at(next_tick, wakeup).await),
                None => wakeup.await,
            }
        }
        // Unloads it, and loads a successor if this shard still leads.
        let _ = self.load_or_unload(partition);
    }

    /// Retries until the load succeeds, or the coordinator is no longer current.
    async fn load(&self, partition: i32, host: &Rc<CoordinatorHost<M>>) {
        let mut pause = FIRST_RETRY;
        while self.is_current(host) {
            match host.replay().await {
                _ if !self.is_current(host) => return,
                Ok((mut coordinator, remainder)) => {
                    host.commit(remainder, Vec::new());
                    self.with_context(|context| coordinator.loaded(context));
                    self.account_memory(host, coordinator.held_bytes());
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
            timeout(pause, host.wakeup.until(|| host.is_ended.get())).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    fn unload(&self, partition: i32) {
        let removed = self.by_partition.borrow_mut().remove(&partition);
        if let Some(host) = removed {
            self.with_context(|context| host.unload(context));
            self.account_memory(&host, 0);
        }
    }

    pub(super) fn unload_all(&self) {
        let partitions: Vec<i32> = self.by_partition.borrow().keys().copied().collect();
        partitions
            .into_iter()
            .for_each(|partition| self.unload(partition));
    }

    fn with_context<T>(&self, work: impl FnOnce(&Context) -> T) -> T {
        let (image, time) = (self.context.image(), self.context.time());
        let is_short = Cell::new(false);
        let outcome = work(&Context {
            now: now(),
            wall_ms: time.ms,
            clock: time.check,
            settings: &image.settings,
            metadata: &*image,
            spare_bytes: self.spare_bytes(),
            reply_bytes: self.context.node.memory.group_replies()
                / image
                    .topic(GROUPS_TOPIC)
                    .map_or(1, |it| it.partitions.len()),
            is_short: &is_short,
        });
        if is_short.get() {
            M::pool(&self.context.pools).note_shortage();
        }
        outcome
    }

    /// Does nothing unless the coordinator is loaded.
    fn step(
        &self,
        host: &Rc<CoordinatorHost<M>>,
        step: impl FnOnce(&mut M, &Context) -> Effects<M::Reply>,
    ) {
        if let Ok(coordinator) = &mut *host.coordinator.borrow_mut() {
            host.apply_effects(self.with_context(|context| step(coordinator, context)));
            self.account_memory(host, coordinator.held_bytes());
        }
        if host.needs_earlier_tick() {
            host.wakeup.notify();
        }
    }
}
