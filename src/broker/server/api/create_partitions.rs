//! CreatePartitions (KIP-195), forwarded to the controller.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, allow, authorize_each, with_message};
use super::mutation_quota::MutationQuota;
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for CreatePartitionsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.results,
            |topic| {
                authorizer
                    .require(Operation::Alter, Resource::Topic, &topic.name)
                    .map_err(with_message)
            },
        )
    }

    fn throttle(&mut self, context: &RequestContext, image: &Image) -> Admission<Self::Response> {
        let Some(quota) = MutationQuota::find(context, image, context.version() >= 3)
            .filter(|_| !self.validate_only)
        else {
            return Ok(allow());
        };
        let admit = |wanted: &CreatePartitionsTopic| {
            let added = image
                .topic(&wanted.name)
                .map(|it| (wanted.count.max(0) as usize).saturating_sub(it.partitions.len()));
            quota.admit(context, &wanted.name, added.unwrap_or(0))
        };
        let edits = authorize_each(
            self,
            context.version(),
            |it| &mut it.topics,
            |it| &mut it.results,
            admit,
        )?;
        Ok(edits.edit(move |response, context| {
            quota.settle(
                context,
                response.results.iter().map(|it| (&*it.name, it.error_code)),
            )
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |topic: CreatePartitionsTopic| CreatePartitionsTopicResult {
            name: topic.name,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        CreatePartitionsResponse {
            results: self.topics.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}
