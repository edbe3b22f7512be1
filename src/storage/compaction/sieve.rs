//! Which records of a batch stay, and the batch that holds only those.

use super::key_map::KeyMap;
use super::outcomes::Fate;
use ringlane_protocol::batch::{Batch, BatchError, BatchHeader, NO_TIMESTAMP, Record};
use ringlane_protocol::compression::Deflater;
use ringlane_runtime::yield_if_due;

/// Compressed between two chances for other tasks to run.
const PIECE_BYTES: usize = 32 << 10;

pub(super) struct Sieve {
    pub keys: KeyMap,
    pub start_offset: i64,
    /// Tombstones before this offset go.
    pub expired_before: i64,
}

pub(super) struct Verdict {
    /// For each record of the batch.
    stays: Vec<bool>,
    kept: usize,
    kept_bytes: usize,
    dropped_bytes: usize,
    max_timestamp: i64,
}

impl Sieve {
    pub async fn judge(&self, batch: &Batch, fate: Fate) -> Result<Verdict, BatchError> {
        let mut verdict = Verdict {
            stays: Vec::new(),
            kept: 0,
            kept_bytes: 0,
            dropped_bytes: 0,
            max_timestamp: NO_TIMESTAMP,
        };
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            let stays = match fate {
                Fate::Stays => true,
                Fate::Goes => false,
                Fate::ByKey => self.keeps(&record),
            };
            verdict.stays.push(stays);
            if stays {
                verdict.kept += 1;
                verdict.kept_bytes += record.raw.len();
                verdict.max_timestamp = verdict.max_timestamp.max(record.timestamp);
            } else {
                verdict.dropped_bytes += record.raw.len();
            }
            yield_if_due().await;
        }
        Ok(verdict)
    }

    /// A record without a key, from before the topic was compacted, goes as it does in Kafka.
    fn keeps(&self, record: &Record) -> bool {
        let has_expired = record.value.is_none() && record.offset < self.expired_before;
        let is_latest = |key| !self.keys.has_later(key, record.offset);
        record.offset >= self.start_offset && !has_expired && record.key.is_some_and(is_latest)
    }
}

impl Verdict {
    pub fn is_empty(&self) -> bool {
        self.kept == 0
    }

    pub fn is_whole(&self) -> bool {
        self.kept == self.stays.len()
    }

    pub fn dropped_share(&self) -> f64 {
        self.dropped_bytes as f64 / (self.kept_bytes + self.dropped_bytes).max(1) as f64
    }

    /// The batch keeps its offsets, its producer and, unless it is emptied, its codec.
    pub async fn apply(self, mut batch: Batch) -> Result<Batch, BatchError> {
        if self.is_whole() {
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
        batch.header.max_timestamp = self.max_timestamp;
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
