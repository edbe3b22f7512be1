//! The group coordinator, for the groups of one partition of `__consumer_offsets`.
//!
//! Durable state changes only by writing a record, which `Group::apply` applies in the same way live and on
//! replay. Each record sets one key and depends on no other, so the state depends only on the last record of
//! each key, whatever compaction has dropped.

mod admin;
mod assignor;
mod call;
mod classic;
mod codec;
mod consumer;
mod coordinator;
mod embedded;
mod expiry;
mod limits;
mod members;
mod metadata;
mod migration;
mod offset_fetch;
mod offset_table;
mod offsets;
mod record;
mod route;
mod share;
mod state;
mod subscription;
#[cfg(test)]
mod tests;
mod transactional;
mod update;

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

pub use call::{Call, Reply, Request};
use codec::ReplayError;
use expiry::Expiry;
pub use limits::ID_BYTES as MAX_ID_BYTES;
use record::Name;
use ringlane_protocol::{ApiError, ErrorCode};
pub use route::{SplitCall, partition_for};
use state::Group;
use transactional::PendingTransactions;
pub use transactional::{CompleteTransaction, TxnOffsetCommit};
use update::{CommonState, GroupUpdate};

use super::timers::Timers;
use super::{CallId, Context, Effects};

/// Past this many records or replies, a tick leaves the rest of what is due to the next one.
const TICK_EFFECTS: usize = 1000;

pub struct GroupCoordinator {
    groups: BTreeMap<Name, Group>,
    /// The earliest timer of each group.
    timers: Timers<Name>,
    /// `None` until loaded.
    expiry: Option<Expiry>,
    transactional: PendingTransactions,
    common: CommonState,
}

impl GroupCoordinator {
    /// Member ids come from `seed`, so it must differ each time that a partition is loaded.
    fn new(seed: u64) -> Self {
        Self {
            groups: BTreeMap::new(),
            timers: Timers::default(),
            expiry: None,
            transactional: PendingTransactions::default(),
            common: CommonState::new(seed),
        }
    }

    /// Applies a stored record. Give it the partition's records in order, then call `loaded`.
    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), ReplayError> {
        let (group_id, record) = codec::decode(key, value)?;
        self.with_group(group_id, |group, _| group.apply(record));
        Ok(())
    }

    /// Gives every member a fresh session. Until now, calls get COORDINATOR_LOAD_IN_PROGRESS.
    fn loaded(&mut self, context: &Context) {
        let ids: Vec<Name> = self.groups.keys().cloned().collect();
        for id in ids {
            for (.., producer_id) in self.groups[&id].pending_offsets().keys() {
                self.transactional.note(*producer_id, id.clone());
            }
            self.update_group(&id, context, |update| update.resume());
        }
        self.transactional.remembers_since = Some(context.now);
        self.expiry = Some(Expiry::new(context));
    }

    /// Every group that `call` names must belong to this partition: see [`Call::split`].
    fn handle(&mut self, call_id: CallId, call: Call, context: &Context) -> Effects<Reply> {
        let outcome = self.dispatch(call_id, &call, context);
        if let Some(reply) = outcome.unwrap_or_else(|error| Some(call.refuse_with(error))) {
            self.common.effects.replies.push((call_id, reply));
        }
        mem::take(&mut self.common.effects)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let sweep = self.expiry.as_ref().map(Expiry::next);
        self.timers.next().into_iter().chain(sweep).min()
    }

    fn tick(&mut self, context: &Context) -> Effects<Reply> {
        while self.common.effects.records.len() + self.common.effects.replies.len() < TICK_EFFECTS
            && let Some(id) = self.timers.pop_due(context.now)
        {
            self.update_group(&id, context, |update| update.fire_next_timer());
        }
        self.sweep(context);
        mem::take(&mut self.common.effects)
    }

    /// Call when a topic is created, grown or deleted, or the ACLs change. Groups notice at their next
    /// heartbeat.
    fn topics_changed(&mut self) {
        self.common.topics_version += 1;
    }

    /// Call when a topic is deleted. OffsetFetch already hides its offsets, and later ticks delete them.
    fn topics_deleted(&mut self, context: &Context) {
        self.topics_changed();
        if let Some(expiry) = &mut self.expiry {
            expiry.look_for_deleted_topics(context.now);
        }
    }

    fn unload(mut self, error: ErrorCode, context: &Context) -> Vec<(CallId, Reply)> {
        for (id, group) in &mut self.groups {
            GroupUpdate::new(id, group, context, &mut self.common).refuse_all_waiting(error);
        }
        self.common.effects.replies
    }

    fn held_bytes(&self) -> usize {
        self.common.held_bytes
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// `None` means that the reply is delayed, and is sent later under `call_id`.
    fn dispatch(
        &mut self,
        call_id: CallId,
        call: &Call,
        context: &Context,
    ) -> Result<Option<Reply>, ApiError> {
        if self.expiry.is_none() {
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.into());
        }
        self.check_group_type(call)?;
        let reply = match &call.request {
            Request::JoinGroup(request) => {
                let response = self.in_group(&request.group_id, context, |update| {
                    update.join(call_id, call, request)
                })?;
                return Ok(response.map(Reply::from));
            }
            Request::SyncGroup(request) => {
                let response = self.in_group(&request.group_id, context, |update| {
                    update.sync(call_id, request)
                })?;
                return Ok(response.map(Reply::from));
            }
            Request::Heartbeat(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.heartbeat(request)
                })?
                .into(),
            Request::LeaveGroup(request) => self
                .in_group(&request.group_id, context, |update| {
                    Ok(update.leave(call.version, request))
                })?
                .into(),
            Request::ConsumerGroupHeartbeat(request) => {
                require_group_id(&request.group_id)?;
                self.in_group(&request.group_id, context, |update| {
                    update.consumer_heartbeat(call, request)
                })?
                .into()
            }
            // Kafka still lets offsets be kept under the empty group id.
            Request::OffsetCommit(request) => {
                limits::check_group_id(&request.group_id)?;
                self.update_group(&request.group_id, context, |update| {
                    update.commit(call.version, request, None)
                })
                .into()
            }
            Request::TxnOffsetCommit(commit) => self
                .commit_transactional_offsets(call.version, commit, context)?
                .into(),
            Request::CompleteTransaction(end) => {
                self.complete_transaction(*end, context);
                ErrorCode::NONE.into()
            }
            Request::OffsetDelete(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.delete_offsets(request)
                })?
                .into(),
            Request::OffsetFetch(request) => {
                self.fetch_offsets(call.version, request, context).into()
            }
            Request::ListGroups(request) => self.list(request).into(),
            Request::DescribeGroups(request) => self.describe_classic(call.version, request).into(),
            Request::ConsumerGroupDescribe(request) => {
                self.describe_consumer(request, context).into()
            }
            Request::DeleteGroups(request) => self.delete(request, context).into(),
            Request::ShareGroupHeartbeat(request) => {
                require_group_id(&request.group_id)?;
                self.in_group(&request.group_id, context, |update| {
                    update.share_heartbeat(call, request)
                })?
                .into()
            }
            Request::ShareGroupDescribe(request) => self.describe_share(request, context).into(),
            Request::DescribeShareGroupOffsets(request) => {
                self.describe_share_offsets(request, context).into()
            }
            Request::AlterShareGroupOffsets(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.alter_share_offsets(request)
                })?
                .into(),
            Request::DeleteShareGroupOffsets(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.delete_share_offsets(request)
                })?
                .into(),
            Request::ReadShareState(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.read_share_state(request)
                })?
                .into(),
            Request::WriteShareState(request) => self
                .in_group(&request.group_id, context, |update| {
                    update.write_share_state(request)
                })?
                .into(),
        };
        Ok(Some(reply))
    }

    fn in_group<T>(
        &mut self,
        id: &str,
        context: &Context,
        work: impl FnOnce(&mut GroupUpdate) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if id.is_empty() {
            return Err(ErrorCode::INVALID_GROUP_ID.into());
        }
        limits::check_group_id(id)?;
        self.update_group(id, context, work)
    }

    fn update_group<T>(
        &mut self,
        id: &str,
        context: &Context,
        work: impl FnOnce(&mut GroupUpdate) -> T,
    ) -> T {
        self.with_group(id, |group, common| {
            work(&mut GroupUpdate::new(id, group, context, common))
        })
    }

    /// Runs `work` on a group, which is blank if it does not exist, and then updates the memory total and the
    /// timers.
    fn with_group<T>(
        &mut self,
        id: &str,
        work: impl FnOnce(&mut Group, &mut CommonState) -> T,
    ) -> T {
        let name = self
            .groups
            .get_key_value(id)
            .map_or_else(|| id.into(), |(name, _)| name.clone());
        let group = self.groups.entry(name.clone()).or_default();
        let held_bytes_of = |group: &Group| {
            if group.is_blank() {
                0
            } else {
                group.held_bytes() + id.len()
            }
        };
        self.common.held_bytes -= held_bytes_of(group);
        let result = work(group, &mut self.common);
        self.common.held_bytes += held_bytes_of(group);
        match group.timers.next() {
            Some(deadline) => self.timers.set(name, deadline),
            None => self.timers.cancel(name),
        }
        if group.is_blank() {
            self.groups.remove(id);
        }
        result
    }
}

fn require_group_id(group_id: &str) -> Result<(), ApiError> {
    match group_id.trim().is_empty() {
        true => Err(ApiError::new(
            ErrorCode::INVALID_REQUEST,
            "The group id is empty.",
        )),
        false => Ok(()),
    }
}
