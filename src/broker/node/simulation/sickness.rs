//! Nodes that run but are sick, and the check that one of them never stops a partition for long.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::client::Client;
use super::cluster::{Cluster, Node};
use super::workload::{append_once, batch, create_topic};
use super::{records, try_seeds};
use ringlane_runtime::sim::{Hang, SimDisk};
use ringlane_runtime::{now, sleep, spawn};

const TOPIC: &str = "available";
const PARTITIONS: i32 = 6;
/// The longest that any partition may take no write, as in docs/guarantees.md.
const BOUND: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Sickness {
    /// Its writes queue up for a few megabytes a second.
    BusyDisk,
    SlowDisk {
        write_ms: u64,
    },
    HungDisk(Hang),
    FullDisk {
        free_bytes: u64,
    },
    /// Others cannot dial it.
    Unreachable,
    CannotDial,
    /// One other node cannot dial it.
    UnreachableFromOne,
    /// Nothing gets to it from other nodes, or nothing from it.
    Cut {
        is_inward: bool,
    },
    /// Nothing gets from it to one other node.
    CutToOne,
}

const ALL: [Sickness; 13] = [
    Sickness::BusyDisk,
    Sickness::SlowDisk { write_ms: 300 },
    Sickness::SlowDisk { write_ms: 5000 },
    Sickness::HungDisk(Hang::Writes),
    Sickness::HungDisk(Hang::Everything),
    // Either the broker sees it coming, or another program takes the last byte.
    Sickness::FullDisk {
        free_bytes: 9_000_000,
    },
    Sickness::FullDisk { free_bytes: 0 },
    Sickness::Unreachable,
    Sickness::CannotDial,
    Sickness::UnreachableFromOne,
    Sickness::Cut { is_inward: true },
    Sickness::Cut { is_inward: false },
    Sickness::CutToOne,
];

impl Sickness {
    pub fn any() -> Self {
        ALL[fastrand::usize(..ALL.len())]
    }

    pub fn strike(self, cluster: &Cluster, node: &Node) {
        tracing::info!(node = node.id, sickness = ?self, "SIM sick");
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

pub fn cure_disks(cluster: &Cluster) {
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
                    silence < BOUND,
                    "{context}: partition {partition} has taken no write for {silence:?}"
                );
            }
        }
    }
}

/// The lag limit is the default one, since a shorter one would hide a follower that holds writes up.
async fn one_sick_node(sicknesses: &[Sickness]) {
    let cluster = Cluster::found_with(3, &[("replica.lag.time.max.ms", "30000")]).await;
    let (history, writers) = (
        records::start(&cluster).await,
        Writers::start(&cluster).await,
    );
    for sickness in sicknesses {
        writers
            .require_writes_for(BOUND / 10, "before a fault")
            .await;
        let node = cluster.any();
        sickness.strike(&cluster, node);
        let context = format!("node {} has {sickness:?}", node.id);
        writers.require_writes_for(BOUND * 6 / 5, &context).await;
        cluster.heal().await;
    }
    writers.is_done.set(true);
    records::finish(&cluster, &history).await;
}

#[test]
fn every_partition_takes_writes_beside_a_sick_disk() {
    try_seeds(1, || one_sick_node(&ALL[..7]));
}

#[test]
fn every_partition_takes_writes_beside_a_node_that_is_partly_out_of_reach() {
    try_seeds(1, || one_sick_node(&ALL[7..]));
}
