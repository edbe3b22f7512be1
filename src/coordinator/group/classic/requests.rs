//! SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;

use crate::Ticket;
use crate::group::limits;
use crate::group::record::{Name, Phase, Protocol, Record, TypeMetadata, WRONG_TYPE};
use crate::group::state::Timer;
use crate::group::step::Step;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::Fault;
use ringlane_protocol::messages::*;

/// From this version a LeaveGroup lists members, and each gets its own error.
const BATCHED_LEAVE_VERSION: i16 = 3;

impl Step<'_> {
    /// `None` means that the call is answered through its ticket.
    pub fn sync(
        &mut self,
        ticket: Ticket,
        request: &SyncGroupRequest,
    ) -> Result<Option<SyncGroupResponse>, Fault> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        match self.group.group_type() {
            Protocol::Classic => {}
            Protocol::Consumer => return self.sync_in_consumer_group(&member, request).map(Some),
            Protocol::Share => unreachable!("{WRONG_TYPE}"),
        }
        let header = self.group.header();
        // Before the protocol, which is fatal to get wrong and may have changed with a downgrade.
        if header.classic().phase == Phase::PreparingRebalance {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        Self::check_sync_protocol(request, &header.protocol_type, |name| {
            name == header.classic().protocol_name
        })?;
        if header.classic().phase == Phase::CompletingRebalance
            && *header.classic().leader == *member
        {
            self.store_assignments(&request.assignments)?;
        }
        self.group.classic.unsynced.remove(&member);
        if self.group.classic.unsynced.is_empty() {
            self.group.timers.cancel(Timer::Phase);
        }
        if self.group.header().classic().phase == Phase::Stable {
            return Ok(Some(self.hand_over_assignment(&member)));
        }
        self.refuse_waiting(&member, ErrorCode::REBALANCE_IN_PROGRESS);
        self.group.classic.syncs.insert(member, ticket);
        Ok(None)
    }

    pub fn check_sync_protocol(
        request: &SyncGroupRequest,
        protocol_type: &str,
        name_fits: impl FnOnce(&str) -> bool,
    ) -> Result<(), Fault> {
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

    fn store_assignments(&mut self, listed: &[SyncGroupRequestAssignment]) -> Result<(), Fault> {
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
        if largest > limits::MEMBER_BYTES
            || total > limits::WRITE_BYTES
            || !self.has_room(total.saturating_sub(held))
        {
            self.rebalance();
            return Err(ErrorCode::MESSAGE_TOO_LARGE.into());
        }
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
        self.edit_header(|header| header.classic_mut().phase = Phase::Stable);
        for (member, ticket) in mem::take(&mut self.group.classic.syncs) {
            let response = self.hand_over_assignment(&member);
            self.answer(ticket, response);
        }
        let (generation, members) = (self.group.header().epoch, self.group.roster.len());
        tracing::info!(group = ?self.id, generation, members, "rebalanced");
        Ok(())
    }

    fn hand_over_assignment(&mut self, member: &Name) -> SyncGroupResponse {
        self.renew_session(member);
        let header = self.group.header();
        SyncGroupResponse {
            protocol_type: Some(header.protocol_type.clone()),
            protocol_name: Some(header.classic().protocol_name.clone()),
            assignment: self
                .group
                .classic_assignment(member)
                .cloned()
                .unwrap_or_default(),
            ..Default::default()
        }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest) -> Result<HeartbeatResponse, Fault> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        self.renew_session(&member);
        match &self.group.header().of_type {
            TypeMetadata::Classic(classic) if classic.phase == Phase::PreparingRebalance => {
                return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
            }
            TypeMetadata::Classic(_) => {}
            TypeMetadata::Consumer(_) => self.heartbeat_in_consumer_group(&member)?,
            TypeMetadata::Share(_) => unreachable!("{WRONG_TYPE}"),
        }
        Ok(HeartbeatResponse::default())
    }

    /// The classic member that a request speaks for, in either kind of group. In a consumer group
    /// each has a generation of its own: its epoch.
    pub fn classic_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<Name, Fault> {
        let member = self.group.roster.identify(member_id, instance_id)?;
        let current = match self.group.group_type() {
            Protocol::Classic => self.group.header().epoch,
            Protocol::Consumer => self.group.progress(&member).epoch,
            Protocol::Share => unreachable!("{WRONG_TYPE}"),
        };
        if self
            .group
            .roster
            .get(&member)
            .is_none_or(|profile| profile.classic.is_none())
        {
            Err(ErrorCode::UNKNOWN_MEMBER_ID.into())
        } else if generation != current {
            Err(ErrorCode::ILLEGAL_GENERATION.into())
        } else {
            Ok(member)
        }
    }

    /// Serves both kinds of group, since administrators remove members with it.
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
            let found =
                self.find_leaver(&identity.member_id, identity.group_instance_id.as_deref());
            response.members.push(MemberResponse {
                member_id: identity.member_id.clone(),
                group_instance_id: identity.group_instance_id.clone(),
                error_code: found
                    .as_ref()
                    .map_or_else(|refusal| refusal.code, |_| ErrorCode::NONE),
            });
            leaving.extend(found);
        }
        match self.group.group_type() {
            Protocol::Classic => {
                if leaving
                    .iter()
                    .filter(|member| self.remove_classic(member))
                    .count()
                    > 0
                {
                    self.rebalance();
                }
            }
            Protocol::Consumer => self.remove_consumers(&leaving),
            Protocol::Share => unreachable!("{WRONG_TYPE}"),
        }
        if version < BATCHED_LEAVE_VERSION {
            response.error_code = response.members.remove(0).error_code;
        }
        response
    }

    fn find_leaver(&self, member_id: &str, instance_id: Option<&str>) -> Result<Name, Fault> {
        let by_instance_alone = self
            .group
            .roster
            .holder(instance_id)
            .filter(|_| member_id.is_empty());
        let promised = self.group.classic.promised.get(member_id).cloned();
        by_instance_alone
            .or(promised)
            .map_or_else(|| self.group.roster.identify(member_id, instance_id), Ok)
    }
}
