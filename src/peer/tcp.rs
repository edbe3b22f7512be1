//! Frames over TCP, each behind its length.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;

use super::{Guard, Network, Socket, Wire, garbage};
use crate::runtime::{Accepted, Io, Listener, Stream, breathe, sleep};
use crate::security::{Channel, TlsSession};

const CONNECT_PATIENCE: Duration = Duration::from_secs(1);
/// An idle connection carries nothing, so only the kernel can notice that the other host is gone.
const SILENCE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Read before a frame's length is known. Most frames without records fit.
const LOOKAHEAD_BYTES: usize = 4096;
const LENGTH_BYTES: usize = size_of::<u32>();

pub struct Tcp(pub Guard);

impl Network for Tcp {
    fn connect<'a>(&'a self, address: &'a str) -> Io<'a, Box<dyn Socket>> {
        Box::pin(async move {
            let accepted = Accepted::connect(address, CONNECT_PATIENCE).await?;
            Ok(TcpSocket::boxed(accepted, &self.0, Some(address.into())))
        })
    }
}

pub async fn accept_forever(listener: Listener, guard: Guard, take: impl Fn(Box<dyn Socket>)) {
    loop {
        match listener.accept().await {
            Ok(accepted) => take(TcpSocket::boxed(accepted, &guard, None)),
            Err(_) => sleep(RETRY_AFTER).await,
        }
        breathe().await;
    }
}

/// Where a socket's TLS session waits while no wire has it.
#[derive(Clone, Default)]
struct Parking(Arc<Mutex<Option<Box<TlsSession>>>>);

impl Parking {
    fn swap(&self, session: Option<Box<TlsSession>>) -> Option<Box<TlsSession>> {
        std::mem::replace(
            &mut self.0.lock().expect("no panic happens under this lock"),
            session,
        )
    }
}

struct TcpSocket {
    accepted: Accepted,
    guard: Guard,
    /// The address, if this end called it.
    dialled: Option<String>,
    parking: Parking,
}

impl TcpSocket {
    fn boxed(accepted: Accepted, guard: &Guard, dialled: Option<String>) -> Box<dyn Socket> {
        Box::new(Self {
            accepted,
            guard: guard.clone(),
            dialled,
            parking: Parking::default(),
        })
    }

    fn wire(&self) -> io::Result<TcpWire> {
        let session = self.parking.swap(None);
        assert_eq!(
            session.is_some(),
            self.guard.tls.is_some(),
            "a secured socket has one wire at a time"
        );
        self.accepted.give_up_after(SILENCE)?;
        Ok(TcpWire {
            stream: Channel::new(Stream::new(self.accepted.duplicate()?)?, session),
            ahead: Cell::default(),
            parking: self.parking.clone(),
        })
    }
}

impl Socket for TcpSocket {
    fn secure(&self) -> Io<'_, ()> {
        Box::pin(async move {
            match (&self.guard.tls, &self.dialled) {
                (Some(tls), Some(address)) => self.parking.swap(Some(tls.dial(address)?)),
                (Some(tls), None) => self.parking.swap(Some(tls.accept(false)?)),
                (None, _) if self.guard.secret.is_none() => return Ok(()),
                (None, _) => None,
            };
            let wire = self.wire()?;
            wire.stream.handshake().await?;
            match &self.guard.secret {
                Some(secret) => {
                    secret
                        .exchange(&wire, self.dialled.is_some(), wire.stream.binding()?)
                        .await
                }
                None => Ok(()),
            }
        })
    }

    fn open(&self) -> io::Result<Box<dyn Wire>> {
        Ok(Box::new(self.wire()?))
    }

    fn origin(&self) -> String {
        self.accepted.peer.to_string()
    }
}

struct TcpWire {
    stream: Channel,
    /// What has been read of the next frames.
    ahead: Cell<Vec<u8>>,
    parking: Parking,
}

impl Drop for TcpWire {
    fn drop(&mut self) {
        self.parking.swap(self.stream.take_session());
    }
}

impl TcpWire {
    async fn fill(&self, buffer: &mut Vec<u8>, needed: usize, limit: usize) -> io::Result<()> {
        while buffer.len() < needed {
            buffer.reserve_exact(limit - buffer.len());
            if self.stream.read_into(buffer, limit).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

impl Wire for TcpWire {
    fn send(&self, parts: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(async move {
            let length = (parts.iter().map(Bytes::len).sum::<usize>() as u32).to_le_bytes();
            let all = std::iter::once(&length[..]).chain(parts.iter().map(|part| &part[..]));
            let mut slices: Vec<_> = all.map(IoSlice::new).collect();
            let mut left = &mut slices[..];
            while !left.is_empty() {
                let at_once = left.len().min(libc::UIO_MAXIOV as usize);
                let sent = self.stream.write(&left[..at_once]).await?;
                IoSlice::advance_slices(&mut left, sent);
            }
            Ok(())
        })
    }

    fn receive(&self, max_bytes: usize) -> Io<'_, Bytes> {
        Box::pin(async move {
            let mut buffer = self.ahead.take();
            self.fill(&mut buffer, LENGTH_BYTES, LOOKAHEAD_BYTES)
                .await?;
            let length =
                u32::from_le_bytes(*buffer.first_chunk().expect("it was just filled")) as usize;
            if length > max_bytes && buffer.starts_with(&[22, 3]) {
                return Err(garbage(
                    "it speaks TLS; give --cluster-tls-ca to every node or to none",
                ));
            } else if length > max_bytes {
                return Err(garbage(format!(
                    "a frame of {length} bytes is past the limit of {max_bytes}"
                )));
            }
            let end = LENGTH_BYTES + length;
            self.fill(&mut buffer, end, end).await?;
            self.ahead.set(buffer.split_off(end));
            Ok(Bytes::from(buffer).slice(LENGTH_BYTES..))
        })
    }
}
