//! ShareGroupHeartbeat and ShareGroupDescribe (KIP-932), answered by the group coordinator.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::consumer_group::{HIDDEN_TOPICS, has_hidden_topics, require_to_subscribe};
use super::handler::{Admission, Handler, allow, authorize_each};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for ShareGroupHeartbeatRequest {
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

impl Handler for ShareGroupDescribeRequest {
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
                    .iter()
                    .any(|member| has_hidden_topics(authorizer, &member.assignment))
                {
                    *group = DescribedShareGroup {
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
