//! The requests that the group coordinator answers, and the form that a refusal takes for each.

use std::net::IpAddr;

use super::transactional::{self, CompleteTransaction, TxnOffsetCommit};
use super::{offset_fetch, offsets};
use ringlane_common::security::Principal;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub version: i16,
    pub client_id: String,
    pub client_host: IpAddr,
    /// `None` if no ACL binds the client.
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

    /// Whether a full disk must refuse it. Members that are in a group may stay or leave: were they
    /// refused, their sessions would end, and that is written too.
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

    /// As Java prints an address, which is what Kafka's tools show.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.client_host.to_canonical())
    }

    pub(super) fn refuse_with(&self, error: ApiError) -> Reply {
        let error_code = error.code;
        match &self.request {
            Request::JoinGroup(request) => refused_join(&request.member_id, error_code).into(),
            Request::SyncGroup(_) => refused_sync(error_code).into(),
            // Sessions start afresh after loading, so a member has no reason to do anything.
            Request::Heartbeat(_) if error_code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS => {
                HeartbeatResponse::default().into()
            }
            Request::Heartbeat(_) => HeartbeatResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Request::LeaveGroup(_) => LeaveGroupResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Request::ConsumerGroupHeartbeat(_) => ConsumerGroupHeartbeatResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Request::OffsetCommit(request) => {
                offsets::commit_response(request, std::iter::repeat(error_code)).into()
            }
            Request::TxnOffsetCommit(stage) => {
                transactional::response(&stage.request, || error_code).into()
            }
            Request::CompleteTransaction(_) => error_code.into(),
            Request::OffsetFetch(request) => {
                offset_fetch::response(self.version, request, |_| Err(error_code)).into()
            }
            Request::OffsetDelete(_) => OffsetDeleteResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Request::ListGroups(_) => ListGroupsResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Request::DescribeGroups(request) => {
                let refused = |id: &String| DescribedGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                DescribeGroupsResponse {
                    groups: request.groups.iter().map(refused).collect(),
                    ..Default::default()
                }
                .into()
            }
            Request::ConsumerGroupDescribe(request) => {
                let refused = |id: &String| DescribedConsumerGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                ConsumerGroupDescribeResponse {
                    groups: request.group_ids.iter().map(refused).collect(),
                    ..Default::default()
                }
                .into()
            }
            Request::ShareGroupHeartbeat(_) => ShareGroupHeartbeatResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Request::AlterShareGroupOffsets(_) => AlterShareGroupOffsetsResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Request::DeleteShareGroupOffsets(_) => DeleteShareGroupOffsetsResponse {
                error_code,
                error_message: error.message,
                ..Default::default()
            }
            .into(),
            Request::ReadShareState(_) => ReadShareStateResponse {
                error_code,
                ..Default::default()
            }
            .into(),
            Request::WriteShareState(_) => WriteShareStateResponse { error_code }.into(),
            Request::ShareGroupDescribe(request) => {
                let refused = |id: &String| DescribedShareGroup {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                ShareGroupDescribeResponse {
                    groups: request.group_ids.iter().map(refused).collect(),
                    ..Default::default()
                }
                .into()
            }
            Request::DescribeShareGroupOffsets(request) => {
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
            Request::DeleteGroups(request) => {
                let refused = |id: &String| DeletableGroupResult {
                    group_id: id.clone(),
                    error_code,
                    ..Default::default()
                };
                DeleteGroupsResponse {
                    results: request.groups_names.iter().map(refused).collect(),
                    ..Default::default()
                }
                .into()
            }
        }
    }
}

impl Reply {
    /// Turns a reply that was held back into a refusal, when its records could not be committed.
    pub fn fail(&mut self, error: ErrorCode) {
        match self {
            Self::JoinGroup(response) => *response = refused_join(&response.member_id, error),
            Self::SyncGroup(response) => *response = refused_sync(error),
            Self::Heartbeat(response) => response.error_code = error,
            Self::LeaveGroup(response) => {
                *response = LeaveGroupResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::ConsumerGroupHeartbeat(response) => {
                *response = ConsumerGroupHeartbeatResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::OffsetCommit(response) => {
                for partition in response
                    .topics
                    .iter_mut()
                    .flat_map(|topic| &mut topic.partitions)
                {
                    partition.error_code = error;
                }
            }
            Self::TxnOffsetCommit(response) => (response.topics.iter_mut())
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|partition| partition.error_code = error),
            Self::CompleteTransaction(code) => *code = error,
            Self::OffsetFetch(response) => {
                // Which of these three places a client reads depends on the version.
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
            Self::OffsetDelete(response) => {
                *response = OffsetDeleteResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::ListGroups(response) => {
                *response = ListGroupsResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::DescribeGroups(response) => response
                .groups
                .iter_mut()
                .for_each(|group| group.error_code = error),
            Self::ConsumerGroupDescribe(response) => response
                .groups
                .iter_mut()
                .for_each(|group| group.error_code = error),
            Self::ShareGroupHeartbeat(response) => {
                *response = ShareGroupHeartbeatResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::AlterShareGroupOffsets(response) => {
                *response = AlterShareGroupOffsetsResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::DeleteShareGroupOffsets(response) => {
                *response = DeleteShareGroupOffsetsResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::ReadShareState(response) => {
                *response = ReadShareStateResponse {
                    error_code: error,
                    ..Default::default()
                }
            }
            Self::WriteShareState(response) => response.error_code = error,
            Self::ShareGroupDescribe(response) => response
                .groups
                .iter_mut()
                .for_each(|group| group.error_code = error),
            Self::DescribeShareGroupOffsets(response) => response
                .groups
                .iter_mut()
                .for_each(|group| (group.topics, group.error_code) = (Vec::new(), error)),
            Self::DeleteGroups(response) => response
                .results
                .iter_mut()
                .for_each(|group| group.error_code = error),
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
        // Java's client dies of the former in this one response. The latter makes it rejoin.
        error_code: match error_code {
            ErrorCode::COORDINATOR_LOAD_IN_PROGRESS => ErrorCode::REBALANCE_IN_PROGRESS,
            other => other,
        },
        ..Default::default()
    }
}
