//! The sending half of a connection.
//!
//! A send never waits in the kernel: if the socket is full, the ring polls it and the send is made again. So the
//! bytes of a client that has stopped reading are not held by an operation that cannot be taken back.
//!
//! A large send to another host is zero-copy. The ring then keeps its bytes until the kernel's notification says that
//! it is done with them, and `Bytes` never change. Test: `zero_copy_sends_keep_their_bytes_until_the_kernel_is_done`.

use std::any::Any;
use std::cell::Cell;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use io_uring::{opcode, types};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::{Socket, poll_for};
use crate::ring::{self, Operation};
use crate::{Sleep, sleep};

/// The kernel's limit for one send.
const MAX_PARTS: usize = libc::UIO_MAXIOV as usize;
/// The largest send buffer that Linux gives a socket by default. More would not be taken.
const MAX_SEND_BYTES: usize = 4 << 20;
/// Parts must be this large on average to be sent without a copy. Pinning smaller ones costs more than copying
/// them, and each keeps a whole block of the cache alive.
const MIN_ZERO_COPY_PART_BYTES: usize = 32 << 10;
/// While a thread has this much in zero-copy sends that are not yet acknowledged, its sends copy.
const MAX_PINNED_BYTES: usize = 4 << 20;
/// `IORING_SEND_ZC_REPORT_USAGE`, and the bit that it sets in a notification if the kernel copied after all.
const REPORT_USAGE: u16 = 1 << 3;
const WAS_COPIED: i32 = i32::MIN;
/// io_uring ends every poll at once when the peer has shut down its own half, so the send is then tried this often.
const HALF_CLOSED_PAUSE: Duration = Duration::from_millis(10);
const FLAGS: u32 = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as u32;

thread_local! {
    static PINNED_BYTES: Cell<usize> = const { Cell::new(0) };
}

#[cfg(test)]
pub(crate) fn pinned_bytes() -> usize {
    PINNED_BYTES.get()
}

/// All that the kernel reads during one send.
struct Message {
    socket: Rc<Socket>,
    header: libc::msghdr,
    vectors: Vec<libc::iovec>,
    _parts: Vec<Bytes>,
    pinned_bytes: usize,
}

impl Drop for Message {
    fn drop(&mut self) {
        PINNED_BYTES.set(PINNED_BYTES.get() - self.pinned_bytes);
        (self.socket.pinned_bytes).update(|bytes| bytes - self.pinned_bytes);
    }
}

#[derive(Default)]
pub(super) struct Sender {
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Writable,
    Sending {
        operation: Operation<Message>,
        bytes: usize,
        is_zero_copy: bool,
    },
    /// The last send filled the socket.
    Full,
    Polling(Operation<Rc<Socket>>),
    /// The socket is full, and cannot be polled.
    Pausing(Sleep),
}

impl Sender {
    /// Sends the start of `parts` through the ring. After `Pending`, the next call must start with the same bytes.
    pub fn poll_send<'a>(
        &mut self,
        socket: &Rc<Socket>,
        context: &mut Context<'_>,
        parts: impl Iterator<Item = &'a Bytes> + Clone,
    ) -> Poll<io::Result<usize>> {
        loop {
            let State::Sending {
                operation,
                bytes,
                is_zero_copy,
            } = &mut self.state
            else {
                ready!(self.poll_writable(socket, context));
                self.state = send(socket, parts.clone());
                continue;
            };
            let result = ready!(operation.poll_completion(context)).result;
            let (bytes, was_zero_copy) = (*bytes, *is_zero_copy);
            self.state = State::Writable;
            match result.as_ref().map_err(io::Error::raw_os_error) {
                Err(Some(libc::EAGAIN)) => self.state = State::Full,
                Err(Some(libc::EINTR)) => {}
                // Pinned pages count as locked memory, and Linux 6.1 may lack `REPORT_USAGE`.
                Err(Some(libc::ENOMEM | libc::ENOBUFS | libc::EINVAL | libc::EOPNOTSUPP))
                    if was_zero_copy =>
                {
                    socket.may_zero_copy.set(false)
                }
                Ok(&sent) if sent < bytes => {
                    self.state = State::Full;
                    return Poll::Ready(result);
                }
                _ => return Poll::Ready(result),
            }
        }
    }

    /// Sends borrowed bytes with a system call of their own. `Pending` means that nothing was sent.
    pub fn poll_write(
        &mut self,
        socket: &Rc<Socket>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        loop {
            ready!(self.poll_writable(socket, context));
            let mut control = SendAncillaryBuffer::default();
            match rustix::net::sendmsg(&socket.stream, slices, &mut control, flags) {
                Err(Errno::AGAIN) => self.state = State::Full,
                Err(Errno::INTR) => {}
                result => return Poll::Ready(Ok(result?)),
            }
        }
    }

    fn poll_writable(&mut self, socket: &Rc<Socket>, context: &mut Context<'_>) -> Poll<()> {
        loop {
            match &mut self.state {
                State::Writable => return Poll::Ready(()),
                State::Full => self.state = State::Polling(poll_for(socket, libc::POLLOUT)),
                State::Polling(poll) => {
                    // The send reports any error.
                    self.state = match ready!(poll.poll_completion(context)).result {
                        Ok(events) if events == libc::POLLRDHUP as usize => {
                            State::Pausing(sleep(HALF_CLOSED_PAUSE))
                        }
                        _ => State::Writable,
                    };
                }
                State::Pausing(pause) => {
                    ready!(Pin::new(pause).poll(context));
                    self.state = State::Writable;
                }
                State::Sending { .. } => unreachable!("a stream uses one way of sending"),
            }
        }
    }
}

fn send<'a>(socket: &Rc<Socket>, parts: impl Iterator<Item = &'a Bytes>) -> State {
    let mut bytes = 0;
    let fits = |part: &&Bytes| {
        let has_room = bytes < MAX_SEND_BYTES;
        bytes += if has_room { part.len() } else { 0 };
        has_room
    };
    let parts: Vec<Bytes> = parts.take(MAX_PARTS).take_while(fits).cloned().collect();
    let is_zero_copy = socket.may_zero_copy.get()
        && bytes >= parts.len() * MIN_ZERO_COPY_PART_BYTES
        && PINNED_BYTES.get() < MAX_PINNED_BYTES;
    let vector = |part: &Bytes| libc::iovec {
        iov_base: part.as_ptr().cast_mut().cast(),
        iov_len: part.len(),
    };
    let message = Message {
        socket: socket.clone(),
        // SAFETY: all zeros is a valid `msghdr`, which names no address and no buffers.
        header: unsafe { std::mem::zeroed() },
        vectors: parts.iter().map(vector).collect(),
        _parts: parts,
        pinned_bytes: if is_zero_copy { bytes } else { 0 },
    };
    PINNED_BYTES.set(PINNED_BYTES.get() + message.pinned_bytes);
    (socket.pinned_bytes).update(|bytes| bytes + message.pinned_bytes);
    let entry = |message: &mut Message| {
        message.header.msg_iov = message.vectors.as_mut_ptr();
        message.header.msg_iovlen = message.vectors.len() as _;
        let descriptor = types::Fd(message.socket.stream.as_raw_fd());
        match is_zero_copy {
            true => opcode::SendMsgZc::new(descriptor, &message.header)
                .ioprio(REPORT_USAGE)
                .flags(FLAGS)
                .build(),
            false => opcode::SendMsg::new(descriptor, &message.header)
                .flags(FLAGS)
                .build(),
        }
    };
    // SAFETY: the message owns the descriptor, the header, the vectors and the bytes that those point at.
    let operation = unsafe { ring::submit(message, entry) };
    State::Sending {
        operation: match is_zero_copy {
            true => operation.on_notification(stop_if_copied),
            false => operation,
        },
        bytes,
        is_zero_copy,
    }
}

/// The kernel copies for a device that cannot send from user pages, such as a container's veth. That costs more than
/// an ordinary send.
fn stop_if_copied(message: &dyn Any, result: i32) {
    let message: &Message = message.downcast_ref().expect("a send owns a message");
    if result & WAS_COPIED != 0 {
        message.socket.may_zero_copy.set(false);
    }
}
