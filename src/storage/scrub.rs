//! The scrubber reads every segment and index of a store once in each interval, so that damage is
//! found while other replicas are still intact. Its place is stored, so restarts do not set it back.
//!
//! A pass ends with a checkpoint. That writes anew, from memory, all that a start would read from
//! the old checkpoint and from the journal.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::error::{is_passing, persist};
use super::examine::{Finding, Hole};
use super::log::{Derived, Log};
use super::record_file::{RecordWriter, read_records};
use super::segment::SharedSegment;
use super::store::Store;
use ringlane_runtime::{BLOCK, now, sleep, sleep_until, wall_ms, yield_if_due};
use ringlane_schema::storage::{ScrubFindingT, ScrubPlace, ScrubPlaceT};
use ringlane_schema::{to_bytes, verified};

const PLACE_FILE: &str = "scrub";
/// A crash repeats at most this much of the work.
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// A small store is done soon, and no disk notices this rate.
const LEAST_BYTES_PER_SECOND: f64 = (1 << 20) as f64;
/// A pass is planned for this share of the interval, which leaves room for downtime and growth.
const PLANNED_SHARE: f64 = 0.8;
/// The wait for the next pass looks at the clock this often, since it may be set.
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Scrubber<S> {
    store: Rc<Store<S>>,
    interval: Duration,
    place: ScrubPlaceT,
    saved_at: Instant,
    bytes_per_second: f64,
    /// Bytes that have been read since the last pause.
    owed_bytes: u64,
}

impl<S: Derived> Scrubber<S> {
    pub async fn run_forever(store: Rc<Store<S>>, interval: Duration) {
        let records = read_records(&*store.files.disk, &store.directory.join(PLACE_FILE)).await;
        let stored = records
            .ok()
            .and_then(|it| Some(verified::<ScrubPlace>(&it[0]).ok()?.unpack()));
        let place = stored.unwrap_or(ScrubPlaceT {
            started_ms: wall_ms(),
            finished_ms: wall_ms(),
            is_under_way: true,
            ..Default::default()
        });
        let mut scrubber = Self {
            store,
            interval,
            place,
            saved_at: now(),
            bytes_per_second: LEAST_BYTES_PER_SECOND,
            owed_bytes: 0,
        };
        scrubber.check_findings().await;
        loop {
            scrubber.store.stats.borrow_mut().scrub_finished_ms = Some(scrubber.place.finished_ms);
            scrubber.until_due().await;
            scrubber.pass().await;
        }
    }

    /// A log knows its damage only in memory, so this reports again what a restart has interrupted.
    async fn check_findings(&mut self) {
        for finding in self.place.findings.take().unwrap_or_default() {
            let Some((log, segment)) = self.locate(&finding) else {
                continue;
            };
            let open = async || {
                self.store
                    .walk_file(&log, &segment, Some(finding.offset))
                    .await
            };
            let mut walk = persist(open).await;
            while let Some(next) = walk.next().await {
                match next {
                    Finding::Batch(batch) if batch.header.next_offset() <= finding.offset => {}
                    Finding::Batch(_) => break,
                    Finding::Hole(hole) => {
                        self.report(&log, &segment, &hole);
                        break;
                    }
                }
            }
        }
    }

    fn locate(&self, finding: &ScrubFindingT) -> Option<(Rc<Log<S>>, SharedSegment)> {
        let log = self.store.logs.borrow().get(&finding.incarnation)?.clone();
        let segment = log.contents.borrow().segment_at(finding.offset)?.clone();
        let is_stored = segment.borrow().written > 0 && finding.offset < log.end_offset();
        is_stored.then_some((log, segment))
    }

    fn report(&mut self, log: &Log<S>, segment: &SharedSegment, hole: &Hole) {
        let problem = format!(
            "{}: the scrubber finds no intact batch for offset {} at byte {}",
            hole.file.display(),
            hole.offsets.start,
            hole.positions.start
        );
        let id = segment.borrow().info.id;
        log.report_latent_damage(id, &problem);
        self.place
            .findings
            .get_or_insert_default()
            .push(ScrubFindingT {
                incarnation: log.name.incarnation,
                offset: hole.offsets.start,
            });
    }

    async fn until_due(&mut self) {
        while !self.place.is_under_way {
            // A start in the future is from a clock that was wrong, and says nothing.
            let age = Duration::from_millis(wall_ms().abs_diff(self.place.started_ms));
            match self
                .interval
                .checked_sub(age)
                .filter(|left| !left.is_zero())
            {
                Some(left) => sleep(left.min(CLOCK_INTERVAL)).await,
                None => {
                    self.place = ScrubPlaceT {
                        started_ms: wall_ms(),
                        finished_ms: self.place.finished_ms,
                        findings: self.place.findings.take(),
                        is_under_way: true,
                        ..Default::default()
                    }
                }
            }
        }
    }

    async fn pass(&mut self) {
        self.plan_rate();
        let mut logs: Vec<u64> = self.store.logs.borrow().keys().copied().collect();
        logs.retain(|&incarnation| incarnation >= self.place.incarnation);
        logs.sort_unstable();
        for &incarnation in &logs {
            if self.place.incarnation != incarnation {
                (self.place.incarnation, self.place.offset) = (incarnation, 0);
            }
            let log = self.store.logs.borrow().get(&incarnation).cloned();
            if let Some(log) = log {
                self.scrub_log(&log).await;
            }
            yield_if_due().await;
        }
        if !logs.is_empty() {
            persist(async || self.store.checkpoint().await).await;
        }
        (self.place.is_under_way, self.place.finished_ms) = (false, wall_ms());
        self.save().await;
    }

    async fn scrub_log(&mut self, log: &Log<S>) {
        // What is appended meanwhile is left to the next pass, or this one might never end.
        let end_offset = log.end_offset();
        loop {
            self.place.offset = self.place.offset.max(log.start_offset());
            if self.place.offset >= end_offset.min(log.end_offset()) || !self.store.holds(log) {
                return;
            }
            let segment = log.contents.borrow().segment_at(self.place.offset).cloned();
            self.scrub_segment(log, &segment.expect("the offset is within the log"))
                .await;
        }
    }

    /// Moves the place on, unless the segment has to be looked up again.
    async fn scrub_segment(&mut self, log: &Log<S>, segment: &SharedSegment) {
        let (store, info, last_cut) = (
            self.store.clone(),
            segment.borrow().info.clone(),
            log.last_cut(),
        );
        let is_damaged = || log.contents.borrow().damage.segments.contains_key(&info.id);
        if segment.borrow().written > 0 && !is_damaged() {
            let mut walk = match store.walk_file(log, segment, Some(self.place.offset)).await {
                Ok(walk) => walk,
                Err(error) => {
                    assert!(is_passing(&error), "an unreadable file is walked as a hole");
                    return sleep(RETRY_AFTER).await;
                }
            };
            self.owed_bytes += BLOCK as u64;
            while let Some(finding) = walk.next().await {
                if segment.borrow().deleted || log.last_cut() != last_cut {
                    return;
                }
                match finding {
                    Finding::Batch(batch) => {
                        self.place.offset = self.place.offset.max(batch.header.next_offset());
                        self.account(batch.header.size as u64).await;
                    }
                    Finding::Hole(hole) => {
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
        self.place.offset = self.place.offset.max(info.next_offset);
    }

    /// Pauses once for each read of the disk, for as long as the rate asks.
    async fn account(&mut self, bytes: u64) {
        self.store.stats.borrow_mut().scrubbed_bytes += bytes;
        self.owed_bytes += bytes;
        if self.owed_bytes >= super::examine::ONLINE_WINDOW_BYTES as u64 {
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
        let logs = self.store.logs.borrow();
        let bytes: u64 = logs.values().map(|log| log.size_bytes()).sum();
        let rate = bytes as f64 / (PLANNED_SHARE * self.interval.as_secs_f64());
        self.bytes_per_second = rate.max(LEAST_BYTES_PER_SECOND);
    }

    async fn save(&mut self) {
        self.saved_at = now();
        let mut findings = self.place.findings.take().unwrap_or_default();
        findings.retain(|it| self.locate(it).is_some_and(|(log, _)| log.is_damaged()));
        self.place.findings = Some(findings);
        let path = self.store.directory.join(PLACE_FILE);
        let save = async {
            let mut writer = RecordWriter::start(&*self.store.files.disk, &path).await?;
            writer
                .push(&to_bytes(|builder| self.place.pack(builder)))
                .await?;
            writer.finish().await
        };
        if let Err(error) = save.await {
            tracing::warn!(%error, "the scrubber cannot store its place, so a restart would repeat some of its work");
        }
    }
}
