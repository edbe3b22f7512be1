//! Memory budgets. Work reserves bytes before it allocates them and waits while there are none,
//! which pushes back on its socket. Reserving and releasing take no lock unless someone waits.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{ReplyTo, now, reply_channel};

/// A waiter queues as if it had come this much later for each KiB that it wants. So small requests
/// pass a crowd of huge ones, and a huge one still gets its turn.
const DELAY_PER_KIB: Duration = Duration::from_millis(2);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Budget(Arc<Pool>);

struct Pool {
    capacity: usize,
    used: AtomicUsize,
    waiter_count: AtomicUsize,
    waiters: Mutex<Waiters>,
}

#[derive(Default)]
struct Waiters {
    queue: BTreeMap<(Instant, u64), (usize, ReplyTo<Charge>)>,
    arrivals: u64,
}

/// Reserved bytes, given back when dropped, on any thread.
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Pool {
            capacity,
            used: AtomicUsize::new(0),
            waiter_count: AtomicUsize::new(0),
            waiters: Mutex::default(),
        }))
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn used(&self) -> usize {
        self.0.used.load(SeqCst)
    }

    pub fn available(&self) -> usize {
        self.capacity().saturating_sub(self.used())
    }

    /// Whether anyone is waiting for bytes.
    fn is_contended(&self) -> bool {
        self.0.waiter_count.load(SeqCst) > 0
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Charge> {
        if self.is_contended() {
            None
        } else {
            self.take(bytes)
        }
    }

    /// How long a waiter for `bytes` lets smaller requests pass. A caller that times out sooner than this can
    /// starve.
    pub fn queueing_delay(bytes: usize) -> Duration {
        let kib = u32::try_from(bytes / 1024).unwrap_or(u32::MAX);
        DELAY_PER_KIB.saturating_mul(kib).min(LONGEST_DELAY)
    }

    /// Waits for room. More than the whole capacity is granted when nothing else is reserved.
    pub async fn reserve(&self, bytes: usize) -> Charge {
        if let Some(charge) = self.try_reserve(bytes) {
            return charge;
        }
        let (reply, granted) = reply_channel();
        let turn = now() + Self::queueing_delay(bytes);
        let guard = {
            let mut waiters = self.waiters();
            waiters.arrivals += 1;
            let key = (turn, waiters.arrivals);
            waiters.queue.insert(key, (bytes, reply));
            self.0.waiter_count.store(waiters.queue.len(), SeqCst);
            WaiterGuard { budget: self, key }
        };
        // Bytes may have been released before we could be seen to wait.
        self.grant();
        let charge = granted
            .await
            .expect("a waiter leaves the queue only with its charge");
        drop(guard);
        charge
    }

    /// Records memory that is already allocated, even past the capacity. Others then wait for it.
    pub fn overdraw(&self, bytes: usize) -> Charge {
        self.0.used.fetch_add(bytes, SeqCst);
        Charge {
            budget: self.clone(),
            bytes,
        }
    }

    fn take(&self, bytes: usize) -> Option<Charge> {
        let fits =
            |used: usize| (used == 0 || used + bytes <= self.0.capacity).then_some(used + bytes);
        self.0.used.fetch_update(SeqCst, SeqCst, fits).ok()?;
        Some(Charge {
            budget: self.clone(),
            bytes,
        })
    }

    fn release(&self, bytes: usize) {
        self.0.used.fetch_sub(bytes, SeqCst);
        if self.is_contended() {
            self.grant();
        }
    }

    fn grant(&self) {
        let mut granted = Vec::new();
        let mut waiters = self.waiters();
        while let Some(first) = waiters.queue.first_entry()
            && let Some(charge) = self.take(first.get().0)
        {
            granted.push((first.remove().1, charge));
        }
        self.0.waiter_count.store(waiters.queue.len(), SeqCst);
        // A charge whose waiter is gone is released inside `send`, which needs the lock.
        drop(waiters);
        for (reply, charge) in granted {
            reply.send(charge);
        }
    }

    fn waiters(&self) -> std::sync::MutexGuard<'_, Waiters> {
        self.0
            .waiters
            .lock()
            .expect("no panic happens under this lock")
    }
}

/// Takes a waiter that gave up out of the queue.
struct WaiterGuard<'a> {
    budget: &'a Budget,
    key: (Instant, u64),
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        let abandoned = self.budget.waiters().queue.remove(&self.key);
        if abandoned.is_some() {
            self.budget.grant();
        }
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether someone is waiting for the budget that this charge came from.
    pub fn has_waiters(&self) -> bool {
        self.bytes > 0 && self.budget.is_contended()
    }

    /// Corrects an estimate. Growing overdraws the budget if it must.
    pub fn resize(&mut self, bytes: usize) {
        match std::mem::replace(&mut self.bytes, bytes) {
            before if before > bytes => self.budget.release(before - bytes),
            before => drop(self.budget.0.used.fetch_add(bytes - before, SeqCst)),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.release(self.bytes);
    }
}
