//! Throttling of background I/O, so that it leaves the disk to producers.

use std::time::Duration;

use ringlane_runtime::{now, sleep};

/// Keeps the work moving when it is the shard that is slow, not the disk.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Runs `io`, then sleeps for twice as long as it took. Background work thus has the disk for about a third of the
/// time, and slows down when the disk does.
pub(crate) async fn throttled<T>(io: impl Future<Output = T>) -> T {
    let started = now();
    let output = io.await;
    sleep((2 * (now() - started)).min(LONGEST_PAUSE)).await;
    output
}
