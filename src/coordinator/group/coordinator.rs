//! The [`Coordinator`] implementation of the group coordinator.

use std::error::Error;
use std::time::Instant;

use ringlane_protocol::ErrorCode;

use super::{Call, GroupCoordinator, Reply};
use crate::{CallId, Context, Coordinator, Effects};

impl Coordinator for GroupCoordinator {
    type Call = Call;
    type Reply = Reply;

    fn new(seed: u64) -> Self {
        Self::new(seed)
    }

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Box<dyn Error>> {
        Ok(self.replay(key, value)?)
    }

    fn loaded(&mut self, context: &Context) {
        self.loaded(context)
    }

    fn handle(&mut self, call_id: CallId, call: Call, context: &Context) -> Effects<Reply> {
        self.handle(call_id, call, context)
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline()
    }

    fn tick(&mut self, context: &Context) -> Effects<Reply> {
        self.tick(context)
    }

    fn note_topics(&mut self, any_deleted: bool, context: &Context) {
        match any_deleted {
            true => self.topics_deleted(context),
            false => self.topics_changed(),
        }
    }

    fn unload(self, error: ErrorCode, context: &Context) -> Vec<(CallId, Reply)> {
        self.unload(error, context)
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes()
    }

    fn refuse(call: &Call, error: ErrorCode) -> Reply {
        call.refuse(error)
    }

    fn fail(reply: &mut Reply, error: ErrorCode) {
        reply.fail(error)
    }

    fn needs_disk_space(call: &Call) -> bool {
        call.needs_disk_space()
    }
}
