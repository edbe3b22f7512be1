//! The producers that a partition knows, and whether a batch or a marker of theirs is new.
//!
//! The table follows from the log's batches alone, so recovery and followers arrive at the same one.

use flatbuffers::FlatBufferBuilder;
use rustc_hash::FxHashMap;

use super::transactions::Transactions;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{BatchHeader, Marker, Serial, sequence_after};
use crate::schema::partition::{self as stored, PartitionState, PartitionStateArgs, RecentBatchT};
use crate::schema::verified;
use crate::storage::{Aborts, Derived};

/// A client has at most this many batches of a partition in flight, so it can retry no older one.
const REMEMBERED_BATCHES: usize = 5;
/// The memory that one producer of one partition takes, at most.
pub const PRODUCER_BYTES: usize = 384;
/// As many aborted transactions as this take the memory of one producer.
const ABORTS_PER_PRODUCER: usize = 6;
const ANY_SEQUENCE: i32 = -1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers {
    by_id: FxHashMap<i64, Producer>,
    transactions: Transactions,
    /// The latest time at which a producer that has been forgotten had written.
    forgotten_ms: i64,
}

/// A coordinator's word that the partition belongs to a producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enrolment {
    pub serial: Serial,
    /// By this broker's clock, before the coordinator was asked.
    pub asked_ms: i64,
    /// The producer has a new epoch for each transaction (KIP-890), so its sequence starts at 0.
    pub is_new_epoch: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Producer {
    epoch: i16,
    last_append_ms: i64,
    next_sequence: i32,
    marker_serial: Serial,
    /// Of its latest marker, or -1.
    marker_offset: i64,
    /// Oldest first, and all of `epoch`.
    batches: Vec<RecentBatchT>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// The log holds this batch already.
    Duplicate {
        base_offset: i64,
        max_timestamp: i64,
    },
    /// Its transaction ended while it was on its way. If it is sent again, the coordinator says more.
    Unenrolled,
    Refused(ErrorCode),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSummary {
    pub id: i64,
    pub epoch: i16,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    /// By the broker's clock.
    pub last_append_ms: i64,
    pub marker_serial: Serial,
    /// Where its open transaction begins.
    pub open_since: Option<i64>,
}

impl Producer {
    fn new(epoch: i16) -> Self {
        Self {
            epoch,
            last_append_ms: 0,
            next_sequence: ANY_SEQUENCE,
            marker_serial: Serial::NONE,
            marker_offset: -1,
            batches: Vec::new(),
        }
    }

    fn last_sequence(&self) -> i32 {
        self.batches
            .last()
            .map_or(self.next_sequence.max(0) - 1, |last| {
                sequence_after(last.base_sequence, last.last_offset_delta)
            })
    }
}

impl Producers {
    pub fn transactions(&self) -> &Transactions {
        &self.transactions
    }

    /// Whether the producer's batches can go on without a word from its coordinator.
    pub fn is_in_transaction(&self, producer_id: i64, epoch: i16) -> bool {
        (self.transactions.open_of(producer_id)).is_some_and(|(open_epoch, _)| open_epoch == epoch)
    }

    /// A batch may open a transaction only if that has not ended here, or it would never end.
    fn is_enrolled(&self, header: &BatchHeader, enrolment: Option<Enrolment>) -> bool {
        let id = header.producer_id;
        let is_current = |enrolment: Enrolment| match self.by_id.get(&id) {
            Some(producer) => enrolment.serial.is_after(producer.marker_serial),
            None => self.forgotten_ms < enrolment.asked_ms,
        };
        match self.transactions.open_of(id) {
            Some((epoch, _)) => epoch == header.producer_epoch && enrolment.is_none_or(is_current),
            None => enrolment.is_some_and(is_current),
        }
    }

    pub fn admit(&self, header: &BatchHeader, enrolment: Option<Enrolment>) -> Admission {
        let producer = self.by_id.get(&header.producer_id);
        if producer.is_some_and(|producer| header.producer_epoch < producer.epoch) {
            return Admission::Refused(ErrorCode::INVALID_PRODUCER_EPOCH);
        } else if header.is_transactional() && !self.is_enrolled(header, enrolment) {
            return Admission::Unenrolled;
        } else if !header.is_transactional()
            && self.transactions.open_of(header.producer_id).is_some()
        {
            return Admission::Refused(ErrorCode::INVALID_TXN_STATE);
        }
        let must_be_first = enrolment.is_some_and(|enrolment| enrolment.is_new_epoch);
        let is_known = |it: &&Producer| it.next_sequence != ANY_SEQUENCE;
        // A producer that is unknown may only have expired, so it can start anywhere.
        let Some(producer) = producer.filter(is_known) else {
            return match must_be_first && header.base_sequence != 0 {
                true => Admission::Refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER),
                false => Admission::New,
            };
        };
        let same_epoch = header.producer_epoch == producer.epoch;
        let expected = if same_epoch {
            producer.next_sequence
        } else {
            0
        };
        let is_original = |batch: &&RecentBatchT| {
            same_epoch
                && (batch.base_sequence, batch.last_offset_delta)
                    == (header.base_sequence, header.last_offset_delta)
        };
        match producer.batches.iter().find(is_original) {
            Some(&RecentBatchT {
                base_offset,
                max_timestamp,
                ..
            }) => Admission::Duplicate {
                base_offset,
                max_timestamp,
            },
            None if header.base_sequence == expected => Admission::New,
            None => Admission::Refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER),
        }
    }

    /// Whether [`Self::admit`] takes only one sequence from the batch's producer.
    pub fn knows_sequence(&self, header: &BatchHeader) -> bool {
        (self.by_id.get(&header.producer_id)).is_some_and(|it| it.next_sequence != ANY_SEQUENCE)
    }

    /// The epoch of the producer, and the serial of its latest marker.
    pub fn last_marked(&self, producer_id: i64) -> Option<(i16, Serial)> {
        let producer = self.by_id.get(&producer_id)?;
        Some((producer.epoch, producer.marker_serial))
    }

    /// The records before `high_watermark` are committed.
    pub fn settle(&mut self, high_watermark: i64) {
        self.transactions.settle(high_watermark);
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Its memory, in units of [`PRODUCER_BYTES`].
    pub fn weight(&self) -> usize {
        self.by_id.len() + self.transactions.aborted_count() / ABORTS_PER_PRODUCER
    }

    pub fn forget_older_aborts(&mut self) {
        self.transactions.forget_older_aborts();
    }

    pub fn summaries(&self) -> impl Iterator<Item = ProducerSummary> {
        self.by_id.iter().map(|(&id, producer)| ProducerSummary {
            id,
            epoch: producer.epoch,
            last_sequence: producer.last_sequence(),
            last_timestamp: producer
                .batches
                .last()
                .map_or(-1, |last| last.max_timestamp),
            last_append_ms: producer.last_append_ms,
            marker_serial: producer.marker_serial,
            open_since: self.transactions.open_of(id).map(|(_, offset)| offset),
        })
    }

    /// Forgets the producers that have not written since before `cutoff_ms`, unless a transaction
    /// of theirs is open or could open again.
    pub fn expire(&mut self, cutoff_ms: i64) {
        self.by_id.retain(|&id, producer| {
            let stays = producer.last_append_ms >= cutoff_ms
                || producer.marker_offset >= self.transactions.settled_offset()
                || self.transactions.open_of(id).is_some();
            if !stays {
                self.forgotten_ms = self.forgotten_ms.max(producer.last_append_ms);
            }
            stays
        });
        self.by_id.shrink_to(2 * self.by_id.len());
    }
}

impl Derived for Producers {
    fn apply(&mut self, header: &BatchHeader, now_ms: i64) {
        if header.producer_id < 0 {
            return;
        }
        self.transactions.note_batch(header);
        let fresh = || Producer::new(header.producer_epoch);
        let producer = self.by_id.entry(header.producer_id).or_insert_with(fresh);
        // A break in the sequence means that the producer had expired, which replay does not repeat.
        if producer.epoch != header.producer_epoch || header.base_sequence != producer.next_sequence
        {
            producer.batches.clear();
        }
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.remove(0);
        }
        let &BatchHeader {
            base_offset,
            max_timestamp,
            base_sequence,
            last_offset_delta,
            ..
        } = header;
        producer.batches.reserve_exact(1);
        producer.batches.push(RecentBatchT {
            base_offset,
            max_timestamp,
            base_sequence,
            last_offset_delta,
        });
        (producer.epoch, producer.last_append_ms) = (header.producer_epoch, now_ms);
        producer.next_sequence = sequence_after(producer.last_sequence(), 1);
    }

    fn apply_marker(&mut self, marker: Marker, offset: i64, now_ms: i64) {
        self.transactions.note_marker(marker, offset);
        let fresh = || Producer::new(marker.producer_epoch);
        let producer = self.by_id.entry(marker.producer_id).or_insert_with(fresh);
        if marker.producer_epoch > producer.epoch {
            (producer.epoch, producer.next_sequence) = (marker.producer_epoch, 0);
            producer.batches.clear();
        }
        (producer.marker_serial, producer.marker_offset) = (marker.serial, offset);
        producer.last_append_ms = now_ms;
    }

    fn trim(&mut self, start_offset: i64) {
        self.transactions.trim(start_offset);
    }

    fn aborts_from(&self, offset: i64) -> Option<Aborts> {
        self.transactions.aborts_from(offset)
    }

    fn truncate(&mut self, end_offset: i64) {
        for (id, serial) in self.transactions.truncate(end_offset) {
            if let Some(producer) = self.by_id.get_mut(&id) {
                (producer.marker_serial, producer.marker_offset) = (serial.previous(), -1);
            }
        }
        let stays = |batch: &RecentBatchT| {
            batch.base_offset < end_offset - i64::from(batch.last_offset_delta)
        };
        for producer in self.by_id.values_mut() {
            let staying = producer.batches.partition_point(stays);
            if let Some(first) = producer.batches.drain(staying..).next() {
                producer.next_sequence = first.base_sequence.max(0);
            }
        }
    }

    /// A follower that copies a compacted log must recognise the same retries as its leader.
    fn needs_batch(&self, header: &BatchHeader) -> bool {
        let is_same = |batch: &RecentBatchT| batch.base_offset == header.base_offset;
        let producer = self.by_id.get(&header.producer_id);
        producer.is_some_and(|it| {
            it.marker_offset == header.base_offset || it.batches.iter().any(is_same)
        })
    }

    fn encode(&self) -> Vec<u8> {
        let describe = |(&id, producer): (&i64, &Producer)| {
            stored::Producer::new(
                id,
                producer.last_append_ms,
                producer.marker_offset,
                producer.marker_serial.0,
                producer.next_sequence,
                producer.epoch,
                producer.batches.len() as u8,
            )
        };
        let producers: Vec<_> = self.by_id.iter().map(describe).collect();
        let batches: Vec<_> = self
            .by_id
            .values()
            .flat_map(|producer| &producer.batches)
            .map(RecentBatchT::pack)
            .collect();
        let builder = &mut FlatBufferBuilder::new();
        let fields = PartitionStateArgs {
            producers: Some(builder.create_vector(&producers)),
            batches: Some(builder.create_vector(&batches)),
            transactions: self.transactions.to_stored().map(|it| it.pack(builder)),
        };
        let root = PartitionState::create(builder, &fields);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        let state = verified::<PartitionState>(bytes)?;
        let mut batches = state.batches().iter().map(stored::RecentBatch::unpack);
        let restore = |producer: &stored::Producer| {
            let batches = batches
                .by_ref()
                .take(producer.batch_count().into())
                .collect();
            (
                producer.id(),
                Producer {
                    epoch: producer.epoch(),
                    last_append_ms: producer.last_append_ms(),
                    next_sequence: producer.next_sequence(),
                    marker_serial: Serial(producer.marker_serial()),
                    marker_offset: producer.marker_offset(),
                    batches,
                },
            )
        };
        let transactions = state
            .transactions()
            .map(|it| Transactions::from_stored(it.unpack()));
        Ok(Self {
            by_id: state.producers().iter().map(restore).collect(),
            transactions: transactions.unwrap_or_default(),
            forgotten_ms: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn batch(epoch: i16, base_sequence: i32, records: i32, base_offset: i64) -> BatchHeader {
        BatchHeader {
            base_offset,
            size: 100,
            leader_epoch: 0,
            crc: 0,
            attributes: 0,
            last_offset_delta: records - 1,
            base_timestamp: 5,
            max_timestamp: 5,
            producer_id: 7,
            producer_epoch: epoch,
            base_sequence,
            record_count: records,
        }
    }

    const OUT_OF_ORDER: Admission = Admission::Refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);

    #[test]
    fn a_new_epoch_starts_at_zero_and_fences_the_old_one() {
        let mut producers = Producers::default();
        producers.apply(&batch(0, 0, 3, 0), 0);
        assert_eq!(producers.admit(&batch(1, 3, 1, 0), None), OUT_OF_ORDER);
        assert_eq!(producers.admit(&batch(1, 0, 3, 0), None), Admission::New);
        producers.apply(&batch(1, 0, 1, 3), 0);
        assert_eq!(
            producers.admit(&batch(0, 0, 3, 0), None),
            Admission::Refused(ErrorCode::INVALID_PRODUCER_EPOCH)
        );
    }

    #[test]
    fn an_expired_producer_may_go_on_from_any_sequence() {
        let mut producers = Producers::default();
        producers.apply(&batch(0, 0, 1, 0), 100);
        producers.expire(100);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0), None), OUT_OF_ORDER);
        producers.expire(101);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0), None), Admission::New);
    }

    proptest! {
        #[test]
        fn after_a_truncation_the_first_dropped_batch_is_expected_and_the_rest_are_remembered(
            first in prop_oneof![Just(0), i32::MAX - 100..=i32::MAX],
            sizes in prop::collection::vec(1..50, 1..10),
            dropped in 1..=REMEMBERED_BATCHES,
            into_batch in 0..50i64,
        ) {
            let (mut producers, mut sent) = (Producers::default(), Vec::new());
            let (mut sequence, mut offset) = (first, 0);
            for records in sizes {
                let header = batch(0, sequence, records, offset);
                producers.apply(&header, 1);
                sent.push(header);
                (sequence, offset) = (sequence_after(sequence, records), header.next_offset());
            }
            let whole = producers.clone();
            let remembered = &sent[sent.len().saturating_sub(REMEMBERED_BATCHES)..];
            let (staying, dropped) = remembered.split_at(remembered.len().saturating_sub(dropped));
            producers.truncate(dropped[0].last_offset().min(dropped[0].base_offset + into_batch));
            producers = Producers::decode(&producers.encode()).unwrap();
            for header in staying {
                let duplicate = Admission::Duplicate { base_offset: header.base_offset, max_timestamp: 5 };
                prop_assert_eq!(producers.admit(header, None), duplicate);
                prop_assert!(producers.needs_batch(header));
            }
            for header in &dropped[1..] {
                prop_assert_eq!(producers.admit(header, None), OUT_OF_ORDER);
            }
            for header in dropped {
                prop_assert_eq!(producers.admit(header, None), Admission::New);
                producers.apply(header, 1);
            }
            prop_assert_eq!(producers, whole);
        }

        #[test]
        fn the_last_five_batches_are_recognised_through_wrapping_and_checkpoints(
            first in prop_oneof![Just(0), i32::MAX - 200..=i32::MAX],
            sizes in prop::collection::vec(1..50, 1..20),
        ) {
            let (mut producers, mut sent) = (Producers::default(), Vec::new());
            let (mut sequence, mut offset) = (first, 0);
            for records in sizes {
                let header = batch(0, sequence, records, offset);
                prop_assert_eq!(producers.admit(&header, None), Admission::New);
                producers.apply(&header, 1);
                producers = Producers::decode(&producers.encode()).unwrap();
                sent.push(header);
                (sequence, offset) = (sequence_after(sequence, records), header.next_offset());
                prop_assert_eq!(producers.admit(&batch(0, sequence_after(sequence, 1), 1, 0), None), OUT_OF_ORDER);
                for (age, earlier) in sent.iter().rev().enumerate() {
                    let duplicate = Admission::Duplicate { base_offset: earlier.base_offset, max_timestamp: 5 };
                    prop_assert_eq!(producers.admit(earlier, None), if age < 5 { duplicate } else { OUT_OF_ORDER });
                }
            }
        }
    }
}
