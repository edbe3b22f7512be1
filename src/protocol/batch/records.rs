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

/// A record, or else only the start of its key and of its value, without its headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Excerpt<'a> {
    pub record: Record<'a>,
    /// The sizes of the whole key and value.
    pub key_bytes: usize,
    pub value_bytes: usize,
}

impl<'a> Excerpt<'a> {
    #[inline]
    fn whole(record: Record<'a>) -> Self {
        Self {
            record,
            key_bytes: record.key.map_or(0, <[u8]>::len),
            value_bytes: record.value.map_or(0, <[u8]>::len),
        }
    }

    pub fn is_whole(&self) -> bool {
        !self.record.raw.is_empty()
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
        Ok(self.next_excerpt(usize::MAX)?.map(|it| it.record))
    }

    /// As [`Self::next_record`], but a record that inflates to more than `limit` is not held whole.
    #[inline]
    pub fn next_excerpt(&mut self, limit: usize) -> Result<Option<Excerpt<'_>>, BatchError> {
        let (index, header) = (self.index, self.header);
        if index >= header.record_count {
            return Ok(None);
        }
        self.index += 1;
        let excerpt = match &mut self.source {
            Source::Plain(rest) => read_record(rest, header).map(Excerpt::whole),
            Source::Compressed { inflater, record } => {
                record.clear();
                let excerpt = inflate_excerpt(inflater, record, header, limit);
                inflater.check()?;
                excerpt
            }
        };
        excerpt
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
        let timestamp = timestamp_of(self.header, summary.timestamp_delta);
        Some((
            self.header
                .base_offset
                .wrapping_add(summary.offset_delta.into()),
            timestamp,
        ))
    }
}

fn inflate_excerpt<'a>(
    inflater: &mut Inflater,
    buffer: &'a mut Vec<u8>,
    batch: &BatchHeader,
    limit: usize,
) -> Option<Excerpt<'a>> {
    let length = inflater.length()?;
    if length <= limit {
        varint::write(buffer, varint::zigzag(length as i64));
        inflater.read(length, |bytes| buffer.extend_from_slice(bytes))?;
        return read_record(&mut buffer.as_slice(), batch).map(Excerpt::whole);
    }
    let end = inflater.position() + length;
    let _attributes = inflater.byte()?;
    let (timestamp_delta, offset_delta) = (inflater.varlong()?, inflater.varint()?);
    let mut read_start = || {
        let bytes = inflater.nullable_length()?;
        let kept = bytes.unwrap_or(0).min(limit);
        inflater.read(kept, |piece| buffer.extend_from_slice(piece))?;
        inflater.skip(bytes.unwrap_or(0) - kept).map(|()| bytes)
    };
    let (key_bytes, value_bytes) = (read_start()?, read_start()?);
    inflater.skip(end.checked_sub(inflater.position())?)?;
    let (key, value) = buffer.split_at(key_bytes.unwrap_or(0).min(limit));
    let record = Record {
        offset: batch.base_offset.wrapping_add(offset_delta.into()),
        timestamp: timestamp_of(batch, timestamp_delta),
        key: key_bytes.map(|_| key),
        value: value_bytes.map(|_| value),
        headers: Headers(&[]),
        raw: &[],
    };
    Some(Excerpt {
        record,
        key_bytes: key_bytes.unwrap_or(0),
        value_bytes: value_bytes.unwrap_or(0),
    })
}

#[inline]
fn timestamp_of(batch: &BatchHeader, delta: i64) -> i64 {
    match batch.has_log_append_time() {
        true => batch.max_timestamp,
        false => batch.base_timestamp.wrapping_add(delta),
    }
}

#[inline]
fn read_record<'a>(input: &mut &'a [u8], batch: &BatchHeader) -> Option<Record<'a>> {
    let start = *input;
    let length = input.length()?;
    let mut fields = input.split_off(..length)?;
    let _attributes = fields.byte()?;
    let timestamp = timestamp_of(batch, fields.varlong()?);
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
        timestamp,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{BatchBuilder, Producer};

    #[test]
    fn an_excerpt_holds_the_start_of_a_large_record_and_all_of_the_next() {
        let large: Vec<u8> = (0..200_000u32).map(|it| it as u8).collect();
        for codec in &Compression::ALL[1..] {
            let mut builder = BatchBuilder::new(*codec);
            let header = Header {
                key: b"h",
                value: None,
            };
            builder.push(5, Some(b"k"), Some(&large), &[header]);
            builder.push(6, Some(&large), None, &[]);
            builder.push(7, None, Some(b"v"), &[header]);
            let batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
            let (mut whole, mut cut) = (batch.records().unwrap(), batch.records().unwrap());
            while let Some(record) = whole.next_record().unwrap() {
                let excerpt = cut.next_excerpt(100).unwrap().unwrap();
                let start = |it: Option<&[u8]>| it.map(|it| it[..it.len().min(100)].to_vec());
                let Record {
                    offset,
                    timestamp,
                    key,
                    value,
                    ..
                } = excerpt.record;
                assert_eq!((offset, timestamp), (record.offset, record.timestamp));
                assert_eq!(key.map(<[u8]>::to_vec), start(record.key));
                assert_eq!(value.map(<[u8]>::to_vec), start(record.value));
                assert_eq!(excerpt.value_bytes, record.value.map_or(0, <[u8]>::len));
                assert_eq!(excerpt.is_whole(), excerpt.record == record);
                assert_eq!(excerpt.is_whole(), offset == 2);
            }
        }
    }
}
