//! One consumer of a run: it checks and times every record of its partitions.

use ringlane_client as client;
use ringlane_client::{Fetcher, TopicPartition};
use ringlane_protocol::batch::BatchError;

use super::Error;
use super::payload::DecodedValue;
use super::run::{Run, RunState};

/// Reads until an error occurs. It never returns `Ok`.
pub async fn read(mut fetcher: Fetcher, group: usize, run: &Run) -> Result<(), Error> {
    let mut decoded_values = Vec::new();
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
                        decoded_values.push((
                            record.offset,
                            run.payload.read(record.value.unwrap_or_default()),
                        ));
                    }
                }
            }
            let (index, numbered) = (partition.partition as usize, run.numbered());
            let RunState {
                stats,
                positions,
                backlog,
            } = &mut *run.state();
            for (offset, decoded) in decoded_values.drain(..) {
                let is_intact = match (
                    backlog.as_mut().filter(|it| it.holds(index, offset)),
                    decoded,
                ) {
                    (Some(backlog), decoded) => backlog.arrived(decoded, now_us),
                    (None, DecodedValue::Ours(stamp)) => {
                        stamp.number.is_none_or(|number| number < numbered)
                            && stats.arrived(group, stamp, now_us)
                    }
                    (None, DecodedValue::Earlier(..) | DecodedValue::Foreign) => true,
                    (None, DecodedValue::Altered) => false,
                };
                if !is_intact {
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
                run.stop_writing();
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
