//! The idempotent producers that a partition knows, and whether a batch of theirs is new.
//!
//! The table follows from the log's batches alone, so recovery and followers arrive at the same one.

use flatbuffers::FlatBufferBuilder;
use rustc_hash::FxHashMap;

use crate::protocol::ErrorCode;
use crate::protocol::batch::{BatchHeader, sequence_after};
use crate::schema::partition::{self as stored, PartitionState, PartitionStateArgs, RecentBatchT};
use crate::storage::Derived;

/// A client has at most this many batches of a partition in flight, so it can retry no older one.
const REMEMBERED_BATCHES: usize = 5;
/// The memory that one producer of one partition takes, at most.
pub const PRODUCER_BYTES: usize = 320;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers(FxHashMap<i64, Producer>);

#[derive(Clone, Debug, PartialEq)]
struct Producer {
    epoch: i16,
    last_append_ms: i64,
    next_sequence: i32,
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
}

impl Producer {
    fn last_sequence(&self) -> i32 {
        self.batches.last().map_or(self.next_sequence - 1, |last| {
            sequence_after(last.base_sequence, last.last_offset_delta)
        })
    }
}

impl Producers {
    pub fn admit(&self, header: &BatchHeader) -> Admission {
        // A producer that is unknown may only have expired, so it can start anywhere.
        let Some(producer) = self.0.get(&header.producer_id) else {
            return Admission::New;
        };
        if header.producer_epoch < producer.epoch {
            return Admission::Refused(ErrorCode::INVALID_PRODUCER_EPOCH);
        }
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

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn summaries(&self) -> impl Iterator<Item = ProducerSummary> {
        self.0.iter().map(|(&id, producer)| ProducerSummary {
            id,
            epoch: producer.epoch,
            last_sequence: producer.last_sequence(),
            last_timestamp: producer
                .batches
                .last()
                .map_or(-1, |last| last.max_timestamp),
            last_append_ms: producer.last_append_ms,
        })
    }

    /// Forgets the producers that have not written since before `cutoff_ms`.
    pub fn expire(&mut self, cutoff_ms: i64) {
        self.0
            .retain(|_, producer| producer.last_append_ms >= cutoff_ms);
        self.0.shrink_to(2 * self.0.len());
    }
}

impl Derived for Producers {
    fn apply(&mut self, header: &BatchHeader, now_ms: i64) {
        if header.producer_id < 0 {
            return;
        }
        let fresh = || Producer {
            epoch: header.producer_epoch,
            last_append_ms: now_ms,
            next_sequence: 0,
            batches: Vec::with_capacity(REMEMBERED_BATCHES),
        };
        let producer = self.0.entry(header.producer_id).or_insert_with(fresh);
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
        producer.batches.push(RecentBatchT {
            base_offset,
            max_timestamp,
            base_sequence,
            last_offset_delta,
        });
        (producer.epoch, producer.last_append_ms) = (header.producer_epoch, now_ms);
        producer.next_sequence = sequence_after(producer.last_sequence(), 1);
    }

    fn truncate(&mut self, end_offset: i64) {
        let stays = |batch: &RecentBatchT| {
            batch.base_offset + i64::from(batch.last_offset_delta) < end_offset
        };
        for producer in self.0.values_mut() {
            let staying = producer.batches.partition_point(stays);
            if let Some(first) = producer.batches.drain(staying..).next() {
                producer.next_sequence = first.base_sequence.max(0);
            }
        }
    }

    /// A follower that copies a compacted log must recognise the same retries as its leader.
    fn needs_batch(&self, header: &BatchHeader) -> bool {
        let is_same = |batch: &RecentBatchT| batch.base_offset == header.base_offset;
        let producer = self.0.get(&header.producer_id);
        producer.is_some_and(|producer| producer.batches.iter().any(is_same))
    }

    fn encode(&self) -> Vec<u8> {
        let describe = |(&id, producer): (&i64, &Producer)| {
            stored::Producer::new(
                id,
                producer.last_append_ms,
                producer.next_sequence,
                producer.epoch,
                producer.batches.len() as u8,
            )
        };
        let producers: Vec<_> = self.0.iter().map(describe).collect();
        let batches: Vec<_> = self
            .0
            .values()
            .flat_map(|producer| &producer.batches)
            .map(RecentBatchT::pack)
            .collect();
        let builder = &mut FlatBufferBuilder::new();
        let fields = PartitionStateArgs {
            producers: Some(builder.create_vector(&producers)),
            batches: Some(builder.create_vector(&batches)),
        };
        let root = PartitionState::create(builder, &fields);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        let state =
            flatbuffers::root::<PartitionState>(bytes).map_err(|error| error.to_string())?;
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
                    batches,
                },
            )
        };
        Ok(Self(state.producers().iter().map(restore).collect()))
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
        assert_eq!(producers.admit(&batch(1, 3, 1, 0)), OUT_OF_ORDER);
        assert_eq!(producers.admit(&batch(1, 0, 3, 0)), Admission::New);
        producers.apply(&batch(1, 0, 1, 3), 0);
        assert_eq!(
            producers.admit(&batch(0, 0, 3, 0)),
            Admission::Refused(ErrorCode::INVALID_PRODUCER_EPOCH)
        );
    }

    #[test]
    fn an_expired_producer_may_go_on_from_any_sequence() {
        let mut producers = Producers::default();
        producers.apply(&batch(0, 0, 1, 0), 100);
        producers.expire(100);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0)), OUT_OF_ORDER);
        producers.expire(101);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0)), Admission::New);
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
                prop_assert_eq!(producers.admit(header), duplicate);
                prop_assert!(producers.needs_batch(header));
            }
            for header in &dropped[1..] {
                prop_assert_eq!(producers.admit(header), OUT_OF_ORDER);
            }
            for header in dropped {
                prop_assert_eq!(producers.admit(header), Admission::New);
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
                prop_assert_eq!(producers.admit(&header), Admission::New);
                producers.apply(&header, 1);
                producers = Producers::decode(&producers.encode()).unwrap();
                sent.push(header);
                (sequence, offset) = (sequence_after(sequence, records), header.next_offset());
                prop_assert_eq!(producers.admit(&batch(0, sequence_after(sequence, 1), 1, 0)), OUT_OF_ORDER);
                for (age, earlier) in sent.iter().rev().enumerate() {
                    let duplicate = Admission::Duplicate { base_offset: earlier.base_offset, max_timestamp: 5 };
                    prop_assert_eq!(producers.admit(earlier), if age < 5 { duplicate } else { OUT_OF_ORDER });
                }
            }
        }
    }
}
