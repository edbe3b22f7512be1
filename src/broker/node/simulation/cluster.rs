//! Simulated machines, and the production node that runs on each.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::client::Client;
use super::network::Net;
use super::rot::Rot;
use super::{clocks, sickness};
use crate::node::Failure;
use crate::node::lifecycle::{Lifecycle, NodeConfig};
use crate::node::platform::{Platform, ThreadMain};
use crate::node::resources::Resources;
use crate::peer::Network;
use crate::shard::{MemoryPlan, Message, Shard};
use ringlane_metadata::Endpoint;
use ringlane_protocol::messages::*;
use ringlane_runtime::sim::{self, Process, SimDisk};
use ringlane_runtime::{Disk, Sender, inbox, now, sleep, spawn};
use ringlane_storage::{DataDir, Limits};

type Settings = &'static [(&'static str, &'static str)];

pub const VOTERS: i32 = 3;
/// Small and short, so that logs roll, are compacted and fall out of the cache.
const SETTINGS: Settings = &[
    ("log.retention.check.interval.ms", "1000"),
    ("producer.id.expiration.check.interval.ms", "1000"),
    ("offsets.retention.check.interval.ms", "3000"),
    ("log.message.timestamp.after.max.ms", "9223372036854775807"),
    ("log.scrubber.interval.ms", "20000"),
    ("log.segment.bytes", "20000"),
    ("offsets.topic.segment.bytes", "2000"),
    ("offsets.topic.num.partitions", "2"),
    ("log.cleaner.backoff.ms", "1000"),
    ("log.cleaner.delete.retention.ms", "1000"),
    ("group.share.min.record.lock.duration.ms", "1000"),
    ("replica.lag.time.max.ms", "2000"),
    ("leader.imbalance.check.interval.seconds", "7"),
];

thread_local! {
    /// A platform must be able to cross threads, and a simulated disk cannot.
    static DISKS: RefCell<BTreeMap<i32, SimDisk>> = RefCell::default();
}

struct Machine(i32, Net);

impl Platform for Machine {
    fn start_thread(&self, _: String, _: Option<usize>, main: ThreadMain) -> Result<(), Failure> {
        spawn(main());
        Ok(())
    }

    fn disk(&self) -> io::Result<Rc<dyn Disk>> {
        Ok(Rc::new(DISKS.with_borrow(|disks| disks[&self.0].clone())))
    }

    fn network(&self) -> Arc<dyn Network> {
        self.1.seen_from(self.0)
    }
}

pub struct Node {
    pub id: i32,
    pub disk: RefCell<SimDisk>,
    pub shards: Cell<usize>,
    pub skew_ms: Cell<i64>,
    running: RefCell<Option<(Process, Sender<()>)>>,
    inboxes: RefCell<Vec<Sender<Message>>>,
    is_ready: Cell<bool>,
    has_ended: Cell<bool>,
}

pub struct Cluster {
    pub net: Net,
    pub id: OnceLock<String>,
    pub rot: RefCell<Rot>,
    /// Those that any clock has had.
    pub wrong_skews_ms: RefCell<BTreeSet<i64>>,
    shard_bytes: usize,
    /// In place of the usual ones.
    settings: Settings,
    nodes: Vec<Rc<Node>>,
}

/// Waits for something that must happen once faults have stopped.
pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = now() + Duration::from_secs(60);
    loop {
        if let Some(found) = attempt().await {
            return found;
        }
        assert!(now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(100)).await;
    }
}

impl Cluster {
    pub async fn found(size: i32) -> Rc<Self> {
        Self::found_with(size, &[]).await
    }

    pub async fn found_with(size: i32, settings: Settings) -> Rc<Self> {
        Self::found_as(size, 64 << 20, settings).await
    }

    pub async fn found_with_memory(size: i32, shard_bytes: usize) -> Rc<Self> {
        Self::found_as(size, shard_bytes, &[]).await
    }

    async fn found_as(size: i32, shard_bytes: usize, settings: Settings) -> Rc<Self> {
        let node = |id| Node {
            id,
            disk: RefCell::new(SimDisk::new(SimDisk::ENDLESS)),
            shards: Cell::new(fastrand::usize(1..=3)),
            skew_ms: Cell::new(clocks::good_skew_ms()),
            running: RefCell::default(),
            inboxes: RefCell::default(),
            is_ready: Cell::new(false),
            has_ended: Cell::new(false),
        };
        let cluster = Rc::new(Self {
            net: Net::default(),
            id: OnceLock::new(),
            rot: RefCell::default(),
            wrong_skews_ms: RefCell::default(),
            shard_bytes,
            settings,
            nodes: (1..=size).map(node).map(Rc::new).collect(),
        });
        // Founding must resume after a crash at any step.
        for _ in 0..fastrand::u8(..4) {
            cluster.nodes().for_each(|node| cluster.start(node));
            sleep(Duration::from_millis(fastrand::u64(..150))).await;
            cluster.cut_power(cluster.any());
        }
        cluster.heal().await;
        cluster
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Rc<Node>> {
        self.nodes.iter()
    }

    pub fn any(&self) -> &Rc<Node> {
        fastrand::choice(&self.nodes).unwrap()
    }

    /// Does nothing if it is running.
    pub fn start(self: &Rc<Self>, node: &Rc<Node>) {
        if node.has_ended.get() {
            self.kill(node);
        } else if node.running.borrow().is_some() {
            return;
        }
        tracing::info!(node = node.id, "SIM start");
        DISKS.with_borrow_mut(|disks| disks.insert(node.id, node.disk.borrow().clone()));
        let (shards, rack) = (node.shards.get(), node.id.to_string());
        let config = NodeConfig {
            directory: DataDir("/".into()),
            node_id: Some(node.id),
            listeners: Vec::new(),
            endpoints: vec![Endpoint {
                host: node.id.to_string(),
                port: 1,
            }],
            peer_address: node.id.to_string(),
            cluster_port: None,
            origin: None,
            first_user: None,
            voters: (1..=VOTERS)
                .map(|voter| (voter, voter.to_string()))
                .collect(),
            overrides: SETTINGS
                .iter()
                .chain(self.settings)
                .copied()
                .chain([("broker.rack", &*rack)])
                .collect(),
            resources: Resources {
                cpus: vec![None; shards],
                memory: MemoryPlan {
                    total: shards * self.shard_bytes,
                    shards,
                },
                store: Limits::new(256 << 10, 16),
                connections: 0,
            },
        };
        let (lifecycle, port) =
            Lifecycle::new(config, Arc::new(Machine(node.id, self.net.clone())));
        self.net.state().ports.insert(node.id, port);
        node.inboxes.replace(lifecycle.shards());
        let ((stop, stops), cluster, own) = (inbox(), self.clone(), node.clone());
        let process = sim::start_process(async move {
            let ended = lifecycle.run(stops, |image, _| {
                assert_eq!(
                    *image.cluster_id,
                    **cluster.id.get_or_init(|| image.cluster_id.to_string())
                );
                own.is_ready.set(true);
            });
            // Its former self stays unfenced for as long as controllers keep changing.
            let excuses = ["already in use", sim::INJECTED, "no storage space"];
            if let Err(failure) = ended.await {
                assert!(
                    excuses.iter().any(|it| failure.to_string().contains(it)),
                    "node {}: {failure}",
                    own.id
                );
            }
            own.has_ended.set(true);
        });
        sim::set_clock_skew(process, node.skew_ms.get());
        node.running.replace(Some((process, stop)));
    }

    pub fn kill(&self, node: &Node) {
        if let Some((process, _)) = node.running.take() {
            tracing::info!(node = node.id, "SIM kill");
            sim::kill(process);
            node.inboxes.take();
            self.net.hang_up(node.id);
            node.disk.borrow().process_killed();
            node.disk.borrow().set_next_write_fails(false);
            node.disk.borrow().set_next_read_fails(false);
        }
        node.is_ready.set(false);
        node.has_ended.set(false);
    }

    pub fn cut_power(&self, node: &Node) {
        self.kill(node);
        node.disk.borrow().power_cut();
    }

    /// As SIGTERM does.
    pub async fn stop(&self, node: &Node) {
        let Some((process, stop)) = node.running.borrow().clone() else {
            return;
        };
        tracing::info!(node = node.id, "SIM stop");
        sim::resume(process);
        stop.send(());
        let asked = now();
        eventually("a node to stop", async || {
            (node.has_ended.get() || node.running.borrow().is_none()).then_some(())
        })
        .await;
        assert!(now() - asked < Duration::from_secs(10));
        self.kill(node);
    }

    pub fn set_paused(&self, node: &Node, is_paused: bool) {
        if let Some((process, _)) = *node.running.borrow() {
            if is_paused {
                sim::pause(process)
            } else {
                sim::resume(process)
            }
        }
    }

    /// The node must then exit, whatever it was writing.
    pub fn fail_next_write(self: &Rc<Self>, node: &Rc<Node>) {
        if let Some((process, _)) = *node.running.borrow() {
            let (cluster, own) = (self.clone(), node.clone());
            sim::allow_exit(process, move || cluster.kill(&own));
            node.disk.borrow().set_next_write_fails(true);
        }
    }

    /// Runs `act` on each shard of the node, once that has started.
    pub fn on_shards(&self, node: &Node, act: impl Fn(&Rc<Shard>) + Copy + Send + 'static) {
        for inbox in &*node.inboxes.borrow() {
            inbox.send(Message::Run(Box::new(act)));
        }
    }

    /// It outlasts the node's process.
    pub fn set_clock_skew(&self, node: &Node, skew_ms: i64) {
        tracing::info!(node = node.id, skew_ms, "SIM clock");
        node.skew_ms.set(skew_ms);
        if let Some((process, _)) = *node.running.borrow() {
            sim::set_clock_skew(process, skew_ms);
        }
    }

    /// Ends every fault, and waits until every node agrees that all are in sync and all voters vote.
    pub async fn heal(self: &Rc<Self>) {
        tracing::info!("SIM heal");
        self.net.repair();
        sickness::cure_disks(self);
        clocks::set_all_right(self);
        for node in self.nodes() {
            self.set_paused(node, false);
            node.disk.borrow().set_next_write_fails(false);
        }
        let all_ready = async || {
            self.nodes().for_each(|node| self.start(node));
            self.nodes().all(|node| node.is_ready.get()).then_some(())
        };
        eventually("every node to be ready", all_ready).await;
        let client = &mut Client::new(self);
        eventually("every replica to be in sync", async || {
            self.check_health(client).await
        })
        .await;
    }

    async fn check_health(&self, client: &mut Client) -> Option<()> {
        let quorum = DescribeQuorumRequest {
            topics: vec![DescribeQuorumRequestTopic {
                topic_name: METADATA_TOPIC.into(),
                partitions: vec![Default::default()],
            }],
        };
        for node in self.nodes() {
            // It returns once the node's image is as new as the controller's.
            let described = client.call(node.id, &quorum).await?;
            (described.topics.first()?.partitions[0].current_voters.len() == VOTERS as usize)
                .then_some(())?;
            let metadata = client
                .call(
                    node.id,
                    &MetadataRequest {
                        topics: None,
                        ..Default::default()
                    },
                )
                .await?;
            let mut partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
            let is_whole = |partition: &MetadataResponsePartition| {
                partition.leader_id > 0
                    && (partition.isr_nodes.len(), partition.replica_nodes.len()) == (3, 3)
            };
            (metadata.brokers.len() == self.nodes.len() && partitions.all(is_whole))
                .then_some(())?;
        }
        Some(())
    }
}
