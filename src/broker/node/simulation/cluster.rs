//! Simulated machines, and the production node that runs on each.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringlane_common::config::{CredentialSource, RestoreSource, StoreUrl};
use ringlane_metadata::{Endpoint, Image};
use ringlane_protocol::NodeId;
use ringlane_protocol::messages::*;
use ringlane_remote::{Backend, S3Options, SimulatedStore};
use ringlane_runtime::sim::{self, Process, SimDisk};
use ringlane_runtime::{Disk, Sender, inbox, now, sleep, spawn};
use ringlane_storage::{DataDir, Limits};

use super::client::Client;
use super::corruption::Corruption;
use super::network::Net;
use super::{clocks, degradation};
use crate::node::Failure;
use crate::node::lifecycle::{Lifecycle, NodeConfig};
use crate::node::platform::{Platform, ThreadMain};
use crate::node::resources::Resources;
use crate::peer::Network;
use crate::remote::{ObjectStores, RemoteLimits};
use crate::shard::{MemoryPlan, Message, Shard};

type Settings = &'static [(&'static str, &'static str)];

pub const VOTERS: i32 = 3;
/// Small sizes and short intervals, so that logs roll, are compacted and fall out of the cache.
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
    ("remote.log.manager.task.interval.ms", "1000"),
    ("object.store.backup.interval.ms", "1500"),
    ("object.store.backup.grace.ms", "5000"),
];

/// So that a run has many objects, of several blocks, under catalogs of several levels.
pub const REMOTE_LIMITS: RemoteLimits = RemoteLimits {
    object_bytes: 6000,
    block_bytes: 1500,
    cache_bytes: 40_000,
    fanout: 3,
};
const OWN_URL: &str = "s3://own";
const SOURCE_URL: &str = "s3://source";

thread_local! {
    /// Each node's disk, by its cluster's number and its id. `Machine` cannot hold it, because a `Platform` is `Send` and a `SimDisk` is not.
    static DISKS: RefCell<BTreeMap<(u64, i32), SimDisk>> = RefCell::default();
}

struct Machine {
    cluster: u64,
    host: i32,
    net: Net,
}

impl Platform for Machine {
    fn start_thread(&self, _: String, _: Option<usize>, main: ThreadMain) -> Result<(), Failure> {
        spawn(main());
        Ok(())
    }

    fn disk(&self) -> io::Result<Rc<dyn Disk>> {
        Ok(Rc::new(DISKS.with_borrow(|disks| {
            disks[&(self.cluster, self.host)].clone()
        })))
    }

    fn network(&self) -> Arc<dyn Network> {
        self.net.seen_from(self.host)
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
    pub object_store: SimulatedStore,
    /// Whether new topics may get tiered storage that their workload has not asked for.
    pub tiers_at_random: Cell<bool>,
    /// The store and the point that it is restored from.
    source: Option<(SimulatedStore, Option<u64>)>,
    number: u64,
    pub corruption: RefCell<Corruption>,
    /// Every wrong skew that a clock has had, so that none is used twice.
    pub wrong_skews_ms: RefCell<BTreeSet<i64>>,
    shard_bytes: usize,
    /// Overrides of `SETTINGS`.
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
    pub async fn bootstrap(size: i32) -> Rc<Self> {
        Self::bootstrap_with(size, &[]).await
    }

    pub async fn bootstrap_with(size: i32, settings: Settings) -> Rc<Self> {
        Self::bootstrap_as(size, 64 << 20, settings, None).await
    }

    pub async fn bootstrap_with_memory(size: i32, shard_bytes: usize) -> Rc<Self> {
        Self::bootstrap_as(size, shard_bytes, &[], None).await
    }

    /// A new cluster, from a restore point or else the latest.
    pub async fn restore(size: i32, source: &SimulatedStore, point: Option<u64>) -> Rc<Self> {
        Self::bootstrap_as(size, 64 << 20, &[], Some((source.clone(), point))).await
    }

    pub async fn bootstrap_as(
        size: i32,
        shard_bytes: usize,
        settings: Settings,
        source: Option<(SimulatedStore, Option<u64>)>,
    ) -> Rc<Self> {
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
            object_store: SimulatedStore::default(),
            tiers_at_random: Cell::new(false),
            source,
            number: fastrand::u64(..),
            corruption: RefCell::default(),
            wrong_skews_ms: RefCell::default(),
            shard_bytes,
            settings,
            nodes: (1..=size).map(node).map(Rc::new).collect(),
        });
        // Bootstrapping must resume after a crash at any step.
        for _ in 0..fastrand::u8(..4) {
            cluster.nodes().for_each(|node| cluster.start(node));
            sleep(Duration::from_millis(fastrand::u64(
                ..if cluster.source.is_some() { 1500 } else { 150 },
            )))
            .await;
            cluster.cut_power(cluster.random_node());
        }
        cluster.heal().await;
        cluster
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Rc<Node>> {
        self.nodes.iter()
    }

    pub fn random_node(&self) -> &Rc<Node> {
        fastrand::choice(&self.nodes).unwrap()
    }

    fn object_stores(&self) -> ObjectStores {
        let (own, source) = (self.object_store.clone(), self.source.clone());
        let open = move |url: &StoreUrl| -> Result<Arc<dyn Backend>, String> {
            Ok(Arc::new(match url.to_string() == OWN_URL {
                true => own.clone(),
                false => source.clone().unwrap().0,
            }))
        };
        let options = S3Options {
            endpoint: None,
            region: None,
            credentials: CredentialSource::Environment,
        };
        ObjectStores::new(
            Some(&OWN_URL.parse().unwrap()),
            options,
            REMOTE_LIMITS,
            Box::new(open),
        )
        .unwrap()
    }

    /// Does nothing if the node is running.
    pub fn start(self: &Rc<Self>, node: &Rc<Node>) {
        if node.has_ended.get() {
            self.kill(node);
        } else if node.running.borrow().is_some() {
            return;
        }
        tracing::info!(node = node.id, "SIM start");
        DISKS.with_borrow_mut(|disks| {
            disks.insert((self.number, node.id), node.disk.borrow().clone())
        });
        let (shards, rack) = (node.shards.get(), node.id.to_string());
        let config = NodeConfig {
            directory: DataDir("/".into()),
            node_id: Some(NodeId(node.id)),
            listeners: Vec::new(),
            endpoints: vec![Endpoint {
                host: node.id.to_string(),
                port: 1,
            }],
            peer_address: node.id.to_string(),
            cluster_port: None,
            origin: None,
            first_user: None,
            object_stores: Arc::new(self.object_stores()),
            restore: (self.source.as_ref()).map(|&(_, point)| RestoreSource {
                url: SOURCE_URL.parse().unwrap(),
                point,
            }),
            voters: (1..=VOTERS)
                .map(|voter| (NodeId(voter), voter.to_string()))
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
                watches_resident_memory: false,
                store: Limits::new(128 << 10, 16),
                connections: 0,
            },
        };
        let (lifecycle, port) = Lifecycle::new(
            config,
            Arc::new(Machine {
                cluster: self.number,
                host: node.id,
                net: self.net.clone(),
            }),
        );
        self.net.state().ports.insert(node.id, port);
        node.inboxes.replace(lifecycle.shards());
        let ((stop, stops), cluster, own) = (inbox(), self.clone(), node.clone());
        let process = sim::start_process(async move {
            let ended = lifecycle.run(stops, |_, image, _| {
                assert_eq!(
                    *image.cluster_id,
                    **cluster.id.get_or_init(|| image.cluster_id.to_string())
                );
                own.is_ready.set(true);
            });
            // A start may fail with "already in use": the node's previous registration stays unfenced for as
            // long as the controller keeps changing.
            let expected_errors = ["already in use", sim::INJECTED, "no storage space"];
            if let Err(failure) = ended.await {
                assert!(
                    expected_errors
                        .iter()
                        .any(|it| failure.to_string().contains(it)),
                    "node {}: {failure}",
                    own.id
                );
            }
            own.has_ended.set(true);
        });
        sim::set_clock_skew(process, node.skew_ms.get());
        node.running.replace(Some((process, stop)));
        // The simulation has no thread for the registry, so the first shard stands in.
        let serve_registry = |shard: &Rc<Shard>| {
            ringlane_runtime::spawn(
                crate::registry::Service::start(shard.node.clone()).answer_forever(),
            );
        };
        node.inboxes.borrow()[0].send(Message::Run(Box::new(serve_registry)));
    }

    pub fn kill(&self, node: &Node) {
        if let Some((process, _)) = node.running.take() {
            tracing::info!(node = node.id, "SIM kill");
            sim::kill(process);
            node.inboxes.take();
            self.net.close_host(node.id);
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

    /// A controlled shutdown, as on SIGTERM.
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

    /// Fails the node's next disk write, after which the node may exit.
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

    /// The image of a running node.
    pub async fn image(&self, node: &Node) -> Option<Arc<Image>> {
        let (sender, image) = ringlane_runtime::reply_channel();
        node.inboxes
            .borrow()
            .first()?
            .send(Message::Run(Box::new(|shard| sender.send(shard.image()))));
        ringlane_runtime::timeout(Duration::from_secs(1), image).await?
    }

    /// The skew stays across restarts of the node.
    pub fn set_clock_skew(&self, node: &Node, skew_ms: i64) {
        tracing::info!(node = node.id, skew_ms, "SIM clock");
        node.skew_ms.set(skew_ms);
        if let Some((process, _)) = *node.running.borrow() {
            sim::set_clock_skew(process, skew_ms);
        }
    }

    /// Ends every fault, and waits until every node reports full ISRs and a full quorum.
    pub async fn heal(self: &Rc<Self>) {
        tracing::info!("SIM heal");
        self.net.heal();
        self.object_store.heal();
        degradation::heal_disks(self);
        clocks::correct_all(self);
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
            // DescribeQuorum returns only once the node's image is as new as the controller's.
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
            let is_fully_replicated = |partition: &MetadataResponsePartition| {
                partition.leader_id > 0
                    && (partition.isr_nodes.len(), partition.replica_nodes.len()) == (3, 3)
            };
            (metadata.brokers.len() == self.nodes.len() && partitions.all(is_fully_replicated))
                .then_some(())?;
        }
        Some(())
    }
}
