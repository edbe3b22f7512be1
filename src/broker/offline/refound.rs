//! Makes a stopped node the only voter of its cluster, after most voters have lost their disks.
//!
//! It raises the manifest's format and replaces the metadata log, each atomically. No partition's log changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ringlane_metadata::{Image, Partition};
use ringlane_protocol::{NodeId, Offset, Timestamp, TopicIdPartition};
use ringlane_runtime::wall_ms;
use ringlane_storage::OpenError;
use serde::Serialize;

use super::files::sync_directory;
use super::metadata::copy_metadata_log;
use super::{Failure, StoppedNode, store_limits};
use crate::controller::{HeldLog, RaftLog, Refounding};
use crate::replication::log_end;
use crate::shard::Store;

const REPAIR_FIRST: &str = "run `ringlane repair --no-peers` first";

/// What refounding does to one partition.
#[derive(Debug, Serialize)]
pub struct RefoundedPartition {
    /// The topic's name, or its id if the metadata log does not have the topic.
    pub topic: String,
    pub partition: i32,
    /// The new ISR. If it is empty, all the partition's records are lost.
    pub kept_on: Vec<NodeId>,
    /// Whether one of `kept_on` was in the ISR or the ELR, as far as this node's metadata knows.
    pub was_in_sync: bool,
    /// The log end offset of this node's replica, if it has one.
    pub end_offset: Option<Offset>,
}

#[derive(Debug, Serialize)]
pub struct RefoundPlan {
    pub node: NodeId,
    /// The term and the index of the metadata log's last entry. Of two survivors, the one with the higher
    /// pair has the newer metadata.
    pub metadata_term: u64,
    pub metadata_index: u64,
    /// The nodes that can rejoin only with empty directories.
    pub lost_nodes: Vec<NodeId>,
    /// The nodes that rejoin with their data.
    pub kept_nodes: Vec<NodeId>,
    pub partitions: Vec<RefoundedPartition>,
    #[serde(skip)]
    image: Image,
}

impl StoppedNode {
    /// `intact` are other voters that still have their directories.
    pub async fn plan_refounding(&self, intact: &BTreeSet<NodeId>) -> Result<RefoundPlan, Failure> {
        let node = self.manifest.node_id;
        if let Some(damage) = self
            .metadata_damage
            .first()
            .cloned()
            .or(self.unfinished_repair())
        {
            let (file, problem) = (damage.file.display(), damage.problem);
            return Err(format!("{file}: {problem}; {REPAIR_FIRST}").into());
        }
        let own = self.image.brokers.get(&node);
        if own.is_none_or(|it| it.directory != self.manifest.directory_id) {
            return Err(format!(
                "the metadata log here does not have this directory as node {node}: it is new, or the node was retired. Refound on a node that kept its data"
            )
            .into());
        }
        if let Some(unknown) = intact
            .iter()
            .find(|it| !self.image.brokers.contains_key(*it))
        {
            return Err(
                format!("--intact names node {unknown}, which is not in the cluster").into(),
            );
        }
        let voters = || self.image.brokers.values().filter(|it| it.is_voter);
        let others_intact = voters().filter(|it| it.id != node && intact.contains(&it.id));
        if 2 * others_intact.count() > voters().count() {
            return Err("the --intact voters are a majority, which can elect a controller by itself: start them instead".into());
        }
        let held = self.held_logs().await?;
        let (metadata_term, metadata_index) = self.position;
        let refounding = Refounding {
            image: &self.image,
            last_index: metadata_index,
            held: &held,
            intact,
            now_ms: Timestamp(wall_ms()),
        };
        let image = refounding.image();
        let refounded = |after: &Partition| {
            let (topic, before) = self
                .find_partition(after.key())
                .expect("no partition is added");
            RefoundedPartition {
                topic: topic.into(),
                partition: after.index,
                kept_on: after.isr.clone(),
                was_in_sync: after.isr.iter().any(|&it| before.is_candidate(it)),
                end_offset: held.get(&after.key()).map(|log| log.end.offset),
            }
        };
        let partitions = image.partitions();
        let unknown = held
            .iter()
            .filter(|(key, _)| self.find_partition(**key).is_none());
        let unknown = unknown.map(|(key, log)| RefoundedPartition {
            topic: (self.image.topic_by_id(key.topic_id))
                .map_or_else(|| key.topic_id.to_string(), |it| it.name.to_string()),
            partition: key.partition,
            kept_on: Vec::new(),
            was_in_sync: false,
            end_offset: Some(log.end.offset),
        });
        let partitions = partitions.map(refounded).chain(unknown).collect();
        let others = self.image.brokers.keys().copied().filter(|&it| it != node);
        let (lost_nodes, kept_nodes) = others.partition(|&it| refounding.is_lost(it));
        Ok(RefoundPlan {
            node,
            metadata_term,
            metadata_index,
            lost_nodes,
            kept_nodes,
            partitions,
            image,
        })
    }

    async fn held_logs(&self) -> Result<BTreeMap<TopicIdPartition, HeldLog>, Failure> {
        let mut held = BTreeMap::new();
        for shard in 0..self.manifest.shards {
            let store = match Store::open_to_read(&self.location(shard), store_limits()).await {
                Err(damage @ OpenError::Damaged { .. }) => {
                    return Err(format!("{damage}; {REPAIR_FIRST}").into());
                }
                opened => opened?,
            };
            for log in store.logs() {
                let (slot, end) = (log.slot(), log_end(&log));
                held.insert(log.key(), HeldLog { slot, end });
            }
        }
        Ok(held)
    }

    /// Returns the directory that keeps the earlier metadata log.
    pub async fn refound(&self, plan: &RefoundPlan) -> Result<PathBuf, Failure> {
        let (disk, aside) = self.start_writing()?;
        copy_metadata_log(
            &*disk,
            &self.directory.controller(),
            &aside.join("controller"),
        )
        .await?;
        aside.ancestors().take(3).try_for_each(sync_directory)?;
        let mut manifest = self.manifest.clone();
        manifest.raise_format(plan.image.version());
        self.directory.write_manifest(&*disk, &manifest).await?;
        RaftLog::refound(disk, &self.directory, &plan.image).await?;
        Ok(aside)
    }
}
