//! Builds the body of a batch from some of its records, piece by piece.
//!
//! The result can be far larger than the original, whose producer may have compressed with a larger window.

use ringlane_protocol::batch::{Batch, BatchError, Compression, RecordStream};
use ringlane_protocol::compression::Deflater;
use ringlane_runtime::yield_if_due;

/// This many bytes are compressed between two chances for other tasks to run.
const PIECE_BYTES: usize = 32 << 10;
/// A body may grow to twice its size and this much more.
const ALLOWED_GROWTH_BYTES: usize = 1 << 20;
/// A trial compresses this many bytes at a time: enough to do about as well as on the whole.
const TRIAL_BYTES: usize = 1 << 20;

/// A set of a batch's records.
#[derive(Default)]
pub(super) struct KeptRecords {
    /// One bit for each record, since a small batch can inflate to millions.
    bits: Vec<u64>,
    bytes: usize,
}

impl KeptRecords {
    /// Call in ascending order.
    pub fn insert(&mut self, index: usize, bytes: usize) {
        self.bits.resize(index / 64 + 1, 0);
        self.bits[index / 64] |= 1 << (index % 64);
        self.bytes += bytes;
    }

    /// Before compression.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn contains(&self, index: usize) -> bool {
        (self.bits.get(index / 64)).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }
}

/// `None` if the body would grow too much. Test:
/// `a_batch_that_would_grow_stays_whole_and_keeps_its_tombstones_from_expiring`.
pub(super) async fn recompress(
    batch: &Batch,
    kept: &KeptRecords,
) -> Result<Option<Vec<u8>>, BatchError> {
    let most_bytes = 2 * batch.body.len() + ALLOWED_GROWTH_BYTES;
    if kept.bytes > most_bytes && !fits(batch, kept, most_bytes).await? {
        return Ok(None);
    }
    let mut body = Vec::with_capacity(kept.bytes.min(batch.body.len()));
    let mut source = KeptBytes::new(batch, kept)?;
    source.compress(kept.bytes, &mut body).await?;
    Ok(Some(body))
}

/// Finds the compressed size without holding the result.
async fn fits(batch: &Batch, kept: &KeptRecords, most_bytes: usize) -> Result<bool, BatchError> {
    let (mut source, mut out, mut bytes) = (KeptBytes::new(batch, kept)?, Vec::new(), 0);
    for start in (0..kept.bytes).step_by(TRIAL_BYTES) {
        out.clear();
        let count = TRIAL_BYTES.min(kept.bytes - start);
        source.compress(count, &mut out).await?;
        bytes += out.len();
        if bytes > most_bytes {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The kept records as one stream of bytes.
struct KeptBytes<'a> {
    codec: Compression,
    records: RecordStream,
    kept: &'a KeptRecords,
    index: usize,
    pending: Vec<u8>,
}

impl<'a> KeptBytes<'a> {
    fn new(batch: &Batch, kept: &'a KeptRecords) -> Result<Self, BatchError> {
        Ok(Self {
            codec: batch.header.compression()?,
            records: batch.record_stream()?,
            kept,
            index: 0,
            pending: Vec::new(),
        })
    }

    /// Appends the next `count` bytes to `out`, compressed by themselves.
    async fn compress(&mut self, count: usize, out: &mut Vec<u8>) -> Result<(), BatchError> {
        let mut deflater = Deflater::new(self.codec, count, out);
        for start in (0..count).step_by(PIECE_BYTES) {
            let piece_bytes = PIECE_BYTES.min(count - start);
            while self.pending.len() < piece_bytes {
                let stays = self.kept.contains(self.index);
                let is_last_piece = self.records.copy_piece(|bytes| {
                    if stays {
                        self.pending.extend_from_slice(bytes);
                    }
                })?;
                self.index += usize::from(is_last_piece);
                yield_if_due().await;
            }
            deflater.push(&self.pending[..piece_bytes]);
            self.pending.drain(..piece_bytes);
        }
        deflater.finish();
        Ok(())
    }
}
