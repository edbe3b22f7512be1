//! The state transitions of a classic group, and its rebalance and session timeouts.

use std::mem;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{JoinGroupResponse, JoinGroupResponseMember};

use super::{ClassicRebalance, InitialDelay};
use crate::group::call::{refused_join, refused_sync};
use crate::group::record::{ClassicState, Name};
use crate::group::state::Timer;
use crate::group::update::GroupUpdate;
use crate::timers::millis;

impl GroupUpdate<'_> {
    /// Moves to PreparingRebalance if the group is not there already, and completes the join if all members
    /// have joined.
    pub fn rebalance(&mut self) {
        let state = self.group.metadata().classic().state;
        if state != ClassicState::PreparingRebalance {
            let syncing: Vec<Name> = self.group.classic.syncs.keys().cloned().collect();
            for member in syncing {
                self.refuse_waiting(&member, ErrorCode::REBALANCE_IN_PROGRESS);
            }
            self.group.classic.unsynced.clear();
            self.edit_metadata(|metadata| {
                metadata.classic_mut().state = ClassicState::PreparingRebalance
            });
            let mut wait_ms = self.rebalance_timeout_ms();
            if state == ClassicState::Empty {
                let limit = self.context.now + millis(wait_ms);
                self.group.classic.initial_delay = Some(InitialDelay {
                    limit,
                    saw_new_member: false,
                });
                wait_ms = self.context.settings.group_initial_rebalance_delay_ms;
            }
            self.set_timer(Timer::ClassicRebalance, wait_ms);
        }
        let rebalance = &self.group.classic;
        if rebalance.initial_delay.is_none()
            && rebalance.pending_members.is_empty()
            && rebalance.joins.len() == self.group.members.len()
        {
            self.start_generation();
        }
    }

    pub fn on_rebalance_timeout(&mut self) {
        let now = self.context.now;
        if self.group.metadata().classic().state != ClassicState::PreparingRebalance {
            let late = mem::take(&mut self.group.classic.unsynced);
            for member in &late {
                tracing::info!(group = ?self.id, ?member, "removing a member that did not sync in time");
                self.remove_classic(member);
            }
            if !late.is_empty() {
                self.rebalance();
            }
        } else if let Some(InitialDelay {
            limit,
            saw_new_member: true,
        }) = self.group.classic.initial_delay.take()
            && now < limit
        {
            let deadline =
                limit.min(now + millis(self.context.settings.group_initial_rebalance_delay_ms));
            self.group.classic.initial_delay = Some(InitialDelay {
                limit,
                saw_new_member: false,
            });
            self.group.timers.set(Timer::ClassicRebalance, deadline);
        } else {
            self.start_generation();
        }
    }

    /// Completes the join with the members that have rejoined. Static members stay until their sessions
    /// expire.
    fn start_generation(&mut self) {
        for member in self.member_ids() {
            let is_static = self
                .group
                .members
                .get(&member)
                .is_some_and(|member_metadata| member_metadata.instance_id.is_some());
            if !is_static && !self.group.classic.joins.contains_key(&member) {
                tracing::info!(group = ?self.id, ?member, "removing a member that did not rejoin in time");
                self.remove_classic(&member);
            }
        }
        self.group.timers.cancel(Timer::ClassicRebalance);
        if self.group.members.is_empty() {
            let now_ms = self.context.retention_start_ms();
            return self.edit_metadata(|metadata| {
                metadata.bump_epoch();
                metadata.classic_mut().state = ClassicState::Empty;
                metadata.empty_since_ms = now_ms;
                metadata.classic_mut().protocol_name.clear();
                metadata.classic_mut().leader.clear();
            });
        }
        let joins = mem::take(&mut self.group.classic.joins);
        let Some((first, _)) = joins.iter().min_by_key(|(_, (place, _))| *place) else {
            // No member has rejoined, so there is no leader. The minimum keeps a timeout of zero from
            // spinning.
            return self.set_timer(
                Timer::ClassicRebalance,
                self.rebalance_timeout_ms().max(1000),
            );
        };
        let protocol_name = self.group.members.elect_protocol();
        self.edit_metadata(|metadata| {
            metadata.bump_epoch();
            metadata.classic_mut().state = ClassicState::CompletingRebalance;
            metadata.classic_mut().protocol_name = protocol_name;
            if !joins.contains_key(&*metadata.classic().leader) {
                metadata.classic_mut().leader = first.to_string();
            }
        });
        for (member, (_, call_id)) in joins {
            self.answer(call_id, self.join_response(&member));
            self.renew_session(&member);
        }
        self.await_syncs();
    }

    fn await_syncs(&mut self) {
        self.group.classic.unsynced = self.group.members.ids().cloned().collect();
        self.set_timer(Timer::ClassicRebalance, self.rebalance_timeout_ms());
    }

    pub(super) fn join_response(&self, member: &str) -> JoinGroupResponse {
        let metadata = self.group.metadata();
        let members =
            self.group
                .members
                .iter()
                .map(|(id, member_metadata)| JoinGroupResponseMember {
                    member_id: id.to_string(),
                    group_instance_id: member_metadata.instance_id.clone(),
                    metadata: member_metadata.metadata(&metadata.classic().protocol_name),
                });
        JoinGroupResponse {
            generation_id: metadata.epoch,
            protocol_type: Some(metadata.protocol_type.clone()),
            protocol_name: Some(metadata.classic().protocol_name.clone()),
            leader: metadata.classic().leader.clone(),
            member_id: member.into(),
            members: if metadata.classic().leader == member {
                members.collect()
            } else {
                Vec::new()
            },
            ..Default::default()
        }
    }

    fn rebalance_timeout_ms(&self) -> i32 {
        self.group
            .members
            .iter()
            .map(|(_, member_metadata)| member_metadata.rebalance_timeout_ms)
            .max()
            .unwrap_or(0)
    }

    pub fn expire_classic_session(&mut self, member: &Name) {
        let rebalance = &self.group.classic;
        // A member whose request is delayed cannot heartbeat. The response will renew its session.
        if rebalance.joins.contains_key(member) || rebalance.syncs.contains_key(member) {
            return;
        }
        if self.group.members.get(member).is_some() {
            tracing::info!(group = ?self.id, ?member, "removing a member whose session timed out");
        }
        if self.remove_classic(member) {
            self.rebalance();
        }
    }

    /// Removes a member or a pending member. Returns whether the caller must call `rebalance`.
    pub(super) fn remove_classic(&mut self, member: &Name) -> bool {
        let was_member = self.group.members.get(member).is_some();
        self.refuse_waiting(member, ErrorCode::UNKNOWN_MEMBER_ID);
        self.group.classic.pending_members.remove(member);
        self.group.classic.unsynced.remove(member);
        self.delete_member(member);
        was_member || self.group.metadata().classic().state == ClassicState::PreparingRebalance
    }

    pub(super) fn refuse_waiting(&mut self, member: &Name, error_code: ErrorCode) {
        if let Some((_, call_id)) = self.group.classic.joins.remove(member) {
            self.answer(call_id, refused_join(member, error_code));
        }
        if let Some(call_id) = self.group.classic.syncs.remove(member) {
            self.answer(call_id, refused_sync(error_code));
            self.renew_session(member);
        }
    }

    /// Fails every delayed JoinGroup and SyncGroup, and drops the rebalance state and all timers.
    pub fn refuse_all_waiting(&mut self, error_code: ErrorCode) {
        for member in self.member_ids() {
            self.refuse_waiting(&member, error_code);
        }
        self.group.classic = ClassicRebalance::default();
        self.group.timers = Default::default();
    }

    pub fn resume_classic(&mut self) {
        match self.group.metadata().classic().state {
            ClassicState::PreparingRebalance => {
                // A new member may not have received its id before the failover. Expire it now, or the
                // rebalance would wait for its whole session timeout.
                for member in self.member_ids() {
                    if self.group.classic_assignment(&member).is_none() {
                        self.set_timer(Timer::Session(member), 0);
                    }
                }
                self.set_timer(Timer::ClassicRebalance, self.rebalance_timeout_ms());
            }
            ClassicState::CompletingRebalance => self.await_syncs(),
            ClassicState::Empty | ClassicState::Stable => {}
        }
    }
}
