//! What can be wrong with a batch, and the code that a producer gets for it.

use std::fmt;

use crate::ErrorCode;
use crate::compression::InflateError;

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
    #[error(
        "with the topic's compression.type, the record batch has more than {limit} bytes, which is all that {setting} allows"
    )]
    TooLargeRecompressed { limit: usize, setting: &'static str },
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
    #[error(transparent)]
    Records(#[from] RecordErrors),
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
            Self::TooLarge { .. }
            | Self::TooLargeRecompressed { .. }
            | Self::Inflate(InflateError::TooLarge { .. }) => ErrorCode::MESSAGE_TOO_LARGE,
            Self::UnknownCompression(_) | Self::ZstdNotAllowed => {
                ErrorCode::UNSUPPORTED_COMPRESSION_TYPE
            }
            Self::Records(errors) if errors.any_timestamp => ErrorCode::INVALID_TIMESTAMP,
            Self::Truncated { .. }
            | Self::MoreThanOneBatch(_)
            | Self::NonZeroBaseOffset(_)
            | Self::BadCount { .. }
            | Self::ControlBatch
            | Self::MissingSequence
            | Self::MalformedRecord { .. }
            | Self::SurplusRecords(_)
            | Self::Records(_)
            | Self::Inflate(InflateError::Corrupt { .. }) => ErrorCode::INVALID_RECORD,
        }
    }
}

/// Why a well-formed record is refused. Its text follows "record N of the batch".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("has offset delta {0}")]
    BadOffsetDelta(i32),
    #[error("inflates to more than max.decompressed.message.bytes, which is {limit}")]
    TooLarge { limit: usize },
    #[error("has no key, which a compacted topic requires")]
    MissingKey,
    #[error("has timestamp {timestamp}, outside the topic's range of {earliest} to {latest}")]
    TimestampOutOfRange {
        timestamp: i64,
        earliest: i64,
        latest: i64,
    },
    #[error("is marked with LogAppendTime, which only the broker may set")]
    ClientSetLogAppendTime,
    /// The broker checks schemas, since it has the registry.
    #[error("{0}")]
    Schema(Box<str>),
}

impl RecordError {
    pub fn message(&self, index: i32) -> String {
        format!("record {index} of the batch {self}")
    }
}

/// The refused records of one batch (KIP-467).
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
pub struct RecordErrors {
    /// The first [`Self::MAX_LISTED`], each with its index in the batch.
    pub listed: Vec<(i32, RecordError)>,
    count: usize,
    any_timestamp: bool,
}

impl RecordErrors {
    /// Six times the records that librdkafka puts in a batch by default. A compressed batch can have millions.
    pub const MAX_LISTED: usize = 1 << 16;

    #[cold]
    pub fn push(&mut self, index: i32, error: RecordError) {
        self.count += 1;
        self.any_timestamp |= matches!(
            error,
            RecordError::TimestampOutOfRange { .. } | RecordError::ClientSetLogAppendTime
        );
        if self.listed.len() < Self::MAX_LISTED {
            self.listed.push((index, error));
        }
    }
}

impl fmt::Display for RecordErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((index, error)) = self.listed.first() {
            f.write_str(&error.message(*index))?;
        }
        match self.count {
            0 | 1 => Ok(()),
            count => write!(f, "; {count} records are refused in all"),
        }
    }
}
