//! SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;

use crate::Ticket;
use crate::group::call::Refusal;
use crate::group::limits;
use crate::group::record::{Name, Phase, Record};
use crate::group::state::Timer;
use crate::group::step::Step;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

/// From this version a LeaveGroup lists members, and each gets its own error.
const BATCHED_LEAVE_VERSION: i16 = 3;

impl Step<'_> {
    /// `None` means that the call is answered through its ticket.
    pub fn sync(
        &mut self,
        ticket: Ticket,
        request: &SyncGroupRequest,
    ) -> Result<Option<SyncGroupResponse>, Refusal> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        if self.group.is_consumer() {
            return self.sync_in_consumer_group(&member, request).map(Some);
        }
        let header = self.group.header();
        // Before the protocol, which is fatal to get wrong and may have changed with a downgrade.
        if header.phase == Phase::PreparingRebalance {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        Self::check_sync_protocol(request, &header.protocol_type, |name| {
            name == header.protocol_name
        })?;
        if header.phase == Phase::CompletingRebalance && *header.leader == *member {
            self.store_assignments(&request.assignments)?;
        }
        self.group.round.unsynced.remove(&member);
        if self.group.round.unsynced.is_empty() {
            self.group.timers.cancel(Timer::Phase);
        }
        if self.group.header().phase == Phase::Stable {
            return Ok(Some(self.hand_over_assignment(&member)));
        }
        self.refuse_waiting(&member, ErrorCode::REBALANCE_IN_PROGRESS);
        self.group.round.syncs.insert(member, ticket);
        Ok(None)
    }

    pub fn check_sync_protocol(
        request: &SyncGroupRequest,
        protocol_type: &str,
        name_fits: impl FnOnce(&str) -> bool,
    ) -> Result<(), Refusal> {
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

    fn store_assignments(&mut self, listed: &[SyncGroupRequestAssignment]) -> Result<(), Refusal> {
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
        self.edit_header(|header| header.phase = Phase::Stable);
        for (member, ticket) in mem::take(&mut self.group.round.syncs) {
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
            protocol_name: Some(header.protocol_name.clone()),
            assignment: self
                .group
                .classic_assignment(member)
                .cloned()
                .unwrap_or_default(),
            ..Default::default()
        }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest) -> Result<HeartbeatResponse, Refusal> {
        let member = self.classic_member(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        self.renew_session(&member);
        if self.group.is_consumer() {
            self.heartbeat_in_consumer_group(&member)?;
        } else if self.group.header().phase == Phase::PreparingRebalance {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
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
    ) -> Result<Name, Refusal> {
        let member = self.group.roster.identify(member_id, instance_id)?;
        let current = match self.group.is_consumer() {
            true => self.group.progress(&member).epoch,
            false => self.group.header().epoch,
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
        if self.group.is_consumer() {
            self.remove_consumers(&leaving);
        } else if leaving
            .iter()
            .filter(|member| self.remove_classic(member))
            .count()
            > 0
        {
            self.rebalance();
        }
        if version < BATCHED_LEAVE_VERSION {
            response.error_code = response.members.remove(0).error_code;
        }
        response
    }

    fn find_leaver(&self, member_id: &str, instance_id: Option<&str>) -> Result<Name, Refusal> {
        let by_instance_alone = self
            .group
            .roster
            .holder(instance_id)
            .filter(|_| member_id.is_empty());
        let promised = self.group.round.promised.get(member_id).cloned();
        by_instance_alone
            .or(promised)
            .map_or_else(|| self.group.roster.identify(member_id, instance_id), Ok)
    }
}
