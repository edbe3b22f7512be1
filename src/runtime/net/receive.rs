//! The receiving half of a connection.
//!
//! While the socket is empty, a receive waits in the ring and takes a provided buffer when bytes arrive. While it is
//! known to hold more, it is read straight into the caller's memory. Without provided buffers, or for a large read,
//! the ring only polls.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use io_uring::{cqueue, opcode, squeue, types};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::{Socket, poll_for};
use crate::ring::{self, BUFFER_BYTES, BUFFER_GROUP, Operation, ProvidedBuffer};

/// `IORING_RECVSEND_POLL_FIRST`: the receive takes no buffer until the socket is readable.
const POLL_FIRST: u16 = 1;

#[derive(Default)]
pub(super) struct Receiver {
    state: State,
}

#[derive(Default)]
enum State {
    /// The last read left the socket empty.
    #[default]
    Drained,
    Polling(Operation<Rc<Socket>>),
    Receiving(Operation<Rc<Socket>>),
    Received {
        buffer: ProvidedBuffer,
        has_more: bool,
    },
    Readable,
}

impl Receiver {
    /// Whether bytes may have left the socket that no read has returned.
    pub fn holds_bytes(&self) -> bool {
        matches!(self.state, State::Receiving(_) | State::Received { .. })
    }

    /// Initialises the start of `into`, and returns how much of it. Zero means the end of the stream.
    pub fn poll_read(
        &mut self,
        socket: &Rc<Socket>,
        context: &mut Context<'_>,
        into: &mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<usize>> {
        let after = |has_more| match has_more {
            true => State::Readable,
            false => State::Drained,
        };
        loop {
            match &mut self.state {
                State::Drained if into.len() <= BUFFER_BYTES && ring::has_provided_buffers() => {
                    self.state = State::Receiving(receive(socket, into.len()))
                }
                State::Drained => self.state = State::Polling(poll_for(socket, libc::POLLIN)),
                State::Polling(poll) => {
                    // The read reports any error.
                    drop(ready!(poll.poll_completion(context)));
                    self.state = State::Readable;
                }
                State::Receiving(receive) => {
                    let completion = ready!(receive.poll_completion(context));
                    let has_more = cqueue::sock_nonempty(completion.flags);
                    self.state = State::Readable;
                    match (completion.result, completion.buffer) {
                        (Ok(1..), Some(buffer)) => {
                            self.state = State::Received { buffer, has_more }
                        }
                        (Err(error), _) if !is_transient(&error) => return Poll::Ready(Err(error)),
                        // The direct read finds the end of the stream again.
                        _ => {}
                    }
                }
                State::Received { buffer, has_more } => {
                    let bytes = buffer.split_off(into.len());
                    let count = bytes.len();
                    into[..count].write_copy_of_slice(bytes);
                    if buffer.is_empty() {
                        self.state = after(*has_more);
                    }
                    return Poll::Ready(Ok(count));
                }
                State::Readable => {
                    let room = into.len();
                    match rustix::net::recv(&socket.stream, &mut *into, RecvFlags::DONTWAIT) {
                        Ok((_, count)) => {
                            self.state = after(count == room || count == 0);
                            return Poll::Ready(Ok(count));
                        }
                        Err(Errno::AGAIN) => self.state = State::Drained,
                        Err(Errno::INTR) => {}
                        Err(error) => return Poll::Ready(Err(error.into())),
                    }
                }
            }
        }
    }
}

/// ENOBUFS means that every provided buffer is in use.
fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOBUFS | libc::EAGAIN | libc::EINTR | libc::ECANCELED)
    )
}

fn receive(socket: &Rc<Socket>, most: usize) -> Operation<Rc<Socket>> {
    let entry = |socket: &mut Rc<Socket>| {
        let descriptor = types::Fd(socket.stream.as_raw_fd());
        opcode::Recv::new(descriptor, std::ptr::null_mut(), most as u32)
            .buf_group(BUFFER_GROUP)
            .ioprio(POLL_FIRST)
            .build()
            .flags(squeue::Flags::BUFFER_SELECT)
    };
    // SAFETY: the entry has no pointers, and the resources keep the descriptor open.
    unsafe { ring::submit(socket.clone(), entry) }.cancelled_on_drop()
}
