//! Decides when a connection moves to the shard that owns its traffic, which saves each request two messages
//! between threads.
//!
//! Only a light connection moves, and only to a shard with time to spare. A heavy one is better off where it is:
//! its socket, TLS and checksums then use another core than its partition does.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A connection's traffic is judged after each this many requests. That is far more than a producer has in flight.
const WINDOW_REQUESTS: u32 = 256;
/// About a hundredth of what one shard can take.
const MAX_BYTES_PER_SECOND: f64 = 10e6;
pub(super) const LOAD_INTERVAL: Duration = Duration::from_secs(1);
/// In each [`LOAD_INTERVAL`], so that a crowd of connections cannot overload a shard before its load shows.
const MAX_MOVES: u32 = 16;
const ADMIT_BELOW_LOAD: f64 = 0.5;
const SEND_BACK_ABOVE_LOAD: f64 = 0.8;

/// How many connections may still move to a shard, and how many of those that did should leave it.
#[derive(Default)]
pub(super) struct MoveLimits {
    arrivals: AtomicU32,
    departures: AtomicU32,
}

impl MoveLimits {
    /// `load` is the share of the last [`LOAD_INTERVAL`] in which the shard was busy.
    pub fn renew(&self, load: f64) {
        let moves = |is_allowed: bool| u32::from(is_allowed) * MAX_MOVES;
        self.arrivals.store(moves(load < ADMIT_BELOW_LOAD), Relaxed);
        (self.departures).store(moves(load > SEND_BACK_ABOVE_LOAD), Relaxed);
    }
}

fn take_one(moves: &AtomicU32) -> bool {
    (moves.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))).is_ok()
}

/// The owners of the partitions whose records a connection has produced or fetched.
#[derive(Clone, Copy)]
enum Owners {
    None,
    One(usize),
    Several,
    /// A batch found no partition. The batches behind it must reach the shard that remembers this, in its
    /// `RejectedBatches`, so the connection stays.
    Unknown,
}

pub(super) struct Affinity {
    /// The shard that the acceptor gave the connection to.
    pub home: usize,
    owners: Cell<Owners>,
    bytes: Cell<usize>,
    requests: Cell<u32>,
    window_started: Cell<Instant>,
}

impl Affinity {
    pub fn new(home: usize, now: Instant) -> Self {
        Self {
            home,
            owners: Cell::new(Owners::None),
            bytes: Cell::new(0),
            requests: Cell::new(0),
            window_started: Cell::new(now),
        }
    }

    /// `owner` is `None` if this node does not hold the partition.
    pub fn note(&self, owner: Option<usize>, bytes: usize) {
        self.bytes.update(|before| before + bytes);
        self.owners.update(|before| match (before, owner) {
            (Owners::Unknown, _) | (_, None) => Owners::Unknown,
            (Owners::None, Some(owner)) => Owners::One(owner),
            (Owners::One(other), Some(owner)) if other == owner => before,
            _ => Owners::Several,
        });
    }

    /// Call before each request. Returns the shard that should serve it and those after it, if that is not `current`.
    pub fn next_shard(
        &self,
        current: usize,
        limits: &[MoveLimits],
        now: impl FnOnce() -> Instant,
    ) -> Option<usize> {
        self.requests.update(|count| (count + 1) % WINDOW_REQUESTS);
        if self.requests.get() > 0 {
            return None;
        }
        let now = now();
        let seconds = (now - self.window_started.replace(now)).as_secs_f64();
        let is_light = self.bytes.take() as f64 <= MAX_BYTES_PER_SECOND * seconds;
        let wanted = match self.owners.replace(Owners::None) {
            Owners::Unknown => current,
            Owners::One(owner) if is_light && owner != current => {
                let is_admitted = take_one(&limits[owner].arrivals);
                if is_admitted { owner } else { self.home }
            }
            Owners::None | Owners::One(_) if is_light && current != self.home => {
                let must_leave = take_one(&limits[current].departures);
                if must_leave { self.home } else { current }
            }
            _ => self.home,
        };
        (wanted != current).then_some(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOME: usize = 0;

    /// Where a connection on `current` goes after a second of requests for the partitions of these owners.
    fn after_a_window(
        current: usize,
        owners: &[Option<usize>],
        request_bytes: usize,
        limits: &[MoveLimits],
    ) -> Option<usize> {
        let start = Instant::now();
        let affinity = Affinity::new(HOME, start);
        let mut requests = owners.iter().cycle().take(WINDOW_REQUESTS as usize);
        requests.find_map(|&owner| {
            affinity.note(owner, request_bytes);
            affinity.next_shard(current, limits, || start + Duration::from_secs(1))
        })
    }

    fn limits_at(load: f64) -> [MoveLimits; 3] {
        let limits: [MoveLimits; 3] = Default::default();
        limits.iter().for_each(|it| it.renew(load));
        limits
    }

    #[test]
    fn only_light_traffic_for_one_shard_moves_and_other_traffic_goes_home() {
        let limits = limits_at(0.1);
        assert_eq!(after_a_window(HOME, &[Some(1)], 1000, &limits), Some(1));
        assert_eq!(after_a_window(1, &[Some(1)], 1000, &limits), None);
        assert_eq!(after_a_window(1, &[Some(2)], 1000, &limits), Some(2));
        for (owners, bytes) in [(&[Some(1)][..], 1 << 20), (&[Some(1), Some(2)], 1000)] {
            assert_eq!(after_a_window(HOME, owners, bytes, &limits), None);
            assert_eq!(after_a_window(1, owners, bytes, &limits), Some(HOME));
        }
    }

    #[test]
    fn a_connection_stays_after_a_batch_that_found_no_partition() {
        for current in [HOME, 2] {
            let owners = [None, Some(1), Some(1)];
            assert_eq!(
                after_a_window(current, &owners, 1000, &limits_at(0.1)),
                None
            );
        }
    }

    #[test]
    fn a_shard_admits_few_at_a_time_and_none_when_busy_and_sends_them_back_when_overloaded() {
        let moves = |load, current| {
            let limits = limits_at(load);
            let moved = (0..100).filter_map(|_| after_a_window(current, &[Some(1)], 1000, &limits));
            moved.count() as u32
        };
        assert_eq!(
            [0.1, 0.6, 0.9].map(|load| moves(load, HOME)),
            [MAX_MOVES, 0, 0]
        );
        assert_eq!(
            [0.1, 0.6, 0.9].map(|load| moves(load, 1)),
            [0, 0, MAX_MOVES]
        );
    }
}
