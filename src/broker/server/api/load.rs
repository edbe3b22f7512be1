//! This node's load, for the console of any node.

use crate::server::exchange::Exchange;
use crate::shard::Message;
use ringlane_common::metrics::Metrics;
use ringlane_protocol::messages::*;

pub(super) async fn describe(exchange: &Exchange, _: DescribeLoadRequest) -> DescribeLoadResponse {
    let shard = exchange.shard();
    let asked = (0..shard.node.shards.len()).map(|index| shard.ask(index, Message::Metrics));
    let answers = futures::future::join_all(asked).await;
    DescribeLoadResponse {
        shards: answers
            .into_iter()
            .map(|it| load(it.unwrap_or_default()))
            .collect(),
        ..Default::default()
    }
}

fn load(metrics: Metrics) -> ShardLoad {
    ShardLoad {
        busy_us: metrics.busy_seconds.as_micros() as i64,
        produced_bytes: metrics.produced_bytes as i64,
        fetched_bytes: metrics.fetched_bytes as i64,
        produce_counts: metrics
            .produce_seconds
            .counts
            .map(|count| count as i64)
            .into(),
        connections: metrics.connections as i64,
        replicas: metrics.partitions as i64,
        leaders: metrics.leaders as i64,
        stored_bytes: metrics.stored_bytes as i64,
        memory_bytes: metrics.memory_bytes.values().sum::<u64>() as i64,
    }
}
