//! Building batches from records.

use bytes::{BufMut, Bytes, BytesMut};

use super::header::write_checksum;
use super::{BatchHeader, Compression, HEADER_BYTES, Header};
use crate::varint;

/// The producer id, epoch and first sequence number of a batch (KIP-98).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
    pub base_sequence: i32,
    pub transactional: bool,
}

impl Producer {
    /// A producer that is not idempotent.
    pub const NONE: Self = Self {
        id: -1,
        epoch: -1,
        base_sequence: -1,
        transactional: false,
    };
}

/// Collects records into one batch after another. A finished batch is a slice of the builder's
/// buffer, which is used again if the batch has been dropped by the time that room runs out.
#[derive(Debug, Default)]
pub struct BatchBuilder {
    compression: Compression,
    /// Empty, or room for the header and then the records.
    buffer: BytesMut,
    record_count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl BatchBuilder {
    pub fn new(compression: Compression) -> Self {
        Self {
            compression,
            ..Self::default()
        }
    }

    pub fn record_count(&self) -> i32 {
        self.record_count
    }

    pub fn is_empty(&self) -> bool {
        self.record_count == 0
    }

    /// The size of the batch so far, before compression.
    pub fn size(&self) -> usize {
        self.buffer.len().max(HEADER_BYTES)
    }

    /// The size that the batch would have with this record, before compression.
    pub fn size_with(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> usize {
        let length = self.record_length(timestamp, key, value, headers);
        self.size() + signed_len(length as i64) + length
    }

    /// Makes room for the batch to reach `size` bytes without being moved.
    pub fn reserve(&mut self, size: usize) {
        self.buffer.reserve(size.saturating_sub(self.buffer.len()));
    }

    /// The size that the batch can reach without being moved.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) {
        let length = self.record_length(timestamp, key, value, headers);
        self.reserve(self.size() + signed_len(length as i64) + length);
        if self.is_empty() {
            self.buffer.put_bytes(0, HEADER_BYTES);
            self.base_timestamp = timestamp;
            self.max_timestamp = timestamp;
        }
        let out = &mut self.buffer;
        put_signed(out, length as i64);
        out.put_u8(0);
        put_signed(out, timestamp.wrapping_sub(self.base_timestamp));
        put_signed(out, self.record_count.into());
        put_nullable(out, key);
        put_nullable(out, value);
        put_signed(out, headers.len() as i64);
        for header in headers {
            put_nullable(out, Some(header.key));
            put_nullable(out, header.value);
        }
        self.record_count += 1;
        self.max_timestamp = self.max_timestamp.max(timestamp);
    }

    /// Returns the whole batch, with base offset 0, and leaves the builder empty.
    pub fn finish(&mut self, producer: Producer) -> Bytes {
        self.buffer.resize(self.size(), 0);
        let mut batch = self.buffer.split();
        if self.compression != Compression::None {
            let mut compressed = vec![0; HEADER_BYTES];
            self.compression
                .compress(&batch[HEADER_BYTES..], &mut compressed);
            batch = Bytes::from(compressed).into();
        }
        let record_count = std::mem::take(&mut self.record_count);
        let transactional = if producer.transactional {
            BatchHeader::TRANSACTIONAL
        } else {
            0
        };
        let header = BatchHeader {
            base_offset: 0,
            size: batch.len(),
            leader_epoch: -1,
            crc: 0,
            attributes: self.compression as i16 | transactional,
            last_offset_delta: record_count - 1,
            base_timestamp: self.base_timestamp,
            max_timestamp: self.max_timestamp,
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            base_sequence: producer.base_sequence,
            record_count,
        };
        batch[..HEADER_BYTES].copy_from_slice(&header.to_bytes());
        write_checksum(&mut batch);
        batch.freeze()
    }

    /// The next record's bytes after its length.
    #[inline]
    fn record_length(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> usize {
        let timestamp_delta = if self.is_empty() {
            0
        } else {
            timestamp.wrapping_sub(self.base_timestamp)
        };
        let header_bytes: usize = headers
            .iter()
            .map(|header| nullable_len(Some(header.key)) + nullable_len(header.value))
            .sum();
        1 + signed_len(timestamp_delta)
            + signed_len(self.record_count.into())
            + nullable_len(key)
            + nullable_len(value)
            + signed_len(headers.len() as i64)
            + header_bytes
    }
}

fn signed_len(value: i64) -> usize {
    varint::encoded_len(varint::zigzag(value))
}

fn nullable_len(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| signed_len(bytes.len() as i64) + bytes.len())
}

fn put_signed(out: &mut BytesMut, value: i64) {
    varint::write(out, varint::zigzag(value));
}

fn put_nullable(out: &mut BytesMut, bytes: Option<&[u8]>) {
    put_signed(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}
