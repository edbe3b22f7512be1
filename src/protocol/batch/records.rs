//! Reading the records of a stored or fetched batch.

use super::validate::skim_record;
use super::{Batch, BatchError, BatchHeader, Compression, MAX_INFLATED_BYTES};
use crate::compression::Inflater;
use crate::{Offset, Timestamp, varint};

/// Bytes that are read once, in order: a slice, or a stream being inflated.
pub(super) trait Input {
    fn byte(&mut self) -> Option<u8>;
    fn skip(&mut self, count: usize) -> Option<()>;
    /// A number that grows by one with each byte read.
    fn position(&self) -> usize;

    #[inline(always)]
    fn varint(&mut self) -> Option<i32> {
        varint::read::<32>(|| self.byte()).map(|value| varint::unzigzag(value) as i32)
    }

    #[inline(always)]
    fn varlong(&mut self) -> Option<i64> {
        varint::read::<64>(|| self.byte()).map(varint::unzigzag)
    }

    #[inline(always)]
    fn length(&mut self) -> Option<usize> {
        self.varint()?.try_into().ok()
    }

    /// Reads a length for which -1 means null.
    #[inline(always)]
    fn nullable_length(&mut self) -> Option<Option<usize>> {
        match self.varint()? {
            -1 => Some(None),
            length => length.try_into().ok().map(Some),
        }
    }
}

impl Input for &[u8] {
    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.split_off_first().copied()
    }

    #[inline(always)]
    fn skip(&mut self, count: usize) -> Option<()> {
        self.split_off(..count).map(drop)
    }

    #[inline(always)]
    fn position(&self) -> usize {
        self.as_ptr().addr()
    }
}

impl Input for Inflater {
    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.next_byte()
    }

    #[inline]
    fn skip(&mut self, count: usize) -> Option<()> {
        self.read(count, |_| {})
    }

    #[inline(always)]
    fn position(&self) -> usize {
        self.bytes_read()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: i64,
    /// The batch's time if it has LogAppendTime, else the record's own.
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// The record as it is encoded before compression, from its length on.
    pub raw: &'a [u8],
}

impl Record<'_> {
    #[inline]
    pub fn offset(&self) -> Offset {
        Offset(self.offset)
    }

    /// `None` if the producer gave no timestamp, or a negative one.
    #[inline]
    pub fn timestamp(&self) -> Option<Timestamp> {
        Timestamp::from_raw(self.timestamp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

/// A record's headers in order, repeated keys included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Headers<'a> {
    pub fn iter(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut rest = self.0;
        std::iter::from_fn(move || read_header(&mut rest))
    }
}

/// Reads a batch's records one at a time, and decompresses no further than the record that it returns.
pub struct RecordReader<'a> {
    header: &'a BatchHeader,
    source: Source<'a>,
    index: i32,
}

enum Source<'a> {
    Plain(&'a [u8]),
    Compressed {
        inflater: Box<Inflater>,
        record: Vec<u8>,
    },
}

impl<'a> RecordReader<'a> {
    pub(super) fn new(batch: &'a Batch) -> Result<Self, BatchError> {
        let source = match batch.header.compression()? {
            Compression::None => Source::Plain(&batch.body),
            codec => Source::Compressed {
                inflater: Box::new(Inflater::new(codec, batch.body.clone(), MAX_INFLATED_BYTES)),
                record: Vec::new(),
            },
        };
        Ok(Self {
            header: &batch.header,
            source,
            index: 0,
        })
    }

    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        let index = self.index;
        if index >= self.header.record_count {
            return Ok(None);
        }
        self.index += 1;
        let record = match &mut self.source {
            Source::Plain(rest) => read_record(rest, self.header),
            Source::Compressed { inflater, record } => {
                record.clear();
                inflate_record(inflater, record);
                inflater.check()?;
                read_record(&mut record.as_slice(), self.header)
            }
        };
        record
            .map(Some)
            .ok_or(BatchError::MalformedRecord { index })
    }

    /// The next record's offset and timestamp. This takes no memory, however large the record is.
    pub fn next_offset_and_timestamp(&mut self) -> Option<(i64, i64)> {
        let summary = match &mut self.source {
            _ if self.index >= self.header.record_count => None,
            Source::Plain(rest) => skim_record(rest),
            Source::Compressed { inflater, .. } => skim_record(&mut **inflater),
        }?;
        self.index += 1;
        let timestamp = match self.header.has_log_append_time() {
            true => self.header.max_timestamp,
            false => self
                .header
                .base_timestamp
                .wrapping_add(summary.timestamp_delta),
        };
        Some((
            self.header
                .base_offset
                .wrapping_add(summary.offset_delta.into()),
            timestamp,
        ))
    }
}

fn inflate_record(inflater: &mut Inflater, record: &mut Vec<u8>) -> Option<()> {
    let length = inflater.length()?;
    varint::write(record, varint::zigzag(length as i64));
    inflater.read(length, |bytes| record.extend_from_slice(bytes))
}

#[inline]
fn read_record<'a>(input: &mut &'a [u8], batch: &BatchHeader) -> Option<Record<'a>> {
    let start = *input;
    let length = input.length()?;
    let mut fields = input.split_off(..length)?;
    let _attributes = fields.byte()?;
    let own_timestamp = batch.base_timestamp.wrapping_add(fields.varlong()?);
    let offset = batch.base_offset.wrapping_add(fields.varint()?.into());
    let key = read_nullable(&mut fields)?;
    let value = read_nullable(&mut fields)?;
    let header_count = fields.length()?;
    let headers = Headers(fields);
    for _ in 0..header_count {
        read_header(&mut fields)?;
    }
    fields.is_empty().then(|| Record {
        offset,
        timestamp: if batch.has_log_append_time() {
            batch.max_timestamp
        } else {
            own_timestamp
        },
        key,
        value,
        headers,
        raw: &start[..start.len() - input.len()],
    })
}

fn read_header<'a>(input: &mut &'a [u8]) -> Option<Header<'a>> {
    Some(Header {
        key: read_nullable(input)??,
        value: read_nullable(input)?,
    })
}

#[inline]
fn read_nullable<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match input.nullable_length()? {
        Some(length) => input.split_off(..length).map(Some),
        None => Some(None),
    }
}
