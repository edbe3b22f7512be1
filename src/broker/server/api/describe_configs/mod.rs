//! DescribeConfigs (KIP-133), for topics, brokers and groups, answered from the shard's image.

mod node_settings;

use std::collections::HashSet;

use ringlane_common::config::{Description, Overrides, Scope, Synonym};
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_runtime::yield_if_due;

use super::handler::{Admission, Handler, authorize_each, with_message};
use super::routing::partitions::topic_by_name;
use crate::controller::{ResourceType, check_topic_name, names_this_node};
use crate::server::Server;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

/// The size of one setting in a response, in memory and encoded, without its documentation.
const SETTING_BYTES: usize = 300;
/// More than a topic or a group has. A broker has more, but there are few brokers.
const USUAL_SETTINGS: usize = 48;

impl Handler for DescribeConfigsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.resources,
            |response| &mut response.results,
            |resource| {
                let (resource_type, name) = (resource.resource_type, &resource.resource_name);
                require_on_config_resource(
                    authorizer,
                    Operation::DescribeConfigs,
                    resource_type,
                    name,
                )
                .map_err(with_message)
            },
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let copies =
            1 + usize::from(self.include_synonyms) + usize::from(self.include_documentation);
        let count_of = |resource: &DescribeConfigsResource| {
            let keys = resource.configuration_keys.as_ref().map_or(0, Vec::len);
            if keys > 0 {
                keys.min(USUAL_SETTINGS)
            } else {
                USUAL_SETTINGS
            }
        };
        let count: usize = self.resources.iter().map(count_of).sum();
        let reserved = (context.reserve_for_listing(count * copies * SETTING_BYTES)).await;
        let (image, pool) = (context.shard().image(), &context.shard().pools.listings);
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
                .filter(|_| self.include_synonyms)
                .map(synonym)
                .collect(),
            config_type: setting.kind as i8,
            documentation: self.include_documentation.then_some(setting.documentation),
        };
        let (mut results, mut bytes, mut beyond_reserved) = (Vec::new(), 0, pool.overdraw(0));
        for resource in self.resources {
            // Each resource costs a few bytes to ask for, and thousands to describe.
            let too_many = || {
                pool.note_shortage();
                ApiError::new(
                    ErrorCode::POLICY_VIOLATION,
                    "The response has outgrown the broker's memory for requests: ask for fewer resources at once.",
                )
            };
            let is_affordable = bytes < reserved || pool.borrowed_by_node() < pool.capacity();
            let mut settings = if is_affordable {
                settings_of(&context.connection.server, &image, &resource)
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
            bytes += configs.len() * copies * SETTING_BYTES;
            beyond_reserved.resize(bytes.saturating_sub(reserved));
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

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |resource: DescribeConfigsResource| DescribeConfigsResult {
            error_code: error.code,
            error_message: error.message.clone(),
            resource_type: resource.resource_type,
            resource_name: resource.resource_name,
            configs: Vec::new(),
        };
        DescribeConfigsResponse {
            results: self.resources.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}

/// A broker's configs, and those of an unknown type of resource, need the right on the cluster.
pub(super) fn require_on_config_resource(
    authorizer: &Authorizer,
    operation: Operation,
    resource_type: i8,
    name: &str,
) -> Result<(), ErrorCode> {
    match ResourceType::from_code(resource_type) {
        Ok(ResourceType::Topic) => authorizer.require(operation, Resource::Topic, name),
        Ok(ResourceType::Group) => authorizer.require(operation, Resource::Group, name),
        _ => authorizer.require_on_cluster(operation),
    }
}

fn settings_of(
    server: &Server,
    image: &Image,
    resource: &DescribeConfigsResource,
) -> Result<Vec<Description>, ApiError> {
    let (name, none) = (resource.resource_name.as_str(), Overrides::new());
    Ok(match ResourceType::from_code(resource.resource_type)? {
        ResourceType::Topic => {
            check_topic_name(name)?;
            let topic = topic_by_name(image, name).map_err(|_| ApiError::unknown_topic())?;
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
