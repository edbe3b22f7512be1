//! Coordinators: state machines whose records live in a partition of an internal, compacted topic.
//!
//! A coordinator does no I/O and reads no clock. Its host hands it a [`Context`] with each call and
//! carries out the [`Effects`] that come back.

mod batches;
mod context;
mod group;
mod image;
mod machine;
mod pattern;
mod queue;
mod timers;
pub mod transaction;

pub use batches::{Unpacker, pack};
pub use context::{Catalog, Context, ERRAND, Effects, StoredRecord, Ticket, TopicInfo};
pub use group::MAX_ID_BYTES;
pub use group::{
    Call, EndOffsets, Gather, GroupCoordinator, ReplayError, Reply, Request, StageOffsets,
    partition_for,
};
pub use machine::Machine;
pub use queue::{Doom, Queue, Window, check_acknowledgements};
