//! FindCoordinator.

use std::rc::Rc;

use super::controller::create_on_first_use;
use super::metadata::endpoint;
use crate::server::exchange::Exchange;
use crate::shard::Shard;
use ringlane_coordinator::partition_for;
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

/// Creates an internal topic, unless it exists.
pub(super) async fn provide(shard: &Rc<Shard>, topic: &str) -> Result<(), ApiError> {
    if shard.image().topic(topic).is_some() {
        return Ok(());
    }
    let Some(failure) = create_on_first_use(shard, vec![topic.into()]).await.pop() else {
        return Ok(());
    };
    let problem = format!(
        "Cannot create {topic}. {}",
        failure.error_message.unwrap_or_default()
    );
    Err(ApiError::new(ErrorCode::COORDINATOR_NOT_AVAILABLE, problem))
}

pub(super) async fn find(
    exchange: &Exchange,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let shard = exchange.shard();
    let topic = match request.key_type {
        GROUP_KEY => Some(GROUPS_TOPIC),
        TRANSACTION_KEY => Some(TRANSACTIONS_TOPIC),
        _ => None,
    };
    let obstacle = match topic {
        Some(topic) => provide(shard, topic).await.err(),
        None => Some(ApiError::new(
            ErrorCode::INVALID_REQUEST,
            "Only groups and transactional ids have coordinators.",
        )),
    };
    let image = shard.image();
    let find = |key: String| {
        let leader = topic
            .and_then(|topic| image.topic(topic))
            .filter(|_| obstacle.is_none())
            .and_then(|topic| {
                image.brokers.get(
                    &topic
                        .partition(partition_for(&key, topic.partitions.len() as i32))?
                        .leader,
                )
            });
        let Some(broker) = leader else {
            let error = obstacle.clone().unwrap_or_else(|| {
                ApiError::new(
                    ErrorCode::COORDINATOR_NOT_AVAILABLE,
                    "The key's partition has no leader.",
                )
            });
            return Coordinator {
                key,
                node_id: -1,
                port: -1,
                error_code: error.code,
                error_message: error.message,
                ..Default::default()
            };
        };
        let endpoint = endpoint(exchange, broker);
        Coordinator {
            key,
            node_id: broker.id,
            host: endpoint.host.clone(),
            port: endpoint.port.into(),
            ..Default::default()
        }
    };
    if exchange.version() >= FIRST_WITH_MANY_KEYS {
        return FindCoordinatorResponse {
            coordinators: request.coordinator_keys.into_iter().map(find).collect(),
            ..Default::default()
        };
    }
    let Coordinator {
        node_id,
        host,
        port,
        error_code,
        error_message,
        ..
    } = find(request.key);
    FindCoordinatorResponse {
        error_code,
        // In these versions Kafka gives the code's name on success.
        error_message: match error_code.is_ok() {
            true => Some("NONE".into()),
            false => error_message,
        },
        node_id,
        host,
        port,
        ..Default::default()
    }
}
