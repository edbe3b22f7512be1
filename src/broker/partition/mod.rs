//! One replica's rules, as state machines that do no I/O and read no clock.

mod follower;
mod leader;
mod rejected_batches;

pub use follower::{
    Divergence, EpochLog, FollowerAction, FollowerState, LeaderResponse, Truncation,
    find_divergence,
};
pub use leader::{Holding, Leadership, LogOffsets};
pub use rejected_batches::Refusals;
