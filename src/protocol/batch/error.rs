//! What can be wrong with a batch, and the code that a producer gets for it.

use crate::protocol::ErrorCode;
use crate::protocol::compression::InflateError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the record batch is cut short: {present} of {needed} bytes")]
    Truncated { needed: usize, present: usize },
    #[error("the record batch states an impossible length of {0} bytes")]
    BadLength(i32),
    #[error("the records are in format v{0}; only v2 is supported")]
    UnsupportedMagic(i8),
    #[error("a partition takes exactly one record batch per request, but {0} more bytes follow")]
    MoreThanOneBatch(usize),
    #[error("the record batch has {size} bytes; max.message.bytes is {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("the record batch does not match its checksum")]
    BadChecksum,
    #[error("compression codec {0} is unknown")]
    UnknownCompression(i16),
    #[error("zstd needs Produce version 7 or later")]
    ZstdNotAllowed,
    #[error("the record batch has base offset {0}; a producer must send 0")]
    NonZeroBaseOffset(i64),
    #[error(
        "the record batch counts {record_count} records, with a last offset delta of {last_offset_delta}"
    )]
    BadCount {
        record_count: i32,
        last_offset_delta: i32,
    },
    #[error("clients may not write control batches")]
    ControlBatch,
    #[error("the record batch has a producer id but no sequence number")]
    MissingSequence,
    #[error("record {index} of the batch is missing, cut short or malformed")]
    MalformedRecord { index: i32 },
    #[error("the record batch holds more than the {0} records that it counts")]
    SurplusRecords(i32),
    #[error("record {index} of the batch has offset delta {offset_delta}")]
    BadOffsetDelta { index: i32, offset_delta: i32 },
    #[error(
        "record {index} of the batch inflates to more than max.decompressed.message.bytes, which is {limit}"
    )]
    RecordTooLarge { index: i32, limit: usize },
    #[error("record {index} of the batch has no key, which a compacted topic requires")]
    MissingKey { index: i32 },
    #[error(
        "record {index} of the batch has timestamp {timestamp}, outside the topic's range of {earliest} to {latest}"
    )]
    TimestampOutOfRange {
        index: i32,
        timestamp: i64,
        earliest: i64,
        latest: i64,
    },
    #[error("only the broker may mark a record batch with LogAppendTime")]
    ClientSetLogAppendTime,
    #[error(transparent)]
    Inflate(#[from] InflateError),
}

impl BatchError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::UnsupportedMagic(0 | 1) => ErrorCode::INVALID_RECORD,
            Self::BadLength(_) | Self::UnsupportedMagic(_) | Self::BadChecksum => {
                ErrorCode::CORRUPT_MESSAGE
            }
            Self::TooLarge { .. } | Self::Inflate(InflateError::TooLarge { .. }) => {
                ErrorCode::MESSAGE_TOO_LARGE
            }
            Self::UnknownCompression(_) | Self::ZstdNotAllowed => {
                ErrorCode::UNSUPPORTED_COMPRESSION_TYPE
            }
            Self::TimestampOutOfRange { .. } | Self::ClientSetLogAppendTime => {
                ErrorCode::INVALID_TIMESTAMP
            }
            Self::Truncated { .. }
            | Self::MoreThanOneBatch(_)
            | Self::NonZeroBaseOffset(_)
            | Self::BadCount { .. }
            | Self::ControlBatch
            | Self::MissingSequence
            | Self::MalformedRecord { .. }
            | Self::SurplusRecords(_)
            | Self::BadOffsetDelta { .. }
            | Self::RecordTooLarge { .. }
            | Self::MissingKey { .. }
            | Self::Inflate(InflateError::Corrupt { .. }) => ErrorCode::INVALID_RECORD,
        }
    }
}
