//! The APIs that the broker serves, and the handler of each.

mod acls;
mod cluster;
mod configs;
mod controller;
mod coordinators;
mod empty_batches;
mod fetch;
mod groups;
mod guard;
mod load;
#[cfg(test)]
mod manual;
mod markers;
mod metadata;
mod monitoring;
mod node_settings;
mod offsets;
mod produce;
mod producers;
mod quotas;
mod record_errors;
mod routing;
mod session;
mod session_cache;
mod share_admin;
mod share_fetch;
mod transactions;
mod users;
mod verification;
mod versions;

use std::rc::Rc;

use bytes::Bytes;

pub(super) use guard::SharedTopics;
pub(super) use session_cache::{SessionCache, SessionLinks, Sessions};

use super::connection::{Peer, Pending};
use super::exchange::Exchange;
use super::oversize::Oversize;
use super::{Hangup, login};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, HeaderError, Request, RequestHeader};

pub(super) struct Started {
    pub response: Pending,
    /// Its work is under way, and later requests like it need not wait. Any other does nothing
    /// until it is polled.
    pub may_overlap: bool,
}

macro_rules! served {
    ($($request:ty => $handler:path,)*) => {
        /// Each in every version that the codec knows.
        const SERVED: &[ApiKey] = &[ApiKey::Produce, $(<$request>::KEY,)*];

        fn in_turn(peer: Rc<Peer>, header: RequestHeader, body: Bytes) -> Option<Pending> {
            match header.api_key {
                api if api.is_between_nodes() && !peer.is_node => None,
                $(<$request>::KEY => Some(Box::pin(async move {
                    let (exchange, mut request) = Exchange::open::<$request>(peer, header, body).await?;
                    exchange.shard().catch_up();
                    let answer = guard::screen(&exchange, &exchange.shard().image(), &mut request);
                    let response = match answer {
                        Ok(amendments) => amendments.apply(&exchange, $handler(&exchange, request).await),
                        Err(refusal) => *refusal,
                    };
                    Ok(exchange.respond::<$request>(&response))
                })),)*
                _ => None,
            }
        }
    };
}

served! {
    FetchRequest => fetch::fetch,
    ListOffsetsRequest => offsets::list,
    MetadataRequest => metadata::metadata,
    OffsetCommitRequest => groups::coordinate,
    OffsetFetchRequest => groups::coordinate,
    FindCoordinatorRequest => coordinators::find,
    JoinGroupRequest => groups::coordinate,
    HeartbeatRequest => groups::coordinate,
    LeaveGroupRequest => groups::coordinate,
    SyncGroupRequest => groups::coordinate,
    DescribeGroupsRequest => groups::coordinate,
    ListGroupsRequest => groups::coordinate,
    SaslHandshakeRequest => login::handshake,
    ApiVersionsRequest => versions::list,
    CreateTopicsRequest => controller::forward,
    DeleteTopicsRequest => controller::forward,
    DeleteRecordsRequest => offsets::delete_records,
    InitProducerIdRequest => producers::init,
    OffsetForLeaderEpochRequest => offsets::for_leader_epoch,
    AddPartitionsToTxnRequest => transactions::add_partitions,
    AddOffsetsToTxnRequest => transactions::add_offsets,
    EndTxnRequest => transactions::end,
    WriteTxnMarkersRequest => markers::write,
    TxnOffsetCommitRequest => verification::commit_offsets,
    DescribeAclsRequest => acls::describe,
    CreateAclsRequest => acls::change,
    DeleteAclsRequest => acls::change,
    DescribeConfigsRequest => configs::describe,
    AlterConfigsRequest => share_admin::alter_settings,
    AlterReplicaLogDirsRequest => cluster::alter_log_dirs,
    DescribeLogDirsRequest => cluster::describe_log_dirs,
    SaslAuthenticateRequest => login::authenticate,
    CreatePartitionsRequest => controller::forward,
    DeleteGroupsRequest => groups::coordinate,
    ElectLeadersRequest => controller::forward,
    IncrementalAlterConfigsRequest => share_admin::alter_settings,
    AlterPartitionReassignmentsRequest => controller::forward,
    ListPartitionReassignmentsRequest => cluster::list_reassignments,
    OffsetDeleteRequest => groups::coordinate,
    DescribeClientQuotasRequest => quotas::describe,
    AlterClientQuotasRequest => controller::forward,
    DescribeUserScramCredentialsRequest => users::describe,
    AlterUserScramCredentialsRequest => controller::forward,
    DescribeQuorumRequest => controller::forward,
    DescribeClusterRequest => cluster::describe,
    DescribeProducersRequest => producers::describe,
    UnregisterBrokerRequest => controller::forward,
    DescribeTransactionsRequest => transactions::describe,
    ListTransactionsRequest => transactions::list,
    ConsumerGroupHeartbeatRequest => groups::coordinate,
    ConsumerGroupDescribeRequest => groups::coordinate,
    ListConfigResourcesRequest => configs::list_resources,
    DescribeTopicPartitionsRequest => metadata::describe_partitions,
    ShareGroupHeartbeatRequest => groups::coordinate,
    ShareGroupDescribeRequest => groups::coordinate,
    ShareFetchRequest => share_fetch::fetch,
    ShareAcknowledgeRequest => share_fetch::acknowledge,
    DescribeShareGroupOffsetsRequest => share_admin::describe_offsets,
    AlterShareGroupOffsetsRequest => groups::coordinate,
    DeleteShareGroupOffsetsRequest => groups::coordinate,
    ReadShareStateRequest => groups::coordinate,
    WriteShareStateRequest => groups::coordinate,
    InspectQueuesRequest => share_admin::inspect,
    DescribeLoadRequest => load::describe,
    DescribeHealthRequest => monitoring::health,
    DescribeTrafficRequest => monitoring::traffic,
}

/// `oversize` is given for a produce request that lacks the batches for which memory had no room.
pub(super) async fn start(
    peer: &Rc<Peer>,
    frame: Bytes,
    oversize: Option<Oversize>,
) -> Result<Started, Hangup> {
    let (header, body) = match RequestHeader::decode(&frame) {
        Ok(parts) => parts,
        Err(HeaderError::UnsupportedVersion {
            api_key: ApiKey::ApiVersions,
            correlation_id,
            ..
        }) => {
            let refusal = versions::refuse_version(correlation_id);
            return Ok(Started {
                response: Box::pin(async { Ok(refusal) }),
                may_overlap: false,
            });
        }
        Err(HeaderError::Malformed(error)) => {
            return Err(Hangup::malformed(format!("in a request's header, {error}")));
        }
        Err(error) => return Err(Hangup::because("unsupported", error)),
    };
    drop(frame);
    let api = header.api_key;
    peer.login.admit(api)?;
    if !peer.is_node {
        let metrics = &mut *peer.server.shard.metrics.borrow_mut();
        *metrics.requests.entry(api.name()).or_default() += 1;
    }
    let response = match api {
        ApiKey::Produce => produce::start(peer.clone(), header, body, oversize).await?,
        _ => in_turn(peer.clone(), header, body)
            .ok_or_else(|| Hangup::because("unsupported", format!("{api} is not supported")))?,
    };
    Ok(Started {
        response,
        may_overlap: api == ApiKey::Produce,
    })
}

/// Without an authorizer, a client may do everything. These are the bits of Kafka's ACL operations.
fn operations(is_asked: bool, all: i32) -> i32 {
    if is_asked { all } else { i32::MIN }
}

const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
