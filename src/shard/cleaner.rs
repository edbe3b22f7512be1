//! Drives retention and compaction in the background, from the settings of the moment.

use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::replica::Replica;
use super::{Shard, Store};
use crate::config::{BrokerSettings, TopicSettings};
use crate::runtime::{breathe, now, spawn_background, timeout, wall_ms};
use crate::storage::{CompactionRule, LogKey, RetentionRule};

/// A pause of zero is allowed, and must not make an idle shard spin.
const SHORTEST_PAUSE_MS: i64 = 10;

fn retention_rule(settings: &TopicSettings) -> RetentionRule {
    let limit = |value: i64| (settings.cleanup_policy.delete && value >= 0).then_some(value);
    RetentionRule {
        retention_ms: limit(settings.retention_ms),
        retention_bytes: limit(settings.retention_bytes).map(|bytes| bytes as u64),
        segment_ms: settings.segment_ms,
    }
}

fn compaction_rule(settings: &TopicSettings, tombstones_below: i64) -> Option<CompactionRule> {
    settings.cleanup_policy.compact.then(|| CompactionRule {
        segment_bytes: settings
            .internal_segment_bytes
            .unwrap_or(settings.segment_bytes) as u64,
        merge_within_ms: retention_rule(settings).retention_ms.unwrap_or(i64::MAX),
        delete_retention_ms: settings.delete_retention_ms,
        tombstones_below,
        min_lag_ms: settings.min_compaction_lag_ms,
        max_lag_ms: settings.max_compaction_lag_ms,
        min_dirty_ratio: settings.min_cleanable_dirty_ratio,
    })
}

impl Replica {
    fn compaction_need(&self) -> Option<f64> {
        let rule = compaction_rule(&self.settings.borrow(), self.log.floor())?;
        self.log
            .compaction_need(rule, self.last_stable_offset(), wall_ms())
    }
}

impl Shard {
    pub(super) fn start_cleaner(self: &Rc<Self>, store: &Rc<Store>) {
        spawn_background(self.clone().retain_forever(store.clone()));
        if self.image().settings.log_cleaner_enable {
            spawn_background(self.clone().compact_forever(store.clone()));
        }
    }

    async fn retain_forever(self: Rc<Self>, store: Rc<Store>) {
        loop {
            self.pause(|settings| settings.log_retention_check_interval_ms)
                .await;
            for replica in self.all_replicas() {
                if self.is_stopping.get() {
                    return;
                }
                let (log, mut rule) = (&replica.log, retention_rule(&replica.settings.borrow()));
                // Followers take on their leader's start, but seal their own segments.
                if !replica.leads() {
                    (rule.retention_ms, rule.retention_bytes) = (None, None);
                }
                let start_offset = log.start_offset();
                store.apply_retention(log, rule, replica.high_watermark(), wall_ms());
                if log.start_offset() > start_offset {
                    let mut woken = Vec::new();
                    replica.alert_watchers(&mut woken);
                    replica.alert_followers();
                    self.report_to(woken);
                }
                breathe().await;
            }
        }
    }

    async fn compact_forever(self: Rc<Self>, store: Rc<Store>) {
        let mut failing = FxHashSet::default();
        while !self.is_stopping.get() {
            let passes = store.stats().compactions;
            failing = self.compact_those_due(&store, &failing).await;
            if store.stats().compactions == passes || !failing.is_empty() {
                self.pause(|settings| settings.log_cleaner_backoff_ms).await;
            }
        }
    }

    /// Gives each one pass, the neediest first. Returns those that fail, and logs any not `reported`.
    async fn compact_those_due(
        &self,
        store: &Store,
        reported: &FxHashSet<LogKey>,
    ) -> FxHashSet<LogKey> {
        let mut due = Vec::new();
        for replica in self.all_replicas() {
            due.extend(replica.compaction_need().map(|need| (need, replica)));
            breathe().await;
        }
        due.sort_by(|(one, _), (other, _)| other.total_cmp(one));

        let mut failing = FxHashSet::default();
        for (_, replica) in due {
            // The topic may have stopped being compacted during the passes before.
            let rule = compaction_rule(&replica.settings.borrow(), replica.log.floor());
            let Some(rule) = rule.filter(|_| !self.is_stopping.get()) else {
                continue;
            };
            let (log, memory_bytes) = (&replica.log, self.node.memory.cleaner());
            let pass = store.compact(log, rule, replica.last_stable_offset(), memory_bytes);
            if let Err(error) = pass.await {
                let key = log.key();
                if !reported.contains(&key)
                    && let Some(topic) = self.image().topic_by_id(key.topic_id)
                {
                    tracing::warn!(topic = &*topic.name, key.partition, %error, "compaction failed");
                }
                failing.insert(key);
            }
        }
        failing
    }

    /// A change of the setting applies to the pause that is under way.
    async fn pause(&self, setting: fn(&BrokerSettings) -> i64) {
        let started = now();
        let length_ms = || setting(&self.image().settings).max(SHORTEST_PAUSE_MS);
        loop {
            let planned_ms = length_ms();
            let left = Duration::from_millis(planned_ms as u64).saturating_sub(now() - started);
            let changed = self.image_changed.until(|| length_ms() != planned_ms);
            if timeout(left, changed).await.is_none() {
                return;
            }
        }
    }
}
