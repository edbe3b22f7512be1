//! A pool of memory. Work reserves bytes before it allocates them and waits while there are none, which pushes back
//! on its socket. Reserving and releasing take no lock while the pool has credit and nobody waits.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;

use super::account::Balance;
use super::ledger::Ledger;
use super::waiters::Turn;
use super::{Class, MemoryLimits, NodeMemory, Terms, resident};
use crate::{Inbox, now, reply_channel, timeout};

/// A waiter queues as if it had come this much later for each KiB that it wants. So small requests
/// pass a crowd of huge ones, and a huge one still gets its turn.
const DELAY_PER_KIB: Duration = Duration::from_millis(2);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// A shorter wait is no shortage: a cache may be writing out what it is to give back.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Budget(pub(super) Arc<Pool>);

/// Aligned so that two shards' pools share no cache line.
#[repr(align(64))]
pub(super) struct Pool {
    pub id: usize,
    pub account: Arc<Balance>,
    pub reserve: usize,
    /// The reserve and what is borrowed, less what is in use.
    pub spare: AtomicIsize,
    /// Changed only under the ledger's lock.
    pub borrowed: AtomicUsize,
    pub is_contended: AtomicBool,
    pub shortages: AtomicU64,
}

/// Reserved bytes, given back when dropped, on any thread.
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// A budget of its own, outside the node's. It may count things other than bytes.
    pub fn new(capacity: usize) -> Self {
        let terms = Terms {
            name: "",
            class: Class::Fixed,
            floor: 0,
            limit: 0,
        };
        (NodeMemory::new(MemoryLimits::default()).account(terms)).pool(capacity)
    }

    fn ledger(&self) -> &Ledger {
        &self.0.account.ledger
    }

    pub fn name(&self) -> &'static str {
        self.0.account.terms.name
    }

    /// The most that the pool may hold, if no other wants memory.
    pub fn capacity(&self) -> usize {
        self.0.reserve + self.0.account.terms.limit
    }

    pub fn used(&self) -> usize {
        (self.0.reserve + self.0.borrowed.load(SeqCst)).saturating_sub(self.spare())
    }

    /// What the pools of this use have borrowed, on all shards together.
    pub fn borrowed_by_node(&self) -> usize {
        self.0.account.borrowed()
    }

    pub(super) fn spare(&self) -> usize {
        self.0.spare.load(SeqCst).max(0) as usize
    }

    /// What could be reserved without waiting. Other shards may be counting on the same bytes.
    pub fn available(&self) -> usize {
        self.spare() + self.ledger().lendable(&self.0.account)
    }

    /// As `available() >= bytes`, but it usually reads nothing that other shards write.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.spare() >= bytes || self.available() >= bytes
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Charge> {
        let is_taken = !self.0.is_contended.load(SeqCst)
            && (self.take_spare(bytes) || self.ledger().try_take(self, bytes));
        is_taken.then(|| self.granted(bytes))
    }

    /// How long a waiter for `bytes` lets smaller requests pass. A caller that times out sooner than this can
    /// starve.
    pub fn queueing_delay(bytes: usize) -> Duration {
        let kib = u32::try_from(bytes / 1024).unwrap_or(u32::MAX);
        DELAY_PER_KIB.saturating_mul(kib).min(LONGEST_DELAY)
    }

    /// Waits for room. More than the whole capacity is granted when next to nothing else is reserved.
    ///
    /// A task that holds one charge while it waits for another must take them in the same order of accounts as every
    /// other task. Then someone can always go on. Test: `work_goes_on_when_state_has_taken_everything`.
    pub async fn reserve(&self, bytes: usize) -> Charge {
        match self.try_reserve(bytes) {
            Some(charge) => charge,
            // Boxed, because every connection's future would otherwise have room for the wait.
            None => Box::pin(self.wait_for(bytes)).await,
        }
    }

    async fn wait_for(&self, bytes: usize) -> Charge {
        let (reply, granted) = reply_channel();
        let at = now() + Self::queueing_delay(bytes);
        let turn = self.ledger().enqueue(self, at, bytes, reply);
        let _place = Place { budget: self, turn };
        let (mut granted, mut waited) = (pin!(granted), Duration::ZERO);
        let charge = loop {
            if self.0.account.terms.class == Class::Fixed {
                break granted.await;
            } else if let Some(charge) = timeout(PATIENCE, &mut granted).await {
                break charge;
            }
            waited += PATIENCE;
            match waited == PATIENCE {
                true => self.note_shortage(),
                false => self.ledger().grant_if_stuck(self, turn, waited),
            }
        };
        self.return_freed_memory(bytes);
        charge.expect("a waiter leaves the queue only with its charge")
    }

    /// Records memory that is already allocated, even past the capacity. Others then wait for it.
    pub fn overdraw(&self, bytes: usize) -> Charge {
        self.take_anyway(bytes);
        self.charge(bytes)
    }

    /// Call when something is refused for lack of this memory. It is counted, and now and then logged.
    pub fn note_shortage(&self) {
        self.0.shortages.fetch_add(1, Relaxed);
        self.ledger().log_shortage(&self.0.account);
    }

    /// The refusals, and the waits of a second or more.
    pub fn shortages(&self) -> u64 {
        self.0.shortages.load(Relaxed)
    }

    /// For a cache: the most that it should hold now. If it `wants_more`, that may be one step more than it has.
    pub fn cache_allowance(&self, wants_more: bool) -> usize {
        let resident = self.ledger().limits.resident;
        let may_grow = wants_more && resident.is_none_or(resident::has_room_for_cache);
        self.0.reserve + self.ledger().cache_loan(self, may_grow)
    }

    /// For a cache: gets a message when [`Self::cache_allowance`] may have fallen.
    pub fn recalls(&self) -> Inbox<()> {
        self.ledger().subscribe(self)
    }

    /// Has the allocator return what it has kept, if the process has no room for `bytes` more.
    pub fn return_freed_memory(&self, bytes: usize) {
        if let Some(limit) = self.ledger().limits.resident {
            resident::make_room(limit, bytes);
        }
    }

    fn granted(&self, bytes: usize) -> Charge {
        // A large allocation seldom fits in memory that the allocator has kept.
        if bytes > self.ledger().limits.total / 16 {
            self.return_freed_memory(bytes);
        }
        self.charge(bytes)
    }

    pub(super) fn charge(&self, bytes: usize) -> Charge {
        Charge {
            budget: self.clone(),
            bytes,
        }
    }

    pub(super) fn take_spare(&self, bytes: usize) -> bool {
        let rest = |spare: isize| spare.checked_sub_unsigned(bytes).filter(|rest| *rest >= 0);
        self.0.spare.fetch_update(SeqCst, SeqCst, rest).is_ok()
    }

    fn take_anyway(&self, bytes: usize) {
        if self.0.spare.fetch_sub(bytes as isize, SeqCst) < bytes as isize {
            self.ledger().rebalance(self);
        }
    }

    fn release(&self, bytes: usize) {
        self.0.spare.fetch_add(bytes as isize, SeqCst);
        if bytes > 0 && self.0.account.must_repay.load(SeqCst) {
            self.ledger().rebalance(self);
        }
    }
}

/// Takes a waiter that gave up out of the queue.
struct Place<'a> {
    budget: &'a Budget,
    turn: Turn,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.budget.ledger().abandon(self.budget, self.turn);
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Whether someone is waiting for memory that this charge would free.
    pub fn has_waiters(&self) -> bool {
        let pool = &self.budget.0;
        let is_loan_wanted =
            || pool.account.is_wanted.load(SeqCst) && pool.borrowed.load(SeqCst) > 0;
        self.bytes > 0 && (pool.is_contended.load(SeqCst) || is_loan_wanted())
    }

    /// The buffer stays charged until the last slice of it is dropped, on whichever shard.
    pub fn hold(self, buffer: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Charged<B>(B, #[expect(dead_code, reason = "held for its drop")] Charge);
        impl<B: AsRef<[u8]>> AsRef<[u8]> for Charged<B> {
            fn as_ref(&self) -> &[u8] {
                self.0.as_ref()
            }
        }
        Bytes::from_owner(Charged(buffer, self))
    }

    /// As [`Self::resize`], but it refuses to grow by more than is available, and notes the shortage.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let fits = self.budget.has_room(bytes.saturating_sub(self.bytes));
        match fits {
            true => self.resize(bytes),
            false => self.budget.note_shortage(),
        }
        fits
    }

    /// Corrects an estimate. Growing overdraws the budget if it must.
    pub fn resize(&mut self, bytes: usize) {
        match std::mem::replace(&mut self.bytes, bytes) {
            before if before > bytes => self.budget.release(before - bytes),
            before if before < bytes => self.budget.take_anyway(bytes - before),
            _ => {}
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.release(self.bytes);
    }
}
