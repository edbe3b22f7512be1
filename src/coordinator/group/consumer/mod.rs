//! The consumer protocol of KIP-848, in which the coordinator assigns.
//!
//! A change of members, subscriptions or topics advances the group's epoch. The assignor then gives
//! each member a target for that epoch, and each member moves towards its own, heartbeat by
//! heartbeat. A partition is handed over only once its owner has let go of it.

mod classic_members;
mod heartbeat;
mod members;
mod reconcile;
mod targets;

use std::time::Instant;

/// When the targets were last checked and computed. After a load, both are due.
#[derive(Default)]
pub struct ConsumerState {
    topics_version: Option<u64>,
    assigned_at: Option<Instant>,
}
