//! Coordinators: state machines whose records live in a partition of an internal, compacted topic.
//!
//! A coordinator does no I/O and reads no clock. Its host hands it a [`Context`] with each call and
//! carries out the [`Effects`] that come back.

mod batches;
mod context;
mod group;
mod timers;

pub use batches::{Unpacker, pack};
pub use context::{Catalog, Context, Effects, StoredRecord, Ticket, TopicInfo};
pub use group::{Call, Gather, GroupCoordinator, ReplayError, Reply, Request, partition_for};
