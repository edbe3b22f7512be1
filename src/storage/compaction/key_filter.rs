//! A Bloom filter of keys. If it is given more keys than it has room for, it only lets more others pass.

use crate::compaction::keys::Digest;

pub(super) struct KeyFilter {
    words: Vec<u64>,
}

impl KeyFilter {
    pub fn new(memory_bytes: usize) -> Self {
        Self {
            words: vec![0; (memory_bytes / size_of::<u64>()).max(1)],
        }
    }

    pub fn insert(&mut self, key: Digest) {
        let (index, bits) = self.place(key);
        self.words[index] |= bits;
    }

    /// True for every key that has been inserted.
    pub fn may_contain(&self, key: Digest) -> bool {
        let (index, bits) = self.place(key);
        self.words[index] & bits == bits
    }

    /// A key's three bits share a word, so that a lookup misses the CPU's cache once at most.
    fn place(&self, [word, a, b, c]: Digest) -> (usize, u64) {
        let bits = 1 << (a % 64) | 1 << (b % 64) | 1 << (c % 64);
        (word as usize % self.words.len(), bits)
    }
}
