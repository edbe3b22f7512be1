//! An external merge sort within fixed memory.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::rc::Rc;

use ringlane_runtime::{BLOCK, yield_if_due};

use crate::compaction::MAX_IO_BYTES;
use crate::compaction::scratch::{Item, Run, RunReader, RunWriter, ScratchError, ScratchFile};
use crate::log::producer_tracker::ProducerTracker;

/// Splitting this many items, or sorting [`SORTED_AT_ONCE`], holds the thread for about a millisecond.
const MOST_BUFFERED: usize = 256 << 10;
const SORTED_AT_ONCE: usize = 16 << 10;
/// Lets a run be made with no memory at all.
const FEWEST_BUFFERED: usize = 8;
/// A merge takes this many runs even if memory has no block for each. With fewer, rounds of merging would cost more
/// than the rest of the pass.
const FEWEST_MERGED: usize = 32;

/// How many items to sort in memory at a time.
pub(super) fn buffer_len<T>(memory_bytes: usize) -> usize {
    (memory_bytes / size_of::<T>()).clamp(FEWEST_BUFFERED, MOST_BUFFERED)
}

/// Sorts in place, and lets other tasks run meanwhile.
pub(super) async fn sort<T: Ord>(items: &mut [T]) {
    let mut unsorted = vec![items];
    while let Some(items) = unsorted.pop() {
        if items.len() <= SORTED_AT_ONCE {
            items.sort_unstable();
        } else {
            let (low, _, high) = items.select_nth_unstable(items.len() / 2);
            unsorted.extend([low, high]);
        }
        yield_if_due().await;
    }
}

/// The sorted runs in one file.
pub(super) struct Runs<'a, S> {
    file: Rc<ScratchFile<'a, S>>,
    runs: VecDeque<Run>,
    write_bytes: usize,
}

impl<'a, S: ProducerTracker> Runs<'a, S> {
    pub fn new(file: Rc<ScratchFile<'a, S>>, write_bytes: usize) -> Self {
        Self {
            file,
            runs: VecDeque::new(),
            write_bytes,
        }
    }

    pub fn start_run<T: Item>(&self) -> RunWriter<'a, S, T> {
        RunWriter::new(&self.file, self.write_bytes)
    }

    pub async fn finish_run<T: Item>(
        &mut self,
        writer: RunWriter<'a, S, T>,
    ) -> Result<(), ScratchError> {
        let run = writer.finish().await?;
        self.runs.extend(Some(run).filter(|it| !it.is_empty()));
        Ok(())
    }

    /// Sorts the items, and moves them to a new run.
    pub async fn add<T: Item>(&mut self, items: &mut Vec<T>) -> Result<(), ScratchError> {
        sort(items).await;
        let mut writer = self.start_run();
        for item in items.drain(..) {
            writer.push(item).await?;
        }
        self.finish_run(writer).await
    }

    /// All the items in order.
    pub async fn merge<T: Item>(
        mut self,
        memory_bytes: usize,
    ) -> Result<Merge<'a, S, T>, ScratchError> {
        let ways = most_merged::<S, T>(memory_bytes);
        self.reduce::<T>(ways, memory_bytes).await?;
        self.merge_first(self.runs.len(), memory_bytes).await
    }

    /// As [`Self::merge`], from a single run, so that the reader is cheap to clone.
    pub async fn merge_into_one<T: Item>(
        mut self,
        memory_bytes: usize,
    ) -> Result<RunReader<'a, S, T>, ScratchError> {
        self.reduce::<T>(1, memory_bytes).await?;
        let run = self.runs.pop_front().unwrap_or_default();
        Ok(RunReader::new(&self.file, run, self.write_bytes))
    }

    /// Merges the oldest runs, which are the shortest, until only `most` are left.
    async fn reduce<T: Item>(
        &mut self,
        most: usize,
        memory_bytes: usize,
    ) -> Result<(), ScratchError> {
        let ways = most_merged::<S, T>(memory_bytes);
        while self.runs.len() > most {
            // Only the first merge takes fewer than it could, which rewrites the fewest items.
            let count = (self.runs.len() - most - 1) % (ways - 1) + 2;
            let mut merge = self.merge_first::<T>(count, memory_bytes).await?;
            let mut writer = self.start_run();
            while let Some(item) = merge.next().await? {
                writer.push(item).await?;
            }
            self.finish_run(writer).await?;
        }
        Ok(())
    }

    async fn merge_first<T: Item>(
        &mut self,
        count: usize,
        memory_bytes: usize,
    ) -> Result<Merge<'a, S, T>, ScratchError> {
        let read_bytes = (memory_bytes / count.max(1)).saturating_sub(source_bytes::<S, T>());
        let mut merge = Merge {
            file: self.file.clone(),
            sources: Vec::with_capacity(count),
            heads: BinaryHeap::with_capacity(count),
        };
        for (index, run) in self.runs.drain(..count).enumerate() {
            let mut reader = RunReader::new(&self.file, run.clone(), read_bytes.min(MAX_IO_BYTES));
            let head = reader.next().await?.expect("no run is empty");
            merge.heads.push(Reverse((head, index)));
            merge.sources.push((run, reader));
        }
        Ok(merge)
    }
}

/// The memory for one run of a merge, besides its buffer.
fn source_bytes<S, T>() -> usize {
    size_of::<(Run, RunReader<S, T>, T, usize)>()
}

fn most_merged<S, T>(memory_bytes: usize) -> usize {
    (memory_bytes / (BLOCK + source_bytes::<S, T>())).max(FEWEST_MERGED)
}

/// Frees each run once it has been read.
pub(super) struct Merge<'a, S, T> {
    file: Rc<ScratchFile<'a, S>>,
    sources: Vec<(Run, RunReader<'a, S, T>)>,
    /// The next item of each source that has one, and the source's index.
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<S: ProducerTracker, T: Item> Merge<'_, S, T> {
    pub async fn next(&mut self) -> Result<Option<T>, ScratchError> {
        yield_if_due().await;
        let Some(mut head) = self.heads.peek_mut() else {
            return Ok(None);
        };
        let Reverse((item, index)) = *head;
        let (run, reader) = &mut self.sources[index];
        match reader.next().await? {
            Some(next) => *head = Reverse((next, index)),
            None => {
                PeekMut::pop(head);
                self.file.free(run.clone()).await;
            }
        }
        Ok(Some(item))
    }
}
