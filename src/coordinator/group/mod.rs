//! The coordinator of the groups that belong to one partition of `__consumer_offsets`.
//!
//! Everything durable changes by writing a record, which `state` applies in the same way live and
//! on replay. Each record sets one slot and depends on no other, so the state is a function of the
//! last record of each key, whatever compaction has dropped.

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
mod offsets;
mod record;
mod route;
mod share;
mod state;
mod step;
mod subscription;
#[cfg(test)]
mod tests;
mod transactional;

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

pub use call::{Call, Reply, Request};
pub use codec::ReplayError;
pub use limits::ID_BYTES as MAX_ID_BYTES;
pub use route::{SplitCall, partition_for};
pub use transactional::{CompleteTransaction, TxnOffsetCommit};

use super::timers::Timers;
use super::{CallId, Context, Effects};
use expiry::Expiry;
use record::Name;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use state::Group;
use step::{Shared, Step};
use transactional::PendingTransactions;

/// Past this many records or replies, a tick leaves the rest of what is due to the next one.
const TICK_EFFECTS: usize = 1000;

pub struct GroupCoordinator {
    groups: BTreeMap<Name, Group>,
    /// The earliest timer of each group.
    timers: Timers<Name>,
    /// `None` until loaded.
    sweeps: Option<Expiry>,
    transactional: PendingTransactions,
    shared: Shared,
}

impl GroupCoordinator {
    /// Member ids come from `seed`, so it must differ each time that a partition is loaded.
    pub fn new(seed: u64) -> Self {
        Self {
            groups: BTreeMap::new(),
            timers: Timers::default(),
            sweeps: None,
            transactional: PendingTransactions::default(),
            shared: Shared::new(seed),
        }
    }

    /// Applies a stored record. Give it the partition's records in order, then call `loaded`.
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), ReplayError> {
        let (group_id, record) = codec::decode(key, value)?;
        self.change(group_id, |group, _| group.apply(record));
        Ok(())
    }

    /// Gives every member a fresh session. Until now, calls get COORDINATOR_LOAD_IN_PROGRESS.
    pub fn loaded(&mut self, context: &Context) {
        let ids: Vec<Name> = self.groups.keys().cloned().collect();
        for id in ids {
            for (.., producer_id) in self.groups[&id].pending_offsets().keys() {
                self.transactional.note(*producer_id, id.clone());
            }
            self.step(&id, context, |step| step.resume());
        }
        self.transactional.remembers_since = Some(context.now);
        self.sweeps = Some(Expiry::new(context));
    }

    /// Every group that `call` names must belong to this partition: see [`Call::split`].
    pub fn handle(&mut self, call_id: CallId, call: Call, context: &Context) -> Effects<Reply> {
        let outcome = self.dispatch(call_id, &call, context);
        if let Some(reply) = outcome.unwrap_or_else(|error| Some(call.refuse_with(error))) {
            self.shared.effects.replies.push((call_id, reply));
        }
        mem::take(&mut self.shared.effects)
    }

    /// When to call `tick`. Any other call may change it. It lies in the past while work is left.
    pub fn next_deadline(&self) -> Option<Instant> {
        let sweep = self.sweeps.as_ref().map(Expiry::next);
        self.timers.next().into_iter().chain(sweep).min()
    }

    /// Does a bounded share of what is due.
    pub fn tick(&mut self, context: &Context) -> Effects<Reply> {
        while self.shared.effects.records.len() + self.shared.effects.replies.len() < TICK_EFFECTS
            && let Some(id) = self.timers.pop_due(context.now)
        {
            self.step(&id, context, |step| step.fire_next_timer());
        }
        self.sweep(context);
        mem::take(&mut self.shared.effects)
    }

    /// Call when a topic is created, grown or deleted, or the ACLs change. Groups notice at their next heartbeat.
    pub fn topics_changed(&mut self) {
        self.shared.topics_version += 1;
    }

    /// Call when a topic is deleted. Its offsets are hidden already, and later ticks delete them.
    pub fn topics_deleted(&mut self, context: &Context) {
        self.topics_changed();
        if let Some(sweeps) = &mut self.sweeps {
            sweeps.look_for_deleted_topics(context.now);
        }
    }

    /// Answers the calls that are still waiting, for a host that is giving up the partition.
    pub fn unload(mut self, error: ErrorCode, context: &Context) -> Vec<(CallId, Reply)> {
        for (id, group) in &mut self.groups {
            Step::new(id, group, context, &mut self.shared).refuse_all_waiting(error);
        }
        self.shared.effects.replies
    }

    /// An estimate of the memory in use.
    pub fn held_bytes(&self) -> usize {
        self.shared.held_bytes
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// `None` means that the call is answered through its call id.
    fn dispatch(
        &mut self,
        call_id: CallId,
        call: &Call,
        context: &Context,
    ) -> Result<Option<Reply>, ApiError> {
        if self.sweeps.is_none() {
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.into());
        }
        self.check_group_type(call)?;
        let reply = match &call.request {
            Request::JoinGroup(request) => {
                let response = self.in_group(&request.group_id, context, |step| {
                    step.join(call_id, call, request)
                })?;
                return Ok(response.map(Reply::from));
            }
            Request::SyncGroup(request) => {
                let response = self.in_group(&request.group_id, context, |step| {
                    step.sync(call_id, request)
                })?;
                return Ok(response.map(Reply::from));
            }
            Request::Heartbeat(request) => self
                .in_group(&request.group_id, context, |step| step.heartbeat(request))?
                .into(),
            Request::LeaveGroup(request) => self
                .in_group(&request.group_id, context, |step| {
                    Ok(step.leave(call.version, request))
                })?
                .into(),
            Request::ConsumerGroupHeartbeat(request) => {
                require_group_id(&request.group_id)?;
                self.in_group(&request.group_id, context, |step| {
                    step.consumer_heartbeat(call, request)
                })?
                .into()
            }
            // Kafka still lets offsets be kept under the empty group id.
            Request::OffsetCommit(request) => {
                limits::check_group_id(&request.group_id)?;
                self.step(&request.group_id, context, |step| {
                    step.commit(call.version, request, None)
                })
                .into()
            }
            Request::TxnOffsetCommit(stage) => self
                .commit_transactional_offsets(call.version, stage, context)?
                .into(),
            Request::CompleteTransaction(end) => {
                self.complete_transaction(*end, context);
                ErrorCode::NONE.into()
            }
            Request::OffsetDelete(request) => self
                .in_group(&request.group_id, context, |step| {
                    step.delete_offsets(request)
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
                self.in_group(&request.group_id, context, |step| {
                    step.share_heartbeat(call, request)
                })?
                .into()
            }
            Request::ShareGroupDescribe(request) => self.describe_share(request, context).into(),
            Request::DescribeShareGroupOffsets(request) => {
                self.describe_share_offsets(request, context).into()
            }
            Request::AlterShareGroupOffsets(request) => self
                .in_group(&request.group_id, context, |step| {
                    step.alter_share_offsets(request)
                })?
                .into(),
            Request::DeleteShareGroupOffsets(request) => self
                .in_group(&request.group_id, context, |step| {
                    step.delete_share_offsets(request)
                })?
                .into(),
            Request::ReadShareState(request) => self
                .in_group(&request.group_id, context, |step| {
                    step.read_share_state(request)
                })?
                .into(),
            Request::WriteShareState(request) => self
                .in_group(&request.group_id, context, |step| {
                    step.write_share_state(request)
                })?
                .into(),
        };
        Ok(Some(reply))
    }

    fn in_group<T>(
        &mut self,
        id: &str,
        context: &Context,
        work: impl FnOnce(&mut Step) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if id.is_empty() {
            return Err(ErrorCode::INVALID_GROUP_ID.into());
        }
        limits::check_group_id(id)?;
        self.step(id, context, work)
    }

    fn step<T>(&mut self, id: &str, context: &Context, work: impl FnOnce(&mut Step) -> T) -> T {
        self.change(id, |group, shared| {
            work(&mut Step::new(id, group, context, shared))
        })
    }

    /// Runs `work` on a group, which is blank if it does not exist, and keeps the totals in step.
    fn change<T>(&mut self, id: &str, work: impl FnOnce(&mut Group, &mut Shared) -> T) -> T {
        let name = self
            .groups
            .get_key_value(id)
            .map_or_else(|| id.into(), |(name, _)| name.clone());
        let group = self.groups.entry(name.clone()).or_default();
        let weigh = |group: &Group| {
            if group.is_blank() {
                0
            } else {
                group.held_bytes() + id.len()
            }
        };
        self.shared.held_bytes -= weigh(group);
        let result = work(group, &mut self.shared);
        self.shared.held_bytes += weigh(group);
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
