//! The scrubber reads every segment and index of a store once in each interval, so that damage is found while other
//! replicas are still intact. Its progress is stored, so a restart does not set it back.
//!
//! A pass ends with a checkpoint. That rewrites, from memory, everything that recovery would read from the old
//! checkpoint and from the journal, so damage there is repaired too.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_protocol::Offset;
use ringlane_runtime::{BLOCK, now, sleep, sleep_until, yield_if_due};

use crate::clock::wall_time;
use crate::error::{is_transient, retry_transient};
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::position::FilePosition;
use crate::record_file::{RecordWriter, read_records};
use crate::store::Store;
use crate::verify::scrub_state::{ScrubFinding, ScrubState};
use crate::verify::segment_scan::{Hole, ONLINE_WINDOW_BYTES, ScanItem};

const STATE_FILE: &str = "scrub";
/// A crash repeats at most this much of the work.
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// The minimum rate. It finishes a small store soon, and is too low to burden any disk.
const LEAST_BYTES_PER_SECOND: f64 = (1 << 20) as f64;
/// A pass is planned for this share of the interval, which leaves room for downtime and growth.
const PLANNED_SHARE: f64 = 0.8;
/// The wait for the next pass looks at the clock this often, since it may be set.
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Scrubber<S> {
    store: Rc<Store<S>>,
    interval: Duration,
    state: ScrubState,
    saved_at: Instant,
    bytes_per_second: f64,
    /// Bytes that have been read since the last pause.
    owed_bytes: u64,
}

impl<S: ProducerTracker> Scrubber<S> {
    pub async fn run_forever(store: Rc<Store<S>>, interval: Duration) {
        let records = read_records(store.disk(), &store.directory().join(STATE_FILE)).await;
        let stored = records.ok().and_then(|it| ScrubState::decode(&it[0]));
        let state =
            stored.unwrap_or_else(|| ScrubState::new_pass(wall_time(), wall_time(), Vec::new()));
        let mut scrubber = Self {
            store,
            interval,
            state,
            saved_at: now(),
            bytes_per_second: LEAST_BYTES_PER_SECOND,
            owed_bytes: 0,
        };
        scrubber.check_findings().await;
        loop {
            scrubber
                .store
                .counters()
                .set_scrub_finished(scrubber.state.finished);
            scrubber.until_due().await;
            scrubber.pass().await;
        }
    }

    /// Logs keep their damage only in memory, so after a restart the stored findings are checked and reported again.
    /// Test: `damage_that_it_has_found_is_known_again_after_each_restart`.
    async fn check_findings(&mut self) {
        for finding in std::mem::take(&mut self.state.findings) {
            let Some((log, segment)) = self.locate(&finding) else {
                continue;
            };
            let open = async || {
                self.store
                    .scan_segment_file(&log, &segment, Some(finding.offset))
                    .await
            };
            let mut scan = retry_transient(open).await;
            while let Some(next) = scan.next().await {
                match next {
                    ScanItem::Batch(batch) if batch.header.end_offset() <= finding.offset => {}
                    ScanItem::Batch(_) => break,
                    ScanItem::Hole(hole) => {
                        self.report(&log, &segment, &hole);
                        break;
                    }
                }
            }
        }
    }

    fn locate(&self, finding: &ScrubFinding) -> Option<(Rc<Log<S>>, SharedSegment)> {
        let log = self.store.log_table().get(finding.incarnation)?;
        let segment = log.contents().segment_at(finding.offset)?.clone();
        let is_stored =
            segment.borrow().written > FilePosition::ZERO && finding.offset < log.log_end_offset();
        is_stored.then_some((log, segment))
    }

    fn report(&mut self, log: &Log<S>, segment: &SharedSegment, hole: &Hole) {
        let problem = format!(
            "{}: the scrubber finds no intact batch for offset {} at byte {}",
            hole.file.display(),
            hole.offsets.start,
            hole.positions.start
        );
        log.report_latent_damage(&segment.borrow().info, &problem);
        self.state.findings.push(ScrubFinding {
            incarnation: log.name().incarnation,
            offset: hole.offsets.start,
        });
    }

    async fn until_due(&mut self) {
        while !self.state.is_under_way {
            // A start time in the future comes from a clock that was wrong, so the distance counts in either
            // direction.
            let age = Duration::from_millis(wall_time().0.abs_diff(self.state.started.0));
            match self
                .interval
                .checked_sub(age)
                .filter(|left| !left.is_zero())
            {
                Some(left) => sleep(left.min(CLOCK_INTERVAL)).await,
                None => {
                    let findings = std::mem::take(&mut self.state.findings);
                    self.state = ScrubState::new_pass(wall_time(), self.state.finished, findings);
                }
            }
        }
    }

    async fn pass(&mut self) {
        self.plan_rate();
        let mut logs: Vec<u64> = self.store.log_table().incarnations();
        logs.retain(|&incarnation| incarnation >= self.state.incarnation);
        logs.sort_unstable();
        for &incarnation in &logs {
            if self.state.incarnation != incarnation {
                (self.state.incarnation, self.state.offset) = (incarnation, Offset::ZERO);
            }
            let log = self.store.log_table().get(incarnation);
            if let Some(log) = log {
                self.scrub_log(&log).await;
            }
            yield_if_due().await;
        }
        if !logs.is_empty() {
            retry_transient(async || self.store.checkpoint().await).await;
        }
        (self.state.is_under_way, self.state.finished) = (false, wall_time());
        self.save().await;
    }

    async fn scrub_log(&mut self, log: &Log<S>) {
        // What is appended meanwhile is left to the next pass, or this one might never end.
        let end_offset = log.log_end_offset();
        loop {
            self.state.offset = self.state.offset.max(log.log_start_offset());
            if self.state.offset >= end_offset.min(log.log_end_offset()) || !self.store.holds(log) {
                return;
            }
            let segment = log.contents().segment_at(self.state.offset).cloned();
            self.scrub_segment(log, &segment.expect("the offset is within the log"))
                .await;
        }
    }

    /// Advances the scrubber's offset, unless the segment has to be looked up again.
    async fn scrub_segment(&mut self, log: &Log<S>, segment: &SharedSegment) {
        let (store, info, last_truncation) = (
            self.store.clone(),
            segment.borrow().info.clone(),
            log.last_truncation(),
        );
        let is_damaged = || log.contents().damage.contains(info.id);
        if segment.borrow().written > FilePosition::ZERO && !is_damaged() {
            let mut scan = match store
                .scan_segment_file(log, segment, Some(self.state.offset))
                .await
            {
                Ok(scan) => scan,
                Err(error) => {
                    assert!(
                        is_transient(&error),
                        "an unreadable file is walked as a hole"
                    );
                    return sleep(RETRY_AFTER).await;
                }
            };
            self.owed_bytes += BLOCK as u64;
            while let Some(finding) = scan.next().await {
                if segment.borrow().deleted || log.last_truncation() != last_truncation {
                    return;
                }
                match finding {
                    ScanItem::Batch(batch) => {
                        self.state.offset = self.state.offset.max(batch.header.end_offset());
                        self.account(batch.header.size as u64).await;
                    }
                    ScanItem::Hole(hole) => {
                        self.report(log, segment, &hole);
                        break;
                    }
                }
            }
            if !is_damaged() {
                let bytes = store.check_index(log, segment).await;
                self.account(bytes).await;
            }
        }
        self.state.offset = self.state.offset.max(info.next_offset);
    }

    /// Pauses once for each read of the disk, for as long as the rate asks.
    async fn account(&mut self, bytes: u64) {
        self.store.counters().record_scrubbed(bytes);
        self.owed_bytes += bytes;
        if self.owed_bytes >= ONLINE_WINDOW_BYTES as u64 {
            let seconds = std::mem::take(&mut self.owed_bytes) as f64 / self.bytes_per_second;
            sleep_until(now() + Duration::from_secs_f64(seconds)).await;
            if now() - self.saved_at >= SAVE_INTERVAL {
                self.plan_rate();
                self.save().await;
            }
        }
        yield_if_due().await;
    }

    fn plan_rate(&mut self) {
        let bytes = self.store.log_table().size_bytes();
        let rate = bytes as f64 / (PLANNED_SHARE * self.interval.as_secs_f64());
        self.bytes_per_second = rate.max(LEAST_BYTES_PER_SECOND);
    }

    async fn save(&mut self) {
        self.saved_at = now();
        let mut findings = std::mem::take(&mut self.state.findings);
        findings.retain(|it| self.locate(it).is_some_and(|(log, _)| log.is_damaged()));
        self.state.findings = findings;
        let path = self.store.directory().join(STATE_FILE);
        let save = async {
            let mut writer = RecordWriter::start(self.store.disk(), &path).await?;
            writer.push(&self.state.encode()).await?;
            writer.finish().await
        };
        if let Err(error) = save.await {
            tracing::warn!(%error, "the scrubber cannot store its progress, so a restart would repeat some of its work");
        }
    }
}
