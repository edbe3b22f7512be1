//! Decides which damage other nodes can make good, which needs a repair, and what that repair would lose. It
//! writes nothing.
//!
//! The names of the serialized fields are the keys of `ringlane repair --json`.

use std::collections::BTreeMap;

use indicatif::ProgressBar;
use ringlane_protocol::batch::Batch;
use ringlane_protocol::{Offset, ProducerId, TopicIdPartition};
use ringlane_storage::{ProducerState, SalvageSources};
use serde::{Serialize, Serializer};

use super::markers::{MarkerSearch, TxnResolution};
use super::{Damage, Failure, InspectReport, StoppedNode};

/// A range of offsets that the repair gives up.
#[derive(Debug, Serialize)]
pub struct Loss {
    pub topic: String,
    pub partition: i32,
    pub offset: Offset,
    /// `None` for the end of a rebuilt log, where nothing shows whether more records followed.
    pub next_offset: Option<Offset>,
}

/// A transaction whose marker is lost, or may be, in one partition.
#[derive(Debug, Serialize)]
pub struct ResolvedTxn {
    pub topic: String,
    pub partition: i32,
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    pub last_offset: Offset,
    pub outcome: TxnOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxnOutcome {
    Committed,
    Aborted,
    /// Aborted by removing its records, since no lost offset is free for a marker.
    Removed,
}

impl TxnOutcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Committed => "committed",
            Self::Aborted => "aborted",
            Self::Removed => "removed",
        }
    }
}

impl Serialize for TxnOutcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Debug, Default, Serialize)]
pub struct RepairPlan {
    pub losses: Vec<Loss>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transactions: Vec<ResolvedTxn>,
    #[serde(skip)]
    pub(super) resolutions: BTreeMap<TopicIdPartition, Vec<TxnResolution>>,
    /// Damage that the node repairs by itself when it starts, by copying from another node.
    pub left_to_peers: Vec<Damage>,
    pub to_repair: Vec<Damage>,
}

impl RepairPlan {
    fn end_transactions(
        &mut self,
        topic: &str,
        key: TopicIdPartition,
        resolutions: Vec<TxnResolution>,
    ) {
        self.transactions
            .extend(resolutions.iter().map(|it| ResolvedTxn {
                topic: topic.into(),
                partition: key.partition,
                producer_id: it.marker.producer_id(),
                first_offset: *it.offsets.start(),
                last_offset: *it.offsets.end(),
                outcome: match (it.marker_offset, it.marker.commits) {
                    (None, _) => TxnOutcome::Removed,
                    (_, true) => TxnOutcome::Committed,
                    (_, false) => TxnOutcome::Aborted,
                },
            }));
        self.resolutions.insert(key, resolutions);
    }

    pub(super) fn resolutions_of(&self, key: TopicIdPartition) -> &[TxnResolution] {
        self.resolutions.get(&key).map_or(&[], Vec::as_slice)
    }
}

impl StoppedNode {
    pub async fn plan(
        &self,
        mut report: InspectReport,
        progress: &ProgressBar,
    ) -> Result<RepairPlan, Failure> {
        let mut plan = RepairPlan::default();
        for damage in report.damage {
            let Some(shard) = damage.shard else {
                match self.voters_can_replace(&damage) {
                    true => plan.left_to_peers.push(damage),
                    false => plan.to_repair.push(damage),
                }
                continue;
            };
            let mut replicas = self.replicas_of(shard);
            let is_left_to_peers = match damage.key.and_then(|key| self.find_partition(key)) {
                Some((_, partition)) => self.has_copy_elsewhere(partition),
                None => {
                    self.has_peers
                        && self.image.brokers.len() > 1
                        && replicas.all(|(_, it, _)| self.has_copy_elsewhere(it))
                }
            };
            if is_left_to_peers {
                plan.left_to_peers.push(damage);
                continue;
            }
            match (&damage.topic, damage.key, damage.offset) {
                (Some(topic), Some(key), Some(offset)) => {
                    plan.losses.push(Loss {
                        topic: topic.clone(),
                        partition: key.partition,
                        offset,
                        next_offset: damage.next_offset,
                    });
                    if let Some(resolutions) = report.resolutions.remove(&key) {
                        plan.end_transactions(topic, key, resolutions);
                    }
                }
                _ => {
                    self.plan_rebuild(shard, &mut plan, progress).await?;
                    let copied = self
                        .replicas_of(shard)
                        .filter(|(_, it, _)| self.has_copy_elsewhere(it));
                    plan.left_to_peers
                        .extend(copied.map(|(topic, partition, _)| Damage {
                            topic: Some(topic.into()),
                            partition: Some(partition.index),
                            problem: format!(
                                "the rebuild leaves {topic}-{} empty",
                                partition.index
                            ),
                            ..damage.clone()
                        }));
                }
            }
            plan.to_repair.push(damage);
        }
        Ok(plan)
    }

    /// Adds the losses of a shard whose journal or checkpoint is damaged.
    async fn plan_rebuild(
        &self,
        shard: u32,
        plan: &mut RepairPlan,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let sources = SalvageSources::gather::<ProducerState>(&self.location(shard)).await?;
        progress.inc_length(sources.files().map(|(_, bytes)| bytes).sum());
        for (topic, partition, _) in self
            .replicas_of(shard)
            .filter(|(_, it, _)| !self.has_copy_elsewhere(it))
        {
            let mut search = MarkerSearch::default();
            let count = async |batch: &Batch| {
                search.add_batch(batch);
                progress.inc(batch.header.size as u64);
                Ok::<_, Failure>(())
            };
            let log = sources.read(partition.key(), count).await?;
            let gaps = log
                .gaps
                .iter()
                .map(|gap| (gap.start, Some(gap.end)))
                .chain([(log.offsets.end, None)]);
            plan.losses.extend(gaps.map(|(offset, next_offset)| Loss {
                topic: topic.into(),
                partition: partition.index,
                offset,
                next_offset,
            }));
            plan.end_transactions(topic, partition.key(), search.finish_without_state());
        }
        Ok(())
    }
}
