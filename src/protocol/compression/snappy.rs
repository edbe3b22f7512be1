//! Snappy: one raw block, as librdkafka and Go write it, or the xerial framing of Java and Python.

use std::io;

use bytes::{Buf, BufMut, Bytes};

use super::{Compression, InflateError, room};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
/// The framing's version, and the oldest that can read it.
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// The densest element copies 64 bytes for 3, so a block that claims more than this is false.
const MAX_RATIO: usize = 22;

pub fn start(out: &mut Vec<u8>) {
    out.put_slice(XERIAL_MAGIC);
    out.put_slice(XERIAL_VERSIONS);
}

/// Appends blocks to what [`start`] began.
pub fn compress(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut encoder = snap::raw::Encoder::new();
    for chunk in plain.chunks(XERIAL_BLOCK_BYTES) {
        let block = encoder.compress_vec(chunk)?;
        out.put_u32(block.len() as u32);
        out.put_slice(&block);
    }
    Ok(())
}

/// The most that any block inflates to. Blocks that [`Blocks::next`] refuses count for little.
pub fn largest_block(input: &[u8]) -> usize {
    let inflated = |block: &[u8]| {
        let stated = snap::raw::decompress_len(block).unwrap_or(0);
        stated.min((block.len() + 1) * MAX_RATIO)
    };
    let framed = input.strip_prefix(XERIAL_MAGIC);
    let Some(mut rest) = framed.and_then(|it| it.get(XERIAL_VERSIONS.len()..)) else {
        return inflated(input);
    };
    let blocks = std::iter::from_fn(|| {
        let size = rest.try_get_u32().ok()?;
        rest.split_off(..size as usize)
    });
    blocks.map(inflated).max().unwrap_or(0)
}

pub struct Blocks {
    rest: Bytes,
    framed: bool,
}

impl Blocks {
    pub fn new(mut input: Bytes) -> Self {
        let header_bytes = XERIAL_MAGIC.len() + XERIAL_VERSIONS.len();
        let framed = input.len() >= header_bytes && input.starts_with(XERIAL_MAGIC);
        if framed {
            input.advance(header_bytes);
        }
        Self {
            rest: input,
            framed,
        }
    }

    /// Inflates the next block into `buffer` and returns its length, or `None` at the end.
    /// A block is inflated whole, so one above `limit` is refused first.
    pub fn next(
        &mut self,
        buffer: &mut Vec<u8>,
        limit: usize,
    ) -> Result<Option<usize>, InflateError> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let size = if self.framed {
            self.rest.try_get_u32().map_err(corrupt)? as usize
        } else {
            self.rest.len()
        };
        let block = self.rest.get(..size).filter(|block| !block.is_empty());
        let block = block.ok_or_else(|| corrupt("a block is cut short"))?;
        let len = snap::raw::decompress_len(block).map_err(corrupt)?;
        if len > limit {
            return Err(InflateError::TooLarge { limit });
        }
        if len / MAX_RATIO > size {
            return Err(corrupt("a block states an impossible length"));
        }
        snap::raw::Decoder::new()
            .decompress(block, room(buffer, len))
            .map_err(corrupt)?;
        self.rest.advance(size);
        Ok(Some(len))
    }
}

fn corrupt(cause: impl std::fmt::Display) -> InflateError {
    Compression::Snappy.corrupt(cause)
}
