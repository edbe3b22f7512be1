//! `/metrics`. What the node knows without its shards is always there, even while it waits to join.

use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{join_all, join3};
use ringlane_common::metrics;
use ringlane_common::metrics::{Flow, MAX_NAMED_SERIES, Metrics, NodeMetrics, Series, busiest};
use ringlane_metadata::Image;
use ringlane_remote::{Operation, StoreStats};
use ringlane_runtime::{timeout, wall_ms};
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::{Admin, Phase};
use crate::shard::{Message, TrafficReport};

/// A shard that takes longer is left out.
const SHARD_TIMEOUT: Duration = Duration::from_secs(2);
/// How many of the busiest partitions, users and client ids get series of their own.
const BUSIEST: usize = 20;

fn only(value: impl Into<f64>) -> Series {
    vec![(Vec::new(), value.into())]
}

fn add_cluster(node: &mut NodeMetrics, image: &Image) {
    let fenced = image.brokers.len() - image.live_brokers().count();
    let unreachable = (image.live_brokers())
        .filter(|it| it.impairment.is_unreachable || it.impairment.cannot_dial);
    let partitions = image.partitions();
    let leaderless = partitions.filter(|partition| image.serving_leader(partition).is_none());
    node.fenced_nodes = only(fenced as u32);
    node.unreachable_nodes = only(unreachable.count() as u32);
    node.leaderless_partitions = only(leaderless.count() as u32);
    if image.settings.object_store_backup_enable {
        node.backup_age_seconds =
            only((wall_ms().saturating_sub(image.remote.backup.point_ms) / 1000).max(0) as f64);
        node.backup_interval_seconds =
            only(image.settings.object_store_backup_interval_ms as f64 / 1000.0);
    }
}

fn add_object_store(node: &mut NodeMetrics, stats: &StoreStats) {
    let series = |label: &str, count: &AtomicU64| (vec![label.into()], count.load(Relaxed) as f64);
    let by_operation = |counts: &[AtomicU64; 4]| {
        Operation::ALL
            .iter()
            .map(|&it| series(it.name(), &counts[it as usize]))
            .collect()
    };
    node.object_store_requests = by_operation(&stats.requests);
    node.object_store_failures = by_operation(&stats.failures);
    node.object_store_bytes = vec![
        series("uploaded", &stats.uploaded_bytes),
        series("downloaded", &stats.downloaded_bytes),
    ];
}

#[derive(Default)]
struct TopicUsage {
    total: Flow,
    rate: Flow,
    stored_bytes: u64,
}

fn add_topics(node: &mut NodeMetrics, image: &Image, report: &TrafficReport) {
    let mut usages = FxHashMap::<Uuid, TopicUsage>::default();
    for &(id, flow) in &report.topic_totals {
        usages.entry(id).or_default().total += flow;
    }
    for &(key, flow) in &report.partition_rates {
        usages.entry(key.topic_id).or_default().rate += flow;
    }
    for &(id, bytes) in &report.stored_bytes {
        usages.entry(id).or_default().stored_bytes += bytes;
    }
    let named = |(id, usage)| Some((&image.topic_by_id(id)?.name, usage));
    let mut topics: Vec<_> = usages.into_iter().filter_map(named).collect();
    topics
        .sort_unstable_by_key(|(name, it)| (Reverse((it.rate.weight(), it.total.weight())), *name));
    for (name, TopicUsage { total, .. }) in topics.iter().take(MAX_NAMED_SERIES) {
        for (series, value) in [
            (&mut node.topic_produced_bytes, total.produced_bytes),
            (&mut node.topic_produced_records, total.produced_records),
            (&mut node.topic_fetched_bytes, total.fetched_bytes),
        ] {
            series.push((vec![name.to_string()], value));
        }
    }
    topics.sort_unstable_by_key(|(name, it)| (Reverse(it.stored_bytes), *name));
    let largest = topics.iter().take(MAX_NAMED_SERIES);
    node.topic_stored_bytes = largest
        .map(|(name, it)| (vec![name.to_string()], it.stored_bytes as f64))
        .collect();
}

fn by_direction(labels: &[&str], rate: Flow) -> [(Vec<String>, f64); 2] {
    [
        ("produced", rate.produced_bytes),
        ("fetched", rate.fetched_bytes),
    ]
    .map(|(direction, bytes)| {
        let labels = labels.iter().chain([&direction]);
        (labels.map(|it| it.to_string()).collect(), bytes)
    })
}

fn add_busiest(node: &mut NodeMetrics, image: &Image, report: TrafficReport) {
    let named = report.partition_rates.iter().filter_map(|&(key, rate)| {
        let topic = image.topic_by_id(key.topic_id)?;
        Some(((&*topic.name, key.partition), rate))
    });
    for ((topic, partition), rate) in busiest(named, BUSIEST) {
        let series = by_direction(&[topic, &partition.to_string()], rate);
        node.top_partition_bytes_per_second.extend(series);
    }
    for (rates, bytes, requests) in [
        (
            report.user_rates,
            &mut node.top_user_bytes_per_second,
            &mut node.top_user_requests_per_second,
        ),
        (
            report.client_rates,
            &mut node.top_client_bytes_per_second,
            &mut node.top_client_requests_per_second,
        ),
    ] {
        for (name, rate) in busiest(rates, BUSIEST) {
            bytes.extend(by_direction(&[&name], rate));
            requests.push((vec![name], rate.requests));
        }
    }
}

impl Admin {
    pub(super) async fn scrape(&self) -> String {
        let (mut node, mut shards) = (NodeMetrics::default(), Vec::new());
        if let Some(image) = self
            .controller
            .image()
            .filter(|_| self.phase.get() != Phase::Starting)
        {
            let traffic = timeout(SHARD_TIMEOUT, TrafficReport::of_node(&self.shards));
            let lags = self.group_lag.latest(&image, &self.shards);
            let (measured, traffic, mut lags) = join3(self.measure_shards(), traffic, lags).await;
            shards = measured;
            for (index, metrics) in &mut shards {
                metrics.group_lag = lags.remove(index).unwrap_or_default();
            }
            // A sum that lacked a shard would look like a counter's reset.
            if let Some(report) = traffic.flatten() {
                add_topics(&mut node, &image, &report);
                add_busiest(&mut node, &image, report);
            }
        }
        self.add_own_state(&mut node);
        add_object_store(&mut node, &self.options.object_store);
        metrics::render(node, shards)
    }

    async fn measure_shards(&self) -> Vec<(usize, Metrics)> {
        let asked = self.shards.iter().map(|shard| shard.ask(Message::Metrics));
        let answers = join_all(asked.map(|answer| timeout(SHARD_TIMEOUT, answer))).await;
        let numbered = answers.into_iter().enumerate();
        numbered
            .filter_map(|(index, answer)| Some((index, answer??)))
            .collect()
    }

    fn add_own_state(&self, node: &mut NodeMetrics) {
        let (health, image) = (self.controller.health(), self.controller.image());
        node.node_id = image
            .as_ref()
            .map_or(self.options.node_id.0, |it| it.node_id.0);
        node.build_info = vec![(vec![env!("CARGO_PKG_VERSION").into()], 1.0)];
        node.ready = only(self.readiness_problems().is_empty());
        node.has_controller = only(health.has_controller);
        node.disk_stalled = only(health.is_disk_stalled);
        node.disk_full = only(health.is_disk_full);
        let expiries = self.options.tls.iter().flat_map(|tls| tls.expiries());
        node.certificate_expiry_timestamp_seconds = expiries
            .map(|(file, at)| (vec![file.into()], at.as_secs() as f64))
            .collect();
        let exceptions = self.options.cluster_port.exceptions();
        node.cluster_port_exception =
            Vec::from(exceptions.map(|(admits, is_made)| (vec![admits.into()], is_made.into())));
        if let Some(tokens) = self
            .options
            .access
            .security
            .verifiers
            .as_ref()
            .and_then(|it| it.tokens.as_ref())
        {
            node.oauth_keys = only(tokens.status().keys as u32);
            node.oauth_refresh_failing = only(tokens.status().is_failing);
        }
        if let Some(image) = image {
            add_cluster(node, &image);
            let (schemas, bytes) = self.options.registry.size();
            (node.schemas, node.schema_bytes) = (only(schemas as f64), only(bytes as f64));
            if image.settings.audit_log_enable {
                node.audit_backlog_bytes = only(
                    (image.audit.held_bytes() + self.options.access.audit.held_bytes()) as f64,
                );
            }
        }
    }
}
