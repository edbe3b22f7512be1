//! Recent rates of traffic by some key, in bounded memory and with no timer.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::AddAssign;
use std::time::Duration;

use rustc_hash::FxHashMap;

/// A rate is an average over about this long.
const WINDOW_MS: u64 = 10_000;
const SMALLEST_SWEEP: usize = 64;
/// A small request costs the broker about as much as moving this many bytes.
const REQUEST_WEIGHT_BYTES: f64 = 1024.0;

/// Amounts, or amounts per second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flow {
    pub produced_bytes: f64,
    pub produced_records: f64,
    pub fetched_bytes: f64,
    pub requests: f64,
}

impl Flow {
    pub fn produced(bytes: usize, records: i32) -> Self {
        Self {
            produced_bytes: bytes as f64,
            produced_records: records.into(),
            ..Self::default()
        }
    }

    pub fn fetched(bytes: usize) -> Self {
        Self {
            fetched_bytes: bytes as f64,
            ..Self::default()
        }
    }

    /// The measure by which [`busiest`] ranks flows.
    pub fn weight(&self) -> u64 {
        (self.produced_bytes + self.fetched_bytes + self.requests * REQUEST_WEIGHT_BYTES).ceil()
            as u64
    }

    fn scaled(self, factor: f64) -> Self {
        Self {
            produced_bytes: self.produced_bytes * factor,
            produced_records: self.produced_records * factor,
            fetched_bytes: self.fetched_bytes * factor,
            requests: self.requests * factor,
        }
    }
}

impl AddAssign for Flow {
    fn add_assign(&mut self, other: Self) {
        self.produced_bytes += other.produced_bytes;
        self.produced_records += other.produced_records;
        self.fetched_bytes += other.fetched_bytes;
        self.requests += other.requests;
    }
}

/// Adds up the flows of equal keys, and keeps the busiest, in that order.
pub fn busiest<K: Hash + Ord>(
    flows: impl IntoIterator<Item = (K, Flow)>,
    limit: usize,
) -> Vec<(K, Flow)> {
    let mut sums = FxHashMap::<K, Flow>::default();
    for (key, flow) in flows {
        *sums.entry(key).or_default() += flow;
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_unstable_by(|one, other| (other.1.weight(), &one.0).cmp(&(one.1.weight(), &other.0)));
    sums.truncate(limit);
    sums
}

/// The amounts of one window, and of the one before.
#[derive(Clone, Copy, Default)]
struct Windows {
    number: u64,
    current: Flow,
    previous: Flow,
}

impl Windows {
    fn advance(&mut self, now_ms: u64) {
        let number = now_ms / WINDOW_MS;
        if number > self.number {
            let last = std::mem::take(&mut self.current);
            self.previous = match number - self.number {
                1 => last,
                _ => Flow::default(),
            };
            self.number = number;
        }
    }

    /// Takes the previous window's traffic to have been even, so a steady rate comes out exactly.
    fn rate(mut self, now_ms: u64) -> Flow {
        self.advance(now_ms);
        let overlap = 1.0 - (now_ms % WINDOW_MS) as f64 / WINDOW_MS as f64;
        self.current += self.previous.scaled(overlap);
        self.current.scaled(1000.0 / WINDOW_MS as f64)
    }
}

/// A rate for each key, with at most twice `capacity` keys. Idle keys are evicted first, and then the least
/// busy, so any number of small clients cannot displace a large one. `now` is the time since any fixed
/// moment.
pub struct Rates<K> {
    windows: FxHashMap<K, Windows>,
    capacity: usize,
    sweep_at: usize,
}

impl<K: Hash + Eq + Clone> Rates<K> {
    pub fn new(capacity: usize) -> Self {
        assert!(capacity >= SMALLEST_SWEEP);
        Self {
            windows: FxHashMap::default(),
            capacity,
            sweep_at: SMALLEST_SWEEP,
        }
    }

    pub fn add<Q>(&mut self, key: &Q, flow: Flow, now: Duration)
    where
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        K: Borrow<Q>,
    {
        let now_ms = now.as_millis() as u64;
        let windows = match self.windows.get_mut(key) {
            Some(known) => known,
            None => {
                if self.windows.len() >= self.sweep_at {
                    self.sweep(now_ms);
                }
                self.windows.entry(key.to_owned()).or_default()
            }
        };
        windows.advance(now_ms);
        windows.current += flow;
    }

    fn sweep(&mut self, now_ms: u64) {
        let weight = |windows: &Windows| windows.rate(now_ms).weight();
        self.windows.retain(|_, windows| weight(windows) > 0);
        if self.windows.len() > self.capacity {
            let mut all: Vec<_> = self.windows.drain().collect();
            all.select_nth_unstable_by_key(self.capacity, |(_, it)| Reverse(weight(it)));
            self.windows.extend(all.into_iter().take(self.capacity));
        }
        self.sweep_at = SMALLEST_SWEEP.max(2 * self.windows.len());
    }

    /// The rate of each key that is not idle.
    pub fn per_second(&self, now: Duration) -> Vec<(K, Flow)> {
        let rates = (self.windows.iter()).map(|(key, it)| (key, it.rate(now.as_millis() as u64)));
        let active = rates.filter(|(_, rate)| rate.weight() > 0);
        active.map(|(key, rate)| (key.clone(), rate)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_is_reported_at_any_moment_and_fades_once_it_stops() {
        let mut rates = Rates::<String>::new(64);
        for tenth in 0..400 {
            let now = Duration::from_millis(100 * tenth);
            if tenth >= 100 {
                let rate = rates.per_second(now)[0].1.fetched_bytes;
                assert!((rate - 5000.0).abs() < 1.0, "{rate} at {now:?}");
            }
            rates.add("ann", Flow::fetched(500), now);
        }
        assert_eq!(rates.per_second(Duration::from_secs(50)), []);
    }

    #[test]
    fn endless_keys_take_bounded_memory_and_displace_no_busy_one() {
        let (mut rates, now) = (Rates::new(64), Duration::ZERO);
        for key in 1..50_000 {
            rates.add(&key, Flow::fetched(100), now);
            if key % 1000 == 0 {
                rates.add(&0, Flow::fetched(1000), now);
            }
            assert!(rates.windows.len() <= 128);
        }
        let found = busiest(rates.per_second(now), 1);
        assert_eq!(found, [(0, Flow::fetched(4900))]);
    }
}
