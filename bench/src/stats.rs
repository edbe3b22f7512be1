//! A run's statistics so far: the records sent, received and duplicated, and their latencies.

use std::collections::HashMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::payload::Stamp;
use super::seen::Seen;

const LONGEST_LATENCY_US: u64 = 24 * 3600 * 1_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

pub struct Stats {
    pub sent: u64,
    pub received: u64,
    pub duplicated: u64,
    pub produce: EventStats,
    pub consume: EventStats,
    /// From the start of a commit to the arrival of each of its records.
    pub visibility: EventStats,
    /// By record number, when the commit began of each record that has not yet arrived.
    commits_us: HashMap<u64, u64>,
    measured_from_us: u64,
    /// The records that each group has received.
    seen: Vec<Seen>,
}

/// The count and latencies of one kind of event: acknowledgements, or arrivals at a consumer.
pub struct EventStats {
    pub latency_us: Histogram<u64>,
    /// All records since the warm-up ended. Late warm-up records count too, since they take the broker's
    /// time.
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

impl EventStats {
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

impl Stats {
    pub fn new(measured_from_us: u64, groups: usize) -> Self {
        Self {
            sent: 0,
            received: 0,
            duplicated: 0,
            produce: EventStats::new(),
            consume: EventStats::new(),
            visibility: EventStats::new(),
            commits_us: HashMap::new(),
            measured_from_us,
            seen: (0..groups).map(|_| Seen::default()).collect(),
        }
    }

    pub fn acknowledged(&mut self, records: u64, due_us: u64, counted: bool, now_us: u64) {
        if now_us >= self.measured_from_us {
            self.produce.records += records;
            self.produce.last_us = self.produce.last_us.max(now_us);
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

    /// Counts a consumed record. Returns `false` if the record is not yet due, and so cannot have been
    /// written.
    pub fn arrived(&mut self, group: usize, stamp: Stamp, now_us: u64) -> bool {
        if now_us >= self.measured_from_us {
            self.consume.records += 1;
            self.consume.last_us = self.consume.last_us.max(now_us);
        }
        match stamp.number {
            Some(_) if stamp.due_us > now_us => return false,
            Some(number) if self.seen[group].insert(number) => {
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

    pub fn seconds(&self, events: &EventStats) -> f64 {
        events.last_us.saturating_sub(self.measured_from_us).max(1) as f64 / 1e6
    }

    pub fn records_per_second(&self, events: &EventStats) -> f64 {
        events.records as f64 / self.seconds(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_and_repeats_are_counted_in_any_order() {
        let mut stats = Stats::new(0, 1);
        let mut numbers: Vec<_> = (0..1000).collect();
        numbers.retain(|number| ![700, 999].contains(number));
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        numbers.extend([0, 5, 5, 800]);
        for number in numbers {
            assert!(stats.arrived(
                0,
                Stamp {
                    number: Some(number),
                    due_us: 10
                },
                110
            ));
        }
        assert_eq!((stats.received, stats.duplicated), (998, 4));
        assert_eq!(stats.consume.percentiles().max, 100);
        assert!(!stats.arrived(
            0,
            Stamp {
                number: Some(700),
                due_us: 111
            },
            110
        ));
    }

    #[test]
    fn the_warm_up_is_in_neither_the_count_nor_the_latencies() {
        let mut stats = Stats::new(1_000_000, 1);
        stats.acknowledged(500, 0, false, 900_000);
        stats.acknowledged(100, 1_999_000, true, 2_000_000);
        assert_eq!(stats.sent, 100);
        assert_eq!(stats.records_per_second(&stats.produce), 100.0);
        assert_eq!(stats.produce.percentiles().max, 1000);
    }
}
