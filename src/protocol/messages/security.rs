//! ACLs (KIP-140), SCRAM credentials (KIP-554) and client quotas (KIP-546).

use super::*;

structs! {
    DescribeAclsRequest {
        resource_type_filter: i8,
        resource_name_filter: Option<String> = empty(),
        pattern_type_filter: i8 = 3,
        principal_filter: Option<String> = empty(),
        host_filter: Option<String> = empty(),
        operation: i8,
        permission_type: i8,
    }
    DescribeAclsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        resources: Vec<DescribeAclsResource>,
    }
    DescribeAclsResource {
        resource_type: i8,
        resource_name: String,
        pattern_type: i8 = 3,
        acls: Vec<AclDescription>,
    }
    AclDescription {
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
}

structs! {
    CreateAclsRequest {
        creations: Vec<AclCreation>,
    }
    AclCreation {
        resource_type: i8,
        resource_name: String,
        resource_pattern_type: i8 = 3,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
    CreateAclsResponse {
        throttle_time_ms: i32,
        results: Vec<AclCreationResult>,
    }
    AclCreationResult {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
    }
}

structs! {
    DeleteAclsRequest {
        filters: Vec<DeleteAclsFilter>,
    }
    DeleteAclsFilter {
        resource_type_filter: i8,
        resource_name_filter: Option<String> = empty(),
        pattern_type_filter: i8 = 3,
        principal_filter: Option<String> = empty(),
        host_filter: Option<String> = empty(),
        operation: i8,
        permission_type: i8,
    }
    DeleteAclsResponse {
        throttle_time_ms: i32,
        filter_results: Vec<DeleteAclsFilterResult>,
    }
    DeleteAclsFilterResult {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        matching_acls: Vec<DeleteAclsMatchingAcl>,
    }
    DeleteAclsMatchingAcl {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        resource_type: i8,
        resource_name: String,
        pattern_type: i8 = 3,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
}

structs! {
    DescribeUserScramCredentialsRequest {
        users: Option<Vec<UserName>> = empty(),
    }
    UserName {
        name: String,
    }
    DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        results: Vec<DescribeUserScramCredentialsResult>,
    }
    DescribeUserScramCredentialsResult {
        user: String,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        credential_infos: Vec<CredentialInfo>,
    }
    CredentialInfo {
        mechanism: i8,
        iterations: i32,
    }
}

structs! {
    AlterUserScramCredentialsRequest {
        deletions: Vec<ScramCredentialDeletion>,
        upsertions: Vec<ScramCredentialUpsertion>,
    }
    ScramCredentialDeletion {
        name: String,
        mechanism: i8,
    }
    ScramCredentialUpsertion {
        name: String,
        mechanism: i8,
        iterations: i32,
        salt: Bytes,
        salted_password: Bytes,
    }
    AlterUserScramCredentialsResponse {
        throttle_time_ms: i32,
        results: Vec<AlterUserScramCredentialsResult>,
    }
    AlterUserScramCredentialsResult {
        user: String,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
    }
}

structs! {
    DescribeClientQuotasRequest {
        components: Vec<ComponentData>,
        strict: bool,
    }
    ComponentData {
        entity_type: String,
        match_type: i8,
        r#match: Option<String> = empty(),
    }
    DescribeClientQuotasResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        entries: Option<Vec<DescribedQuotaEntry>> = empty(),
    }
    DescribedQuotaEntry {
        entity: Vec<EntityData>,
        values: Vec<ValueData>,
    }
    EntityData {
        entity_type: String,
        entity_name: Option<String> = empty(),
    }
    ValueData {
        key: String,
        value: f64,
    }
}

structs! {
    AlterClientQuotasRequest {
        entries: Vec<AlterQuotaEntry>,
        validate_only: bool,
    }
    AlterQuotaEntry {
        entity: Vec<EntityData>,
        ops: Vec<OpData>,
    }
    OpData {
        key: String,
        value: f64,
        remove: bool,
    }
    AlterClientQuotasResponse {
        throttle_time_ms: i32,
        entries: Vec<AlterQuotaEntryResult>,
    }
    AlterQuotaEntryResult {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        entity: Vec<EntityData>,
    }
}
