//! Passing a group's requests to the shard that hosts its coordinator.

use futures::future::Either;

use crate::server::access::Access;
use crate::server::exchange::Exchange;
use crate::shard::Message;
use ringlane_common::security::Principal;
use ringlane_coordinator as coordinator;
use ringlane_coordinator::{Call, Reply};
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::{ErrorCode, Request};

pub(super) async fn coordinate<R>(exchange: &Exchange, request: R) -> R::Response
where
    R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
{
    let call = call_for(exchange, request);
    let Ok(response) = deliver(exchange, call).await.try_into() else {
        unreachable!("a reply is of its call's kind")
    };
    response
}

pub(super) fn call_for(exchange: &Exchange, request: impl Into<coordinator::Request>) -> Call {
    Call {
        version: exchange.version(),
        client_id: exchange.header.client_id.clone(),
        client_host: exchange.peer.address.ip(),
        principal: Access::limited(&exchange.peer, &exchange.shard().image())
            .map(|access| Principal::clone(&access.principal)),
        request: request.into(),
    }
}

pub(super) async fn deliver(exchange: &Exchange, call: Call) -> Reply {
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
    let _place = match reports_whole_groups(&call.request) {
        true => {
            let place = shard.pools.surveys.reserve(1).await;
            // Waits while earlier replies have overdrawn the pool.
            drop(shard.pools.inquiries.reserve(0).await);
            Some(place)
        }
        false => None,
    };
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

/// Whether a request of a few bytes may get a reply as large as a group.
fn reports_whole_groups(request: &coordinator::Request) -> bool {
    use coordinator::Request::*;
    match request {
        OffsetFetch(it) => it.topics.is_none() || it.groups.iter().any(|it| it.topics.is_none()),
        ListGroups(_) | DescribeGroups(_) | ConsumerGroupDescribe(_) | ShareGroupDescribe(_) => {
            true
        }
        _ => false,
    }
}
