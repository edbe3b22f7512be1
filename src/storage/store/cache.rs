//! Owns the memory of segments' resident chunks, which takes the place of the page cache. Chunks are evicted oldest
//! first, once they have been written. While consumers miss it, the cache grows into memory that the node has free. It
//! shrinks when that is wanted.
//!
//! The one block that holds the end of each log is not counted, because it is never evicted.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_runtime::{Budget, Charge, Signal, now};

use crate::log::Log;
use crate::log::segment::SharedSegment;
use crate::position::FilePosition;

/// Chunks are evicted at this age, so that an idle broker frees its memory. Consumers at the log end read far
/// sooner.
const MAX_AGE: Duration = Duration::from_secs(120);
/// A cache that may not grow asks again after this long.
const ASK_INTERVAL: Duration = Duration::from_millis(100);

/// The cache's capacity as the node's budget knows it.
struct Loan {
    charge: Charge,
    next_ask: Instant,
    last_miss: Option<Instant>,
}

/// Memory that is freed by evicting `segment` up to `end`.
pub(crate) struct CachedChunk<S> {
    pub log: Rc<Log<S>>,
    pub segment: SharedSegment,
    end: FilePosition,
    bytes: usize,
    since: Instant,
}

pub(crate) struct Cache<S> {
    held: RefCell<VecDeque<CachedChunk<S>>>,
    used: Cell<usize>,
    capacity: Cell<usize>,
    /// The capacity of a cache that has no loan.
    usual_capacity: usize,
    loan: RefCell<Option<Loan>>,
    room_freed: Signal,
}

impl<S> Cache<S> {
    pub fn new(capacity: usize) -> Self {
        Self {
            held: RefCell::default(),
            used: Cell::new(0),
            capacity: Cell::new(capacity),
            usual_capacity: capacity,
            loan: RefCell::default(),
            room_freed: Signal::default(),
        }
    }

    pub fn borrow_from(&self, pool: &Budget) {
        self.loan.replace(Some(Loan {
            charge: pool.overdraw(0),
            next_ask: now(),
            last_miss: None,
        }));
        self.shrink();
    }

    /// Lowers the capacity to what the node allows, and to little more than is in use. Eviction follows.
    pub fn shrink(&self) {
        if let Some(loan) = &*self.loan.borrow() {
            let allowed = loan.charge.budget().cache_allowance(false);
            let wanted = self.used() + self.usual_capacity / 2;
            self.capacity.set(allowed.min(wanted));
        }
        self.account();
    }

    pub fn note_miss(&self) {
        if let Some(loan) = &mut *self.loan.borrow_mut() {
            loan.last_miss = Some(now());
        }
    }

    fn grow(&self) {
        if let Some(loan) = &mut *self.loan.borrow_mut()
            && now() >= loan.next_ask
        {
            // Memory that is new to the process costs page faults, and helps only consumers that lag.
            let most = match loan.last_miss.is_some_and(|at| now() - at < MAX_AGE) {
                true => usize::MAX,
                false => self.usual_capacity.max(self.capacity.get()),
            };
            let wants_more = self.capacity.get() < most;
            let allowed = loan.charge.budget().cache_allowance(wants_more).min(most);
            if allowed <= self.capacity.replace(allowed) {
                loan.next_ask = now() + ASK_INTERVAL;
            }
        }
        self.account();
    }

    /// Call after the capacity has changed, or what is in use while that is more.
    fn account(&self) {
        if let Some(loan) = &mut *self.loan.borrow_mut() {
            loan.charge.resize(self.capacity.get().max(self.used()));
        }
    }

    /// What eviction keeps free, so that appends seldom have to wait for it.
    fn slack(&self) -> usize {
        self.capacity.get().min(self.usual_capacity) / 4
    }

    fn is_nearly_full(&self) -> bool {
        self.used() + self.slack() > self.capacity.get()
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn has_room(&self) -> bool {
        self.used() < self.capacity.get()
    }

    pub async fn until_room(&self) {
        self.room_freed.until(|| self.has_room()).await;
    }

    pub fn add(&self, log: &Rc<Log<S>>, segment: &SharedSegment, end: FilePosition, bytes: usize) {
        self.used.update(|used| used + bytes);
        self.held.borrow_mut().push_back(CachedChunk {
            log: log.clone(),
            segment: segment.clone(),
            end,
            bytes,
            since: now(),
        });
        if self.is_nearly_full() {
            self.grow();
        }
    }

    pub fn wants_eviction(&self) -> bool {
        self.is_nearly_full()
            || self
                .held
                .borrow()
                .front()
                .is_some_and(|oldest| now() - oldest.since > MAX_AGE)
    }

    /// Evicts the chunks that are due and already written, and wakes appends that wait for room.
    pub fn evict_written(&self) {
        while self.wants_eviction()
            && let Some(held) = self
                .held
                .borrow_mut()
                .pop_front_if(|held| held.segment.borrow_mut().try_evict(held.end))
        {
            self.used.update(|used| used - held.bytes);
        }
        self.account();
        self.room_freed.notify();
    }

    /// Takes the oldest chunks. The caller writes them, and passes them to [`Self::put_back`].
    pub fn take_oldest(&self) -> Vec<CachedChunk<S>> {
        let mut bytes = 0;
        let wanted = |held: &&CachedChunk<S>| {
            let is_wanted = bytes < self.usual_capacity / 16;
            bytes += held.bytes;
            is_wanted
        };
        let count = self.held.borrow().iter().take_while(wanted).count();
        self.held.borrow_mut().drain(..count).collect()
    }

    /// Evicts the chunks. One that is still being appended to goes to the back of the queue.
    pub fn put_back(&self, taken: Vec<CachedChunk<S>>) {
        for held in taken {
            self.used.update(|used| used - held.bytes);
            if !held.segment.borrow_mut().try_evict(held.end) {
                self.add(&held.log, &held.segment, held.end, held.bytes);
            }
        }
        self.account();
        self.room_freed.notify();
    }
}
