//! Finding the intact batches in bytes of which any may be damaged.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, Bytes};

use ringlane_protocol::batch::{Batch, BatchHeader, HEADER_BYTES};
use ringlane_runtime::{AlignedBuf, BLOCK, File, block_ceil, block_floor, yield_if_due};

const WINDOW_BYTES: usize = 1 << 20;

/// The start of a file, and then bytes from memory.
pub(super) struct Scanner {
    file: Option<Rc<dyn File>>,
    stored: u64,
    tail: Bytes,
    end: u64,
    position: u64,
    /// Starts at `position`.
    window: Bytes,
    /// The least that it reads at once.
    pub window_bytes: usize,
}

impl Scanner {
    /// `stored` is whole blocks. What the file lacks or cannot give reads as zeros.
    pub fn new(file: Option<Rc<dyn File>>, stored: u64, tail: Bytes, range: Range<u64>) -> Self {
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

    /// The next batch that `is_plausible` and has the right checksum, with its position.
    pub async fn next(
        &mut self,
        is_plausible: impl Fn(&BatchHeader) -> bool,
    ) -> Option<(u64, Batch)> {
        while self.position + HEADER_BYTES as u64 <= self.end {
            if self.window.len() < HEADER_BYTES {
                self.load(HEADER_BYTES).await;
            }
            if let Ok(header) = BatchHeader::parse(&self.window)
                && self.position + header.size as u64 <= self.end
                && header.last_offset_delta >= 0
                && (0..i64::MAX / 2).contains(&header.base_offset)
                && is_plausible(&header)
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

    /// As [`Self::next`], for batches whose offsets run on. The next is expected here, with `offset`.
    ///
    /// The checksum leaves a batch's offset out, so one that follows damage counts only if a neighbour's
    /// header, or the end of the bytes at `end_offset`, confirms it.
    pub async fn next_in_order(
        &mut self,
        offset: i64,
        end_offset: Option<i64>,
        is_plausible: impl Fn(&BatchHeader) -> bool,
    ) -> Option<(u64, Batch)> {
        let expected_at = self.position;
        let damaged = self.peek().await;
        let second = damaged.map(|it| {
            (
                expected_at + it.size as u64,
                offset
                    .wrapping_add(it.last_offset_delta.into())
                    .wrapping_add(1),
            )
        });
        loop {
            let (at, batch) = self
                .next(|it| it.base_offset >= offset && is_plausible(it))
                .await?;
            let (base_offset, next_offset) = (batch.header.base_offset, batch.header.next_offset());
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
    async fn goes_on_with(&mut self, offset: i64, end_offset: Option<i64>) -> bool {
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

    /// The first field of a header, whatever the state of the others, or `end_offset` at the end.
    async fn offset_here(&mut self, end_offset: Option<i64>) -> Option<i64> {
        if self.position + HEADER_BYTES as u64 > self.end {
            return end_offset.filter(|_| self.position == self.end);
        } else if self.window.len() < HEADER_BYTES {
            self.load(HEADER_BYTES).await;
        }
        Some((&self.window[..]).get_i64())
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
        let start = block_floor(self.position);
        let end = self
            .end
            .min(self.position + needed.max(self.window_bytes) as u64);
        let mut buffer = AlignedBuf::with_capacity((end - start) as usize);
        let stored = block_ceil(end).min(self.stored).saturating_sub(start) as usize;
        match self.read(start, stored).await {
            Some(bytes) => buffer.extend_from_slice(&bytes),
            // A bad sector must not take its neighbours with it.
            None => {
                for offset in (0..stored).step_by(BLOCK) {
                    let block = self.read(start + offset as u64, BLOCK).await;
                    buffer.extend_from_slice(&block.unwrap_or_default());
                    buffer.extend_zeros(offset + BLOCK - buffer.len());
                }
            }
        }
        buffer.extend_zeros(stored - buffer.len());
        let in_tail = |position: u64| position.saturating_sub(self.stored) as usize;
        buffer.extend_from_slice(&self.tail[in_tail(start)..in_tail(end)]);
        self.window = buffer.view((self.position - start) as usize..(end - start) as usize);
        yield_if_due().await;
    }

    async fn read(&self, position: u64, len: usize) -> Option<Bytes> {
        let Some(file) = &self.file else {
            return Some(Bytes::new());
        };
        Some(
            file.read(position, len, AlignedBuf::with_capacity(len))
                .await
                .ok()?
                .freeze(),
        )
    }
}
