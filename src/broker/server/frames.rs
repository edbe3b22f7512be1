//! Reads size-prefixed frames from a connection, within the shard's memory.
//!
//! A frame's announced size is reserved only once its head has arrived, so a size prefix alone
//! holds no memory. A client that then stalls while others wait for that memory is disconnected.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Instant;

use bytes::{Buf, Bytes};
use ringlane_common::security::Channel;
use ringlane_protocol::ApiKey;
use ringlane_runtime::{Budget, now};

use super::Server;
use super::close_reason::CloseReason;
use super::frame_body::FrameBody;
use super::oversize::Oversize;

pub(super) const PREFIX_BYTES: usize = 4;
/// An API key, a version and a correlation id.
const MIN_FRAME_BYTES: usize = 8;
/// How a TLS client's first record starts.
const TLS_HANDSHAKE: &[u8] = &[22, 3];
/// A frame of up to this size needs no reservation of its own.
pub(super) const HEAD_BYTES: usize = 32 << 10;
/// Replaces [`HEAD_BYTES`] when the pool for heads is used up. Every connection can afford this
/// much.
const SHORT_HEAD_BYTES: usize = 1 << 10;

thread_local! {
    /// Idle connections all wait to read into this one buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; HEAD_BYTES].into());
}

pub(super) struct FrameReader<'a> {
    server: &'a Server,
    stream: &'a Channel,
    last_active: &'a Cell<Instant>,
    min_bytes: usize,
    max_bytes: usize,
    /// Bytes that have been read and not yet returned. They start at a size prefix.
    pending: Bytes,
}

impl<'a> FrameReader<'a> {
    pub fn new(
        server: &'a Server,
        stream: &'a Channel,
        last_active: &'a Cell<Instant>,
        unread: Bytes,
    ) -> Self {
        let setting = server.shard.image().settings.socket_request_max_bytes as usize;
        Self {
            server,
            stream,
            last_active,
            min_bytes: MIN_FRAME_BYTES,
            max_bytes: setting,
            pending: unread,
        }
    }

    /// The bytes that have been read and not yet taken, for the reader that follows this one.
    pub fn into_unread(self) -> Bytes {
        self.pending
    }

    /// A SASL token can be shorter than any request.
    pub fn allow_tokens(&mut self, are_allowed: bool) {
        self.min_bytes = if are_allowed { 0 } else { MIN_FRAME_BYTES };
    }

    /// Waits for a whole frame or the head of one, and returns its size for [`Self::take`].
    pub async fn head(&mut self) -> Result<usize, CloseReason> {
        loop {
            let size = self.announced_size()?;
            if let Some(size) = size
                && self.pending.len() >= (PREFIX_BYTES + size).min(self.allowance())
            {
                return Ok(size);
            }
            self.read_more().await?;
        }
    }

    /// Whether the frame whose head has arrived is a produce request.
    pub fn is_produce(&self) -> bool {
        self.pending[PREFIX_BYTES..].starts_with(&ApiKey::Produce.code().to_be_bytes())
    }

    pub fn large_pool(&self) -> &'a Budget {
        &self.server.shard.pools.large_frames
    }

    pub fn head_pool(&self) -> &'a Budget {
        &self.server.shard.pools.heads
    }

    /// `Some` if the frame can never fit in memory. It must then be read with
    /// [`Oversize::read_produce`], not [`Self::take`].
    pub fn oversize(&self, size: usize) -> Option<Oversize> {
        let limit = self.server.shard.node.memory.largest_request();
        (size > limit).then_some(Oversize { size, limit })
    }

    /// Reads between one and `most` bytes. Cancelling it loses none.
    pub async fn next_bytes(&mut self, most: usize) -> Result<Bytes, CloseReason> {
        if self.pending.is_empty() {
            self.read_more().await?;
        }
        let bytes = self.pending.split_to(most.min(self.pending.len()));
        if self.pending.is_empty() {
            self.pending = Bytes::new();
        }
        Ok(bytes)
    }

    pub async fn take(&mut self, size: usize) -> Result<Bytes, CloseReason> {
        self.pending.advance(PREFIX_BYTES);
        if self.pending.len() >= size {
            let frame = self.pending.split_to(size);
            if self.pending.is_empty() {
                self.pending = Bytes::new();
            }
            return Ok(frame);
        }
        let head = std::mem::take(&mut self.pending);
        let body = FrameBody::start(&self.server.shard.pools, size, head).await;
        body.read(self.stream, self.last_active).await
    }

    fn announced_size(&self) -> Result<Option<usize>, CloseReason> {
        let Some(&prefix) = self.pending.first_chunk() else {
            return Ok(None);
        };
        let size = i32::from_be_bytes(prefix);
        match usize::try_from(size) {
            Ok(size) if (self.min_bytes..=self.max_bytes).contains(&size) => Ok(Some(size)),
            _ if prefix.starts_with(TLS_HANDSHAKE) => Err(CloseReason::RequestTooLarge(
                "it speaks TLS, which this listener does not".into(),
            )),
            Ok(MIN_FRAME_BYTES..) => {
                let detail = format!(
                    "a request announces {size} bytes, but socket.request.max.bytes is {}",
                    self.max_bytes
                );
                Err(CloseReason::RequestTooLarge(detail))
            }
            _ => Err(CloseReason::Malformed(format!(
                "a request announces {size} bytes"
            ))),
        }
    }

    fn allowance(&self) -> usize {
        if self.server.shard.pools.heads.has_room(HEAD_BYTES) {
            HEAD_BYTES
        } else {
            SHORT_HEAD_BYTES
        }
    }

    async fn read_more(&mut self) -> Result<(), CloseReason> {
        let read = poll_fn(|context| {
            SCRATCH.with_borrow_mut(|scratch| {
                let room = self
                    .allowance()
                    .saturating_sub(self.pending.len())
                    .max(PREFIX_BYTES);
                let count = ready!(self.stream.poll_read(context, &mut scratch[..room]))?;
                Poll::Ready(if count == 0 {
                    Err(CloseReason::ClosedByClient)
                } else {
                    Ok([&self.pending, &scratch[..count]].concat())
                })
            })
        });
        let bytes = read.await?;
        let charge = self.server.shard.pools.heads.overdraw(bytes.len());
        self.pending = charge.hold(bytes);
        self.last_active.set(now());
        Ok(())
    }
}
