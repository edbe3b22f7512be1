//! The cluster's nodes and shards, and what is wrong with them.

use futures::future::join_all;
use ringlane_common::metrics::LATENCY_BOUNDS_US;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Broker;
use ringlane_protocol::messages::{DescribeLoadRequest, ShardLoad};
use serde_json::{Value, json};

use super::health::Health;
use super::{Answer, Console};

const LISTED_OUTAGES: usize = 20;

impl Console<'_> {
    pub(super) async fn overview(&self) -> Answer {
        self.visitor
            .require(Operation::Describe, Resource::Cluster, CLUSTER)?;
        let image = self.lookups.image;
        let (health, mut nodes) = futures::join!(
            Health::ask(self.lookups),
            join_all(image.brokers.values().map(|broker| self.node(broker)))
        );
        for (node, id) in nodes.iter_mut().zip(image.brokers.keys()) {
            node["problems"] = json!(health.reports.get(id).map(|it| &it.problems));
        }
        let partitions = || {
            image
                .topics()
                .flat_map(|topic| topic.partitions.iter().map(|it| (&*topic.name, it)))
        };
        let outages = partitions()
            .filter_map(|(topic, it)| Some((topic, it.index, health.outage(topic, it)?)))
            .filter(|it| self.may_describe(it.0));
        Ok(json!({
            "cluster": *image.cluster_id,
            "topics": image.topics().len(),
            "health": health.totals(partitions()),
            "outages": Vec::from_iter(outages.take(LISTED_OUTAGES)),
            "latency_bounds_us": LATENCY_BOUNDS_US,
            "nodes": nodes,
        }))
    }

    async fn node(&self, broker: &Broker) -> Value {
        let load = self.lookups.call(broker.id, DescribeLoadRequest {}).await;
        let shard = |it: ShardLoad| {
            json!({
                "busy_us": it.busy_us,
                "produced_bytes": it.produced_bytes,
                "fetched_bytes": it.fetched_bytes,
                "produce_counts": it.produce_counts,
                "connections": it.connections,
                "replicas": it.replicas,
                "leaders": it.leaders,
                "stored_bytes": it.stored_bytes,
                "memory_bytes": it.memory_bytes,
            })
        };
        json!({
            "id": broker.id,
            "epoch": broker.epoch,
            "address": broker.endpoints.first().map(|it| format!("{}:{}", it.host, it.port)),
            "rack": broker.rack,
            "is_voter": broker.is_voter,
            "is_live": self.lookups.image.is_live(broker.id),
            "shards": load.unwrap_or_default().shards.into_iter().map(shard).collect::<Value>(),
        })
    }
}
