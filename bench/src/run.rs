//! What the producers and consumers of a run share, across its threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use ringlane_client as client;
use ringlane_client::{Offsets, Topic};

use super::Workload;
use super::backlog::Backlog;
use super::payload::Payload;
use super::stats::Stats;

pub struct Run {
    pub workload: Workload,
    pub topic: Topic,
    /// Where consumers start.
    pub starts: Offsets,
    pub payload: Payload,
    /// When the run started, as an instant and as milliseconds since the Unix epoch.
    start: OnceLock<(Instant, i64)>,
    /// Counted records that have been given a number.
    numbered: AtomicU64,
    is_writing_stopped: AtomicBool,
    state: Mutex<RunState>,
}

pub struct RunState {
    pub stats: Stats,
    /// The next offset to be read, by group and partition.
    pub positions: Vec<Vec<i64>>,
    pub backlog: Option<Backlog>,
}

impl Run {
    pub fn new(workload: &Workload, topic: &Topic, starts: Offsets, ends: Offsets) -> Self {
        let state = RunState {
            stats: Stats::new(workload.warmup.as_micros() as u64, workload.groups),
            positions: vec![starts.values().copied().collect(); workload.groups],
            backlog: (workload.drains).then(|| Backlog::ending_at(ends.into_values().collect())),
        };
        Self {
            workload: workload.clone(),
            topic: topic.clone(),
            starts,
            payload: Payload::new(workload.record_bytes, workload.schema_id),
            start: OnceLock::new(),
            numbered: AtomicU64::new(0),
            is_writing_stopped: AtomicBool::new(false),
            state: Mutex::new(state),
        }
    }

    /// The clock starts when it is first read, which is once every client has connected.
    fn start(&self) -> &(Instant, i64) {
        self.start
            .get_or_init(|| (Instant::now(), client::timestamp_now()))
    }

    pub fn now_us(&self) -> u64 {
        self.start().0.elapsed().as_micros() as u64
    }

    pub fn timestamp_ms(&self, time_us: u64) -> i64 {
        self.start().1 + (time_us / 1000) as i64
    }

    pub fn next_number(&self) -> u64 {
        self.numbered.fetch_add(1, Relaxed)
    }

    pub fn numbered(&self) -> u64 {
        self.numbered.load(Relaxed)
    }

    pub fn stop_writing(&self) {
        self.is_writing_stopped.store(true, Relaxed);
    }

    pub fn is_writing_stopped(&self) -> bool {
        self.is_writing_stopped.load(Relaxed)
    }

    /// Other threads wait for this lock, so records are built and compared without holding it.
    pub fn state(&self) -> MutexGuard<'_, RunState> {
        self.state.lock().expect("no panic happens under this lock")
    }
}
