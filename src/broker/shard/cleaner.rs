//! Drives retention, compaction and the scrubber in the background, from the settings of the moment.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::replica::Replica;
use super::{Shard, Store};
use ringlane_common::config::{BrokerSettings, TopicSettings};
use ringlane_metadata::{ClockCheck, Time};
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{now, spawn_background, timeout, yield_if_due};
use ringlane_storage::{Breach, CompactionRule, RetentionRule, Scrubber};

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

fn compaction_rule(
    settings: &TopicSettings,
    tombstones_below: i64,
    time: Time,
) -> Option<CompactionRule> {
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
        trusts_clock: time.check == ClockCheck::Passed,
        clock_error_ms: match time.check {
            ClockCheck::Skewed { by_ms } => by_ms.saturating_neg(),
            _ => 0,
        },
    })
}

impl Replica {
    fn compaction_need(&self, time: Time) -> Option<f64> {
        let rule = compaction_rule(&self.settings.borrow(), self.log.floor(), time)?;
        self.log
            .compaction_need(rule, self.last_stable_offset(), time.ms)
    }
}

impl Shard {
    pub(super) fn start_cleaner(self: &Rc<Self>, store: &Rc<Store>) {
        spawn_background(self.clone().retain_forever(store.clone()));
        if self.image().settings.log_cleaner_enable {
            spawn_background(self.clone().compact_forever(store.clone()));
        }
        if let Some(interval) = self.image().settings.scrub_interval() {
            spawn_background(Scrubber::run_forever(store.clone(), interval));
        }
    }

    /// Says why records go. It is silent if there are none.
    pub(super) fn log_deletion(
        &self,
        key: TopicIdPartition,
        offsets: Range<i64>,
        reason: impl std::fmt::Display,
    ) {
        if !offsets.is_empty() {
            tracing::info!(
                topic = self.topic_name(key),
                partition = key.partition,
                ?offsets,
                "deleting records: {reason}"
            );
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
                let now_ms = self.time().checked_ms();
                for (segment, breach) in
                    store.apply_retention(log, rule, replica.high_watermark(), now_ms)
                {
                    let reason = match breach {
                        Breach::Time { age_ms } => {
                            format!("the newest is {age_ms} ms old, which is past retention.ms")
                        }
                        Breach::Size { remaining_bytes } => format!(
                            "{remaining_bytes} bytes remain, which is enough for retention.bytes"
                        ),
                    };
                    let offsets = segment.base_offset.max(start_offset)..segment.next_offset;
                    self.log_deletion(log.key(), offsets, reason);
                }
                if log.start_offset() > start_offset {
                    let mut woken = Vec::new();
                    replica.alert_watchers(&mut woken);
                    replica.alert_followers();
                    self.report_to(woken);
                }
                yield_if_due().await;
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
        reported: &FxHashSet<TopicIdPartition>,
    ) -> FxHashSet<TopicIdPartition> {
        let mut due = Vec::new();
        for replica in self.all_replicas() {
            due.extend(
                replica
                    .compaction_need(self.time())
                    .map(|need| (need, replica)),
            );
            yield_if_due().await;
        }
        due.sort_by(|(one, _), (other, _)| other.total_cmp(one));

        let mut failing = FxHashSet::default();
        for (_, replica) in due {
            // The topic may have stopped being compacted during the passes before.
            let rule =
                compaction_rule(&replica.settings.borrow(), replica.log.floor(), self.time());
            let Some(rule) = rule.filter(|_| !self.is_stopping.get()) else {
                continue;
            };
            let (log, memory_bytes) = (&replica.log, self.node.memory.cleaner());
            let pass = store.compact(log, rule, replica.last_stable_offset(), memory_bytes);
            let key = log.key();
            match pass.await {
                Ok(Some(pass)) => tracing::info!(
                    topic = self.topic_name(key),
                    partition = key.partition,
                    replaced_before = pass.clean_offset,
                    tombstones_before = pass.expired_before,
                    "compaction deleted the records that later ones replace, and the tombstones that are past delete.retention.ms"
                ),
                Ok(None) => {}
                Err(error) => {
                    if !reported.contains(&key) {
                        tracing::warn!(topic = self.topic_name(key), partition = key.partition, %error, "compaction failed");
                    }
                    failing.insert(key);
                }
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
