//! TCP sockets on this thread's ring.

mod receive;
mod send;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use io_uring::{opcode, types};
use receive::Receiver;
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use send::Sender;
#[cfg(test)]
pub(super) use send::pinned_bytes;

use super::ring::{self, Operation};

/// How long a peer has to take the zero-copy sends of a stream that was dropped.
const LINGER: Duration = Duration::from_secs(5);

/// Completes when the descriptor has one of `events`, or an error.
fn poll_for<T: AsRawFd + 'static>(owner: &Rc<T>, events: libc::c_short) -> Operation<Rc<T>> {
    let entry = |owner: &mut Rc<T>| {
        opcode::PollAdd::new(types::Fd(owner.as_raw_fd()), events as u32).build()
    };
    // SAFETY: the entry has no pointers, and the resources keep the descriptor open.
    unsafe { ring::submit(owner.clone(), entry) }.cancelled_on_drop()
}

/// Makes a listener non-blocking, with the longest backlog that the kernel allows.
pub fn prepare_listener(listener: &std::net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // The kernel lowers this to `net.core.somaxconn`; the default of 128 drops a burst of clients.
    Ok(rustix::net::listen(listener, i32::MAX)?)
}

pub struct Listener {
    socket: std::net::TcpListener,
    /// The ring polls this, and not the socket. A ring outlives its killed process by some milliseconds, and a socket
    /// that it held would go on accepting clients. Test: `a_killed_broker_refuses_connections_at_once`.
    epoll: Rc<OwnedFd>,
}

impl Listener {
    pub fn new(socket: std::net::TcpListener) -> io::Result<Self> {
        prepare_listener(&socket)?;
        let epoll = Rc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let unused = epoll::EventData::new_u64(0);
        epoll::add(&epoll, &socket, unused, epoll::EventFlags::IN)?;
        Ok(Self { socket, epoll })
    }

    pub async fn accept(&self) -> io::Result<Accepted> {
        loop {
            match self.socket.accept() {
                Ok((socket, peer)) => return Ok(Accepted { socket, peer }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    drop(poll_for(&self.epoll, libc::POLLIN).await)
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
        let socket = Rc::new(std::net::TcpStream::from(socket));
        match rustix::net::connect(&socket, &peer) {
            Err(Errno::INPROGRESS) => {
                poll_for(&socket, libc::POLLOUT).await.0?;
                sockopt::socket_error(&socket)??;
            }
            outcome => outcome?,
        }
        let socket = Rc::into_inner(socket).expect("the poll has ended");
        // As `accept` returns it. Each call says whether it may wait.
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

/// An open socket, which a stream shares with its operations in flight.
struct Socket {
    stream: std::net::TcpStream,
    may_zero_copy: Cell<bool>,
    /// In zero-copy sends that the kernel has not released. They keep the socket open.
    pinned_bytes: Cell<usize>,
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

/// A connection on this thread. One task may read while it also writes.
pub struct Stream {
    socket: Rc<Socket>,
    receiver: RefCell<Receiver>,
    sender: RefCell<Sender>,
}

impl Stream {
    pub fn new(Accepted { socket, peer }: Accepted) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        // The kernel copies whatever it delivers to this host.
        let is_remote =
            !peer.ip().to_canonical().is_loopback() && peer.ip() != socket.local_addr()?.ip();
        Ok(Self {
            socket: Rc::new(Socket {
                stream: socket,
                pinned_bytes: Cell::new(0),
                may_zero_copy: Cell::new(is_remote && ring::features().is_current()),
            }),
            receiver: RefCell::default(),
            sender: RefCell::default(),
        })
    }

    /// Another handle to the connection, which any thread can go on with once this stream is dropped. It fails while
    /// zero-copy sends are outstanding.
    pub fn duplicate(&self) -> io::Result<Accepted> {
        assert!(!self.holds_bytes(), "the other handle would miss them");
        if self.socket.pinned_bytes.get() > 0 {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        Ok(Accepted {
            socket: self.socket.stream.try_clone()?,
            peer: self.socket.stream.peer_addr()?,
        })
    }

    /// Whether bytes may have left the socket that no read has returned. That takes a read that is unfinished, or
    /// that was given less room than when it began.
    pub fn holds_bytes(&self) -> bool {
        self.receiver.borrow().holds_bytes()
    }

    /// `buffer` is not held while waiting, so idle connections can share one.
    pub fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // SAFETY: both types have one layout, and the receiver writes only initialised bytes.
        let buffer = unsafe { &mut *(std::ptr::from_mut(buffer) as *mut [MaybeUninit<u8>]) };
        (self.receiver.borrow_mut()).poll_read(&self.socket, context, buffer)
    }

    /// Reads into the spare capacity of `buffer`, until it holds at most `limit` bytes. Dropping the future loses
    /// none.
    pub async fn read_into(&self, buffer: &mut Vec<u8>, limit: usize) -> io::Result<usize> {
        let wanted = limit - buffer.len();
        let spare = &mut buffer.spare_capacity_mut()[..wanted];
        let read = |context: &mut Context<'_>| {
            (self.receiver.borrow_mut()).poll_read(&self.socket, context, spare)
        };
        let count = poll_fn(read).await?;
        // SAFETY: the receiver initialised `count` bytes, at most `wanted`, at the vector's end.
        unsafe { buffer.set_len(buffer.len() + count) };
        Ok(count)
    }

    /// Whether the peer has closed its side, even if bytes that it sent before are still unread.
    pub fn is_closed_by_peer(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut watched = [PollFd::new(&self.socket.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// How much of what was written still waits for the peer to make room. It fails once the peer is gone.
    pub fn unsent_bytes(&self) -> io::Result<usize> {
        let (descriptor, mut bytes) = (self.socket.as_raw_fd(), 0 as libc::c_int);
        // SAFETY: the socket is open, and this request writes one `int`, to `bytes`.
        if unsafe { libc::ioctl(descriptor, libc::SIOCOUTQNSD as _, &raw mut bytes) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if bytes > 0 {
            self.socket.stream.peer_addr()?;
        }
        Ok(bytes as usize)
    }

    /// Sends the start of `parts`, once the socket has room, and returns how many bytes. If the future is dropped,
    /// the next send must start with the same bytes.
    pub async fn send<'a>(
        &self,
        parts: impl Iterator<Item = &'a Bytes> + Clone,
    ) -> io::Result<usize> {
        poll_fn(|context| {
            (self.sender.borrow_mut()).poll_send(&self.socket, context, parts.clone())
        })
        .await
    }

    /// As [`Self::send`], for bytes that are only borrowed, at the price of a system call. `Pending` means that
    /// nothing was sent. A stream uses only one of the two.
    pub fn poll_write(
        &self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        (self.sender.borrow_mut()).poll_write(&self.socket, context, slices)
    }

    /// Lets a test make zero-copy sends on loopback.
    #[cfg(test)]
    pub(super) fn may_zero_copy(&self) -> &Cell<bool> {
        &self.socket.may_zero_copy
    }
}

impl Drop for Stream {
    /// A peer that has stopped reading would otherwise hold the socket and the pinned memory for ever. Test:
    /// `a_peer_that_never_reads_cannot_keep_a_dropped_streams_bytes_pinned`.
    fn drop(&mut self) {
        if self.socket.pinned_bytes.get() > 0 {
            // It fails only if the connection has ended already.
            let _ = sockopt::set_tcp_user_timeout(&self.socket.stream, LINGER.as_millis() as u32);
        }
    }
}
