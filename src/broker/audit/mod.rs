//! The audit log: JSON records in a topic that only nodes write.
//!
//! A change goes through the outbox in the metadata log, so its record is durable before it is acknowledged, and the
//! changes that repair a cluster do not depend on the audit topic. Logins and denials go through a node's own queue,
//! which nobody waits for, and which a crash loses.

pub mod changes;
mod event;
mod outbox;
mod queue;
mod tally;
mod writer;

pub use event::{Actor, Change, Event, Kind, Outcome};
pub use outbox::{Intent, entries_of};
pub use queue::AuditQueue;
pub use writer::Writer;
