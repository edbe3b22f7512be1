//! OffsetFetch, for one group or for several (KIP-709), answered by the group coordinator.
//!
//! A named topic that the client may not describe gets an error. A request for all of a group's
//! topics leaves such a topic out.

use std::collections::HashMap;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, allow, authorize_each, take_denied};
use super::routing::group_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const FIRST_WITH_MANY_GROUPS: i16 = 8;

impl Handler for OffsetFetchRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        match version >= FIRST_WITH_MANY_GROUPS {
            true => authorize_many_groups(self, authorizer, version),
            false => authorize_one_group(self, authorizer),
        }
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

fn authorize_one_group(
    request: &mut OffsetFetchRequest,
    authorizer: &Authorizer,
) -> Admission<OffsetFetchResponse> {
    authorizer.require(Operation::Describe, Resource::Group, &request.group_id)?;
    let denied = take_denied(
        request.topics.as_mut().unwrap_or(&mut Vec::new()),
        |topic| authorizer.require(Operation::Describe, Resource::Topic, &topic.name),
        |topic, error_code| {
            let denied = |partition_index| OffsetFetchResponsePartition {
                partition_index,
                committed_offset: -1,
                error_code,
                ..Default::default()
            };
            OffsetFetchResponseTopic {
                name: topic.name,
                partitions: topic.partition_indexes.into_iter().map(denied).collect(),
            }
        },
    );
    Ok(
        allow::<OffsetFetchResponse>().filter(|response, authorizer| {
            response.topics.retain(|topic| {
                authorizer.allows(Operation::Describe, Resource::Topic, &topic.name)
            });
            response.topics.extend(denied);
        }),
    )
}

fn authorize_many_groups(
    request: &mut OffsetFetchRequest,
    authorizer: &Authorizer,
    version: i16,
) -> Admission<OffsetFetchResponse> {
    let edits = authorize_each(
        request,
        version,
        |request| &mut request.groups,
        |response| &mut response.groups,
        |group| authorizer.require(Operation::Describe, Resource::Group, &group.group_id),
    )?;
    let mut denied_by_group = HashMap::<String, Vec<_>>::new();
    for group in &mut request.groups {
        let denied = take_denied(
            group.topics.as_mut().unwrap_or(&mut Vec::new()),
            |topic| authorizer.require_on_topic(Operation::Describe, &topic.name, topic.topic_id),
            |topic, error_code| {
                let denied = |partition_index| OffsetFetchResponsePartitions {
                    partition_index,
                    committed_offset: -1,
                    error_code,
                    ..Default::default()
                };
                OffsetFetchResponseTopics {
                    name: topic.name,
                    topic_id: topic.topic_id,
                    partitions: topic.partition_indexes.into_iter().map(denied).collect(),
                }
            },
        );
        denied_by_group
            .entry(group.group_id.clone())
            .or_default()
            .extend(denied);
    }
    Ok(edits.filter(move |response, authorizer| {
        for group in response
            .groups
            .iter_mut()
            .filter(|group| group.error_code.is_ok())
        {
            // A topic without a name was asked for by its id, and has been checked above.
            group.topics.retain(|topic| {
                topic.name.is_empty()
                    || authorizer.allows(Operation::Describe, Resource::Topic, &topic.name)
            });
            group
                .topics
                .extend(denied_by_group.remove(&group.group_id).unwrap_or_default());
        }
    }))
}
