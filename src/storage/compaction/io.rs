//! Compaction's reads.

use std::ops::Range;

use bytes::{Buf, Bytes};

use super::{CompactError, Pass};
use crate::log::Derived;
use crate::pace::paced;
use crate::read::Want;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::yield_if_due;

/// Every batch with offsets in a range, checked, empty ones included.
pub(super) struct Batches<'a, S> {
    pass: &'a Pass<'a, S>,
    unread: Range<i64>,
    window: Bytes,
}

impl<'a, S: Derived> Batches<'a, S> {
    pub fn new(pass: &'a Pass<'a, S>, offsets: Range<i64>) -> Self {
        Self {
            pass,
            unread: offsets,
            window: Bytes::new(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Batch>, CompactError> {
        yield_if_due().await;
        if self.window.is_empty() {
            if self.unread.is_empty() {
                return Ok(None);
            }
            // Even an empty view keeps its buffer.
            self.window = Bytes::new();
            let Pass { store, log, .. } = self.pass;
            let want = Want {
                offset: self.unread.start,
                end_offset: self.unread.end,
                max_bytes: self.pass.io_bytes,
                at_least_one: true,
                every_batch: true,
            };
            let read = store.with_segment_at(log, want.offset, async |segment| {
                self.pass.check_log()?;
                store.read_stored(log, segment, want).await
            });
            let mut slice = paced(read).await?;
            (self.unread.start, self.window) = (slice.next_offset, slice.parts.remove(0));
        }
        let batch = Batch::parse(&self.window)?;
        self.window.advance(batch.header.size);
        Ok(Some(batch))
    }
}
