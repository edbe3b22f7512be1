//! Paces the replicas that are catching up, so that they leave the disk to those that are in sync.
//!
//! They take in one window of bytes, and then wait until it is flushed. The window follows the disk's
//! speed, so a produce never queues behind much more than a tenth of a second of their writes.

use std::cell::Cell;
use std::time::Duration;

use crate::runtime::{Gate, now, sleep};
use crate::shard::Store;

const MIN_WINDOW_BYTES: usize = 256 << 10;
const MAX_WINDOW_BYTES: usize = 16 << 20;
/// The window shrinks when its flush takes longer, and grows when that takes under a third of this.
const TARGET: Duration = Duration::from_millis(100);
/// A disk that hangs and comes back must not hold a refill up for as long again.
const LONGEST_REST: Duration = Duration::from_secs(1);

/// One for each shard.
#[derive(Default)]
pub(super) struct RefillPace {
    window_bytes: Cell<usize>,
    taken_bytes: Cell<usize>,
    flushing: Gate,
}

impl RefillPace {
    /// Call before taking in a packet of this size.
    pub async fn admit(&self, store: &Store, bytes: usize) {
        let _turn = self.flushing.enter().await;
        let window = self.window_bytes.get().max(MIN_WINDOW_BYTES);
        if self.taken_bytes.get() >= window {
            let started = now();
            store.settled().await;
            let took = now() - started;
            self.window_bytes.set(match took {
                _ if took > TARGET => window / 2,
                _ if took < TARGET / 3 => MAX_WINDOW_BYTES.min(2 * window),
                _ => window,
            });
            // One packet may be more than a slow disk's window. Other shards then get their turn.
            if took > TARGET {
                sleep(LONGEST_REST.min(took / 2)).await;
            }
            self.taken_bytes.set(0);
        }
        self.taken_bytes.update(|taken| taken + bytes);
    }
}
