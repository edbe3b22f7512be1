//! The log cleaner's offset map: the latest offset of each key in a range of a log, in a table that never grows.
//!
//! Keys are held as 128 bits of SipHash under a random secret, so nobody can make two collide. By chance, a billion
//! keys hold a collision less than once in 10²⁰ passes.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use ringlane_protocol::Offset;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Four 32-bit words, because wider words would pad each entry from 20 bytes to 24.
type Digest = [u32; 4];

/// An entry and its control byte.
const SLOT_BYTES: usize = size_of::<(Digest, u32)>() + 1;
const FEWEST_SLOTS: usize = 8;

pub(super) struct OffsetMap {
    secret: RandomState,
    base_offset: Offset,
    most_keys: usize,
    /// Offsets count from `base_offset`.
    latest: FxHashMap<Digest, u32>,
}

impl OffsetMap {
    pub fn new(offsets: Range<Offset>, memory_bytes: usize) -> Self {
        // The table has a power of two of slots. It grows on any insertion once seven in eight are used.
        let slots: usize = 1 << (memory_bytes / SLOT_BYTES).max(FEWEST_SLOTS).ilog2();
        let most_keys = (slots / 8 * 7 - 1).min((offsets.end - offsets.start) as usize);
        Self {
            secret: RandomState::new(),
            base_offset: offsets.start,
            most_keys,
            latest: FxHashMap::with_capacity_and_hasher(most_keys + 1, FxBuildHasher),
        }
    }

    /// False if there is no room.
    pub fn try_insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let Ok(relative) = u32::try_from(offset - self.base_offset) else {
            return false;
        };
        let digest = self.digest(key);
        let fits = self.latest.len() < self.most_keys || self.latest.contains_key(&digest);
        if fits {
            self.latest.insert(digest, relative);
        }
        fits
    }

    pub fn has_later(&self, key: &[u8], offset: Offset) -> bool {
        let latest = self.latest.get(&self.digest(key));
        latest.is_some_and(|&relative| self.base_offset + i64::from(relative) > offset)
    }

    fn digest(&self, key: &[u8]) -> Digest {
        let (one, other) = (
            self.secret.hash_one((0u8, key)),
            self.secret.hash_one((1u8, key)),
        );
        [
            one as u32,
            (one >> 32) as u32,
            other as u32,
            (other >> 32) as u32,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_is_within_its_memory_and_still_takes_keys_that_it_has() {
        for memory_bytes in [1_000, 21 << 10, (21 << 11) - 1] {
            let allocated = allocation_counter::measure(|| {
                let mut map = OffsetMap::new(Offset::ZERO..Offset::MAX, memory_bytes);
                let fits = |&offset: &i64| map.try_insert(&offset.to_le_bytes(), Offset(offset));
                let count = (0..).take_while(fits).count();
                assert!(count > memory_bytes / 50);
                assert!(map.try_insert(&0i64.to_le_bytes(), Offset(1 << 20)));
                assert!(!map.try_insert(&0i64.to_le_bytes(), Offset(1 << 32)));
                assert!(map.has_later(&0i64.to_le_bytes(), Offset::ZERO));
                assert!(!map.has_later(&1i64.to_le_bytes(), Offset(1)));
            });
            // The table ends in one more group of control bytes.
            assert!(allocated.bytes_max <= memory_bytes as u64 + 16);
        }
    }
}
