//! Which records have arrived.

use std::collections::VecDeque;

/// A set of record numbers, which takes one bit for each after the first that is missing.
#[derive(Default)]
pub struct Seen {
    full_words: u64,
    words: VecDeque<u64>,
}

impl Seen {
    /// Returns whether `number` is new.
    pub fn insert(&mut self, number: u64) -> bool {
        let Some(index) = (number / 64).checked_sub(self.full_words) else {
            return false;
        };
        let (index, bit) = (index as usize, 1 << (number % 64));
        if index >= self.words.len() {
            self.words.resize(index + 1, 0);
        }
        let is_new = self.words[index] & bit == 0;
        self.words[index] |= bit;
        while self.words.pop_front_if(|word| *word == u64::MAX).is_some() {
            self.full_words += 1;
        }
        is_new
    }
}
