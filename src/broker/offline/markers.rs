//! Finds the transactions whose markers may have been among a log's lost offsets.
//!
//! Without a marker, such a transaction would take the outcome of its producer's next one, so aborted records
//! could become committed. Each therefore gets a replacement marker at one of the lost offsets: the original
//! outcome if the shard's producer state still knows it, and otherwise an abort. Test:
//! `no_loss_turns_an_abort_into_a_commit_or_undoes_a_commit_unreported`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use ringlane_protocol::batch::{Batch, BatchHeader, Marker, Serial, sequence_after};
use ringlane_protocol::{Offset, ProducerId};
use ringlane_storage::{ProducerState, ProducerTracker};
use rustc_hash::FxHashMap;

/// How a repair ends one transaction in one partition.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TxnResolution {
    pub marker: Marker,
    /// From the transaction's first record to its last.
    pub offsets: RangeInclusive<Offset>,
    /// `None` if no lost offset is free for the marker. The transaction's records are then removed instead.
    pub marker_offset: Option<Offset>,
    /// The `max_timestamp` field of the transaction's last batch, even if negative. The marker carries it
    /// too, so that the repair does not postpone retention.
    raw_timestamp: i64,
}

impl TxnResolution {
    pub fn to_batch(&self) -> Option<Batch> {
        let mut batch = self.marker.to_batch(self.raw_timestamp);
        batch.header.base_offset = self.marker_offset?.0;
        Some(batch)
    }

    pub fn removes(&self, header: &BatchHeader) -> bool {
        self.marker_offset.is_none()
            && header.producer_id() == self.marker.producer_id()
            && self.offsets.contains(&header.base_offset())
    }
}

/// A run of lost offsets.
struct Gap {
    offsets: Range<Offset>,
    /// How many of the offsets held records, as far as producers' sequence numbers show.
    records: i64,
}

impl Gap {
    /// If so, the gap held no marker.
    fn is_all_records(&self) -> bool {
        self.records == self.offsets.end - self.offsets.start
    }
}

/// The gaps between a batch of an open transaction and its producer's next batch. The transaction's marker
/// may have been in them.
struct TxnGaps {
    /// The transaction's first offset, or its first after the `previous` gaps.
    first_offset: Offset,
    /// The index of the producer's previous entry in `MarkerSearch::txn_gaps`, if no marker lies between.
    previous: Option<usize>,
    /// The producer's last batch before the gaps.
    before: BatchHeader,
    /// The producer's first batch after the gaps.
    after: Option<BatchHeader>,
    /// Indexes into `MarkerSearch::gaps`.
    gaps: Range<usize>,
    /// The serial of the producer's previous marker.
    serial: Serial,
    /// The producer's first intact marker after the gaps.
    next_marker: Option<Marker>,
}

struct Producer {
    last: BatchHeader,
    /// How many gaps lay before `last`.
    gaps_seen: usize,
    serial: Serial,
    /// While a transaction is open: its first offset, or its first after the latest gap.
    open_txn_first_offset: Option<Offset>,
    /// Indexes into `MarkerSearch::txn_gaps`, since the producer's last marker.
    txn_gaps: Vec<usize>,
}

/// Takes the intact batches of one log in offset order, and then decides which markers to replace.
#[derive(Default)]
pub(super) struct MarkerSearch {
    producers: FxHashMap<ProducerId, Producer>,
    gaps: Vec<Gap>,
    txn_gaps: Vec<TxnGaps>,
    next_offset: Option<Offset>,
    /// The end of the last batch that compaction or an earlier repair has emptied. Records that are missing
    /// from a producer's sequence may have been in that batch, and not in a gap.
    emptied_until: Offset,
}

impl MarkerSearch {
    pub fn add_batch(&mut self, batch: &Batch) {
        let header = batch.header;
        self.add_gap_before(header.base_offset());
        self.next_offset = Some(header.end_offset());
        if !header.has_producer_id() {
            if header.record_count == 0 {
                self.emptied_until = header.end_offset();
            }
            return;
        }
        let gaps_seen = self.gaps.len();
        let producer = self
            .producers
            .entry(header.producer_id())
            .or_insert(Producer {
                last: header,
                gaps_seen,
                serial: Serial::NONE,
                open_txn_first_offset: None,
                txn_gaps: Vec::new(),
            });
        if producer.gaps_seen + 1 == gaps_seen && self.emptied_until <= producer.last.base_offset()
        {
            self.gaps[producer.gaps_seen].records += records_between(&producer.last, &header);
        }
        if let Some(entry) = producer.take_txn_gaps(Some(header), gaps_seen) {
            producer.txn_gaps.push(self.txn_gaps.len());
            self.txn_gaps.push(entry);
        }
        (producer.last, producer.gaps_seen) = (header, gaps_seen);
        if let Some(marker) = Marker::read(&header, &batch.body) {
            (producer.serial, producer.open_txn_first_offset) = (marker.serial, None);
            for index in producer.txn_gaps.drain(..) {
                self.txn_gaps[index].next_marker = Some(marker);
            }
        } else if header.is_transactional() && !header.is_control() {
            producer
                .open_txn_first_offset
                .get_or_insert(header.base_offset());
        }
    }

    fn add_gap_before(&mut self, offset: Offset) {
        if let Some(start) = self.next_offset.filter(|start| *start < offset) {
            self.gaps.push(Gap {
                offsets: start..offset,
                records: 0,
            });
        }
    }

    /// For a log whose end offset and producer state are intact.
    pub fn finish(mut self, log_end_offset: Offset, state: &ProducerState) -> Vec<TxnResolution> {
        self.add_gap_before(log_end_offset);
        self.decide(Some(state))
    }

    /// For a log of which only batches are left. Any number of offsets may have been lost after the last.
    pub fn finish_without_state(mut self) -> Vec<TxnResolution> {
        self.add_gap_before(Offset::MAX);
        self.decide(None)
    }

    fn decide(mut self, state: Option<&ProducerState>) -> Vec<TxnResolution> {
        let producers = self.producers.values_mut();
        let at_end = producers.filter_map(|it| it.take_txn_gaps(None, self.gaps.len()));
        self.txn_gaps.extend(at_end);

        // `continued` maps each `TxnGaps` that held no marker to the first offset of the transaction that
        // goes on after it.
        let (mut lost_markers, mut continued) = (Vec::new(), BTreeMap::new());
        for (index, entry) in self.txn_gaps.iter().enumerate() {
            let gaps = &self.gaps[entry.gaps.clone()];
            let lost_marker = match state.and_then(|state| entry.lost_marker_by_state(state, gaps))
            {
                Some(lost_marker) => lost_marker,
                None => entry.lost_marker_by_batches(gaps),
            };
            let earlier = entry.previous.and_then(|it| continued.remove(&it));
            let first_offset = earlier.unwrap_or(entry.first_offset);
            match lost_marker {
                Some(lost_marker) => lost_markers.push((lost_marker, first_offset, entry)),
                None => drop(continued.insert(index, first_offset)),
            }
        }
        // Markers compete for the lost offsets. The best known go first, and among equals the one whose gaps
        // end first, which leaves the most offsets for the others.
        lost_markers.sort_by_key(|(lost_marker, first_offset, it)| {
            (*lost_marker, it.gaps.end, *first_offset)
        });

        // `free_from` maps each gap's first offset to the lowest of its offsets that may still be free.
        let (mut free_from, mut taken) = (BTreeMap::new(), BTreeSet::new());
        let mut resolutions = Vec::new();
        for (lost_marker, first_offset, entry) in lost_markers {
            let mut gaps = self.gaps[entry.gaps.clone()].iter();
            let marker_offset = match lost_marker {
                LostMarker::AbortAt(offset) => Some(offset),
                _ => gaps.find_map(|gap| {
                    let Range { start, end } = gap.offsets;
                    let from = free_from.entry(start).or_insert(start);
                    while *from < end && taken.contains(from) {
                        *from += 1;
                    }
                    let may_hold_marker =
                        lost_marker == LostMarker::Commit || !gap.is_all_records();
                    (*from < end && may_hold_marker).then_some(*from)
                }),
            };
            taken.extend(marker_offset);
            let before = &entry.before;
            resolutions.push(TxnResolution {
                marker: Marker {
                    producer_id: before.producer_id,
                    producer_epoch: before.producer_epoch,
                    // The previous marker's serial, so that the partition still accepts the coordinator's own
                    // marker for this transaction if it arrives later.
                    serial: entry.serial,
                    commits: lost_marker == LostMarker::Commit && marker_offset.is_some(),
                },
                offsets: first_offset..=before.last_record_offset(),
                marker_offset,
                raw_timestamp: before.max_timestamp,
            });
        }
        resolutions.sort_by_key(|it| (it.marker_offset, *it.offsets.start()));
        resolutions
    }
}

/// How many records a producer wrote between two batches, as far as their sequences show.
fn records_between(earlier: &BatchHeader, later: &BatchHeader) -> i64 {
    if earlier.is_control() || later.is_control() || earlier.producer_epoch != later.producer_epoch
    {
        return 0;
    }
    let last = sequence_after(earlier.base_sequence, earlier.last_offset_delta);
    (later.base_sequence.wrapping_sub(sequence_after(last, 1)) & i32::MAX).into()
}

impl Producer {
    /// `Some` if a transaction is open and there has been a gap since the producer's last batch.
    fn take_txn_gaps(&mut self, after: Option<BatchHeader>, gaps_seen: usize) -> Option<TxnGaps> {
        Some(TxnGaps {
            first_offset: self
                .open_txn_first_offset
                .take_if(|_| self.gaps_seen < gaps_seen)?,
            previous: self.txn_gaps.last().copied(),
            before: self.last,
            after,
            gaps: self.gaps_seen..gaps_seen,
            serial: self.serial,
            next_marker: None,
        })
    }
}

/// A marker that must be replaced. The variants are in the order in which they are given offsets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LostMarker {
    /// An abort marker was lost at this offset.
    AbortAt(Offset),
    /// A commit marker was lost, at an unknown offset.
    Commit,
    /// A marker may have been lost, and its outcome is unknown.
    Abort,
}

impl TxnGaps {
    /// `Some(None)` if no marker needs replacing. `None` if the producer state no longer lists the aborted
    /// transactions at these offsets.
    fn lost_marker_by_state(
        &self,
        state: &ProducerState,
        gaps: &[Gap],
    ) -> Option<Option<LostMarker>> {
        let open = state.transactions().open_txn_of(self.before.producer_id());
        let is_open =
            |it: &BatchHeader| open.is_some_and(|(_, since)| since <= it.last_record_offset());
        if is_open(&self.before) {
            return Some(None);
        }
        if let Some(aborted) = state
            .aborted_txns_from(gaps[0].offsets.start)?
            .of(&self.before)
        {
            let is_lost = |gap: &Gap| gap.offsets.contains(&aborted.marker_offset);
            let lost_marker = LostMarker::AbortAt(aborted.marker_offset);
            return Some(gaps.iter().any(is_lost).then_some(lost_marker));
        }
        // The transaction was committed. If the producer's next batch is committed too, the next marker gives
        // both the right outcome.
        let is_committed = |after: BatchHeader| match after.is_control() {
            true => self.next_marker.is_some_and(|marker| marker.commits),
            false => {
                let aborts = state.aborted_txns_from(after.base_offset());
                !is_open(&after) && aborts.is_some_and(|it| it.of(&after).is_none())
            }
        };
        Some((!self.after.is_some_and(is_committed)).then_some(LostMarker::Commit))
    }

    /// Assumes that a marker was lost, unless the producer's next marker belongs to this transaction or the
    /// gaps held only records.
    fn lost_marker_by_batches(&self, gaps: &[Gap]) -> Option<LostMarker> {
        let epoch = self.before.producer_epoch;
        let continues =
            (self.after).is_some_and(|it| !it.is_control() && it.producer_epoch == epoch);
        let is_own = |marker: Marker| {
            // Only under KIP-890 does a commit bump the epoch, and there an epoch has one transaction.
            let ends_epoch = marker.commits && marker.producer_epoch.checked_sub(1) == Some(epoch);
            marker.serial == self.serial.next() || (continues && ends_epoch)
        };
        let is_intact =
            self.next_marker.is_some_and(is_own) || gaps.iter().all(Gap::is_all_records);
        (!is_intact).then_some(LostMarker::Abort)
    }
}

#[cfg(test)]
mod tests {
    use ringlane_protocol::Timestamp;
    use ringlane_protocol::batch::{self, BatchBuilder, Compression};

    use super::*;

    struct Writer {
        producer: batch::Producer,
        serial: Serial,
        bumps_epoch: bool,
        is_open: bool,
    }

    /// Transactions of four producers, with and without KIP-890. Some write nothing to this partition.
    fn random_log(random: &mut fastrand::Rng) -> Vec<Batch> {
        let mut writers = [0, 1, 2, 3].map(|id| Writer {
            producer: batch::Producer {
                id,
                epoch: 0,
                base_sequence: 0,
                transactional: true,
            },
            serial: Serial(0),
            bumps_epoch: random.bool(),
            is_open: false,
        });
        let mut log: Vec<Batch> = Vec::new();
        while log.len() < 40 {
            let writer = &mut writers[random.usize(..4)];
            let mut batch = if random.bool() {
                let (mut builder, count) = (BatchBuilder::new(Compression::None), random.i32(1..3));
                (0..count).for_each(|_| builder.push(0, None, None, &[]));
                let bytes = builder.finish(writer.producer);
                writer.producer.base_sequence += count;
                writer.is_open = true;
                Batch::parse(&bytes).unwrap()
            } else {
                let (commits, serial) = (random.bool(), writer.serial);
                // An abort by the coordinator bumps the epoch in either protocol.
                if writer.bumps_epoch || (!commits && random.bool()) {
                    (writer.producer.epoch, writer.producer.base_sequence) =
                        (writer.producer.epoch + 1, 0);
                }
                writer.serial = serial.next();
                if !std::mem::take(&mut writer.is_open) {
                    continue;
                }
                let marker = Marker {
                    producer_id: writer.producer.id,
                    producer_epoch: writer.producer.epoch,
                    serial,
                    commits,
                };
                marker.to_batch(0)
            };
            batch.header.base_offset = log.last().map_or(0, |last| last.header.next_offset());
            log.push(batch);
        }
        log
    }

    /// For each batch of records, whether its producer's next marker commits.
    fn outcomes(log: &[Batch]) -> BTreeMap<Offset, Option<bool>> {
        let (mut next, mut outcomes) = (BTreeMap::new(), BTreeMap::new());
        for Batch { header, body } in log.iter().rev() {
            match Marker::read(header, body) {
                Some(marker) => drop(next.insert(marker.producer_id, marker.commits)),
                None => drop(
                    outcomes.insert(header.base_offset(), next.get(&header.producer_id).copied()),
                ),
            }
        }
        outcomes
    }

    fn state_of(log: &[Batch]) -> ProducerState {
        let mut state = ProducerState::default();
        for Batch { header, body } in log {
            match Marker::read(header, body) {
                Some(marker) => state.apply_marker(marker, header.base_offset(), Timestamp::ZERO),
                None => state.apply(header, Timestamp::ZERO),
            }
        }
        state
    }

    fn search(kept: &[Batch]) -> MarkerSearch {
        let mut search = MarkerSearch::default();
        kept.iter().for_each(|batch| search.add_batch(batch));
        search
    }

    fn repaired(kept: &[Batch], resolutions: &[TxnResolution]) -> Vec<Batch> {
        let mut log = kept.to_vec();
        log.retain(|batch| !resolutions.iter().any(|it| it.removes(&batch.header)));
        log.extend(resolutions.iter().filter_map(TxnResolution::to_batch));
        log.sort_by_key(|batch| batch.header.base_offset);
        assert!(log.is_sorted_by(|a, b| a.header.next_offset() <= b.header.base_offset));
        log
    }

    #[test]
    fn no_loss_turns_an_abort_into_a_commit_or_undoes_a_commit_unreported() {
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let log = random_log(&mut random);
            let (truth, end) = (outcomes(&log), log[log.len() - 1].header.end_offset());
            let (mut kept, mut state) = (log.clone(), state_of(&log));
            let one_in = random.u8(2..30);
            kept.retain(|_| random.u8(..one_in) > 0);

            let resolutions = search(&kept).finish(end, &state);
            let after = outcomes(&repaired(&kept, &resolutions));
            let is_kept =
                |offset: &Offset| kept.iter().any(|it| it.header.base_offset() == *offset);
            let expected = truth.clone().into_iter().filter(|(at, _)| is_kept(at));
            assert!(after.into_iter().eq(expected), "seed {seed}");

            (0..random.u8(1..6)).for_each(|_| state.forget_older_aborts());
            for resolutions in [
                search(&kept).finish(end, &state),
                search(&kept).finish_without_state(),
            ] {
                let after = outcomes(&repaired(&kept, &resolutions));
                for (offset, was) in truth.iter().filter(|(offset, _)| is_kept(offset)) {
                    let is_reported =
                        |it: &TxnResolution| it.offsets.contains(offset) && !it.marker.commits;
                    let now = after.get(offset).copied().unwrap_or(Some(false));
                    assert!(
                        now == *was || (now == Some(false) && resolutions.iter().any(is_reported)),
                        "seed {seed}, offset {offset}: {was:?} became {now:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_transaction_that_lost_only_records_keeps_its_commit() {
        let mut spared = 0;
        for seed in 0..300 {
            let mut log = random_log(&mut fastrand::Rng::with_seed(seed));
            let has_records = |it: &Batch| it.header.producer_id == 0 && !it.header.is_control();
            let Some(first) = log.windows(3).position(|it| it.iter().all(has_records)) else {
                continue;
            };
            let lost = log.remove(first + 1).header;
            let resolutions = search(&log).finish_without_state();
            let at_end = |it: &TxnResolution| it.marker_offset > Some(lost.last_record_offset());
            assert!(resolutions.iter().all(at_end), "seed {seed}");
            spared += 1;
        }
        assert!(spared > 10);
    }
}
