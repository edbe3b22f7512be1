//! The interface between a coordinator and its host.

use std::error::Error;
use std::time::Instant;

use ringlane_protocol::ErrorCode;

use super::{CallId, Context, Effects};

/// The state of one partition of an internal topic. Its host gives it the partition's records in
/// order, calls `loaded`, and only then hands it calls.
pub trait Coordinator: Sized + 'static {
    type Call: Send + 'static;
    type Reply: Send + 'static;

    /// `seed` differs each time that a partition is loaded.
    fn new(seed: u64) -> Self;
    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Box<dyn Error>>;
    fn loaded(&mut self, context: &Context);
    fn handle(
        &mut self,
        call_id: CallId,
        call: Self::Call,
        context: &Context,
    ) -> Effects<Self::Reply>;
    /// When to call `tick`. Any other call may change the deadline, which is in the past while work remains.
    fn next_deadline(&self) -> Option<Instant>;
    /// Does a bounded part of the work that is due. The host also calls it right after `loaded`.
    fn tick(&mut self, context: &Context) -> Effects<Self::Reply>;
    /// A topic was created, changed or deleted.
    fn note_topics(&mut self, _any_deleted: bool, _context: &Context) {}
    /// Answers the calls that are still waiting, for a host that is giving up the partition.
    fn unload(self, error: ErrorCode, context: &Context) -> Vec<(CallId, Self::Reply)>;
    /// An estimate of the memory in use.
    fn held_bytes(&self) -> usize;

    /// The reply that fails the whole call.
    fn refuse(call: &Self::Call, error: ErrorCode) -> Self::Reply;
    /// Turns a reply that was held back into a refusal, when its records could not be committed.
    fn fail(reply: &mut Self::Reply, error: ErrorCode);
    /// Whether the call is refused while the disk is full or the ISR is too small.
    fn needs_disk_space(call: &Self::Call) -> bool;
}
