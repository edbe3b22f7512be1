//! ConsumerGroupHeartbeat and ConsumerGroupDescribe: the consumer rebalance protocol (KIP-848). The
//! group coordinator answers both.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, authorize_each};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for ConsumerGroupHeartbeatRequest {
    /// A regular expression is not checked here: the coordinator matches it only against the topics
    /// that the member may describe.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        require_to_subscribe(authorizer, &self.group_id, &self.subscribed_topic_names)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for ConsumerGroupDescribeRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let edits = authorize_each(
            self,
            version,
            |request| &mut request.group_ids,
            |response| &mut response.groups,
            |group| authorizer.require(Operation::Describe, Resource::Group, group),
        )?;
        Ok(edits.filter(|response, authorizer| {
            for group in &mut response.groups {
                authorizer.filter_operations(
                    &mut group.authorized_operations,
                    Resource::Group,
                    &group.group_id,
                );
                if group
                    .members
                    .iter_mut()
                    .any(|member| subscribes_to_hidden_topics(authorizer, member))
                {
                    *group = DescribedConsumerGroup {
                        group_id: group.group_id.clone(),
                        error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                        error_message: Some(HIDDEN_TOPICS.into()),
                        ..Default::default()
                    };
                }
            }
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

pub(super) const HIDDEN_TOPICS: &str = "The group reads topics that the client may not describe.";

pub(super) fn require_to_subscribe(
    authorizer: &Authorizer,
    group: &str,
    topics: &Option<Vec<String>>,
) -> Result<(), ErrorCode> {
    authorizer.require(Operation::Read, Resource::Group, group)?;
    (topics.iter().flatten())
        .try_for_each(|topic| authorizer.require(Operation::Describe, Resource::Topic, topic))
}

/// Whether the assignment has a topic that the client may not describe.
pub(super) fn has_hidden_topics(authorizer: &Authorizer, assignment: &DescribedAssignment) -> bool {
    (assignment.topic_partitions.iter()).any(|topic| {
        authorizer
            .require(Operation::Describe, Resource::Topic, &topic.topic_name)
            .is_err()
    })
}

/// Whether the member is assigned a hidden topic that it subscribed to by name. Hidden topics that
/// only its regular expression matched are removed from its assignments instead.
fn subscribes_to_hidden_topics(authorizer: &Authorizer, member: &mut ConsumerGroupMember) -> bool {
    let named = &member.subscribed_topic_names;
    [&mut member.assignment, &mut member.target_assignment]
        .into_iter()
        .any(|assignment| {
            assignment.topic_partitions.retain(|topic| {
                authorizer.allows(Operation::Describe, Resource::Topic, &topic.topic_name)
                    || named.contains(&topic.topic_name)
            });
            has_hidden_topics(authorizer, assignment)
        })
}
