//! Finding the intact batches in bytes of which any may be damaged.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{Batch, BatchHeader, HEADER_BYTES};
use ringlane_runtime::{AlignedBuf, BLOCK, File, yield_if_due};

use crate::position::FilePosition;

const WINDOW_BYTES: usize = 1 << 20;

/// Scans the start of a file, followed by bytes from memory.
pub(crate) struct Scanner {
    file: Option<Rc<dyn File>>,
    stored: FilePosition,
    tail: Bytes,
    end: FilePosition,
    position: FilePosition,
    /// The bytes from `position` on that have been loaded.
    window: Bytes,
    /// The minimum size of one read.
    pub window_bytes: usize,
}

impl Scanner {
    /// `stored` is the block boundary at which `tail` follows the file. Missing or unreadable parts of the file read
    /// as zeros.
    pub fn new(
        file: Option<Rc<dyn File>>,
        stored: FilePosition,
        tail: Bytes,
        range: Range<FilePosition>,
    ) -> Self {
        let end = range.end.min(stored + tail.len() as u64);
        Self {
            file,
            stored,
            tail,
            end,
            position: range.start,
            window: Bytes::new(),
            window_bytes: WINDOW_BYTES,
        }
    }

    /// The next batch that `fits` accepts and that has the right checksum, with its position.
    pub async fn next(
        &mut self,
        fits: impl Fn(&BatchHeader) -> bool,
    ) -> Option<(FilePosition, Batch)> {
        while self.position + HEADER_BYTES as u64 <= self.end {
            if self.window.len() < HEADER_BYTES {
                self.load(HEADER_BYTES).await;
            }
            if let Ok(header) = BatchHeader::parse(&self.window)
                && self.position + header.size as u64 <= self.end
                && header.last_offset_delta >= 0
                && (0..i64::MAX / 2).contains(&header.base_offset)
                && fits(&header)
            {
                if self.window.len() < header.size {
                    self.load(header.size).await;
                }
                if let Some(batch) = Batch::parse(&self.window)
                    .ok()
                    .filter(Batch::checksum_matches)
                {
                    self.advance(header.size);
                    return Some((self.position - header.size as u64, batch));
                }
            }
            self.advance(1);
        }
        None
    }

    /// As [`Self::next`], for batches with consecutive offsets. The next batch is expected at the current position,
    /// with `offset`.
    ///
    /// A batch's checksum does not cover its base offset, so a batch that follows damage counts only if a
    /// neighbour's header, or the end of the bytes at `end_offset`, confirms the offset. Test:
    /// `a_batch_whose_offset_is_damaged_right_after_a_hole_is_not_taken_for_another`.
    pub async fn next_in_order(
        &mut self,
        offset: Offset,
        end_offset: Option<Offset>,
        fits: impl Fn(&BatchHeader) -> bool,
    ) -> Option<(FilePosition, Batch)> {
        let expected_at = self.position;
        let damaged = self.peek().await;
        let second = damaged.map(|it| {
            (
                expected_at + it.size as u64,
                Offset(
                    offset
                        .0
                        .wrapping_add(it.last_offset_delta.into())
                        .wrapping_add(1),
                ),
            )
        });
        loop {
            let (at, batch) = self
                .next(|it| it.base_offset() >= offset && fits(it))
                .await?;
            let (base_offset, next_offset) =
                (batch.header.base_offset(), batch.header.end_offset());
            let is_confirmed = match (at == expected_at, base_offset == offset) {
                (true, true) => true,
                (false, false) => {
                    second == Some((at, base_offset))
                        || self.goes_on_with(next_offset, end_offset).await
                }
                _ => false,
            };
            if is_confirmed {
                return Some((at, batch));
            }
        }
    }

    /// Whether `offset` comes next. If the next header's own offset is damaged, the one after it tells.
    async fn goes_on_with(&mut self, offset: Offset, end_offset: Option<Offset>) -> bool {
        if self.offset_here(end_offset).await == Some(offset) {
            return true;
        }
        let Some(next) = self.peek().await else {
            return false;
        };
        let (position, window) = (self.position, std::mem::take(&mut self.window));
        self.position += next.size as u64;
        let after = self.offset_here(end_offset).await;
        (self.position, self.window) = (position, window);
        after == Some(offset + i64::from(next.last_offset_delta) + 1)
    }

    /// The base offset of the header at the current position, however damaged the rest is, or `end_offset` at the
    /// end.
    async fn offset_here(&mut self, end_offset: Option<Offset>) -> Option<Offset> {
        if self.position + HEADER_BYTES as u64 > self.end {
            return end_offset.filter(|_| self.position == self.end);
        } else if self.window.len() < HEADER_BYTES {
            self.load(HEADER_BYTES).await;
        }
        Some(Offset((&self.window[..]).get_i64()))
    }

    async fn peek(&mut self) -> Option<BatchHeader> {
        (self.position + HEADER_BYTES as u64 <= self.end).then_some(())?;
        if self.window.len() < HEADER_BYTES {
            self.load(HEADER_BYTES).await;
        }
        BatchHeader::parse(&self.window).ok()
    }

    fn advance(&mut self, count: usize) {
        self.window.advance(count);
        self.position += count as u64;
    }

    async fn load(&mut self, needed: usize) {
        let start = self.position.block_floor();
        let end = self
            .end
            .min(self.position + needed.max(self.window_bytes) as u64);
        let mut buffer = AlignedBuf::with_capacity((end - start) as usize);
        let stored = end.block_ceil().min(self.stored).saturating_since(start) as usize;
        match self.read(start, stored).await {
            Some(bytes) => buffer.extend_from_slice(&bytes),
            // Reads block by block, so that one bad sector does not hide its neighbours.
            None => {
                for offset in (0..stored).step_by(BLOCK) {
                    let block = self.read(start + offset as u64, BLOCK).await;
                    buffer.extend_from_slice(&block.unwrap_or_default());
                    buffer.extend_zeros(offset + BLOCK - buffer.len());
                }
            }
        }
        buffer.extend_zeros(stored - buffer.len());
        let in_tail = |position: FilePosition| position.saturating_since(self.stored) as usize;
        buffer.extend_from_slice(&self.tail[in_tail(start)..in_tail(end)]);
        self.window = buffer.view((self.position - start) as usize..(end - start) as usize);
        yield_if_due().await;
    }

    async fn read(&self, position: FilePosition, len: usize) -> Option<Bytes> {
        let Some(file) = &self.file else {
            return Some(Bytes::new());
        };
        Some(
            file.read(position.0, len, AlignedBuf::with_capacity(len))
                .await
                .ok()?
                .freeze(),
        )
    }
}
