//! Classic members of a consumer group, during a migration.
//!
//! Each rebalances alone: its JoinGroup reports what it owns, its SyncGroup fetches what it may
//! have, and its Heartbeat is told to rejoin whenever there is a further step to take.

use crate::group::call::{Call, refused_join};
use crate::group::embedded;
use crate::group::record::{MemberMetadata, Name};
use crate::group::state::Timer;
use crate::group::step::Step;
use ringlane_common::config::MigrationPolicy;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{
    JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};

impl Step<'_> {
    pub fn join_consumer_group(
        &mut self,
        call: &Call,
        request: &JoinGroupRequest,
        profile: MemberMetadata,
    ) -> Result<JoinGroupResponse, ApiError> {
        if self.context.settings.group_consumer_migration_policy == MigrationPolicy::Disabled
            || profile.subscription.is_none()
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.into());
        }
        self.check_protocols(&request.protocol_type, &profile)?;
        let instance_id = request.group_instance_id.as_deref();
        if instance_id.is_some() && !request.member_id.is_empty() {
            self.group
                .members
                .identify(&request.member_id, instance_id)?;
        }
        let member = self.member_id_for(call, request);
        let earlier = self.find_place(&member, instance_id)?;
        self.check_room_for(&profile, earlier.as_deref())?;
        if Self::must_rejoin_with_id(call, request) {
            return Ok(refused_join(&member, ErrorCode::MEMBER_ID_REQUIRED));
        }

        let mut protocol_name = favourite_protocol(&profile).to_owned();
        let owned = embedded::claimed_partitions(&profile, self.context.metadata);
        self.update_consumer(&member, earlier, profile, Some(&owned));
        let generation_id = self.group.current_assignment(&member).epoch;
        self.group.timers.cancel(Timer::Rebalance(member.clone()));
        if self.may_downgrade() {
            // It has replaced the last member that spoke the consumer protocol. Another that is
            // between its join and its sync may have been told a protocol that loses the vote.
            let is_midway = |id: &Name| self.group.timers.is_set(&Timer::Rebalance(id.clone()));
            self.downgrade(!self.group.is_settled() || self.group.members.ids().any(is_midway));
            protocol_name.clone_from(&self.group.metadata().classic().protocol_name);
        } else {
            self.expect_rebalance(&member);
        }
        Ok(JoinGroupResponse {
            generation_id,
            protocol_type: Some(embedded::CONSUMER.into()),
            protocol_name: Some(protocol_name),
            member_id: member.to_string(),
            ..Default::default()
        })
    }

    pub fn sync_in_consumer_group(
        &mut self,
        member: &Name,
        request: &SyncGroupRequest,
    ) -> Result<SyncGroupResponse, ApiError> {
        let profile = self
            .group
            .members
            .get(member)
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        // One that joined before an upgrade was told the group's protocol, not its own favourite.
        let is_offered = |name: &str| profile.protocols().iter().any(|(it, _)| it == name);
        Self::check_sync_protocol(request, embedded::CONSUMER, is_offered)?;
        let current_assignment = self.group.current_assignment(member);
        // One with partitions to give up must hear of that first, whatever has happened since.
        if current_assignment.epoch != self.group.metadata().consumer().assignment_epoch
            && current_assignment.revoking.is_empty()
        {
            self.expect_rebalance(member);
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        let assignment = embedded::encode_assignment(
            profile,
            current_assignment.assigned.keys(),
            self.context.metadata,
        );
        self.group.timers.cancel(Timer::Rebalance(member.clone()));
        self.renew_session(member);
        Ok(SyncGroupResponse {
            protocol_type: request.protocol_type.clone(),
            protocol_name: request.protocol_name.clone(),
            assignment,
            ..Default::default()
        })
    }

    pub fn heartbeat_in_consumer_group(&mut self, member: &Name) -> Result<(), ApiError> {
        self.refresh_targets();
        let current_assignment = self.group.current_assignment(member);
        // An eager member stops reading in order to rejoin, so it waits until all of them are free.
        let all_released = || {
            let mut target = self.group.target(member).iter();
            target.all(|partition| {
                current_assignment.assigned.contains_key(partition)
                    || !self.group.is_owned(partition)
            })
        };
        if current_assignment.epoch != self.group.metadata().consumer().assignment_epoch
            || !current_assignment.revoking.is_empty()
            || (current_assignment.waiting && all_released())
        {
            self.expect_rebalance(member);
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        Ok(())
    }
}

fn favourite_protocol(profile: &MemberMetadata) -> &str {
    profile.protocols().first().map_or("", |(name, _)| name)
}
