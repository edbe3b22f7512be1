//! Checking a batch that a producer sent, so that every consumer can read what is stored.

use bytes::Bytes;

use super::records::Input;
use super::{
    Batch, BatchError, BatchHeader, Compression, MAX_INFLATED_BYTES, NO_TIMESTAMP, RecordError,
    RecordErrors, checksum_matches,
};
use crate::compression::{InflateError, Inflater};

/// What the topic and the request's version demand of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub max_batch_bytes: usize,
    /// For each record of a compressed batch, once inflated.
    pub max_inflated_record_bytes: usize,
    pub now_ms: i64,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub require_keys: bool,
    pub allow_zstd: bool,
}

/// Checks that `records` is exactly one sound batch, and sets its timestamp fields as the topic
/// wants them. The body is a slice of `records`, as sent.
///
/// What is inflated comes out of `inflate_budget`, whether the batch passes or not.
pub fn validate(
    records: &Bytes,
    rules: &Rules,
    inflate_budget: &mut usize,
) -> Result<Batch, BatchError> {
    let mut batch = Batch::parse(records)?;
    let header = batch.header;
    if header.size < records.len() {
        return Err(BatchError::MoreThanOneBatch(records.len() - header.size));
    }
    if header.size > rules.max_batch_bytes {
        return Err(BatchError::TooLarge {
            size: header.size,
            limit: rules.max_batch_bytes,
        });
    }
    if !checksum_matches(records) {
        return Err(BatchError::BadChecksum);
    }
    check_header(&header)?;
    let max_timestamp = match header.compression()? {
        Compression::None => check_records(&mut &batch.body[..], &header, rules)?,
        Compression::Zstd if !rules.allow_zstd => return Err(BatchError::ZstdNotAllowed),
        codec => check_compressed(&batch, codec, rules, inflate_budget)?,
    };

    if rules.log_append_time {
        batch.header.attributes |= BatchHeader::LOG_APPEND_TIME;
        batch.header.max_timestamp = rules.now_ms;
    } else {
        batch.header.attributes &= !BatchHeader::LOG_APPEND_TIME;
        batch.header.max_timestamp = max_timestamp;
    }
    if batch.header != header {
        batch.seal();
    }
    Ok(batch)
}

fn check_header(header: &BatchHeader) -> Result<(), BatchError> {
    let &BatchHeader {
        record_count,
        last_offset_delta,
        ..
    } = header;
    if header.base_offset != 0 {
        Err(BatchError::NonZeroBaseOffset(header.base_offset))
    } else if record_count <= 0 || last_offset_delta != record_count - 1 {
        Err(BatchError::BadCount {
            record_count,
            last_offset_delta,
        })
    } else if header.is_control() {
        Err(BatchError::ControlBatch)
    } else if header.producer_id >= 0 && header.base_sequence < 0 {
        Err(BatchError::MissingSequence)
    } else {
        Ok(())
    }
}

fn check_compressed(
    batch: &Batch,
    codec: Compression,
    rules: &Rules,
    inflate_budget: &mut usize,
) -> Result<i64, BatchError> {
    let limit = MAX_INFLATED_BYTES.min(*inflate_budget);
    if limit == 0 {
        return Err(InflateError::TooLarge { limit }.into());
    }
    let mut inflater = Inflater::new(codec, batch.body.clone(), limit);
    let outcome = check_records(&mut inflater, &batch.header, rules);
    *inflate_budget = inflate_budget.saturating_sub(inflater.bytes_inflated());
    // A stream that failed looks to the walk like one that ended, so its error comes first.
    inflater.check()?;
    outcome
}

/// Walks every record, and returns the largest timestamp.
fn check_records(
    input: &mut impl Input,
    header: &BatchHeader,
    rules: &Rules,
) -> Result<i64, BatchError> {
    let (earliest, latest) = if rules.log_append_time {
        (i64::MIN, i64::MAX)
    } else {
        (
            rules.now_ms.saturating_sub(rules.timestamp_before_max_ms),
            rules.now_ms.saturating_add(rules.timestamp_after_max_ms),
        )
    };
    let max_record_bytes = match header.compression()? {
        Compression::None => usize::MAX,
        _ => rules.max_inflated_record_bytes,
    };
    let claims_append_time = rules.log_append_time && header.has_log_append_time();
    let (mut max_timestamp, mut errors) = (NO_TIMESTAMP, RecordErrors::default());
    for index in 0..header.record_count {
        let Some(RecordSummary {
            timestamp_delta,
            offset_delta,
            has_key,
            length,
        }) = skim_record(input)
        else {
            return Err(BatchError::MalformedRecord { index });
        };
        let timestamp = header.base_timestamp.wrapping_add(timestamp_delta);
        // As in Kafka, a record has one error, and a missing key comes before its timestamp.
        if offset_delta != index {
            errors.push(index, RecordError::BadOffsetDelta(offset_delta));
        } else if length > max_record_bytes {
            let limit = max_record_bytes;
            errors.push(index, RecordError::TooLarge { limit });
        } else if rules.require_keys && !has_key {
            errors.push(index, RecordError::MissingKey);
        } else if claims_append_time {
            errors.push(index, RecordError::ClientSetLogAppendTime);
        } else if !(earliest..=latest).contains(&timestamp) && timestamp != NO_TIMESTAMP {
            let error = RecordError::TimestampOutOfRange {
                timestamp,
                earliest,
                latest,
            };
            errors.push(index, error);
        }
        max_timestamp = max_timestamp.max(timestamp);
    }
    match input.byte() {
        Some(_) => Err(BatchError::SurplusRecords(header.record_count)),
        None if errors.listed.is_empty() => Ok(max_timestamp),
        None => Err(errors.into()),
    }
}

/// What the rules need to know of a record.
pub(super) struct RecordSummary {
    pub timestamp_delta: i64,
    pub offset_delta: i32,
    has_key: bool,
    length: usize,
}

/// Passes over one record. `None` unless its fields fill its stated length exactly.
#[inline(always)]
pub(super) fn skim_record(input: &mut impl Input) -> Option<RecordSummary> {
    let length = input.length()?;
    let start = input.position();
    let _attributes = input.byte()?;
    let timestamp_delta = input.varlong()?;
    let offset_delta = input.varint()?;
    let has_key = skip_nullable(input)?;
    skip_nullable(input)?;
    for _ in 0..input.length()? {
        let key_length = input.length()?;
        input.skip(key_length)?;
        skip_nullable(input)?;
    }
    (input.position() - start == length).then_some(RecordSummary {
        timestamp_delta,
        offset_delta,
        has_key,
        length,
    })
}

/// Passes over a key or a value, and says whether there was one.
#[inline(always)]
fn skip_nullable(input: &mut impl Input) -> Option<bool> {
    let length = input.nullable_length()?;
    input.skip(length.unwrap_or(0))?;
    Some(length.is_some())
}
