//! DescribeAcls, CreateAcls and DeleteAcls (KIP-140). The first is answered from the shard's image,
//! and the others are forwarded to the controller.

use ringlane_common::security::acl::{Acl, Filter, Operation};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, with_message};
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DescribeAclsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Describe)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let filter = Filter::new(DeleteAclsFilter {
            resource_type_filter: self.resource_type_filter,
            resource_name_filter: self.resource_name_filter.clone(),
            pattern_type_filter: self.pattern_type_filter,
            principal_filter: self.principal_filter.clone(),
            host_filter: self.host_filter.clone(),
            operation: self.operation,
            permission_type: self.permission_type,
        });
        let filter = filter.map_err(|problem| ApiError::new(ErrorCode::INVALID_REQUEST, problem));
        let found = match check_enabled(context).and(filter) {
            Ok(filter) => context.shard().image().acls.select(&filter).0,
            Err(error) => return self.error_response(context.version(), &error),
        };
        let description = |acl: &Acl| AclDescription {
            principal: acl.principal.clone(),
            host: acl.host.clone(),
            operation: acl.operation as i8,
            permission_type: acl.permission as i8,
        };
        let resources = found
            .chunk_by(|a, b| (a.resource, &a.name, a.pattern) == (b.resource, &b.name, b.pattern))
            .map(|acls| DescribeAclsResource {
                resource_type: acls[0].resource as i8,
                resource_name: acls[0].name.clone(),
                pattern_type: acls[0].pattern as i8,
                acls: acls.iter().map(|acl| description(acl)).collect(),
            });
        DescribeAclsResponse {
            error_message: None,
            resources: resources.collect(),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeAclsResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

impl Handler for CreateAclsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Alter)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        forward_if_enabled(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = AclCreationResult {
            error_code: error.code,
            error_message: error.message.clone(),
        };
        CreateAclsResponse {
            results: vec![failed; self.creations.len()],
            ..Default::default()
        }
    }
}

impl Handler for DeleteAclsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Alter)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        forward_if_enabled(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = DeleteAclsFilterResult {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        };
        DeleteAclsResponse {
            filter_results: vec![failed; self.filters.len()],
            ..Default::default()
        }
    }
}

fn check_enabled(context: &RequestContext) -> Result<(), ApiError> {
    match context.shard().image().settings.authorizer_enable {
        true => Ok(()),
        false => Err(ApiError::new(
            ErrorCode::SECURITY_DISABLED,
            "No authorizer is configured on the broker. Start it with authorizer.enable=true.",
        )),
    }
}

async fn forward_if_enabled<R: Handler>(context: &RequestContext, request: R) -> R::Response {
    match check_enabled(context) {
        Ok(()) => controller::forward(context, request).await,
        Err(error) => request.error_response(context.version(), &error),
    }
}
