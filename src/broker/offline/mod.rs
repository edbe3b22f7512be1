//! Work on a stopped node's data directory: verifying it, and repairing it.

mod fencing;
mod markers;
mod metadata;
mod refound;
mod repair;

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::ops::Range;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde::Serialize;

pub use refound::{Fate, RefoundPlan};
pub use repair::Plan;

use markers::{Ending, MarkerSearch};
use metadata::Metadata;

use crate::node::take_lock;
use crate::shard::Store;
use ringlane_metadata::{Image, Partition};
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::Batch;
use ringlane_storage::{DataDir, Finding, Limits, Manifest, OpenError, StorePlace};

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A directory that no broker is using, and that none can use while this lives.
pub struct Stopped {
    directory: DataDir,
    lock: File,
    manifest: Manifest,
    image: Image,
    /// The term and the index of the metadata log's last entry.
    position: (u64, u64),
    /// Of the manifest and the metadata log. The fields above are what a repair restores.
    metadata_damage: Vec<Damage>,
    /// False if the copies that the metadata tells of are gone.
    pub has_peers: bool,
}

/// Topic and partition are absent if a file of a whole shard is damaged, and the shard too if
/// the manifest or the metadata log is.
#[derive(Clone, Debug, Serialize)]
pub struct Damage {
    pub file: PathBuf,
    pub shard: Option<u32>,
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub next_offset: Option<i64>,
    pub problem: String,
    #[serde(skip)]
    key: Option<TopicIdPartition>,
}

impl Damage {
    fn of_file(file: PathBuf, problem: String) -> Self {
        Self {
            file,
            shard: None,
            topic: None,
            partition: None,
            offset: None,
            next_offset: None,
            problem,
            key: None,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Checked {
    pub topic: String,
    pub partition: i32,
    pub start_offset: i64,
    pub end_offset: i64,
    pub batches: u64,
    pub records: u64,
    pub bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub partitions: Vec<Checked>,
    pub damage: Vec<Damage>,
    /// Shards whose last commit could be damaged without its showing.
    pub unsealed_shards: Vec<u32>,
    /// For the logs with damaged segments.
    #[serde(skip)]
    endings: BTreeMap<TopicIdPartition, Vec<Ending>>,
}

fn limits() -> Limits {
    Limits::new(64 << 20, 64)
}

impl Stopped {
    pub async fn open(path: &Path) -> Result<Self, Failure> {
        let (directory, shown) = (DataDir(path.to_owned()), path.display());
        let unusable = |error| format!("cannot use {shown} as a data directory: {error}");
        // A backup may lack the lock, and nothing is made here.
        let lock = File::open(directory.lock())
            .or_else(|_| File::open(path))
            .map_err(unusable)?;
        match take_lock(&lock) {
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

    fn place(&self, shard: u32) -> StorePlace {
        self.directory.store(&self.manifest, shard)
    }

    fn placed(&self, key: TopicIdPartition) -> Option<(&str, &Partition)> {
        let topic = self.image.topic_by_id(key.topic_id)?;
        Some((&topic.name, topic.partition(key.partition)?))
    }

    /// This node's replicas on one shard, each with its topic's name and its slot.
    fn replicas_of(&self, shard: u32) -> impl Iterator<Item = (&str, &Partition, u32)> {
        let (place, node) = (self.place(shard), self.manifest.node_id);
        let all = self
            .image
            .topics()
            .flat_map(|topic| topic.partitions.iter().map(|it| (&*topic.name, &**it)));
        all.filter_map(move |(name, it)| {
            Some((
                name,
                it,
                it.slot_on(node).filter(|slot| place.holds(*slot))?,
            ))
        })
    }

    /// Reads every batch of the partitions that are `wanted`, and shows `visit` the intact ones.
    pub async fn inspect(
        &self,
        wanted: impl Fn(&str, i32) -> bool,
        progress: &ProgressBar,
        mut visit: impl FnMut(&str, i32, &Batch) -> Result<(), Failure>,
    ) -> Result<Report, Failure> {
        let mut report = Report {
            damage: self.metadata_damage.clone(),
            ..Report::default()
        };
        report.damage.extend(self.unfinished_repair());
        for shard in 0..self.manifest.shards {
            let damage = |file, problem| Damage {
                shard: Some(shard),
                ..Damage::of_file(file, problem)
            };
            let store = match Store::open_to_read(&self.place(shard), limits()).await {
                Err(OpenError::Damaged { path, problem }) => {
                    let names = self
                        .replicas_of(shard)
                        .map(|(topic, it, _)| format!("{topic}-{}", it.index));
                    let names = names.collect::<Vec<_>>().join(", ");
                    report.damage.push(damage(
                        path,
                        format!("{problem}. That takes these partitions offline: {names}"),
                    ));
                    continue;
                }
                opened => opened?,
            };
            if !store.was_sealed() {
                report.unsealed_shards.push(shard);
            }
            let mut logs = store.logs();
            logs.sort_by_key(|log| log.key());
            let named = logs
                .iter()
                .filter_map(|log| Some((log, self.placed(log.key())?.0, log.key().partition)));
            let named: Vec<_> = named
                .filter(|(_, topic, partition)| wanted(topic, *partition))
                .collect();
            progress.inc_length(named.iter().map(|(log, ..)| log.size_bytes()).sum());
            for (log, topic, partition) in named {
                let (start_offset, end_offset) = (log.start_offset(), log.end_offset());
                let mut checked = Checked {
                    topic: topic.into(),
                    partition,
                    start_offset,
                    end_offset,
                    batches: 0,
                    records: 0,
                    bytes: 0,
                };
                let mut note = |file, Range { start, end }, problem| {
                    report.damage.push(Damage {
                        topic: Some(topic.into()),
                        partition: Some(partition),
                        offset: Some(start),
                        next_offset: Some(end),
                        key: Some(log.key()),
                        ..damage(file, problem)
                    })
                };
                let mut search = MarkerSearch::default();
                let examine = store.examine(log, |finding| match finding {
                    Finding::Batch(batch) => {
                        search.note(&batch);
                        checked.batches += 1;
                        checked.records += batch.header.record_count.max(0) as u64;
                        checked.bytes += batch.header.size as u64;
                        progress.inc(batch.header.size as u64);
                        visit(topic, partition, &batch)
                    }
                    Finding::Hole(hole) => {
                        let problem = match hole.file.exists() {
                            true => format!(
                                "no intact batch lies between bytes {} and {}",
                                hole.positions.start, hole.positions.end
                            ),
                            false => "the file is missing".to_owned(),
                        };
                        note(hole.file, hole.offsets, problem);
                        Ok(())
                    }
                });
                examine.await?;
                let endings = search.finish(end_offset, &log.state());
                if !endings.is_empty() {
                    report.endings.insert(log.key(), endings);
                }
                report.partitions.push(checked);
            }
        }
        report
            .partitions
            .sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(report)
    }
}
