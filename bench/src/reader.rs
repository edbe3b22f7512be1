//! One consumer of a run: it checks and times every record of its partitions.

use super::Error;
use super::payload::Reading;
use super::run::{Ledger, Run};
use ringlane_client as client;
use ringlane_client::{Fetcher, TopicPartition};
use ringlane_protocol::batch::BatchError;

/// Ends only by failing.
pub async fn read(mut fetcher: Fetcher, group: usize, run: &Run) -> Result<(), Error> {
    let mut readings = Vec::new();
    loop {
        let response = fetcher.next().await?;
        let now_us = run.now_us();
        for fetched in response {
            let partition = fetcher.partition(fetched.slot);
            let unreadable = |cause| unreadable(partition, cause);
            for batch in &fetched.batches {
                let mut records = batch.records().map_err(unreadable)?;
                while let Some(record) = records.next_record().map_err(unreadable)? {
                    if record.offset >= fetched.from_offset {
                        readings.push((
                            record.offset,
                            run.payload.read(record.value.unwrap_or_default()),
                        ));
                    }
                }
            }
            let (index, numbered) = (partition.partition as usize, run.numbered());
            let Ledger {
                tally,
                positions,
                backlog,
            } = &mut *run.ledger();
            for (offset, reading) in readings.drain(..) {
                let is_sound = match (
                    backlog.as_mut().filter(|it| it.holds(index, offset)),
                    reading,
                ) {
                    (Some(backlog), reading) => backlog.arrived(reading, now_us),
                    (None, Reading::Ours(stamp)) => {
                        stamp.number.is_none_or(|number| number < numbered)
                            && tally.arrived(group, stamp, now_us)
                    }
                    (None, Reading::Earlier(..) | Reading::Foreign) => true,
                    (None, Reading::Altered) => false,
                };
                if !is_sound {
                    return Err(Error::Altered {
                        partition: partition.clone(),
                        offset,
                    });
                }
            }
            positions[group][index] = fetched.next_offset;
            if backlog
                .as_ref()
                .is_some_and(|it| it.is_drained(&positions[group]))
            {
                run.cut_short();
            }
        }
    }
}

fn unreadable(partition: &TopicPartition, cause: BatchError) -> client::Error {
    client::Error::BadRecords {
        subject: partition.to_string(),
        cause,
    }
}
