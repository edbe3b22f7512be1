//! FindCoordinator, for one key or for several (KIP-699). The first request for a type of key
//! creates its internal topic.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::partition_for;
use ringlane_metadata::{GROUPS_TOPIC, Image, TRANSACTIONS_TOPIC};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, Rejection, allow, authorize_each, with_message};
use super::routing::controller::ensure_internal_topic;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for FindCoordinatorRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let key_type = self.key_type;
        let check = |key: &String| match key_type {
            GROUP_KEY => authorizer.require(Operation::Describe, Resource::Group, key),
            TRANSACTION_KEY => {
                authorizer.require(Operation::Describe, Resource::TransactionalId, key)
            }
            _ => authorizer.require_on_cluster(Operation::ClusterAction),
        };
        if version < FIRST_WITH_MANY_KEYS {
            check(&self.key).map_err(with_message)?;
            return Ok(allow());
        }
        if self.coordinator_keys.is_empty() {
            // With no key to check, the handler would still create the internal topic.
            return Err(Rejection::response(FindCoordinatorResponse::default()));
        }
        // In these versions a denied key's message is empty, not null.
        authorize_each(
            self,
            version,
            |request| &mut request.coordinator_keys,
            |response| &mut response.coordinators,
            |key| check(key).map_err(|code| ApiError::new(code, "")),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let shard = context.shard();
        let topic = match self.key_type {
            GROUP_KEY => Ok(GROUPS_TOPIC),
            TRANSACTION_KEY => Ok(TRANSACTIONS_TOPIC),
            _ => Err(ApiError::new(
                ErrorCode::INVALID_REQUEST,
                "Only groups and transactional ids have coordinators.",
            )),
        };
        let topic = match topic {
            Ok(topic) => ensure_internal_topic(shard, topic).await.map(|()| topic),
            Err(error) => Err(error),
        };
        let image = shard.image();
        match topic {
            Ok(topic) => response(self, context.version(), |key| {
                find(context, &image, topic, key)
            }),
            Err(error) => self.error_response(context.version(), &error),
        }
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        response(self, version, |key| failed_key(key, error.clone()))
    }
}

/// A key's coordinator is the leader of its partition of the internal topic.
fn find(context: &RequestContext, image: &Image, topic: &str, key: String) -> Coordinator {
    let leader = image.topic(topic).and_then(|topic| {
        let partition = topic.partition(partition_for(&key, topic.partitions.len() as i32))?;
        image.brokers.get(&partition.leader?)
    });
    let Some(broker) = leader else {
        let message = "The key's partition has no leader.";
        return failed_key(
            key,
            ApiError::new(ErrorCode::COORDINATOR_NOT_AVAILABLE, message),
        );
    };
    let endpoint = context.endpoint_of(broker);
    Coordinator {
        key,
        node_id: broker.id.0,
        host: endpoint.host.clone(),
        port: endpoint.port.into(),
        ..Default::default()
    }
}

fn failed_key(key: String, error: ApiError) -> Coordinator {
    Coordinator {
        key,
        node_id: -1,
        port: -1,
        error_code: error.code,
        error_message: error.message,
        ..Default::default()
    }
}

fn response(
    request: FindCoordinatorRequest,
    version: i16,
    find: impl Fn(String) -> Coordinator,
) -> FindCoordinatorResponse {
    if version >= FIRST_WITH_MANY_KEYS {
        return FindCoordinatorResponse {
            coordinators: request.coordinator_keys.into_iter().map(find).collect(),
            ..Default::default()
        };
    }
    let found = find(request.key);
    FindCoordinatorResponse {
        error_code: found.error_code,
        // In these versions Kafka gives the code's name on success.
        error_message: match found.error_code.is_ok() {
            true => Some("NONE".into()),
            false => found.error_message,
        },
        node_id: found.node_id,
        host: found.host,
        port: found.port,
        ..Default::default()
    }
}
