//! Passes a group's requests to the shard that hosts its coordinator. A request for several groups
//! is split by their partitions of `__consumer_offsets`, and the replies are merged.

use std::time::Duration;

use futures::future::Either;
use ringlane_common::security::Principal;
use ringlane_coordinator as coordinator;
use ringlane_coordinator::{Call, Reply, partition_for};
use ringlane_metadata::{GROUPS_TOPIC, Image};
use ringlane_protocol::{ApiError, ErrorCode, Request};
use ringlane_runtime::{Budget, timeout};

use crate::server::request_context::RequestContext;
use crate::shard::Message;

pub async fn handle<R>(context: &RequestContext, request: R) -> R::Response
where
    R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
{
    into_response(send(context, new_call(context, request)).await)
}

/// The error responses of group APIs are defined in the coordinator's `group/call.rs`, because the
/// coordinator sends them too.
pub fn error_response<T: TryFrom<Reply>>(
    request: impl Into<coordinator::Request>,
    version: i16,
    error: &ApiError,
) -> T {
    into_response(request.into().error_response(version, error.clone()))
}

pub fn into_response<T: TryFrom<Reply>>(reply: Reply) -> T {
    let Ok(response) = reply.try_into() else {
        unreachable!("a reply is of its call's kind")
    };
    response
}

pub fn new_call(context: &RequestContext, request: impl Into<coordinator::Request>) -> Call {
    Call {
        version: context.version(),
        client_id: context.header.client_id.clone(),
        client_host: context.connection.address.ip(),
        principal: context
            .authorizer(&context.shard().image())
            .map(|authorizer| Principal::clone(&authorizer.principal)),
        request: request.into(),
    }
}

pub async fn send(context: &RequestContext, call: Call) -> Reply {
    let shard = context.shard();
    // A broker lists the groups that it coordinates, which may be none.
    let is_listing = matches!(call.request, coordinator::Request::ListGroups(_));
    let not_hosted = if is_listing {
        ErrorCode::NONE
    } else {
        ErrorCode::NOT_COORDINATOR
    };
    let Some(topic) = shard.image().topic(GROUPS_TOPIC).cloned() else {
        return call.refuse(not_hosted);
    };
    let is_led_here = |index| {
        topic
            .partition(index)
            .is_some_and(|partition| partition.is_led_by(shard.node.session.node))
    };
    let may_wait_long = matches!(
        call.request,
        coordinator::Request::JoinGroup(_) | coordinator::Request::SyncGroup(_)
    );
    let _permit = match may_get_large_reply(&call.request) {
        true => {
            let permit = shard.large_replies.reserve(1).await;
            until_replies_drain(&shard.pools.inquiries).await;
            Some(permit)
        }
        false => None,
    };
    let (parts, split) = call.split(topic.partitions.len() as i32);
    let send_part = |(partition, call): (i32, Call)| match shard.route(&topic, partition) {
        Ok(route) if is_led_here(partition) => Either::Left(shard.ask(route.shard, |reply| {
            Message::Group(partition, Box::new(call), reply)
        })),
        _ => Either::Right(std::future::ready(Some(call.refuse(not_hosted)))),
    };
    let awaited: Vec<_> = parts.into_iter().map(send_part).collect();
    if may_wait_long {
        context.release_request();
    }
    let mut replies = Vec::with_capacity(awaited.len());
    for reply in awaited {
        replies.push(reply.await.expect("a coordinator answers every call"));
    }
    split.merge(replies)
}

/// Waits while earlier large replies have overdrawn the pool. The wait is bounded, since the caller holds some of that
/// pool too, but it is long enough for clients that do not read their replies to be disconnected.
async fn until_replies_drain(pool: &Budget) {
    for _ in 0..30 {
        let step = Duration::from_millis(100);
        if pool.has_room(1) || timeout(step, pool.reserve(1)).await.is_some() {
            return;
        }
    }
}

/// Whether a request of a few bytes may get a reply as large as a whole group.
fn may_get_large_reply(request: &coordinator::Request) -> bool {
    use coordinator::Request::*;
    match request {
        OffsetFetch(it) => it.topics.is_none() || it.groups.iter().any(|it| it.topics.is_none()),
        DescribeShareGroupOffsets(it) => it.groups.iter().any(|it| it.topics.is_none()),
        ListGroups(_) | DescribeGroups(_) | ConsumerGroupDescribe(_) | ShareGroupDescribe(_) => {
            true
        }
        _ => false,
    }
}

/// The partition of `__consumer_offsets` that holds a group's offsets.
pub fn offsets_partition(image: &Image, group_id: &str) -> Option<i32> {
    Some(partition_for(
        group_id,
        image.topic(GROUPS_TOPIC)?.partitions.len() as i32,
    ))
}
