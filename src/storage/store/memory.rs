//! Ties a store to the node's memory: its cache, and what its own reads of large or compressed batches hold.

use std::cell::OnceCell;
use std::rc::Rc;

use ringlane_protocol::batch::Batch;
use ringlane_runtime::{Budget, Charge, spawn};

use crate::error::ReadError;
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::{ReadRequest, Slice};
use crate::store::Store;

/// A scan's caller allows for batches of up to this size.
const USUAL_BATCH_BYTES: usize = 256 << 10;
/// Room for a batch above this size is reserved only once a read has met one.
const RARE_BATCH_BYTES: usize = 2 << 20;

pub struct StorePools {
    pub cache: Budget,
    pub scans: ReaderPools,
    /// The log cleaner may start a scan while it holds a batch, so it has pools of its own.
    pub cleaner: ReaderPools,
}

pub struct ReaderPools {
    pub batches: Budget,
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

    pub(crate) fn scan_pools(&self) -> Option<&ReaderPools> {
        self.working_memory.0.get().map(|it| &it.scans)
    }

    /// Call when a consumer has to read from the disk, which a larger cache might have spared it.
    pub fn note_cache_miss(&self) {
        self.cache().note_miss();
    }

    pub(crate) fn cleaner_pools(&self) -> Option<&ReaderPools> {
        self.working_memory.0.get().map(|it| &it.cleaner)
    }
}

/// Runs `read` for at least one batch. If that may be large, it first reserves room for `copies` of it.
pub(crate) async fn read_reserved<S: ProducerTracker>(
    pools: Option<&ReaderPools>,
    log: &Log<S>,
    request: ReadRequest,
    copies: usize,
    read: impl AsyncFn(ReadRequest) -> Result<Slice, ReadError>,
) -> Result<(Slice, Option<Charge>), ReadError> {
    let largest = (log.contents().segment_at(request.offset))
        .map_or(0, |it| it.borrow().info.largest_batch as usize);
    let Some(pools) = pools.filter(|_| largest > USUAL_BATCH_BYTES) else {
        return Ok((read(request).await?, None));
    };
    if largest > RARE_BATCH_BYTES && request.max_bytes <= RARE_BATCH_BYTES {
        let min_one_batch = false;
        let usual = read(ReadRequest {
            min_one_batch,
            ..request
        })
        .await?;
        if usual.bytes > 0 {
            return Ok((usual, None));
        }
    }
    let bytes = (copies * largest).min(pools.batches.capacity());
    let charge = pools.batches.reserve(bytes).await;
    Ok((read(request).await?, Some(charge)))
}

/// Reserves what the batch's codec holds while its records are read.
pub(crate) async fn reserve_to_inflate(
    pools: Option<&ReaderPools>,
    batch: &Batch,
) -> Option<Charge> {
    let (pools, bytes) = (pools?, Some(batch.inflation_bytes()).filter(|&it| it > 0)?);
    Some(pools.inflation.reserve(bytes).await)
}
