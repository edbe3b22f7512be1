//! One producer of a run: it writes records as they fall due and times their acknowledgements.

use std::collections::VecDeque;

use super::alarm::Alarm;
use super::payload::{Payload, Stamp};
use super::schedule::{Next, Schedule};
use super::{Error, Run};
use crate::client::{Acknowledged, NewRecord, Producer, REQUEST_BYTES};
use crate::protocol::batch::HEADER_BYTES;

/// Keyed records are spread thin, so a saturated producer holds some back to let batches fill, as
/// real ones do. This is enough for 250 partitions at Java's default batch size.
const KEYED_BACKLOG_BYTES: usize = 4 << 20;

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
    /// By partition, oldest first.
    unacknowledged: Vec<VecDeque<Unacknowledged>>,
}

impl Writer {
    pub fn new(
        producer: Producer,
        schedule: Schedule,
        payload: Payload,
        partitions: usize,
    ) -> Self {
        let unacknowledged = (0..partitions).map(|_| VecDeque::new()).collect();
        Self {
            producer,
            schedule,
            payload,
            random: fastrand::Rng::new(),
            unacknowledged,
        }
    }

    pub async fn run(mut self, run: &Run) -> Result<(), Error> {
        let mut alarm = Alarm::new().map_err(Error::Timer)?;
        let mut acknowledged = Vec::new();
        loop {
            let stopped_by = self.write_due(run);
            if stopped_by == Some(Next::Finished) && self.producer.unacknowledged_records() == 0 {
                return Ok(());
            }
            let progress = self.producer.progress(&mut acknowledged);
            if let Some(Next::NotBefore(due_us)) = stopped_by {
                tokio::select! {
                    biased;
                    outcome = progress => outcome?,
                    outcome = async { alarm.wait(due_us, run.now_us()).await } => outcome.map_err(Error::Timer)?,
                }
            } else {
                progress.await?;
            }
            self.note(run, acknowledged.drain(..));
        }
    }

    /// Writes what is due while there is room. `None` if room ran out first.
    ///
    /// Records that find no room stay due, so a stalled broker costs no memory and hides no latency.
    fn write_due(&mut self, run: &Run) -> Option<Next> {
        if run.interrupted.get() {
            return Some(Next::Finished);
        }
        let room = self.room(run);
        let now_us = run.now_us();
        let mut tally = run.tally.borrow_mut();
        while self.producer.unsent_bytes() < room {
            let (due_us, counted) = match self.schedule.next(now_us) {
                Next::Record { due_us, counted } => (due_us, counted),
                other => return Some(other),
            };
            let key = run
                .workload
                .keys
                .map(|keys| self.random.u64(..keys).to_be_bytes());
            let number = counted.then(|| tally.next_number());
            let record = NewRecord {
                timestamp: run.timestamp_ms(due_us),
                key: key.as_ref().map(|key| &key[..]),
                value: Some(self.payload.stamped(Stamp { number, due_us })),
                headers: &[],
            };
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

    fn note(&mut self, run: &Run, acknowledged: impl Iterator<Item = Acknowledged>) {
        let now_us = run.now_us();
        let mut tally = run.tally.borrow_mut();
        for Acknowledged { partition, records } in acknowledged {
            let queue = &mut self.unacknowledged[partition];
            let mut left = records as u64;
            while left > 0 {
                let oldest = queue
                    .front_mut()
                    .expect("only what was written is acknowledged");
                let records = left.min(oldest.records);
                tally.acknowledged(records, oldest.due_us, oldest.counted, now_us);
                oldest.records -= records;
                left -= records;
                queue.pop_front_if(|oldest| oldest.records == 0);
            }
        }
    }
}
