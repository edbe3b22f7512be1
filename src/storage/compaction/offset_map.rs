//! The log cleaner's offset map: the latest offset of each key in a range of a log, in a table of limited size.

use ringlane_protocol::Offset;
use rustc_hash::FxHashMap;

use crate::compaction::keys::Digest;

/// An entry and its control byte.
const SLOT_BYTES: usize = size_of::<(Digest, u32)>() + 1;
const FEWEST_SLOTS: usize = 8;
/// The table grows by this factor, so the old table beside the largest adds little to the memory.
const GROWTH: usize = 8;

pub(super) struct OffsetMap {
    base_offset: Offset,
    most_slots: usize,
    /// Offsets count from `base_offset`.
    latest: FxHashMap<Digest, u32>,
}

/// A table has a power of two of slots, and holds keys in seven of eight.
fn capacity_of(slots: usize) -> usize {
    slots / 8 * 7
}

impl OffsetMap {
    pub fn new(base_offset: Offset, memory_bytes: usize) -> Self {
        let slots = memory_bytes.saturating_sub(SLOT_BYTES) / SLOT_BYTES * GROWTH / (GROWTH + 1);
        Self {
            base_offset,
            most_slots: 1 << slots.max(FEWEST_SLOTS).ilog2(),
            latest: FxHashMap::default(),
        }
    }

    /// False if there is no room.
    pub fn try_insert(&mut self, key: Digest, offset: Offset) -> bool {
        let Ok(relative) = u32::try_from(offset - self.base_offset) else {
            return false;
        };
        // A full table would double on any insertion, even of a key that it has.
        if self.latest.len() == self.latest.capacity() {
            if let Some(latest) = self.latest.get_mut(&key) {
                *latest = relative;
                return true;
            }
            let keys = self.latest.len();
            let sizes = std::iter::successors(Some(self.most_slots), |it| Some(it / GROWTH));
            let Some(capacity) = sizes.map(capacity_of).take_while(|&it| it > keys).last() else {
                return false;
            };
            self.latest.reserve(capacity - keys);
        }
        self.latest.insert(key, relative);
        true
    }

    pub fn has_later(&self, key: Digest, offset: Offset) -> bool {
        let latest = self.latest.get(&key);
        latest.is_some_and(|&relative| self.base_offset + i64::from(relative) > offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: i64) -> Digest {
        [number as u32, 0, 0, 0]
    }

    #[test]
    fn a_full_map_is_within_its_memory_and_still_takes_keys_that_it_has() {
        for memory_bytes in [1_000, 21 << 10, (189 << 7) + 21, (21 << 11) - 1] {
            let allocated = allocation_counter::measure(|| {
                let mut map = OffsetMap::new(Offset::ZERO, memory_bytes);
                let fits = |&offset: &i64| map.try_insert(key(offset), Offset(offset));
                let count = (0..).take_while(fits).count();
                assert!(count > memory_bytes / 50);
                assert!(map.try_insert(key(0), Offset(1 << 20)));
                assert!(!map.try_insert(key(0), Offset(1 << 32)));
                assert!(map.has_later(key(0), Offset::ZERO));
                assert!(!map.has_later(key(1), Offset(1)));
            });
            // The table ends in one more group of control bytes.
            assert!(allocated.bytes_max <= memory_bytes as u64 + 16);
        }
    }

    #[test]
    fn few_keys_take_little_of_a_large_memory() {
        let allocated = allocation_counter::measure(|| {
            let mut map = OffsetMap::new(Offset::ZERO, 64 << 20);
            assert!((0..100_000).all(|it| map.try_insert(key(it % 100), Offset(it))));
        });
        assert!(allocated.bytes_max < 32 << 10);
    }
}
