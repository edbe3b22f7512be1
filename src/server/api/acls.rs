//! The ACL APIs, as Kafka answers them without an authorizer.

use crate::protocol::ErrorCode;
use crate::protocol::messages::*;
use crate::server::exchange::Exchange;

const DISABLED: ErrorCode = ErrorCode::SECURITY_DISABLED;

fn why() -> Option<String> {
    Some("No authorizer is configured on the broker.".into())
}

pub(super) async fn describe(_: &Exchange, _: DescribeAclsRequest) -> DescribeAclsResponse {
    DescribeAclsResponse {
        error_code: DISABLED,
        error_message: why(),
        ..Default::default()
    }
}

pub(super) async fn create(_: &Exchange, request: CreateAclsRequest) -> CreateAclsResponse {
    let refused = AclCreationResult {
        error_code: DISABLED,
        error_message: why(),
    };
    CreateAclsResponse {
        results: vec![refused; request.creations.len()],
        ..Default::default()
    }
}

pub(super) async fn delete(_: &Exchange, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let refused = DeleteAclsFilterResult {
        error_code: DISABLED,
        error_message: why(),
        ..Default::default()
    };
    DeleteAclsResponse {
        filter_results: vec![refused; request.filters.len()],
        ..Default::default()
    }
}
