//! SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use crate::CallId;
use crate::group::limits;
use crate::group::record::{ClassicState, GroupType, Name, Record, TypeMetadata, WRONG_TYPE};
use crate::group::state::Timer;
use crate::group::update::GroupUpdate;

/// From this version a LeaveGroup lists members, and each gets its own error.
const BATCHED_LEAVE_VERSION: i16 = 3;

impl GroupUpdate<'_> {
    /// `None` means that the response is delayed, and is sent later under `call_id`.
    pub fn sync(
        &mut self,
        call_id: CallId,
        request: &SyncGroupRequest,
    ) -> Result<Option<SyncGroupResponse>, ApiError> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        match self.group.group_type() {
            GroupType::Classic => {}
            GroupType::Consumer => return self.sync_in_consumer_group(&member, request).map(Some),
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        }
        let metadata = self.group.metadata();
        // Checked before the protocol, which a downgrade may have changed: clients treat a protocol mismatch
        // as fatal.
        if metadata.classic().state == ClassicState::PreparingRebalance {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        Self::check_sync_protocol(request, &metadata.protocol_type, |name| {
            name == metadata.classic().protocol_name
        })?;
        if metadata.classic().state == ClassicState::CompletingRebalance
            && *metadata.classic().leader == *member
        {
            self.store_assignments(&request.assignments)?;
        }
        self.group.classic.unsynced.remove(&member);
        if self.group.classic.unsynced.is_empty() {
            self.group.timers.cancel(Timer::ClassicRebalance);
        }
        if self.group.metadata().classic().state == ClassicState::Stable {
            return Ok(Some(self.sync_response(&member)));
        }
        self.refuse_waiting(&member, ErrorCode::REBALANCE_IN_PROGRESS);
        self.group.classic.syncs.insert(member, call_id);
        Ok(None)
    }

    pub fn check_sync_protocol(
        request: &SyncGroupRequest,
        protocol_type: &str,
        name_fits: impl FnOnce(&str) -> bool,
    ) -> Result<(), ApiError> {
        if request
            .protocol_type
            .as_ref()
            .is_some_and(|given| given != protocol_type)
            || !request.protocol_name.as_deref().is_none_or(name_fits)
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.into());
        }
        Ok(())
    }

    fn store_assignments(&mut self, listed: &[SyncGroupRequestAssignment]) -> Result<(), ApiError> {
        let given: BTreeMap<&str, &[u8]> = listed
            .iter()
            .map(|entry| (&*entry.member_id, &*entry.assignment))
            .collect();
        let sizes = || given.values().map(|assignment| assignment.len());
        let (largest, total) = (sizes().max().unwrap_or(0), sizes().sum::<usize>());
        let members = self.member_ids();
        let held: usize = members
            .iter()
            .filter_map(|member| self.group.classic_assignment(member))
            .map(Bytes::len)
            .sum();
        let outcome = match largest > limits::MEMBER_BYTES || total > limits::WRITE_BYTES {
            true => Err(ErrorCode::MESSAGE_TOO_LARGE.into()),
            false => self.check_room(total.saturating_sub(held)),
        };
        outcome.inspect_err(|_| self.rebalance())?;
        for member in members {
            let assignment = given.get(&*member).copied().unwrap_or_default();
            if self
                .group
                .classic_assignment(&member)
                .is_none_or(|held| held != assignment)
            {
                self.write(Record::ClassicAssignment(
                    member,
                    Some(Bytes::copy_from_slice(assignment)),
                ));
            }
        }
        self.edit_metadata(|metadata| metadata.classic_mut().state = ClassicState::Stable);
        for (member, call_id) in mem::take(&mut self.group.classic.syncs) {
            let response = self.sync_response(&member);
            self.answer(call_id, response);
        }
        let (generation, members) = (self.group.metadata().epoch, self.group.members.len());
        tracing::info!(group = ?self.id, generation, members, "rebalanced");
        Ok(())
    }

    fn sync_response(&mut self, member: &Name) -> SyncGroupResponse {
        self.renew_session(member);
        let metadata = self.group.metadata();
        SyncGroupResponse {
            protocol_type: Some(metadata.protocol_type.clone()),
            protocol_name: Some(metadata.classic().protocol_name.clone()),
            assignment: self
                .group
                .classic_assignment(member)
                .cloned()
                .unwrap_or_default(),
            ..Default::default()
        }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest) -> Result<HeartbeatResponse, ApiError> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        self.renew_session(&member);
        match &self.group.metadata().of_type {
            TypeMetadata::Classic(classic) if classic.state == ClassicState::PreparingRebalance => {
                return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
            }
            TypeMetadata::Classic(_) => {}
            TypeMetadata::Consumer(_) => self.heartbeat_in_consumer_group(&member)?,
            TypeMetadata::Share(_) => unreachable!("{WRONG_TYPE}"),
        }
        Ok(HeartbeatResponse::default())
    }

    /// Validates a classic member's id and generation, in a classic or a consumer group. In a consumer group,
    /// its generation is its member epoch.
    pub fn classic_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<Name, ApiError> {
        let member = self.group.members.identify(member_id, instance_id)?;
        let current = match self.group.group_type() {
            GroupType::Classic => self.group.metadata().epoch,
            GroupType::Consumer => self.group.current_assignment(&member).epoch,
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        };
        if self
            .group
            .members
            .get(&member)
            .is_none_or(|member_metadata| member_metadata.classic.is_none())
        {
            Err(ErrorCode::UNKNOWN_MEMBER_ID.into())
        } else if generation != current {
            Err(ErrorCode::ILLEGAL_GENERATION.into())
        } else {
            Ok(member)
        }
    }

    /// Serves consumer groups too, since admin clients remove members with LeaveGroup.
    pub fn leave(&mut self, version: i16, request: &LeaveGroupRequest) -> LeaveGroupResponse {
        let single = [MemberIdentity {
            member_id: request.member_id.clone(),
            ..Default::default()
        }];
        let listed = if version < BATCHED_LEAVE_VERSION {
            &single[..]
        } else {
            &request.members
        };
        let mut response = LeaveGroupResponse::default();
        let mut leaving = Vec::new();
        for identity in listed {
            let found = self
                .find_leaving_member(&identity.member_id, identity.group_instance_id.as_deref());
            response.members.push(MemberResponse {
                member_id: identity.member_id.clone(),
                group_instance_id: identity.group_instance_id.clone(),
                error_code: found
                    .as_ref()
                    .map_or_else(|error| error.code, |_| ErrorCode::NONE),
            });
            leaving.extend(found);
        }
        match self.group.group_type() {
            GroupType::Classic => {
                if leaving
                    .iter()
                    .filter(|member| self.remove_classic(member))
                    .count()
                    > 0
                {
                    self.rebalance();
                }
            }
            GroupType::Consumer => self.remove_consumers(&leaving),
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        }
        if version < BATCHED_LEAVE_VERSION {
            response.error_code = response.members.remove(0).error_code;
        }
        response
    }

    fn find_leaving_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<Name, ApiError> {
        let by_instance_alone = self
            .group
            .members
            .static_member(instance_id)
            .filter(|_| member_id.is_empty());
        let pending_members = self.group.classic.pending_members.get(member_id).cloned();
        by_instance_alone
            .or(pending_members)
            .map_or_else(|| self.group.members.identify(member_id, instance_id), Ok)
    }
}
