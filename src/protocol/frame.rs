//! Whole requests and responses: their size prefix, header and body.
//!
//! Encoders write the size prefix. Decoders take what follows it.

use bytes::Bytes;

use super::wire::{Reader, Writer};
use super::{ApiKey, DecodeError, ErrorCode, Request, Wire};

const SIZE_PREFIX_BYTES: usize = 4;

/// An encoded request or response, as the slices of one vectored write. None of them is empty.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    parts: Vec<Bytes>,
    len: usize,
    pub first_error: ErrorCode,
}

impl Frame {
    /// The bytes on the wire, size prefix included.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn parts(&self) -> &[Bytes] {
        &self.parts
    }

    pub fn into_parts(self) -> Vec<Bytes> {
        self.parts
    }

    /// Copies the parts together.
    pub fn to_vec(&self) -> Vec<u8> {
        self.parts.concat()
    }

    fn write(version: i16, flexible: bool, content: impl FnOnce(&mut Writer)) -> Self {
        let mut writer = Writer::new(version, flexible);
        writer.buffer.extend_from_slice(&[0; SIZE_PREFIX_BYTES]);
        content(&mut writer);
        let spliced: usize = writer.splices.iter().map(|(_, slice)| slice.len()).sum();
        let len = writer.buffer.len() + spliced;
        // A size past 2 GiB cannot be written. Every reader refuses a negative one.
        let size = i32::try_from(len - SIZE_PREFIX_BYTES).unwrap_or(-1);
        writer.buffer[..SIZE_PREFIX_BYTES].copy_from_slice(&size.to_be_bytes());
        Self {
            first_error: writer.first_error,
            parts: writer.into_parts(),
            len,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: ApiKey,
    pub api_version: i16,
    pub correlation_id: i32,
    /// Empty if the client sent null.
    pub client_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("API key {api_key} is unknown")]
    UnknownApi {
        api_key: i16,
        api_version: i16,
        correlation_id: i32,
    },
    #[error("version {api_version} of {api_key} is not supported")]
    UnsupportedVersion {
        api_key: ApiKey,
        api_version: i16,
        correlation_id: i32,
    },
    #[error(transparent)]
    Malformed(#[from] DecodeError),
}

impl RequestHeader {
    /// Splits a request into its header and its body.
    pub fn decode(frame: &Bytes) -> Result<(Self, Bytes), HeaderError> {
        // The client id is all that is allocated, and strings have their own limit.
        let mut budget = usize::MAX;
        let reader = &mut Reader::new(frame, 0, false, &mut budget);
        let key = i16::decode(reader)?;
        let api_version = i16::decode(reader)?;
        let correlation_id = i32::decode(reader)?;
        let Some(api_key) = ApiKey::from_code(key) else {
            return Err(HeaderError::UnknownApi {
                api_key: key,
                api_version,
                correlation_id,
            });
        };
        if !api_key.versions().contains(&api_version) {
            return Err(HeaderError::UnsupportedVersion {
                api_key,
                api_version,
                correlation_id,
            });
        }
        // The client id keeps its classic form in flexible versions.
        let client_id = Option::<String>::decode(reader)?.unwrap_or_default();
        reader.flexible = api_key.is_flexible(api_version);
        reader.tagged_fields(&mut |_, _| Ok(()))?;
        Ok((
            Self {
                api_key,
                api_version,
                correlation_id,
                client_id,
            },
            reader.rest(),
        ))
    }
}

/// Decodes a request's body, and takes the heap bytes that the result holds out of `budget`.
///
/// Bytes after the last field are ignored, as in Kafka.
pub fn decode_request<R: Request>(
    body: &Bytes,
    version: i16,
    budget: &mut usize,
) -> Result<R, DecodeError> {
    R::decode(&mut Reader::new(
        body,
        version,
        R::KEY.is_flexible(version),
        budget,
    ))
}

/// Encodes the response to a request of type `R`.
pub fn encode_response<R: Request>(
    correlation_id: i32,
    version: i16,
    response: &R::Response,
) -> Frame {
    Frame::write(version, R::KEY.is_flexible(version), |writer| {
        correlation_id.encode(writer);
        if response_header_has_tags(R::KEY) {
            writer.tagged_field_count(0);
        }
        response.encode(writer);
    })
}

pub fn encode_request<R: Request>(
    correlation_id: i32,
    client_id: &str,
    version: i16,
    request: &R,
) -> Frame {
    Frame::write(version, false, |writer| {
        R::KEY.code().encode(writer);
        version.encode(writer);
        correlation_id.encode(writer);
        writer.string(client_id);
        writer.flexible = R::KEY.is_flexible(version);
        writer.tagged_field_count(0);
        request.encode(writer);
    })
}

/// Decodes the response to a request of type `R`, and gives its correlation id too.
pub fn decode_response<R: Request>(
    frame: &Bytes,
    version: i16,
    budget: &mut usize,
) -> Result<(i32, R::Response), DecodeError> {
    let reader = &mut Reader::new(frame, version, R::KEY.is_flexible(version), budget);
    let correlation_id = i32::decode(reader)?;
    if response_header_has_tags(R::KEY) {
        reader.tagged_fields(&mut |_, _| Ok(()))?;
    }
    Ok((correlation_id, Wire::decode(reader)?))
}

/// An ApiVersions response never has a flexible header, because a client reads it before it knows the
/// broker's versions (KIP-511).
fn response_header_has_tags(key: ApiKey) -> bool {
    key != ApiKey::ApiVersions
}

/// Encodes a consumer's subscription or assignment, behind its version.
pub fn encode_embedded(version: i16, message: &impl Wire) -> Bytes {
    let mut writer = Writer::new(version, false);
    version.encode(&mut writer);
    message.encode(&mut writer);
    writer.into_contiguous().into()
}

/// Decodes a consumer's subscription or assignment, and gives its version too.
///
/// Versions only ever append fields, so one newer than ours reads as our newest.
pub fn decode_embedded<M: Wire>(
    bytes: &Bytes,
    budget: &mut usize,
) -> Result<(i16, M), DecodeError> {
    let reader = &mut Reader::new(bytes, 0, false, budget);
    reader.version = i16::decode(reader)?;
    Ok((reader.version, M::decode(reader)?))
}
