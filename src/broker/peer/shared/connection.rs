//! A shared connection: one task moves its packets, and any thread may hold one of its streams as a socket.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use ringlane_runtime::{Charge, Io, race, yield_if_due};
use ringlane_schema::peer::HeadT;

use super::streams::{MAX_BATCH_BYTES, StreamId, Streams};
use crate::peer::{Link, Socket, Wire, protocol_error};

pub struct SharedConnection {
    streams: Mutex<Streams>,
    origin: String,
    /// Held until the last stream has gone, since that may still have frames.
    _window: Charge,
}

impl SharedConnection {
    pub fn new(is_caller: bool, origin: String, window: Charge) -> Arc<Self> {
        Arc::new(Self {
            streams: Mutex::new(Streams::new(is_caller, window.bytes())),
            origin,
            _window: window,
        })
    }

    pub(super) fn streams(&self) -> MutexGuard<'_, Streams> {
        (self.streams.lock()).expect("no panic happens under this lock")
    }

    pub fn open_stream(self: &Arc<Self>) -> Box<dyn Socket> {
        let id = self.streams().open();
        self.socket(id)
    }

    fn socket(self: &Arc<Self>, id: StreamId) -> Box<dyn Socket> {
        let connection = self.clone();
        Box::new(Arc::new(StreamEnd { connection, id }))
    }

    /// Moves packets until the connection ends. `take` gets each stream that the other end opens.
    pub async fn carry(self: &Arc<Self>, link: Link, take: impl Fn(Box<dyn Socket>)) {
        let write = async {
            loop {
                let next = poll_fn(|context| self.streams().poll_batch(context.waker()));
                let (batch, payload) = next.await?;
                link.send(HeadT::StreamBatch(Box::new(batch)), payload)
                    .await?;
                yield_if_due().await;
            }
        };
        let read = async {
            loop {
                let (HeadT::StreamBatch(batch), payload) =
                    link.receive_at_most(MAX_BATCH_BYTES).await?
                else {
                    return Err(protocol_error(
                        "a node sent something other than its streams",
                    ));
                };
                let mut opened = Vec::new();
                let outcome = self.streams().take_in(*batch, &payload, &mut opened);
                opened.into_iter().for_each(|id| take(self.socket(id)));
                outcome?;
                yield_if_due().await;
            }
        };
        let ended: io::Result<()> = race(write, read).await;
        tracing::debug!(other = self.origin, ?ended, "a shared connection ended");
        (self.streams()).fail(ended.map_or_else(|it| it.kind(), |()| ErrorKind::UnexpectedEof));
    }
}

/// The stream closes when its socket and its wires are gone.
struct StreamEnd {
    connection: Arc<SharedConnection>,
    id: StreamId,
}

impl StreamEnd {
    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.connection.streams()
    }
}

impl Drop for StreamEnd {
    fn drop(&mut self) {
        self.streams().close(self.id);
    }
}

/// It needs no securing: the connection has had that, and ends all its streams if it is shut out later.
impl Socket for Arc<StreamEnd> {
    fn open(&self) -> io::Result<Box<dyn Wire>> {
        Ok(Box::new(self.clone()))
    }

    fn origin(&self) -> String {
        self.connection.origin.clone()
    }
}

impl Wire for Arc<StreamEnd> {
    fn send(&self, parts: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(async move {
            self.streams().send(self.id, parts)?;
            poll_fn(|context| self.streams().poll_sent(self.id, context.waker())).await
        })
    }

    fn next_length(&self) -> Io<'_, usize> {
        Box::pin(poll_fn(|context| {
            self.streams().poll_length(self.id, context.waker())
        }))
    }

    fn receive(&self, max_bytes: usize) -> Io<'_, Bytes> {
        Box::pin(poll_fn(move |context| {
            self.streams()
                .poll_frame(self.id, max_bytes, context.waker())
        }))
    }
}
