//! One transactional producer of a run: it writes a few records, commits them, and starts again.

use ringlane_client::{NewRecord, Producer};

use super::Error;
use super::payload::Stamp;
use super::run::Run;
use super::schedule::{Next, Schedule};
use super::timer::Timer;

pub async fn transact(
    mut producer: Producer,
    mut schedule: Schedule,
    size: usize,
    run: &Run,
) -> Result<(), Error> {
    let (mut timer, mut acknowledged) = (Timer::new().map_err(Error::Timer)?, Vec::new());
    let (mut stamps, mut is_finished) = (Vec::with_capacity(size), false);
    let mut payload = run.payload.clone();
    while !is_finished && !run.is_writing_stopped() {
        while stamps.len() < size && !is_finished {
            match schedule.next(run.now_us()) {
                Next::Record { due_us, counted } => {
                    let key = run
                        .workload
                        .keys
                        .map(|keys| fastrand::u64(..keys).to_be_bytes());
                    let number = counted.then(|| run.next_number());
                    stamps.push(Stamp { number, due_us });
                    let record = NewRecord {
                        timestamp: run.timestamp_ms(due_us),
                        key: key.as_ref().map(|key| &key[..]),
                        value: Some(payload.stamped(Stamp { number, due_us })),
                        headers: &[],
                    };
                    producer.push(None, record);
                }
                Next::NotBefore(due_us) => timer
                    .wait(due_us, run.now_us())
                    .await
                    .map_err(Error::Timer)?,
                Next::Finished => is_finished = true,
            }
        }
        if stamps.is_empty() {
            break;
        }
        while producer.unacknowledged_records() > 0 {
            producer.progress(&mut acknowledged).await?;
        }
        acknowledged.clear();
        if run.workload.consumers > 0 {
            let numbers = stamps.iter().filter_map(|stamp| stamp.number);
            run.state().stats.committing(numbers, run.now_us());
        }
        producer.commit().await?;
        let (now_us, stats) = (run.now_us(), &mut run.state().stats);
        for Stamp { number, due_us } in stamps.drain(..) {
            stats.acknowledged(1, due_us, number.is_some(), now_us);
        }
    }
    Ok(())
}
