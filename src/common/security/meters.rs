//! Measures clients' use of bytes, time, partitions or connections against their quotas (KIP-13). All shards add to one atomic for
//! each quota, so it holds for the node however its connections are spread. Only finding a meter
//! takes a lock.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Past this many meters that no connection holds, the rest are dropped, even if their clients are
/// still throttled.
const MAX_UNHELD: usize = 20_000;

pub struct Meter {
    units_per_second: f64,
    /// An idle client may use this much time's worth of its quota at once.
    burst: Duration,
    start: Instant,
    /// The time since `start` at which all units so far would have been used at the quota's rate.
    caught_up_at_ns: AtomicU64,
}

impl Meter {
    pub fn new(units_per_second: f64, burst: Duration, now: Instant) -> Self {
        Self {
            units_per_second,
            burst,
            start: now,
            caught_up_at_ns: AtomicU64::new(0),
        }
    }

    pub fn burst_units(&self) -> i32 {
        (self.units_per_second * self.burst.as_secs_f64()) as i32
    }

    fn cost_ns(&self, units: usize) -> u64 {
        (units as f64 * 1e9 / self.units_per_second) as u64
    }

    /// Counts units, and returns the throttle time.
    pub fn add(&self, units: usize, now: Instant) -> Duration {
        let now_ns = (now - self.start).as_nanos() as u64;
        let later = |caught_up_at_ns: u64| {
            caught_up_at_ns
                .max(now_ns)
                .saturating_add(self.cost_ns(units))
        };
        let before = self.caught_up_at_ns.update(Relaxed, Relaxed, later);
        Duration::from_nanos(later(before) - now_ns).saturating_sub(self.burst)
    }

    /// Takes back units that were counted and then not used.
    pub fn refund(&self, units: usize) {
        self.caught_up_at_ns.update(Relaxed, Relaxed, |it| {
            it.saturating_sub(self.cost_ns(units))
        });
    }

    fn is_caught_up(&self, now: Instant) -> bool {
        Duration::from_nanos(self.caught_up_at_ns.load(Relaxed)) <= now - self.start
    }
}

#[derive(Default)]
struct Table {
    /// Keyed by a hash, because clients choose their ids and those can be long.
    meters: HashMap<u64, Arc<Meter>>,
    sweep_at: usize,
}

#[derive(Clone, Default)]
pub struct Meters {
    table: Arc<Mutex<Table>>,
    hasher: RandomState,
}

impl Meters {
    /// The meter that the entity's clients share. A changed rate gets a new meter.
    pub fn find(
        &self,
        entity: impl Hash,
        units_per_second: f64,
        burst: Duration,
        now: Instant,
    ) -> Arc<Meter> {
        let key = self.hasher.hash_one((entity, units_per_second.to_bits()));
        let table = &mut *self.table.lock().expect("no panic happens under this lock");
        if table.meters.len() >= table.sweep_at {
            let mut unheld = 0;
            table.meters.retain(|_, meter| {
                Arc::strong_count(meter) > 1
                    || !meter.is_caught_up(now) && {
                        unheld += 1;
                        unheld <= MAX_UNHELD
                    }
            });
            table.sweep_at = 2 * table.meters.len() + 64;
        }
        let new = || Arc::new(Meter::new(units_per_second, burst, now));
        table.meters.entry(key).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST: Duration = Duration::from_secs(1);

    #[test]
    fn clients_that_share_a_quota_pause_for_what_they_used_together() {
        let (meters, start) = (Meters::default(), Instant::now());
        let add = |who, bytes, at_s| {
            let now = start + Duration::from_secs(at_s);
            meters
                .find(who, 1000.0, BURST, now)
                .add(bytes, now)
                .as_millis()
        };
        assert_eq!(add("ann", 1000, 0), 0);
        assert_eq!(add("ann", 2000, 0), 2000);
        assert_eq!(add("bob", 1000, 0), 0);
        assert_eq!(add("ann", 500, 2), 500);
        // A long pause earns no more than a short one.
        assert_eq!(add("ann", 1500, 1000), 500);
    }

    #[test]
    fn endless_client_ids_take_bounded_memory_and_free_no_connected_client() {
        let (meters, now) = (Meters::default(), Instant::now());
        let held = meters.find(0, 1.0, BURST, now);
        held.add(100, now);
        (1..5 * MAX_UNHELD).for_each(|id| _ = meters.find(id, 1.0, BURST, now).add(100, now));
        assert!(meters.table.lock().unwrap().meters.len() < 3 * MAX_UNHELD);
        assert_eq!(meters.find(0, 1.0, BURST, now).add(0, now).as_secs(), 99);
    }
}
