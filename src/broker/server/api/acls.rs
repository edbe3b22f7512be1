//! DescribeAcls, CreateAcls and DeleteAcls.

use super::controller::{Refusable, forward};
use crate::server::exchange::Exchange;
use ringlane_common::security::acl::{Acl, Filter};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

fn check_enabled(exchange: &Exchange) -> Result<(), ApiError> {
    match exchange.shard().image().settings.authorizer_enable {
        true => Ok(()),
        false => Err(ApiError::new(
            ErrorCode::SECURITY_DISABLED,
            "No authorizer is configured on the broker. Start it with authorizer.enable=true.",
        )),
    }
}

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let filter = Filter::new(DeleteAclsFilter {
        resource_type_filter: request.resource_type_filter,
        resource_name_filter: request.resource_name_filter.clone(),
        pattern_type_filter: request.pattern_type_filter,
        principal_filter: request.principal_filter.clone(),
        host_filter: request.host_filter.clone(),
        operation: request.operation,
        permission_type: request.permission_type,
    });
    let filter = filter.map_err(|problem| ApiError::new(ErrorCode::INVALID_REQUEST, problem));
    let found = match check_enabled(exchange).and(filter) {
        Ok(filter) => exchange.shard().image().acls.select(&filter).0,
        Err(error) => return request.refuse(&error),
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

pub(super) async fn change<R: Refusable>(exchange: &Exchange, request: R) -> R::Response {
    match check_enabled(exchange) {
        Ok(()) => forward(exchange, request).await,
        Err(error) => request.refuse(&error),
    }
}

impl Refusable for DescribeAclsRequest {
    fn refuse(self, error: &ApiError) -> DescribeAclsResponse {
        DescribeAclsResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

impl Refusable for CreateAclsRequest {
    fn refuse(self, error: &ApiError) -> CreateAclsResponse {
        let refused = AclCreationResult {
            error_code: error.code,
            error_message: error.message.clone(),
        };
        CreateAclsResponse {
            results: vec![refused; self.creations.len()],
            ..Default::default()
        }
    }
}

impl Refusable for DeleteAclsRequest {
    fn refuse(self, error: &ApiError) -> DeleteAclsResponse {
        let refused = DeleteAclsFilterResult {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        };
        DeleteAclsResponse {
            filter_results: vec![refused; self.filters.len()],
            ..Default::default()
        }
    }
}
