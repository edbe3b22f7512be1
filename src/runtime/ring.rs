//! This thread's io_uring for files. It runs beside glommio's rings, whose read buffers cannot leave
//! their thread and which have no vectored file write.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use glommio::io::PollableFd;
use io_uring::{IoUring, squeue};
use slab::Slab;

use super::device::Attempt;

/// Each entry is submitted as it is pushed. The kernel keeps completions that overflow their queue.
const ENTRIES: u32 = 256;

struct Ring {
    uring: IoUring,
    operations: Slab<Pending>,
    /// Entries that have yet to go into the submission queue. Each belongs to one of `operations`.
    backlog: VecDeque<squeue::Entry>,
    /// The kernel has refused a submission, and a task is trying again.
    is_retrying: bool,
    /// What the next calls of `io_uring_enter` are to fail with.
    #[cfg(test)]
    injected_errors: Vec<i32>,
}

impl Ring {
    fn enter(&mut self) -> io::Result<usize> {
        #[cfg(test)]
        if let Some(code) = self.injected_errors.pop() {
            return Err(io::Error::from_raw_os_error(code));
        }
        self.uring.submit()
    }

    /// Hands the kernel every waiting entry. After an error the rest are still waiting.
    fn submit_backlog(&mut self) -> io::Result<()> {
        while !(self.backlog.is_empty() && self.uring.submission().is_empty()) {
            let mut queue = self.uring.submission();
            // SAFETY: an entry's resources stay in `operations` until its completion is seen,
            // whatever its future does.
            let mut push = |entry: &mut squeue::Entry| unsafe { queue.push(entry) }.is_ok();
            while self.backlog.pop_front_if(&mut push).is_some() {}
            drop(queue);
            match self.enter() {
                Ok(0) => return Err(io::ErrorKind::WouldBlock.into()),
                Ok(_) => {}
                Err(error) => {
                    let is_transient = matches!(
                        error.raw_os_error(),
                        Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
                    );
                    assert!(is_transient, "io_uring refused a submission: {error}");
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

fn with_ring<T>(act: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| act(ring.as_mut().expect("a disk starts its thread's ring")))
}

/// Submits the backlog after pauses, in which the thread serves its other tasks.
async fn retry_backlog(mut cause: io::Error) {
    let mut attempt = Attempt::default();
    loop {
        attempt.pause(&cause).await;
        // EBUSY lasts until completions have been taken.
        reap();
        match with_ring(Ring::submit_backlog) {
            Ok(()) => return with_ring(|ring| ring.is_retrying = false),
            Err(error) => cause = error,
        }
    }
}

#[cfg(test)]
pub(super) fn fail_next_submissions(codes: &[i32]) {
    with_ring(|ring| ring.injected_errors = codes.to_vec());
}

struct Pending {
    /// Everything that the kernel may touch until the operation completes.
    resources: Box<dyn Any>,
    result: Option<i32>,
    waker: Option<Waker>,
    abandoned: bool,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

/// Makes this thread's ring. The kernel keeps `lock` open until the ring's last operation has ended,
/// even after kill -9, so a write of ours can never land under the next owner of that lock.
pub(super) fn start(lock: BorrowedFd<'_>) -> io::Result<()> {
    let uring = IoUring::new(ENTRIES)?;
    uring.submitter().register_files(&[lock.as_raw_fd()])?;
    let completed = PollableFd::new(uring.as_raw_fd())?;
    let previous = RING.replace(Some(Ring {
        uring,
        operations: Slab::new(),
        backlog: VecDeque::new(),
        is_retrying: false,
        #[cfg(test)]
        injected_errors: Vec::new(),
    }));
    assert!(previous.is_none(), "a thread has one ring");
    super::spawn(async move {
        loop {
            let _ = completed.readable().await;
            reap();
        }
    });
    Ok(())
}

/// Wakes the tasks whose operations have completed. It makes no system call in the usual case.
pub(super) fn reap() {
    RING.with_borrow_mut(|ring| {
        let Some(Ring {
            uring, operations, ..
        }) = ring
        else {
            return;
        };
        for completion in uring.completion() {
            let key = completion.user_data() as usize;
            let pending = &mut operations[key];
            pending.result = Some(completion.result());
            if pending.abandoned {
                operations.remove(key);
            } else if let Some(waker) = pending.waker.take() {
                waker.wake();
            }
        }
        if uring.submission().cq_overflow() {
            // Entering the kernel moves the kept completions into the queue.
            let _ = uring.submit();
        }
    });
}

/// Starts an operation. Its future gives the result and hands `resources` back.
///
/// # Safety
/// Every pointer and descriptor in the entry must stay valid for as long as `resources` lives.
pub(super) unsafe fn submit<R: 'static>(
    resources: R,
    entry: impl FnOnce(&mut R) -> squeue::Entry,
) -> Operation<R> {
    let mut resources = Box::new(resources);
    let entry = entry(&mut resources);
    let (key, cause) = with_ring(|ring| {
        let key = ring.operations.insert(Pending {
            resources,
            result: None,
            waker: None,
            abandoned: false,
        });
        ring.backlog.push_back(entry.user_data(key as u64));
        if ring.is_retrying {
            return (key, None);
        }
        let cause = ring.submit_backlog().err();
        ring.is_retrying = cause.is_some();
        (key, cause)
    });
    if let Some(cause) = cause {
        super::spawn(retry_backlog(cause));
    }
    Operation {
        key: Some(key),
        kind: PhantomData,
    }
}

pub(super) struct Operation<R> {
    key: Option<usize>,
    kind: PhantomData<*const R>,
}

impl<R> Unpin for Operation<R> {}

impl<R: 'static> Future for Operation<R> {
    type Output = (io::Result<usize>, R);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.key.expect("an operation is not awaited twice");
        RING.with_borrow_mut(|ring| {
            let operations = &mut ring
                .as_mut()
                .expect("the ring outlives its tasks")
                .operations;
            let Some(result) = operations[key].result else {
                operations[key].waker = Some(context.waker().clone());
                return Poll::Pending;
            };
            self.key = None;
            let resources = operations
                .remove(key)
                .resources
                .downcast()
                .expect("stored by `submit`");
            Poll::Ready((
                usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)),
                *resources,
            ))
        })
    }
}

impl<R> Drop for Operation<R> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let _ = RING.try_with(|ring| {
            if let Some(Ring { operations, .. }) = &mut *ring.borrow_mut() {
                operations[key].abandoned = true;
                if operations[key].result.is_some() {
                    operations.remove(key);
                }
            }
        });
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel may still be using the buffers of unfinished operations.
        std::mem::forget(std::mem::take(&mut self.operations));
    }
}
