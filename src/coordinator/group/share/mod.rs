//! Share groups (KIP-932): their members, and the stored state of their share partitions.
//!
//! Every member is assigned all the partitions of its topics, so there is no reconciliation. There is no
//! separate share coordinator: a share partition's state is stored with its group, so altering or deleting it
//! is atomic with the check that the group is empty.

mod admin;
mod heartbeat;
mod share_partitions;

use ringlane_protocol::{ApiError, ErrorCode};

use super::GroupCoordinator;
use super::call::{Call, Request};
use super::record::{GroupMetadata, GroupType, ShareMetadata, TypeMetadata};
use super::state::Group;
use super::update::GroupUpdate;

/// What only a share group has, and is not stored.
#[derive(Default)]
pub struct ShareState {
    /// The version of the topics for which the group last had all its share partitions.
    topics_version: Option<u64>,
}

impl GroupCoordinator {
    /// Refuses requests of the classic and consumer protocols that name a share group.
    pub(super) fn check_group_type(&self, call: &Call) -> Result<(), ApiError> {
        let (id, code) = match &call.request {
            Request::JoinGroup(it) => (&it.group_id, ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
            Request::SyncGroup(it) => (&it.group_id, ErrorCode::UNKNOWN_MEMBER_ID),
            Request::Heartbeat(it) => (&it.group_id, ErrorCode::UNKNOWN_MEMBER_ID),
            Request::LeaveGroup(it) => (&it.group_id, ErrorCode::UNKNOWN_MEMBER_ID),
            Request::ConsumerGroupHeartbeat(it) => (&it.group_id, ErrorCode::GROUP_ID_NOT_FOUND),
            Request::OffsetCommit(it) => (&it.group_id, ErrorCode::GROUP_ID_NOT_FOUND),
            Request::OffsetDelete(it) => (&it.group_id, ErrorCode::GROUP_ID_NOT_FOUND),
            Request::TxnOffsetCommit(it) => (&it.request.group_id, ErrorCode::GROUP_ID_NOT_FOUND),
            // Each of these serves any type of group, or checks the type itself.
            Request::OffsetFetch(_)
            | Request::ListGroups(_)
            | Request::DescribeGroups(_)
            | Request::ConsumerGroupDescribe(_)
            | Request::DeleteGroups(_)
            | Request::CompleteTransaction(_)
            | Request::ShareGroupHeartbeat(_)
            | Request::ShareGroupDescribe(_)
            | Request::DescribeShareGroupOffsets(_)
            | Request::AlterShareGroupOffsets(_)
            | Request::DeleteShareGroupOffsets(_)
            | Request::ReadShareState(_)
            | Request::WriteShareState(_) => return Ok(()),
        };
        match self.groups.get(id.as_str()).map(Group::group_type) {
            Some(GroupType::Share) => {
                Err(ApiError::new(code, format!("Group {id} is a share group.")))
            }
            Some(GroupType::Classic | GroupType::Consumer) | None => Ok(()),
        }
    }
}

impl GroupUpdate<'_> {
    fn check_share(&self, may_be_new: bool) -> Result<(), ApiError> {
        let message = match self.group.exists() {
            true if self.group.group_type() == GroupType::Share => return Ok(()),
            false if may_be_new => return Ok(()),
            true => format!("Group {} is not a share group.", self.id),
            false => format!("Group {} not found.", self.id),
        };
        Err(ApiError::new(ErrorCode::GROUP_ID_NOT_FOUND, message))
    }

    fn create_share_group(&mut self) {
        let empty_since_ms = self.context.retention_start_ms();
        if !self.group.exists() {
            self.edit_metadata(|metadata| {
                *metadata = GroupMetadata {
                    of_type: TypeMetadata::Share(ShareMetadata { topics_hash: 0 }),
                    protocol_type: GroupType::Share.name().into(),
                    empty_since_ms,
                    epoch: 0,
                }
            });
        }
    }
}
