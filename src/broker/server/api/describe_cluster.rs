//! DescribeCluster (KIP-700), answered from the shard's image.

use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, NodeId};

use super::handler::{Admission, Handler, allow};
use super::metadata::advertised_controller;
use crate::server::authorizer::{Authorizer, CLUSTER_OPERATIONS, authorized_operations};
use crate::server::request_context::RequestContext;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

impl Handler for DescribeClusterRequest {
    /// Open to every client, as Metadata lists the same brokers.
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            authorizer.filter_cluster_operations(&mut response.cluster_authorized_operations)
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        if self.endpoint_type != BROKER_ENDPOINTS {
            let code = match self.endpoint_type {
                CONTROLLER_ENDPOINTS => ErrorCode::MISMATCHED_ENDPOINT_TYPE,
                _ => ErrorCode::UNSUPPORTED_ENDPOINT_TYPE,
            };
            let error = ApiError::new(code, "Only brokers have endpoints for clients.");
            return self.error_response(context.version(), &error);
        }
        let image = context.shard().image();
        let brokers = image
            .brokers
            .values()
            .filter(|broker| self.include_fenced_brokers || image.is_live(broker.id));
        let brokers = brokers.map(|broker| {
            let endpoint = context.endpoint_of(broker);
            DescribeClusterBroker {
                broker_id: broker.id.0,
                host: endpoint.host.clone(),
                port: endpoint.port.into(),
                rack: broker.rack.clone(),
                is_fenced: !image.is_live(broker.id),
            }
        });
        DescribeClusterResponse {
            cluster_id: image.cluster_id.to_string(),
            controller_id: NodeId::to_raw(advertised_controller(&image)),
            brokers: brokers.collect(),
            cluster_authorized_operations: authorized_operations(
                self.include_cluster_authorized_operations,
                CLUSTER_OPERATIONS,
            ),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeClusterResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}
