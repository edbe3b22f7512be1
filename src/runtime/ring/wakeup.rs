//! How one thread wakes the tasks of another. It adds them to that thread's [`WakeQueue`], and involves the kernel
//! only if that thread sleeps.
//!
//! No wake-up is lost, because a sleeper sets `is_asleep` and then reads `has_tasks`, a waker does the reverse, and
//! all four accesses are sequentially consistent. Test: `no_wakeup_is_lost_between_threads_that_keep_falling_asleep`.

use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use io_uring::{IoUring, opcode, squeue, types};
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use super::{RING, RingFeatures, Tag};

static THREADS_STARTED: AtomicU32 = AtomicU32::new(0);
/// Where every eventfd's count is read to. Nothing looks at it.
static DISCARDED_COUNT: AtomicU64 = AtomicU64::new(0);

/// The tasks of one thread that other threads have woken.
pub(crate) struct WakeQueue {
    tasks: Mutex<Vec<usize>>,
    has_tasks: AtomicBool,
    is_asleep: AtomicBool,
    thread: u32,
    /// The thread's ring, if it takes `MSG_RING`. A waker that outlives the thread must not keep the ring open, since
    /// that holds the data directory's lock.
    ring: Weak<OwnedFd>,
    /// Its ring always has a read of this in flight.
    eventfd: OwnedFd,
}

impl WakeQueue {
    /// For any thread but the queue's own.
    pub fn push(self: &Arc<Self>, task: usize) {
        self.tasks().push(task);
        self.has_tasks.store(true, SeqCst);
        if !self.is_asleep.load(SeqCst) {
            return;
        }
        let defer = |ring: &std::cell::RefCell<Option<super::Ring>>| {
            let mut ring = ring.try_borrow_mut().ok()?;
            let ring = ring.as_mut().filter(|ring| ring.features.is_current())?;
            ring.wakeups.defer(self)
        };
        if RING.try_with(defer).ok().flatten().is_none() && self.is_asleep.swap(false, SeqCst) {
            self.write_eventfd();
        }
    }

    /// For the queue's own thread: swaps the woken tasks into `tasks`, which is empty.
    pub fn take(&self, tasks: &mut Vec<usize>) {
        if self.has_tasks.load(Relaxed) {
            self.has_tasks.store(false, SeqCst);
            std::mem::swap(&mut *self.tasks(), tasks);
        }
    }

    fn tasks(&self) -> MutexGuard<'_, Vec<usize>> {
        self.tasks.lock().expect("no panic happens under this lock")
    }

    fn write_eventfd(&self) {
        rustix::io::retry_on_intr(|| rustix::io::write(&self.eventfd, &1u64.to_ne_bytes()))
            .expect("the eventfd is open, and its count is far from the limit");
    }
}

/// A ring's part in wake-ups, in both directions.
pub(super) struct Wakeups {
    own: Arc<WakeQueue>,
    _own_ring: Option<Arc<OwnedFd>>,
    /// Every thread that this one has woken. Holding them keeps the descriptors in queued entries open.
    others: FxHashMap<u32, (Arc<WakeQueue>, Arc<OwnedFd>)>,
    /// The threads to wake in the next turn.
    due: Vec<u32>,
}

impl Wakeups {
    pub fn new(uring: &IoUring, features: RingFeatures) -> io::Result<Self> {
        // SAFETY: `uring` keeps its descriptor open during this call.
        let ring = unsafe { BorrowedFd::borrow_raw(uring.as_raw_fd()) };
        let ring = features.is_current().then(|| ring.try_clone_to_owned());
        let ring = ring.transpose()?.map(Arc::new);
        let own = WakeQueue {
            tasks: Mutex::default(),
            has_tasks: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            thread: THREADS_STARTED.fetch_add(1, Relaxed),
            ring: ring.as_ref().map(Arc::downgrade).unwrap_or_default(),
            eventfd: eventfd(0, EventfdFlags::CLOEXEC)?,
        };
        Ok(Self {
            own: Arc::new(own),
            _own_ring: ring,
            others: FxHashMap::default(),
            due: Vec::new(),
        })
    }

    pub fn own_queue(&self) -> Arc<WakeQueue> {
        self.own.clone()
    }

    pub fn eventfd_read(&self) -> squeue::Entry {
        let descriptor = types::Fd(self.own.eventfd.as_raw_fd());
        let entry = opcode::Read::new(descriptor, DISCARDED_COUNT.as_ptr().cast(), 8);
        entry.build().user_data(Tag::Eventfd.encode())
    }

    /// False if a task has been woken meanwhile. Either way, [`Self::on_awake`] must follow.
    pub fn prepare_to_sleep(&self) -> bool {
        self.own.is_asleep.store(true, SeqCst);
        !self.own.has_tasks.load(SeqCst)
    }

    pub fn on_awake(&self) {
        self.own.is_asleep.store(false, Relaxed);
    }

    fn defer(&mut self, other: &Arc<WakeQueue>) -> Option<()> {
        if let Entry::Vacant(entry) = self.others.entry(other.thread) {
            entry.insert((other.clone(), other.ring.upgrade()?));
        }
        if !self.due.contains(&other.thread) {
            self.due.push(other.thread);
        }
        Some(())
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// `is_asleep` is cleared only here, just before the submission. If a task cleared it and then held its thread,
    /// every other thread would take the sleeper for awake.
    pub fn take_due(&mut self, mut submit: impl FnMut(squeue::Entry)) {
        for thread in self.due.drain(..) {
            let (other, ring) = &self.others[&thread];
            if other.is_asleep.swap(false, SeqCst) {
                let target = types::Fd(ring.as_raw_fd());
                let entry =
                    opcode::MsgRingData::new(target, 0, Tag::Ignored.encode(), None).build();
                let entry = entry.flags(squeue::Flags::SKIP_SUCCESS);
                submit(entry.user_data(Tag::WakeupOf(thread).encode()));
            }
        }
    }

    pub fn on_message_failed(&self, thread: u32) {
        self.others[&thread].0.write_eventfd();
    }
}
