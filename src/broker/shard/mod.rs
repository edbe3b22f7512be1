//! One core's share of the broker: its replicas, their store, and the coordinators that they host.
//!
//! Only the shard's own thread touches any of it. Other threads send a [`Message`].

mod append;
mod cleaner;
mod clock;
mod coordinators;
mod diagnosis;
mod expiry;
mod health;
mod hosting;
mod markers;
mod memory;
mod message;
mod node;
mod queries;
pub mod queues;
mod receipt;
mod relay;
mod replica;
mod replication;
mod traffic;
mod waiters;
mod watch;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use diagnosis::{diagnose, readiness_problems};
pub use health::{Connectivity, ShardHealth};
pub use memory::{MIN_SHARD_BYTES, MemoryPlan, Pools, SMALL_FRAME_BYTES};
pub use message::*;
pub use node::Node;
pub use replication::{give_up_store, log_end};
pub use traffic::TrafficReport;

use crate::controller::{ControllerRequest, ControllerResponse};
use crate::partition::Refusals;
use coordinators::Hosts;
use relay::Relay;
use replica::Replica;
use replication::Replication;
use ringlane_common::metrics::Metrics;
use ringlane_coordinator::GroupCoordinator;
use ringlane_coordinator::transaction::TransactionCoordinator;
use ringlane_metadata::{ClockCheck, Image, Topic};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{
    Awaited, Inbox, ReplyTo, Signal, load, reply_channel, spawn, spawn_background, timeout, wall_ms,
};
use ringlane_schema::peer::Lane;
use ringlane_storage as storage;
use ringlane_storage::ProducerState;
use watch::Watch;

pub type Store = storage::Store<ProducerState>;
type Log = storage::Log<ProducerState>;

/// Where requests for a partition go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub key: TopicIdPartition,
    pub shard: usize,
}

pub struct Shard {
    pub index: usize,
    pub node: Arc<Node>,
    pub pools: Pools,
    pub metrics: RefCell<Metrics>,
    pub traffic: RefCell<traffic::Traffic>,
    /// Those of its connections, by the names in their requests, and those of its replicas, by key.
    pub refusals: RefCell<Refusals>,
    inbox: Inbox<Message>,
    image: RefCell<Arc<Image>>,
    image_changed: Signal,
    /// `None` if its journal or checkpoint is damaged, which takes all its replicas offline.
    store: Option<Rc<Store>>,
    replicas: RefCell<FxHashMap<TopicIdPartition, Rc<Replica>>>,
    replication: Replication,
    relay: Relay,
    queues: queues::Queues,
    /// Appends that wait for room in the store, oldest first.
    backlog: RefCell<VecDeque<Append>>,
    watches: RefCell<FxHashMap<WatchId, Rc<Watch>>>,
    groups: Hosts<GroupCoordinator>,
    transactions: Hosts<TransactionCoordinator>,
    producers: expiry::ProducerPool,
    disk_room: RefCell<health::DiskRoom>,
    connectivity: RefCell<Connectivity>,
    connectivity_changed: Signal,
    is_draining: Cell<bool>,
    is_stopping: Cell<bool>,
}

impl Shard {
    /// `image` must be no older than any that the store's logs were made from.
    pub fn start(
        index: usize,
        node: Arc<Node>,
        inbox: Inbox<Message>,
        store: Option<Rc<Store>>,
        image: Arc<Image>,
    ) -> Rc<Self> {
        let shard = Rc::new(Self {
            index,
            pools: Pools::new(node.memory),
            node,
            metrics: RefCell::default(),
            traffic: RefCell::default(),
            refusals: RefCell::default(),
            inbox,
            image: RefCell::new(image),
            image_changed: Signal::default(),
            store,
            replicas: RefCell::default(),
            backlog: RefCell::default(),
            watches: RefCell::default(),
            groups: Hosts::default(),
            transactions: Hosts::default(),
            producers: Default::default(),
            disk_room: RefCell::default(),
            connectivity: RefCell::default(),
            connectivity_changed: Signal::default(),
            replication: Replication::default(),
            relay: Relay::default(),
            queues: queues::Queues::default(),
            is_draining: Cell::new(false),
            is_stopping: Cell::new(false),
        });
        if let Some(store) = &shard.store {
            shard.adopt_logs(store);
            spawn(shard.clone().announce_flushes(store.clone()));
            spawn(shard.clone().expire_producers());
            spawn(shard.clone().review_forever());
            spawn(shard.clone().propose_forever());
            spawn(shard.clone().rouse_queues_forever());
            spawn(shard.clone().date_logs_forever(store.clone()));
            spawn(shard.clone().remove_orphans(store.clone()));
            spawn_background(shard.clone().repair_forever(store.clone()));
            shard.start_cleaner(store);
        } else {
            spawn(shard.clone().report_lost_store_forever());
        }
        if index == 0 {
            spawn(shard.clone().report_clock_forever());
        }
        spawn(shard.clone().receive());
        shard
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    pub async fn until_image(&self, index: u64) {
        self.image_changed
            .until(|| self.image.borrow().index >= index)
            .await;
    }

    /// Returns once this shard's image shows the controller request's effect.
    pub async fn request(
        &self,
        request: ControllerRequest,
        patience: Duration,
    ) -> Result<ControllerResponse, ApiError> {
        let answer = self
            .node
            .controller
            .ask(request, patience)
            .await
            .ok_or_else(ApiError::unanswered)?;
        timeout(patience, self.until_image(answer.index))
            .await
            .ok_or_else(ApiError::unanswered)?;
        match answer.response {
            ControllerResponse::ErrorResponse(refusal) => {
                Err(ApiError::new(ErrorCode(refusal.code), refusal.message))
            }
            response => Ok(response),
        }
    }

    /// Handles the messages that have arrived. After it, the image shows every change that any
    /// client has been told of.
    pub fn catch_up(self: &Rc<Self>) {
        // The bound keeps a stream of messages from holding the thread.
        std::iter::from_fn(|| self.inbox.try_next())
            .take(1024)
            .for_each(|message| self.handle(message));
    }

    /// A message to this shard is handled before the call returns.
    pub fn send(self: &Rc<Self>, shard: usize, message: Message) {
        if shard == self.index {
            self.handle(message)
        } else {
            self.node.shards[shard].send(message)
        }
    }

    pub fn ask<T: Send + 'static>(
        self: &Rc<Self>,
        shard: usize,
        message: impl FnOnce(ReplyTo<T>) -> Message,
    ) -> Awaited<T> {
        let (reply, awaited) = reply_channel();
        self.send(shard, message(reply));
        awaited
    }

    /// The way to this node's replica of a partition.
    pub fn route(&self, topic: &Topic, partition: i32) -> Result<Route, ErrorCode> {
        let placed = topic
            .partition(partition)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let shard = self
            .node
            .shard_of(placed)
            .ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)?;
        Ok(Route {
            key: placed.key(),
            shard,
        })
    }

    /// What may still be added to the disk before produces are refused.
    pub fn spare_disk_bytes(&self) -> u64 {
        self.store
            .as_ref()
            .map_or(0, |store| store.spare_bytes().max(0) as u64)
    }

    /// As [`Self::holding`], if it leads.
    fn serving(&self, key: TopicIdPartition) -> Result<(Rc<Replica>, &Rc<Store>), ErrorCode> {
        self.holding(key).and_then(|held| {
            held.0
                .leads()
                .then_some(held)
                .ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        })
    }

    /// The replica, if it is fit to serve, and its store.
    fn holding(&self, key: TopicIdPartition) -> Result<(Rc<Replica>, &Rc<Store>), ErrorCode> {
        let store = self.store.as_ref().ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
        match self.replicas.borrow().get(&key) {
            Some(_) if self.is_stopping.get() => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            Some(replica) => replica.check_online().map(|()| (replica.clone(), store)),
            None if self.image.borrow().topic_by_id(key.topic_id).is_none() => {
                Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
            }
            None => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        }
    }

    /// For logs. A topic that has been deleted goes by its id.
    fn topic_name(&self, key: TopicIdPartition) -> String {
        let image = self.image.borrow();
        let topic = image.topic_by_id(key.topic_id);
        topic.map_or_else(|| key.topic_id.to_string(), |it| it.name.to_string())
    }

    fn all_replicas(&self) -> Vec<Rc<Replica>> {
        self.replicas.borrow().values().cloned().collect()
    }

    async fn receive(self: Rc<Self>) {
        while let Some(message) = self.inbox.next().await {
            self.handle(message);
        }
    }

    fn handle(self: &Rc<Self>, message: Message) {
        match message {
            Message::Image(update) => self.take_image(update),
            Message::Append(append) => self.accept(append),
            Message::Poll(poll) => self.poll(poll),
            Message::Unwatch(id) => self.unwatch(id),
            Message::Query(queries, reply) => spawn(self.clone().answer_queries(queries, reply)),
            Message::Group(partition, call, reply) => {
                self.call_coordinator::<GroupCoordinator>(partition, *call, reply)
            }
            Message::Transaction(partition, call, reply) => {
                self.call_coordinator::<TransactionCoordinator>(partition, *call, reply)
            }
            Message::Mark(marks) => self.mark_all(marks),
            Message::Queue(message) => self.handle_queue_message(message),
            Message::Call(node, frame, reply) => self.relay_to(node, frame, reply),
            Message::DiskUsage(reply) => {
                if let Some(usage) = self.disk_usage() {
                    reply.send(usage)
                }
            }
            Message::Metrics(reply) => reply.send(self.measure()),
            Message::Traffic(reply) => reply.send(self.report_traffic()),
            Message::Damaged(reply) => reply.send(self.damaged_replicas()),
            Message::Caller(caller) if caller.hello.lane == Lane::Calls => {
                spawn(self.clone().answer_calls(caller))
            }
            Message::Caller(caller) if caller.hello.lane == Lane::Repair => {
                spawn(self.clone().serve_ranges(caller))
            }
            Message::Caller(caller) => spawn(self.clone().feed(caller)),
            Message::Ping(reply) => reply.send(self.health()),
            Message::Connectivity(connectivity) => self.set_connectivity(connectivity),
            #[cfg(test)]
            Message::Run(task) => task(self),
            Message::Drain(reply) => spawn(self.clone().drain(reply)),
            Message::Stop(reply) => {
                self.is_stopping.set(true);
                self.stop_coordinators();
                let store = self.store.clone();
                spawn(async move {
                    if let Some(store) = store {
                        store.close().await;
                    }
                    reply.send(());
                });
            }
        }
    }

    fn measure(&self) -> Metrics {
        let (stats, load, pools) = (
            self.store
                .as_ref()
                .map(|store| store.stats())
                .unwrap_or_default(),
            load(),
            &self.pools,
        );
        let replicas = self.replicas.borrow();
        let offline_partitions = self.damaged_replicas().len();
        let partitions = match self.store {
            Some(_) => replicas.len(),
            None => offline_partitions,
        };
        let memory = [
            ("cache", stats.cache_bytes as usize),
            ("frames", pools.heads.used() + pools.frames.used()),
            ("requests", pools.requests.used() + pools.inquiries.used()),
            ("relayed", pools.relayed.used()),
            ("fetches", pools.fetches.used()),
            ("sessions", pools.sessions.used()),
            ("queues", pools.queues.used()),
            ("producers", self.producers.used()),
            ("groups", self.groups.bytes()),
            ("transactions", self.transactions.bytes()),
        ];
        let led = || {
            replicas
                .values()
                .filter(|replica| replica.leads())
                .map(|replica| replica.partition.borrow())
        };
        let mut metrics = Metrics {
            leaders: led().count() as u64,
            under_replicated_partitions: led()
                .filter(|partition| partition.isr.len() < partition.replication_factor())
                .count() as u64,
            under_min_in_sync_partitions: led().filter(|partition| !partition.has_min_isr()).count()
                as u64,
            partitions: partitions as u64,
            offline_partitions: offline_partitions as u64,
            groups: self.groups.total(GroupCoordinator::group_count) as u64,
            transactional_ids: self.transactions.total(TransactionCoordinator::id_count) as u64,
            open_transactions: (replicas.values().filter(|replica| replica.leads()))
                .map(|replica| replica.log.state().transactions().open_count() as u64)
                .sum(),
            producers: replicas
                .values()
                .map(|replica| replica.log.state().count() as u64)
                .sum(),
            stored_bytes: replicas
                .values()
                .map(|replica| replica.log.size_bytes())
                .sum(),
            unwritten_bytes: stats.unwritten_bytes,
            disk_spare_bytes: self.spare_disk_bytes(),
            journal_commits: stats.commits,
            flush_seconds: stats.flushes,
            journal_written_bytes: stats.journal_bytes,
            segment_written_bytes: stats.segment_bytes,
            segment_read_bytes: stats.read_bytes,
            checkpoints: stats.checkpoints,
            open_files: stats.open_files,
            scrubbed_bytes: stats.scrubbed_bytes,
            scrub_age_seconds: (stats.scrub_finished_ms)
                .map_or(0, |at| wall_ms().saturating_sub(at).max(0) as u64 / 1000),
            expiry_suspended: (self.time().check != ClockCheck::Passed).into(),
            cluster_version: self.image().version().number().into(),
            memory_bytes: memory
                .into_iter()
                .map(|(pool, bytes)| (pool, bytes as u64))
                .collect(),
            busy_seconds: load.busy,
            stalls: load.stalls,
            ..self.metrics.borrow().clone()
        };
        self.measure_queues(&mut metrics);
        metrics
    }
}
