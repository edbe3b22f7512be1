//! [`GroupUpdate`] is one call's or timer's access to one group. The request handlers of each protocol are
//! its methods.
//!
//! Records take effect as they are written, so a handler makes every check that can refuse a call before it
//! writes anything.

use std::collections::BTreeMap;

use flatbuffers::FlatBufferBuilder;
use ringlane_protocol::{ApiError, ErrorCode};
use uuid::Uuid;

use super::call::Reply;
use super::members::Topics;
use super::record::{GroupMetadata, GroupType, HeapSize, MemberMetadata, Name, Record};
use super::state::{GROUP_BYTES, Group, Timer};
use super::{codec, limits};
use crate::timers::millis;
use crate::{CallId, Context, Effects};

/// The state that all groups of a coordinator have in common.
pub struct CommonState {
    pub effects: Effects<Reply>,
    /// Changes whenever the topics do.
    pub topics_version: u64,
    pub held_bytes: usize,
    random: fastrand::Rng,
    builder: FlatBufferBuilder<'static>,
}

impl CommonState {
    pub fn new(seed: u64) -> Self {
        Self {
            effects: Effects::default(),
            topics_version: 0,
            held_bytes: 0,
            random: fastrand::Rng::with_seed(seed),
            builder: FlatBufferBuilder::new(),
        }
    }
}

pub struct GroupUpdate<'a> {
    pub id: &'a str,
    pub group: &'a mut Group,
    pub context: &'a Context<'a>,
    pub common: &'a mut CommonState,
}

impl<'a> GroupUpdate<'a> {
    pub fn new(
        id: &'a str,
        group: &'a mut Group,
        context: &'a Context<'a>,
        common: &'a mut CommonState,
    ) -> Self {
        Self {
            id,
            group,
            context,
            common,
        }
    }

    pub fn write(&mut self, record: Record) {
        self.common
            .effects
            .records
            .push(codec::encode(self.id, &record, &mut self.common.builder));
        self.group.apply(record);
    }

    /// Creates the group if need be.
    pub fn edit_metadata(&mut self, edit: impl FnOnce(&mut GroupMetadata)) {
        let mut metadata = self.group.metadata().clone();
        edit(&mut metadata);
        if !self.group.exists() || metadata != *self.group.metadata() {
            self.write(Record::GroupMetadata(Some(metadata)));
        }
    }

    pub fn write_member_metadata(&mut self, member: &Name, member_metadata: MemberMetadata) {
        if self.group.members.get(member) != Some(&member_metadata) {
            self.write(Record::MemberMetadata(
                member.clone(),
                Some(member_metadata),
            ));
        }
    }

    /// Deletes a member's classic, current and target assignments.
    pub fn delete_assignments(&mut self, member: &Name) {
        if self.group.classic_assignment(member).is_some() {
            self.write(Record::ClassicAssignment(member.clone(), None));
        }
        if self.group.stored_assignment(member).is_some() {
            self.write(Record::CurrentAssignment(member.clone(), None));
        }
        if !self.group.target(member).is_empty() {
            self.write(Record::TargetAssignment(member.clone(), None));
        }
    }

    pub fn delete_member(&mut self, member: &Name) {
        self.delete_assignments(member);
        if self.group.members.get(member).is_some() {
            self.write(Record::MemberMetadata(member.clone(), None));
        }
        self.group.timers.cancel(Timer::Session(member.clone()));
        self.group.timers.cancel(Timer::Rebalance(member.clone()));
    }

    pub fn answer(&mut self, call_id: CallId, reply: impl Into<Reply>) {
        self.common.effects.replies.push((call_id, reply.into()));
    }

    pub fn member_ids(&self) -> Vec<Name> {
        self.group.members.ids().cloned().collect()
    }

    pub fn topics_of(&mut self, member: &str) -> Topics {
        self.group
            .members
            .topics_of(member, self.context.metadata, self.common.topics_version)
    }

    /// The ids and partition counts of the topics that any member subscribes to.
    pub fn all_topics(&mut self) -> BTreeMap<Uuid, i32> {
        self.group
            .members
            .all_topics(self.context.metadata, self.common.topics_version)
    }

    pub fn random_id(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.common.random.u128(..).to_be_bytes()).into_uuid()
    }

    pub fn set_timer(&mut self, timer: Timer, after_ms: i32) {
        self.group
            .timers
            .set(timer, self.context.now + millis(after_ms));
    }

    pub fn renew_session(&mut self, member: &Name) {
        let Some(member_metadata) = self.group.members.get(member) else {
            return;
        };
        let settings = || self.context.metadata.group_settings(self.id);
        let timeout_ms = match (&member_metadata.classic, self.group.group_type()) {
            (Some(classic), _) => classic.session_timeout_ms,
            (None, GroupType::Share) => settings().share_session_timeout_ms,
            (None, GroupType::Consumer | GroupType::Classic) => {
                settings().consumer_session_timeout_ms
            }
        };
        self.set_timer(Timer::Session(member.clone()), timeout_ms);
    }

    /// Whether there is memory for `bytes` more, and for the group itself if it is new.
    pub fn has_room(&mut self, bytes: usize) -> bool {
        // New groups are refused first, so that a flood of them leaves running ones room to grow.
        let for_the_group = match self.group.exists() {
            true => 0,
            false => GROUP_BYTES + self.common.held_bytes / limits::RESERVE_DIVISOR,
        };
        self.context.has_room(bytes + for_the_group)
    }

    /// Refuses a member that is new, or has grown, when memory is short.
    pub fn check_room_for(
        &mut self,
        member_metadata: &MemberMetadata,
        replacing: Option<&str>,
    ) -> Result<(), ApiError> {
        let earlier = replacing
            .and_then(|id| self.group.members.get(id))
            .map_or(0, HeapSize::heap_size);
        self.check_room(member_metadata.heap_size().saturating_sub(earlier))
    }

    pub fn check_room(&mut self, bytes: usize) -> Result<(), ApiError> {
        if !self.has_room(bytes) {
            return Err(ApiError::new(
                ErrorCode::COORDINATOR_NOT_AVAILABLE,
                "The broker's memory for groups is used up.",
            ));
        }
        Ok(())
    }

    /// Starts the timers of a group that was just loaded or has changed protocol.
    pub fn resume(&mut self) {
        for member in self.member_ids() {
            self.renew_session(&member);
        }
        match self.group.group_type() {
            GroupType::Classic => self.resume_classic(),
            GroupType::Consumer => self.resume_consumer(),
            GroupType::Share => {}
        }
    }

    fn expire_session(&mut self, member: Name) {
        let log = || tracing::info!(group = ?self.id, ?member, "removing a member whose session timed out");
        match self.group.group_type() {
            GroupType::Classic => self.expire_classic_session(&member),
            GroupType::Consumer => {
                log();
                self.remove_consumers(&[member]);
            }
            GroupType::Share => {
                log();
                self.remove_share_member(&member);
            }
        }
    }

    pub fn fire_next_timer(&mut self) {
        match self.group.timers.pop_due(self.context.now) {
            Some(Timer::Session(member)) => self.expire_session(member),
            Some(Timer::Rebalance(member)) => {
                tracing::info!(group = ?self.id, ?member, "removing a member that did not rebalance in time");
                self.remove_consumers(&[member]);
            }
            Some(Timer::ClassicRebalance) => self.on_rebalance_timeout(),
            None => {}
        }
    }
}
