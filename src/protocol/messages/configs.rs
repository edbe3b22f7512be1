//! Describing and altering the settings of topics, brokers and groups (KIP-133, KIP-339).

use super::*;

structs! {
    DescribeConfigsRequest {
        resources: Vec<DescribeConfigsResource>,
        include_synonyms: bool,
        include_documentation: bool [3..],
    }
    DescribeConfigsResource {
        resource_type: i8,
        resource_name: String,
        configuration_keys: Option<Vec<String>> = empty(),
    }
    DescribeConfigsResponse {
        throttle_time_ms: i32,
        results: Vec<DescribeConfigsResult>,
    }
    DescribeConfigsResult {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        resource_type: i8,
        resource_name: String,
        configs: Vec<DescribeConfigsResourceResult>,
    }
    DescribeConfigsResourceResult {
        name: String,
        value: Option<String> = empty(),
        read_only: bool,
        config_source: i8 = -1,
        is_sensitive: bool,
        synonyms: Vec<DescribeConfigsSynonym>,
        config_type: i8 [3..],
        documentation: Option<String> [3..] = empty(),
    }
    DescribeConfigsSynonym {
        name: String,
        value: Option<String> = empty(),
        source: i8,
    }
}

structs! {
    AlterConfigsRequest {
        resources: Vec<AlterConfigsResource>,
        validate_only: bool,
    }
    AlterConfigsResource {
        resource_type: i8,
        resource_name: String,
        configs: Vec<AlterableConfig>,
    }
    AlterableConfig {
        name: String,
        value: Option<String> = empty(),
    }
    AlterConfigsResponse {
        throttle_time_ms: i32,
        responses: Vec<AlterConfigsResourceResponse>,
    }
    AlterConfigsResourceResponse {
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        resource_type: i8,
        resource_name: String,
    }
}

structs! {
    IncrementalAlterConfigsRequest {
        resources: Vec<IncrementalAlterConfigsResource>,
        validate_only: bool,
    }
    IncrementalAlterConfigsResource {
        resource_type: i8,
        resource_name: String,
        configs: Vec<IncrementalAlterableConfig>,
    }
    IncrementalAlterableConfig {
        name: String,
        config_operation: i8,
        value: Option<String> = empty(),
    }
    IncrementalAlterConfigsResponse {
        throttle_time_ms: i32,
        responses: Vec<AlterConfigsResourceResponse>,
    }
}

structs! {
    ListConfigResourcesRequest {
        resource_types: Vec<i8> [1..],
    }
    ListConfigResourcesResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        config_resources: Vec<ConfigResource>,
    }
    ConfigResource {
        resource_name: String,
        resource_type: i8 [1..] = 16,
    }
}
