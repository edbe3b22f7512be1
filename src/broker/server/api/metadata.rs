//! Metadata and DescribeTopicPartitions, answered from the shard's image.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::controller::create_on_first_use;
use super::{CLUSTER_OPERATIONS, TOPIC_OPERATIONS, operations};
use crate::controller::check_topic_name;
use crate::server::exchange::Exchange;
use ringlane_metadata::{Broker, Endpoint, Image, NO_LEADER, Partition, Topic, is_internal};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

/// A client is sent to the listener that matches the one it came through.
pub(super) fn endpoint<'a>(exchange: &Exchange, broker: &'a Broker) -> &'a Endpoint {
    broker
        .endpoints
        .get(exchange.peer.listener)
        .unwrap_or(&broker.endpoints[0])
}

fn missing(name: &str) -> ErrorCode {
    check_topic_name(name).map_or(ErrorCode::INVALID_TOPIC_EXCEPTION, |()| {
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    })
}

/// Every node takes admin requests, so clients are sent to the one that they are talking to.
pub(super) fn admin_node(image: &Image) -> i32 {
    let broker = image
        .live_broker(image.node_id)
        .or_else(|| image.live_brokers().next());
    broker.map_or(-1, |broker| broker.id)
}

fn leader_error(partition: &Partition) -> ErrorCode {
    if partition.leader == NO_LEADER {
        ErrorCode::LEADER_NOT_AVAILABLE
    } else {
        ErrorCode::NONE
    }
}

fn offline(image: &Image, partition: &Partition) -> Vec<i32> {
    partition
        .nodes()
        .filter(|&node| !image.is_live(node))
        .collect()
}

pub(super) async fn metadata(exchange: &Exchange, request: MetadataRequest) -> MetadataResponse {
    let shard = exchange.shard();
    let mut wanted = request
        .topics
        .filter(|topics| !topics.is_empty() || exchange.version() > 0);
    let mut seen = HashSet::new();
    wanted.iter_mut().for_each(|topics| {
        topics.retain(|topic| {
            seen.insert((
                topic.topic_id,
                topic.name.clone().filter(|_| topic.topic_id.is_nil()),
            ))
        })
    });

    let mut refusals = HashMap::new();
    let image = shard.image();
    if request.allow_auto_topic_creation && image.settings.auto_create_topics_enable {
        let named = wanted
            .iter()
            .flatten()
            .filter(|topic| topic.topic_id.is_nil())
            .filter_map(|topic| topic.name.as_ref());
        let absent: Vec<String> = named
            .filter(|name| image.topic(name).is_none() && check_topic_name(name).is_ok())
            .cloned()
            .collect();
        if !absent.is_empty() {
            refusals.extend(
                create_on_first_use(shard, absent)
                    .await
                    .into_iter()
                    .map(|failure| (failure.name, failure.error_code)),
            );
        }
    }

    let image = shard.image();
    let describe = |topic: &Topic| MetadataResponseTopic {
        topic_authorized_operations: operations(
            request.include_topic_authorized_operations,
            TOPIC_OPERATIONS,
        ),
        ..describe_topic(&image, topic)
    };
    let look_up = |MetadataRequestTopic { topic_id, name }| {
        let name = name.unwrap_or_default();
        let found = if topic_id.is_nil() {
            image.topic(&name)
        } else {
            image.topic_by_id(topic_id)
        };
        found
            .map(|topic| describe(topic))
            .unwrap_or_else(|| match topic_id.is_nil() {
                true => MetadataResponseTopic {
                    error_code: refusals
                        .get(&name)
                        .copied()
                        .unwrap_or_else(|| missing(&name)),
                    name: Some(name),
                    ..Default::default()
                },
                false => MetadataResponseTopic {
                    error_code: ErrorCode::UNKNOWN_TOPIC_ID,
                    name: None,
                    topic_id,
                    ..Default::default()
                },
            })
    };
    let broker = |broker: &Broker| {
        let Endpoint { host, port } = endpoint(exchange, broker).clone();
        MetadataResponseBroker {
            node_id: broker.id,
            host,
            port: port.into(),
            rack: broker.rack.clone(),
        }
    };
    MetadataResponse {
        brokers: image
            .live_brokers()
            .map(|registered| broker(registered))
            .collect(),
        cluster_id: Some(image.cluster_id.to_string()),
        controller_id: admin_node(&image),
        topics: match wanted {
            Some(wanted) => wanted.into_iter().map(look_up).collect(),
            None => image.topics().map(|topic| describe(topic)).collect(),
        },
        cluster_authorized_operations: operations(
            request.include_cluster_authorized_operations,
            CLUSTER_OPERATIONS,
        ),
        ..Default::default()
    }
}

fn describe_topic(image: &Image, topic: &Topic) -> MetadataResponseTopic {
    let partitions = topic
        .partitions
        .iter()
        .map(|partition| MetadataResponsePartition {
            partition_index: partition.index,
            leader_id: partition.leader,
            leader_epoch: partition.leader_epoch,
            error_code: leader_error(partition),
            replica_nodes: partition.nodes().collect(),
            isr_nodes: partition.isr.clone(),
            offline_replicas: offline(image, partition),
        });
    MetadataResponseTopic {
        name: Some(topic.name.to_string()),
        topic_id: topic.id,
        is_internal: is_internal(&topic.name),
        partitions: partitions.collect(),
        ..Default::default()
    }
}

pub(super) async fn describe_partitions(
    exchange: &Exchange,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let image = exchange.shard().image();
    let names: BTreeSet<&str> = request
        .topics
        .iter()
        .map(|topic| topic.name.as_str())
        .collect();
    let failed = |name: &str, error_code| DescribeTopicPartitionsResponseTopic {
        error_code,
        name: Some(name.into()),
        ..Default::default()
    };
    let is_stray = |cursor: &Cursor| {
        cursor.partition_index < 0
            || !(names.is_empty() || names.contains(cursor.topic_name.as_str()))
    };
    if request.cursor.as_ref().is_some_and(is_stray) {
        let topics = names
            .iter()
            .map(|name| failed(name, ErrorCode::INVALID_REQUEST))
            .collect();
        return DescribeTopicPartitionsResponse {
            topics,
            ..Default::default()
        };
    }

    let Cursor {
        topic_name: first_name,
        partition_index: first_index,
    } = request.cursor.unwrap_or_default();
    let names: Box<dyn Iterator<Item = &str>> = match names.is_empty() {
        true => Box::new(image.topics_from(&first_name).map(|topic| &*topic.name)),
        false => Box::new(names.range(first_name.as_str()..).copied()),
    };
    let mut room = request
        .response_partition_limit
        .clamp(1, image.settings.max_request_partition_size_limit) as usize;
    let mut response = DescribeTopicPartitionsResponse::default();
    for name in names {
        let from = if name == first_name {
            first_index as usize
        } else {
            0
        };
        let cursor = |index: usize| {
            Some(Cursor {
                topic_name: name.into(),
                partition_index: index as i32,
            })
        };
        if room == 0 {
            response.next_cursor = cursor(0);
            break;
        }
        let Some(topic) = image.topic(name) else {
            response.topics.push(failed(name, missing(name)));
            continue;
        };
        let page = page_of(&image, topic, from, room);
        room -= page.partitions.len();
        let end = from + page.partitions.len();
        response.topics.push(page);
        if end < topic.partitions.len() {
            response.next_cursor = cursor(end);
            break;
        }
    }
    response
}

fn page_of(
    image: &Image,
    topic: &Topic,
    from: usize,
    count: usize,
) -> DescribeTopicPartitionsResponseTopic {
    let partitions = topic
        .partitions
        .iter()
        .skip(from)
        .take(count)
        .map(|partition| DescribeTopicPartitionsResponsePartition {
            partition_index: partition.index,
            leader_id: partition.leader,
            leader_epoch: partition.leader_epoch,
            replica_nodes: partition.nodes().collect(),
            offline_replicas: offline(image, partition),
            isr_nodes: partition.isr.clone(),
            eligible_leader_replicas: Some(partition.elr.clone()),
            last_known_elr: Some(Vec::new()),
            ..Default::default()
        });
    DescribeTopicPartitionsResponseTopic {
        name: Some(topic.name.to_string()),
        topic_id: topic.id,
        is_internal: is_internal(&topic.name),
        partitions: partitions.collect(),
        topic_authorized_operations: TOPIC_OPERATIONS,
        ..Default::default()
    }
}
