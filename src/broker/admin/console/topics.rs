//! Topics and their partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use hyper::StatusCode;
use ringlane_common::config::{Scope, Source};
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::{Partition, RemoteLog, Topic, is_internal};
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::health::Health;
use super::{Answer, Console, exact, page_of, search};
use crate::http::{Request, Response};

/// The bytes of each leader's replica, by topic and partition.
type Sizes = BTreeMap<(String, i32), i64>;

fn cleanup(topic: &Topic) -> Value {
    let (settings, policy) = (&topic.settings, topic.settings.cleanup_policy);
    let limit = |it: i64| (policy.delete && it >= 0).then_some(it);
    json!({"compact": policy.compact, "delete": policy.delete, "retention_ms": limit(settings.retention_ms), "retention_bytes": limit(settings.retention_bytes), "is_tiered": settings.is_tiered()})
}

impl Console<'_> {
    pub(super) fn may_describe(&self, topic: &str) -> bool {
        self.visitor
            .may(Operation::Describe, Resource::Topic, topic)
    }

    /// Rights come before existence, so that a refusal does not tell whether there is such a topic.
    pub(super) fn named_topic(
        &self,
        request: &Request,
        operation: Operation,
    ) -> Result<&Topic, Response> {
        let name = request.parameter("name");
        self.visitor.require(operation, Resource::Topic, &name)?;
        let topic = self.lookups.image.topic(&name);
        Ok(topic
            .ok_or_else(|| Response::error(StatusCode::NOT_FOUND, "There is no such topic."))?)
    }

    pub(super) fn tiers_of(&self, topic: &Topic) -> impl Iterator<Item = &RemoteLog> {
        let logs = topic
            .partitions
            .iter()
            .filter_map(|it| self.lookups.image.remote.log(it.key()));
        logs.filter(|it| it.is_tier).map(|it| &**it)
    }

    /// As for a Kafka client, sizes and rates need Describe on the cluster.
    fn may_see_load(&self) -> bool {
        self.visitor
            .may(Operation::Describe, Resource::Cluster, CLUSTER)
    }

    async fn sizes(&self, topics: &[&Topic]) -> Sizes {
        let mut led = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (topic, partition) in topics
            .iter()
            .filter(|_| self.may_see_load())
            .flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)))
        {
            partition.leader.inspect(|&it| {
                led.entry(it)
                    .or_default()
                    .entry(&topic.name)
                    .or_default()
                    .push(partition.index)
            });
        }
        let ask = |(node, topics): (_, BTreeMap<&Arc<str>, _>)| {
            let topics = topics
                .into_iter()
                .map(|(name, partitions)| DescribableLogDirTopic {
                    topic: name.to_string(),
                    partitions,
                });
            self.lookups.call(
                node,
                DescribeLogDirsRequest {
                    topics: Some(topics.collect()),
                },
            )
        };
        let found = join_all(led.into_iter().map(ask))
            .await
            .into_iter()
            .flatten()
            .flat_map(|it| it.results)
            .flat_map(|it| it.topics);
        found
            .flat_map(|topic| {
                topic
                    .partitions
                    .into_iter()
                    .map(move |it| ((topic.name.clone(), it.partition_index), it.partition_size))
            })
            .collect()
    }

    /// The bytes a second that are produced and fetched, by topic. `None` unless every live node has told its part.
    async fn rates(&self) -> Option<BTreeMap<String, [f64; 2]>> {
        self.may_see_load().then_some(())?;
        let mut rates = BTreeMap::<_, [f64; 2]>::new();
        for answer in join_all(
            self.lookups
                .image
                .live_brokers()
                .map(|it| self.lookups.call(it.id, DescribeTrafficRequest {})),
        )
        .await
        {
            for rate in answer?.topics {
                let [produced, fetched] = rates.entry(rate.name).or_default();
                (*produced, *fetched) = (
                    *produced + rate.produced_bytes,
                    *fetched + rate.fetched_bytes,
                );
            }
        }
        Some(rates)
    }

    async fn summaries(&self, topics: &[&Topic]) -> (Vec<Value>, Health, Sizes) {
        let (health, sizes, rates) =
            futures::join!(Health::ask(self.lookups), self.sizes(topics), self.rates());
        let summary = |topic: &&Topic| {
            let tiers = self.tiers_of(topic);
            json!({
                "name": *topic.name,
                "replicas": topic.partition(0).map(|it| it.replication_factor()),
                "cleanup": self.may_see_settings(topic).then(|| cleanup(topic)),
                "health": health.totals(topic.partitions.iter().map(|it| (&*topic.name, it))),
                "bytes": topic.partitions.iter().map(|it| sizes.get(&(topic.name.to_string(), it.index))).sum::<Option<i64>>(),
                "tiered_bytes": self.may_see_load().then(|| tiers.map(|it| it.bytes()).sum::<u64>()),
                "rates": rates.as_ref().map(|it| it.get(&*topic.name).copied().unwrap_or_default()),
            })
        };
        (topics.iter().map(summary).collect(), health, sizes)
    }

    fn may_see_settings(&self, topic: &Topic) -> bool {
        self.visitor
            .may(Operation::DescribeConfigs, Resource::Topic, &topic.name)
    }

    pub(super) async fn topics(&self, request: &Request) -> Answer {
        let is_wanted = search(request);
        let mut topics: Vec<&Topic> = self.lookups.image.topics().map(|it| &**it).collect();
        topics.retain(|topic| is_wanted(&topic.name) && self.may_describe(&topic.name));
        topics.sort_by_key(|topic| is_internal(&topic.name));
        let (topics, place) = page_of(request, topics);
        Ok(json!({"place": place, "rows": self.summaries(&topics).await.0}))
    }

    pub(super) async fn topic(&self, request: &Request) -> Answer {
        let topic = self.named_topic(request, Operation::Describe)?;
        let (partitions, place) = page_of(request, topic.partitions.iter().collect());
        let bounds = |timestamp| {
            self.lookups.offsets(
                partitions
                    .iter()
                    .map(|it| (&*topic.name, it.index))
                    .collect(),
                timestamp,
            )
        };
        let (starts, ends, (mut summary, health, sizes)) = futures::join!(
            bounds(EARLIEST),
            bounds(LATEST),
            self.summaries(std::slice::from_ref(&topic))
        );
        let row = |partition: &&Arc<Partition>| {
            let key = (topic.name.to_string(), partition.index);
            json!({
                "partition": partition.index,
                "leader": partition.leader,
                "replicas": Vec::from_iter(partition.nodes()),
                "in_sync": partition.isr,
                "damaged": Vec::from_iter(partition.nodes().filter(|&it| health.is_damaged(&topic.name, partition, it))),
                "outage": health.outage(&topic.name, partition).or((!ends.contains_key(&key)).then_some("its leader gives no offsets")),
                "bytes": sizes.get(&key),
                "start": exact(starts.get(&key).copied()),
                "end": exact(ends.get(&key).copied()),
            })
        };
        let origin = |source| match source {
            Source::Topic => "this topic",
            Source::Default => "default",
            Source::Cluster => "the cluster",
            _ => "this node",
        };
        let mut settings = self
            .lookups
            .image
            .layers
            .describe(Scope::Topic, &topic.overrides);
        settings.retain(|_| self.may_see_settings(topic));
        settings.sort_by_key(|it| it.source as u8);
        let settings = Value::from_iter(
            settings
                .into_iter()
                .map(|it| json!([it.name, it.value, origin(it.source)])),
        );
        Ok(
            json!({"place": place, "summary": summary.pop(), "settings": settings, "rows": partitions.iter().map(row).collect::<Value>()}),
        )
    }
}
