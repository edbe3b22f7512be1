//! Hands out producer ids from blocks that the controller allocates (KIP-730).
//!
//! The controller records a block before it grants it, so no id is given out twice, even across a
//! crash or a failover. Test: `no_producer_id_is_handed_out_twice`.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::ProducerId;
use ringlane_runtime::Gate;

use super::routing::controller;
use crate::controller::{ControllerRequest, ControllerResponse};
use crate::shard::Shard;

/// One shard's current block.
#[derive(Default)]
pub(in crate::server) struct ProducerIdManager {
    block: RefCell<Range<i64>>,
    /// Held while a block is being requested, so that concurrent requests share it.
    allocation: Gate,
}

impl ProducerIdManager {
    /// `None` if the block is used up and the controller does not answer.
    pub(super) async fn next_id(&self, shard: &Rc<Shard>) -> Option<ProducerId> {
        let _guard = self.allocation.enter().await;
        if self.block.borrow().is_empty() {
            let request = ControllerRequest::AllocateProducerIds(Box::default());
            let response = shard.request(request, controller::SHORT_TIMEOUT).await;
            if let Ok(ControllerResponse::ProducerIdBlock(block)) = response {
                self.block.replace(block.start..block.end);
            }
        }
        self.block.borrow_mut().next().map(ProducerId)
    }
}
