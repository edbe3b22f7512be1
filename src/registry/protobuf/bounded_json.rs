//! Writes a message as JSON within limits. Each `Any` starts the decoder's depth anew and copies its content, and an
//! empty message is written with all its fields.

use std::io::{self, Write};

use prost_reflect::{DynamicMessage, SerializeOptions};
use serde_json::ser::{Formatter, Serializer};

use crate::limits::{MAX_DECODED_BYTES, MAX_DEPTH};

struct Output(Vec<u8>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() > MAX_DECODED_BYTES {
            true => Err(io::Error::other(format!(
                "as JSON it has over {MAX_DECODED_BYTES} bytes"
            ))),
            false => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The number of objects that may still be opened inside each other.
struct Depth(usize);

impl Formatter for Depth {
    fn begin_object<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.0 = self
            .0
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("its messages nest too deeply"))?;
        output.write_all(b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.0 += 1;
        output.write_all(b"}")
    }
}

pub(super) fn to_json(message: &DynamicMessage, payload_bytes: usize) -> Result<String, String> {
    let depth = (MAX_DECODED_BYTES / payload_bytes.max(1)).clamp(16, MAX_DEPTH);
    let mut json = Serializer::with_formatter(Output(Vec::new()), Depth(depth));
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false);
    message
        .serialize_with_options(&mut json, &options)
        .map_err(|it| it.to_string())?;
    String::from_utf8(json.into_inner().0).map_err(|it| it.to_string())
}
