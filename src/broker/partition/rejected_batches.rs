//! Remembers idempotent batches that got a retriable error, until their producers retry them.
//!
//! The batches that were in flight behind such a batch must get the same error. If one were stored, as an
//! unknown producer's could be, librdkafka would assume that the rejected one was stored too. If one got
//! OUT_OF_ORDER_SEQUENCE_NUMBER, librdkafka would bump its epoch, and so duplicate the unacknowledged batches
//! of its other partitions. Test: `batches_are_held_back_until_the_first_is_sent_again_or_given_up`.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::BatchHeader;

/// At least this many of the latest are remembered, and at most twice as many.
const REMEMBERED: usize = 7000;

#[derive(Default)]
pub struct Refusals {
    /// By a hash of partition and producer. The newer ones come first.
    generations: [FxHashMap<u64, Refused>; 2],
}

struct Refused {
    epoch: i16,
    /// Of the latest batch seen. A batch that does not come after it shows that the client is retrying.
    sequence: i32,
    code: ErrorCode,
}

fn key(partition: impl Hash, header: &BatchHeader) -> u64 {
    FxBuildHasher.hash_one((partition, header.producer_id))
}

impl Refusals {
    /// The error of the rejected batch that this one was sent behind, if any. Call once for every batch.
    pub fn ahead_of(&mut self, partition: impl Hash, header: &BatchHeader) -> Option<ErrorCode> {
        let key = key(partition, header);
        let generation = (self.generations.iter_mut()).find(|it| it.contains_key(&key))?;
        let refused = generation.get_mut(&key)?;
        // Sequences wrap at 2^31.
        let distance = header.base_sequence.wrapping_sub(refused.sequence) & i32::MAX;
        if refused.epoch == header.producer_epoch && (1..1 << 30).contains(&distance) {
            refused.sequence = header.base_sequence;
            return Some(refused.code);
        }
        generation.remove(&key);
        None
    }

    pub fn note(&mut self, partition: impl Hash, header: &BatchHeader, code: ErrorCode) {
        let (key, [newer, older]) = (key(partition, header), &mut self.generations);
        if header.producer_id < 0 || !code.is_retriable() {
            return;
        }
        let refused = Refused {
            epoch: header.producer_epoch,
            sequence: header.base_sequence,
            code,
        };
        older.remove(&key);
        newer.insert(key, refused);
        if newer.len() == REMEMBERED {
            *older = std::mem::take(newer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringlane_protocol::batch::{BatchBuilder, Producer};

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
            let mut refusals = Refusals::default();
            refusals.note("p", &header(0, i32::MAX), CODE);
            for sequence in 0..4 {
                assert_eq!(refusals.ahead_of("q", &header(0, sequence)), None);
                assert_eq!(refusals.ahead_of("p", &header(0, sequence)), Some(CODE));
                refusals.note("p", &header(0, sequence), CODE);
            }
            assert_eq!(refusals.ahead_of("p", &end), None);
            assert_eq!(refusals.ahead_of("p", &header(0, 5)), None);
        }
    }

    #[test]
    fn a_batch_that_another_node_took_holds_nothing_back_for_ever() {
        let mut refusals = Refusals::default();
        refusals.note("p", &header(0, 0), CODE);
        let held = (0..100).take_while(|_| refusals.ahead_of("p", &header(0, 9)).is_some());
        assert_eq!(held.count(), 1);
    }

    #[test]
    fn a_refusal_holds_however_long_ago_an_earlier_one_was() {
        for stored in 1..100 {
            let mut refusals = Refusals::default();
            refusals.note("p", &header(0, 0), ErrorCode::NOT_ENOUGH_REPLICAS);
            (0..REMEMBERED * (stored as usize % 2))
                .for_each(|other| refusals.note(other, &header(0, 0), CODE));
            for sequence in 1..=stored {
                refusals.ahead_of("p", &header(0, sequence));
            }
            refusals.note("p", &header(0, stored), CODE);
            for sequence in stored + 1..stored + 40 {
                assert_eq!(refusals.ahead_of("p", &header(0, sequence)), Some(CODE));
            }
            assert_eq!(refusals.ahead_of("p", &header(0, stored)), None);
            assert_eq!(refusals.ahead_of("p", &header(0, stored + 1)), None);
        }
    }

    #[test]
    fn only_the_oldest_are_forgotten() {
        let mut refusals = Refusals::default();
        (0..3 * REMEMBERED).for_each(|partition| refusals.note(partition, &header(0, 0), CODE));
        for partition in 0..3 * REMEMBERED {
            let is_held = refusals.ahead_of(partition, &header(0, 1)).is_some();
            assert_eq!(is_held, partition >= 2 * REMEMBERED);
        }
    }
}
