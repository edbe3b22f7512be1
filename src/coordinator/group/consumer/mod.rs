//! The consumer group protocol (KIP-848), in which the coordinator computes the assignment.
//!
//! A change of members, subscriptions or topics bumps the group epoch. The assignor then computes a target
//! assignment for that epoch, and each member reconciles towards it through its heartbeats. A partition is
//! assigned to its new owner only after the old owner has revoked it.

mod classic_members;
mod heartbeat;
mod members;
mod reconcile;
mod targets;

use std::time::Instant;

/// When the target assignment was last checked and computed. Not stored, so both are due after a load.
#[derive(Default)]
pub struct ConsumerState {
    topics_version: Option<u64>,
    assigned_at: Option<Instant>,
}
