//! Finds aborted transactions in the log itself, by reading on from each batch to its producer's next marker.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use ringlane_protocol::batch::{Batch, Marker};
use ringlane_protocol::{Offset, ProducerId};
use rustc_hash::FxHashMap;

use crate::error::ReadError;
use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::aborted_txns::{AbortedTxn, AbortedTxnIndex};
use crate::store::Store;
use crate::txn_index::Window;

/// A scan reads at least this much, so that it fills whole pages and serves many fetches.
const LEAST_BYTES: u64 = 4 << 20;
/// A range with less of both is cheaper to scan again than to give a page of its own.
const WORTH_A_PAGE_BYTES: u64 = 256 << 10;
const WORTH_A_PAGE_ABORTS: usize = 256;
/// A window ends after this many aborted transactions, which take 1.5 MiB. Tests reach the limit sooner.
const MOST_ABORTS: usize = if cfg!(test) { 2 << 10 } else { 64 << 10 };

/// How a transaction ended. `txn` describes a committed one in the same way as an aborted one.
#[derive(Clone, Copy)]
struct Outcome {
    txn: AbortedTxn,
    commits: bool,
}

/// A log's incarnation and generation.
type LogVersion = (u64, Generation);
type Outcomes = FxHashMap<ProducerId, Outcome>;

/// The outcomes of the transactions that span the end of the last scan's window. Without them, each window within a
/// long transaction would read on to its marker.
#[derive(Default)]
pub(super) struct LongTxns(RefCell<Option<(LogVersion, Offset, Outcomes)>>);

impl LongTxns {
    pub fn clear(&self) {
        self.0.take();
    }

    fn take(&self, log: LogVersion, from: Offset) -> Outcomes {
        let applies = |(name, until, _): &mut (_, Offset, _)| *name == log && *until <= from;
        let taken = self.0.borrow_mut().take_if(applies);
        taken.map(|(.., outcomes)| outcomes).unwrap_or_default()
    }
}

#[derive(Default)]
struct AbortScan {
    /// The first offset of each producer's open transaction.
    open: FxHashMap<ProducerId, Offset>,
    /// By those offsets, the bytes that were read before.
    open_starts: BTreeMap<Offset, u64>,
    aborted: Vec<AbortedTxn>,
    long: Outcomes,
    bytes: u64,
    /// The offset after the last batch that was noted.
    end_offset: Offset,
    /// From here on there was no room for new transactions, and only the markers of the open ones are looked for.
    full_at: Option<Offset>,
}

impl AbortScan {
    fn new(from: Offset, mut long: Outcomes) -> Self {
        long.retain(|_, it| it.txn.marker_offset >= from);
        let aborted = long.values().filter(|it| !it.commits);
        Self {
            aborted: aborted.map(|it| it.txn).collect(),
            long,
            end_offset: from,
            ..Self::default()
        }
    }

    fn note(&mut self, Batch { header, body }: &Batch) {
        let (producer_id, offset) = (header.producer_id(), header.base_offset());
        let is_known =
            (self.long.get(&producer_id)).is_some_and(|it| offset <= it.txn.marker_offset);
        if let Some(marker) = Marker::read(header, body) {
            self.note_marker(marker, offset);
        } else if header.is_transactional()
            && !is_known
            && self.full_at.is_none()
            && let Entry::Vacant(open) = self.open.entry(producer_id)
        {
            open.insert(offset);
            self.open_starts.insert(offset, self.bytes);
        }
        self.bytes += header.size as u64;
        self.end_offset = header.end_offset();
        if self.aborted.len() >= MOST_ABORTS + self.long.len() {
            self.full_at.get_or_insert(self.end_offset);
        }
    }

    fn note_marker(&mut self, marker: Marker, marker_offset: Offset) {
        let (producer_id, commits) = (marker.producer_id(), marker.commits);
        let Some(first_offset) = self.open.remove(&producer_id) else {
            return;
        };
        self.open_starts.remove(&first_offset);
        let txn = AbortedTxn {
            producer_id,
            first_offset,
            marker_offset,
        };
        if !commits {
            self.aborted.push(txn);
        }
        if self.full_at.is_some() {
            self.long.insert(producer_id, Outcome { txn, commits });
        }
    }

    /// What follows the first open transaction has to be read again, so a scan goes on until that is a small part.
    fn is_done(&self) -> bool {
        match (self.open_starts.first_key_value(), self.full_at) {
            (open, Some(_)) => open.is_none(),
            (None, None) => self.bytes >= LEAST_BYTES,
            (Some((_, &decided)), None) => decided >= LEAST_BYTES.max(self.bytes / 4 * 3),
        }
    }

    /// Every transaction that begins before this offset has ended.
    fn decided_until(&self) -> Offset {
        let first_open = self.open_starts.keys().next().copied();
        first_open.or(self.full_at).unwrap_or(self.end_offset)
    }
}

impl<S: ProducerTracker> Store<S> {
    /// As [`Self::find_aborts`].
    pub(super) async fn scan_for_aborts(
        &self,
        log: &Log<S>,
        from: Offset,
    ) -> Result<(Window, bool), ReadError> {
        let (generation, long_txns) = (log.generation(), &self.txn_indexes().long_txns);
        let (name, end_offset) = ((log.name().incarnation, generation), log.flushed_offset());
        let mut scan = AbortScan::new(from, long_txns.take(name, from));
        let visit = |batch: &Batch, _| {
            scan.note(batch);
            scan.is_done().then_some(())
        };
        match self.scan(log, from, end_offset, visit).await {
            Ok(None) => scan.end_offset = end_offset,
            Ok(Some(())) => {}
            Err(ReadError::Damaged(_)) if scan.decided_until() > from => {}
            Err(error) => return Err(error),
        }
        if log.generation() != generation {
            return Err(ReadError::Gone);
        }
        let until = scan.decided_until();
        scan.aborted.retain(|it| it.first_offset < until);
        scan.long
            .retain(|_, it| (it.txn.first_offset + 1..=it.txn.marker_offset).contains(&until));
        if !scan.long.is_empty() {
            long_txns.0.replace(Some((name, until, scan.long)));
        }
        let is_large =
            scan.bytes >= WORTH_A_PAGE_BYTES || scan.aborted.len() >= WORTH_A_PAGE_ABORTS;
        let window = Window {
            generation,
            from,
            aborts: AbortedTxnIndex::new(scan.aborted, until),
        };
        Ok((window, is_large))
    }
}
