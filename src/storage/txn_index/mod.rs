//! Each segment's index of aborted transactions (KIP-98): Kafka's `TransactionIndex`.
//!
//! The producer state holds the recent aborted transactions, and the indexer copies them to the index before memory
//! drops them. An index lists every aborted transaction that overlaps its segment, wherever the marker is, so it can
//! be used without any other file. It therefore grows only as far as all transactions have ended for good.
//!
//! An index follows from the log. One that is missing, short, damaged or out of date is built again when it is needed.

mod cache;
mod chunk;
pub(crate) mod file;
pub(crate) mod indexer;
mod scan;

use ringlane_protocol::Offset;
use ringlane_runtime::Gate;

use crate::error::ReadError;
use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::aborted_txns::AbortedTxnIndex;
use crate::store::Store;
use crate::txn_index::cache::WindowCache;
use crate::txn_index::indexer::DueLogs;
use crate::txn_index::scan::LongTxns;

/// The aborted transactions with a batch from `from` up to `aborts.until`.
#[derive(Clone)]
struct Window {
    /// That of the log when the transactions were looked up.
    generation: Generation,
    from: Offset,
    aborts: AbortedTxnIndex,
}

/// What a store holds for the indexes of all its logs.
#[derive(Default)]
pub(crate) struct TxnIndexes {
    /// Held while a log is scanned or an index is changed. One scan at a time bounds their memory.
    building: Gate,
    cache: WindowCache,
    long_txns: LongTxns,
    due: DueLogs,
}

impl<S: ProducerTracker> Store<S> {
    /// The aborted transactions from `offset` on. The index reaches past `offset` if the transactions that span it
    /// have ended. Read the batches after this call, because transactions that compaction had removed by then are
    /// not listed, and neither are those before the log start offset.
    pub async fn aborted_txns_from(
        &self,
        log: &Log<S>,
        offset: Offset,
    ) -> Result<AbortedTxnIndex, ReadError> {
        let (indexes, generation) = (self.txn_indexes(), log.generation());
        let in_memory = log.producer_state().aborted_txns_from(offset);
        if let Some(aborts) = in_memory.or_else(|| indexes.cache.get(log, offset)) {
            return Ok(aborts);
        }
        let window = match self.search_txn_index(log, offset).await? {
            Some(window) => window,
            None => {
                let _building = indexes.building.enter().await;
                if let Some(aborts) = indexes.cache.get(log, offset) {
                    return Ok(aborts);
                }
                self.build_txn_index(log, offset).await?
            }
        };
        if log.generation() != generation {
            return Err(ReadError::Gone);
        }
        let aborts = window.aborts.clone();
        indexes
            .cache
            .put(log, window, self.limits().cache_bytes / 8);
        Ok(aborts)
    }

    /// Extends the index of the segment that holds `offset` past it if it can, and returns the window there.
    async fn build_txn_index(&self, log: &Log<S>, offset: Offset) -> Result<Window, ReadError> {
        let segment = log.contents().segment_at(offset).cloned();
        let segment = segment.ok_or(ReadError::Gone)?;
        let mut from = self.txn_index_end(log, &segment).await?;
        if offset < from {
            // Another task may have built it meanwhile.
            if let Some(window) = self.search_txn_index(log, offset).await? {
                return Ok(window);
            }
            from = self.discard_txn_index(log, &segment);
        }
        while from <= offset && offset < self.txn_index_limit(log) {
            let (window, is_large) = match self.find_aborts(log, from).await {
                // The damage may lie before `offset`, and must not keep the records after it from being read.
                Err(ReadError::Damaged(_)) if from < offset => break,
                found => found?,
            };
            let is_stored = self.store_window(log, &window, is_large).await;
            if offset < window.aborts.until {
                return Ok(window);
            } else if !is_stored || window.aborts.until <= from {
                break;
            }
            from = window.aborts.until;
        }
        Ok(self.find_aborts(log, offset).await?.0)
    }

    /// The window at `from`, out of memory or else out of the log, and whether finding it again would cost much.
    async fn find_aborts(&self, log: &Log<S>, from: Offset) -> Result<(Window, bool), ReadError> {
        let in_memory = log.producer_state().aborted_txns_from(from);
        let Some(mut aborts) = in_memory else {
            return self.scan_for_aborts(log, from).await;
        };
        // Later transactions have yet to begin.
        aborts.until = aborts.until.min(log.log_end_offset());
        let window = Window {
            generation: log.generation(),
            from,
            aborts,
        };
        Ok((window, true))
    }
}
