//! What a run has seen so far: each record's fate, and its latencies.

use std::collections::{HashMap, VecDeque};

use hdrhistogram::Histogram;
use serde::Serialize;

use super::payload::Stamp;

const LONGEST_LATENCY_US: u64 = 24 * 3600 * 1_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

pub struct Tally {
    /// Counted records that have been given a number.
    pub numbered: u64,
    pub sent: u64,
    pub received: u64,
    pub duplicated: u64,
    pub produce: Flow,
    pub consume: Flow,
    /// From the start of a commit to the arrival of each of its records.
    pub visibility: Flow,
    /// When the commit of each record began that has not yet arrived.
    commits_us: HashMap<u64, u64>,
    measured_from_us: u64,
    seen: Seen,
}

/// Acknowledgements, or arrivals at a consumer.
pub struct Flow {
    latency_us: Histogram<u64>,
    /// All since the warm-up ended, its stragglers included, since they take the broker's time.
    records: u64,
    pub last_us: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

impl Flow {
    fn new() -> Self {
        let latency_us = Histogram::new_with_max(LONGEST_LATENCY_US, SIGNIFICANT_DIGITS);
        Self {
            latency_us: latency_us.expect("the bounds are valid"),
            records: 0,
            last_us: 0,
        }
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.latency_us.value_at_quantile(quantile);
        Percentiles {
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: self.latency_us.max(),
        }
    }
}

impl Tally {
    pub fn new(measured_from_us: u64) -> Self {
        Self {
            numbered: 0,
            sent: 0,
            received: 0,
            duplicated: 0,
            produce: Flow::new(),
            consume: Flow::new(),
            visibility: Flow::new(),
            commits_us: HashMap::new(),
            measured_from_us,
            seen: Seen::default(),
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.numbered += 1;
        self.numbered - 1
    }

    pub fn acknowledged(&mut self, records: u64, due_us: u64, counted: bool, now_us: u64) {
        if now_us >= self.measured_from_us {
            self.produce.records += records;
            self.produce.last_us = now_us;
        }
        if counted {
            self.sent += records;
            self.produce
                .latency_us
                .saturating_record_n(now_us - due_us, records);
        }
    }

    pub fn committing(&mut self, numbers: impl Iterator<Item = u64>, now_us: u64) {
        self.commits_us
            .extend(numbers.map(|number| (number, now_us)));
    }

    /// Returns `false` if no such record was written.
    pub fn arrived(&mut self, stamp: Stamp, now_us: u64) -> bool {
        if now_us >= self.measured_from_us {
            self.consume.records += 1;
            self.consume.last_us = now_us;
        }
        match stamp.number {
            Some(number) if number >= self.numbered || stamp.due_us > now_us => return false,
            Some(number) if self.seen.insert(number) => {
                self.received += 1;
                if !self.commits_us.is_empty()
                    && let Some(commit_us) = self.commits_us.remove(&number)
                {
                    self.visibility
                        .latency_us
                        .saturating_record(now_us - commit_us);
                }
                self.consume
                    .latency_us
                    .saturating_record(now_us - stamp.due_us);
            }
            Some(_) => self.duplicated += 1,
            None => {}
        }
        true
    }

    pub fn seconds(&self, flow: &Flow) -> f64 {
        flow.last_us.saturating_sub(self.measured_from_us).max(1) as f64 / 1e6
    }

    pub fn records_per_second(&self, flow: &Flow) -> f64 {
        flow.records as f64 / self.seconds(flow)
    }
}

/// A set of record numbers, which takes one bit for each after the first that is missing.
#[derive(Default)]
struct Seen {
    full_words: u64,
    words: VecDeque<u64>,
}

impl Seen {
    /// Returns whether `number` is new.
    fn insert(&mut self, number: u64) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_and_repeats_are_counted_in_any_order() {
        let mut tally = Tally::new(0);
        let mut numbers: Vec<_> = (0..1000).map(|_| tally.next_number()).collect();
        numbers.retain(|number| ![700, 999].contains(number));
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        numbers.extend([0, 5, 5, 800]);
        for number in numbers {
            assert!(tally.arrived(
                Stamp {
                    number: Some(number),
                    due_us: 10
                },
                110
            ));
        }
        assert_eq!((tally.received, tally.duplicated), (998, 4));
        assert_eq!(tally.consume.percentiles().max, 100);
        assert!(!tally.arrived(
            Stamp {
                number: Some(1000),
                due_us: 10
            },
            110
        ));
    }

    #[test]
    fn the_warm_up_is_in_neither_the_count_nor_the_latencies() {
        let mut tally = Tally::new(1_000_000);
        tally.acknowledged(500, 0, false, 900_000);
        tally.acknowledged(100, 1_999_000, true, 2_000_000);
        assert_eq!(tally.sent, 100);
        assert_eq!(tally.records_per_second(&tally.produce), 100.0);
        assert_eq!(tally.produce.percentiles().max, 1000);
    }
}
