//! OffsetDelete (KIP-496), answered by the group coordinator.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, take_denied};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for OffsetDeleteRequest {
    /// The coordinator is asked even if every topic is denied, so the group's own errors are
    /// reported.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Delete, Resource::Group, &self.group_id)?;
        let denied = take_denied(
            &mut self.topics,
            |topic| authorizer.require(Operation::Read, Resource::Topic, &topic.name),
            denied_topic,
        );
        Ok(allow::<Self::Response>().append(denied, |response| &mut response.topics))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

fn denied_topic(
    topic: OffsetDeleteRequestTopic,
    error_code: ErrorCode,
) -> OffsetDeleteResponseTopic {
    let partitions = topic
        .partitions
        .iter()
        .map(|partition| OffsetDeleteResponsePartition {
            partition_index: partition.partition_index,
            error_code,
        });
    OffsetDeleteResponseTopic {
        name: topic.name,
        partitions: partitions.collect(),
    }
}
