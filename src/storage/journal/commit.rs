//! The format of one commit: a header, the payload, and zeros up to a whole block.

use bytes::{Buf, BufMut, Bytes};
use ringlane_runtime::AlignedBuf;
use ringlane_schema::storage::JournalPositionT;

pub(super) const HEADER_BYTES: usize = 32;
const CHECKED_BYTES: usize = HEADER_BYTES - 4;

/// A payload being gathered for [`super::Journal::commit`].
pub struct Commit(AlignedBuf);

impl Commit {
    pub fn with_capacity(payload_bytes: usize) -> Self {
        let mut buffer = AlignedBuf::with_capacity(HEADER_BYTES + payload_bytes);
        buffer.extend_zeros(HEADER_BYTES);
        Self(buffer)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    /// The blocks to write as the commit expected at `at`, and the checksum that the next chains to.
    pub(super) fn finish(self, at: &JournalPositionT) -> (Bytes, u32) {
        let Self(mut buffer) = self;
        let payload = &buffer[HEADER_BYTES..];
        let mut header = [0; HEADER_BYTES];
        let mut fields = &mut header[..];
        fields.put_u64_le(at.journal_id);
        fields.put_u64_le(at.sequence);
        fields.put_u32_le(at.previous_checksum);
        fields.put_u32_le(payload.len() as u32);
        fields.put_u32_le(crc32fast::hash(payload));
        let checksum = crc32fast::hash(&header[..CHECKED_BYTES]);
        header[CHECKED_BYTES..].copy_from_slice(&checksum.to_le_bytes());
        buffer.overwrite(0, &header);
        buffer.pad_to_block();
        (buffer.freeze(), checksum)
    }
}

/// The start of a block, parsed as a commit header. The block may hold anything else, so check `is_valid`.
pub(super) struct Header {
    pub journal_id: u64,
    pub sequence: u64,
    pub previous_checksum: u32,
    pub payload_bytes: usize,
    payload_checksum: u32,
    pub checksum: u32,
    /// Whether the fields match `checksum`.
    pub is_valid: bool,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut fields = bytes.get(..HEADER_BYTES)?;
        Some(Self {
            journal_id: fields.get_u64_le(),
            sequence: fields.get_u64_le(),
            previous_checksum: fields.get_u32_le(),
            payload_bytes: fields.get_u32_le() as usize,
            payload_checksum: fields.get_u32_le(),
            is_valid: fields == crc32fast::hash(&bytes[..CHECKED_BYTES]).to_le_bytes(),
            checksum: fields.get_u32_le(),
        })
    }

    pub fn belongs_at(&self, at: &JournalPositionT) -> bool {
        self.is_valid
            && (self.journal_id, self.sequence, self.previous_checksum)
                == (at.journal_id, at.sequence, at.previous_checksum)
    }

    /// The payload that follows this header in `bytes`, if it is whole.
    pub fn payload<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let payload = bytes.get(HEADER_BYTES..HEADER_BYTES + self.payload_bytes)?;
        (crc32fast::hash(payload) == self.payload_checksum).then_some(payload)
    }
}
