//! The value of a bench record: a stamp that identifies it, then filler that never changes.

pub const STAMP_BYTES: usize = 16;
/// Of the prefix with which serializers name a schema.
pub const SCHEMA_PREFIX_BYTES: usize = 5;
const FIELD_BITS: u32 = 48;
const FIELD_MASK: u64 = (1 << FIELD_BITS) - 1;
/// Every run has the same filler, so that one can check what another wrote.
const FILLER_SEED: u64 = 0x72696e676c616e65;
/// The number of every record of the warm-up.
const UNCOUNTED: u64 = FIELD_MASK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The record's number, counted from 0 over all producers. `None` in the warm-up.
    pub number: Option<u64>,
    /// When the record was due, since the start of the run.
    pub due_us: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DecodedValue {
    Ours(Stamp),
    /// Intact, and written by the run with this id.
    Earlier(u32, Stamp),
    /// Written by something else that uses the topic.
    Foreign,
    Altered,
}

#[derive(Clone)]
pub struct Payload {
    run_id: u32,
    value: Vec<u8>,
    /// The length of what precedes the stamp.
    prefix: usize,
}

impl Payload {
    pub fn new(size: usize, schema_id: Option<u32>) -> Self {
        let mut value = vec![0; size];
        fastrand::Rng::with_seed(FILLER_SEED).fill(&mut value);
        let prefix = schema_id.map_or(Vec::new(), |id| [&[0][..], &id.to_be_bytes()].concat());
        value[..prefix.len()].copy_from_slice(&prefix);
        Self {
            run_id: fastrand::u32(..),
            value,
            prefix: prefix.len(),
        }
    }

    pub fn stamped(&mut self, stamp: Stamp) -> &[u8] {
        let bits = u128::from(self.run_id) << (2 * FIELD_BITS)
            | u128::from(stamp.number.unwrap_or(UNCOUNTED)) << FIELD_BITS
            | u128::from(stamp.due_us & FIELD_MASK);
        self.value[self.prefix..][..STAMP_BYTES].copy_from_slice(&bits.to_be_bytes());
        &self.value
    }

    pub fn read(&self, value: &[u8]) -> DecodedValue {
        let Some((stamp, filler)) = value.get(self.prefix..).and_then(<[u8]>::split_first_chunk)
        else {
            return DecodedValue::Foreign;
        };
        let bits = u128::from_be_bytes(*stamp);
        let run_id = (bits >> (2 * FIELD_BITS)) as u32;
        let number = (bits >> FIELD_BITS) as u64 & FIELD_MASK;
        let stamp = Stamp {
            number: (number != UNCOUNTED).then_some(number),
            due_us: bits as u64 & FIELD_MASK,
        };
        match (
            run_id == self.run_id,
            filler == &self.value[self.prefix + STAMP_BYTES..],
        ) {
            (true, true) => DecodedValue::Ours(stamp),
            (true, false) => DecodedValue::Altered,
            (false, true) => DecodedValue::Earlier(run_id, stamp),
            (false, false) => DecodedValue::Foreign,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_foreign_and_altered_values_are_told_apart() {
        let mut payload = Payload::new(100, None);
        for number in [None, Some(0), Some(UNCOUNTED - 1)] {
            let stamp = Stamp {
                number,
                due_us: 123_456_789_012,
            };
            let mut value = payload.stamped(stamp).to_vec();
            assert_eq!(payload.read(&value), DecodedValue::Ours(stamp));
            assert_eq!(
                Payload::new(100, None).read(&value),
                DecodedValue::Earlier(payload.run_id, stamp)
            );
            assert_eq!(payload.read(&value[..99]), DecodedValue::Altered);
            value[50] ^= 1;
            assert_eq!(payload.read(&value), DecodedValue::Altered);
            value[0] ^= 1;
            assert_eq!(payload.read(&value), DecodedValue::Foreign);
        }
        assert_eq!(payload.read(b"hello"), DecodedValue::Foreign);
    }
}
