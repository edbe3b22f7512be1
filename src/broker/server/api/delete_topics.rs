//! DeleteTopics, by name or by id, forwarded to the controller.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};
use uuid::Uuid;

use super::handler::{Admission, Handler, allow, authorize_each, take_denied};
use super::mutation_quota::MutationQuota;
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DeleteTopicsRequest {
    /// A client that may describe a topic, but not delete it, is told if it does not exist, and is
    /// given the name for its id.
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        if authorizer.allows_on_cluster(Operation::Delete) {
            return Ok(allow());
        }
        let image = authorizer.image;
        let check = |name: &str, id: Uuid| {
            authorizer
                .require_on_topic(Operation::Delete, name, id)
                .map_err(|code| {
                    let is_visibly_missing = image.topic(name).is_none()
                        && authorizer.allows(Operation::Describe, Resource::Topic, name);
                    match id.is_nil() && is_visibly_missing {
                        true => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                        false => code,
                    }
                })
        };
        // Each version has only one of the two lists.
        if self.topics.is_empty() {
            return authorize_each(
                self,
                version,
                |request| &mut request.topic_names,
                |response| &mut response.responses,
                |name| check(name, Uuid::nil()),
            );
        }
        let denied = take_denied(
            &mut self.topics,
            |topic| check(topic.name.as_deref().unwrap_or_default(), topic.topic_id),
            |DeleteTopicState { name, topic_id }, code| {
                let visible = image
                    .topic_by_id(topic_id)
                    .filter(|_| authorizer.allows_on_topic_id(Operation::Describe, topic_id));
                let name = name.or(visible.map(|topic| topic.name.to_string()));
                failed_topic(DeleteTopicState { name, topic_id }, &code.into())
            },
        );
        allow::<Self::Response>()
            .append_or_reject(&self.topics, denied, |response| &mut response.responses)
    }

    fn throttle(&mut self, context: &RequestContext, image: &Image) -> Admission<Self::Response> {
        let version = context.version();
        let Some(quota) = MutationQuota::find(context, image, version >= 5) else {
            return Ok(allow());
        };
        let admit = |name: Option<&str>, id| match name
            .map_or(image.topic_by_id(id), |it| image.topic(it))
        {
            Some(topic) => quota.admit(context, &topic.name, topic.partitions.len()),
            None => Ok(()),
        };
        let edits = match self.topics.is_empty() {
            true => authorize_each(
                self,
                version,
                |it| &mut it.topic_names,
                |it| &mut it.responses,
                |it| admit(Some(it), Uuid::nil()),
            ),
            false => authorize_each(
                self,
                version,
                |it| &mut it.topics,
                |it| &mut it.responses,
                |it| admit(it.name.as_deref(), it.topic_id),
            ),
        }?;
        Ok(edits.edit(move |response, context| {
            quota.settle(
                context,
                response
                    .responses
                    .iter()
                    .filter_map(|it| Some((it.name.as_deref()?, it.error_code))),
            )
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let named = self.topic_names.into_iter().map(|name| DeleteTopicState {
            name: Some(name),
            ..Default::default()
        });
        let topics = self.topics.into_iter().chain(named);
        DeleteTopicsResponse {
            responses: topics.map(|topic| failed_topic(topic, error)).collect(),
            ..Default::default()
        }
    }
}

fn failed_topic(topic: DeleteTopicState, error: &ApiError) -> DeletableTopicResult {
    DeletableTopicResult {
        name: topic.name,
        topic_id: topic.topic_id,
        error_code: error.code,
        error_message: error.message.clone(),
    }
}
