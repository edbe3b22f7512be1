//! Compressing piece by piece, so that a large batch need not hold up its thread.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use lz4_flex::frame::FrameEncoder;

use super::{Compression, lz4, snappy};

const IN_MEMORY: &str = "compressing into memory cannot fail";

enum Stream<'a> {
    Plain(&'a mut Vec<u8>),
    Gzip(GzEncoder<&'a mut Vec<u8>>),
    Snappy(&'a mut Vec<u8>),
    Lz4(Box<FrameEncoder<&'a mut Vec<u8>>>),
    Zstd(zstd::Encoder<'static, &'a mut Vec<u8>>),
}

pub struct Deflater<'a>(Stream<'a>);

/// The frame states its size, without which kafka-python inflates no more than a megabyte.
fn zstd_encoder(plain_bytes: usize, out: &mut Vec<u8>) -> io::Result<Stream<'_>> {
    let mut encoder = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.set_pledged_src_size(Some(plain_bytes as u64))?;
    Ok(Stream::Zstd(encoder))
}

impl<'a> Deflater<'a> {
    /// Appends to `out`. Exactly `plain_bytes` must be pushed.
    pub fn new(codec: Compression, plain_bytes: usize, out: &'a mut Vec<u8>) -> Self {
        Self(match codec {
            Compression::None => Stream::Plain(out),
            Compression::Gzip => Stream::Gzip(GzEncoder::new(out, flate2::Compression::default())),
            Compression::Snappy => {
                snappy::start(out);
                Stream::Snappy(out)
            }
            Compression::Lz4 => Stream::Lz4(Box::new(lz4::encoder(out))),
            Compression::Zstd => zstd_encoder(plain_bytes, out).expect(IN_MEMORY),
        })
    }

    /// Snappy compresses each piece by itself, so pieces should not be small.
    pub fn push(&mut self, piece: &[u8]) {
        let outcome = match &mut self.0 {
            Stream::Plain(out) => out.write_all(piece),
            Stream::Gzip(encoder) => encoder.write_all(piece),
            Stream::Snappy(out) => snappy::compress(piece, out),
            Stream::Lz4(encoder) => encoder.write_all(piece),
            Stream::Zstd(encoder) => encoder.write_all(piece),
        };
        outcome.expect(IN_MEMORY);
    }

    pub fn finish(self) {
        let outcome = match self.0 {
            Stream::Plain(out) | Stream::Snappy(out) => Ok(out),
            Stream::Gzip(encoder) => encoder.finish(),
            Stream::Lz4(encoder) => encoder.finish().map_err(io::Error::from),
            Stream::Zstd(encoder) => encoder.finish(),
        };
        outcome.expect(IN_MEMORY);
    }
}
