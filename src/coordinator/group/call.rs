//! The requests that the group coordinator answers, and the error response of each. The broker's
//! handlers use the same error responses for what fails before it reaches a coordinator.

use std::net::IpAddr;

use ringlane_common::security::Principal;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::transactional::{self, CompleteTransaction, TxnOffsetCommit};
use super::{offset_fetch, offsets};

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub version: i16,
    pub client_id: String,
    pub client_host: IpAddr,
    /// `None` if no ACL applies to the client.
    pub principal: Option<Principal>,
    pub request: Request,
}

macro_rules! apis {
    ($($api:ident($request:ty) -> $response:ty;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Request { $($api($request),)* }

        #[derive(Clone, Debug, PartialEq)]
        pub enum Reply { $($api($response),)* }

        $(
            impl From<$request> for Request {
                fn from(request: $request) -> Self {
                    Self::$api(request)
                }
            }

            impl From<$response> for Reply {
                fn from(response: $response) -> Self {
                    Self::$api(response)
                }
            }

            impl TryFrom<Reply> for $response {
                type Error = Reply;

                fn try_from(reply: Reply) -> Result<Self, Reply> {
                    match reply {
                        Reply::$api(response) => Ok(response),
                        other => Err(other),
                    }
                }
            }
        )*
    };
}

apis! {
    JoinGroup(JoinGroupRequest) -> JoinGroupResponse;
    SyncGroup(SyncGroupRequest) -> SyncGroupResponse;
    Heartbeat(HeartbeatRequest) -> HeartbeatResponse;
    LeaveGroup(LeaveGroupRequest) -> LeaveGroupResponse;
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse;
    OffsetCommit(OffsetCommitRequest) -> OffsetCommitResponse;
    TxnOffsetCommit(TxnOffsetCommit) -> TxnOffsetCommitResponse;
    CompleteTransaction(CompleteTransaction) -> ErrorCode;
    OffsetFetch(OffsetFetchRequest) -> OffsetFetchResponse;
    OffsetDelete(OffsetDeleteRequest) -> OffsetDeleteResponse;
    ListGroups(ListGroupsRequest) -> ListGroupsResponse;
    DescribeGroups(DescribeGroupsRequest) -> DescribeGroupsResponse;
    ConsumerGroupDescribe(ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse;
    DeleteGroups(DeleteGroupsRequest) -> DeleteGroupsResponse;
    ShareGroupHeartbeat(ShareGroupHeartbeatRequest) -> ShareGroupHeartbeatResponse;
    ShareGroupDescribe(ShareGroupDescribeRequest) -> ShareGroupDescribeResponse;
    DescribeShareGroupOffsets(DescribeShareGroupOffsetsRequest) -> DescribeShareGroupOffsetsResponse;
    AlterShareGroupOffsets(AlterShareGroupOffsetsRequest) -> AlterShareGroupOffsetsResponse;
    DeleteShareGroupOffsets(DeleteShareGroupOffsetsRequest) -> DeleteShareGroupOffsetsResponse;
    ReadShareState(ReadShareStateRequest) -> ReadShareStateResponse;
    WriteShareState(WriteShareStateRequest) -> WriteShareStateResponse;
}

impl Call {
    /// The reply that fails the whole call with `error`.
    pub fn refuse(&self, error: ErrorCode) -> Reply {
        self.refuse_with(error.into())
    }

    /// Whether the call must fail while the disk is full. Existing members may still heartbeat and
    /// leave: failing those calls would end their sessions, which writes records too.
    pub fn needs_disk_space(&self) -> bool {
        match &self.request {
            Request::JoinGroup(_)
            | Request::SyncGroup(_)
            | Request::OffsetCommit(_)
            | Request::TxnOffsetCommit(_)
            | Request::CompleteTransaction(_)
            | Request::OffsetDelete(_)
            | Request::AlterShareGroupOffsets(_)
            | Request::DeleteShareGroupOffsets(_)
            | Request::ReadShareState(_)
            | Request::WriteShareState(_)
            | Request::DeleteGroups(_) => true,
            Request::ShareGroupHeartbeat(request) => request.member_epoch == 0,
            Request::ConsumerGroupHeartbeat(request) => request.member_epoch == 0,
            Request::Heartbeat(_)
            | Request::LeaveGroup(_)
            | Request::OffsetFetch(_)
            | Request::ListGroups(_)
            | Request::DescribeGroups(_)
            | Request::ShareGroupDescribe(_)
            | Request::DescribeShareGroupOffsets(_)
            | Request::ConsumerGroupDescribe(_) => false,
        }
    }

    /// The client's address as Java prints it, which is what Kafka's tools show.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.client_host.to_canonical())
    }

    pub(super) fn refuse_with(&self, error: ApiError) -> Reply {
        self.request.error_response(self.version, error)
    }
}

impl Request {
    /// The response that fails the whole request, as Kafka's `getErrorResponse`.
    pub fn error_response(&self, version: i16, error: ApiError) -> Reply {
        let error_code = error.code;
        match self {
            Self::JoinGroup(request) => refused_join(&request.member_id, error_code).into(),
            Self::SyncGroup(_) => refused_sync(error_code).into(),
            // Session timeouts restart once the coordinator has loaded, so the heartbeat succeeds
            // and the member need do nothing.
            Self::Heartbeat(_) if error_code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS => {
                HeartbeatResponse::default().into()
            }
            Self::Heartbeat(_) => HeartbeatResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Self::LeaveGroup(_) => LeaveGroupResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Self::ConsumerGroupHeartbeat(_) => ConsumerGroupHeartbeatResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Self::OffsetCommit(request) => {
                offsets::commit_response(request, std::iter::repeat(error_code)).into()
            }
            Self::TxnOffsetCommit(commit) => {
                transactional::response(&commit.request, || error_code).into()
            }
            Self::CompleteTransaction(_) => error_code.into(),
            Self::OffsetFetch(request) => {
                offset_fetch::response(version, request, |_| Err(error_code)).into()
            }
            Self::OffsetDelete(_) => OffsetDeleteResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Self::ListGroups(_) => ListGroupsResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Self::DescribeGroups(request) => {
                let failed = |id: &String| DescribedGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                DescribeGroupsResponse {
                    groups: request.groups.iter().map(failed).collect(),
                    ..Default::default()
                }
                .into()
            }
            Self::ConsumerGroupDescribe(request) => {
                let failed = |id: &String| DescribedConsumerGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                ConsumerGroupDescribeResponse {
                    groups: request.group_ids.iter().map(failed).collect(),
                    ..Default::default()
                }
                .into()
            }
            Self::ShareGroupHeartbeat(_) => ShareGroupHeartbeatResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Self::AlterShareGroupOffsets(_) => AlterShareGroupOffsetsResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Self::DeleteShareGroupOffsets(_) => DeleteShareGroupOffsetsResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Self::ReadShareState(_) => ReadShareStateResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Self::WriteShareState(_) => WriteShareStateResponse { error_code }.into(),
            Self::ShareGroupDescribe(request) => {
                let failed = |id: &String| DescribedShareGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                ShareGroupDescribeResponse {
                    groups: request.group_ids.iter().map(failed).collect(),
                    ..Default::default()
                }
                .into()
            }
            Self::DescribeShareGroupOffsets(request) => {
                let groups =
                    request
                        .groups
                        .iter()
                        .map(|group| DescribeShareGroupOffsetsResponseGroup {
                            group_id: group.group_id.clone(),
                            error_code,
                            ..Default::default()
                        });
                DescribeShareGroupOffsetsResponse {
                    groups: groups.collect(),
                    ..Default::default()
                }
                .into()
            }
            Self::DeleteGroups(request) => {
                let failed = |id: &String| DeletableGroupResult {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                DeleteGroupsResponse {
                    results: request.groups_names.iter().map(failed).collect(),
                    ..Default::default()
                }
                .into()
            }
        }
    }
}

impl Reply {
    /// Fails a reply that was held back, because its records could not be committed.
    ///
    /// The request is gone by then. A reply that lists groups or partitions keeps its list, and
    /// each entry gets the error. Any other reply is replaced by its API's error response.
    pub fn fail(&mut self, error: ErrorCode) {
        let replacement = |request: Request| request.error_response(0, error.into());
        match self {
            Self::JoinGroup(response) => *response = refused_join(&response.member_id, error),
            Self::SyncGroup(response) => *response = refused_sync(error),
            Self::LeaveGroup(_) => *self = replacement(LeaveGroupRequest::default().into()),
            Self::ConsumerGroupHeartbeat(_) => {
                *self = replacement(ConsumerGroupHeartbeatRequest::default().into())
            }
            Self::OffsetDelete(_) => *self = replacement(OffsetDeleteRequest::default().into()),
            Self::ListGroups(_) => *self = replacement(ListGroupsRequest::default().into()),
            Self::ShareGroupHeartbeat(_) => {
                *self = replacement(ShareGroupHeartbeatRequest::default().into())
            }
            Self::AlterShareGroupOffsets(_) => {
                *self = replacement(AlterShareGroupOffsetsRequest::default().into())
            }
            Self::DeleteShareGroupOffsets(_) => {
                *self = replacement(DeleteShareGroupOffsetsRequest::default().into())
            }
            Self::ReadShareState(_) => *self = replacement(ReadShareStateRequest::default().into()),
            Self::Heartbeat(response) => response.error_code = error,
            Self::WriteShareState(response) => response.error_code = error,
            Self::CompleteTransaction(code) => *code = error,
            Self::OffsetCommit(response) => (response.topics.iter_mut())
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|partition| partition.error_code = error),
            Self::TxnOffsetCommit(response) => (response.topics.iter_mut())
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|partition| partition.error_code = error),
            Self::OffsetFetch(response) => {
                // The version decides which of these three fields the client reads.
                response.error_code = error;
                for partition in response
                    .topics
                    .iter_mut()
                    .flat_map(|topic| &mut topic.partitions)
                {
                    (partition.committed_offset, partition.error_code) = (-1, error);
                }
                for group in &mut response.groups {
                    (group.topics, group.error_code) = (Vec::new(), error);
                }
            }
            Self::DescribeGroups(response) => {
                (response.groups.iter_mut()).for_each(|group| group.error_code = error)
            }
            Self::ConsumerGroupDescribe(response) => {
                (response.groups.iter_mut()).for_each(|group| group.error_code = error)
            }
            Self::ShareGroupDescribe(response) => {
                (response.groups.iter_mut()).for_each(|group| group.error_code = error)
            }
            Self::DescribeShareGroupOffsets(response) => (response.groups.iter_mut())
                .for_each(|group| (group.topics, group.error_code) = (Vec::new(), error)),
            Self::DeleteGroups(response) => {
                (response.results.iter_mut()).for_each(|group| group.error_code = error)
            }
        }
    }
}

pub(super) fn refused_join(member_id: &str, error_code: ErrorCode) -> JoinGroupResponse {
    JoinGroupResponse {
        error_code,
        member_id: member_id.into(),
        protocol_name: None,
        ..Default::default()
    }
}

pub(super) fn refused_sync(error_code: ErrorCode) -> SyncGroupResponse {
    SyncGroupResponse {
        // Java's client treats COORDINATOR_LOAD_IN_PROGRESS in a SyncGroup response as fatal.
        // REBALANCE_IN_PROGRESS makes it rejoin.
        error_code: match error_code {
            ErrorCode::COORDINATOR_LOAD_IN_PROGRESS => ErrorCode::REBALANCE_IN_PROGRESS,
            other => other,
        },
        ..Default::default()
    }
}
