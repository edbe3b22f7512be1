//! Partial failures of a running node's disk or network, and tests that one such node never stops a
//! partition's writes for long.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_runtime::sim::{Hang, SimDisk};
use ringlane_runtime::{now, sleep, spawn};

use super::client::Client;
use super::cluster::{Cluster, Node};
use super::workload::{append_once, batch, create_topic};
use super::{records, try_seeds};

const TOPIC: &str = "available";
const PARTITIONS: i32 = 6;
/// The longest that a partition may accept no write, as docs/guarantees.md states.
const MAX_UNAVAILABLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Degradation {
    /// The disk writes only a few megabytes a second.
    BusyDisk,
    SlowDisk {
        write_ms: u64,
    },
    HungDisk(Hang),
    FullDisk {
        free_bytes: u64,
    },
    /// Other nodes cannot dial the node.
    Unreachable,
    CannotDial,
    /// One other node cannot dial the node.
    UnreachableFromOne,
    /// A one-way partition between the node and all others.
    Cut {
        is_inward: bool,
    },
    /// A one-way partition from the node to one other.
    CutToOne,
}

const ALL: [Degradation; 13] = [
    Degradation::BusyDisk,
    Degradation::SlowDisk { write_ms: 300 },
    Degradation::SlowDisk { write_ms: 5000 },
    Degradation::HungDisk(Hang::Writes),
    Degradation::HungDisk(Hang::Everything),
    // The disk fills gradually, or at once as if another program had taken the space.
    Degradation::FullDisk {
        free_bytes: 9_000_000,
    },
    Degradation::FullDisk { free_bytes: 0 },
    Degradation::Unreachable,
    Degradation::CannotDial,
    Degradation::UnreachableFromOne,
    Degradation::Cut { is_inward: true },
    Degradation::Cut { is_inward: false },
    Degradation::CutToOne,
];

impl Degradation {
    pub fn random() -> Self {
        ALL[fastrand::usize(..ALL.len())]
    }

    pub fn inject(self, cluster: &Cluster, node: &Node) {
        tracing::info!(node = node.id, degradation = ?self, "SIM degrade");
        let (disk, own) = (node.disk.borrow(), node.id);
        let mut others: Vec<i32> = cluster.nodes().map(|it| it.id).collect();
        others.retain(|&other| other != own);
        fastrand::shuffle(&mut others);
        let inward = others.iter().map(|&other| (other, own));
        let outward = others.iter().map(|&other| (own, other));
        match self {
            Self::BusyDisk => disk.set_write_rate(Some(2 << 20)),
            Self::SlowDisk { write_ms } => disk.set_write_delay(Duration::from_millis(write_ms)),
            Self::HungDisk(hang) => disk.set_hang(hang),
            Self::FullDisk { free_bytes } => disk.set_capacity(disk.used_bytes() + free_bytes),
            Self::Unreachable => cluster.net.block_dials(inward),
            Self::CannotDial => cluster.net.block_dials(outward),
            Self::UnreachableFromOne => cluster.net.block_dials(inward.take(1)),
            Self::Cut { is_inward: true } => cluster.net.state().cuts.extend(inward),
            Self::Cut { is_inward: false } => cluster.net.state().cuts.extend(outward),
            Self::CutToOne => cluster.net.state().cuts.extend(outward.take(1)),
        }
    }
}

pub fn heal_disks(cluster: &Cluster) {
    for node in cluster.nodes() {
        let disk = node.disk.borrow();
        disk.set_capacity(SimDisk::ENDLESS);
        disk.set_write_rate(None);
        disk.set_write_delay(Duration::ZERO);
        disk.set_hang(Hang::Nothing);
    }
}

/// When each partition last acknowledged a write.
struct Writers {
    acknowledged_at: RefCell<Vec<Instant>>,
    is_done: Cell<bool>,
}

impl Writers {
    async fn start(cluster: &Rc<Cluster>) -> Rc<Self> {
        create_topic(&mut Client::new(cluster), TOPIC, PARTITIONS, &[]).await;
        let writers = Rc::new(Self {
            acknowledged_at: RefCell::new(vec![now(); PARTITIONS as usize]),
            is_done: Cell::new(false),
        });
        for partition in 0..PARTITIONS {
            let (mut client, writers) = (Client::new(cluster), writers.clone());
            spawn(async move {
                let mut producer = None;
                while !writers.is_done.get() {
                    let make = |producer| batch(&["write".into()], producer);
                    let at = append_once(&mut client, (TOPIC, partition), &mut producer, make);
                    if at.await.is_some() {
                        writers.acknowledged_at.borrow_mut()[partition as usize] = now();
                    }
                    sleep(Duration::from_millis(300)).await;
                }
            });
        }
        writers
    }

    async fn require_writes_for(&self, length: Duration, context: &str) {
        let end = now() + length;
        while now() < end {
            sleep(Duration::from_millis(100)).await;
            for (partition, &at) in self.acknowledged_at.borrow().iter().enumerate() {
                let silence = now() - at;
                assert!(
                    silence < MAX_UNAVAILABLE,
                    "{context}: partition {partition} has taken no write for {silence:?}"
                );
            }
        }
    }
}

/// `replica.lag.time.max.ms` is at its default, since a shorter one would hide a follower that holds writes
/// up.
async fn one_degraded_node(degradations: &[Degradation]) {
    let cluster = Cluster::bootstrap_with(3, &[("replica.lag.time.max.ms", "30000")]).await;
    let (history, writers) = (
        records::start(&cluster).await,
        Writers::start(&cluster).await,
    );
    for degradation in degradations {
        writers
            .require_writes_for(MAX_UNAVAILABLE / 10, "before a fault")
            .await;
        let node = cluster.random_node();
        degradation.inject(&cluster, node);
        let context = format!("node {} has {degradation:?}", node.id);
        writers
            .require_writes_for(MAX_UNAVAILABLE * 6 / 5, &context)
            .await;
        cluster.heal().await;
    }
    writers.is_done.set(true);
    records::finish(&cluster, &history).await;
}

#[test]
fn every_partition_accepts_writes_while_one_disk_is_degraded() {
    try_seeds(1, || one_degraded_node(&ALL[..7]));
}

#[test]
fn every_partition_accepts_writes_while_one_node_is_partly_unreachable() {
    try_seeds(1, || one_degraded_node(&ALL[7..]));
}
