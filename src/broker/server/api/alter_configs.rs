//! AlterConfigs (KIP-133) and IncrementalAlterConfigs (KIP-339), forwarded to the controller.
//!
//! A share group's dead-letter topic gets two checks here that the controller cannot make. The
//! client must have Write on that topic, and the group must not read it.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::MAX_ID_BYTES;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, dead_letter};

use super::describe_configs::require_on_config_resource;
use super::handler::{Admission, Handler, authorize_each, with_message};
use super::routing::controller;
use crate::controller::ResourceType;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

/// The two requests have the same field names, in different types.
macro_rules! alter_configs_handler {
    ($request:ty) => {
        impl Handler for $request {
            fn authorize(
                &mut self,
                authorizer: &Authorizer,
                version: i16,
            ) -> Admission<Self::Response> {
                authorize_each(
                    self,
                    version,
                    |request| &mut request.resources,
                    |response| &mut response.responses,
                    |resource| {
                        let (kind, name) = (resource.resource_type, &resource.resource_name);
                        let configs = resource.configs.iter().map(|it| (&it.name, &it.value));
                        require_to_alter(authorizer, kind, name, configs).map_err(with_message)
                    },
                )
            }

            async fn handle(mut self, context: &RequestContext) -> Self::Response {
                let mut rejected = Vec::new();
                for index in (0..self.resources.len()).rev() {
                    let resource = &self.resources[index];
                    let (kind, name) = (resource.resource_type, &resource.resource_name);
                    let configs = resource.configs.iter().map(|it| (&it.name, &it.value));
                    if let Err(error) = check_dead_letter_loop(context, kind, name, configs).await {
                        let name = self.resources.remove(index).resource_name;
                        rejected.push(failed_resource(kind, name, &error));
                    }
                }
                let mut response = controller::forward(context, self).await;
                response.responses.extend(rejected);
                response
            }

            fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
                let failed = (self.resources.into_iter())
                    .map(|it| failed_resource(it.resource_type, it.resource_name, error));
                Self::Response {
                    responses: failed.collect(),
                    ..Default::default()
                }
            }
        }
    };
}

alter_configs_handler!(AlterConfigsRequest);
alter_configs_handler!(IncrementalAlterConfigsRequest);

fn failed_resource(
    resource_type: i8,
    resource_name: String,
    error: &ApiError,
) -> AlterConfigsResourceResponse {
    AlterConfigsResourceResponse {
        error_code: error.code,
        error_message: error.message.clone(),
        resource_type,
        resource_name,
    }
}

fn require_to_alter<'a>(
    authorizer: &Authorizer,
    resource_type: i8,
    name: &str,
    configs: impl Iterator<Item = (&'a String, &'a Option<String>)>,
) -> Result<(), ErrorCode> {
    require_on_config_resource(authorizer, Operation::AlterConfigs, resource_type, name)?;
    // The broker writes dead letters with no ACL check, so naming their topic needs Write on it.
    // Test: `naming_a_dead_letter_topic_needs_the_right_to_write_there`.
    configs
        .filter(|(config, _)| config.trim() == dead_letter::NAME)
        .filter_map(|(_, topic)| {
            topic
                .as_deref()
                .map(str::trim)
                .filter(|topic| !topic.is_empty())
        })
        .try_for_each(|topic| authorizer.require(Operation::Write, Resource::Topic, topic))
}

/// Fails if the configs give a group a dead-letter topic that the group reads.
async fn check_dead_letter_loop<'a>(
    context: &RequestContext,
    resource_type: i8,
    name: &str,
    mut configs: impl Iterator<Item = (&'a String, &'a Option<String>)>,
) -> Result<(), ApiError> {
    if resource_type == ResourceType::Group as i8
        && let Some((_, Some(topic))) = configs.find(|(config, _)| *config == dead_letter::NAME)
        && group_reads_topic(context, name, topic.trim()).await
    {
        let message = format!(
            "The group reads {topic}, so dead letters written there would come back to it for ever."
        );
        return Err(ApiError::new(ErrorCode::INVALID_CONFIG, message));
    }
    Ok(())
}

/// False if the coordinator does not answer. That is safe, because a share partition never writes
/// dead letters to its own topic.
async fn group_reads_topic(context: &RequestContext, group: &str, topic: &str) -> bool {
    if group.len() > MAX_ID_BYTES {
        return false;
    }
    let request = DescribeShareGroupOffsetsRequest {
        groups: vec![DescribeShareGroupOffsetsRequestGroup {
            group_id: group.into(),
            topics: None,
        }],
    };
    let response = context
        .shard()
        .ask_group(group, request)
        .await
        .unwrap_or_default();
    let mut topics = response.groups.iter().flat_map(|group| &group.topics);
    if topics.any(|read| read.topic_name == topic) {
        return true;
    }
    // A subscribed topic that does not exist yet has no share partition, so check the subscriptions
    // too.
    let request = ShareGroupDescribeRequest {
        group_ids: vec![group.into()],
        ..Default::default()
    };
    let response = context
        .shard()
        .ask_group(group, request)
        .await
        .unwrap_or_default();
    let mut members = response.groups.iter().flat_map(|group| &group.members);
    members.any(|member| {
        member
            .subscribed_topic_names
            .iter()
            .any(|name| name == topic)
    })
}
