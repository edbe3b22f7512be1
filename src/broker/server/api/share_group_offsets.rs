//! DescribeShareGroupOffsets, AlterShareGroupOffsets and DeleteShareGroupOffsets (KIP-932),
//! answered by the group coordinator.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::future::join_all;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, NodeId};

use super::handler::{Admission, Handler, allow, authorize_each, take_denied};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(8);

impl Handler for DescribeShareGroupOffsetsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let edits = authorize_each(
            self,
            version,
            |request| &mut request.groups,
            |response| &mut response.groups,
            |group| authorizer.require(Operation::Describe, Resource::Group, &group.group_id),
        )?;
        let denied_topic = |topic: DescribeShareGroupOffsetsRequestTopic, error_code| {
            let denied = |partition_index| DescribeShareGroupOffsetsResponsePartition {
                partition_index,
                start_offset: -1,
                error_code,
                ..Default::default()
            };
            DescribeShareGroupOffsetsResponseTopic {
                topic_name: topic.topic_name,
                partitions: topic.partitions.into_iter().map(denied).collect(),
                ..Default::default()
            }
        };
        let mut denied_by_group = HashMap::<String, Vec<_>>::new();
        for group in &mut self.groups {
            if let Some(topics) = &mut group.topics {
                let denied = take_denied(
                    topics,
                    |topic| {
                        authorizer.require(Operation::Describe, Resource::Topic, &topic.topic_name)
                    },
                    denied_topic,
                );
                denied_by_group
                    .entry(group.group_id.clone())
                    .or_default()
                    .extend(denied);
            }
        }
        Ok(edits.filter(move |response, authorizer| {
            for group in &mut response.groups {
                group.topics.retain(|topic| {
                    authorizer.allows(Operation::Describe, Resource::Topic, &topic.topic_name)
                });
                group
                    .topics
                    .extend(denied_by_group.remove(&group.group_id).unwrap_or_default());
            }
        }))
    }

    /// The coordinator knows the group's share partitions, and the leader of each knows its lag.
    async fn handle(self, context: &RequestContext) -> Self::Response {
        let mut response = group_coordinator::handle(context, self).await;
        join_all(
            response
                .groups
                .iter_mut()
                .map(|group| add_lag(context, group)),
        )
        .await;
        response
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

/// A share partition whose leader does not answer keeps its stored start offset, and gets no lag.
async fn add_lag(context: &RequestContext, group: &mut DescribeShareGroupOffsetsResponseGroup) {
    let (shard, mut by_leader) = (context.shard(), BTreeMap::<NodeId, Vec<_>>::new());
    let image = shard.image();
    for topic in &mut group.topics {
        for described in topic
            .partitions
            .iter_mut()
            .filter(|it| it.start_offset >= 0)
        {
            let (topic_id, partition) = (topic.topic_id, described.partition_index);
            if let Some(leader) = image
                .topic_by_id(topic_id)
                .and_then(|it| it.partition(partition)?.leader)
            {
                let name = InspectedPartition {
                    topic_id,
                    partition,
                };
                by_leader.entry(leader).or_default().push((name, described));
            }
        }
    }
    let group_id = &group.group_id;
    let inspections = by_leader
        .into_iter()
        .map(|(leader, partitions)| async move {
            let (names, described): (_, Vec<_>) = partitions.into_iter().unzip();
            let request = InspectQueuesRequest {
                group_id: group_id.clone(),
                partitions: names,
            };
            let response = match leader == shard.node.session.node {
                true => request.handle(context).await,
                false => shard
                    .internal_client()
                    .call(leader, &request, INSPECT_TIMEOUT)
                    .await
                    .unwrap_or_default(),
            };
            for (described, inspected) in described.into_iter().zip(response.queues) {
                if inspected.error_code.is_ok() {
                    (described.start_offset, described.lag) =
                        (inspected.start_offset, inspected.counts.depth);
                    described.counts = inspected.counts;
                }
            }
        });
    join_all(inspections).await;
}

impl Handler for AlterShareGroupOffsetsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        let denied = take_denied(
            &mut self.topics,
            |topic| authorizer.require(Operation::Read, Resource::Topic, &topic.topic_name),
            |topic, error_code| {
                let partitions = topic.partitions.iter().map(|partition| {
                    AlterShareGroupOffsetsResponsePartition {
                        partition_index: partition.partition_index,
                        error_code,
                        ..Default::default()
                    }
                });
                AlterShareGroupOffsetsResponseTopic {
                    topic_name: topic.topic_name,
                    partitions: partitions.collect(),
                    ..Default::default()
                }
            },
        );
        allow::<Self::Response>()
            .append_or_reject(&self.topics, denied, |response| &mut response.responses)
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for DeleteShareGroupOffsetsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Delete, Resource::Group, &self.group_id)?;
        let denied = take_denied(
            &mut self.topics,
            |topic| authorizer.require(Operation::Read, Resource::Topic, &topic.topic_name),
            |topic, error_code| DeleteShareGroupOffsetsResponseTopic {
                topic_name: topic.topic_name,
                error_code,
                ..Default::default()
            },
        );
        allow::<Self::Response>()
            .append_or_reject(&self.topics, denied, |response| &mut response.responses)
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}
