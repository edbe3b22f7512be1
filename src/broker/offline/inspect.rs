//! Verifies every batch of a stopped node, and reports the damage. It writes nothing.
//!
//! The names of the serialized fields are the keys of `ringlane inspect --json`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use indicatif::ProgressBar;
use ringlane_protocol::batch::Batch;
use ringlane_protocol::{Offset, TopicIdPartition};
use ringlane_storage::{OpenError, ScanItem};
use serde::Serialize;

use super::markers::{MarkerSearch, TxnResolution};
use super::{Failure, StoppedNode, store_limits};
use crate::shard::Store;

/// One damaged place. `topic` and `partition` are `None` for a shard's journal or checkpoint, and `shard` is
/// too for the manifest or the metadata log.
#[derive(Clone, Debug, Serialize)]
pub struct Damage {
    pub file: PathBuf,
    pub shard: Option<u32>,
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<Offset>,
    pub next_offset: Option<Offset>,
    pub problem: String,
    #[serde(skip)]
    pub(super) key: Option<TopicIdPartition>,
}

impl Damage {
    pub(super) fn of_file(file: PathBuf, problem: String) -> Self {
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

/// One replica. The counts are of its intact batches.
#[derive(Debug, Serialize)]
pub struct PartitionSummary {
    pub topic: String,
    pub partition: i32,
    pub start_offset: Offset,
    pub end_offset: Offset,
    pub batches: u64,
    pub records: u64,
    pub bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct InspectReport {
    pub partitions: Vec<PartitionSummary>,
    pub damage: Vec<Damage>,
    /// The shards that are in doubt: damage to their journal's last write would look like a torn write.
    #[serde(rename = "unsealed_shards")]
    pub shards_in_doubt: Vec<u32>,
    /// The transactions that a repair would end, in the logs with damaged segments.
    #[serde(skip)]
    pub(super) resolutions: BTreeMap<TopicIdPartition, Vec<TxnResolution>>,
}

impl StoppedNode {
    /// Reads every batch of the partitions that are `wanted`, and calls `visit` with each intact one.
    pub async fn inspect(
        &self,
        wanted: impl Fn(&str, i32) -> bool,
        progress: &ProgressBar,
        mut visit: impl FnMut(&str, i32, &Batch) -> Result<(), Failure>,
    ) -> Result<InspectReport, Failure> {
        let mut report = InspectReport {
            damage: self.metadata_damage.clone(),
            ..InspectReport::default()
        };
        report.damage.extend(self.unfinished_repair());
        for shard in 0..self.manifest.shards {
            let damage = |file, problem| Damage {
                shard: Some(shard),
                ..Damage::of_file(file, problem)
            };
            let store = match Store::open_to_read(&self.location(shard), store_limits()).await {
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
            if store.is_in_doubt() {
                report.shards_in_doubt.push(shard);
            }
            let mut logs = store.logs();
            logs.sort_by_key(|log| log.key());
            let named = logs.iter().filter_map(|log| {
                Some((log, self.find_partition(log.key())?.0, log.key().partition))
            });
            let named: Vec<_> = named
                .filter(|(_, topic, partition)| wanted(topic, *partition))
                .collect();
            progress.inc_length(named.iter().map(|(log, ..)| log.size_bytes()).sum());
            for (log, topic, partition) in named {
                let (start_offset, end_offset) = (log.log_start_offset(), log.log_end_offset());
                let mut summary = PartitionSummary {
                    topic: topic.into(),
                    partition,
                    start_offset,
                    end_offset,
                    batches: 0,
                    records: 0,
                    bytes: 0,
                };
                let mut report_hole = |file, Range { start, end }, problem| {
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
                let scan = store.verify_log(log, |item| match item {
                    ScanItem::Batch(batch) => {
                        search.add_batch(&batch);
                        summary.batches += 1;
                        summary.records += batch.header.record_count.max(0) as u64;
                        summary.bytes += batch.header.size as u64;
                        progress.inc(batch.header.size as u64);
                        visit(topic, partition, &batch)
                    }
                    ScanItem::Hole(hole) => {
                        let problem = match hole.file.exists() {
                            true => format!(
                                "no intact batch lies between bytes {} and {}",
                                hole.positions.start, hole.positions.end
                            ),
                            false => "the file is missing".to_owned(),
                        };
                        report_hole(hole.file, hole.offsets, problem);
                        Ok(())
                    }
                });
                scan.await?;
                let resolutions = search.finish(end_offset, &log.producer_state());
                if !resolutions.is_empty() {
                    report.resolutions.insert(log.key(), resolutions);
                }
                report.partitions.push(summary);
            }
        }
        report
            .partitions
            .sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(report)
    }
}
