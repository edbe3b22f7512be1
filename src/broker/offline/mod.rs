//! The work of `ringlane inspect` and `ringlane repair`, on a stopped node's data directory.
//!
//! `inspect` finds the damage, `plan` decides what a repair would lose, and `repair` carries the plan out. Only
//! `repair` and `refound` write, and they keep the damaged files and the old metadata log under `set-aside/`.

mod fencing;
mod files;
mod inspect;
mod markers;
mod metadata;
mod plan;
mod refound;
mod repair;

use std::fs::{File, TryLockError};
use std::path::Path;

pub use inspect::{Damage, InspectReport, PartitionSummary};
use metadata::Metadata;
pub use plan::{Loss, RepairPlan, ResolvedTxn, TxnOutcome};
pub use refound::{RefoundPlan, RefoundedPartition};
use ringlane_metadata::{Image, Partition};
use ringlane_protocol::TopicIdPartition;
use ringlane_storage::{DataDir, Limits, Manifest, RollConfig, StoreLocation};

use crate::node::take_lock;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A stopped node's data directory. It holds the directory's lock, so no broker can start meanwhile.
pub struct StoppedNode {
    directory: DataDir,
    lock: File,
    manifest: Manifest,
    image: Image,
    /// The term and the index of the metadata log's last entry.
    position: (u64, u64),
    /// Damage to the manifest or the metadata log. The fields above then hold what a repair would restore.
    metadata_damage: Vec<Damage>,
    /// False with `--no-peers`: the replicas that the metadata places on other nodes are gone.
    pub has_peers: bool,
}

fn store_limits() -> Limits {
    Limits::new(64 << 20, 64)
}

impl StoppedNode {
    pub async fn open(path: &Path) -> Result<Self, Failure> {
        let (directory, shown) = (DataDir(path.to_owned()), path.display());
        let unusable = |error| format!("cannot use {shown} as a data directory: {error}");
        // A backup may lack the lock file, and `inspect` must create nothing, so the directory itself is
        // locked then.
        let lock = File::open(directory.lock())
            .or_else(|_| File::open(path))
            .map_err(unusable)?;
        match take_lock(&lock).await {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(format!("{shown} is locked: stop the broker that is using it").into());
            }
            Err(TryLockError::Error(error)) => return Err(unusable(error).into()),
        }
        let Metadata {
            manifest,
            image,
            position,
            damage,
        } = Metadata::read(&directory).await?;
        Ok(Self {
            directory,
            lock,
            manifest,
            image,
            position,
            metadata_damage: damage,
            has_peers: true,
        })
    }

    pub fn has_topic(&self, name: &str) -> bool {
        self.image.topic(name).is_some()
    }

    pub fn has_replica(&self, topic: &str, partition: i32) -> bool {
        let found = self
            .image
            .topic(topic)
            .and_then(|it| it.partition(partition));
        found.is_some_and(|it| it.slot_on(self.manifest.node_id).is_some())
    }

    fn location(&self, shard: u32) -> StoreLocation {
        self.directory.store(&self.manifest, shard)
    }

    /// The partition in the metadata, with its topic's name.
    fn find_partition(&self, key: TopicIdPartition) -> Option<(&str, &Partition)> {
        let topic = self.image.topic_by_id(key.topic_id)?;
        Some((&topic.name, topic.partition(key.partition)?))
    }

    /// This node's replicas on one shard, each with its topic's name and its slot.
    fn replicas_of(&self, shard: u32) -> impl Iterator<Item = (&str, &Partition, u32)> {
        let (location, node) = (self.location(shard), self.manifest.node_id);
        let all = self
            .image
            .topics()
            .flat_map(|topic| topic.partitions.iter().map(|it| (&*topic.name, &**it)));
        all.filter_map(move |(name, it)| {
            Some((
                name,
                it,
                it.slot_on(node).filter(|slot| location.holds(*slot))?,
            ))
        })
    }

    fn roll_config(&self, topic: &str) -> RollConfig {
        let settings = &self.image.topic(topic).expect("it is listed").settings;
        RollConfig {
            segment_bytes: settings.segment_bytes as u64,
            segment_ms: settings.segment_ms,
        }
    }

    /// Whether another node is in the partition's ISR or ELR, and so holds every committed record.
    fn has_copy_elsewhere(&self, partition: &Partition) -> bool {
        self.has_peers && partition.has_candidate_besides(self.manifest.node_id)
    }
}
