//! The aborted transaction index (KIP-98): which batches a `read_committed` consumer must skip.
//!
//! The producer state holds the recent aborted transactions. Older ones, for which memory had no room, are found
//! again by reading on from a batch to its producer's next marker.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use ringlane_protocol::batch::{Batch, BatchHeader, HEADER_BYTES, Marker};
use ringlane_protocol::{Offset, ProducerId};
use ringlane_runtime::Gate;
use rustc_hash::FxHashMap;

use crate::error::ReadError;
use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::{ReadRequest, Slice};
use crate::store::Store;

/// A search goes on for this many bytes, so that the reads that follow can use its result too.
const SEARCH_BYTES: usize = 4 << 20;
/// This many readers can each go through old transactions with one search for each range.
const KEPT_SEARCHES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AbortedTxn {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
}

/// Every aborted transaction that has a batch in some range of a log, and perhaps others.
#[derive(Clone, Debug)]
pub struct AbortedTxnIndex {
    /// The end of the range that the index covers.
    pub until: Offset,
    sorted: Rc<[AbortedTxn]>,
}

impl AbortedTxnIndex {
    pub fn new(mut aborted: Vec<AbortedTxn>, until: Offset) -> Self {
        aborted.sort_unstable();
        Self {
            until,
            sorted: aborted.into(),
        }
    }

    /// The aborted transaction of which this is a batch or the marker.
    pub fn of(&self, header: &BatchHeader) -> Option<AbortedTxn> {
        let key = (header.producer_id(), header.last_record_offset());
        let after = (self.sorted).partition_point(|it| (it.producer_id, it.first_offset) <= key);
        let found = self.sorted[after.checked_sub(1)?];
        (header.is_transactional()
            && found.producer_id == header.producer_id()
            && header.base_offset() <= found.marker_offset)
            .then_some(found)
    }

    /// The aborted transactions with a batch in the slice, oldest first. A consumer must be told of no other:
    /// compaction may have removed its marker, and the consumer would then skip the producer's later records. Test:
    /// `a_reader_gets_every_committed_record_and_no_other`.
    pub fn among(&self, slice: &Slice) -> Vec<AbortedTxn> {
        if self.sorted.is_empty() {
            return Vec::new();
        }
        let mut found: Vec<_> = slice.headers().filter_map(|it| self.of(&it)).collect();
        found.sort_unstable_by_key(|aborted| aborted.first_offset);
        found.dedup();
        found
    }
}

struct Search {
    /// The log's incarnation and generation.
    log: (u64, Generation),
    from: Offset,
    aborts: AbortedTxnIndex,
}

/// A store's latest searches for aborted transactions. Only one runs at a time, which bounds their memory.
#[derive(Default)]
pub(crate) struct AbortSearches {
    searches: RefCell<VecDeque<Search>>,
    searching: Gate,
}

impl<S: ProducerTracker> Store<S> {
    /// The aborted transactions from `offset` on. The index reaches past `offset` if the transactions that span it
    /// have ended. Read the batches after this call, because transactions that compaction had removed by then are
    /// not listed.
    pub async fn aborted_txns_from(
        &self,
        log: &Log<S>,
        offset: Offset,
    ) -> Result<AbortedTxnIndex, ReadError> {
        if let Some(aborts) = log.producer_state().aborted_txns_from(offset) {
            return Ok(aborts);
        }
        let (name, searches) = (
            (log.name().incarnation, log.generation()),
            &self.abort_searches().searches,
        );
        let cached = || {
            let covers =
                |it: &&Search| it.log == name && (it.from..it.aborts.until).contains(&offset);
            searches
                .borrow()
                .iter()
                .find(covers)
                .map(|it| it.aborts.clone())
        };
        if let Some(aborts) = cached() {
            return Ok(aborts);
        }
        let _only_search = self.abort_searches().searching.enter().await;
        if let Some(aborts) = cached() {
            return Ok(aborts);
        }
        let aborts = self.search_aborts(log, offset).await?;
        if log.generation() != name.1 {
            return Err(ReadError::Gone);
        }
        searches.borrow_mut().truncate(KEPT_SEARCHES - 1);
        searches.borrow_mut().push_front(Search {
            log: name,
            from: offset,
            aborts: aborts.clone(),
        });
        Ok(aborts)
    }

    async fn search_aborts(
        &self,
        log: &Log<S>,
        offset: Offset,
    ) -> Result<AbortedTxnIndex, ReadError> {
        let (mut open, mut aborted) = (FxHashMap::<ProducerId, Offset>::default(), Vec::new());
        // While a long transaction is open, the searched range grows with it, up to this many aborted transactions.
        const MOST_ABORTS: usize = 16_384;
        let (mut bytes, mut until) = (0, None);
        // How many of the open transactions began within the first bytes.
        let mut awaited = (0, Offset::MAX);
        let visit = |batch: &Batch, _| {
            let header = &batch.header;
            if bytes >= SEARCH_BYTES && awaited.1 == Offset::MAX {
                awaited = (open.len(), header.base_offset());
            }
            if awaited.0 == 0 && awaited.1 != Offset::MAX {
                return Some(header.base_offset());
            }
            bytes += header.size;
            if aborted.len() >= MOST_ABORTS {
                until.get_or_insert(header.base_offset());
            }
            if let Some(marker) = Marker::read(header, &batch.body) {
                let first_offset = open.remove(&marker.producer_id())?;
                awaited.0 -= usize::from(awaited.1 != Offset::MAX && first_offset < awaited.1);
                if !marker.commits {
                    aborted.push(AbortedTxn {
                        producer_id: marker.producer_id(),
                        first_offset,
                        marker_offset: header.base_offset(),
                    });
                }
            } else if header.is_transactional() && until.is_none() {
                open.entry(header.producer_id())
                    .or_insert(header.base_offset());
            }
            None
        };
        let end_offset = log.flushed_offset();
        let stopped_at = self.scan(log, offset, end_offset, visit).await?;
        let known_until = open.into_values().chain(until).chain(stopped_at).min();
        Ok(AbortedTxnIndex::new(
            aborted,
            known_until.unwrap_or(end_offset),
        ))
    }

    /// Reads batches before the last stable offset, and names the aborted transactions among them.
    pub async fn read_committed(
        &self,
        log: &Log<S>,
        mut request: ReadRequest,
    ) -> Result<(Slice, Vec<AbortedTxn>), ReadError> {
        let (end_offset, generation) = (request.end_offset, log.generation());
        loop {
            let aborts = self.aborted_txns_from(log, request.offset).await?;
            request.end_offset = end_offset.min(aborts.until);
            let slice = self.read(log, request).await?;
            if log.generation().is_recopied_since(generation) {
                return Err(ReadError::recopied());
            }
            // Not every consumer can get past a response that has only empty batches.
            if slice.bytes == HEADER_BYTES && slice.next_offset < end_offset {
                request.offset = slice.next_offset;
                continue;
            }
            let aborted = aborts.among(&slice);
            return Ok((slice, aborted));
        }
    }
}
