//! Hosts a group coordinator on each partition of the groups' topic that this shard leads.
//!
//! A coordinator's records go into its partition, and its replies wait until they are committed.
//! It lives for one leader epoch, and only while its memory is known to match the log. After that
//! every call that waits is refused, and a new one is loaded if the shard still leads.

#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;
use uuid::Uuid;

use super::replica::Replica;
use super::{Shard, Store};
use crate::cluster::{GROUPS_TOPIC, Image, Topic};
use crate::config::GroupSettings;
use crate::coordinator::{
    Call, Catalog, Context, Effects, GroupCoordinator, Reply, TopicInfo, Unpacker, pack,
};
use crate::protocol::ErrorCode;
use crate::protocol::batch::Batch;
use crate::runtime::{ReplyTo, Signal, breathe, now, spawn, timeout, timeout_at, wall_ms};
use crate::storage::LogKey;

/// Storage tells nobody when it finds damage, so a host on which calls wait looks this often.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a failed load doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

pub(super) struct GroupHost {
    replica: Rc<Replica>,
    store: Rc<Store>,
    leader_epoch: i32,
    commit_patience: Duration,
    /// Or the error that calls get instead.
    coordinator: RefCell<Result<GroupCoordinator, ErrorCode>>,
    /// Set for good once it is unloaded, or a commit has failed.
    is_over: Cell<bool>,
    held_bytes: Cell<usize>,
    /// Calls that the coordinator has yet to answer.
    tickets: RefCell<Slab<ReplyTo<Reply>>>,
    /// The replies of each step that is not yet committed.
    uncommitted: RefCell<Slab<Vec<(ReplyTo<Reply>, Reply)>>>,
    /// When the host's task will next tick, unless `hurried` is notified.
    alarm: Cell<Option<Instant>>,
    hurried: Signal,
}

fn info(topic: &Topic) -> TopicInfo<'_> {
    TopicInfo {
        name: &topic.name,
        id: topic.id,
        partitions: topic.partitions.len() as i32,
    }
}

impl Catalog for Image {
    fn topic_by_name(&self, name: &str) -> Option<TopicInfo<'_>> {
        self.topic(name).map(|topic| info(topic))
    }

    fn topic_by_id(&self, id: Uuid) -> Option<TopicInfo<'_>> {
        self.topic_by_id(id).map(|topic| info(topic))
    }

    fn topics(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_> {
        Box::new(self.topics().map(|topic| info(topic)))
    }

    fn group_settings(&self, group_id: &str) -> GroupSettings {
        self.group_settings(group_id)
    }
}

impl GroupHost {
    fn new(replica: Rc<Replica>, store: Rc<Store>, commit_patience: Duration) -> Self {
        Self {
            commit_patience,
            leader_epoch: replica.leader_epoch(),
            replica,
            store,
            coordinator: RefCell::new(Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)),
            is_over: Cell::new(false),
            held_bytes: Cell::new(0),
            tickets: RefCell::default(),
            uncommitted: RefCell::default(),
            alarm: Cell::new(None),
            hurried: Signal::default(),
        }
    }

    fn wants_earlier_alarm(&self) -> bool {
        self.next_alarm()
            .is_some_and(|next| self.alarm.get().is_none_or(|alarm| next < alarm))
    }

    fn next_alarm(&self) -> Option<Instant> {
        let deadline = self.coordinator.borrow().as_ref().ok()?.next_deadline();
        let is_awaited = !self.tickets.borrow().is_empty() || !self.uncommitted.borrow().is_empty();
        let check = is_awaited.then(|| now() + HEALTH_INTERVAL);
        deadline.into_iter().chain(check).min()
    }

    /// Waits until the log is committed to its end. False if it may never be, or the host is over.
    async fn until_committed(self: &Rc<Self>) -> bool {
        let outcome = Rc::new(Cell::new(None));
        let (host, told) = (self.clone(), outcome.clone());
        self.replica.when_committed(None, move |committed| {
            told.set(Some(committed.is_ok()));
            host.hurried.notify();
        });
        let settled = || self.is_over.get().then_some(false).or(outcome.get());
        self.hurried.until_some(settled).await
    }

    /// Also returns what must be appended first, if the log ends in the middle of a step.
    async fn replay(self: &Rc<Self>) -> Result<(GroupCoordinator, Vec<Batch>), Box<dyn Error>> {
        if !self.until_committed().await {
            return Err("the end of its log was not committed".into());
        }
        let mut coordinator = GroupCoordinator::new(fastrand::u64(..));
        let mut apply = |key: &[u8], value: Option<&[u8]>| -> Result<(), Box<dyn Error>> {
            Ok(coordinator.replay(key, value)?)
        };
        let (log, mut unpacker) = (&self.replica.log, Unpacker::default());
        let visit = |batch: &Batch, _| {
            if self.is_over.get() {
                return Some("it was unloaded".into());
            }
            let error = unpacker.unpack(batch, &mut apply).err()?;
            Some(format!("at offset {}: {error}", batch.header.base_offset))
        };
        if let Some(problem) = self.store.scan(log, 0, log.end_offset(), visit).await? {
            return Err(problem.into());
        }
        let remainder = unpacker.remainder(wall_ms())?;
        for batch in &remainder {
            unpacker.unpack(batch, &mut apply)?;
        }
        Ok((coordinator, remainder))
    }

    /// Appends the batches, and sends the replies once those and all before them are committed.
    fn commit(self: &Rc<Self>, batches: Vec<Batch>, replies: Vec<(ReplyTo<Reply>, Reply)>) {
        if batches.is_empty() && replies.is_empty() {
            return;
        }
        let now_ms = wall_ms();
        for mut batch in batches {
            self.replica.append(&self.store, &mut batch, now_ms);
        }
        let (host, place) = (self.clone(), self.uncommitted.borrow_mut().insert(replies));
        self.replica
            .when_committed(Some(now() + self.commit_patience), move |committed| {
                if committed.is_err() {
                    host.is_over.set(true);
                    host.hurried.notify();
                } else if !host.is_over.get() {
                    let replies = host.uncommitted.borrow_mut().remove(place);
                    for (asker, reply) in replies {
                        asker.send(reply);
                    }
                }
            });
    }

    fn carry_out(self: &Rc<Self>, Effects { records, replies }: Effects<Reply>) {
        let redeem = |(ticket, reply)| (self.tickets.borrow_mut().remove(ticket as usize), reply);
        let replies = replies.into_iter().map(redeem).collect();
        self.commit(pack(records, wall_ms()), replies);
    }
}

impl Shard {
    pub(super) fn call_coordinator(
        self: &Rc<Self>,
        partition: i32,
        call: Call,
        asker: ReplyTo<Reply>,
    ) {
        let ready = self.review_host(partition).and_then(|host| {
            host.coordinator.borrow().as_ref().map_err(|code| *code)?;
            let can_write = || {
                host.store.spare_bytes_with_reserve() >= 0
                    && host.replica.partition.borrow().can_commit()
            };
            if call.needs_disk_space() && !can_write() {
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
            Err(code) => asker.send(call.refuse(code)),
        }
    }

    /// Call after the topics of the image have changed, and the replicas have followed.
    pub(super) fn update_coordinators(self: &Rc<Self>, topics_were_deleted: bool) {
        let image = self.image();
        let count = image
            .topic(GROUPS_TOPIC)
            .map_or(0, |it| it.partitions.len());
        // Hosts outlive the topic's partitions if it has been deleted.
        let hosted = self
            .group_hosts
            .borrow()
            .keys()
            .max()
            .map_or(0, |last| last + 1);
        for partition in 0..hosted.max(count as i32) {
            if let Ok(host) = self.review_host(partition) {
                self.drive(&host, |coordinator, context| {
                    if topics_were_deleted {
                        coordinator.topics_deleted(context)
                    } else {
                        coordinator.topics_changed()
                    }
                    Effects::default()
                });
            }
        }
    }

    /// For a replica that has changed its role with no change to the image.
    pub(super) fn review_coordinator_of(self: &Rc<Self>, replica: &Replica) {
        let key = replica.log.key();
        if self
            .image()
            .topic(GROUPS_TOPIC)
            .is_some_and(|topic| topic.id == key.topic_id)
        {
            // An error means that there is to be none.
            let _ = self.review_host(key.partition);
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

    fn is_current(&self, host: &GroupHost) -> bool {
        !host.is_over.get()
            && host.replica.leader_epoch() == host.leader_epoch
            && self.check_leading(&host.replica).is_ok()
    }

    /// Unloads the partition's host if its time is up, and starts one if there should be one.
    fn review_host(self: &Rc<Self>, partition: i32) -> Result<Rc<GroupHost>, ErrorCode> {
        let host = self.group_hosts.borrow().get(&partition).cloned();
        match host {
            Some(host) if self.is_current(&host) => return Ok(host),
            Some(_) => self.unload(partition),
            None => {}
        }
        let store = self.store.clone();
        let store = store.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
        let replica = self.image().topic(GROUPS_TOPIC).and_then(|topic| {
            let key = LogKey {
                topic_id: topic.id,
                partition,
            };
            self.replicas.borrow().get(&key).cloned()
        });
        let replica = replica.ok_or(ErrorCode::NOT_COORDINATOR)?;
        self.check_leading(&replica)?;
        let patience =
            Duration::from_millis(self.image().settings.offsets_commit_timeout_ms as u64);
        let host = Rc::new(GroupHost::new(replica, store, patience));
        self.group_hosts
            .borrow_mut()
            .insert(partition, host.clone());
        spawn(self.clone().run_host(partition, host.clone()));
        Ok(host)
    }

    async fn run_host(self: Rc<Self>, partition: i32, host: Rc<GroupHost>) {
        self.load(partition, &host).await;
        while self.is_current(&host) {
            self.drive(&host, GroupCoordinator::tick);
            breathe().await;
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
        let _ = self.review_host(partition);
    }

    /// Tries until it succeeds, or the host's time is up.
    async fn load(&self, partition: i32, host: &Rc<GroupHost>) {
        let mut pause = FIRST_RETRY;
        while self.is_current(host) {
            match host.replay().await {
                _ if !self.is_current(host) => return,
                Ok((mut coordinator, remainder)) => {
                    host.commit(remainder, Vec::new());
                    self.with_context(|context| coordinator.loaded(context));
                    self.weigh(host, coordinator.held_bytes());
                    *host.coordinator.borrow_mut() = Ok(coordinator);
                    return;
                }
                Err(problem) => tracing::error!(
                    partition,
                    %problem,
                    "cannot load a partition of {GROUPS_TOPIC}; its groups are unavailable"
                ),
            }
            *host.coordinator.borrow_mut() = Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
            timeout(pause, host.hurried.until(|| host.is_over.get())).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    fn unload(&self, partition: i32) {
        const ERROR: ErrorCode = ErrorCode::NOT_COORDINATOR;
        let Some(host) = self.group_hosts.borrow_mut().remove(&partition) else {
            return;
        };
        host.is_over.set(true);
        if let Ok(coordinator) = host.coordinator.replace(Err(ERROR)) {
            let mut tickets = host.tickets.take();
            for (ticket, reply) in self.with_context(|context| coordinator.unload(ERROR, context)) {
                tickets.remove(ticket as usize).send(reply);
            }
        }
        for (asker, mut reply) in host.uncommitted.take().drain().flatten() {
            reply.fail(ERROR);
            asker.send(reply);
        }
        self.weigh(&host, 0);
        host.hurried.notify();
    }

    fn with_context<T>(&self, work: impl FnOnce(&Context) -> T) -> T {
        let image = self.image();
        let spare_bytes = self
            .node
            .memory
            .groups()
            .saturating_sub(self.group_bytes.get());
        work(&Context {
            now: now(),
            wall_ms: wall_ms(),
            settings: &image.settings,
            catalog: &*image,
            spare_bytes,
        })
    }

    /// Does nothing unless the coordinator is loaded.
    fn drive(
        &self,
        host: &Rc<GroupHost>,
        step: impl FnOnce(&mut GroupCoordinator, &Context) -> Effects<Reply>,
    ) {
        if let Ok(coordinator) = &mut *host.coordinator.borrow_mut() {
            host.carry_out(self.with_context(|context| step(coordinator, context)));
            self.weigh(host, coordinator.held_bytes());
        }
        if host.wants_earlier_alarm() {
            host.hurried.notify();
        }
    }

    fn weigh(&self, host: &GroupHost, bytes: usize) {
        self.group_bytes
            .update(|total| total + bytes - host.held_bytes.replace(bytes));
    }

    pub(super) fn stop_coordinators(&self) {
        let partitions: Vec<i32> = self.group_hosts.borrow().keys().copied().collect();
        partitions
            .into_iter()
            .for_each(|partition| self.unload(partition));
    }

    pub(super) fn group_count(&self) -> usize {
        self.group_hosts
            .borrow()
            .values()
            .map(|host| {
                host.coordinator
                    .borrow()
                    .as_ref()
                    .map_or(0, GroupCoordinator::group_count)
            })
            .sum()
    }
}
