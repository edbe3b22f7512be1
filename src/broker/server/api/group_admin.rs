//! ListGroups, DescribeGroups and DeleteGroups. The group coordinators on this node answer them.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, allow, authorize_each};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for ListGroupsRequest {
    /// Without Describe on the cluster, a client sees only the groups that it may describe.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        if authorizer.allows_on_cluster(Operation::Describe) {
            return Ok(allow());
        }
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            response.groups.retain(|group| {
                authorizer.allows(Operation::Describe, Resource::Group, &group.group_id)
            })
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for DescribeGroupsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let edits = authorize_each(
            self,
            version,
            |request| &mut request.groups,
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

impl Handler for DeleteGroupsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.groups_names,
            |response| &mut response.results,
            |group| authorizer.require(Operation::Delete, Resource::Group, group),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}
