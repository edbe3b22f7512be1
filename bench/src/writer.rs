//! One producer of a run: it writes records as they fall due and times their acknowledgements.

use std::collections::VecDeque;

use ringlane_client::{Acknowledged, NewRecord, Producer, REQUEST_BYTES};
use ringlane_protocol::batch::HEADER_BYTES;
use tokio::sync::Mutex;

use super::Error;
use super::payload::{Payload, Stamp};
use super::run::Run;
use super::schedule::{Next, Schedule};
use super::timer::Timer;

/// Keyed records are spread thin, so a saturated producer holds some back to let batches fill, as
/// real ones do. This is enough for 250 partitions at Java's default batch size.
const KEYED_BACKLOG_BYTES: usize = 4 << 20;
const TURN_BYTES: usize = 512 << 10;

/// Neighbouring records of one partition that were due together.
struct Unacknowledged {
    due_us: u64,
    counted: bool,
    records: u64,
}

pub struct Writer {
    producer: Producer,
    schedule: Schedule,
    payload: Payload,
    random: fastrand::Rng,
    bytes_in_turn: usize,
    /// By partition, oldest first.
    unacknowledged: Vec<VecDeque<Unacknowledged>>,
}

impl Writer {
    pub fn new(producer: Producer, schedule: Schedule, run: &Run) -> Self {
        let unacknowledged = run
            .topic
            .partitions
            .iter()
            .map(|_| VecDeque::new())
            .collect();
        Self {
            producer,
            schedule,
            payload: run.payload.clone(),
            random: fastrand::Rng::new(),
            bytes_in_turn: 0,
            unacknowledged,
        }
    }

    /// Busy producers take turns, with the consumers between them. Otherwise many producers would starve the
    /// few consumers on their thread.
    pub async fn run(mut self, run: &Run, turn: &Mutex<()>) -> Result<(), Error> {
        let mut timer = Timer::new().map_err(Error::Timer)?;
        let mut acknowledged = Vec::new();
        loop {
            let stopped_by = self.write_due(run);
            if self.bytes_in_turn >= TURN_BYTES {
                self.bytes_in_turn = 0;
                let _turn = turn.lock().await;
                tokio::task::yield_now().await;
                continue;
            }
            if stopped_by == Some(Next::Finished) && self.producer.unacknowledged_records() == 0 {
                return Ok(());
            }
            let progress = self.producer.progress(&mut acknowledged);
            if let Some(Next::NotBefore(due_us)) = stopped_by {
                tokio::select! {
                    biased;
                    outcome = progress => outcome?,
                    outcome = async { timer.wait(due_us, run.now_us()).await } => outcome.map_err(Error::Timer)?,
                }
            } else {
                progress.await?;
            }
            self.record_acknowledgements(run, acknowledged.drain(..));
        }
    }

    /// Writes what is due while there is room. `None` if room or the turn ran out first.
    ///
    /// Records that find no room stay due, so a stalled broker costs no memory and hides no latency.
    fn write_due(&mut self, run: &Run) -> Option<Next> {
        if run.is_writing_stopped() {
            return Some(Next::Finished);
        }
        let room = self.room(run);
        let now_us = run.now_us();
        while self.producer.unsent_bytes() < room && self.bytes_in_turn < TURN_BYTES {
            let (due_us, counted) = match self.schedule.next(now_us) {
                Next::Record { due_us, counted } => (due_us, counted),
                other => return Some(other),
            };
            let key = run
                .workload
                .keys
                .map(|keys| self.random.u64(..keys).to_be_bytes());
            let number = counted.then(|| run.next_number());
            let record = NewRecord {
                timestamp: run.timestamp_ms(due_us),
                key: key.as_ref().map(|key| &key[..]),
                value: Some(self.payload.stamped(Stamp { number, due_us })),
                headers: &[],
            };
            self.bytes_in_turn += run.workload.record_bytes;
            let queue = &mut self.unacknowledged[self.producer.push(None, record)];
            match queue.back_mut() {
                Some(last) if (last.due_us, last.counted) == (due_us, counted) => last.records += 1,
                _ => queue.push_back(Unacknowledged {
                    due_us,
                    counted,
                    records: 1,
                }),
            }
        }
        None
    }

    /// Enough unsent bytes to fill each free request, without the batches still being filled.
    fn room(&self, run: &Run) -> usize {
        let free_requests = self.producer.free_requests();
        let batch = run
            .workload
            .batch_bytes
            .max(HEADER_BYTES + run.workload.record_bytes);
        let one_batch_each = batch * self.unacknowledged.len();
        let filling = match run.workload.keys {
            _ if free_requests == 0 => 0,
            Some(_) => one_batch_each.min(KEYED_BACKLOG_BYTES),
            None => batch,
        };
        free_requests * one_batch_each.min(REQUEST_BYTES) + filling
    }

    fn record_acknowledgements(
        &mut self,
        run: &Run,
        acknowledged: impl Iterator<Item = Acknowledged>,
    ) {
        let now_us = run.now_us();
        let stats = &mut run.state().stats;
        for Acknowledged { partition, records } in acknowledged {
            let queue = &mut self.unacknowledged[partition];
            let mut left = records as u64;
            while left > 0 {
                let oldest = queue
                    .front_mut()
                    .expect("only what was written is acknowledged");
                let records = left.min(oldest.records);
                stats.acknowledged(records, oldest.due_us, oldest.counted, now_us);
                oldest.records -= records;
                left -= records;
                queue.pop_front_if(|oldest| oldest.records == 0);
            }
        }
    }
}
