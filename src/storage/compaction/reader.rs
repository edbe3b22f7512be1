//! The log cleaner's throttled reads.

use std::ops::Range;

use bytes::{Buf, Bytes};
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{Batch, HEADER_BYTES};
use ringlane_runtime::{BLOCK, Charge, yield_if_due};

use crate::compaction::{CleanerPass, CompactError};
use crate::log::producer_tracker::ProducerTracker;
use crate::read::ReadRequest;
use crate::store::memory::{read_reserved, reserve_to_inflate};
use crate::throttle::throttled;

/// A batch as it is read, as it is rewritten, and in the new segment's buffer.
const COPIES: usize = 3;

/// Every batch with offsets in a range, checked, empty ones included.
pub(super) struct Batches<'a, S> {
    pass: &'a CleanerPass<'a, S>,
    unread: Range<Offset>,
    window: Bytes,
    /// For a large batch in the window, and for inflating the batch that was returned last.
    window_memory: Option<Charge>,
    inflation_memory: Option<Charge>,
    last_batch_bytes: usize,
}

impl<'a, S: ProducerTracker> Batches<'a, S> {
    pub fn new(pass: &'a CleanerPass<'a, S>, offsets: Range<Offset>) -> Self {
        Self {
            pass,
            unread: offsets,
            window: Bytes::new(),
            window_memory: None,
            inflation_memory: None,
            last_batch_bytes: 0,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Batch>, CompactError> {
        yield_if_due().await;
        self.inflation_memory = None;
        let pools = self.pass.store.cleaner_pools();
        if self.window.is_empty() {
            self.window_memory = None;
            if self.unread.is_empty() {
                return Ok(None);
            }
            // Even an empty view keeps its buffer alive, so it is dropped before the next read.
            self.window = Bytes::new();
            let CleanerPass { store, log, .. } = self.pass;
            let request = ReadRequest {
                offset: self.unread.start,
                end_offset: self.unread.end,
                // A batch that a read cuts off is read again, so large ones are read singly, after their headers.
                max_bytes: match self.last_batch_bytes > self.pass.io_bytes / 4 + 2 * BLOCK {
                    true => HEADER_BYTES,
                    false => self.pass.io_bytes,
                },
                min_one_batch: true,
                include_empty_batches: true,
            };
            let read = async |request: ReadRequest| {
                let read = store.with_segment_at(log, request.offset, async |segment| {
                    self.pass.check_log()?;
                    store.read_stored(log, segment, request).await
                });
                throttled(read).await
            };
            let (mut slice, memory) = read_reserved(pools, log, request, COPIES, read).await?;
            self.window_memory = memory;
            (self.unread.start, self.window) = (slice.next_offset, slice.parts.remove(0));
        }
        let batch = Batch::parse(&self.window)?;
        self.window.advance(batch.header.size);
        self.inflation_memory = reserve_to_inflate(pools, &batch).await;
        self.last_batch_bytes = batch.header.size;
        Ok(Some(batch))
    }
}
