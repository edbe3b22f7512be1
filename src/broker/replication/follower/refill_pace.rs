//! Paces the replicas that are catching up, so that they leave the disk to those that are in sync.
//!
//! They take in one window of bytes, and then wait until it is flushed. The window follows the disk's
//! speed, so that it adds about a tenth of a second to a produce that queues behind it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringlane_runtime::{Gate, now, sleep};

use crate::shard::Store;

const MIN_WINDOW_BYTES: usize = 256 << 10;
const MAX_WINDOW_BYTES: usize = 16 << 20;
/// The window shrinks when it adds more to a flush, and grows when it adds less than half of this.
const TARGET: Duration = Duration::from_millis(100);
/// A flush that takes longer means an overloaded disk, however long the smallest window takes.
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

struct Window {
    bytes: usize,
    /// What a flush takes anyway, for the disk's latency and for other writes. A window that was held
    /// to a fixed time would never grow on such a disk, and its replicas would never catch up.
    baseline: Duration,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            bytes: MIN_WINDOW_BYTES,
            baseline: Duration::ZERO,
        }
    }
}

impl Window {
    /// Returns how long to rest, which gives other shards their turn.
    fn on_flush(&mut self, took: Duration) -> Duration {
        if self.bytes == MIN_WINDOW_BYTES || took < self.baseline {
            self.baseline = took;
        }
        let added = took - self.baseline;
        if added > TARGET || took > LONGEST_FLUSH {
            self.bytes = MIN_WINDOW_BYTES.max(self.bytes / 2);
            return LONGEST_FLUSH.min(took / 2);
        }
        if added < TARGET / 2 {
            self.bytes = MAX_WINDOW_BYTES.min(2 * self.bytes);
        }
        Duration::ZERO
    }
}

/// One for each shard.
#[derive(Default)]
pub(super) struct RefillPace {
    window: RefCell<Window>,
    taken_bytes: Cell<usize>,
    flushing: Gate,
}

impl RefillPace {
    /// Call before taking in a packet of this size.
    pub async fn admit(&self, store: &Store, bytes: usize) {
        let _turn = self.flushing.enter().await;
        if self.taken_bytes.get() >= self.window.borrow().bytes {
            let started = now();
            store.until_durable().await;
            let rest = self.window.borrow_mut().on_flush(now() - started);
            sleep(rest).await;
            self.taken_bytes.set(0);
        }
        self.taken_bytes.update(|taken| taken + bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The refill's rate in MB/s and its longest flush in seconds, on a disk of this latency and rate.
    fn refill(latency_s: f64, mb_per_s: f64) -> (f64, f64) {
        let (mut window, mut mb, mut seconds, mut longest) = (Window::default(), 0.0, 0.0, 0f64);
        for _ in 0..200 {
            let window_mb = window.bytes as f64 / 1e6;
            let took = latency_s + window_mb / mb_per_s;
            seconds += took + window.on_flush(Duration::from_secs_f64(took)).as_secs_f64();
            (mb, longest) = (mb + window_mb, longest.max(took));
        }
        (mb / seconds, longest)
    }

    #[test]
    fn a_refill_gets_much_of_any_disk_and_adds_little_to_a_flush() {
        for (latency_s, mb_per_s, least_share) in [
            (0.0001, 2000.0, 0.9),
            (0.001, 10.0, 0.9),
            (0.04, 150.0, 0.5),
            (0.12, 150.0, 0.3),
        ] {
            let (rate, longest_s) = refill(latency_s, mb_per_s);
            assert!(rate >= least_share * mb_per_s, "{rate} of {mb_per_s}");
            assert!(longest_s < latency_s + 0.15, "{longest_s} at {mb_per_s}");
        }
    }
}
