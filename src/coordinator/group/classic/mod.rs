//! The classic protocol, in which the members' leader assigns.
//!
//! A rebalance collects every member's JoinGroup, answers them together with a new generation,
//! then holds their SyncGroups until the leader's brings the assignments. Whether it is eager or
//! cooperative is the members' business.

mod join;
mod phases;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::record::Name;
use crate::CallId;

/// A promised id, with the node of the set that holds it. Its timer is counted apart.
const PENDING_MEMBER_BYTES: usize = 384;

/// Who is waiting for what. Connections do not outlive the coordinator, so none of this is stored.
#[derive(Default)]
pub struct ClassicRebalance {
    /// Ids handed out with MEMBER_ID_REQUIRED, whose owners have yet to join with them.
    pending_members: BTreeSet<Name>,
    /// Unanswered JoinGroups, each with its place in the order of arrival.
    joins: BTreeMap<Name, (usize, CallId)>,
    /// Unanswered SyncGroups.
    syncs: BTreeMap<Name, CallId>,
    /// Members of this generation that have sent no SyncGroup.
    unsynced: BTreeSet<Name>,
    initial_delay: Option<InitialDelay>,
}

/// A group that was empty waits for as long as members keep arriving.
struct InitialDelay {
    limit: Instant,
    saw_newcomer: bool,
}

impl ClassicRebalance {
    pub fn held_bytes(&self) -> usize {
        PENDING_MEMBER_BYTES * self.pending_members.len()
    }

    pub fn expects_members(&self) -> bool {
        !self.pending_members.is_empty()
    }
}
