//! The pauses in background work that leave the disk to producers.

use std::time::Duration;

use ringlane_runtime::{now, sleep};

/// Keeps the work moving when it is the shard that is slow, not the disk.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Rests for twice as long as `io` took. So the work has the disk for a third of the time at
/// most, and slows down when the disk does.
pub(super) async fn paced<T>(io: impl Future<Output = T>) -> T {
    let started = now();
    let output = io.await;
    sleep((2 * (now() - started)).min(LONGEST_PAUSE)).await;
    output
}
