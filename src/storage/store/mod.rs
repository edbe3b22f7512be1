//! [`Store`] wires together the parts of one shard's storage. Each part keeps its state private to its module, which
//! also holds the methods of `Store` for that job.
//!
//! Every change to a log shows in memory at once, and is queued for the committer. It is durable when
//! [`Store::until_durable`] returns or, for an append, when the log's flushed offset passes it.

mod cache;
pub(crate) mod files;
pub(crate) mod log_table;
pub(crate) mod memory;
pub(crate) mod space;
pub(crate) mod stats;

use std::path::{Path, PathBuf};

use ringlane_runtime::Disk;

use crate::compaction::LogCleaner;
use crate::journal::{Journal, JournalSize};
use crate::log::producer_tracker::ProducerTracker;
use crate::store::cache::Cache;
use crate::store::files::Files;
use crate::store::log_table::LogTable;
use crate::store::memory::WorkingMemory;
use crate::store::space::{Space, SpaceClaims};
use crate::store::stats::{Counters, StoreStats};
use crate::txn_index::TxnIndexes;
use crate::verify::orphans::OrphanTable;
use crate::write::checkpoint::Checkpointer;
use crate::write::commit_queue::CommitQueue;
use crate::write::removal::RemovalQueue;
use crate::write::write_behind::WriteBehind;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of the cache, unless it [borrows its memory](Store::borrow_memory).
    pub cache_bytes: usize,
    pub journal: JournalSize,
    pub open_files: usize,
    /// An append this large goes straight to its segment, and the journal records only its extent.
    pub bulk_bytes: u64,
}

impl Limits {
    /// Replay holds up to a journal's worth in memory, so the journal is no larger than the cache.
    pub fn new(cache_bytes: usize, open_files: usize) -> Self {
        let journal_bytes = cache_bytes.min(256 << 20) as u64;
        let file_bytes = (journal_bytes / 4)
            .next_power_of_two()
            .clamp(256 << 10, 4 << 20);
        let journal = JournalSize {
            file_bytes,
            max_files: (journal_bytes / file_bytes).max(2),
        };
        Self {
            cache_bytes,
            journal,
            open_files,
            bulk_bytes: 256 << 10,
        }
    }
}

/// The logs of one shard.
pub struct Store<S> {
    directory: PathBuf,
    limits: Limits,
    journal: Journal,
    log_table: LogTable<S>,
    commit_queue: CommitQueue<S>,
    write_behind: WriteBehind<S>,
    cache: Cache<S>,
    working_memory: WorkingMemory,
    removals: RemovalQueue<S>,
    checkpointer: Checkpointer,
    cleaner: LogCleaner,
    files: Files,
    space: Space,
    orphan_table: OrphanTable,
    txn_indexes: TxnIndexes,
    counters: Counters,
}

/// What recovery has found on disk.
pub(crate) struct Recovered<S> {
    pub journal: Journal,
    pub log_table: LogTable<S>,
    pub files: Files,
    pub orphan_table: OrphanTable,
    pub checkpoint_bytes: u64,
}

impl<S: ProducerTracker> Store<S> {
    pub(crate) fn new(
        directory: PathBuf,
        limits: Limits,
        claims: SpaceClaims,
        recovered: Recovered<S>,
    ) -> Self {
        Self {
            directory,
            limits,
            commit_queue: CommitQueue::new(!recovered.journal.is_marked()),
            journal: recovered.journal,
            log_table: recovered.log_table,
            write_behind: WriteBehind::new(),
            cache: Cache::new(limits.cache_bytes),
            working_memory: WorkingMemory::default(),
            removals: RemovalQueue::new(),
            checkpointer: Checkpointer::new(recovered.checkpoint_bytes),
            cleaner: LogCleaner::default(),
            files: recovered.files,
            space: Space::new(claims),
            orphan_table: recovered.orphan_table,
            txn_indexes: TxnIndexes::default(),
            counters: Counters::default(),
        }
    }

    /// Whether the cache has memory for another append.
    pub fn has_room(&self) -> bool {
        self.cache().has_room()
    }

    pub async fn until_room(&self) {
        self.write_behind().wake();
        self.cache().until_room().await;
    }

    pub fn disk(&self) -> &dyn Disk {
        self.files.disk()
    }

    pub fn stats(&self) -> StoreStats {
        StoreStats {
            cache_bytes: self.cache.used() as u64,
            unwritten_bytes: self.space.unwritten_bytes(),
            open_files: self.files.open_count() as u64,
            ..self.counters.snapshot()
        }
    }
}

impl<S> Store<S> {
    /// The directory of the shard's journal and checkpoint.
    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    pub(crate) fn log_table(&self) -> &LogTable<S> {
        &self.log_table
    }

    pub(crate) fn commit_queue(&self) -> &CommitQueue<S> {
        &self.commit_queue
    }

    pub(crate) fn write_behind(&self) -> &WriteBehind<S> {
        &self.write_behind
    }

    pub(crate) fn cache(&self) -> &Cache<S> {
        &self.cache
    }

    pub(crate) fn removals(&self) -> &RemovalQueue<S> {
        &self.removals
    }

    pub(crate) fn checkpointer(&self) -> &Checkpointer {
        &self.checkpointer
    }

    pub(crate) fn cleaner(&self) -> &LogCleaner {
        &self.cleaner
    }

    pub(crate) fn files(&self) -> &Files {
        &self.files
    }

    pub(crate) fn space(&self) -> &Space {
        &self.space
    }

    pub(crate) fn orphan_table(&self) -> &OrphanTable {
        &self.orphan_table
    }

    pub(crate) fn txn_indexes(&self) -> &TxnIndexes {
        &self.txn_indexes
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }
}
