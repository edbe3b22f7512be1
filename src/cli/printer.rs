//! Copying records from partitions to standard output, and knowing how far the output has got.

use std::cell::{Cell, RefCell};
use std::pin::pin;

use ringlane_client::{Client, Error, Fetched, Fetcher, Offsets, TopicPartition};
use tokio::sync::watch;

use super::record_format::Format;
use super::registry::Decoder;
use super::{Outcome, output};

/// Output is written in chunks of about this size, however far a batch inflates.
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    AtEnd,
    LimitReached,
    Stopped,
}

pub struct Printer {
    client: Client,
    format: Format,
    decoder: Decoder,
    ends: Option<Offsets>,
    records_left: Cell<u64>,
    printed: RefCell<Offsets>,
    stop: watch::Sender<bool>,
}

/// Text not yet written, and the offsets that writing it reaches.
#[derive(Default)]
struct Chunk {
    text: Vec<u8>,
    next_offsets: Vec<(TopicPartition, i64)>,
}

impl Printer {
    pub fn new(
        client: &Client,
        format: Format,
        decoder: Decoder,
        ends: Option<Offsets>,
        limit: Option<u64>,
    ) -> Self {
        Self {
            client: client.clone(),
            format,
            decoder,
            ends,
            records_left: Cell::new(limit.unwrap_or(u64::MAX)),
            printed: RefCell::default(),
            stop: watch::Sender::new(false),
        }
    }

    /// For each partition of the latest [`Printer::print`], the first offset not written out.
    pub fn printed(&self) -> Offsets {
        self.printed.borrow().clone()
    }

    /// Ends the latest [`Printer::print`] once what it has fetched is written.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }

    pub fn print(&self, starts: Offsets) -> impl Future<Output = Outcome<StopReason>> + use<'_> {
        self.stop.send_replace(false);
        self.printed.replace(starts);
        self.copy()
    }

    async fn copy(&self) -> Outcome<StopReason> {
        let mut unfinished = self.printed();
        unfinished.retain(|partition, offset| *offset < self.end_of(partition));
        let mut fetcher = Fetcher::open(&self.client, &unfinished).await?;
        let mut stop = self.stop.subscribe();
        let mut closed_pipe = pin!(output::closed_pipe());
        loop {
            if self.records_left.get() == 0 {
                return Ok(StopReason::LimitReached);
            }
            if self.ends.is_some() && unfinished.is_empty() {
                return Ok(StopReason::AtEnd);
            }
            let response = tokio::select! {
                biased;
                _ = stop.wait_for(|stop| *stop) => return Ok(StopReason::Stopped),
                error = &mut closed_pipe => return Err(error.into()),
                response = fetcher.next() => response?,
            };
            let mut chunk = Chunk::default();
            for fetched in &response {
                let partition = fetcher.partition(fetched.slot);
                self.add(partition, fetched, &mut chunk).await?;
                if fetched.next_offset >= self.end_of(partition) {
                    unfinished.remove(partition);
                }
            }
            self.write(chunk).await?;
        }
    }

    fn end_of(&self, partition: &TopicPartition) -> i64 {
        self.ends
            .as_ref()
            .map_or(i64::MAX, |ends| ends.get(partition).copied().unwrap_or(0))
    }

    async fn add(
        &self,
        partition: &TopicPartition,
        fetched: &Fetched,
        chunk: &mut Chunk,
    ) -> Outcome {
        let unreadable = |cause| Error::BadRecords {
            subject: partition.to_string(),
            cause,
        };
        let mut until = fetched.next_offset.min(self.end_of(partition));
        'batches: for batch in &fetched.batches {
            let mut records = batch.records().map_err(unreadable)?;
            while let Some(record) = records.next_record().map_err(unreadable)? {
                if record.offset < fetched.from_offset {
                    continue;
                }
                if record.offset >= until || self.records_left.get() == 0 {
                    until = until.min(record.offset);
                    break 'batches;
                }
                for id in self.decoder.missing(&record) {
                    self.decoder.load(id).await?;
                }
                self.format.print(
                    partition,
                    &record,
                    self.decoder.decode(&partition.topic, &record),
                    &mut chunk.text,
                )?;
                self.records_left.update(|left| left - 1);
                if chunk.text.len() >= CHUNK_BYTES {
                    chunk
                        .next_offsets
                        .push((partition.clone(), record.offset + 1));
                    self.write(std::mem::take(chunk)).await?;
                }
            }
        }
        chunk.next_offsets.push((partition.clone(), until));
        Ok(())
    }

    /// Writes on another thread, so that a slow reader does not hold up heartbeats.
    async fn write(&self, Chunk { text, next_offsets }: Chunk) -> Outcome {
        tokio::task::spawn_blocking(move || output::write(&text)).await??;
        self.printed.borrow_mut().extend(next_offsets);
        Ok(())
    }
}
