//! CreateTopics, forwarded to the controller.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, authorize_each, with_message};
use super::mutation_quota::MutationQuota;
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for CreateTopicsRequest {
    /// A new topic's configs are returned only to a client that may describe them (KIP-525).
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let may_create_any = authorizer.allows_on_cluster(Operation::Create);
        let edits = authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| match may_create_any {
                true => Ok(()),
                false => authorizer
                    .require(Operation::Create, Resource::Topic, &topic.name)
                    .map_err(with_message),
            },
        )?;
        Ok(edits.filter(|response, authorizer| {
            for topic in &mut response.topics {
                if topic.error_code.is_ok()
                    && !authorizer.allows(Operation::DescribeConfigs, Resource::Topic, &topic.name)
                {
                    *topic = CreatableTopicResult {
                        name: topic.name.clone(),
                        topic_id: topic.topic_id,
                        error_message: None,
                        topic_config_error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                        ..Default::default()
                    };
                }
            }
        }))
    }

    fn throttle(&mut self, context: &RequestContext, image: &Image) -> Admission<Self::Response> {
        let Some(quota) = MutationQuota::find(context, image, context.version() >= 6)
            .filter(|_| !self.validate_only)
        else {
            return Ok(allow());
        };
        let partitions =
            |topic: &CreatableTopic| match (topic.assignments.len(), topic.num_partitions) {
                _ if image.topic(&topic.name).is_some() => 0,
                (0, ..=0) => image.settings.num_partitions as usize,
                (0, count) => count as usize,
                (assigned, _) => assigned,
            };
        let admit = |topic: &CreatableTopic| quota.admit(context, &topic.name, partitions(topic));
        let edits = authorize_each(
            self,
            context.version(),
            |it| &mut it.topics,
            |it| &mut it.topics,
            admit,
        )?;
        Ok(edits.edit(move |response, context| {
            quota.settle(
                context,
                response.topics.iter().map(|it| (&*it.name, it.error_code)),
            )
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |topic: CreatableTopic| CreatableTopicResult {
            name: topic.name,
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        };
        CreateTopicsResponse {
            topics: self.topics.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}
