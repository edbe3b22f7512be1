//! Decides which records of a batch the log cleaner keeps, and builds the batch that holds only those.

use ringlane_protocol::batch::{Batch, BatchError, BatchHeader, Record};
use ringlane_protocol::compression::Deflater;
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::yield_if_due;

use crate::compaction::offset_map::OffsetMap;
use crate::compaction::transactions::BatchRetention;

/// This many bytes are compressed between two chances for other tasks to run.
const PIECE_BYTES: usize = 32 << 10;

pub(super) struct RecordFilter {
    pub keys: OffsetMap,
    pub start_offset: Offset,
    /// Tombstones before this offset are removed.
    pub expired_before: Offset,
}

pub(super) struct FilteredBatch {
    /// Whether each record of the batch is kept.
    stays: Vec<bool>,
    kept: usize,
    kept_bytes: usize,
    dropped_bytes: usize,
    max_timestamp: Option<Timestamp>,
}

impl RecordFilter {
    pub async fn filter_batch(
        &self,
        batch: &Batch,
        retention: BatchRetention,
    ) -> Result<FilteredBatch, BatchError> {
        let mut filtered = FilteredBatch {
            stays: Vec::new(),
            kept: 0,
            kept_bytes: 0,
            dropped_bytes: 0,
            max_timestamp: None,
        };
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            let stays = match retention {
                BatchRetention::Keep => true,
                BatchRetention::Discard => false,
                BatchRetention::ByKey => self.keeps(&record),
            };
            filtered.stays.push(stays);
            if stays {
                filtered.kept += 1;
                filtered.kept_bytes += record.raw.len();
                filtered.max_timestamp = filtered.max_timestamp.max(record.timestamp());
            } else {
                filtered.dropped_bytes += record.raw.len();
            }
            yield_if_due().await;
        }
        Ok(filtered)
    }

    /// A record without a key, from before the topic was compacted, goes as it does in Kafka.
    fn keeps(&self, record: &Record) -> bool {
        let has_expired = record.value.is_none() && record.offset() < self.expired_before;
        let is_latest = |key| !self.keys.has_later(key, record.offset());
        record.offset() >= self.start_offset && !has_expired && record.key.is_some_and(is_latest)
    }
}

impl FilteredBatch {
    pub fn is_empty(&self) -> bool {
        self.kept == 0
    }

    pub fn is_unchanged(&self) -> bool {
        self.kept == self.stays.len()
    }

    pub fn dropped_share(&self) -> f64 {
        self.dropped_bytes as f64 / (self.kept_bytes + self.dropped_bytes).max(1) as f64
    }

    /// The batch keeps its offsets, its producer and, unless it is emptied, its codec.
    pub async fn apply(self, mut batch: Batch) -> Result<Batch, BatchError> {
        if self.is_unchanged() {
            return Ok(batch);
        }
        if self.is_empty() {
            batch.header.attributes &= !BatchHeader::COMPRESSION_MASK;
        }
        batch.body = match self.is_empty() {
            true => Default::default(),
            false => self.kept_records(&batch).await?.into(),
        };
        batch.header.record_count = self.kept as i32;
        batch.header.max_timestamp = Timestamp::to_raw(self.max_timestamp);
        batch.seal();
        Ok(batch)
    }

    async fn kept_records(&self, batch: &Batch) -> Result<Vec<u8>, BatchError> {
        let (mut body, mut piece) = (Vec::new(), Vec::new());
        let mut deflater = Deflater::new(batch.header.compression()?, self.kept_bytes, &mut body);
        let (mut records, mut stays) = (batch.records()?, self.stays.iter());
        while let Some(record) = records.next_record()? {
            let kept = if stays.next() == Some(&true) {
                record.raw
            } else {
                &[]
            };
            for part in kept.chunks(PIECE_BYTES) {
                if piece.len() + part.len() > PIECE_BYTES {
                    deflater.push(&piece);
                    piece.clear();
                    yield_if_due().await;
                }
                piece.extend_from_slice(part);
            }
            yield_if_due().await;
        }
        deflater.push(&piece);
        deflater.finish();
        Ok(body)
    }
}
