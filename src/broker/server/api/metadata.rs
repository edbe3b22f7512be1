//! Metadata, answered from the shard's image. It creates the topics that it names, if the request
//! and `auto.create.topics.enable` allow that.

use std::collections::{HashMap, HashSet};

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::{Broker, Endpoint, Image, Partition, Topic, is_internal, is_reserved};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, NodeId};

use super::auto_creation;
use super::handler::{Admission, Handler, allow, take_denied};
use crate::controller::check_topic_name;
use crate::server::authorizer::{
    Authorizer, CLUSTER_OPERATIONS, TOPIC_OPERATIONS, authorized_operations,
};
use crate::server::request_context::RequestContext;

impl Handler for MetadataRequest {
    /// A listing of all topics leaves out those that the client may not describe.
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let image = authorizer.image;
        let auto_creates =
            self.allow_auto_topic_creation && image.settings.auto_create_topics_enable;
        let check = |topic: &MetadataRequestTopic| {
            let name = topic.name.as_deref().unwrap_or_default();
            authorizer.require_on_topic(Operation::Describe, name, topic.topic_id)?;
            let is_new = auto_creates && topic.topic_id.is_nil() && image.topic(name).is_none();
            match is_new && !authorizer.allows_on_cluster(Operation::Create) {
                true => authorizer.require(Operation::Create, Resource::Topic, name),
                false => Ok(()),
            }
        };
        let denied = self
            .topics
            .as_mut()
            .map(|topics| take_denied(topics, check, failed_topic))
            .unwrap_or_default();
        // In version 0 an empty list means all topics, so if every topic was denied, the handler
        // lists topics that were not asked for.
        let was_emptied =
            version == 0 && !denied.is_empty() && self.topics.iter().all(Vec::is_empty);
        Ok(
            allow::<Self::Response>().filter(move |response, authorizer| {
                response.topics.retain_mut(|topic| {
                    let name = topic.name.as_deref().unwrap_or_default();
                    authorizer.filter_operations(
                        &mut topic.topic_authorized_operations,
                        Resource::Topic,
                        name,
                    );
                    !was_emptied && authorizer.allows(Operation::Describe, Resource::Topic, name)
                });
                response.topics.extend(denied);
                authorizer.filter_cluster_operations(&mut response.cluster_authorized_operations);
            }),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let shard = context.shard();
        let mut requested = self
            .topics
            .filter(|topics| !topics.is_empty() || context.version() > 0);
        let mut seen = HashSet::new();
        requested.iter_mut().for_each(|topics| {
            topics.retain(|topic| {
                seen.insert((
                    topic.topic_id,
                    topic.name.clone().filter(|_| topic.topic_id.is_nil()),
                ))
            })
        });

        let mut creation_errors = HashMap::new();
        let image = shard.image();
        if self.allow_auto_topic_creation && image.settings.auto_create_topics_enable {
            let named = requested
                .iter()
                .flatten()
                .filter(|topic| topic.topic_id.is_nil())
                .filter_map(|topic| topic.name.as_ref());
            let absent: Vec<String> = named
                .filter(|name| {
                    image.topic(name).is_none()
                        && check_topic_name(name).is_ok()
                        && !is_reserved(name)
                })
                .cloned()
                .collect();
            if !absent.is_empty() {
                creation_errors = auto_creation::create(context, absent).await;
            }
        }

        let image = shard.image();
        let describe = |topic: &Topic| MetadataResponseTopic {
            topic_authorized_operations: authorized_operations(
                self.include_topic_authorized_operations,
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
            if let Some(topic) = found {
                return describe(topic);
            }
            let code = match topic_id.is_nil() {
                true => creation_errors
                    .get(&name)
                    .copied()
                    .unwrap_or_else(|| missing_topic_error(&name)),
                false => ErrorCode::UNKNOWN_TOPIC_ID,
            };
            let name = Some(name);
            failed_topic(MetadataRequestTopic { topic_id, name }, code)
        };
        let broker = |broker: &Broker| {
            let Endpoint { host, port } = context.endpoint_of(broker).clone();
            MetadataResponseBroker {
                node_id: broker.id.0,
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
            controller_id: NodeId::to_raw(advertised_controller(&image)),
            topics: match requested {
                Some(requested) => requested.into_iter().map(look_up).collect(),
                None => image.topics().map(|topic| describe(topic)).collect(),
            },
            cluster_authorized_operations: authorized_operations(
                self.include_cluster_authorized_operations,
                CLUSTER_OPERATIONS,
            ),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let topics = self.topics.into_iter().flatten();
        MetadataResponse {
            topics: topics
                .map(|topic| failed_topic(topic, error.code))
                .collect(),
            ..Default::default()
        }
    }
}

/// A topic that was asked for by id gets no name.
fn failed_topic(
    MetadataRequestTopic { topic_id, name }: MetadataRequestTopic,
    error_code: ErrorCode,
) -> MetadataResponseTopic {
    MetadataResponseTopic {
        error_code,
        name: name.filter(|_| topic_id.is_nil()),
        topic_id,
        ..Default::default()
    }
}

fn describe_topic(image: &Image, topic: &Topic) -> MetadataResponseTopic {
    let partitions = topic
        .partitions
        .iter()
        .map(|partition| MetadataResponsePartition {
            partition_index: partition.index,
            leader_id: NodeId::to_raw(live_leader(image, partition)),
            leader_epoch: partition.leader_epoch.0,
            error_code: leader_error(image, partition),
            replica_nodes: partition.nodes().map(|node| node.0).collect(),
            isr_nodes: NodeId::to_raw_list(&partition.isr),
            offline_replicas: offline_replicas(image, partition),
        });
    MetadataResponseTopic {
        name: Some(topic.name.to_string()),
        topic_id: topic.id,
        is_internal: is_internal(&topic.name),
        partitions: partitions.collect(),
        ..Default::default()
    }
}

/// A fenced node is not among the response's brokers, but it leads until the controller has reached the partition.
pub(super) fn live_leader(image: &Image, partition: &Partition) -> Option<NodeId> {
    image
        .serving_leader(partition)
        .filter(|&node| image.is_live(node))
}

fn leader_error(image: &Image, partition: &Partition) -> ErrorCode {
    if live_leader(image, partition).is_none() {
        ErrorCode::LEADER_NOT_AVAILABLE
    } else {
        ErrorCode::NONE
    }
}

pub(super) fn offline_replicas(image: &Image, partition: &Partition) -> Vec<i32> {
    partition
        .nodes()
        .filter(|&node| !image.is_live(node))
        .map(|node| node.0)
        .collect()
}

pub(super) fn missing_topic_error(name: &str) -> ErrorCode {
    check_topic_name(name).map_or(ErrorCode::INVALID_TOPIC_EXCEPTION, |()| {
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    })
}

/// The `controller_id` that clients are given. Every node forwards admin requests to the
/// controller, so a node names itself while it is live.
pub(super) fn advertised_controller(image: &Image) -> Option<NodeId> {
    let broker = image
        .live_broker(image.node_id)
        .or_else(|| image.live_brokers().next());
    broker.map(|broker| broker.id)
}
