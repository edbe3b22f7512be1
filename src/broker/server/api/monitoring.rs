//! DescribeLoad, DescribeHealth and DescribeTraffic: Ringlane's own APIs, which report on this node
//! to the console and to `ringlane cluster`. Topics that the client may not describe are left out.

use futures::future::join_all;
use ringlane_common::metrics::{Flow, Metrics, busiest};
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, TopicIdPartition};

use super::handler::{Admission, Handler, allow};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::shard::{Message, TrafficReport, diagnose};

/// The most entries in each list of DescribeTraffic. It is far more than is shown, so that sums
/// over the nodes miss little.
const MAX_RATES: usize = 1000;

impl Handler for DescribeLoadRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::ClusterAction)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let shard = context.shard();
        let asked = (0..shard.node.shards.len()).map(|index| shard.ask(index, Message::Metrics));
        let answers = join_all(asked).await;
        DescribeLoadResponse {
            shards: answers
                .into_iter()
                .map(|it| shard_load(it.unwrap_or_default()))
                .collect(),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeLoadResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}

impl Handler for DescribeHealthRequest {
    /// Open to every client. The handler leaves out hidden topics.
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let node = &context.shard().node;
        let diagnosis = diagnose(&node.controller, &node.shards).await;
        let image = context.shard().image();
        let name_of = visible_topic_names(context, &image);
        let damaged = diagnosis.damaged.into_iter().filter_map(|key| {
            Some(DamagedReplica {
                topic: name_of(key)?.into(),
                partition: key.partition,
            })
        });
        let impaired = image.live_brokers().filter(|broker| broker.is_impaired());
        let impaired = impaired.map(|broker| ImpairedNode {
            node_id: broker.id.0,
            is_disk_full: broker.impairment.is_disk_full,
            is_unreachable: broker.impairment.is_unreachable,
            cannot_dial: broker.impairment.cannot_dial,
        });
        DescribeHealthResponse {
            node_id: image.node_id.0,
            has_controller: node.controller.health().has_controller,
            problems: diagnosis.problems,
            damaged: damaged.collect(),
            impaired: impaired.collect(),
        }
    }

    /// The response has no error code.
    fn error_response(self, _: i16, _: &ApiError) -> Self::Response {
        DescribeHealthResponse::default()
    }
}

impl Handler for DescribeTrafficRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::Describe)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        // A report is as large as the node's list of replicas, so only a few are built at once.
        let _permit = context.shard().large_replies.reserve(1).await;
        let report = TrafficReport::of_node(&context.shard().node.shards).await;
        let (report, image) = (report.unwrap_or_default(), context.shard().image());
        let name_of = visible_topic_names(context, &image);
        let partitions: Vec<_> = (report.partition_rates.into_iter())
            .filter_map(|(key, flow)| Some(((name_of(key)?, key.partition), flow)))
            .collect();
        let without_partition = |(name, flow)| ((name, -1), flow);
        DescribeTrafficResponse {
            topics: rates(
                partitions
                    .iter()
                    .map(|&((name, _), flow)| ((name, -1), flow)),
            ),
            partitions: rates(partitions.into_iter()),
            users: rates(report.user_rates.into_iter().map(without_partition)),
            clients: rates(report.client_rates.into_iter().map(without_partition)),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeTrafficResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}

/// Returns a lookup of a partition's topic name, which fails unless the client may describe the
/// topic.
fn visible_topic_names<'a>(
    context: &'a RequestContext,
    image: &'a Image,
) -> impl Fn(TopicIdPartition) -> Option<&'a str> {
    let authorizer = context.authorizer(image);
    move |key| {
        let name = &*image.topic_by_id(key.topic_id)?.name;
        let is_visible =
            |authorizer: &Authorizer| authorizer.allows(Operation::Describe, Resource::Topic, name);
        authorizer.as_ref().is_none_or(is_visible).then_some(name)
    }
}

fn rates<N: Into<String> + std::hash::Hash + Ord>(
    flows: impl Iterator<Item = ((N, i32), Flow)>,
) -> Vec<TrafficRate> {
    let rate = |((name, partition), flow): ((N, i32), Flow)| TrafficRate {
        name: name.into(),
        partition,
        produced_bytes: flow.produced_bytes,
        produced_records: flow.produced_records,
        fetched_bytes: flow.fetched_bytes,
        requests: flow.requests,
    };
    busiest(flows, MAX_RATES).into_iter().map(rate).collect()
}

fn shard_load(metrics: Metrics) -> ShardLoad {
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
