//! The end of a segment that is in memory. It is both the write-behind buffer and the read cache: the same aligned
//! chunks go to the file and to consumers' sockets.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use ringlane_runtime::{AlignedBuf, BLOCK};

use crate::position::FilePosition;

const MAX_CHUNK_BYTES: usize = 256 << 10;

struct Chunk {
    position: FilePosition,
    buffer: AlignedBuf,
}

impl Chunk {
    fn end(&self) -> FilePosition {
        self.position + self.buffer.len() as u64
    }
}

/// Where a batch starts. Both fields are relative to the start of the segment, to keep it at 8 bytes.
#[derive(Clone, Copy)]
pub(crate) struct BatchStart {
    pub offset: u32,
    pub position: u32,
}

pub(crate) struct Resident {
    /// A block boundary.
    start: FilePosition,
    /// Back to back from `start`. All but the last are full.
    chunks: VecDeque<Chunk>,
    /// Every batch that begins in the chunks, except those restored from a checkpoint.
    pub batches: VecDeque<BatchStart>,
}

impl Resident {
    pub fn starting_at(start: FilePosition) -> Self {
        Self {
            start,
            chunks: VecDeque::new(),
            batches: VecDeque::new(),
        }
    }

    pub fn start(&self) -> FilePosition {
        self.start
    }

    pub fn end(&self) -> FilePosition {
        self.chunks.back().map_or(self.start, Chunk::end)
    }

    pub fn capacity(&self) -> usize {
        self.chunks
            .iter()
            .map(|chunk| chunk.buffer.capacity())
            .sum()
    }

    /// Appends `parts`, and tells `allocated` the end and the capacity of each new chunk.
    pub fn push(&mut self, parts: &[&[u8]], mut allocated: impl FnMut(FilePosition, usize)) {
        let mut remaining: usize = parts.iter().map(|part| part.len()).sum();
        for mut part in parts.iter().copied() {
            while !part.is_empty() {
                if self
                    .chunks
                    .back()
                    .is_none_or(|chunk| chunk.buffer.room() == 0)
                {
                    // A new chunk is a quarter of what is held, so at most a fifth of the memory is unused, however
                    // many logs are active.
                    let position = self.end();
                    let wanted = remaining.max((position - self.start) as usize / 4);
                    let buffer = AlignedBuf::with_capacity(wanted.min(MAX_CHUNK_BYTES));
                    allocated(position + buffer.capacity() as u64, buffer.capacity());
                    self.chunks.push_back(Chunk { position, buffer });
                }
                let buffer = &mut self.chunks.back_mut().expect("pushed above").buffer;
                let (fits, rest) = part.split_at(part.len().min(buffer.room()));
                buffer.extend_from_slice(fits);
                remaining -= fits.len();
                part = rest;
            }
        }
    }

    fn pieces(
        &self,
        range: Range<FilePosition>,
    ) -> impl Iterator<Item = (&AlignedBuf, Range<usize>)> {
        assert!(range.is_empty() || (self.start <= range.start && range.end <= self.end()));
        let first = self
            .chunks
            .partition_point(|chunk| chunk.end() <= range.start);
        self.chunks.range(first..).map_while(move |chunk| {
            let (from, to) = (range.start.max(chunk.position), range.end.min(chunk.end()));
            (from < to).then(|| {
                (
                    &chunk.buffer,
                    (from - chunk.position) as usize..(to - chunk.position) as usize,
                )
            })
        })
    }

    pub fn slices(&self, range: Range<FilePosition>) -> impl Iterator<Item = &[u8]> {
        self.pieces(range).map(|(buffer, range)| &buffer[range])
    }

    pub fn views(&self, range: Range<FilePosition>) -> Vec<Bytes> {
        self.pieces(range)
            .map(|(buffer, range)| buffer.view(range))
            .collect()
    }

    pub fn to_vec(&self, range: Range<FilePosition>) -> Vec<u8> {
        self.slices(range).collect::<Vec<_>>().concat()
    }

    /// Frees the chunks that lie wholly before `position`, a block boundary. If that is all but the
    /// last partial block, what remains moves to a chunk of one block.
    pub fn evict_before(&mut self, position: FilePosition) {
        let end = self.end();
        if position >= end.block_floor() {
            let mut tail = Self::starting_at(position.max(self.start));
            if tail.start < end {
                let mut buffer = AlignedBuf::with_capacity(BLOCK);
                self.slices(tail.start..end)
                    .for_each(|slice| buffer.extend_from_slice(slice));
                tail.chunks = VecDeque::from([Chunk {
                    position: tail.start,
                    buffer,
                }]);
            }
            tail.batches.extend(
                self.batches
                    .iter()
                    .filter(|batch| FilePosition::from(batch.position) >= tail.start),
            );
            *self = tail;
            return;
        }
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end() <= position) {
            self.start = chunk.end();
        }
        let evicted = self
            .batches
            .partition_point(|batch| FilePosition::from(batch.position) < self.start);
        self.batches.drain(..evicted);
        if self.batches.capacity() > 4 * self.batches.len() {
            self.batches.shrink_to(2 * self.batches.len());
        }
    }
}
