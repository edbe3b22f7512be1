//! DescribeTopicPartitions (KIP-966): topics' partitions from the shard's image, a page at a time.

use std::collections::BTreeSet;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::{Image, Topic, is_internal};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, NodeId};

use super::handler::{Admission, Handler, Rejection, allow, take_denied};
use super::metadata::{live_leader, missing_topic_error, offline_replicas};
use crate::server::authorizer::{Authorizer, TOPIC_OPERATIONS};
use crate::server::request_context::RequestContext;

impl Handler for DescribeTopicPartitionsRequest {
    /// Rewrites the request to name only topics that the client may describe. Filtering the
    /// response would not do, because its cursor could name a hidden topic. Test:
    /// `listings_and_their_cursors_name_only_what_may_be_described`.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let first = self.cursor.clone().unwrap_or_default().topic_name;
        let named: BTreeSet<_> = self.topics.iter().map(|topic| topic.name.clone()).collect();
        if self.cursor.is_some() && !named.is_empty() && !named.contains(&first) {
            // The handler rejects this cursor without looking at any topic.
            return Ok(allow());
        }
        let mut names: Vec<String> = named.range(first.clone()..).cloned().collect();
        let denied = take_denied(
            &mut names,
            |name| authorizer.require(Operation::Describe, Resource::Topic, name),
            |name, code| failed_topic(&name, code),
        );
        if named.is_empty() {
            let visible = authorizer.image.topics_from(&first).filter(|topic| {
                authorizer.allows(Operation::Describe, Resource::Topic, &topic.name)
            });
            // More topics than fit in a page, so that the next cursor has one to name.
            let enough = authorizer.image.settings.max_request_partition_size_limit as usize + 2;
            names = visible
                .take(enough)
                .map(|topic| topic.name.to_string())
                .collect();
        }
        // To the handler, an empty list would mean all topics.
        if names.is_empty() {
            return Err(Rejection::response(DescribeTopicPartitionsResponse {
                topics: denied,
                ..Default::default()
            }));
        }
        self.cursor.take_if(|_| names[0] != first);
        self.topics = names
            .into_iter()
            .map(|name| TopicRequest { name })
            .collect();
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            for topic in &mut response.topics {
                let name = topic.name.as_deref().unwrap_or_default();
                authorizer.filter_operations(
                    &mut topic.topic_authorized_operations,
                    Resource::Topic,
                    name,
                );
            }
            response.topics.extend(denied);
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let image = context.shard().image();
        let names: BTreeSet<&str> = self
            .topics
            .iter()
            .map(|topic| topic.name.as_str())
            .collect();
        let is_invalid = |cursor: &Cursor| {
            cursor.partition_index < 0
                || !(names.is_empty() || names.contains(cursor.topic_name.as_str()))
        };
        if self.cursor.as_ref().is_some_and(is_invalid) {
            return self.error_response(context.version(), &ErrorCode::INVALID_REQUEST.into());
        }

        let Cursor {
            topic_name: first_name,
            partition_index: first_index,
        } = self.cursor.unwrap_or_default();
        let names: Box<dyn Iterator<Item = &str>> = match names.is_empty() {
            true => Box::new(image.topics_from(&first_name).map(|topic| &*topic.name)),
            false => Box::new(names.range(first_name.as_str()..).copied()),
        };
        let mut room =
            self.response_partition_limit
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
                response
                    .topics
                    .push(failed_topic(name, missing_topic_error(name)));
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

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let names: BTreeSet<&str> = self.topics.iter().map(|topic| &*topic.name).collect();
        let topics = names.into_iter().map(|name| failed_topic(name, error.code));
        DescribeTopicPartitionsResponse {
            topics: topics.collect(),
            ..Default::default()
        }
    }
}

fn failed_topic(name: &str, error_code: ErrorCode) -> DescribeTopicPartitionsResponseTopic {
    DescribeTopicPartitionsResponseTopic {
        error_code,
        name: Some(name.into()),
        ..Default::default()
    }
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
            leader_id: NodeId::to_raw(live_leader(image, partition)),
            leader_epoch: partition.leader_epoch.0,
            replica_nodes: partition.nodes().map(|node| node.0).collect(),
            offline_replicas: offline_replicas(image, partition),
            isr_nodes: NodeId::to_raw_list(&partition.isr),
            eligible_leader_replicas: Some(NodeId::to_raw_list(&partition.elr)),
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
