//! Inflating a batch's body piece by piece, within a limit, with decoders that each thread reuses.
//!
//! Memory in use is one piece and the codec's window: 8 MiB at most, except that a raw snappy
//! block is one piece, of up to 22 times its compressed size.

use std::cell::Cell;
use std::io::{Cursor, Read};

use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;
use zstd::zstd_safe::{self, DCtx, InBuffer, OutBuffer, ResetDirective};

use super::{Compression, InflateError, lz4, room, snappy};

/// The piece size of the codecs that stream: small enough to stay in the CPU's cache.
const PIECE_BYTES: usize = 64 << 10;
/// Enough for zstd's levels up to 19. Higher ones state windows of up to 128 MiB, but touch only
/// as much as they inflate, so such a batch is held to this size instead.
const ZSTD_WINDOW_BYTES: usize = 8 << 20;
/// The window, with the decoder's tables and block buffers.
const ZSTD_CONTEXT_BYTES: usize = ZSTD_WINDOW_BYTES + (1 << 20);
/// zstd's tables and block buffers, for a frame that states a small size.
const ZSTD_TABLE_BYTES: usize = 512 << 10;

#[derive(Default)]
struct Scratch {
    buffer: Vec<u8>,
    gzip: Option<Box<GzDecoder<Cursor<Bytes>>>>,
    zstd: Option<DCtx<'static>>,
}

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
    static KEPT_BYTES: Cell<usize> = const { Cell::new(ZSTD_CONTEXT_BYTES) };
}

/// Bounds the decoder, and the buffer, that this thread keeps from one batch to the next.
pub fn keep_at_most(bytes: usize) {
    KEPT_BYTES.set(bytes.max(PIECE_BYTES));
}

/// zstd's window is no larger than its frame's content, if the frame states that.
pub(super) fn zstd_bytes(body: &[u8]) -> usize {
    let is_one_frame = zstd_safe::find_frame_compressed_size(body) == Ok(body.len());
    match zstd_safe::get_frame_content_size(body) {
        Ok(Some(stated)) if is_one_frame && stated < ZSTD_WINDOW_BYTES as u64 => {
            stated as usize + ZSTD_TABLE_BYTES
        }
        _ => ZSTD_CONTEXT_BYTES,
    }
}

enum Stream {
    Plain(Bytes),
    Gzip(Box<GzDecoder<Cursor<Bytes>>>),
    Snappy(snappy::Blocks),
    Lz4(lz4::Blocks),
    Zstd { rest: Bytes, between_frames: bool },
    Ended,
    Failed(InflateError),
}

/// A compressed body, read as plain bytes. Reads give `None` both at the end and after a
/// failure: [`Inflater::check`] tells which.
pub struct Inflater {
    stream: Stream,
    scratch: Scratch,
    limit: usize,
    inflated: usize,
    /// The unread part of the current piece is `scratch.buffer[start..end]`.
    start: usize,
    end: usize,
}

impl Inflater {
    pub fn new(codec: Compression, body: Bytes, limit: usize) -> Self {
        let mut scratch = SCRATCH.take();
        let stream = match codec {
            Compression::None => Stream::Plain(body),
            Compression::Gzip => Stream::Gzip(match scratch.gzip.take() {
                Some(mut decoder) => {
                    decoder.reset(Cursor::new(body));
                    decoder
                }
                None => Box::new(GzDecoder::new(Cursor::new(body))),
            }),
            Compression::Snappy => Stream::Snappy(snappy::Blocks::new(body)),
            Compression::Lz4 => lz4::Blocks::new(body).map_or_else(Stream::Failed, Stream::Lz4),
            Compression::Zstd => {
                let context = scratch.zstd.get_or_insert_with(DCtx::create);
                context
                    .reset(ResetDirective::SessionOnly)
                    .expect("a session can always be reset");
                Stream::Zstd {
                    rest: body,
                    between_frames: true,
                }
            }
        };
        Self {
            stream,
            scratch,
            limit,
            inflated: 0,
            start: 0,
            end: 0,
        }
    }

    pub fn check(&self) -> Result<(), InflateError> {
        match &self.stream {
            Stream::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub fn bytes_inflated(&self) -> usize {
        self.inflated
    }

    #[inline]
    pub fn bytes_read(&self) -> usize {
        self.inflated - (self.end - self.start)
    }

    #[inline]
    pub fn next_byte(&mut self) -> Option<u8> {
        if self.start == self.end {
            self.refill()?;
        }
        self.start += 1;
        Some(self.scratch.buffer[self.start - 1])
    }

    /// Hands the next `count` bytes to `sink`. A count past the limit fails before any work.
    #[inline]
    pub fn read(&mut self, mut count: usize, mut sink: impl FnMut(&[u8])) -> Option<()> {
        if count > self.limit.saturating_sub(self.bytes_read()) {
            return self.stop(Stream::Failed(InflateError::TooLarge { limit: self.limit }));
        }
        loop {
            let len = count.min(self.end - self.start);
            sink(&self.scratch.buffer[self.start..self.start + len]);
            self.start += len;
            count -= len;
            if count == 0 {
                return Some(());
            }
            self.refill()?;
        }
    }

    #[cold]
    fn refill(&mut self) -> Option<()> {
        loop {
            let len = match self.next_piece() {
                Ok(Some(len)) => len,
                Ok(None) => return self.stop(Stream::Ended),
                Err(error) => return self.stop(Stream::Failed(error)),
            };
            self.inflated += len;
            if self.inflated > self.limit {
                return self.stop(Stream::Failed(InflateError::TooLarge { limit: self.limit }));
            }
            if len > 0 {
                (self.start, self.end) = (0, len);
                return Some(());
            }
        }
    }

    fn stop(&mut self, end: Stream) -> Option<()> {
        self.start = self.end;
        if let Stream::Gzip(mut decoder) = std::mem::replace(&mut self.stream, end) {
            // The decoder is kept, and must not keep the request's buffer alive.
            *decoder.get_mut() = Cursor::default();
            self.scratch.gzip = Some(decoder);
        }
        None
    }

    /// Inflates some more into the buffer and returns how much, or `None` at the end.
    fn next_piece(&mut self) -> Result<Option<usize>, InflateError> {
        let Scratch { buffer, zstd, .. } = &mut self.scratch;
        match &mut self.stream {
            Stream::Ended => Ok(None),
            Stream::Failed(error) => Err(error.clone()),
            Stream::Plain(rest) => {
                let len = rest.len().min(PIECE_BYTES);
                rest.copy_to_slice(room(buffer, len));
                Ok((len > 0).then_some(len))
            }
            Stream::Snappy(blocks) => blocks.next(buffer, self.limit),
            Stream::Lz4(blocks) => blocks.next(buffer),
            Stream::Gzip(decoder) => match decoder.read(room(buffer, PIECE_BYTES)) {
                // Bytes after the stream are an error, because librdkafka would not read a second gzip
                // member.
                Ok(0) if decoder.get_ref().has_remaining() => {
                    Err(Compression::Gzip.corrupt("bytes follow the stream"))
                }
                Ok(len) => Ok((len > 0).then_some(len)),
                Err(error) => Err(Compression::Gzip.corrupt(error)),
            },
            Stream::Zstd {
                rest,
                between_frames: true,
            } if rest.is_empty() => Ok(None),
            Stream::Zstd {
                rest,
                between_frames,
            } => {
                let context = zstd.as_mut().expect("made with the stream");
                let mut input = InBuffer::around(rest);
                let mut output = OutBuffer::around(room(buffer, PIECE_BYTES));
                let wanted = context
                    .decompress_stream(&mut output, &mut input)
                    .map_err(|code| Compression::Zstd.corrupt(zstd_safe::get_error_name(code)))?;
                let consumed = input.pos();
                if consumed == 0 && output.pos() == 0 && wanted > 0 {
                    return Err(Compression::Zstd.corrupt("the frame is cut short"));
                }
                rest.advance(consumed);
                *between_frames = wanted == 0;
                if context.sizeof() > ZSTD_CONTEXT_BYTES {
                    self.limit = self.limit.min(ZSTD_WINDOW_BYTES);
                }
                Ok(Some(output.pos()))
            }
        }
    }
}

impl Drop for Inflater {
    fn drop(&mut self) {
        self.stop(Stream::Ended);
        let mut scratch = std::mem::take(&mut self.scratch);
        let kept_bytes = KEPT_BYTES.get();
        // Only as much of a window is resident as has been inflated into it.
        scratch.zstd.take_if(|context| {
            context.sizeof() > ZSTD_CONTEXT_BYTES
                || context.sizeof().min(self.inflated) > kept_bytes
        });
        if scratch.buffer.len() > kept_bytes {
            scratch.buffer = Vec::new();
        }
        // This fails only while the thread is ending, when there is nothing to keep it for.
        let _ = SCRATCH.try_with(|kept| kept.set(scratch));
    }
}
