//! Remembers idempotent batches that got a retriable error, until their producers retry them.
//!
//! The batches that were in flight behind such a batch must get the same error. If one were stored, as an
//! unknown producer's could be, librdkafka would assume that the rejected one was stored too. If one got
//! OUT_OF_ORDER_SEQUENCE_NUMBER, librdkafka would bump its epoch, and so duplicate the unacknowledged batches
//! of its other partitions. Test: `batches_are_held_back_until_the_first_is_sent_again_or_given_up`.

use std::hash::{BuildHasher, Hash};

use ringlane_protocol::batch::BatchHeader;
use ringlane_protocol::{ErrorCode, ProducerEpoch};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// At least this many of the latest are remembered, and at most twice as many.
const REMEMBERED: usize = 7000;

#[derive(Default)]
pub struct RejectedBatches {
    /// By a hash of partition and producer. The newer ones come first.
    generations: [FxHashMap<u64, Rejected>; 2],
}

struct Rejected {
    epoch: ProducerEpoch,
    /// Of the latest batch seen. A batch that does not come after it shows that the client is retrying.
    sequence: i32,
    code: ErrorCode,
}

fn key(partition: impl Hash, header: &BatchHeader) -> u64 {
    FxBuildHasher.hash_one((partition, header.producer_id()))
}

impl RejectedBatches {
    /// The error of the rejected batch that this one was sent behind, if any. Call once for every batch.
    pub fn earlier_error(
        &mut self,
        partition: impl Hash,
        header: &BatchHeader,
    ) -> Option<ErrorCode> {
        let key = key(partition, header);
        let generation = (self.generations.iter_mut()).find(|it| it.contains_key(&key))?;
        let rejected = generation.get_mut(&key)?;
        // Sequences wrap at 2^31.
        let distance = header.base_sequence.wrapping_sub(rejected.sequence) & i32::MAX;
        if rejected.epoch == header.producer_epoch() && (1..1 << 30).contains(&distance) {
            rejected.sequence = header.base_sequence;
            return Some(rejected.code);
        }
        generation.remove(&key);
        None
    }

    pub fn note(&mut self, partition: impl Hash, header: &BatchHeader, code: ErrorCode) {
        let (key, [newer, older]) = (key(partition, header), &mut self.generations);
        if !header.has_producer_id() || !code.is_retriable() {
            return;
        }
        let rejected = Rejected {
            epoch: header.producer_epoch(),
            sequence: header.base_sequence,
            code,
        };
        older.remove(&key);
        newer.insert(key, rejected);
        if newer.len() == REMEMBERED {
            *older = std::mem::take(newer);
        }
    }
}

#[cfg(test)]
mod tests {
    use ringlane_protocol::batch::{BatchBuilder, Producer};

    use super::*;

    const CODE: ErrorCode = ErrorCode::NOT_LEADER_OR_FOLLOWER;

    fn header(epoch: i16, base_sequence: i32) -> BatchHeader {
        let producer = Producer {
            id: 1,
            epoch,
            base_sequence,
            transactional: false,
        };
        BatchHeader::parse(&BatchBuilder::default().finish(producer)).unwrap()
    }

    #[test]
    fn batches_are_held_back_until_the_first_is_sent_again_or_given_up() {
        for end in [header(0, i32::MAX), header(0, i32::MAX - 1), header(1, 0)] {
            let mut batches = RejectedBatches::default();
            batches.note("p", &header(0, i32::MAX), CODE);
            for sequence in 0..4 {
                assert_eq!(batches.earlier_error("q", &header(0, sequence)), None);
                assert_eq!(batches.earlier_error("p", &header(0, sequence)), Some(CODE));
                batches.note("p", &header(0, sequence), CODE);
            }
            assert_eq!(batches.earlier_error("p", &end), None);
            assert_eq!(batches.earlier_error("p", &header(0, 5)), None);
        }
    }

    #[test]
    fn a_batch_that_another_node_took_holds_nothing_back_for_ever() {
        let mut batches = RejectedBatches::default();
        batches.note("p", &header(0, 0), CODE);
        let held = (0..100).take_while(|_| batches.earlier_error("p", &header(0, 9)).is_some());
        assert_eq!(held.count(), 1);
    }

    #[test]
    fn a_refusal_holds_however_long_ago_an_earlier_one_was() {
        for stored in 1..100 {
            let mut batches = RejectedBatches::default();
            batches.note("p", &header(0, 0), ErrorCode::NOT_ENOUGH_REPLICAS);
            (0..REMEMBERED * (stored as usize % 2))
                .for_each(|other| batches.note(other, &header(0, 0), CODE));
            for sequence in 1..=stored {
                batches.earlier_error("p", &header(0, sequence));
            }
            batches.note("p", &header(0, stored), CODE);
            for sequence in stored + 1..stored + 40 {
                assert_eq!(batches.earlier_error("p", &header(0, sequence)), Some(CODE));
            }
            assert_eq!(batches.earlier_error("p", &header(0, stored)), None);
            assert_eq!(batches.earlier_error("p", &header(0, stored + 1)), None);
        }
    }

    #[test]
    fn only_the_oldest_are_forgotten() {
        let mut batches = RejectedBatches::default();
        (0..3 * REMEMBERED).for_each(|partition| batches.note(partition, &header(0, 0), CODE));
        for partition in 0..3 * REMEMBERED {
            let is_held = batches.earlier_error(partition, &header(0, 1)).is_some();
            assert_eq!(is_held, partition >= 2 * REMEMBERED);
        }
    }
}
