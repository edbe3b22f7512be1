//! A partition's transactions: which are open, which were aborted, and how far readers may go.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::{Aborted, Aborts};
use ringlane_protocol::batch::{BatchHeader, Marker, Serial};
use ringlane_schema::partition::{AbortedTransactionT, TransactionsT, UnstableT};

const NONE: i64 = -1;
/// A reader is given a stretch of the log with about this many aborts, so that a fetch costs the
/// same however many follow.
const ABORTS_AT_ONCE: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transactions {
    /// By producer.
    open: FxHashMap<i64, UnstableT>,
    open_starts: BTreeSet<i64>,
    /// Those whose marker a truncation could still take back, in the order of their markers.
    ended: VecDeque<UnstableT>,
    ended_starts: BTreeSet<i64>,
    /// In the order of their markers.
    aborted: VecDeque<AbortedTransactionT>,
    aborts_known_from: i64,
    settled_offset: i64,
}

impl Transactions {
    /// Where the earliest transaction begins that is open, or whose end is not yet committed.
    pub fn first_unstable_offset(&self) -> Option<i64> {
        let starts = [self.open_starts.first(), self.ended_starts.first()];
        starts.into_iter().flatten().min().copied()
    }

    /// The epoch and first offset of the producer's open transaction.
    pub fn open_of(&self, producer_id: i64) -> Option<(i16, i64)> {
        let open = self.open.get(&producer_id)?;
        Some((open.epoch, open.first_offset))
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    pub fn aborted_count(&self) -> usize {
        self.aborted.len()
    }

    /// A log that is cut before this offset must be copied anew. Only an unclean election does that.
    pub fn settled_offset(&self) -> i64 {
        self.settled_offset
    }

    /// Whether a truncation could still take back the marker at this offset.
    pub(super) fn is_unsettled(&self, marker_offset: i64) -> bool {
        (self.ended.front()).is_some_and(|oldest| marker_offset >= oldest.marker_offset)
    }

    pub(super) fn note_batch(&mut self, header: &BatchHeader) {
        if header.is_transactional() && !self.open.contains_key(&header.producer_id) {
            self.reopen(UnstableT {
                producer_id: header.producer_id,
                first_offset: header.base_offset,
                marker_offset: NONE,
                serial: Serial::NONE.0,
                epoch: header.producer_epoch,
            });
        }
    }

    fn reopen(&mut self, open: UnstableT) {
        self.open_starts.insert(open.first_offset);
        self.open.insert(open.producer_id, open);
    }

    pub(super) fn note_marker(&mut self, marker: Marker, marker_offset: i64) {
        let (epoch, first_offset) = (self.open.remove(&marker.producer_id))
            .map_or((marker.producer_epoch, NONE), |it| {
                (it.epoch, it.first_offset)
            });
        self.push_ended(UnstableT {
            producer_id: marker.producer_id,
            first_offset,
            marker_offset,
            serial: marker.serial.0,
            epoch,
        });
        if self.open_starts.remove(&first_offset) && !marker.commits {
            self.aborted.push_back(AbortedTransactionT {
                producer_id: marker.producer_id,
                first_offset,
                marker_offset,
                stable_offset: (self.open_starts.first().copied()).unwrap_or(marker_offset + 1),
            });
        }
    }

    fn push_ended(&mut self, ended: UnstableT) {
        if ended.first_offset != NONE {
            self.ended_starts.insert(ended.first_offset);
        }
        self.ended.push_back(ended);
    }

    /// The records before `high_watermark` are committed.
    pub(super) fn settle(&mut self, high_watermark: i64) {
        while let Some(ended) = self
            .ended
            .pop_front_if(|it| it.marker_offset < high_watermark)
        {
            self.ended_starts.remove(&ended.first_offset);
            self.settled_offset = ended.marker_offset + 1;
        }
    }

    /// Returns the producer and serial of each marker that is taken back, latest first.
    pub(super) fn truncate(&mut self, end_offset: i64) -> Vec<(i64, Serial)> {
        self.open_starts.split_off(&end_offset);
        self.open.retain(|_, open| open.first_offset < end_offset);
        let mut taken_back = Vec::new();
        while let Some(ended) = self.ended.pop_back_if(|it| it.marker_offset >= end_offset) {
            taken_back.push((ended.producer_id, Serial(ended.serial)));
            if self.ended_starts.remove(&ended.first_offset) && ended.first_offset < end_offset {
                self.reopen(UnstableT {
                    marker_offset: NONE,
                    serial: Serial::NONE.0,
                    ..ended
                });
            }
        }
        let staying = self
            .aborted
            .partition_point(|it| it.marker_offset < end_offset);
        self.aborted.truncate(staying);
        self.aborts_known_from = self.aborts_known_from.min(end_offset);
        self.settled_offset = self.settled_offset.min(end_offset);
        taken_back
    }

    pub(super) fn trim(&mut self, start_offset: i64) {
        self.drop_aborts(
            self.aborted
                .partition_point(|it| it.marker_offset < start_offset),
        );
    }

    /// Frees the memory of the older half. Readers then find them in the log.
    pub(super) fn forget_older_aborts(&mut self) {
        self.drop_aborts(self.aborted.len().div_ceil(2));
    }

    pub(super) fn forget_aborts_before(&mut self, end_offset: i64) {
        self.trim(end_offset);
        self.aborts_known_from = self.aborts_known_from.max(end_offset);
    }

    fn drop_aborts(&mut self, count: usize) {
        let last = self.aborted.drain(..count).next_back();
        if let Some(last) = last {
            self.aborts_known_from = self
                .aborts_known_from
                .max(last.marker_offset.saturating_add(1));
            self.aborted.shrink_to(2 * self.aborted.len());
        }
    }

    pub(super) fn aborts_from(&self, offset: i64) -> Option<Aborts> {
        if offset < self.aborts_known_from {
            return None;
        }
        let first = self.aborted.partition_point(|it| it.marker_offset < offset);
        let mut found = Vec::new();
        for aborted in self.aborted.range(first..) {
            found.push(Aborted {
                producer_id: aborted.producer_id,
                first_offset: aborted.first_offset,
                marker_offset: aborted.marker_offset,
            });
            if found.len() >= ABORTS_AT_ONCE && aborted.stable_offset > offset {
                return Some(Aborts::new(found, aborted.stable_offset));
            }
        }
        // A transaction that is open, or yet to begin, may still be aborted.
        let until = self.open_starts.first().copied();
        Some(Aborts::new(found, until.unwrap_or(i64::MAX)))
    }

    pub(super) fn to_stored(&self) -> Option<TransactionsT> {
        (*self != Self::default()).then(|| TransactionsT {
            unstable: self
                .ended
                .iter()
                .chain(self.open.values())
                .cloned()
                .collect(),
            aborted: self.aborted.iter().cloned().collect(),
            aborts_known_from: self.aborts_known_from,
            settled_offset: self.settled_offset,
        })
    }

    pub(super) fn from_stored(stored: TransactionsT) -> Self {
        let mut restored = Self {
            aborted: stored.aborted.into(),
            aborts_known_from: stored.aborts_known_from,
            settled_offset: stored.settled_offset,
            ..Self::default()
        };
        for unstable in stored.unstable {
            match unstable.marker_offset {
                NONE => restored.reopen(unstable),
                _ => restored.push_ended(unstable),
            }
        }
        restored
    }
}
