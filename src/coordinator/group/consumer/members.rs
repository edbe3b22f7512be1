//! Adding, changing and removing the members of a consumer group, whichever protocol they speak.

use crate::group::record::{Header, Name, Partitions, Profile, Progress, Record};
use crate::group::state::Timer;
use crate::group::step::Step;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::Fault;

impl Step<'_> {
    /// The member whose place a joining one takes: itself, or the holder of its instance id.
    /// `None` means a new place.
    pub(super) fn find_place(
        &self,
        member: &Name,
        instance_id: Option<&str>,
    ) -> Result<Option<Name>, Fault> {
        let roster = &self.group.roster;
        let itself = roster.get(member).map(|_| member.clone());
        let seats = self.context.settings.group_consumer_max_size;
        match (roster.holder(instance_id), itself) {
            (Some(holder), Some(itself)) if holder != itself => Err(Fault::new(
                ErrorCode::FENCED_INSTANCE_ID,
                "The member id and the instance id belong to different members.",
            )),
            (None, None) if roster.len() >= seats as usize => Err(Fault::new(
                ErrorCode::GROUP_MAX_SIZE_REACHED,
                format!("The group is full: group.consumer.max.size is {seats}."),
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
        profile: Profile,
        owned: Option<&Partitions>,
    ) -> bool {
        let allowed = &self.context.settings.group_consumer_assignors;
        let assignor = self.group.roster.elect_assignor(allowed);
        let before = earlier.as_ref().and_then(|id| self.group.roster.get(id));
        let resubscribed = before.is_none_or(|before| before.subscription != profile.subscription);
        if before.is_some_and(|before| before.principal != profile.principal) {
            self.group.consumer.topics_version = None;
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier != member) {
            self.take_over(&earlier, member);
        }
        self.write_profile(member, profile);
        if resubscribed || assignor != self.group.roster.elect_assignor(allowed) {
            self.edit_header(Header::advance_epoch);
        }
        self.refresh_targets();
        self.renew_session(member);
        self.reconcile(member, resubscribed, owned)
    }

    /// A static member that restarts gets its earlier self's partitions, and nobody else notices.
    fn take_over(&mut self, earlier: &Name, member: &Name) {
        let progress = Progress {
            epoch: 0,
            previous_epoch: 0,
            ..self.group.progress(earlier).clone()
        };
        let target = self.group.target(earlier).clone();
        self.erase_member(earlier);
        self.write(Record::Progress(member.clone(), Some(progress)));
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
            self.group.roster.is_empty(),
            self.context.retention_start_ms(),
        );
        if is_empty {
            self.group.consumer.assigned_at = None;
        }
        self.edit_header(|header| {
            header.advance_epoch();
            if is_empty {
                header.consumer_mut().assignment_epoch = header.epoch;
                header.empty_since_ms = now_ms;
            }
        });
    }

    /// Starts the time within which a member must do its part, unless that is running already.
    pub(super) fn expect_rebalance(&mut self, member: &Name) {
        let timer = Timer::Rebalance(member.clone());
        if let Some(profile) = self.group.roster.get(member)
            && !self.group.timers.is_set(&timer)
        {
            self.set_timer(timer, profile.rebalance_timeout_ms);
        }
    }

    pub fn resume_consumer(&mut self) {
        for member in self.member_ids() {
            if !self.group.progress(&member).revoking.is_empty() {
                self.expect_rebalance(&member);
            }
        }
    }
}
