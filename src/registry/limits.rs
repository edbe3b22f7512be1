//! The limits that docs/schemas.md states. Parsers recurse, and a stack overflow would end the broker.

pub const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// A schema grows when it is quoted in JSON, or encoded as base64.
pub const MAX_REQUEST_BYTES: usize = 2 * MAX_SCHEMA_BYTES;
/// Of a schema's metadata and rules together.
pub const MAX_ATTACHMENT_BYTES: usize = 64 << 10;
pub const MAX_SUBJECT_BYTES: usize = 1024;
/// These three count the references of references too.
pub const MAX_REFERENCES: usize = 500;
pub const MAX_REFERENCE_DEPTH: usize = 32;
pub const MAX_REFERENCED_BYTES: usize = 4 << 20;
/// New ids go on from the highest, so some must be left.
pub const MAX_IMPORTED_ID: i32 = 2_000_000_000;
/// Of a record's value, and of the types that a comparison follows. JSON's parser has the same limit.
pub const MAX_DEPTH: usize = 128;
/// The work of one comparison of two schemas.
pub const MAX_COMPARISON_STEPS: usize = 2_000_000;
/// Of the versions that one schema is compared with, by [`crate::Parsed::held_bytes`]: about 20 MiB of text.
pub const MAX_COMPARED_BYTES: usize = 512 << 20;
/// Of a record, once it is written as JSON.
pub const MAX_DECODED_BYTES: usize = 16 << 20;

/// Bounds work that a small input could make huge, as an array of a billion nulls does.
pub struct Steps(usize);

impl Steps {
    pub fn new(count: usize) -> Self {
        Self(count)
    }

    /// Enough for any honest record of this size.
    pub fn for_record(bytes: usize) -> Self {
        Self(100_000 + 64 * bytes)
    }

    /// False once all are used.
    pub fn take(&mut self, count: usize) -> bool {
        self.0 = self.0.saturating_sub(count);
        self.0 > 0
    }
}

/// For a record that would take about `needed` bytes once it is parsed.
pub fn require_memory(needed: usize, allowed: usize) -> Result<(), String> {
    match needed <= allowed {
        true => Ok(()),
        false => Err(format!(
            "parsing it would take about {needed} bytes of memory, and {allowed} are allowed"
        )),
    }
}

/// An upper estimate for a `serde_json::Value`, in which even the smallest object takes a node of a tree.
pub fn parsed_json_bytes(text: &[u8]) -> usize {
    let mut is_quoted = false;
    let mut rest = text.iter();
    let mut bytes = 2 * text.len();
    while let Some(byte) = rest.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => _ = rest.next(),
            b'{' if !is_quoted => bytes += 700,
            b'[' | b',' if !is_quoted => bytes += 130,
            _ => {}
        }
    }
    bytes
}

/// For a text that has been written from a schema.
pub fn require_size(text: &str) -> Result<(), String> {
    match text.len() <= MAX_SCHEMA_BYTES {
        true => Ok(()),
        false => Err(format!(
            "with its names written in full it has over {MAX_SCHEMA_BYTES} bytes, which is the limit"
        )),
    }
}
