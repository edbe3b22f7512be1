//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: the classic rebalance protocol. Each needs Read
//! on the group, and is answered by the group coordinator.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, Rejection, allow};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for JoinGroupRequest {
    /// Unlike the coordinator's errors, a denial has an empty member id and an empty protocol name.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        match authorizer.require(Operation::Read, Resource::Group, &self.group_id) {
            Ok(()) => Ok(allow()),
            Err(error_code) => Err(Rejection::response(JoinGroupResponse {
                error_code,
                ..Default::default()
            })),
        }
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for SyncGroupRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for HeartbeatRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for LeaveGroupRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}
