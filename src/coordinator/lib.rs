//! Coordinators: state machines whose records live in a partition of an internal, compacted topic.
//!
//! A coordinator does no I/O and reads no clock. Its host hands it a [`Context`] with each call and
//! carries out the [`Effects`] that come back.

mod batches;
mod context;
mod coordinator;
mod group;
mod image;
mod pattern;
mod share_partition;
mod timers;
pub mod transaction;

pub use batches::{Unpacker, pack};
pub use context::{CallId, Context, Effects, HOST_TASK, MetadataView, StoredRecord, TopicInfo};
pub use coordinator::Coordinator;
pub use group::{
    Call, CompleteTransaction, GroupCoordinator, MAX_ID_BYTES, Reply, Request, SplitCall,
    TxnOffsetCommit, partition_for,
};
pub use share_partition::{ArchiveReason, SharePartition, ShareSnapshot, check_acknowledgements};
