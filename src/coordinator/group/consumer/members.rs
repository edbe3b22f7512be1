//! Adding, changing and removing the members of a consumer group, whichever protocol they speak.

use ringlane_protocol::{ApiError, ErrorCode};

use crate::group::record::{
    CurrentAssignment, GroupMetadata, MemberMetadata, Name, Partitions, Record,
};
use crate::group::state::Timer;
use crate::group::update::GroupUpdate;

impl GroupUpdate<'_> {
    /// The member that a joining one replaces: itself, or the static member with its instance id. `None` for
    /// a new member.
    pub(super) fn find_replaced_member(
        &self,
        member: &Name,
        instance_id: Option<&str>,
    ) -> Result<Option<Name>, ApiError> {
        let members = &self.group.members;
        let itself = members.get(member).map(|_| member.clone());
        let max_size = self.context.settings.group_consumer_max_size;
        match (members.static_member(instance_id), itself) {
            (Some(static_member), Some(itself)) if static_member != itself => Err(ApiError::new(
                ErrorCode::FENCED_INSTANCE_ID,
                "The member id and the instance id belong to different members.",
            )),
            (None, None) if members.len() >= max_size as usize => Err(ApiError::new(
                ErrorCode::GROUP_MAX_SIZE_REACHED,
                format!("The group is full: group.consumer.max.size is {max_size}."),
            )),
            (static_member, itself) => Ok(static_member.or(itself)),
        }
    }

    /// Stores a member's metadata, reconciles it, and returns whether its assignment changed. `owned` is the
    /// partitions that it reported, if any.
    pub(super) fn update_consumer(
        &mut self,
        member: &Name,
        earlier: Option<Name>,
        member_metadata: MemberMetadata,
        owned: Option<&Partitions>,
    ) -> bool {
        let allowed = &self.context.settings.group_consumer_assignors;
        let assignor = self.group.members.elect_assignor(allowed);
        let before = earlier.as_ref().and_then(|id| self.group.members.get(id));
        let resubscribed =
            before.is_none_or(|before| before.subscription != member_metadata.subscription);
        if before.is_some_and(|before| before.principal != member_metadata.principal) {
            self.group.consumer.topics_version = None;
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier != member) {
            self.replace_static_member(&earlier, member);
        }
        self.write_member_metadata(member, member_metadata);
        if resubscribed || assignor != self.group.members.elect_assignor(allowed) {
            self.edit_metadata(GroupMetadata::bump_epoch);
        }
        self.refresh_targets();
        self.renew_session(member);
        self.reconcile(member, resubscribed, owned)
    }

    /// A restarted static member (KIP-345) inherits the assignment of its earlier member id, without an epoch
    /// bump.
    fn replace_static_member(&mut self, earlier: &Name, member: &Name) {
        let current_assignment = CurrentAssignment {
            epoch: 0,
            previous_epoch: 0,
            ..self.group.current_assignment(earlier).clone()
        };
        let target = self.group.target(earlier).clone();
        self.delete_member(earlier);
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
            self.delete_member(member);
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
            metadata.bump_epoch();
            if is_empty {
                metadata.consumer_mut().assignment_epoch = metadata.epoch;
                metadata.empty_since_ms = now_ms;
            }
        });
    }

    /// Starts the member's rebalance timeout, unless it is already running.
    pub(super) fn expect_rebalance(&mut self, member: &Name) {
        let timer = Timer::Rebalance(member.clone());
        if let Some(member_metadata) = self.group.members.get(member)
            && !self.group.timers.is_set(&timer)
        {
            self.set_timer(timer, member_metadata.rebalance_timeout_ms);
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
