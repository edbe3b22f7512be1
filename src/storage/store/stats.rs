//! The counters that a store reports as metrics.

use std::cell::RefCell;
use std::time::Duration;

use ringlane_common::metrics::Latencies;
use ringlane_protocol::Timestamp;

/// Counters since the store was opened, and current gauges.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreStats {
    pub flushes: Latencies,
    pub commits: u64,
    pub journal_bytes: u64,
    pub segment_bytes: u64,
    pub read_bytes: u64,
    pub checkpoints: u64,
    pub compactions: u64,
    pub cache_bytes: u64,
    pub unwritten_bytes: u64,
    pub open_files: u64,
    pub scrubbed_bytes: u64,
    /// When the scrubber last finished a pass, or else when it began its first.
    pub scrub_finished: Option<Timestamp>,
}

#[derive(Default)]
pub(crate) struct Counters(RefCell<StoreStats>);

impl Counters {
    /// The gauges are left at zero, for their owners to fill in.
    pub fn snapshot(&self) -> StoreStats {
        *self.0.borrow()
    }

    pub fn record_commit(&self, latency: Duration, bytes: u64) {
        let stats = &mut *self.0.borrow_mut();
        stats.commits += 1;
        stats.flushes.record(latency);
        stats.journal_bytes += bytes;
    }

    pub fn record_segment_write(&self, bytes: u64) {
        self.0.borrow_mut().segment_bytes += bytes;
    }

    pub fn record_read(&self, bytes: u64) {
        self.0.borrow_mut().read_bytes += bytes;
    }

    pub fn record_checkpoint(&self) {
        self.0.borrow_mut().checkpoints += 1;
    }

    pub fn record_compaction(&self) {
        self.0.borrow_mut().compactions += 1;
    }

    pub fn record_scrubbed(&self, bytes: u64) {
        self.0.borrow_mut().scrubbed_bytes += bytes;
    }

    pub fn set_scrub_finished(&self, time: Timestamp) {
        self.0.borrow_mut().scrub_finished = Some(time);
    }
}
