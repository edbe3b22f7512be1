//! The producers that a partition knows, and whether a batch or a marker of theirs is new.
//!
//! The table follows from the log's batches alone, so recovery and followers arrive at the same one.

mod table;
mod transactions;

use flatbuffers::FlatBufferBuilder;

use crate::{Aborts, Derived};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchHeader, Marker, Serial, sequence_after};
use ringlane_schema::partition::{
    self as stored, PartitionState, PartitionStateArgs, RecentBatchT,
};
use ringlane_schema::{ClusterVersion, verified};
use table::{ANY_SEQUENCE, Producer, ProducerTable, REMEMBERED_BATCHES};
use transactions::Transactions;

/// The memory of one aborted transaction, with the room that its list keeps for growth.
const ABORT_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProducerState {
    by_id: ProducerTable,
    transactions: Transactions,
    /// No producer that has been forgotten wrote after this time.
    forgotten_ms: i64,
    /// The first release expires producers by a time of their own, so format 1 gives them all this.
    last_append_ms: i64,
}

/// A coordinator's word that the partition belongs to a producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verification {
    pub serial: Serial,
    /// By this broker's clock, before the coordinator was asked.
    pub asked_ms: i64,
    /// The producer has a new epoch for each transaction (KIP-890), so its sequence starts at 0.
    pub is_new_epoch: bool,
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
    Unverified,
    Refused(ErrorCode),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSummary {
    pub id: i64,
    pub epoch: i16,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    pub marker_serial: Serial,
    /// Where its open transaction begins.
    pub open_since: Option<i64>,
}

impl ProducerState {
    pub fn transactions(&self) -> &Transactions {
        &self.transactions
    }

    /// Whether the producer's batches can go on without a word from its coordinator.
    pub fn is_in_transaction(&self, producer_id: i64, epoch: i16) -> bool {
        (self.transactions.open_of(producer_id)).is_some_and(|(open_epoch, _)| open_epoch == epoch)
    }

    /// A batch may open a transaction only if that has not ended here, or it would never end.
    fn is_verified(&self, header: &BatchHeader, verification: Option<Verification>) -> bool {
        let id = header.producer_id;
        let is_current = |verification: Verification| match self.by_id.get(id) {
            Some(producer) => verification.serial.is_after(producer.marker_serial),
            None => self.forgotten_ms < verification.asked_ms,
        };
        match self.transactions.open_of(id) {
            Some((epoch, _)) => {
                epoch == header.producer_epoch && verification.is_none_or(is_current)
            }
            None => verification.is_some_and(is_current),
        }
    }

    pub fn admit(&self, header: &BatchHeader, verification: Option<Verification>) -> Admission {
        let producer = self.producer_of(header);
        let producer = producer.as_ref();
        if producer.is_some_and(|producer| header.producer_epoch < producer.epoch) {
            return Admission::Refused(ErrorCode::INVALID_PRODUCER_EPOCH);
        } else if header.is_transactional() && !self.is_verified(header, verification) {
            return Admission::Unverified;
        } else if !header.is_transactional()
            && self.transactions.open_of(header.producer_id).is_some()
        {
            return Admission::Refused(ErrorCode::INVALID_TXN_STATE);
        }
        let must_be_first = verification.is_some_and(|verification| verification.is_new_epoch);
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

    fn producer_of(&self, header: &BatchHeader) -> Option<Producer> {
        (header.producer_id >= 0).then(|| self.by_id.get(header.producer_id))?
    }

    /// Whether the batch would add a producer.
    pub fn is_of_new_producer(&self, header: &BatchHeader) -> bool {
        header.producer_id >= 0 && self.by_id.get(header.producer_id).is_none()
    }

    /// Whether [`Self::admit`] takes only one sequence from the batch's producer.
    pub fn knows_sequence(&self, header: &BatchHeader) -> bool {
        (self.by_id.get(header.producer_id)).is_some_and(|it| it.next_sequence != ANY_SEQUENCE)
    }

    /// The epoch of the producer, and the serial of its latest marker.
    pub fn last_marked(&self, producer_id: i64) -> Option<(i16, Serial)> {
        let producer = self.by_id.get(producer_id)?;
        Some((producer.epoch, producer.marker_serial))
    }

    /// The records before `high_watermark` are committed.
    pub fn settle(&mut self, high_watermark: i64) {
        self.transactions.settle(high_watermark);
    }

    pub fn count(&self) -> usize {
        self.by_id.count()
    }

    pub fn producer_bytes(&self) -> usize {
        self.by_id.memory_bytes()
    }

    pub fn abort_bytes(&self) -> usize {
        self.transactions.aborted_count() * ABORT_BYTES
    }

    pub fn forget_older_aborts(&mut self) {
        self.transactions.forget_older_aborts();
    }

    /// The `most` with the highest ids, and any other that has a transaction open.
    pub fn summaries(&self, most: usize) -> impl Iterator<Item = ProducerSummary> {
        let left_out = self.count().saturating_sub(most);
        let all = self.by_id.iter().enumerate();
        let chosen = all.filter(move |(place, (id, _))| {
            *place >= left_out || self.transactions.open_of(*id).is_some()
        });
        chosen.map(|(_, (id, producer))| ProducerSummary {
            id,
            epoch: producer.epoch,
            last_sequence: producer.last_sequence(),
            last_timestamp: producer
                .batches
                .last()
                .map_or(-1, |last| last.max_timestamp),
            marker_serial: producer.marker_serial,
            open_since: self.transactions.open_of(id).map(|(_, offset)| offset),
        })
    }

    /// Forgets the producers whose last write is before `cutoff_offset`, and so was made by `cutoff_ms`,
    /// unless a transaction of theirs is open or could open again. Returns their number.
    pub fn expire(&mut self, cutoff_offset: i64, cutoff_ms: i64) -> usize {
        let before = self.count();
        self.by_id.edit(0..=cutoff_offset - 1, |id, producer| {
            self.transactions.is_unsettled(producer.marker_offset)
                || self.transactions.open_of(id).is_some()
        });
        if self.count() < before {
            self.forgotten_ms = self.forgotten_ms.max(cutoff_ms);
        }
        before - self.count()
    }

    /// For [`Derived::inherit`], on a follower that copies the log from `start_offset` on.
    pub fn packed_before(&self, start_offset: i64) -> Vec<u8> {
        let mut earlier = self.by_id.clone();
        earlier.edit(start_offset..=i64::MAX, |_, producer| {
            producer.truncate(start_offset);
            producer.last_offset = start_offset - 1;
            if producer.marker_offset >= start_offset {
                (producer.marker_serial, producer.marker_offset) = (Serial::NONE, -1);
            }
            !producer.batches.is_empty()
        });
        earlier.to_bytes()
    }

    fn to_format_1(&self) -> (Vec<stored::Producer>, Vec<stored::RecentBatch>) {
        let (mut producers, mut batches) = (Vec::new(), Vec::new());
        for (id, producer) in self.by_id.iter() {
            producers.push(stored::Producer::new(
                id,
                self.last_append_ms,
                producer.marker_offset,
                producer.marker_serial.0,
                producer.next_sequence,
                producer.epoch,
                producer.batches.len() as u8,
            ));
            batches.extend(producer.batches.iter().map(RecentBatchT::pack));
        }
        (producers, batches)
    }

    fn add_from_format_1(&mut self, state: PartitionState) {
        let mut all_batches = state.batches().iter().map(stored::RecentBatch::unpack);
        for stored in state.producers() {
            let mut batches: Vec<_> = all_batches
                .by_ref()
                .take(stored.batch_count().into())
                .collect();
            batches.truncate(REMEMBERED_BATCHES);
            let last_batch_end = (batches.last()).map_or(0, |it| {
                it.base_offset.saturating_add(it.last_offset_delta.into())
            });
            let producer = Producer {
                epoch: stored.epoch(),
                next_sequence: stored.next_sequence(),
                marker_serial: Serial(stored.marker_serial()),
                marker_offset: stored.marker_offset(),
                last_offset: last_batch_end.max(stored.marker_offset()),
                batches,
            };
            self.by_id.put(stored.id(), &producer);
            self.last_append_ms = self.last_append_ms.max(stored.last_append_ms());
        }
    }
}

impl Derived for ProducerState {
    fn apply(&mut self, header: &BatchHeader, now_ms: i64) {
        if header.producer_id < 0 {
            return;
        }
        self.transactions.note_batch(header);
        let fresh = || Producer::new(header.producer_epoch);
        let mut producer = self.by_id.get(header.producer_id).unwrap_or_else(fresh);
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
        (producer.epoch, producer.last_offset) = (header.producer_epoch, header.last_offset());
        producer.next_sequence = sequence_after(producer.last_sequence(), 1);
        self.by_id.put(header.producer_id, &producer);
        self.last_append_ms = self.last_append_ms.max(now_ms);
    }

    fn apply_marker(&mut self, marker: Marker, offset: i64, now_ms: i64) {
        self.transactions.note_marker(marker, offset);
        let fresh = || Producer::new(marker.producer_epoch);
        let mut producer = self.by_id.get(marker.producer_id).unwrap_or_else(fresh);
        if marker.producer_epoch > producer.epoch {
            (producer.epoch, producer.next_sequence) = (marker.producer_epoch, 0);
            producer.batches.clear();
        }
        (producer.marker_serial, producer.marker_offset) = (marker.serial, offset);
        producer.last_offset = offset;
        self.by_id.put(marker.producer_id, &producer);
        self.last_append_ms = self.last_append_ms.max(now_ms);
    }

    fn inherit(&mut self, bytes: &[u8]) -> Result<bool, String> {
        let table =
            ProducerTable::from_bytes(bytes).ok_or("its leader's producers cannot be read")?;
        let is_new = table != self.by_id;
        self.by_id = table;
        Ok(is_new)
    }

    fn forget_aborts_before(&mut self, end_offset: i64) {
        self.transactions.forget_aborts_before(end_offset);
    }

    fn trim(&mut self, start_offset: i64) {
        self.transactions.trim(start_offset);
    }

    fn aborts_from(&self, offset: i64) -> Option<Aborts> {
        self.transactions.aborts_from(offset)
    }

    fn truncate(&mut self, end_offset: i64) {
        for (id, serial) in self.transactions.truncate(end_offset) {
            if let Some(mut producer) = self.by_id.get(id) {
                (producer.marker_serial, producer.marker_offset) = (serial.previous(), -1);
                self.by_id.put(id, &producer);
            }
        }
        // A last offset that is cut off stays, since it can only delay the producer's expiry.
        self.by_id.edit(end_offset..=i64::MAX, |_, producer| {
            producer.truncate(end_offset);
            true
        });
    }

    /// A follower that copies a compacted log must recognise the same retries as its leader.
    fn needs_batch(&self, header: &BatchHeader) -> bool {
        let is_same = |batch: &RecentBatchT| batch.base_offset == header.base_offset;
        self.producer_of(header).is_some_and(|it| {
            it.marker_offset == header.base_offset || it.batches.iter().any(is_same)
        })
    }

    fn encode(&self, format: ClusterVersion) -> Vec<u8> {
        let ((producers, batches), packed) = match format >= ClusterVersion::V2 {
            true => (Default::default(), Some(self.by_id.to_bytes())),
            false => (self.to_format_1(), None),
        };
        let builder = &mut FlatBufferBuilder::new();
        let fields = PartitionStateArgs {
            producers: Some(builder.create_vector(&producers)),
            batches: Some(builder.create_vector(&batches)),
            transactions: self.transactions.to_stored().map(|it| it.pack(builder)),
            packed_producers: packed.map(|it| builder.create_vector(&it)),
        };
        let root = PartitionState::create(builder, &fields);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        let state = verified::<PartitionState>(bytes)?;
        let packed = state.packed_producers().map_or(&[][..], |it| it.bytes());
        let transactions = state
            .transactions()
            .map(|it| Transactions::from_stored(it.unpack()));
        let mut producers = Self {
            by_id: ProducerTable::from_bytes(packed).ok_or("its producers cannot be read")?,
            transactions: transactions.unwrap_or_default(),
            ..Self::default()
        };
        producers.add_from_format_1(state);
        Ok(producers)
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
        let mut producers = ProducerState::default();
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
        let mut producers = ProducerState::default();
        producers.apply(&batch(0, 0, 2, 99), 0);
        assert_eq!(producers.expire(100, 0), 0);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0), None), OUT_OF_ORDER);
        assert_eq!(producers.expire(101, 0), 1);
        assert_eq!(producers.admit(&batch(0, 9, 1, 0), None), Admission::New);
    }

    proptest! {
        #[test]
        fn after_a_truncation_the_first_dropped_batch_is_expected_and_the_rest_are_remembered(
            first in prop_oneof![Just(0), i32::MAX - 100..=i32::MAX],
            sizes in prop::collection::vec(1..50, 1..10),
            dropped in 1..=REMEMBERED_BATCHES,
            into_batch in 0..50i64,
            format in prop_oneof![Just(ClusterVersion::V1), Just(ClusterVersion::V2)],
        ) {
            let (mut producers, mut sent) = (ProducerState::default(), Vec::new());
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
            producers = ProducerState::decode(&producers.encode(format)).unwrap();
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
            format in prop_oneof![Just(ClusterVersion::V1), Just(ClusterVersion::V2)],
        ) {
            let (mut producers, mut sent) = (ProducerState::default(), Vec::new());
            let (mut sequence, mut offset) = (first, 0);
            for records in sizes {
                let header = batch(0, sequence, records, offset);
                prop_assert_eq!(producers.admit(&header, None), Admission::New);
                producers.apply(&header, 1);
                producers = ProducerState::decode(&producers.encode(format)).unwrap();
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
