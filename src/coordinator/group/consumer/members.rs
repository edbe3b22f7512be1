//! Adding, changing and removing the members of a consumer group, whichever protocol they speak.

use crate::group::record::{
    CurrentAssignment, GroupMetadata, MemberMetadata, Name, Partitions, Record,
};
use crate::group::state::Timer;
use crate::group::step::Step;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;

impl Step<'_> {
    /// The member whose place a joining one takes: itself, or the holder of its instance id.
    /// `None` means a new place.
    pub(super) fn find_place(
        &self,
        member: &Name,
        instance_id: Option<&str>,
    ) -> Result<Option<Name>, ApiError> {
        let members = &self.group.members;
        let itself = members.get(member).map(|_| member.clone());
        let max_size = self.context.settings.group_consumer_max_size;
        match (members.holder(instance_id), itself) {
            (Some(holder), Some(itself)) if holder != itself => Err(ApiError::new(
                ErrorCode::FENCED_INSTANCE_ID,
                "The member id and the instance id belong to different members.",
            )),
            (None, None) if members.len() >= max_size as usize => Err(ApiError::new(
                ErrorCode::GROUP_MAX_SIZE_REACHED,
                format!("The group is full: group.consumer.max.size is {max_size}."),
            )),
            (holder, itself) => Ok(holder.or(itself)),
        }
    }

    /// Stores what a member says, moves it towards its target and says whether its assignment
    /// changed. `owned` is what it reports having, if it reports.
    pub(super) fn update_consumer(
        &mut self,
        member: &Name,
        earlier: Option<Name>,
        profile: MemberMetadata,
        owned: Option<&Partitions>,
    ) -> bool {
        let allowed = &self.context.settings.group_consumer_assignors;
        let assignor = self.group.members.elect_assignor(allowed);
        let before = earlier.as_ref().and_then(|id| self.group.members.get(id));
        let resubscribed = before.is_none_or(|before| before.subscription != profile.subscription);
        if before.is_some_and(|before| before.principal != profile.principal) {
            self.group.consumer.topics_version = None;
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier != member) {
            self.take_over(&earlier, member);
        }
        self.write_member_metadata(member, profile);
        if resubscribed || assignor != self.group.members.elect_assignor(allowed) {
            self.edit_metadata(GroupMetadata::advance_epoch);
        }
        self.refresh_targets();
        self.renew_session(member);
        self.reconcile(member, resubscribed, owned)
    }

    /// A static member that restarts gets its earlier self's partitions, and nobody else notices.
    fn take_over(&mut self, earlier: &Name, member: &Name) {
        let current_assignment = CurrentAssignment {
            epoch: 0,
            previous_epoch: 0,
            ..self.group.current_assignment(earlier).clone()
        };
        let target = self.group.target(earlier).clone();
        self.erase_member(earlier);
        self.write(Record::CurrentAssignment(
            member.clone(),
            Some(current_assignment),
        ));
        self.write_target(member, target);
    }

    pub fn remove_consumers(&mut self, members: &[Name]) {
        if members.is_empty() {
            return;
        }
        for member in members {
            self.erase_member(member);
        }
        if self.may_downgrade() {
            return self.downgrade(true);
        }
        let (is_empty, now_ms) = (
            self.group.members.is_empty(),
            self.context.retention_start_ms(),
        );
        if is_empty {
            self.group.consumer.assigned_at = None;
        }
        self.edit_metadata(|metadata| {
            metadata.advance_epoch();
            if is_empty {
                metadata.consumer_mut().assignment_epoch = metadata.epoch;
                metadata.empty_since_ms = now_ms;
            }
        });
    }

    /// Starts the time within which a member must do its part, unless that is running already.
    pub(super) fn expect_rebalance(&mut self, member: &Name) {
        let timer = Timer::Rebalance(member.clone());
        if let Some(profile) = self.group.members.get(member)
            && !self.group.timers.is_set(&timer)
        {
            self.set_timer(timer, profile.rebalance_timeout_ms);
        }
    }

    pub fn resume_consumer(&mut self) {
        for member in self.member_ids() {
            if !self.group.current_assignment(&member).revoking.is_empty() {
                self.expect_rebalance(&member);
            }
        }
    }
}
