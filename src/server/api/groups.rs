//! Finding a group's coordinator, and passing requests to the shard that hosts it.

use futures::future::Either;

use super::controller::create_on_first_use;
use super::metadata::endpoint;
use crate::cluster::{Fault, GROUPS_TOPIC};
use crate::coordinator::{self, Call, Reply, partition_for};
use crate::protocol::messages::*;
use crate::protocol::{ErrorCode, Request};
use crate::server::exchange::Exchange;
use crate::shard::Message;

const GROUP_KEY: i8 = 0;
const FIRST_WITH_MANY_KEYS: i16 = 4;

pub(super) async fn coordinate<R>(exchange: &Exchange, request: R) -> R::Response
where
    R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
{
    let call = Call {
        version: exchange.version(),
        client_id: exchange.header.client_id.clone(),
        client_host: exchange.peer.address.ip(),
        request: request.into(),
    };
    let Ok(response) = deliver(exchange, call).await.try_into() else {
        unreachable!("a reply is of its call's kind")
    };
    response
}

async fn deliver(exchange: &Exchange, call: Call) -> Reply {
    let shard = exchange.shard();
    // A broker lists the groups that it coordinates, which may be none.
    let is_listing = matches!(call.request, coordinator::Request::ListGroups(_));
    let elsewhere = if is_listing {
        ErrorCode::NONE
    } else {
        ErrorCode::NOT_COORDINATOR
    };
    let Some(topic) = shard.image().topic(GROUPS_TOPIC).cloned() else {
        return call.refuse(elsewhere);
    };
    let is_led_here = |index| {
        topic
            .partition(index)
            .is_some_and(|partition| partition.leader == shard.node.session.node)
    };
    let may_wait_long = matches!(
        call.request,
        coordinator::Request::JoinGroup(_) | coordinator::Request::SyncGroup(_)
    );
    let (parts, gather) = call.split(topic.partitions.len() as i32);
    let send = |(partition, call): (i32, Call)| match shard.route(&topic, partition) {
        Ok(route) if is_led_here(partition) => Either::Left(shard.ask(route.shard, |reply| {
            Message::Group(partition, Box::new(call), reply)
        })),
        _ => Either::Right(std::future::ready(Some(call.refuse(elsewhere)))),
    };
    let awaited: Vec<_> = parts.into_iter().map(send).collect();
    if may_wait_long {
        exchange.release_request();
    }
    let mut replies = Vec::with_capacity(awaited.len());
    for reply in awaited {
        replies.push(reply.await.expect("a coordinator answers every call"));
    }
    gather.merge(replies)
}

pub(super) async fn find_coordinator(
    exchange: &Exchange,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let shard = exchange.shard();
    let mut obstacle = None;
    if request.key_type != GROUP_KEY {
        obstacle = Some(Fault::new(
            ErrorCode::INVALID_REQUEST,
            "Only consumer groups have coordinators: transactions and share groups are not supported.",
        ));
    } else if shard.image().topic(GROUPS_TOPIC).is_none() {
        let failure = create_on_first_use(shard, vec![GROUPS_TOPIC.into()])
            .await
            .pop();
        let explain = |failure: CreatableTopicResult| {
            format!(
                "Cannot create {GROUPS_TOPIC}. {}",
                failure.error_message.unwrap_or_default()
            )
        };
        obstacle = failure
            .map(|failure| Fault::new(ErrorCode::COORDINATOR_NOT_AVAILABLE, explain(failure)));
    }
    let image = shard.image();
    let find = |key: String| {
        let leader = image
            .topic(GROUPS_TOPIC)
            .filter(|_| obstacle.is_none())
            .and_then(|topic| {
                image.brokers.get(
                    &topic
                        .partition(partition_for(&key, topic.partitions.len() as i32))?
                        .leader,
                )
            });
        let Some(broker) = leader else {
            let fault = obstacle.clone().unwrap_or_else(|| {
                Fault::new(
                    ErrorCode::COORDINATOR_NOT_AVAILABLE,
                    "The group's partition has no leader.",
                )
            });
            return Coordinator {
                key,
                node_id: -1,
                port: -1,
                error_code: fault.code,
                error_message: Some(fault.message),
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
        error_message,
        node_id,
        host,
        port,
        ..Default::default()
    }
}
