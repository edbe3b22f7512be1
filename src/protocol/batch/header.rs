//! The fixed header of a batch, and its checksum.

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest};

use super::{BatchError, Compression};
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};

pub const HEADER_BYTES: usize = 61;
/// The base offset and the length, which the length does not count.
const PREFIX_BYTES: usize = 12;
/// The magic byte is at this position in every format, so that older formats can be recognised.
const MAGIC_POSITION: usize = 16;
const MAGIC: i8 = 2;
/// The checksum covers the attributes and all that follows.
const CHECKED_FROM: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: i64,
    /// The whole batch, header included.
    pub size: usize,
    pub leader_epoch: i32,
    /// Covers the fields below, and the body.
    pub crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl BatchHeader {
    pub const COMPRESSION_MASK: i16 = 0b111;
    pub const LOG_APPEND_TIME: i16 = 1 << 3;
    pub const TRANSACTIONAL: i16 = 1 << 4;
    pub const CONTROL: i16 = 1 << 5;

    /// Reads the first [`HEADER_BYTES`] of `bytes`. The rest of the batch need not be there.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, BatchError> {
        match bytes.get(MAGIC_POSITION).map(|&magic| magic as i8) {
            Some(MAGIC) | None => {}
            Some(magic) => return Err(BatchError::UnsupportedMagic(magic)),
        }
        let Some(mut fields) = bytes.get(..HEADER_BYTES) else {
            return Err(BatchError::Truncated {
                needed: HEADER_BYTES,
                present: bytes.len(),
            });
        };
        let base_offset = fields.get_i64();
        let length = fields.get_i32();
        if length < (HEADER_BYTES - PREFIX_BYTES) as i32 {
            return Err(BatchError::BadLength(length));
        }
        let leader_epoch = fields.get_i32();
        fields.advance(size_of_val(&MAGIC));
        Ok(Self {
            base_offset,
            size: PREFIX_BYTES + length as usize,
            leader_epoch,
            crc: fields.get_u32(),
            attributes: fields.get_i16(),
            last_offset_delta: fields.get_i32(),
            base_timestamp: fields.get_i64(),
            max_timestamp: fields.get_i64(),
            producer_id: fields.get_i64(),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            record_count: fields.get_i32(),
        })
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let mut fields = &mut bytes[..];
        fields.put_i64(self.base_offset);
        fields.put_i32(self.size.saturating_sub(PREFIX_BYTES) as i32);
        fields.put_i32(self.leader_epoch);
        fields.put_i8(MAGIC);
        fields.put_u32(self.crc);
        fields.put_i16(self.attributes);
        fields.put_i32(self.last_offset_delta);
        fields.put_i64(self.base_timestamp);
        fields.put_i64(self.max_timestamp);
        fields.put_i64(self.producer_id);
        fields.put_i16(self.producer_epoch);
        fields.put_i32(self.base_sequence);
        fields.put_i32(self.record_count);
        bytes
    }

    pub fn last_offset(&self) -> i64 {
        self.base_offset.wrapping_add(self.last_offset_delta.into())
    }

    pub fn next_offset(&self) -> i64 {
        self.last_offset().wrapping_add(1)
    }

    /// The last record's sequence number, or -1 if the batch has none.
    pub fn last_sequence(&self) -> i32 {
        if self.base_sequence < 0 {
            -1
        } else {
            sequence_after(self.base_sequence, self.last_offset_delta)
        }
    }

    pub fn is_control(&self) -> bool {
        self.attributes & Self::CONTROL != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & Self::TRANSACTIONAL != 0
    }

    pub fn has_log_append_time(&self) -> bool {
        self.attributes & Self::LOG_APPEND_TIME != 0
    }

    pub fn compression(&self) -> Result<Compression, BatchError> {
        let id = self.attributes & Self::COMPRESSION_MASK;
        Compression::from_id(id).ok_or(BatchError::UnknownCompression(id))
    }

    /// The codec of the batch that `bytes` starts with, without parsing the rest of its header.
    #[inline]
    pub fn peek_compression(bytes: &[u8]) -> Option<Compression> {
        /// The low byte of the attributes.
        const CODEC_AT: usize = 22;
        let header = bytes.first_chunk::<HEADER_BYTES>()?;
        Compression::from_id(i16::from(header[CODEC_AT]) & Self::COMPRESSION_MASK)
    }

    /// The CRC-32C that belongs in `crc` for this header and `body`.
    pub fn checksum(&self, body: &[u8]) -> u32 {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&self.to_bytes()[CHECKED_FROM..]);
        digest.update(body);
        digest.finalize() as u32
    }
}

/// The sequence number `count` records after `sequence`. After `i32::MAX` comes 0.
pub fn sequence_after(sequence: i32, count: i32) -> i32 {
    sequence.wrapping_add(count) & i32::MAX
}

/// Whether `batch`, which is exactly one batch, matches its checksum.
pub fn checksum_matches(batch: &[u8]) -> bool {
    batch.len() >= HEADER_BYTES
        && batch[MAGIC_POSITION + 1..CHECKED_FROM]
            == crc_fast::crc32_iscsi(&batch[CHECKED_FROM..]).to_be_bytes()
}

/// Writes the checksum of `batch`, which is exactly one batch, into its header.
pub(super) fn write_checksum(batch: &mut [u8]) {
    let crc = crc_fast::crc32_iscsi(&batch[CHECKED_FROM..]);
    batch[MAGIC_POSITION + 1..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
}

/// The wire's plain integers as the types that the rest of the broker uses.
impl BatchHeader {
    #[inline]
    pub fn base_offset(&self) -> Offset {
        Offset(self.base_offset)
    }

    #[inline]
    pub fn last_record_offset(&self) -> Offset {
        Offset(self.last_offset())
    }

    /// The offset after the batch's last record.
    #[inline]
    pub fn end_offset(&self) -> Offset {
        Offset(self.next_offset())
    }

    /// Meaningful once a leader has appended the batch.
    #[inline]
    pub fn leader_epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.leader_epoch)
    }

    /// `None` if the producer gave no timestamp, or a negative one.
    #[inline]
    pub fn max_timestamp(&self) -> Option<Timestamp> {
        Timestamp::from_raw(self.max_timestamp)
    }

    /// Whether an idempotent or transactional producer sent the batch.
    #[inline]
    pub fn has_producer_id(&self) -> bool {
        self.producer_id >= 0
    }

    /// Meaningful only if [`Self::has_producer_id`].
    #[inline]
    pub fn producer_id(&self) -> ProducerId {
        ProducerId(self.producer_id)
    }

    /// Meaningful only if [`Self::has_producer_id`].
    #[inline]
    pub fn producer_epoch(&self) -> ProducerEpoch {
        ProducerEpoch(self.producer_epoch)
    }
}
