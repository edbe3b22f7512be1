//! One consumer of a run: it checks and times every record of its partitions.

use super::payload::{Payload, Reading};
use super::{Error, Run};
use crate::client::{self, Fetched, Fetcher, TopicPartition};

/// Ends only by failing.
pub async fn read(mut fetcher: Fetcher, payload: Payload, run: &Run) -> Result<(), Error> {
    loop {
        let response = fetcher.next().await?;
        let now_us = run.now_us();
        for fetched in response {
            let partition = fetcher.partition(fetched.slot);
            check(&fetched, partition, &payload, run, now_us)?;
            run.positions.borrow_mut()[partition.partition as usize] = fetched.next_offset;
        }
    }
}

fn check(
    fetched: &Fetched,
    partition: &TopicPartition,
    payload: &Payload,
    run: &Run,
    now_us: u64,
) -> Result<(), Error> {
    let unreadable = |cause| client::Error::BadRecords {
        subject: partition.to_string(),
        cause,
    };
    let mut tally = run.tally.borrow_mut();
    for batch in &fetched.batches {
        let mut records = batch.records().map_err(unreadable)?;
        while let Some(record) = records.next_record().map_err(unreadable)? {
            if record.offset < fetched.from_offset {
                continue;
            }
            let is_sound = match payload.read(record.value.unwrap_or_default()) {
                Reading::Ours(stamp) => tally.arrived(stamp, now_us),
                Reading::Foreign => true,
                Reading::Altered => false,
            };
            if !is_sound {
                return Err(Error::Altered {
                    partition: partition.clone(),
                    offset: record.offset,
                });
            }
        }
    }
    Ok(())
}
