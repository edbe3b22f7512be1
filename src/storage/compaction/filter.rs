//! Decides which records of a batch the log cleaner keeps, and builds the batch that holds only those.

use std::ops::Range;

use ringlane_protocol::batch::{Batch, BatchError, BatchHeader};
use ringlane_protocol::{Offset, Timestamp};

use crate::compaction::CompactError;
use crate::compaction::keys::KeyHasher;
use crate::compaction::recompress::{KeptRecords, recompress};
use crate::compaction::superseded::Superseded;
use crate::compaction::transactions::BatchRetention;
use crate::log::producer_tracker::ProducerTracker;

/// Takes batches in ascending order. A clone goes on from the same place by itself.
pub(super) struct RecordFilter<'a, S> {
    pub hasher: KeyHasher,
    pub superseded: Superseded<'a, S>,
    pub start_offset: Offset,
    /// Tombstones before this offset are removed.
    pub expired_before: Offset,
}

impl<S> Clone for RecordFilter<'_, S> {
    fn clone(&self) -> Self {
        Self {
            superseded: self.superseded.clone(),
            ..*self
        }
    }
}

#[derive(Default)]
pub(super) struct FilteredBatch {
    kept: KeptRecords,
    kept_count: i32,
    dropped_count: i32,
    dropped_bytes: usize,
    max_timestamp: Option<Timestamp>,
}

impl<S: ProducerTracker> RecordFilter<'_, S> {
    /// Whether the next batches, up to the end of `offsets`, need not be read: they stay as they are, and none is
    /// transactional.
    pub fn is_known_to_keep(&self, offsets: Range<Offset>) -> bool {
        offsets.start >= self.start_offset.max(self.expired_before)
            && matches!(&self.superseded, Superseded::OnDisk(it) if it.changes_nothing_before(offsets.end))
    }

    pub async fn filter_batch(
        &mut self,
        batch: &Batch,
        retention: BatchRetention,
    ) -> Result<FilteredBatch, CompactError> {
        let mut filtered = FilteredBatch::default();
        match retention {
            BatchRetention::Keep => filtered.kept_count = batch.header.record_count,
            BatchRetention::Discard => {
                filtered.dropped_count = batch.header.record_count;
                filtered.dropped_bytes = batch.body.len();
            }
            BatchRetention::ByKey => self.filter_records(batch, &mut filtered).await?,
        }
        Ok(filtered)
    }

    async fn filter_records(
        &mut self,
        batch: &Batch,
        filtered: &mut FilteredBatch,
    ) -> Result<(), CompactError> {
        let mut records = batch.record_stream()?;
        while !records.is_finished() {
            let (record, key) = self.hasher.read(&mut records).await?;
            let has_expired = !record.has_value && record.offset < self.expired_before;
            // A record without a key, from before the topic was compacted, goes as it does in Kafka.
            let stays = record.has_key
                && record.offset >= self.start_offset
                && !has_expired
                && !self.superseded.contains(key, record.offset).await?;
            if stays {
                let index = filtered.kept_count + filtered.dropped_count;
                filtered.kept.insert(index as usize, record.bytes);
                filtered.kept_count += 1;
                filtered.max_timestamp = filtered.max_timestamp.max(record.timestamp);
            } else {
                filtered.dropped_count += 1;
                filtered.dropped_bytes += record.bytes;
            }
        }
        Ok(())
    }
}

impl FilteredBatch {
    pub fn is_empty(&self) -> bool {
        self.kept_count == 0
    }

    pub fn is_unchanged(&self) -> bool {
        self.dropped_count == 0
    }

    pub fn dropped_share(&self) -> f64 {
        self.dropped_bytes as f64 / (self.kept.bytes() + self.dropped_bytes).max(1) as f64
    }

    /// The batch keeps its offsets, its producer and, unless it is emptied, its codec. `None` if it would grow too
    /// much.
    pub async fn apply(self, original: &Batch) -> Result<Option<Batch>, BatchError> {
        let mut batch = original.clone();
        if self.is_unchanged() {
            return Ok(Some(batch));
        } else if self.is_empty() {
            batch.header.attributes &= !BatchHeader::COMPRESSION_MASK;
            batch.body = Default::default();
        } else if let Some(body) = recompress(original, &self.kept).await? {
            batch.body = body.into();
        } else {
            return Ok(None);
        }
        batch.header.record_count = self.kept_count;
        batch.header.max_timestamp = Timestamp::to_raw(self.max_timestamp);
        batch.seal();
        Ok(Some(batch))
    }
}
