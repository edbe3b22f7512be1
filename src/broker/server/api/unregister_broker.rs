//! UnregisterBroker (KIP-631), forwarded to the controller.

use ringlane_common::security::acl::Operation;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;

use super::handler::{Admission, Handler, allow, with_message};
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for UnregisterBrokerRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Alter)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        UnregisterBrokerResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}
