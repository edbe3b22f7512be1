//! This node's health and traffic, for `ringlane cluster`. Topics that the client may not describe are left out.

use crate::server::access::Access;
use crate::server::exchange::Exchange;
use crate::shard::{TrafficReport, diagnose};
use ringlane_common::metrics::{Flow, busiest};
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::messages::*;

/// Of each kind. It is more than anyone reads, so that sums over nodes lack little.
const MAX_RATES: usize = 1000;

/// Gives a partition's topic, if it exists and the client may know of it.
fn namer<'a>(
    exchange: &'a Exchange,
    image: &'a Image,
) -> impl Fn(TopicIdPartition) -> Option<&'a str> {
    let access = Access::limited(&exchange.peer, image);
    move |key| {
        let name = &*image.topic_by_id(key.topic_id)?.name;
        let may = |access: &Access| access.may(Operation::Describe, Resource::Topic, name);
        access.as_ref().is_none_or(may).then_some(name)
    }
}

pub(super) async fn health(
    exchange: &Exchange,
    _: DescribeHealthRequest,
) -> DescribeHealthResponse {
    let node = &exchange.shard().node;
    let diagnosis = diagnose(&node.controller, &node.shards).await;
    let image = exchange.shard().image();
    let name_of = namer(exchange, &image);
    let damaged = diagnosis.damaged.into_iter().filter_map(|key| {
        Some(DamagedReplica {
            topic: name_of(key)?.into(),
            partition: key.partition,
        })
    });
    let impaired = image.live_brokers().filter(|broker| broker.is_impaired());
    let impaired = impaired.map(|broker| ImpairedNode {
        node_id: broker.id,
        is_disk_full: broker.is_disk_full,
        is_unreachable: broker.is_unreachable,
        cannot_dial: broker.cannot_dial,
    });
    DescribeHealthResponse {
        node_id: image.node_id,
        has_controller: node.controller.health().has_controller,
        problems: diagnosis.problems,
        damaged: damaged.collect(),
        impaired: impaired.collect(),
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

pub(super) async fn traffic(
    exchange: &Exchange,
    _: DescribeTrafficRequest,
) -> DescribeTrafficResponse {
    // A report is as large as the node's list of replicas.
    let _place = exchange.shard().pools.surveys.reserve(1).await;
    let report = TrafficReport::of_node(&exchange.shard().node.shards).await;
    let (report, image) = (report.unwrap_or_default(), exchange.shard().image());
    let name_of = namer(exchange, &image);
    let partitions: Vec<_> = (report.partition_rates.into_iter())
        .filter_map(|(key, flow)| Some(((name_of(key)?, key.partition), flow)))
        .collect();
    let whole = |(name, flow)| ((name, -1), flow);
    DescribeTrafficResponse {
        topics: rates(
            partitions
                .iter()
                .map(|&((name, _), flow)| ((name, -1), flow)),
        ),
        partitions: rates(partitions.into_iter()),
        users: rates(report.user_rates.into_iter().map(whole)),
        clients: rates(report.client_rates.into_iter().map(whole)),
        ..Default::default()
    }
}
