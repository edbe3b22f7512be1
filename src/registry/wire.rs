//! How a record names its schema: by a prefix of its key or value, or by a header.

use std::fmt;

use ringlane_protocol::batch::Record;
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    Key,
    Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SchemaId {
    Number(i32),
    Guid(Uuid),
}

/// A key or a value that names a schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framed<'a> {
    pub id: SchemaId,
    /// What follows the id if that is in a header: Protobuf's message indexes.
    pub after_id: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
        }
    }

    /// What serializers call its subject by default.
    pub fn subject(self, topic: &str) -> String {
        format!("{topic}-{}", self.name())
    }

    #[inline]
    pub fn of<'a>(self, record: &Record<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Key => record.key,
            Self::Value => record.value,
        }
    }

    /// `None` if the part is null or names no schema. As in Confluent's deserializers, a header comes first.
    #[inline]
    pub fn framed<'a>(self, record: &Record<'a>) -> Option<Framed<'a>> {
        self.framed_among(
            self.of(record)?,
            record.headers.iter().map(|it| (it.key, it.value)),
        )
    }

    /// For this part's bytes, and the names and values of its record's headers.
    #[inline]
    pub fn framed_among<'a>(
        self,
        bytes: &'a [u8],
        headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Option<Framed<'a>> {
        let name: &[u8] = match self {
            Self::Key => b"__key_schema_id",
            Self::Value => b"__value_schema_id",
        };
        let mut headers = headers.filter(|it| it.0 == name).map(|it| it.1);
        let Some(first) = headers.next() else {
            return SchemaId::split(bytes).map(|(id, payload)| Framed {
                id,
                after_id: None,
                payload,
            });
        };
        // Java's deserializer takes the last of several, and Python's the first.
        headers.all(|it| it == first).then_some(())?;
        SchemaId::split(first?).map(|(id, rest)| Framed {
            id,
            after_id: Some(rest),
            payload: bytes,
        })
    }
}

impl Framed<'_> {
    /// Kafka's serializers write a Long as eight bytes, of which the first is usually 0. Such bytes are decoded only if
    /// the schema that they seem to name is in the topic's own subject.
    pub fn may_be_a_long(&self) -> bool {
        matches!(
            (self.id, self.after_id, self.payload),
            (SchemaId::Number(_), None, [_, _, _])
        )
    }
}

impl SchemaId {
    #[inline]
    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => rest
                .split_first_chunk()
                .map(|(id, rest)| (Self::Number(i32::from_be_bytes(*id)), rest)),
            (1, rest) => rest
                .split_first_chunk()
                .map(|(id, rest)| (Self::Guid(Uuid::from_bytes(*id)), rest)),
            _ => None,
        }
    }

    pub fn prefix(id: i32) -> Vec<u8> {
        [&[0][..], &id.to_be_bytes()].concat()
    }

    /// Where the REST API has the schema.
    pub fn path(self) -> String {
        match self {
            Self::Number(id) => format!("/schemas/ids/{id}"),
            Self::Guid(id) => format!("/schemas/guids/{id}"),
        }
    }
}

impl fmt::Display for SchemaId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(id) => id.fmt(formatter),
            Self::Guid(id) => id.fmt(formatter),
        }
    }
}

/// Reads a zigzag varint, as Avro and the message indexes have them.
#[inline]
pub(crate) fn read_long(input: &mut &[u8]) -> Option<i64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((value >> 1) as i64 ^ -(value as i64 & 1));
        }
    }
    None
}

pub(crate) fn write_long(value: i64, out: &mut Vec<u8>) {
    protox::prost::encoding::encode_varint(((value << 1) ^ (value >> 63)) as u64, out);
}
