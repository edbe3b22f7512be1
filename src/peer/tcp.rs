//! Frames over TCP, each behind its length.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::time::Duration;

use bytes::Bytes;

use super::{Network, Socket, Wire, garbage};
use crate::runtime::{Accepted, Io, Listener, Stream, breathe, sleep};

const CONNECT_PATIENCE: Duration = Duration::from_secs(1);
/// An idle connection carries nothing, so only the kernel can notice that the other host is gone.
const SILENCE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Read before a frame's length is known. Most frames without records fit.
const LOOKAHEAD_BYTES: usize = 4096;
const LENGTH_BYTES: usize = size_of::<u32>();

pub struct Tcp;

impl Network for Tcp {
    fn connect<'a>(&'a self, address: &'a str) -> Io<'a, Box<dyn Socket>> {
        Box::pin(async move {
            let socket: Box<dyn Socket> =
                Box::new(Accepted::connect(address, CONNECT_PATIENCE).await?);
            Ok(socket)
        })
    }
}

pub async fn accept_forever(listener: Listener, take: impl Fn(Box<dyn Socket>)) {
    loop {
        match listener.accept().await {
            Ok(socket) => take(Box::new(socket)),
            Err(_) => sleep(RETRY_AFTER).await,
        }
        breathe().await;
    }
}

impl Socket for Accepted {
    fn open(&self) -> io::Result<Box<dyn Wire>> {
        self.give_up_after(SILENCE)?;
        Ok(Box::new(TcpWire {
            stream: Stream::new(self.duplicate()?)?,
            ahead: Cell::default(),
        }))
    }

    fn origin(&self) -> String {
        self.peer.to_string()
    }
}

struct TcpWire {
    stream: Stream,
    /// What has been read of the next frames.
    ahead: Cell<Vec<u8>>,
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
            if length > max_bytes {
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
