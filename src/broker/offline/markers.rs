//! Ending the transactions whose markers may have been among a log's lost offsets.
//!
//! Left alone, such a transaction would take the outcome of its producer's next one. So it gets a
//! marker at one of the lost offsets: as it was, if the shard's checkpoint still knows the outcome,
//! and otherwise an abort.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;

use ringlane_protocol::batch::{Batch, BatchHeader, Marker, Serial, sequence_after};
use ringlane_storage::Derived;
use ringlane_storage::ProducerState;

/// How a repair ends one transaction in one partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub marker: Marker,
    /// From its first batch to its last.
    pub offsets: RangeInclusive<i64>,
    /// `None` if the lost offsets are too few for every marker. Its records are then removed.
    pub marker_offset: Option<i64>,
    /// Of its last batch. The marker gets it too, so that retention is not put off.
    timestamp: i64,
}

impl Ending {
    pub fn to_batch(&self) -> Option<Batch> {
        let mut batch = self.marker.to_batch(self.timestamp);
        batch.header.base_offset = self.marker_offset?;
        Some(batch)
    }

    pub fn removes(&self, header: &BatchHeader) -> bool {
        self.marker_offset.is_none()
            && header.producer_id == self.marker.producer_id
            && self.offsets.contains(&header.base_offset)
    }
}

struct Gap {
    offsets: Range<i64>,
    /// How many of them producers' sequences show to have been records.
    records: i64,
}

/// Lost offsets between a batch of an open transaction and its producer's next batch.
struct Interruption {
    /// The first offset of the transaction, or the first after its previous interruption.
    first_offset: i64,
    /// The index of that previous interruption.
    previous: Option<usize>,
    before: BatchHeader,
    after: Option<BatchHeader>,
    /// Indexes into the log's gaps.
    gaps: Range<usize>,
    /// Of the producer's previous marker.
    serial: Serial,
    /// The producer's next marker, if there is one.
    next_marker: Option<Marker>,
}

struct Producer {
    last: BatchHeader,
    /// How many gaps lay before `last`.
    gaps_seen: usize,
    serial: Serial,
    /// As [`Interruption::first_offset`], while a transaction is open.
    open_since: Option<i64>,
    /// Indexes of the interruptions since its last marker.
    interruptions: Vec<usize>,
}

/// Is shown the intact batches of one log, in order.
#[derive(Default)]
pub struct MarkerSearch {
    producers: FxHashMap<i64, Producer>,
    gaps: Vec<Gap>,
    interruptions: Vec<Interruption>,
    next_offset: Option<i64>,
    /// Where the last batch ends that compaction or an earlier repair has emptied.
    emptied_until: i64,
}

impl MarkerSearch {
    pub fn note(&mut self, batch: &Batch) {
        let header = batch.header;
        self.note_gap_before(header.base_offset);
        self.next_offset = Some(header.next_offset());
        if header.producer_id < 0 {
            if header.record_count == 0 {
                self.emptied_until = header.next_offset();
            }
            return;
        }
        let gaps_seen = self.gaps.len();
        let producer = self
            .producers
            .entry(header.producer_id)
            .or_insert(Producer {
                last: header,
                gaps_seen,
                serial: Serial::NONE,
                open_since: None,
                interruptions: Vec::new(),
            });
        if producer.gaps_seen + 1 == gaps_seen && self.emptied_until <= producer.last.base_offset {
            self.gaps[producer.gaps_seen].records += records_between(&producer.last, &header);
        }
        if let Some(interruption) = producer.interrupt(Some(header), gaps_seen) {
            producer.interruptions.push(self.interruptions.len());
            self.interruptions.push(interruption);
        }
        (producer.last, producer.gaps_seen) = (header, gaps_seen);
        if let Some(marker) = Marker::read(&header, &batch.body) {
            (producer.serial, producer.open_since) = (marker.serial, None);
            for index in producer.interruptions.drain(..) {
                self.interruptions[index].next_marker = Some(marker);
            }
        } else if header.is_transactional() && !header.is_control() {
            producer.open_since.get_or_insert(header.base_offset);
        }
    }

    fn note_gap_before(&mut self, offset: i64) {
        if let Some(start) = self.next_offset.filter(|start| *start < offset) {
            self.gaps.push(Gap {
                offsets: start..offset,
                records: 0,
            });
        }
    }

    /// For a log whose end and producers' state are intact.
    pub fn finish(mut self, end_offset: i64, state: &ProducerState) -> Vec<Ending> {
        self.note_gap_before(end_offset);
        self.decide(Some(state))
    }

    /// For a log of which only the batches are left. Any number of offsets may have followed those.
    pub fn finish_without_state(mut self) -> Vec<Ending> {
        self.note_gap_before(i64::MAX);
        self.decide(None)
    }

    fn decide(mut self, state: Option<&ProducerState>) -> Vec<Ending> {
        let producers = self.producers.values_mut();
        let at_end = producers.filter_map(|it| it.interrupt(None, self.gaps.len()));
        self.interruptions.extend(at_end);

        // For each interruption without a marker, where the transaction begins that goes on past it.
        let (mut needed, mut continued) = (Vec::new(), BTreeMap::new());
        for (index, interruption) in self.interruptions.iter().enumerate() {
            let gaps = &self.gaps[interruption.gaps.clone()];
            let need = match state.and_then(|state| interruption.judge_by_state(state, gaps)) {
                Some(need) => need,
                None => interruption.judge_by_batches(gaps),
            };
            let earlier = interruption.previous.and_then(|it| continued.remove(&it));
            let first_offset = earlier.unwrap_or(interruption.first_offset);
            match need {
                Some(need) => needed.push((need, first_offset, interruption)),
                None => drop(continued.insert(index, first_offset)),
            }
        }
        // Serving first those whose choice ends first leaves the most for the others.
        needed.sort_by_key(|(need, first_offset, it)| (*need, it.gaps.end, *first_offset));

        // For each gap's first offset, the offset from which it may still have free ones.
        let (mut free_from, mut taken) = (BTreeMap::new(), BTreeSet::new());
        let mut endings = Vec::new();
        for (need, first_offset, interruption) in needed {
            let mut gaps = self.gaps[interruption.gaps.clone()].iter();
            let marker_offset = match need {
                Need::AbortAt(offset) => Some(offset),
                _ => gaps.find_map(|Gap { offsets, records }| {
                    let from = free_from.entry(offsets.start).or_insert(offsets.start);
                    let is_all_records = *records == offsets.end - offsets.start;
                    *from = (*from..offsets.end).find(|it| !taken.contains(it))?;
                    (need == Need::Commit || !is_all_records).then_some(*from)
                }),
            };
            taken.extend(marker_offset);
            let before = &interruption.before;
            endings.push(Ending {
                marker: Marker {
                    producer_id: before.producer_id,
                    producer_epoch: before.producer_epoch,
                    // The coordinator's own marker for a transaction, should it come, must still count.
                    serial: interruption.serial,
                    commits: need == Need::Commit && marker_offset.is_some(),
                },
                offsets: first_offset..=before.last_offset(),
                marker_offset,
                timestamp: before.max_timestamp,
            });
        }
        endings.sort_by_key(|it| (it.marker_offset, *it.offsets.start()));
        endings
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
    fn interrupt(&mut self, after: Option<BatchHeader>, gaps_seen: usize) -> Option<Interruption> {
        Some(Interruption {
            first_offset: self.open_since.take_if(|_| self.gaps_seen < gaps_seen)?,
            previous: self.interruptions.last().copied(),
            before: self.last,
            after,
            gaps: self.gaps_seen..gaps_seen,
            serial: self.serial,
            next_marker: None,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// The lost marker is known, with its offset.
    AbortAt(i64),
    /// The lost marker is known, but not its offset.
    Commit,
    /// Nothing rules out that a marker was lost.
    Abort,
}

impl Interruption {
    /// `None` if the state no longer has the aborts of these offsets.
    fn judge_by_state(&self, state: &ProducerState, gaps: &[Gap]) -> Option<Option<Need>> {
        let open = state.transactions().open_of(self.before.producer_id);
        let is_open = |it: &BatchHeader| open.is_some_and(|(_, since)| since <= it.last_offset());
        if is_open(&self.before) {
            return Some(None);
        }
        if let Some(aborted) = state.aborts_from(gaps[0].offsets.start)?.of(&self.before) {
            let is_lost = |gap: &Gap| gap.offsets.contains(&aborted.marker_offset);
            let need = Need::AbortAt(aborted.marker_offset);
            return Some(gaps.iter().any(is_lost).then_some(need));
        }
        // It was committed. Its marker is missed only if what follows was not.
        let is_committed = |after: BatchHeader| match after.is_control() {
            true => self.next_marker.is_some_and(|marker| marker.commits),
            false => {
                let aborts = state.aborts_from(after.base_offset);
                !is_open(&after) && aborts.is_some_and(|it| it.of(&after).is_none())
            }
        };
        Some((!self.after.is_some_and(is_committed)).then_some(Need::Commit))
    }

    fn judge_by_batches(&self, gaps: &[Gap]) -> Option<Need> {
        let epoch = self.before.producer_epoch;
        let goes_on = (self.after).is_some_and(|it| !it.is_control() && it.producer_epoch == epoch);
        let is_own = |marker: Marker| {
            // Only under KIP-890 does a commit raise the epoch, and there an epoch has one transaction.
            let ends_epoch = marker.commits && marker.producer_epoch.checked_sub(1) == Some(epoch);
            marker.serial == self.serial.next() || (goes_on && ends_epoch)
        };
        let has_no_marker = |gap: &Gap| gap.records == gap.offsets.end - gap.offsets.start;
        let is_intact = self.next_marker.is_some_and(is_own) || gaps.iter().all(has_no_marker);
        (!is_intact).then_some(Need::Abort)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringlane_protocol::batch::{self, BatchBuilder, Compression};

    struct Writer {
        producer: batch::Producer,
        serial: Serial,
        raises_epoch: bool,
        is_open: bool,
    }

    /// Four producers' transactions, of both protocols, some of which pass this partition by.
    fn random_log(random: &mut fastrand::Rng) -> Vec<Batch> {
        let mut writers = [0, 1, 2, 3].map(|id| Writer {
            producer: batch::Producer {
                id,
                epoch: 0,
                base_sequence: 0,
                transactional: true,
            },
            serial: Serial(0),
            raises_epoch: random.bool(),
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
                // An abort by the coordinator raises the epoch in either protocol.
                if writer.raises_epoch || (!commits && random.bool()) {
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
    fn outcomes(log: &[Batch]) -> BTreeMap<i64, Option<bool>> {
        let (mut next, mut outcomes) = (BTreeMap::new(), BTreeMap::new());
        for Batch { header, body } in log.iter().rev() {
            match Marker::read(header, body) {
                Some(marker) => drop(next.insert(marker.producer_id, marker.commits)),
                None => drop(
                    outcomes.insert(header.base_offset, next.get(&header.producer_id).copied()),
                ),
            }
        }
        outcomes
    }

    fn state_of(log: &[Batch]) -> ProducerState {
        let mut state = ProducerState::default();
        for Batch { header, body } in log {
            match Marker::read(header, body) {
                Some(marker) => state.apply_marker(marker, header.base_offset, 0),
                None => state.apply(header, 0),
            }
        }
        state
    }

    fn search(kept: &[Batch]) -> MarkerSearch {
        let mut search = MarkerSearch::default();
        kept.iter().for_each(|batch| search.note(batch));
        search
    }

    fn repaired(kept: &[Batch], endings: &[Ending]) -> Vec<Batch> {
        let mut log = kept.to_vec();
        log.retain(|batch| !endings.iter().any(|it| it.removes(&batch.header)));
        log.extend(endings.iter().filter_map(Ending::to_batch));
        log.sort_by_key(|batch| batch.header.base_offset);
        assert!(log.is_sorted_by(|a, b| a.header.next_offset() <= b.header.base_offset));
        log
    }

    #[test]
    fn whatever_is_lost_no_abort_becomes_a_commit_and_no_commit_is_undone_unreported() {
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let log = random_log(&mut random);
            let (truth, end) = (outcomes(&log), log[log.len() - 1].header.next_offset());
            let (mut kept, mut state) = (log.clone(), state_of(&log));
            let one_in = random.u8(2..30);
            kept.retain(|_| random.u8(..one_in) > 0);

            let endings = search(&kept).finish(end, &state);
            let after = outcomes(&repaired(&kept, &endings));
            let is_kept = |offset: &i64| kept.iter().any(|it| it.header.base_offset == *offset);
            let expected = truth.clone().into_iter().filter(|(at, _)| is_kept(at));
            assert!(after.into_iter().eq(expected), "seed {seed}");

            (0..random.u8(1..6)).for_each(|_| state.forget_older_aborts());
            for endings in [
                search(&kept).finish(end, &state),
                search(&kept).finish_without_state(),
            ] {
                let after = outcomes(&repaired(&kept, &endings));
                for (offset, was) in truth.iter().filter(|(offset, _)| is_kept(offset)) {
                    let is_reported =
                        |it: &Ending| it.offsets.contains(offset) && !it.marker.commits;
                    let now = after.get(offset).copied().unwrap_or(Some(false));
                    assert!(
                        now == *was || (now == Some(false) && endings.iter().any(is_reported)),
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
            let endings = search(&log).finish_without_state();
            let at_end = |it: &Ending| it.marker_offset > Some(lost.last_offset());
            assert!(endings.iter().all(at_end), "seed {seed}");
            spared += 1;
        }
        assert!(spared > 10);
    }
}
