//! One replica's rules, as state machines that do no I/O and read no clock.

mod follower;
mod leader;
mod rejected_batches;

pub use follower::{
    Divergence, EpochLog, FollowerAction, FollowerState, LeaderResponse, Truncation,
    find_divergence,
};
pub use leader::{LeaderState, LogOffsets, ReplicaOffsets};
pub use rejected_batches::RejectedBatches;
