//! The APIs that the broker serves. Each has a module with its [`Handler`]: its authorization, its
//! handling and its error response. `routing` holds what they share to reach a partition's owner, a
//! coordinator or the controller.

mod acls;
mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod alter_configs;
mod api_versions;
mod auto_creation;
mod backup;
mod classic_group;
mod client_quotas;
mod consumer_group;
mod create_partitions;
mod create_topics;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_configs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod elect_leaders;
mod end_txn;
mod fetch;
mod find_coordinator;
mod group_admin;
mod handler;
mod init_producer_id;
mod list_config_resources;
mod list_offsets;
mod log_dirs;
#[cfg(test)]
mod manual;
mod metadata;
mod mirrors;
mod monitoring;
mod mutation_quota;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod partition_reassignments;
mod produce;
mod producer_ids;
mod registry;
mod routing;
mod sasl;
mod share_fetch;
mod share_group;
mod share_group_offsets;
mod share_state;
mod transaction_admin;
mod transaction_verification;
mod txn_offset_commit;
mod unregister_broker;
mod user_scram_credentials;
mod write_txn_markers;

pub(super) use produce::AdmittedSchemas;

use std::marker::PhantomData;
use std::rc::Rc;

use bytes::Bytes;
pub(super) use fetch::{ConnectionFetchSessions, FetchSessionCache, FetchSessionInboxes};
use handler::{Handler, Rejection, admit};
pub(super) use producer_ids::ProducerIdManager;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, HeaderError, Request, RequestHeader};
pub(super) use share_fetch::ConnectionShareSessions;

use super::audit::uncancelled;
use super::close_reason::CloseReason;
use super::connection::PendingResponse;
use super::connection_context::ConnectionContext;
use super::outgoing::Outgoing;
use super::oversize::Oversize;
use super::request_context::RequestContext;
use crate::audit::changes::Changes;
use crate::audit::{Change, Intent};

macro_rules! served {
    (@with) => { serve };
    (@with $serve:ident) => { $serve };
    ($($request:ty $(=> $serve:ident)?,)*) => {
        /// Each is served in every version that the codec knows.
        const SERVED: &[ApiKey] = &[ApiKey::Produce, $(<$request>::KEY,)*];

        /// `None` if the API is not served to this connection.
        fn dispatch(
            connection: Rc<ConnectionContext>,
            header: RequestHeader,
            body: Bytes,
        ) -> Option<PendingResponse> {
            match header.api_key {
                api if api.is_between_nodes() && !connection.is_node => None,
                $(<$request>::KEY => Some(served!(@with $($serve)?)(PhantomData::<$request>, connection, header, body)),)*
                _ => None,
            }
        }
    };
}

// In the order of their keys. Produce is pipelined, so `start` dispatches it itself. A request that belongs
// in the audit log is marked.
served! {
    FetchRequest,
    ListOffsetsRequest,
    MetadataRequest,
    OffsetCommitRequest,
    OffsetFetchRequest,
    FindCoordinatorRequest,
    JoinGroupRequest,
    HeartbeatRequest,
    LeaveGroupRequest,
    SyncGroupRequest,
    DescribeGroupsRequest,
    ListGroupsRequest,
    SaslHandshakeRequest,
    ApiVersionsRequest,
    CreateTopicsRequest => serve_change,
    DeleteTopicsRequest => serve_change,
    DeleteRecordsRequest => serve_change,
    InitProducerIdRequest,
    OffsetForLeaderEpochRequest,
    AddPartitionsToTxnRequest,
    AddOffsetsToTxnRequest,
    EndTxnRequest,
    WriteTxnMarkersRequest => serve_change,
    TxnOffsetCommitRequest,
    DescribeAclsRequest,
    CreateAclsRequest => serve_change,
    DeleteAclsRequest => serve_change,
    DescribeConfigsRequest,
    AlterConfigsRequest => serve_change,
    AlterReplicaLogDirsRequest,
    DescribeLogDirsRequest,
    SaslAuthenticateRequest,
    CreatePartitionsRequest => serve_change,
    DeleteGroupsRequest => serve_change,
    ElectLeadersRequest => serve_change,
    IncrementalAlterConfigsRequest => serve_change,
    AlterPartitionReassignmentsRequest => serve_change,
    ListPartitionReassignmentsRequest,
    OffsetDeleteRequest => serve_change,
    DescribeClientQuotasRequest,
    AlterClientQuotasRequest => serve_change,
    DescribeUserScramCredentialsRequest,
    AlterUserScramCredentialsRequest => serve_change,
    DescribeQuorumRequest,
    DescribeClusterRequest,
    DescribeProducersRequest,
    UnregisterBrokerRequest => serve_change,
    DescribeTransactionsRequest,
    ListTransactionsRequest,
    ConsumerGroupHeartbeatRequest,
    ConsumerGroupDescribeRequest,
    ListConfigResourcesRequest,
    DescribeTopicPartitionsRequest,
    ShareGroupHeartbeatRequest,
    ShareGroupDescribeRequest,
    ShareFetchRequest,
    ShareAcknowledgeRequest,
    DescribeShareGroupOffsetsRequest,
    AlterShareGroupOffsetsRequest => serve_change,
    DeleteShareGroupOffsetsRequest => serve_change,
    ReadShareStateRequest,
    WriteShareStateRequest,
    InspectQueuesRequest,
    DescribeLoadRequest,
    BackupStepRequest,
    MirrorStepRequest,
    DescribeHealthRequest,
    DescribeTrafficRequest,
    DescribeBackupRequest,
    DescribeMirrorsRequest,
    AlterMirrorRequest => serve_change,
    // The registry audits its own changes.
    CallRegistryRequest,
}

pub(super) struct StartedRequest {
    pub response: PendingResponse,
    /// True for a produce request: its appends are under way, and the next produce request need not
    /// wait for it. Any other request does nothing until `response` is polled.
    pub may_overlap: bool,
}

/// Decodes a request's header, and dispatches it. `oversize` is given for a produce request from
/// which the batches that did not fit in memory were dropped.
pub(super) async fn start(
    connection: &Rc<ConnectionContext>,
    frame: Bytes,
    oversize: Option<Oversize>,
) -> Result<StartedRequest, CloseReason> {
    let (header, body) = match RequestHeader::decode(&frame) {
        Ok(parts) => parts,
        Err(HeaderError::UnsupportedVersion {
            api_key: ApiKey::ApiVersions,
            correlation_id,
            ..
        }) => {
            let response = api_versions::unsupported_version_response(correlation_id);
            return Ok(StartedRequest {
                response: Box::pin(async { Ok(response) }),
                may_overlap: false,
            });
        }
        Err(HeaderError::Malformed(error)) => {
            return Err(CloseReason::Malformed(format!(
                "in a request's header, {error}"
            )));
        }
        Err(error) => return Err(CloseReason::Unsupported(error.to_string())),
    };
    drop(frame);
    let api = header.api_key;
    let shard = &connection.server.shard;
    if connection.authenticator.has_session() {
        // A deletion or a change of password that any client has been told of must end this connection first.
        shard.catch_up();
    }
    connection
        .authenticator
        .check_request(api, &shard.image_ref())?;
    connection
        .is_altering_users
        .set(api == ApiKey::AlterUserScramCredentials);
    if !connection.is_node {
        let metrics = &mut *connection.server.shard.metrics.borrow_mut();
        *metrics.requests.entry(api.name()).or_default() += 1;
    }
    let response = match api {
        ApiKey::Produce => produce::start(connection.clone(), header, body, oversize).await?,
        _ => dispatch(connection.clone(), header, body)
            .ok_or_else(|| CloseReason::Unsupported(format!("{api} is not supported")))?,
    };
    Ok(StartedRequest {
        response,
        may_overlap: api == ApiKey::Produce,
    })
}

fn serve<R: Handler>(
    _: PhantomData<R>,
    connection: Rc<ConnectionContext>,
    header: RequestHeader,
    body: Bytes,
) -> PendingResponse {
    Box::pin(answer(
        connection,
        header,
        body,
        async |request: R, context| Ok(request.handle(context).await),
    ))
}

fn serve_change<R: Handler + Changes>(
    api: PhantomData<R>,
    connection: Rc<ConnectionContext>,
    header: RequestHeader,
    body: Bytes,
) -> PendingResponse {
    let is_exempt = connection.is_node && !R::IS_AUDITED_FROM_NODES;
    if is_exempt
        || !connection
            .server
            .shard
            .image_ref()
            .settings
            .audit_log_enable
    {
        return serve(api, connection, header, body);
    }
    Box::pin(uncancelled(answer(
        connection,
        header,
        body,
        handle_audited::<R>,
    )))
}

async fn handle_audited<R: Handler + Changes>(
    request: R,
    context: &RequestContext,
) -> Result<R::Response, CloseReason> {
    let (shard, planned) = (context.shard(), request.planned(&context.shard().image()));
    if planned.is_empty() {
        return Ok(request.handle(context).await);
    }
    let _memory = shard
        .pools
        .inquiries
        .overdraw(planned.iter().map(Change::held_bytes).sum());
    let intent = match Intent::record(&shard.node, context.actor(), R::KEY.name(), &planned).await {
        Ok(intent) => intent,
        Err(error) => return Ok(request.error_response(context.version(), &error)),
    };
    let response = request.handle(context).await;
    intent
        .complete(&R::made(planned, &response))
        .await
        .map_err(CloseReason::Unaudited)?;
    Ok(response)
}

async fn answer<R: Handler>(
    connection: Rc<ConnectionContext>,
    header: RequestHeader,
    body: Bytes,
    handle: impl AsyncFnOnce(R, &RequestContext) -> Result<R::Response, CloseReason>,
) -> Result<Outgoing, CloseReason> {
    let (context, mut request) = RequestContext::decode::<R>(connection, header, body).await?;
    // Authorize against an image that has every change that any client has been told of.
    context.shard().catch_up();
    let admission = admit(&context, &context.shard().image(), &mut request);
    let response = match admission {
        Ok(edits) => edits.apply(&context, handle(request, &context).await?),
        Err(Rejection::Error(error)) => request.error_response(context.version(), &error),
        Err(Rejection::Response(response)) => *response,
    };
    Ok(context.respond::<R>(response))
}
