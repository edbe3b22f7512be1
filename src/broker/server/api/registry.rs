//! CallRegistry: Ringlane's own API, with which commands reach the schema registry.

use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;
use ringlane_registry::api::{Refusal, Request};

use super::handler::{Admission, Handler, allow};
use crate::registry::Asker;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

fn response(outcome: Result<String, Refusal>) -> CallRegistryResponse {
    let (status, body) = outcome.map_or_else(|it| (it.status(), it.body()), |body| (200, body));
    CallRegistryResponse {
        status: status as i16,
        body: body.into(),
    }
}

impl Handler for CallRegistryRequest {
    /// The registry checks the ACLs of each subject.
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let asker = Asker {
            principal: (*context.connection.authenticator.principal()).clone(),
            actor: context.actor(),
        };
        let request = Request {
            method: self.method,
            target: self.target,
            body: self.body.into(),
        };
        response(context.shard().node.registry.call(request, asker).await)
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        response(Err(Refusal::new(500, error.to_string())))
    }
}
