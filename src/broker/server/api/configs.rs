//! DescribeConfigs and ListConfigResources.

use std::collections::HashSet;

use super::node_settings;
use super::routing::topic_named;
use crate::controller::{ResourceType, check_topic_name, names_this_node};
use crate::server::Server;
use crate::server::exchange::Exchange;
use ringlane_common::config::{Description, Overrides, Scope, Synonym};
use ringlane_metadata::Image;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_runtime::yield_if_due;

/// One setting of a response, in memory and encoded, without its documentation.
const SETTING_BYTES: usize = 300;

fn settings_of(
    server: &Server,
    image: &Image,
    resource: &DescribeConfigsResource,
) -> Result<Vec<Description>, ApiError> {
    let (name, none) = (resource.resource_name.as_str(), Overrides::new());
    Ok(match ResourceType::from_code(resource.resource_type)? {
        ResourceType::Topic => {
            check_topic_name(name)?;
            let topic = topic_named(image, name).map_err(|_| ApiError::unknown_topic())?;
            image
                .layers_of(topic)
                .describe(Scope::Topic, &topic.overrides)
        }
        ResourceType::Broker if name.is_empty() => image.layers.describe_cluster(),
        ResourceType::Broker => {
            names_this_node(image, name)?;
            let mut settings = image.layers.describe(Scope::Broker, &none);
            settings.extend(node_settings::describe(server, image));
            settings.sort_by_key(|setting| setting.name);
            settings
        }
        ResourceType::Group if name.is_empty() => {
            return Err(ApiError::new(
                ErrorCode::INVALID_REQUEST,
                "The group's id is empty.",
            ));
        }
        ResourceType::Group => image.layers.describe(
            Scope::Group,
            image.group_overrides.get(name).unwrap_or(&none),
        ),
    })
}

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let (image, pool) = (exchange.shard().image(), &exchange.shard().pools.inquiries);
    let synonym = |Synonym {
                       name,
                       value,
                       source,
                   }| DescribeConfigsSynonym {
        name: name.into(),
        value: Some(value),
        source: source as i8,
    };
    let result = |setting: Description| DescribeConfigsResourceResult {
        name: setting.name.into(),
        value: setting.value,
        read_only: setting.read_only,
        config_source: setting.source as i8,
        is_sensitive: false,
        synonyms: setting
            .synonyms
            .into_iter()
            .filter(|_| request.include_synonyms)
            .map(synonym)
            .collect(),
        config_type: setting.kind as i8,
        documentation: request
            .include_documentation
            .then_some(setting.documentation),
    };
    let (mut results, mut charge) = (Vec::new(), pool.overdraw(0));
    for resource in request.resources {
        // Each resource costs a few bytes to ask for, and thousands to describe.
        let too_many = || {
            ApiError::new(
                ErrorCode::POLICY_VIOLATION,
                "The response has outgrown the broker's memory for requests: ask for fewer resources at once.",
            )
        };
        let is_affordable = results.is_empty() || pool.used() < 2 * pool.capacity();
        let mut settings = if is_affordable {
            settings_of(&exchange.peer.server, &image, &resource)
        } else {
            Err(too_many())
        };
        let keys: HashSet<&str> = resource
            .configuration_keys
            .iter()
            .flatten()
            .map(String::as_str)
            .collect();
        let is_wanted = |setting: &Description| keys.is_empty() || keys.contains(setting.name);
        let configs: Vec<_> = settings
            .iter_mut()
            .flat_map(std::mem::take)
            .filter(is_wanted)
            .map(result)
            .collect();
        let copies =
            1 + usize::from(request.include_synonyms) + usize::from(request.include_documentation);
        charge.resize(charge.bytes() + configs.len() * copies * SETTING_BYTES);
        let (error_code, error_message) = ApiError::fields(settings);
        results.push(DescribeConfigsResult {
            error_code,
            error_message,
            resource_type: resource.resource_type,
            resource_name: resource.resource_name,
            configs,
        });
        yield_if_due().await;
    }
    DescribeConfigsResponse {
        results,
        ..Default::default()
    }
}

pub(super) async fn list_resources(
    exchange: &Exchange,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    /// Kafka's broker loggers and client metrics subscriptions, of which there are none here.
    const ALWAYS_EMPTY: [i8; 2] = [8, 16];
    let (image, types) = (exchange.shard().image(), &request.resource_types);
    if types
        .iter()
        .any(|code| ResourceType::from_code(*code).is_err() && !ALWAYS_EMPTY.contains(code))
    {
        return ListConfigResourcesResponse {
            error_code: ErrorCode::UNSUPPORTED_VERSION,
            ..Default::default()
        };
    }
    // Version 0 lists only client metrics subscriptions.
    let is_wanted = |kind: &ResourceType| {
        exchange.version() > 0 && (types.is_empty() || types.contains(&(*kind as i8)))
    };
    let list = |kind: ResourceType| {
        let names: Vec<String> = match kind {
            ResourceType::Topic => image.topics().map(|topic| topic.name.to_string()).collect(),
            ResourceType::Broker => image.brokers.keys().map(i32::to_string).collect(),
            ResourceType::Group => image.group_overrides.keys().cloned().collect(),
        };
        names.into_iter().map(move |resource_name| ConfigResource {
            resource_name,
            resource_type: kind as i8,
        })
    };
    ListConfigResourcesResponse {
        config_resources: ResourceType::ALL
            .into_iter()
            .filter(is_wanted)
            .flat_map(list)
            .collect(),
        ..Default::default()
    }
}
