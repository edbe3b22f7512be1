//! The client with which the broker calls the Kafka APIs of any node, itself included.
//!
//! Calls travel over the cluster port, reach the same handlers as clients' requests, and are bound by no ACL.

mod lookups;

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
pub use lookups::Lookups;
use ringlane_protocol::messages::*;
use ringlane_protocol::{NodeId, Request, decode_response, encode_request};
use ringlane_runtime::{Sender, reply_channel, timeout};

use crate::shard::{Message, Shard};

/// A request that the broker itself sends.
pub trait InternalRequest: Request {
    /// Every release that can share a cluster with this one must serve it, so it rises only with the
    /// cluster version.
    const VERSION: i16;
}

macro_rules! internal_requests {
    ($($request:ty = $version:literal,)*) => {$(
        impl InternalRequest for $request {
            const VERSION: i16 = $version;
        }

        const _: () = assert!(*<$request>::VERSIONS.start() <= $version && $version <= *<$request>::VERSIONS.end());
    )*};
}

internal_requests! {
    // The first version for brokers, which can ask only to verify (KIP-890).
    AddPartitionsToTxnRequest = 4,
    // These four are sent only from cluster version 2 on.
    AlterMirrorRequest = 0,
    BackupStepRequest = 0,
    DescribeMirrorsRequest = 0,
    MirrorStepRequest = 0,
    // The first that takes -1 for the default counts.
    CreateTopicsRequest = 4,
    ConsumerGroupDescribeRequest = 0,
    DescribeGroupsRequest = 5,
    DescribeLogDirsRequest = 2,
    // A node of the first release does not answer these three, which only the console sends.
    DescribeBackupRequest = 0,
    DescribeHealthRequest = 0,
    DescribeTrafficRequest = 0,
    DescribeLoadRequest = 0,
    // The first with lag.
    DescribeShareGroupOffsetsRequest = 1,
    // The first that names topics by id.
    FetchRequest = 13,
    FindCoordinatorRequest = 4,
    InspectQueuesRequest = 0,
    // The first with each group's type.
    ListGroupsRequest = 5,
    ListOffsetsRequest = 7,
    OffsetCommitRequest = 8,
    // The first that takes several groups.
    OffsetFetchRequest = 8,
    // It names topics by name, and has error messages.
    ProduceRequest = 9,
    ReadShareStateRequest = 0,
    ShareGroupDescribeRequest = 1,
    WriteShareStateRequest = 0,
    WriteTxnMarkersRequest = 1,
}

#[derive(Clone, Copy)]
pub enum InternalClient<'a> {
    /// For code that runs on this shard.
    OnShard(&'a Rc<Shard>),
    /// For other threads, whose calls this shard passes on.
    Through(&'a Sender<Message>),
}

impl InternalClient<'_> {
    /// `None` if there is no answer in time. The request may then have had its effect, or not.
    pub async fn call<R: InternalRequest>(
        self,
        node: NodeId,
        request: &R,
        limit: Duration,
    ) -> Option<R::Response> {
        let frame = without_size(encode_request(0, "", R::VERSION, request).into_parts())?;
        let (reply, awaited) = reply_channel();
        let message = Message::Call(node, frame, reply);
        match self {
            Self::OnShard(shard) => shard.send(shard.index, message),
            Self::Through(shard) => shard.send(message),
        }
        let response = without_size(timeout(limit, awaited).await??)?;
        let (_, response) =
            decode_response::<R>(&response, R::VERSION, &mut { usize::MAX }).ok()?;
        Some(response)
    }

    /// Appends a batch with `acks=all`. `limit` is for the leader, and its answer may take as long again.
    pub async fn produce(
        self,
        leader: NodeId,
        (topic, index): (&str, i32),
        batch: Bytes,
        limit: Duration,
    ) -> Option<PartitionProduceResponse> {
        let request = ProduceRequest {
            acks: -1,
            timeout_ms: limit.as_millis() as i32,
            topic_data: vec![TopicProduceData {
                name: topic.into(),
                partition_data: vec![PartitionProduceData {
                    index,
                    records: Some(batch),
                }],
                ..Default::default()
            }],
            ..Default::default()
        };
        let mut response = self.call(leader, &request, 2 * limit).await?;
        response.responses.pop()?.partition_responses.pop()
    }
}

fn without_size(parts: Vec<Bytes>) -> Option<Bytes> {
    let frame = Bytes::from(parts.concat());
    (frame.len() >= size_of::<i32>()).then(|| frame.slice(size_of::<i32>()..))
}
