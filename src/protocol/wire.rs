//! How each field type is read and written, in classic and flexible (KIP-482) versions.

use bytes::{BufMut, Bytes};
use uuid::Uuid;

use super::{ErrorCode, varint};

/// Kafka's limit in every version, although only classic versions lack room for more.
const MAX_STRING_BYTES: usize = i16::MAX as usize;
/// Below this, a copy costs less than one more entry in a vectored write.
const BY_REFERENCE_BYTES: usize = 4096;
/// Allocators round sizes up to about this, and the budget should see it.
const ALLOCATION_GRAIN_BYTES: usize = 16;

/// Why a message could not be decoded, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} {problem}")]
pub struct DecodeError {
    /// The field being read, or the last one before a struct's tagged fields.
    pub field: &'static str,
    pub problem: DecodeErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeErrorKind {
    #[error("runs past the end of the message")]
    Truncated,
    #[error("has an impossible length")]
    BadLength,
    #[error("is null, which this version does not allow")]
    UnexpectedNull,
    #[error("needs more memory than one message may use")]
    OverBudget,
}

/// A value with a wire form: every message, and every type of field.
pub trait Wire: Sized {
    fn encode(&self, writer: &mut Writer);
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError>;

    /// The field of that name, which most responses have.
    fn throttle_time_ms(&mut self) -> Option<&mut i32> {
        None
    }
}

/// A type with a wire form for null, which lets `Option` wrap it.
pub trait Nullable: Wire {
    fn encode_nullable(value: Option<&Self>, writer: &mut Writer);
    fn decode_nullable(reader: &mut Reader) -> Result<Option<Self>, DecodeError>;
}

/// The width of a length in classic versions. Flexible ones use a varint for both.
#[derive(Clone, Copy)]
enum Width {
    Short,
    Long,
}

/// A position in a message, and the heap bytes that decoding it may still take.
pub struct Reader<'a> {
    frame: &'a Bytes,
    rest: &'a [u8],
    budget: &'a mut usize,
    pub(super) version: i16,
    pub(super) flexible: bool,
    pub(super) field: &'static str,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        frame: &'a Bytes,
        version: i16,
        flexible: bool,
        budget: &'a mut usize,
    ) -> Self {
        Self {
            frame,
            rest: frame,
            budget,
            version,
            flexible,
            field: "the header",
        }
    }

    pub(super) fn rest(&self) -> Bytes {
        self.frame.slice_ref(self.rest)
    }

    #[cold]
    fn error(&self, problem: DecodeErrorKind) -> DecodeError {
        DecodeError {
            field: self.field,
            problem,
        }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| self.error(DecodeErrorKind::Truncated))
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (bytes, rest) = self
            .rest
            .split_first_chunk()
            .ok_or_else(|| self.error(DecodeErrorKind::Truncated))?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn varint(&mut self) -> Result<usize, DecodeError> {
        match varint::read::<32>(|| self.rest.split_off_first().copied()) {
            Some(value) => Ok(value as usize),
            None if self.rest.is_empty() => Err(self.error(DecodeErrorKind::Truncated)),
            None => Err(self.error(DecodeErrorKind::BadLength)),
        }
    }

    /// Reads a length or a count, which cannot exceed the bytes that remain. `None` is null.
    fn length(&mut self, width: Width) -> Result<Option<usize>, DecodeError> {
        let length = match (self.flexible, width) {
            (true, _) => self.varint()?.checked_sub(1),
            (false, Width::Short) => usize::try_from(i16::decode(self)?).ok(),
            (false, Width::Long) => usize::try_from(i32::decode(self)?).ok(),
        };
        match length {
            Some(length) if length > self.rest.len() => Err(self.error(DecodeErrorKind::Truncated)),
            _ => Ok(length),
        }
    }

    fn debit(&mut self, bytes: usize) -> Result<(), DecodeError> {
        *self.budget = bytes
            .checked_next_multiple_of(ALLOCATION_GRAIN_BYTES)
            .and_then(|bytes| self.budget.checked_sub(bytes))
            .ok_or_else(|| self.error(DecodeErrorKind::OverBudget))?;
        Ok(())
    }

    /// Reads the section that ends each struct in flexible versions. `read_field` gets each tag
    /// with a reader confined to its value, and ignores the tags that it does not know.
    pub(super) fn tagged_fields(
        &mut self,
        read_field: &mut dyn FnMut(usize, &mut Self) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        if !self.flexible {
            return Ok(());
        }
        for _ in 0..self.varint()? {
            let tag = self.varint()?;
            let size = self.varint()?;
            let value = self.take(size)?;
            let after = std::mem::replace(&mut self.rest, value);
            read_field(tag, self)?;
            self.rest = after;
        }
        Ok(())
    }
}

/// A message being written: one buffer, and the large slices to be spliced into it.
pub struct Writer {
    pub(super) buffer: Vec<u8>,
    /// Each large slice, with the position in `buffer` at which it belongs.
    pub(super) splices: Vec<(usize, Bytes)>,
    pub(super) version: i16,
    pub(super) flexible: bool,
    pub(super) first_error: ErrorCode,
}

impl Writer {
    pub(super) fn new(version: i16, flexible: bool) -> Self {
        // Most requests and responses fit without growing.
        Self {
            buffer: Vec::with_capacity(128),
            splices: Vec::new(),
            first_error: ErrorCode::NONE,
            version,
            flexible,
        }
    }

    fn length(&mut self, length: Option<usize>, width: Width) {
        let length = length.map_or(-1, |length| i32::try_from(length).unwrap_or(i32::MAX));
        match (self.flexible, width) {
            (true, _) => varint::write(&mut self.buffer, (i64::from(length) + 1) as u64),
            (false, Width::Short) => self.buffer.put_i16(length as i16),
            (false, Width::Long) => self.buffer.put_i32(length),
        }
    }

    fn slice(&mut self, bytes: &Bytes) {
        if bytes.len() >= BY_REFERENCE_BYTES {
            self.splices.push((self.buffer.len(), bytes.clone()));
        } else {
            self.buffer.extend_from_slice(bytes);
        }
    }

    pub(super) fn string(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(MAX_STRING_BYTES)];
        self.length(Some(text.len()), Width::Short);
        self.buffer.extend_from_slice(text.as_bytes());
    }

    pub(super) fn tagged_field_count(&mut self, count: usize) {
        if self.flexible {
            varint::write(&mut self.buffer, count as u64);
        }
    }

    pub(super) fn tagged_field(&mut self, tag: usize, value: &impl Wire) {
        let mut inner = Self::new(self.version, true);
        value.encode(&mut inner);
        let value = inner.into_contiguous();
        varint::write(&mut self.buffer, tag as u64);
        varint::write(&mut self.buffer, value.len() as u64);
        self.buffer.extend_from_slice(&value);
    }

    /// What was written, in order.
    pub(super) fn into_parts(self) -> Vec<Bytes> {
        let mut buffer = Bytes::from(self.buffer);
        let mut parts = Vec::with_capacity(2 * self.splices.len() + 1);
        let mut taken = 0;
        for (position, slice) in self.splices {
            if position > taken {
                parts.push(buffer.split_to(position - taken));
                taken = position;
            }
            parts.push(slice);
        }
        if !buffer.is_empty() {
            parts.push(buffer);
        }
        parts
    }

    pub(super) fn into_contiguous(self) -> Vec<u8> {
        if self.splices.is_empty() {
            self.buffer
        } else {
            self.into_parts().concat()
        }
    }
}

macro_rules! big_endian {
    ($($number:ty),*) => {$(
        impl Wire for $number {
            #[inline]
            fn encode(&self, writer: &mut Writer) {
                writer.buffer.extend_from_slice(&self.to_be_bytes());
            }

            #[inline]
            fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                reader.fixed().map(Self::from_be_bytes)
            }
        }
    )*};
}
big_endian!(i8, i16, u16, i32, i64, f64);

impl Wire for bool {
    fn encode(&self, writer: &mut Writer) {
        i8::from(*self).encode(writer);
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Ok(i8::decode(reader)? != 0)
    }
}

impl Wire for ErrorCode {
    fn encode(&self, writer: &mut Writer) {
        if writer.first_error.is_ok() {
            writer.first_error = *self;
        }
        self.0.encode(writer);
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        i16::decode(reader).map(Self)
    }
}

impl Wire for Uuid {
    fn encode(&self, writer: &mut Writer) {
        writer.buffer.extend_from_slice(self.as_bytes());
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.fixed().map(Self::from_bytes)
    }
}

impl Nullable for String {
    fn encode_nullable(value: Option<&Self>, writer: &mut Writer) {
        match value {
            Some(text) => writer.string(text),
            None => writer.length(None, Width::Short),
        }
    }

    fn decode_nullable(reader: &mut Reader) -> Result<Option<Self>, DecodeError> {
        let Some(length) = reader.length(Width::Short)? else {
            return Ok(None);
        };
        if length > MAX_STRING_BYTES {
            return Err(reader.error(DecodeErrorKind::BadLength));
        }
        let bytes = reader.take(length)?;
        if let Ok(text) = str::from_utf8(bytes) {
            reader.debit(length)?;
            return Ok(Some(text.to_owned()));
        }
        // Kafka also replaces what is not UTF-8, rather than refuse it. A byte can become three,
        // in a string that doubles as it grows.
        reader.debit(8 * length)?;
        Ok(Some(String::from_utf8_lossy(bytes).into_owned()))
    }
}

impl Nullable for Bytes {
    fn encode_nullable(value: Option<&Self>, writer: &mut Writer) {
        writer.length(value.map(Bytes::len), Width::Long);
        if let Some(bytes) = value {
            writer.slice(bytes);
        }
    }

    fn decode_nullable(reader: &mut Reader) -> Result<Option<Self>, DecodeError> {
        let Some(length) = reader.length(Width::Long)? else {
            return Ok(None);
        };
        let bytes = reader.take(length)?;
        Ok(Some(reader.frame.slice_ref(bytes)))
    }
}

impl<T: Wire> Nullable for Vec<T> {
    fn encode_nullable(value: Option<&Self>, writer: &mut Writer) {
        writer.length(value.map(Vec::len), Width::Long);
        for element in value.map_or(&[][..], Vec::as_slice) {
            element.encode(writer);
        }
    }

    fn decode_nullable(reader: &mut Reader) -> Result<Option<Self>, DecodeError> {
        let Some(count) = reader.length(Width::Long)? else {
            return Ok(None);
        };
        reader.debit(count.saturating_mul(size_of::<T>()))?;
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(T::decode(reader)?);
        }
        Ok(Some(elements))
    }
}

macro_rules! never_null {
    ($(impl $(<$element:ident>)? for $type:ty;)*) => {$(
        impl $(<$element: Wire>)? Wire for $type {
            fn encode(&self, writer: &mut Writer) {
                Self::encode_nullable(Some(self), writer);
            }

            fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                Self::decode_nullable(reader)?.ok_or_else(|| reader.error(DecodeErrorKind::UnexpectedNull))
            }
        }
    )*};
}
never_null! {
    impl for String;
    impl for Bytes;
    impl<T> for Vec<T>;
}

impl<T: Nullable> Wire for Option<T> {
    fn encode(&self, writer: &mut Writer) {
        T::encode_nullable(self.as_ref(), writer);
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        T::decode_nullable(reader)
    }
}

/// A declared struct. Where one may be null, a byte before it says whether it is.
pub trait Struct: Wire {}

impl<T: Struct> Nullable for T {
    fn encode_nullable(value: Option<&Self>, writer: &mut Writer) {
        writer.buffer.put_i8(if value.is_some() { 1 } else { -1 });
        if let Some(value) = value {
            value.encode(writer);
        }
    }

    fn decode_nullable(reader: &mut Reader) -> Result<Option<Self>, DecodeError> {
        (i8::decode(reader)? >= 0)
            .then(|| T::decode(reader))
            .transpose()
    }
}

/// Writes an optional field in a version that has no null for it: `None` goes as empty.
pub(super) fn encode_not_null<T: Wire + Default>(value: &Option<T>, writer: &mut Writer) {
    value.as_ref().unwrap_or(&T::default()).encode(writer);
}

/// The batches of a fetch response, as slices that follow each other on the wire.
///
/// An empty list is written with length zero, since librdkafka fails on null. Decoding gives one slice at
/// most.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records(pub Vec<Bytes>);

impl Records {
    /// The size of all slices together, in bytes.
    pub fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Bytes::is_empty)
    }
}

impl Wire for Records {
    fn encode(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), Width::Long);
        for slice in &self.0 {
            writer.slice(slice);
        }
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        match Bytes::decode_nullable(reader)? {
            Some(bytes) if !bytes.is_empty() => {
                reader.debit(size_of::<Bytes>())?;
                Ok(Self(vec![bytes]))
            }
            _ => Ok(Self::default()),
        }
    }
}
