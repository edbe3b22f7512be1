//! How a classic group moves from phase to phase, and what happens when members are late.

use std::mem;

use super::{ClassicRebalance, InitialDelay};
use crate::group::call::{refused_join, refused_sync};
use crate::group::record::{ClassicState, Name};
use crate::group::state::Timer;
use crate::group::step::Step;
use crate::timers::millis;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{JoinGroupResponse, JoinGroupResponseMember};

impl Step<'_> {
    /// Starts a rebalance unless one is collecting joins already, and ends it if all have joined.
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
                    saw_newcomer: false,
                });
                wait_ms = self.context.settings.group_initial_rebalance_delay_ms;
            }
            self.set_timer(Timer::ClassicRebalance, wait_ms);
        }
        let round = &self.group.classic;
        if round.initial_delay.is_none()
            && round.pending_members.is_empty()
            && round.joins.len() == self.group.members.len()
        {
            self.start_generation();
        }
    }

    pub fn end_phase(&mut self) {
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
            saw_newcomer: true,
        }) = self.group.classic.initial_delay.take()
            && now < limit
        {
            let deadline =
                limit.min(now + millis(self.context.settings.group_initial_rebalance_delay_ms));
            self.group.classic.initial_delay = Some(InitialDelay {
                limit,
                saw_newcomer: false,
            });
            self.group.timers.set(Timer::ClassicRebalance, deadline);
        } else {
            self.start_generation();
        }
    }

    /// Goes on with those who have joined. Static members stay until their sessions end.
    fn start_generation(&mut self) {
        for member in self.member_ids() {
            let is_static = self
                .group
                .members
                .get(&member)
                .is_some_and(|profile| profile.instance_id.is_some());
            if !is_static && !self.group.classic.joins.contains_key(&member) {
                tracing::info!(group = ?self.id, ?member, "removing a member that did not rejoin in time");
                self.remove_classic(&member);
            }
        }
        self.group.timers.cancel(Timer::ClassicRebalance);
        if self.group.members.is_empty() {
            let now_ms = self.context.retention_start_ms();
            return self.edit_metadata(|metadata| {
                metadata.advance_epoch();
                metadata.classic_mut().state = ClassicState::Empty;
                metadata.empty_since_ms = now_ms;
                metadata.classic_mut().protocol_name.clear();
                metadata.classic_mut().leader.clear();
            });
        }
        let joins = mem::take(&mut self.group.classic.joins);
        let Some((first, _)) = joins.iter().min_by_key(|(_, (place, _))| *place) else {
            // Nobody is there to lead. The floor keeps a timeout of zero from spinning.
            return self.set_timer(
                Timer::ClassicRebalance,
                self.rebalance_timeout_ms().max(1000),
            );
        };
        let protocol_name = self.group.members.elect_protocol();
        self.edit_metadata(|metadata| {
            metadata.advance_epoch();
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
        let members = self
            .group
            .members
            .iter()
            .map(|(id, profile)| JoinGroupResponseMember {
                member_id: id.to_string(),
                group_instance_id: profile.instance_id.clone(),
                metadata: profile.metadata(&metadata.classic().protocol_name),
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
            .map(|(_, profile)| profile.rebalance_timeout_ms)
            .max()
            .unwrap_or(0)
    }

    pub fn expire_classic_session(&mut self, member: &Name) {
        let round = &self.group.classic;
        // It is the one kept waiting. The answer will renew its session.
        if round.joins.contains_key(member) || round.syncs.contains_key(member) {
            return;
        }
        if self.group.members.get(member).is_some() {
            tracing::info!(group = ?self.id, ?member, "removing a member whose session timed out");
        }
        if self.remove_classic(member) {
            self.rebalance();
        }
    }

    /// Removes a member or a promised id, and says whether `rebalance` should follow.
    pub(super) fn remove_classic(&mut self, member: &Name) -> bool {
        let was_member = self.group.members.get(member).is_some();
        self.refuse_waiting(member, ErrorCode::UNKNOWN_MEMBER_ID);
        self.group.classic.pending_members.remove(member);
        self.group.classic.unsynced.remove(member);
        self.erase_member(member);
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

    /// Answers every waiting call, and drops the round with all timers.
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
                // A newcomer may never have learnt its id, and the others would wait out its session.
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
