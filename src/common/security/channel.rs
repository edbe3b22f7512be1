//! A connection's transport: a socket, with or without TLS. Without TLS it adds no buffer and no
//! copy.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, BufRead, IoSlice, Write};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use ringlane_runtime::{Accepted, Budget, Charge, Stream, advance_parts};
use rustls::Connection;

use super::Workers;
use super::tls::{explain, subject};

/// The least that is read from the socket, so that a small TLS record arrives in one read.
const MIN_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 256 << 10;
const MIN_WRITE_BYTES: usize = 2 << 10;
const MAX_WRITE_BYTES: usize = 64 << 10;
/// The most parts that one write offers to rustls.
const MAX_TLS_PARTS: usize = 1024;
/// What an idle session takes: its keys, and rustls's smallest buffer.
pub const TLS_SESSION_BYTES: usize = 7 << 10;
/// The most that rustls holds of an unfinished record, and of an unfinished handshake.
const MAX_RECORD_BYTES: usize = 19 << 10;
const MAX_HANDSHAKE_BYTES: usize = 64 << 10;
/// The most that a record without padding adds to its plaintext.
const RECORD_OVERHEAD_BYTES: usize = 29;

thread_local! {
    /// Ciphertext is decrypted as soon as it is read, so all connections share this buffer.
    static CIPHERTEXT: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_READ_BYTES].into());
}

/// The state of TLS on one connection. It can move between threads.
pub struct TlsSession {
    connection: Connection,
    /// Plaintext that the caller had no room for.
    surplus: Bytes,
    /// The number of plaintext bytes that have been encrypted. They are reported as written once
    /// the socket has taken them.
    encrypted_unreported: usize,
    is_ended: bool,
    /// About how much rustls holds of a record, or a handshake, that has not arrived whole.
    undecrypted: usize,
    /// A client's session is charged for what it buffers beyond [`TLS_SESSION_BYTES`].
    memory: Option<Charge>,
}

impl TlsSession {
    pub fn new(connection: impl Into<Connection>) -> Box<Self> {
        Box::new(Self {
            connection: connection.into(),
            surplus: Bytes::new(),
            encrypted_unreported: 0,
            is_ended: false,
            undecrypted: 0,
            memory: None,
        })
    }

    pub fn charge_buffers_to(&mut self, pool: &Budget) {
        self.memory = Some(pool.overdraw(0));
    }

    /// Call when the socket has no more to give, or takes no more. The bytes are held already, so they overdraw a
    /// busy node, whose other work then waits. It fails only if sessions' buffers fill their own pool.
    fn account(&mut self) -> io::Result<()> {
        // Up to a small read fits in the buffer that an idle session has.
        let unread = self.undecrypted.saturating_sub(MIN_READ_BYTES) + self.surplus.len();
        let bytes = unread + self.encrypted_unreported;
        let Some(memory) = &mut self.memory else {
            return Ok(());
        };
        let pool = memory.budget();
        if bytes > memory.bytes() && pool.borrowed_by_node() > pool.capacity() {
            pool.note_shortage();
            let problem = "--memory has no room for its TLS buffers";
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, problem));
        }
        memory.resize(bytes);
        Ok(())
    }

    /// What is encrypted stays in memory while the socket is full, so it is less once the pool is half used.
    fn encryption_limit(&self) -> usize {
        let is_tight = |pool: &Budget| pool.borrowed_by_node() > pool.capacity() / 2;
        match self.memory.as_ref().is_some_and(|it| is_tight(it.budget())) {
            true => MIN_WRITE_BYTES,
            false => MAX_WRITE_BYTES,
        }
    }

    /// Feeds in bytes that were read from the socket before the handshake started.
    pub fn take_in(&mut self, mut ciphertext: &[u8]) -> io::Result<()> {
        while !ciphertext.is_empty() && self.connection.read_tls(&mut ciphertext)? > 0 {
            (self.connection.process_new_packets())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, explain(&error)))?;
        }
        Ok(())
    }

    /// Reads the socket once. Gives `take` up to `room` bytes, and returns how many.
    fn poll_decrypt(
        &mut self,
        stream: &Stream,
        context: &mut Context,
        room: usize,
        take: &mut impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        CIPHERTEXT.with_borrow_mut(|buffer| {
            let wanted = room.clamp(MIN_READ_BYTES, MAX_READ_BYTES);
            let count = ready!(stream.poll_read(context, &mut buffer[..wanted]))?;
            let (mut ciphertext, mut taken, mut surplus) = (&buffer[..count], 0, Vec::new());
            let was_handshaking = self.connection.is_handshaking();
            self.is_ended |= count == 0;
            self.undecrypted += count;
            while !ciphertext.is_empty() && !self.is_ended {
                self.connection.read_tls(&mut ciphertext)?;
                match self.connection.process_new_packets() {
                    Ok(state) => self.is_ended = state.peer_has_closed(),
                    Err(error) => {
                        // The alert tells the other end why, if the socket has room for it.
                        let _ = self.poll_flush(stream, context);
                        return Poll::Ready(Err(io::Error::new(
                            io::ErrorKind::InvalidData,
                            explain(&error),
                        )));
                    }
                }
                let mut reader = self.connection.reader();
                while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                    let (fitting, rest) = plain.split_at(plain.len().min(room - taken));
                    take(fitting);
                    surplus.extend_from_slice(rest);
                    taken += fitting.len();
                    let count = plain.len();
                    reader.consume(count);
                    self.undecrypted =
                        (self.undecrypted).saturating_sub(count + RECORD_OVERHEAD_BYTES);
                }
            }
            if !surplus.is_empty() {
                self.surplus = [&self.surplus[..], &surplus].concat().into();
            }
            self.undecrypted = self
                .undecrypted
                .min(match self.connection.is_handshaking() {
                    true => MAX_HANDSHAKE_BYTES,
                    false if was_handshaking => count,
                    false => MAX_RECORD_BYTES,
                });
            // rustls shrinks its buffer only at the start of a read, so an idle session would keep room for its
            // last record. Test: `idle_tls_connections_stay_within_memory`.
            let _ = self.connection.read_tls(&mut NoBytes);
            Poll::Ready(self.account().map(|()| taken))
        })
    }

    fn poll_read(
        &mut self,
        stream: &Stream,
        context: &mut Context,
        room: usize,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        // A TLS record is normally complete after a few reads. If it is not, yield to other tasks.
        for _ in 0..8 {
            if !self.surplus.is_empty() || self.is_ended {
                let count = room.min(self.surplus.len());
                take(&self.surplus[..count]);
                self.surplus.advance(count);
                if self.surplus.is_empty() {
                    self.surplus = Bytes::new();
                }
                return Poll::Ready(Ok(count));
            }
            if let count @ 1.. = ready!(self.poll_decrypt(stream, context, room, &mut take))? {
                return Poll::Ready(Ok(count));
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_flush(&mut self, stream: &Stream, context: &mut Context) -> Poll<io::Result<()>> {
        while self.connection.wants_write() {
            match self
                .connection
                .write_tls(&mut SocketWriter(stream, context))
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                written => drop(written?),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(
        &mut self,
        stream: &Stream,
        context: &mut Context,
        buffers: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if self.encrypted_unreported == 0 {
            ready!(self.poll_flush(stream, context))?;
            let limit = self.encryption_limit();
            self.connection.set_buffer_limit(Some(limit));
            self.encrypted_unreported = self.connection.writer().write_vectored(buffers)?;
        }
        if self.poll_flush(stream, context)?.is_pending() {
            self.account()?;
            return Poll::Pending;
        }
        let count = std::mem::take(&mut self.encrypted_unreported);
        self.account()?;
        Poll::Ready(match count {
            0 => Err(io::ErrorKind::WriteZero.into()),
            count => Ok(count),
        })
    }

    fn poll_handshake(&mut self, stream: &Stream, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_flush(stream, context))?;
            if !self.connection.is_handshaking() {
                return Poll::Ready(Ok(()));
            } else if self.is_ended {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            ready!(self.poll_decrypt(stream, context, 0, &mut |_| {}))?;
        }
    }
}

/// A source that has nothing yet. One that reads zero bytes would end the session.
struct NoBytes;

impl io::Read for NoBytes {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Adapts a socket to the `Write` that rustls needs.
struct SocketWriter<'a, 'b>(&'a Stream, &'a mut Context<'b>);

impl Write for SocketWriter<'_, '_> {
    fn write_vectored(&mut self, buffers: &[IoSlice]) -> io::Result<usize> {
        match self.0.poll_write(self.1, buffers) {
            Poll::Ready(written) => written,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A read and a write may be in progress at once, within one task.
pub struct Channel {
    stream: Stream,
    tls: Option<RefCell<Box<TlsSession>>>,
}

/// A channel on its way to another thread.
pub struct DetachedChannel {
    socket: Accepted,
    tls: Option<Box<TlsSession>>,
}

impl DetachedChannel {
    pub fn attach(self) -> io::Result<Channel> {
        Ok(Channel::new(Stream::new(self.socket)?, self.tls))
    }
}

impl Channel {
    pub fn new(stream: Stream, tls: Option<Box<TlsSession>>) -> Self {
        Self {
            stream,
            tls: tls.map(RefCell::new),
        }
    }

    /// Runs the TLS handshake, which must precede any read or write. The caller sets the deadline.
    pub async fn handshake(&self) -> io::Result<()> {
        let Some(tls) = &self.tls else { return Ok(()) };
        poll_fn(|context| tls.borrow_mut().poll_handshake(&self.stream, context)).await
    }

    /// A server may call this before [`Self::handshake`], to have the client's first message answered by `workers`. That
    /// takes the key exchange and the signature, which are most of a handshake's work. If the future is dropped, the channel
    /// must not be used again.
    pub async fn answer_hello(&mut self, workers: &Workers) -> io::Result<()> {
        let Some(mut session) = self.take_session() else {
            return Ok(());
        };
        let mut hello = Vec::new();
        poll_fn(|context| {
            CIPHERTEXT.with_borrow_mut(|buffer| {
                let count = ready!(
                    self.stream
                        .poll_read(context, &mut buffer[..MIN_READ_BYTES])
                )?;
                hello.extend_from_slice(&buffer[..count]);
                Poll::Ready(io::Result::Ok(()))
            })
        })
        .await?;
        session.is_ended = hello.is_empty();
        let answered = workers
            .run(move || (session.take_in(&hello), session))
            .await;
        let (outcome, mut session) = answered.ok_or(io::ErrorKind::Interrupted)?;
        if outcome.is_err() {
            // The alert tells the other end why.
            let _ = session.poll_flush(&self.stream, &mut Context::from_waker(Waker::noop()));
        }
        self.tls = Some(RefCell::new(session));
        outcome
    }

    /// The subject of the other end's certificate, which the handshake has verified.
    pub fn subject(&self) -> Option<io::Result<String>> {
        let tls = self.tls.as_ref()?.borrow();
        let unreadable = || {
            io::Error::new(
                io::ErrorKind::InvalidData,
                "its certificate has no readable subject",
            )
        };
        Some(subject(tls.connection.peer_certificates()?.first()?).ok_or_else(unreadable))
    }

    /// The channel binding (RFC 9266): a secret that only the two ends of this TLS connection know.
    /// Zeros without TLS.
    pub fn binding(&self) -> io::Result<[u8; 32]> {
        let Some(tls) = &self.tls else {
            return Ok([0; 32]);
        };
        let connection = &tls.borrow().connection;
        (connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None))
            .map_err(io::Error::other)
    }

    /// Takes the TLS state, for another channel on the same socket. This channel must not be used
    /// again.
    pub fn take_session(&mut self) -> Option<Box<TlsSession>> {
        self.tls.take().map(RefCell::into_inner)
    }

    /// As [`Stream::poll_read`].
    pub fn poll_read(
        &self,
        context: &mut Context,
        mut buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match &self.tls {
            None => self.stream.poll_read(context, buffer),
            Some(tls) => tls
                .borrow_mut()
                .poll_read(&self.stream, context, buffer.len(), |bytes| {
                    buffer
                        .write_all(bytes)
                        .expect("no more comes than there is room for")
                }),
        }
    }

    /// As [`Stream::read_into`].
    pub async fn read_into(&self, buffer: &mut Vec<u8>, limit: usize) -> io::Result<usize> {
        let Some(tls) = &self.tls else {
            return self.stream.read_into(buffer, limit).await;
        };
        let room = limit - buffer.len();
        poll_fn(|context| {
            tls.borrow_mut()
                .poll_read(&self.stream, context, room, |bytes| {
                    buffer.extend_from_slice(bytes)
                })
        })
        .await
    }

    /// Sends the start of `parts`, and takes it off them. Returns how many bytes. If the future is dropped, the next
    /// send must start with the same bytes.
    pub async fn send(&self, parts: &mut VecDeque<Bytes>) -> io::Result<usize> {
        let count = match &self.tls {
            None => self.stream.send(parts.iter()).await?,
            Some(tls) => {
                let slices = parts.iter().take(MAX_TLS_PARTS);
                let slices: Vec<_> = slices.map(|part| IoSlice::new(part)).collect();
                poll_fn(|context| tls.borrow_mut().poll_write(&self.stream, context, &slices))
                    .await?
            }
        };
        advance_parts(parts, count);
        Ok(count)
    }

    /// No send may be unfinished, and the channel must not [hold bytes](Self::holds_bytes). This channel must not be
    /// used again, unless it fails.
    pub fn detach(&mut self) -> io::Result<DetachedChannel> {
        Ok(DetachedChannel {
            socket: self.stream.duplicate()?,
            tls: self.take_session(),
        })
    }

    /// As [`Stream::holds_bytes`].
    pub fn holds_bytes(&self) -> bool {
        self.stream.holds_bytes()
    }

    pub fn is_closed_by_peer(&self) -> bool {
        self.stream.is_closed_by_peer()
    }

    pub fn unsent_bytes(&self) -> io::Result<usize> {
        self.stream.unsent_bytes()
    }
}

impl Drop for Channel {
    /// Sends `close_notify`, without which OpenSSL reports the end of the connection as a
    /// truncation.
    fn drop(&mut self) {
        if let Some(mut tls) = self.take_session() {
            tls.connection.send_close_notify();
            let _ = tls.poll_flush(&self.stream, &mut Context::from_waker(Waker::noop()));
        }
    }
}
