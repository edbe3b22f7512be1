//! Reading a batch's records in pieces, so that neither memory nor the time of one call depends on a record's size.

use super::records::Input;
use super::{Batch, BatchError, BatchHeader, Compression, MAX_INFLATED_BYTES};
use crate::compression::Inflater;
use crate::{Offset, Timestamp, varint};

/// One call passes over at most this much of a key, and this much of what follows it.
const PIECE_BYTES: usize = 32 << 10;

/// What is known of a record without holding its key, value or headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordOutline {
    pub offset: Offset,
    /// As [`Record::timestamp`](super::Record::timestamp).
    pub timestamp: Option<Timestamp>,
    pub has_key: bool,
    pub has_value: bool,
    /// The bytes that [`RecordStream::copy_piece`] gives for the record.
    pub bytes: usize,
}

#[derive(Clone, Copy)]
enum Place {
    BetweenRecords,
    InKey {
        outline: RecordOutline,
        key_end: usize,
    },
    AfterKey(RecordOutline),
    Copying,
}

/// Each record is either read with [`Self::read_piece`] or copied with [`Self::copy_piece`]. Both do a bounded
/// amount of work, so a task can yield between calls. Headers are passed over unchecked.
pub struct RecordStream {
    header: BatchHeader,
    input: Inflater,
    /// The number of records that are finished.
    index: i32,
    place: Place,
    /// The position in `input` at which the current record ends.
    record_end: usize,
}

impl RecordStream {
    pub(super) fn new(batch: &Batch) -> Result<Self, BatchError> {
        let codec = batch.header.compression()?;
        let limit = match codec {
            Compression::None => batch.body.len(),
            _ => MAX_INFLATED_BYTES,
        };
        Ok(Self {
            header: batch.header,
            input: Inflater::new(codec, batch.body.clone(), limit),
            index: 0,
            place: Place::BetweenRecords,
            record_end: 0,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.index >= self.header.record_count
    }

    /// Reads on in the current record, and hands the next bytes of its key to `key`. Returns the record's outline
    /// once all of it has been passed.
    #[inline]
    pub fn read_piece(
        &mut self,
        key: impl FnMut(&[u8]),
    ) -> Result<Option<RecordOutline>, BatchError> {
        assert!(!self.is_finished());
        self.try_read_piece(key).ok_or_else(|| self.error())
    }

    /// Hands the next bytes of the current record to `sink`, as it is encoded before compression, from its length
    /// on. Returns whether they were its last.
    #[inline]
    pub fn copy_piece(&mut self, sink: impl FnMut(&[u8])) -> Result<bool, BatchError> {
        assert!(!self.is_finished());
        self.try_copy_piece(sink).ok_or_else(|| self.error())
    }

    #[inline]
    fn try_read_piece(&mut self, key: impl FnMut(&[u8])) -> Option<Option<RecordOutline>> {
        if let Place::BetweenRecords = self.place {
            self.place = self.read_until_key()?;
        }
        if let Place::InKey { outline, key_end } = self.place {
            if !self.pass_towards(key_end, key)? {
                return Some(None);
            }
            let value_bytes = self.input.nullable_length()?;
            self.end_of_field(value_bytes)?;
            self.place = Place::AfterKey(RecordOutline {
                has_value: value_bytes.is_some(),
                ..outline
            });
        }
        let Place::AfterKey(outline) = self.place else {
            panic!("a record is either read or copied");
        };
        Some(self.pass_rest(|_| {})?.then_some(outline))
    }

    #[inline]
    fn try_copy_piece(&mut self, mut sink: impl FnMut(&[u8])) -> Option<bool> {
        match self.place {
            Place::BetweenRecords => {
                let length = self.start_record()?;
                varint::for_each_byte(length, |byte| sink(&[byte]));
                self.place = Place::Copying;
            }
            Place::Copying => {}
            _ => panic!("a record is either read or copied"),
        }
        self.pass_rest(sink)
    }

    /// Returns the record's length in its zigzag form.
    #[inline]
    fn start_record(&mut self) -> Option<u64> {
        let length = self.input.length()?;
        self.record_end = self.input.position() + length;
        Some(varint::zigzag(length as i64))
    }

    #[inline]
    fn read_until_key(&mut self) -> Option<Place> {
        let length = self.start_record()?;
        let bytes = varint::encoded_len(length) + self.record_end - self.input.position();
        let _attributes = self.input.byte()?;
        let (timestamp_delta, offset_delta) = (self.input.varlong()?, self.input.varint()?);
        let key_bytes = self.input.nullable_length()?;
        let timestamp = match self.header.has_log_append_time() {
            true => self.header.max_timestamp,
            false => self.header.base_timestamp.wrapping_add(timestamp_delta),
        };
        Some(Place::InKey {
            outline: RecordOutline {
                offset: Offset(self.header.base_offset.wrapping_add(offset_delta.into())),
                timestamp: Timestamp::from_raw(timestamp),
                has_key: key_bytes.is_some(),
                has_value: false,
                bytes,
            },
            key_end: self.end_of_field(key_bytes)?,
        })
    }

    /// Where the key or value that starts here ends. `None` unless that leaves room for the field after it.
    #[inline]
    fn end_of_field(&self, bytes: Option<usize>) -> Option<usize> {
        Some(self.input.position() + bytes.unwrap_or(0)).filter(|&end| end < self.record_end)
    }

    /// Returns whether `end` is reached.
    #[inline]
    fn pass_towards(&mut self, end: usize, sink: impl FnMut(&[u8])) -> Option<bool> {
        let left = end - self.input.position();
        self.input.read(left.min(PIECE_BYTES), sink)?;
        Some(left <= PIECE_BYTES)
    }

    #[inline]
    fn pass_rest(&mut self, sink: impl FnMut(&[u8])) -> Option<bool> {
        let is_done = self.pass_towards(self.record_end, sink)?;
        if is_done {
            (self.index, self.place) = (self.index + 1, Place::BetweenRecords);
        }
        Some(is_done)
    }

    #[cold]
    fn error(&self) -> BatchError {
        match self.input.check() {
            Err(error) if self.header.compression() != Ok(Compression::None) => error.into(),
            _ => BatchError::MalformedRecord { index: self.index },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{BatchBuilder, Header, Producer};

    fn batch_of(codec: Compression, sizes: &[Option<usize>]) -> Batch {
        let bytes: Vec<u8> = (0..200_000u32).map(|it| (it % 251) as u8).collect();
        let field = |size: &Option<usize>| size.map(|size| &bytes[..size]);
        let mut builder = BatchBuilder::new(codec);
        for (time, key) in (-1..).zip(sizes) {
            for value in sizes {
                let header = Header {
                    key: b"h",
                    value: field(key),
                };
                builder.push(time, field(key), field(value), &[header]);
            }
        }
        Batch::parse(&builder.finish(Producer::NONE)).unwrap()
    }

    #[test]
    fn small_pieces_add_up_to_what_the_whole_records_hold() {
        let sizes = [None, Some(0), Some(9), Some(PIECE_BYTES), Some(200_000)];
        for batch in Compression::ALL.map(|codec| batch_of(codec, &sizes)) {
            let mut records = batch.records().unwrap();
            let [mut read, mut copied] = [(); 2].map(|()| batch.record_stream().unwrap());
            while let Some(record) = records.next_record().unwrap() {
                let (mut key, mut raw) = (Vec::new(), Vec::new());
                let outline = loop {
                    let before = read.input.position();
                    let outline = read.read_piece(|it| key.extend_from_slice(it)).unwrap();
                    assert!(read.input.position() - before < 2 * PIECE_BYTES + 32);
                    if let Some(outline) = outline {
                        break outline;
                    }
                };
                while !copied.copy_piece(|it| raw.extend_from_slice(it)).unwrap() {}
                let expected = RecordOutline {
                    offset: record.offset(),
                    timestamp: record.timestamp(),
                    has_key: record.key.is_some(),
                    has_value: record.value.is_some(),
                    bytes: record.raw.len(),
                };
                assert_eq!(outline, expected);
                assert!(key == record.key.unwrap_or_default() && raw == record.raw);
            }
            assert!(read.is_finished() && copied.is_finished());
        }
    }

    #[test]
    fn a_body_that_is_cut_short_is_an_error_and_no_changed_byte_is_a_panic() {
        let read_all = |batch: &Batch| {
            let mut stream = batch.record_stream()?;
            while !stream.is_finished() {
                stream.read_piece(|_| {})?;
            }
            Ok::<_, BatchError>(())
        };
        let whole = batch_of(Compression::None, &[None, Some(3)]);
        for at in 0..whole.body.len() {
            let mut batch = whole.clone();
            batch.body.truncate(at);
            assert!(matches!(
                read_all(&batch),
                Err(BatchError::MalformedRecord { .. })
            ));
            for byte in [0, 1, 0x7e, 0xff] {
                let mut body = whole.body.to_vec();
                body[at] = byte;
                batch.body = body.into();
                let _ = read_all(&batch);
            }
        }
    }
}
