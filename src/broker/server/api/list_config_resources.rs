//! ListConfigResources (KIP-1142), answered from the shard's image.

use ringlane_common::security::acl::Operation;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, NodeId};

use super::handler::{Admission, Handler, allow};
use crate::controller::ResourceType;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for ListConfigResourcesRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::DescribeConfigs)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        /// Kafka's broker loggers and client metrics subscriptions, of which there are none here.
        const ALWAYS_EMPTY: [i8; 2] = [8, 16];
        let (image, types) = (context.shard().image(), &self.resource_types);
        if types
            .iter()
            .any(|code| ResourceType::from_code(*code).is_err() && !ALWAYS_EMPTY.contains(code))
        {
            return self.error_response(context.version(), &ErrorCode::UNSUPPORTED_VERSION.into());
        }
        // Version 0 lists only client metrics subscriptions.
        let is_wanted = |kind: &ResourceType| {
            context.version() > 0 && (types.is_empty() || types.contains(&(*kind as i8)))
        };
        let list = |kind: ResourceType| {
            let names: Vec<String> = match kind {
                ResourceType::Topic => image.topics().map(|topic| topic.name.to_string()).collect(),
                ResourceType::Broker => image.brokers.keys().map(NodeId::to_string).collect(),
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

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        ListConfigResourcesResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}
