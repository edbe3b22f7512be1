//! A thread's io_uring, for its sockets, files, deadlines and wake-ups.
//!
//! Tasks only queue operations. The scheduler calls [`turn`], which submits all of them, waits if no task can
//! run, and wakes the tasks whose operations have completed.

mod buffers;
mod features;
mod operation;
mod wakeup;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use buffers::BufferRing;
pub(super) use buffers::{BUFFER_BYTES, BUFFER_GROUP, ProvidedBuffer};
pub use features::RingFeatures;
use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use operation::{Finished, Operations};
pub(super) use operation::{Operation, submit};
pub(super) use wakeup::WakeQueue;
use wakeup::Wakeups;

/// A turn with more operations enters the kernel again. The kernel keeps completions that overflow their queue.
const ENTRIES: u32 = 256;
/// The pause after the kernel has refused a submission for want of memory, if no task can run.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// What a completion belongs to. It is the entry's `user_data`.
#[derive(Clone, Copy)]
enum Tag {
    Operation(u32),
    /// The read of this thread's eventfd.
    Eventfd,
    /// A `MSG_RING` to the thread with this number, which completes only if it fails.
    WakeupOf(u32),
    Ignored,
}

impl Tag {
    fn encode(self) -> u64 {
        match self {
            Self::Operation(key) => key.into(),
            Self::Eventfd => 1 << 32,
            Self::WakeupOf(thread) => 2 << 32 | u64::from(thread),
            Self::Ignored => 3 << 32,
        }
    }

    fn decode(data: u64) -> Self {
        match data >> 32 {
            0 => Self::Operation(data as u32),
            1 => Self::Eventfd,
            2 => Self::WakeupOf(data as u32),
            _ => Self::Ignored,
        }
    }
}

struct Ring {
    uring: IoUring,
    features: RingFeatures,
    operations: Operations,
    /// Entries that have yet to go into the submission queue, in order.
    backlog: VecDeque<squeue::Entry>,
    buffers: Option<Rc<BufferRing>>,
    wakeups: Wakeups,
    /// What the next calls of `io_uring_enter` are to fail with.
    #[cfg(test)]
    injected_errors: Vec<i32>,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

fn with_ring<T>(act: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| act(ring.as_mut().expect("only executor threads do I/O")))
}

/// Makes this thread's ring, with as many of the `wanted` features as the kernel has.
pub(super) fn start(wanted: RingFeatures) -> io::Result<Arc<WakeQueue>> {
    let (uring, features) = wanted.build(ENTRIES)?;
    let wakeups = Wakeups::new(&uring, features)?;
    let queue = wakeups.own_queue();
    let previous = RING.replace(Some(Ring {
        // Registering fails under a low limit on locked memory. Sockets are then polled before they are read.
        buffers: (features
            .is_current()
            .then(|| BufferRing::register(&uring).ok()))
        .flatten(),
        backlog: VecDeque::from([wakeups.eventfd_read()]),
        uring,
        features,
        operations: Operations::default(),
        wakeups,
        #[cfg(test)]
        injected_errors: Vec::new(),
    }));
    assert!(previous.is_none(), "a thread has one ring");
    Ok(queue)
}

/// Makes the kernel keep `lock` open until the ring's last operation has ended, even after kill -9. So a write
/// of ours can never land under the next owner of that lock.
pub(super) fn hold(lock: BorrowedFd<'_>) -> io::Result<()> {
    with_ring(|ring| ring.uring.submitter().register_files(&[lock.as_raw_fd()]))
}

/// The features of this executor thread's ring.
pub fn features() -> RingFeatures {
    with_ring(|ring| ring.features)
}

pub(super) fn has_provided_buffers() -> bool {
    with_ring(|ring| ring.buffers.is_some())
}

/// Whether [`turn`] would submit or complete anything.
pub(super) fn has_work() -> bool {
    with_ring(|ring| ring.must_enter() || !ring.uring.completion().is_empty())
}

/// How long a [`turn`] may wait for a completion, or for a wake-up from another thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    No,
    AtMost(Duration),
    Forever,
}

pub(super) fn turn(wait: Wait) {
    with_ring(|ring| ring.enter(wait));
    // The ring is not borrowed meanwhile, since dropping an operation's resources can run any code.
    while let Some(finished) = with_ring(Ring::next_finished) {
        finished.run();
    }
}

#[cfg(test)]
pub(super) fn fail_next_submissions(codes: &[i32]) {
    with_ring(|ring| ring.injected_errors = codes.to_vec());
}

impl Ring {
    fn must_enter(&mut self) -> bool {
        let queue = self.uring.submission();
        !(self.backlog.is_empty() && queue.is_empty())
            || queue.taskrun()
            || queue.cq_overflow()
            || self.wakeups.has_due()
    }

    fn cancel(&mut self, key: u32) {
        // Entries are submitted in order, so this cannot hit a later operation that has the same key.
        let entry = opcode::AsyncCancel::new(Tag::Operation(key).encode()).build();
        self.backlog
            .push_back(entry.user_data(Tag::Ignored.encode()));
    }

    fn enter(&mut self, wait: Wait) {
        if wait == Wait::No && !self.must_enter() {
            return;
        }
        // Wake-ups go first, so that other threads work while this one sends and writes.
        (self.wakeups).take_due(|entry| self.backlog.push_front(entry));
        let outcome = loop {
            let mut queue = self.uring.submission();
            // SAFETY: an entry's resources stay in `operations` or `wakeups` until its last completion is
            // seen, whatever its future does.
            let mut push = |entry: &mut squeue::Entry| unsafe { queue.push(entry) }.is_ok();
            while self.backlog.pop_front_if(&mut push).is_some() {}
            drop(queue);
            if self.backlog.is_empty() {
                let may_sleep = wait != Wait::No && self.wakeups.prepare_to_sleep();
                let outcome = self.enter_once(if may_sleep { wait } else { Wait::No });
                self.wakeups.on_awake();
                break outcome;
            }
            if let outcome @ (Ok(0) | Err(_)) = self.enter_once(Wait::No) {
                break outcome;
            }
        };
        let Err(error) = outcome else { return };
        match error.raw_os_error() {
            // EBUSY lasts until completions have been taken, which comes next.
            Some(libc::ETIME | libc::EINTR | libc::EBUSY) => {}
            Some(libc::EAGAIN | libc::ENOMEM) if wait == Wait::No => {}
            Some(libc::EAGAIN | libc::ENOMEM) => std::thread::sleep(RETRY_PAUSE),
            _ => panic!("io_uring refused a submission: {error}"),
        }
    }

    fn enter_once(&mut self, wait: Wait) -> io::Result<usize> {
        #[cfg(test)]
        if let Some(code) = self.injected_errors.pop() {
            return Err(io::Error::from_raw_os_error(code));
        }
        let timeout = match wait {
            Wait::No => {
                // Without `GETEVENTS`, a receive whose bytes are there already would complete only in the next turn.
                let (queued, flags) = (self.uring.submission().len() as u32, EnterFlags::GETEVENTS);
                // SAFETY: the call has no argument, and `enter` vouches for the entries.
                return unsafe {
                    (self.uring.submitter()).enter::<libc::sigset_t>(queued, 0, flags.bits(), None)
                };
            }
            Wait::AtMost(timeout) => Some(Timespec::from(timeout)),
            Wait::Forever => None,
        };
        let arguments = match &timeout {
            Some(timeout) => SubmitArgs::new().timespec(timeout),
            None => SubmitArgs::new(),
        };
        // A thread that waits for its sockets would otherwise show as waiting for the disk, in `top`.
        let flags = match self.uring.params().is_feature_no_iowait() {
            true => EnterFlags::NO_IOWAIT,
            false => EnterFlags::empty(),
        };
        (self.uring.submitter()).submit_with_args_and_flags(1, &arguments, flags)
    }

    fn next_finished(&mut self) -> Option<Finished> {
        loop {
            let entry = self.uring.completion().next()?;
            match Tag::decode(entry.user_data()) {
                Tag::Operation(key) => {
                    let buffer = cqueue::buffer_select(entry.flags()).map(|id| {
                        let buffers = self.buffers.as_ref().expect("a receive chose from them");
                        buffers.take(id, entry.result().max(0) as usize)
                    });
                    return Some(self.operations.complete(key, &entry, buffer));
                }
                Tag::Eventfd => self.backlog.push_back(self.wakeups.eventfd_read()),
                Tag::WakeupOf(thread) => self.wakeups.on_message_failed(thread),
                Tag::Ignored => {}
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel may still be using the buffers of unfinished operations.
        std::mem::forget(std::mem::take(&mut self.operations));
    }
}
