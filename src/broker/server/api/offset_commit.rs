//! OffsetCommit, answered by the group coordinator.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, authorize_each};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for OffsetCommitRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require_on_topic(Operation::Read, &topic.name, topic.topic_id),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}
