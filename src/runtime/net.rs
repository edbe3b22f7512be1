//! TCP sockets on glommio's rings.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{AsyncRead, AsyncWrite};
use glommio::io::PollableFd;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// Makes a listener non-blocking, with the longest backlog that the kernel allows.
pub fn prepare_listener(listener: &std::net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // The kernel lowers this to `net.core.somaxconn`; the default of 128 drops a burst of clients.
    Ok(rustix::net::listen(listener, i32::MAX)?)
}

/// Takes a listener from `std`, since glommio's sets `SO_REUSEPORT` and would share a port in use.
pub struct Listener(PollableFd<std::net::TcpListener>);

impl Listener {
    pub fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        prepare_listener(&listener)?;
        Ok(Self(PollableFd::new(listener)?))
    }

    pub async fn accept(&self) -> io::Result<Accepted> {
        loop {
            match self.0.get_ref().accept() {
                Ok((socket, peer)) => return Ok(Accepted { socket, peer }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    drop(self.0.readable().await)
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// A connection that belongs to no thread yet.
pub struct Accepted {
    socket: std::net::TcpStream,
    pub peer: SocketAddr,
}

impl Accepted {
    /// Connects with no timeout, so the caller must set one.
    pub async fn connect(peer: SocketAddr) -> io::Result<Self> {
        let family = match peer {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        match rustix::net::connect(&socket, &peer) {
            Err(Errno::INPROGRESS) => {
                PollableFd::new(socket.as_raw_fd())?.writable().await?;
                sockopt::socket_error(&socket)??;
            }
            outcome => outcome?,
        }
        let socket = std::net::TcpStream::from(socket);
        // glommio expects a blocking socket, as `accept` returns it.
        socket.set_nonblocking(false)?;
        Ok(Self { socket, peer })
    }

    /// Another handle to the same connection.
    pub fn duplicate(&self) -> io::Result<Self> {
        Ok(Self {
            socket: self.socket.try_clone()?,
            peer: self.peer,
        })
    }

    /// Ends the connection for every handle to it, on any thread.
    pub fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Makes the kernel end the connection once the other host has been unreachable for this long.
    pub fn set_unreachable_timeout(&self, silence: Duration) -> io::Result<()> {
        sockopt::set_tcp_keepidle(&self.socket, silence / 2)?;
        sockopt::set_tcp_keepintvl(&self.socket, Duration::from_secs(1))?;
        Ok(sockopt::set_tcp_user_timeout(
            &self.socket,
            silence.as_millis() as u32,
        )?)
    }
}

/// A connection on this thread. One task may read while it also writes.
pub struct Stream(RefCell<glommio::net::TcpStream>);

impl Stream {
    pub fn new(accepted: Accepted) -> io::Result<Self> {
        accepted.socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&accepted.socket, true)?;
        // SAFETY: `into_raw_fd` gives up ownership of an open, connected socket.
        Ok(Self(RefCell::new(unsafe {
            glommio::net::TcpStream::from_raw_fd(accepted.socket.into_raw_fd())
        })))
    }

    /// `buffer` is not held while waiting, so idle connections can share one.
    pub fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.borrow_mut()).poll_read(context, buffer)
    }

    /// Reads into the spare capacity of `buffer`, until it holds at most `limit` bytes.
    pub async fn read_into(&self, buffer: &mut Vec<u8>, limit: usize) -> io::Result<usize> {
        let wanted = limit - buffer.len();
        let spare = &mut buffer.spare_capacity_mut()[..wanted];
        // SAFETY: the bytes are uninitialised, which is more than `from_raw_parts_mut` documents. It is
        // harmless as long as nothing reads them, and the pinned glommio only hands their address to
        // `recv`. Zeroing them first would cost a pass over every frame.
        let spare = unsafe { std::slice::from_raw_parts_mut(spare.as_mut_ptr().cast(), wanted) };
        let count = poll_fn(|context| self.poll_read(context, spare)).await?;
        // SAFETY: the kernel wrote `count` bytes, at most `wanted`, at the vector's end.
        unsafe { buffer.set_len(buffer.len() + count) };
        Ok(count)
    }

    /// How much of what was written still waits for the peer to make room. It fails once the peer is gone.
    pub fn unsent_bytes(&self) -> io::Result<usize> {
        let (stream, mut bytes) = (self.0.borrow(), 0 as libc::c_int);
        // SAFETY: the socket is open, and this request writes one `int`, to `bytes`.
        if unsafe { libc::ioctl(stream.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut bytes) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if bytes > 0 {
            stream.peer_addr()?;
        }
        Ok(bytes as usize)
    }

    /// One `sendmsg`, once the socket has room. Dropping the future sends nothing.
    pub async fn write(&self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        poll_fn(|context| Pin::new(&mut *self.0.borrow_mut()).poll_write_vectored(context, buffers))
            .await
    }
}
