//! Creating and deleting ACLs.

use std::collections::BTreeSet;

use ringlane_common::security::acl::{Acl, Filter};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_schema::cluster::MetadataRecordT;

use super::{ApiError, Draft, malformed};

const MAX_ACLS: usize = 100_000;
/// The ACLs that one request's filters may examine together, which bounds how long it holds the controller.
const MAX_EXAMINED: usize = 100 * MAX_ACLS;

fn too_many(problem: impl ToString) -> ApiError {
    ApiError::new(ErrorCode::POLICY_VIOLATION, problem)
}

fn deleted(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl {
        error_code: ErrorCode::NONE,
        error_message: None,
        resource_type: acl.resource as i8,
        resource_name: acl.name.clone(),
        pattern_type: acl.pattern as i8,
        principal: acl.principal.clone(),
        host: acl.host.clone(),
        operation: acl.operation as i8,
        permission_type: acl.permission as i8,
    }
}

impl Draft {
    pub(super) fn create_acls(&mut self, request: CreateAclsRequest) -> CreateAclsResponse {
        let create = |given| {
            let (error_code, error_message) = ApiError::fields(self.create_acl(given));
            AclCreationResult {
                error_code,
                error_message,
            }
        };
        CreateAclsResponse {
            results: request.creations.into_iter().map(create).collect(),
            ..Default::default()
        }
    }

    pub(super) fn create_acl(&mut self, given: AclCreation) -> Result<(), ApiError> {
        let acl = Acl::from_codes(given).map_err(malformed)?;
        acl.check().map_err(malformed)?;
        if acl.principal.starts_with("Group:") {
            self.require_version_2("An ACL for a group")?;
        }
        if !self.image.acls.contains(&acl) {
            if self.image.acls.count() >= MAX_ACLS {
                return Err(too_many(format!("A cluster has at most {MAX_ACLS} ACLs.")));
            }
            self.check_memory()?;
            self.write(MetadataRecordT::Acl(Box::new(acl.record(false))));
        }
        Ok(())
    }

    /// Each filter reports all that it matches, even if another matches that too.
    pub(super) fn delete_acls(&mut self, request: DeleteAclsRequest) -> DeleteAclsResponse {
        let (mut matching, mut examined, mut reported) = (BTreeSet::new(), 0, 0);
        let mut select = |given| {
            let filter = Filter::new(given).map_err(malformed)?;
            if examined >= MAX_EXAMINED || reported >= MAX_ACLS {
                return Err(too_many(
                    "The request has too many broad filters: send this one again.",
                ));
            }
            let (found, count) = self.image.acls.select(&filter);
            (examined, reported) = (examined + count, reported + found.len());
            matching.extend(found.iter().cloned());
            Ok(found)
        };
        let answer = |given| {
            let found = select(given);
            let matching_acls = found.iter().flatten().map(|acl| deleted(acl)).collect();
            let (error_code, error_message) = ApiError::fields(found);
            DeleteAclsFilterResult {
                error_code,
                error_message,
                matching_acls,
            }
        };
        let filter_results = request.filters.into_iter().map(answer).collect();
        // ACLs are removed from the last to the first, so that no list has to shift its tail.
        for acl in matching.into_iter().rev() {
            self.write(MetadataRecordT::Acl(Box::new(acl.record(true))));
        }
        DeleteAclsResponse {
            filter_results,
            ..Default::default()
        }
    }
}
