//! AlterPartitionReassignments and ListPartitionReassignments (KIP-455). The first is forwarded to
//! the controller, and the second is answered from the shard's image.

use std::collections::BTreeSet;

use ringlane_common::security::acl::Operation;
use ringlane_metadata::{Partition, Topic};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, NodeId};

use super::handler::{Admission, Handler, allow, with_message};
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for AlterPartitionReassignmentsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Alter)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        AlterPartitionReassignmentsResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

impl Handler for ListPartitionReassignmentsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::Describe)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let indexes = |topics: &'_ Vec<ListPartitionReassignmentsTopics>| {
            let named = topics.iter().flat_map(|topic| {
                topic
                    .partition_indexes
                    .iter()
                    .map(|&index| (topic.name.clone(), index))
            });
            named.collect::<BTreeSet<_>>()
        };
        let requested = self.topics.as_ref().map(indexes);
        let describe = |partition: &Partition| {
            let target = &partition.target_replicas;
            let removing: Vec<NodeId> = partition
                .nodes()
                .filter(|node| !target.contains(node))
                .collect();
            let adding = partition
                .adding_replicas
                .iter()
                .filter(|node| target.contains(node));
            OngoingPartitionReassignment {
                partition_index: partition.index,
                replicas: target.iter().chain(&removing).map(|node| node.0).collect(),
                adding_replicas: adding.map(|node| node.0).collect(),
                removing_replicas: NodeId::to_raw_list(&removing),
            }
        };
        let ongoing = |topic: &Topic| {
            let is_requested = |index| {
                requested
                    .as_ref()
                    .is_none_or(|requested| requested.contains(&(topic.name.to_string(), index)))
            };
            let moving = topic.partitions.iter().filter(|partition| {
                !partition.target_replicas.is_empty() && is_requested(partition.index)
            });
            let partitions: Vec<_> = moving.map(|partition| describe(partition)).collect();
            (!partitions.is_empty()).then(|| OngoingTopicReassignment {
                name: topic.name.to_string(),
                partitions,
            })
        };
        let topics = context
            .shard()
            .image()
            .topics()
            .filter_map(|topic| ongoing(topic))
            .collect();
        ListPartitionReassignmentsResponse {
            error_message: None,
            topics,
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        ListPartitionReassignmentsResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}
