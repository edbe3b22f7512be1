//! Classic members of a consumer group, during an online migration (KIP-848).
//!
//! Each reconciles on its own: its JoinGroup reports the partitions that it owns, its SyncGroup returns its
//! assignment, and its Heartbeat gets REBALANCE_IN_PROGRESS whenever it must rejoin.

use ringlane_common::config::MigrationPolicy;
use ringlane_protocol::messages::{
    JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use ringlane_protocol::{ApiError, ErrorCode};

use crate::group::call::{Call, refused_join};
use crate::group::embedded;
use crate::group::record::{MemberMetadata, Name};
use crate::group::state::Timer;
use crate::group::update::GroupUpdate;

impl GroupUpdate<'_> {
    pub fn join_consumer_group(
        &mut self,
        call: &Call,
        request: &JoinGroupRequest,
        member_metadata: MemberMetadata,
    ) -> Result<JoinGroupResponse, ApiError> {
        if self.context.settings.group_consumer_migration_policy == MigrationPolicy::Disabled
            || member_metadata.subscription.is_none()
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.into());
        }
        self.check_protocols(&request.protocol_type, &member_metadata)?;
        let instance_id = request.group_instance_id.as_deref();
        if instance_id.is_some() && !request.member_id.is_empty() {
            self.group
                .members
                .identify(&request.member_id, instance_id)?;
        }
        let member = self.member_id_for(call, request);
        let earlier = self.find_replaced_member(&member, instance_id)?;
        self.check_room_for(&member_metadata, earlier.as_deref())?;
        if Self::must_rejoin_with_id(call, request) {
            return Ok(refused_join(&member, ErrorCode::MEMBER_ID_REQUIRED));
        }

        let mut protocol_name = preferred_protocol(&member_metadata).to_owned();
        let owned = embedded::claimed_partitions(&member_metadata, self.context.metadata);
        self.update_consumer(&member, earlier, member_metadata, Some(&owned));
        let generation_id = self.group.current_assignment(&member).epoch;
        self.group.timers.cancel(Timer::Rebalance(member.clone()));
        if self.may_downgrade() {
            // This member has replaced the last one that used the consumer protocol. A member between its
            // JoinGroup and its SyncGroup may have been told a protocol that now loses the vote, so it forces
            // a rebalance.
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
        let member_metadata = self
            .group
            .members
            .get(member)
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        // A member that joined before an upgrade was told the group's protocol, which may not be its
        // preferred one.
        let is_offered = |name: &str| member_metadata.protocols().iter().any(|(it, _)| it == name);
        Self::check_sync_protocol(request, embedded::CONSUMER, is_offered)?;
        let current_assignment = self.group.current_assignment(member);
        // A member with partitions to revoke must get that assignment first, even if the epoch has moved on.
        if current_assignment.epoch != self.group.metadata().consumer().assignment_epoch
            && current_assignment.revoking.is_empty()
        {
            self.expect_rebalance(member);
            return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
        }
        let assignment = embedded::encode_assignment(
            member_metadata,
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
        // An eager member stops consuming when it rejoins, so it is told to only once all its new partitions
        // are released.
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

fn preferred_protocol(member_metadata: &MemberMetadata) -> &str {
    member_metadata
        .protocols()
        .first()
        .map_or("", |(name, _)| name)
}
