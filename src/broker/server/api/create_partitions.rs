//! CreatePartitions (KIP-195), forwarded to the controller.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, authorize_each, with_message};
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
