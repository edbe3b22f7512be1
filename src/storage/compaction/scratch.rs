//! The log cleaner's temporary files, which hold sorted runs of items in checksummed blocks.
//!
//! A file loses its name as soon as it is open, so its space comes back however the pass or the process ends.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes};
use ringlane_runtime::{AlignedBuf, BLOCK, File, Flush, Open};

use crate::compaction::CleanerPass;
use crate::log::producer_tracker::ProducerTracker;
use crate::store::Store;
use crate::store::files::FileName;
use crate::throttle::throttled;

/// A block holds the length of its items in two bytes, the items, zeros, and a checksum.
const CHECKSUM_AT: usize = BLOCK - 4;
const ITEMS_BYTES: usize = CHECKSUM_AT - 2;

#[derive(Debug, thiserror::Error)]
pub enum ScratchError {
    #[error("the disk has no room for a temporary file")]
    Full,
    #[error("a temporary file is damaged")]
    Damaged,
    #[error("a temporary file cannot be used: {0}")]
    Io(#[from] io::Error),
}

pub(super) trait Item: Copy + Ord + Default {
    const MOST_BYTES: usize;
    /// `previous` is the item before in the block, or the default.
    fn encode(self, previous: Self, out: &mut Vec<u8>);
    fn decode(previous: Self, bytes: &mut &[u8]) -> Option<Self>;
}

/// The positions of a run in its file.
pub(super) type Run = Range<u64>;

pub(super) struct ScratchFile<'a, S> {
    store: &'a Store<S>,
    file: Rc<dyn File>,
    /// Tells this file's blocks from those that an earlier one left on the device.
    id: u64,
    end: Cell<u64>,
    freed_bytes: Cell<u64>,
}

impl<'a, S: ProducerTracker> ScratchFile<'a, S> {
    pub async fn create(pass: &CleanerPass<'a, S>) -> Result<Rc<Self>, ScratchError> {
        let (store, log) = (pass.store, pass.log);
        // The lock keeps a deletion of the log from removing its directory meanwhile.
        let _creating = log.file_lock().enter().await;
        if !store.holds(log) {
            return Err(io::Error::from(io::ErrorKind::NotFound).into());
        } else if store.spare_bytes() <= 0 {
            return Err(ScratchError::Full);
        }
        let files = store.files();
        let file = files.create(log, FileName::SCRATCH, Open::Empty).await;
        files.remove(log.name(), FileName::SCRATCH).await?;
        Ok(Rc::new(Self {
            store,
            file: file?,
            id: fastrand::u64(..),
            end: Cell::new(0),
            freed_bytes: Cell::new(0),
        }))
    }

    /// Gives back the space of a run that is no longer needed.
    pub async fn free(&self, run: Run) {
        self.freed_bytes.update(|it| it + (run.end - run.start));
        self.store.free_gradually(&*self.file, run, || true).await;
    }

    fn checksum(&self, position: u64, contents: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.id.to_le_bytes());
        hasher.update(&position.to_le_bytes());
        hasher.update(contents);
        hasher.finalize().to_le_bytes()
    }

    async fn append(&self, blocks: Bytes) -> Result<(), ScratchError> {
        let (position, bytes) = (self.end.get(), blocks.len() as u64);
        // A file leaves as much to producers as it takes.
        if (position + bytes - self.freed_bytes.get()) as i64 > self.store.spare_bytes() {
            return Err(ScratchError::Full);
        }
        self.store.space().take(bytes);
        throttled(self.file.write(position, vec![blocks], Flush::Later)).await?;
        self.end.set(position + bytes);
        Ok(())
    }
}

/// Appends one run to a file, which takes no other meanwhile.
pub(super) struct RunWriter<'a, S, T> {
    file: Rc<ScratchFile<'a, S>>,
    written: Run,
    buffer_bytes: usize,
    blocks: Option<AlignedBuf>,
    items: Vec<u8>,
    previous: T,
}

impl<'a, S: ProducerTracker, T: Item> RunWriter<'a, S, T> {
    pub fn new(file: &Rc<ScratchFile<'a, S>>, buffer_bytes: usize) -> Self {
        Self {
            file: file.clone(),
            written: file.end.get()..file.end.get(),
            buffer_bytes,
            blocks: None,
            items: Vec::with_capacity(ITEMS_BYTES),
            previous: T::default(),
        }
    }

    pub async fn push(&mut self, item: T) -> Result<(), ScratchError> {
        assert!(item >= self.previous, "a run is sorted");
        if self.items.len() + T::MOST_BYTES > ITEMS_BYTES && self.end_block() == 0 {
            self.write().await?;
        }
        let previous = match self.items.is_empty() {
            true => T::default(),
            false => self.previous,
        };
        item.encode(previous, &mut self.items);
        self.previous = item;
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Run, ScratchError> {
        if !self.items.is_empty() {
            self.end_block();
            self.write().await?;
        }
        Ok(self.written)
    }

    /// Returns the room that is left in the buffer.
    fn end_block(&mut self) -> usize {
        let new = || AlignedBuf::with_capacity(self.buffer_bytes);
        let blocks = self.blocks.get_or_insert_with(new);
        let start = blocks.len();
        blocks.extend_from_slice(&(self.items.len() as u16).to_le_bytes());
        self.items.put_bytes(0, ITEMS_BYTES - self.items.len());
        blocks.extend_from_slice(&self.items);
        let position = self.written.end + start as u64;
        blocks.extend_from_slice(&self.file.checksum(position, &blocks[start..]));
        self.items.clear();
        blocks.room()
    }

    async fn write(&mut self) -> Result<(), ScratchError> {
        assert_eq!(self.written.end, self.file.end.get(), "a run has no gap");
        let blocks = self.blocks.take().expect("a block has just ended");
        self.file.append(blocks.freeze()).await?;
        self.written.end = self.file.end.get();
        Ok(())
    }
}

/// A clone reads on from the same place by itself.
pub(super) struct RunReader<'a, S, T> {
    file: Rc<ScratchFile<'a, S>>,
    /// What follows the current block. `blocks` holds its start.
    unread: Run,
    buffer_bytes: usize,
    blocks: Bytes,
    items: Bytes,
    previous: T,
}

impl<S, T: Copy> Clone for RunReader<'_, S, T> {
    fn clone(&self) -> Self {
        Self {
            file: self.file.clone(),
            unread: self.unread.clone(),
            blocks: self.blocks.clone(),
            items: self.items.clone(),
            ..*self
        }
    }
}

impl<'a, S: ProducerTracker, T: Item> RunReader<'a, S, T> {
    pub fn new(file: &Rc<ScratchFile<'a, S>>, run: Run, buffer_bytes: usize) -> Self {
        Self {
            file: file.clone(),
            unread: run,
            buffer_bytes: (buffer_bytes / BLOCK).max(1) * BLOCK,
            blocks: Bytes::new(),
            items: Bytes::new(),
            previous: T::default(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<T>, ScratchError> {
        if self.items.is_empty() {
            if self.unread.is_empty() {
                return Ok(None);
            }
            self.start_block().await?;
        }
        let mut rest = &self.items[..];
        self.previous = T::decode(self.previous, &mut rest).ok_or(ScratchError::Damaged)?;
        self.items.advance(self.items.len() - rest.len());
        Ok(Some(self.previous))
    }

    /// Test: `a_damaged_temporary_file_costs_no_record`.
    async fn start_block(&mut self) -> Result<(), ScratchError> {
        let position = self.unread.start;
        if self.blocks.is_empty() {
            // Even an empty view keeps its buffer alive.
            (self.blocks, self.items) = Default::default();
            let bytes = (self.unread.end - position).min(self.buffer_bytes as u64) as usize;
            let read = (self.file.file).read(position, bytes, AlignedBuf::with_capacity(bytes));
            self.blocks = throttled(read).await?.freeze();
            self.file.store.counters().record_read(bytes as u64);
        }
        let is_intact = |block: &[u8]| {
            block[CHECKSUM_AT..] == self.file.checksum(position, &block[..CHECKSUM_AT])
        };
        if !self.blocks.get(..BLOCK).is_some_and(is_intact) {
            return Err(ScratchError::Damaged);
        }
        self.items = self.blocks.split_to(BLOCK);
        let length = self.items.get_u16_le();
        self.items.truncate(length.into());
        self.previous = T::default();
        self.unread.start += BLOCK as u64;
        Ok(())
    }
}
