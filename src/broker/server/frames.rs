//! Cuts a connection's bytes into frames, within the shard's memory.
//!
//! A frame's announced size is reserved only once its head has really arrived. A sender that then
//! stalls while others wait for that memory is closed.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

use super::oversize::Oversize;
use super::progress::{CHECK_INTERVAL, Progress};
use super::{Hangup, Server};
use crate::shard::SMALL_FRAME_BYTES;
use ringlane_common::security::Channel;
use ringlane_protocol::ApiKey;
use ringlane_runtime::{Budget, Charge, now, timeout_at};

pub(super) const PREFIX_BYTES: usize = 4;
/// An API key, a version and a correlation id.
const MIN_FRAME_BYTES: usize = 8;
/// How a TLS client's first record starts.
const TLS_HANDSHAKE: &[u8] = &[22, 3];
/// A frame of up to this size needs no reservation of its own.
pub(super) const HEAD_BYTES: usize = 32 << 10;
/// The same, once the pool for heads is used up. Every connection can afford it.
const SHORT_HEAD_BYTES: usize = 1 << 10;
/// Long enough for the reactor to notice bytes that are in the socket already.
const FIRST_CHECK: Duration = Duration::from_millis(5);

thread_local! {
    /// Idle connections all wait to read into this one buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; HEAD_BYTES].into());
}

/// Stays charged until the last slice of it is dropped, on whichever shard.
pub(super) struct Charged(
    pub Vec<u8>,
    #[expect(dead_code, reason = "held for its drop")] pub Charge,
);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) struct Frames<'a> {
    server: &'a Server,
    stream: &'a Channel,
    last_active: &'a Cell<Instant>,
    min_bytes: usize,
    max_bytes: usize,
    /// Read, and not yet returned. It starts at a size prefix.
    pending: Bytes,
}

impl<'a> Frames<'a> {
    pub fn new(server: &'a Server, stream: &'a Channel, last_active: &'a Cell<Instant>) -> Self {
        let setting = server.shard.image().settings.socket_request_max_bytes as usize;
        Self {
            server,
            stream,
            last_active,
            min_bytes: MIN_FRAME_BYTES,
            max_bytes: setting,
            pending: Bytes::new(),
        }
    }

    /// A SASL token can be shorter than any request.
    pub fn allow_tokens(&mut self, are_allowed: bool) {
        self.min_bytes = if are_allowed { 0 } else { MIN_FRAME_BYTES };
    }

    /// Waits for a whole frame or the head of one, and returns its size for [`Self::take`].
    pub async fn head(&mut self) -> Result<usize, Hangup> {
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

    /// Of the frame whose head has arrived.
    pub fn is_produce(&self) -> bool {
        self.pending[PREFIX_BYTES..].starts_with(&ApiKey::Produce.code().to_be_bytes())
    }

    pub fn large_pool(&self) -> &'a Budget {
        &self.server.commons.large_frames
    }

    pub fn head_pool(&self) -> &'a Budget {
        &self.server.shard.pools.heads
    }

    /// `Some` if the frame could never be held whole, and so is not for [`Self::take`].
    pub fn oversize(&self, size: usize) -> Option<Oversize> {
        let limit = self.large_pool().capacity();
        (size > limit).then_some(Oversize { size, limit })
    }

    /// Between one and `most` of the connection's next bytes. Can be cancelled.
    pub async fn next_bytes(&mut self, most: usize) -> Result<Bytes, Hangup> {
        if self.pending.is_empty() {
            self.read_more().await?;
        }
        let bytes = self.pending.split_to(most.min(self.pending.len()));
        if self.pending.is_empty() {
            self.pending = Bytes::new();
        }
        Ok(bytes)
    }

    pub async fn take(&mut self, size: usize) -> Result<Bytes, Hangup> {
        self.pending.advance(PREFIX_BYTES);
        if self.pending.len() >= size {
            let frame = self.pending.split_to(size);
            if self.pending.is_empty() {
                self.pending = Bytes::new();
            }
            return Ok(frame);
        }
        let pool = if size <= SMALL_FRAME_BYTES {
            &self.server.shard.pools.frames
        } else {
            &self.server.commons.large_frames
        };
        let (mut progress, mut first_check) = (Progress::default(), None);
        let charge = match pool.try_reserve(size) {
            Some(charge) => charge,
            None => {
                // A live sender fills the socket while it queues, so a stalled one shows at once.
                progress = Progress::since(now());
                let charge = pool.reserve(size).await;
                first_check = Some(now() + FIRST_CHECK);
                charge
            }
        };
        let mut frame = Vec::with_capacity(size);
        frame.extend_from_slice(&std::mem::take(&mut self.pending));
        while frame.len() < size {
            let deadline = first_check.unwrap_or_else(|| now() + CHECK_INTERVAL);
            match timeout_at(deadline, self.stream.read_into(&mut frame, size))
                .await
                .transpose()?
            {
                Some(0) => return Err(Hangup::Gone),
                Some(count) => {
                    progress.note(count);
                    self.last_active.set(now());
                }
                None => {}
            }
            // One read of TLS may give only the rest of a record, however much is in the socket.
            first_check = first_check.filter(|at| now() < *at);
            if frame.len() < size
                && first_check.is_none()
                && progress.must_go(now(), charge.is_wanted())
            {
                let detail = format!(
                    "it stopped after {} of {size} bytes of a request, while others waited for memory",
                    frame.len()
                );
                return Err(Hangup::because("stalled", detail));
            }
        }
        Ok(Bytes::from_owner(Charged(frame, charge)))
    }

    fn announced_size(&self) -> Result<Option<usize>, Hangup> {
        let Some(&prefix) = self.pending.first_chunk() else {
            return Ok(None);
        };
        let size = i32::from_be_bytes(prefix);
        match usize::try_from(size) {
            Ok(size) if (self.min_bytes..=self.max_bytes).contains(&size) => Ok(Some(size)),
            _ if prefix.starts_with(TLS_HANDSHAKE) => Err(Hangup::because(
                "too_large",
                "it speaks TLS, which this listener does not",
            )),
            Ok(MIN_FRAME_BYTES..) => {
                let detail = format!(
                    "a request announces {size} bytes, but socket.request.max.bytes is {}",
                    self.max_bytes
                );
                Err(Hangup::because("too_large", detail))
            }
            _ => Err(Hangup::malformed(format!(
                "a request announces {size} bytes"
            ))),
        }
    }

    fn allowance(&self) -> usize {
        if self.server.shard.pools.heads.available() >= HEAD_BYTES {
            HEAD_BYTES
        } else {
            SHORT_HEAD_BYTES
        }
    }

    async fn read_more(&mut self) -> Result<(), Hangup> {
        let read = poll_fn(|context| {
            SCRATCH.with_borrow_mut(|scratch| {
                let room = self
                    .allowance()
                    .saturating_sub(self.pending.len())
                    .max(PREFIX_BYTES);
                let count = ready!(self.stream.poll_read(context, &mut scratch[..room]))?;
                Poll::Ready(if count == 0 {
                    Err(Hangup::Gone)
                } else {
                    Ok([&self.pending, &scratch[..count]].concat())
                })
            })
        });
        let bytes = read.await?;
        let charge = self.server.shard.pools.heads.overdraw(bytes.len());
        self.pending = Bytes::from_owner(Charged(bytes, charge));
        self.last_active.set(now());
        Ok(())
    }
}
