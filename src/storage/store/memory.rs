//! Ties a store to the node's memory: its cache, and what its own reads of large or compressed batches hold.

use std::cell::OnceCell;
use std::rc::Rc;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::{Budget, Charge, spawn};

use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::store::Store;

/// A scan's caller allows for batches of up to this size.
const USUAL_BATCH_BYTES: usize = 256 << 10;

pub struct StorePools {
    pub cache: Budget,
    pub scans: Budget,
    pub inflation: Budget,
}

/// Empty for a store that is opened by a tool.
#[derive(Default)]
pub(crate) struct WorkingMemory(OnceCell<StorePools>);

impl<S: ProducerTracker> Store<S> {
    pub fn borrow_memory(self: &Rc<Self>, pools: StorePools) {
        let (store, pool, recalls) = (self.clone(), pools.cache.clone(), pools.cache.recalls());
        self.cache().borrow_from(&pool);
        assert!(
            self.working_memory.0.set(pools).is_ok(),
            "a store borrows once"
        );
        self.evict_written();
        spawn(async move {
            while recalls.next().await.is_some() {
                store.cache().shrink();
                store.evict_written();
                pool.return_freed_memory(0);
            }
        });
    }

    /// Reserves room to read a batch at or after `offset` in its segment, and to copy it, if that may be large.
    pub(crate) async fn reserve_to_scan(&self, log: &Log<S>, offset: Offset) -> Option<Charge> {
        let largest = log
            .contents()
            .segment_at(offset)?
            .borrow()
            .info
            .largest_batch as usize;
        let pools = (self.working_memory.0.get()).filter(|_| largest > USUAL_BATCH_BYTES)?;
        Some(pools.scans.reserve(2 * largest).await)
    }

    /// Reserves what the batch's codec holds while its records are read.
    pub async fn reserve_to_inflate(&self, batch: &Batch) -> Option<Charge> {
        let bytes = batch.inflation_bytes();
        let pools = (self.working_memory.0.get()).filter(|_| bytes > 0)?;
        Some(pools.inflation.reserve(bytes).await)
    }
}
