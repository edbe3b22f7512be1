//! The classic group protocol, in which the group's leader computes the assignment.
//!
//! A rebalance collects every member's JoinGroup, answers them together with a new generation, and then
//! delays their SyncGroups until the leader's brings the assignments. Eager and cooperative (KIP-429)
//! rebalancing differ only in the clients.

mod join;
mod rebalance;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::record::Name;
use crate::CallId;

/// A pending member's id, with its node in the set. Its timer is counted separately.
const PENDING_MEMBER_BYTES: usize = 384;

/// The delayed requests of a rebalance. They are not stored, since a new coordinator cannot answer them.
#[derive(Default)]
pub struct ClassicRebalance {
    /// Ids returned with MEMBER_ID_REQUIRED, with which no member has joined yet.
    pending_members: BTreeSet<Name>,
    /// Unanswered JoinGroups, each with its place in the order of arrival.
    joins: BTreeMap<Name, (usize, CallId)>,
    /// Unanswered SyncGroups.
    syncs: BTreeMap<Name, CallId>,
    /// Members of this generation that have sent no SyncGroup.
    unsynced: BTreeSet<Name>,
    initial_delay: Option<InitialDelay>,
}

/// `group.initial.rebalance.delay.ms` (KIP-134): the first rebalance waits while new members keep arriving.
struct InitialDelay {
    limit: Instant,
    saw_new_member: bool,
}

impl ClassicRebalance {
    pub fn held_bytes(&self) -> usize {
        PENDING_MEMBER_BYTES * self.pending_members.len()
    }

    pub fn expects_members(&self) -> bool {
        !self.pending_members.is_empty()
    }
}
