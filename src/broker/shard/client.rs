//! How a shard's components reach other components, shards and nodes without depending on them.

use std::net::Ipv4Addr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use ringlane_coordinator as coordinator;
use ringlane_coordinator::{Call, Reply, partition_for};
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::messages::PartitionProduceResponse;
use ringlane_protocol::{NodeId, Request};
use ringlane_runtime::{Awaited, ReplyTo, reply_channel};

use super::{Message, Shard};
use crate::internal_client::InternalRequest;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends messages and requests from a shard, and gives no access to its state. Once the shard is gone,
/// nothing is answered.
#[derive(Clone)]
pub struct ShardClient(pub(super) Weak<Shard>);

impl ShardClient {
    /// See [`Shard::send`].
    pub fn send(&self, to: usize, message: Message) {
        if let Some(shard) = self.0.upgrade() {
            shard.send(to, message);
        }
    }

    pub fn ask<T: Send + 'static>(
        &self,
        to: usize,
        message: impl FnOnce(ReplyTo<T>) -> Message,
    ) -> Awaited<T> {
        let (reply, awaited) = reply_channel();
        self.send(to, message(reply));
        awaited
    }

    /// Calls a Kafka API of any node. `None` if there is no answer in time.
    pub async fn call<R: InternalRequest>(
        &self,
        node: NodeId,
        request: &R,
        limit: Duration,
    ) -> Option<R::Response> {
        self.0
            .upgrade()?
            .internal_client()
            .call(node, request, limit)
            .await
    }

    /// See [`InternalClient::produce`](crate::internal_client::InternalClient::produce).
    pub async fn produce(
        &self,
        leader: NodeId,
        partition: (&str, i32),
        batch: Bytes,
        limit: Duration,
    ) -> Option<PartitionProduceResponse> {
        self.0
            .upgrade()?
            .internal_client()
            .produce(leader, partition, batch, limit)
            .await
    }

    /// See [`Shard::ask_group`].
    pub async fn ask_group<R>(&self, group: &str, request: R) -> Option<R::Response>
    where
        R: InternalRequest<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        self.0.upgrade()?.ask_group(group, request).await
    }

    /// Asks the group coordinator of a partition that a shard of this node leads.
    pub async fn ask_groups_of<R>(
        &self,
        shard: usize,
        partition: i32,
        request: R,
    ) -> Option<R::Response>
    where
        R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        self.0
            .upgrade()?
            .ask_groups_of(shard, partition, request)
            .await
    }
}

impl Shard {
    /// Asks a group's coordinator, on whichever node it is. `None` if it gives no answer.
    pub async fn ask_group<R>(self: &Rc<Self>, group: &str, request: R) -> Option<R::Response>
    where
        R: InternalRequest<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        let topic = self.image().topic(GROUPS_TOPIC)?.clone();
        let partition = partition_for(group, topic.partitions.len() as i32);
        match topic.partition(partition)?.leader? {
            leader if leader == self.node.session.node => {
                let shard = self.route(&topic, partition).ok()?.shard;
                self.ask_groups_of(shard, partition, request).await
            }
            leader => {
                self.internal_client()
                    .call(leader, &request, CALL_TIMEOUT)
                    .await
            }
        }
    }

    async fn ask_groups_of<R>(
        self: &Rc<Self>,
        shard: usize,
        partition: i32,
        request: R,
    ) -> Option<R::Response>
    where
        R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        let call = Box::new(Call {
            version: *R::VERSIONS.end(),
            client_id: String::new(),
            client_host: Ipv4Addr::UNSPECIFIED.into(),
            principal: None,
            request: request.into(),
        });
        let reply = self.ask(shard, |reply| Message::Group(partition, call, reply));
        reply.await?.try_into().ok()
    }
}
