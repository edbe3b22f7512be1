//! Lends the node's memory to pools, and decides who gets it while it is short.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::account::Balance;
use super::budget::Pool;
use super::resident::Pressure;
use super::waiters::{Head, Turn, Waiters};
use super::{Account, Budget, Charge, Class, MemoryLimits, Terms};
use crate::{Inbox, ReplyTo, Sender, inbox, now};

/// The caches leave one part in this many free, so that other pools seldom wait for them.
const HEADROOM_DIVISOR: usize = 8;
/// One part in this many of the total is little enough to overdraw by, or to leave with the caches.
const LITTLE_DIVISOR: usize = 16;
/// Work may hold one part in this many of the total, however much state there is.
const LEAST_TRANSIT_DIVISOR: usize = 8;
/// A large request overdraws a node that is overdrawn already only after this long.
const LAST_RESORT: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The totals change only under the lock, and are read without it.
pub(super) struct Ledger {
    pub limits: MemoryLimits,
    reserves: AtomicUsize,
    /// By [`Class`].
    borrowed: [AtomicUsize; 4],
    state_above_floors: AtomicUsize,
    is_critical: AtomicBool,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    accounts: Vec<Weak<Balance>>,
    pools: Vec<Weak<Pool>>,
    waiters: Waiters,
    /// What the waiter needs that holds up all borrowing.
    shortfall: Option<usize>,
    /// Resident memory that no pool accounts for. The caches make up for it.
    untracked: usize,
    /// By the pool's id: where to tell a cache to give memory back, and whether it has been told.
    caches: BTreeMap<usize, (Sender<()>, bool)>,
    logged_at: BTreeMap<&'static str, Instant>,
    /// Sent once the lock is released, since a charge whose waiter is gone is dropped by the sender.
    granted: Vec<(ReplyTo<Charge>, Charge)>,
}

#[derive(PartialEq, Eq)]
enum Refusal {
    AccountIsFull,
    NodeIsFull,
}

fn is_borrowing(pool: &Weak<Pool>) -> bool {
    (pool.upgrade()).is_some_and(|pool| pool.borrowed.load(SeqCst) > 0)
}

impl Ledger {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            limits,
            reserves: AtomicUsize::new(0),
            borrowed: Default::default(),
            state_above_floors: AtomicUsize::new(0),
            is_critical: AtomicBool::new(false),
            books: Mutex::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Books> {
        self.books.lock().expect("no panic happens under this lock")
    }

    /// Runs `change`, and then serves the waiters.
    fn transact<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.lock();
        let outcome = change(&mut books);
        self.settle(&mut books);
        let granted = std::mem::take(&mut books.granted);
        drop(books);
        for (reply, charge) in granted {
            reply.send(charge);
        }
        outcome
    }

    pub fn open_account(self: &Arc<Self>, terms: Terms) -> Account {
        let balance = Arc::new(Balance {
            ledger: self.clone(),
            terms,
            borrowed: AtomicUsize::new(0),
            must_repay: (terms.class == Class::Cache).into(),
            is_wanted: false.into(),
        });
        self.lock().accounts.push(Arc::downgrade(&balance));
        Account(balance)
    }

    pub fn open_pool(&self, account: &Account, reserve: usize) -> Budget {
        let reserve = reserve.min(isize::MAX as usize / 2);
        let pools = &mut self.lock().pools;
        let pool = Arc::new(Pool {
            id: pools.len(),
            account: account.0.clone(),
            reserve,
            spare: (reserve as isize).into(),
            borrowed: AtomicUsize::new(0),
            is_contended: false.into(),
            shortages: 0.into(),
        });
        if account.0.terms.class != Class::Fixed {
            self.reserves.fetch_add(reserve, SeqCst);
        }
        pools.push(Arc::downgrade(&pool));
        Budget(pool)
    }

    fn borrowed_by(&self, class: Class) -> usize {
        self.borrowed[class as usize].load(SeqCst)
    }

    /// Negative while the node is overdrawn.
    fn free(&self) -> isize {
        let lent = [Class::Cache, Class::Transit, Class::State].map(|it| self.borrowed_by(it));
        self.limits.total as isize
            - (self.reserves.load(SeqCst) + lent.iter().sum::<usize>()) as isize
    }

    fn left_by_state(&self) -> usize {
        let taken = self.reserves.load(SeqCst) + self.borrowed_by(Class::State);
        self.limits.total.saturating_sub(taken)
    }

    /// Whether state leaves less than `bytes`, and the caches have given what they can, so that waiting is no use.
    fn is_state_in_the_way(&self, bytes: usize) -> bool {
        self.left_by_state() < bytes
            && self.borrowed_by(Class::Cache) <= self.limits.total / LITTLE_DIVISOR
    }

    /// Busy accounts leave some memory to idle ones, which their work may need next.
    fn most_transit(&self) -> usize {
        let least = self.least_transit();
        (self.left_by_state().saturating_sub(least).max(least)).min(self.limits.transit)
    }

    fn least_transit(&self) -> usize {
        self.limits.total / LEAST_TRANSIT_DIVISOR
    }

    /// What the node could lend the account now, if that had no limit of its own.
    fn room_for(&self, account: &Balance) -> usize {
        match account.terms.class {
            Class::Transit if self.is_state_in_the_way(self.least_transit()) => {
                (self.least_transit()).saturating_sub(self.borrowed_by(Class::Transit))
            }
            Class::Transit => (self.most_transit())
                .saturating_sub(self.borrowed_by(Class::Transit))
                .min(self.free().max(0) as usize),
            Class::State => {
                let shared = self.limits.state * usize::from(!self.is_critical.load(SeqCst));
                account.terms.floor.saturating_sub(account.borrowed())
                    + shared.saturating_sub(self.state_above_floors.load(SeqCst))
            }
            Class::Cache | Class::Fixed => 0,
        }
    }

    pub fn lendable(&self, account: &Balance) -> usize {
        account.room().min(self.room_for(account))
    }

    /// What the pool must borrow to reserve `bytes`, if it may.
    fn check(&self, pool: &Budget, bytes: usize) -> Result<usize, Refusal> {
        let (account, need) = (&pool.0.account, bytes.saturating_sub(pool.spare()));
        let may_exceed = match account.terms.class {
            Class::Fixed if pool.used() == 0 => return Ok(need),
            Class::Transit => account.is_nearly_idle(bytes),
            _ => false,
        };
        // Those who fill the class may be slow, and everyone else would wait behind an idle account's request.
        let is_alone = || self.borrowed_by(Class::Transit) <= self.least_transit();
        let room = match may_exceed {
            true if is_alone() && self.is_state_in_the_way(need + self.least_transit()) => need,
            true => self.room_for(account).max(self.free().max(0) as usize),
            false => self.room_for(account),
        };
        if need > account.room() && !may_exceed {
            Err(Refusal::AccountIsFull)
        } else if need > room {
            Err(Refusal::NodeIsFull)
        } else {
            Ok(need)
        }
    }

    /// Changes what the pool has borrowed. The caller changes its spare bytes to match.
    fn book(&self, pool: &Pool, bytes: isize) {
        // Adding a negative number's two's complement subtracts it.
        let add = |total: &AtomicUsize, bytes: isize| total.fetch_add(bytes as usize, SeqCst);
        let (account, before) = (&pool.account, pool.account.above_floor());
        add(&pool.borrowed, bytes);
        add(&account.borrowed, bytes);
        add(&self.borrowed[account.terms.class as usize], bytes);
        if account.terms.class == Class::State {
            let change = account.above_floor() as isize - before as isize;
            add(&self.state_above_floors, change);
        }
    }

    /// Lends the pool what it has taken beyond its credit, and a step more while there is plenty.
    fn cover(&self, pool: &Pool) {
        let Ok(debt @ 1..) = usize::try_from(-pool.spare.load(SeqCst)) else {
            return;
        };
        let has_plenty = !pool.account.must_repay.load(SeqCst)
            && self.lendable(&pool.account) >= debt + 4 * self.limits.step;
        let loan = (debt + usize::from(has_plenty) * self.limits.step) as isize;
        self.book(pool, loan);
        pool.spare.fetch_add(loan, SeqCst);
    }

    fn take_back_unused(&self, pool: &Pool) {
        let borrowed = pool.borrowed.load(SeqCst) as isize;
        let unused = |spare: isize| spare.clamp(0, borrowed);
        let rest = |spare| (unused(spare) > 0).then(|| spare - unused(spare));
        if let Ok(spare) = pool.spare.fetch_update(SeqCst, SeqCst, rest) {
            self.book(pool, -unused(spare));
        }
    }

    fn take_back_all_unused(&self, books: &Books) {
        (books.pools.iter().filter_map(Weak::upgrade))
            .for_each(|pool| self.take_back_unused(&pool));
    }

    fn take(&self, pool: &Budget, bytes: usize) {
        pool.0.spare.fetch_sub(bytes as isize, SeqCst);
        self.cover(&pool.0);
    }

    /// For a pool whose own credit is too small.
    pub fn try_take(&self, pool: &Budget, bytes: usize) -> bool {
        let account = &pool.0.account;
        !account.is_wanted.load(SeqCst)
            && self.transact(|books| {
                if self.check(pool, bytes).is_err() {
                    self.take_back_all_unused(books);
                }
                (self.check(pool, bytes).map(|_| self.take(pool, bytes))).is_ok()
            })
    }

    /// For a pool that has overdrawn its credit, or released memory that it must repay.
    pub fn rebalance(&self, pool: &Budget) {
        self.transact(|_| {
            self.take_back_unused(&pool.0);
            self.cover(&pool.0);
        });
    }

    pub fn enqueue(
        &self,
        pool: &Budget,
        at: Instant,
        bytes: usize,
        reply: ReplyTo<Charge>,
    ) -> Turn {
        self.transact(|books| books.waiters.add(pool, at, bytes, reply))
    }

    pub fn abandon(&self, pool: &Budget, turn: Turn) {
        if pool.0.is_contended.load(SeqCst) {
            self.transact(|books| books.waiters.remove(pool, turn));
        }
    }

    /// Overdraws the node for a waiter that nothing else would help: its account holds next to nothing, and the
    /// caches have given what they can. Those who hold the rest may be waiting for this very work.
    pub fn grant_if_stuck(&self, pool: &Budget, turn: Turn, waited: Duration) {
        self.transact(|books| {
            let Some(head) = books.waiters.heads().find(|head| head.turn == turn) else {
                return;
            };
            let (little, free) = (self.limits.total / LITTLE_DIVISOR, self.free());
            if pool.0.account.is_nearly_idle(head.bytes)
                && (self.borrowed_by(Class::Cache) <= little || free >= head.bytes as isize)
                && (head.bytes <= little || free >= 0 || waited >= LAST_RESORT)
            {
                self.take(pool, head.bytes);
                Self::grant(books, &head);
            }
        });
    }

    fn grant(books: &mut Books, head: &Head) {
        let reply = books.waiters.remove(&head.pool, head.turn);
        let reply = reply.expect("a head is in its queue");
        books.granted.push((reply, head.pool.charge(head.bytes)));
    }

    fn settle(&self, books: &mut Books) {
        loop {
            while self.serve_next(books) {}
            // A pool that released memory before it could see the demand still has it.
            if !self.demand_repayment(books) {
                break;
            }
            self.take_back_all_unused(books);
        }
        let is_tight = self.surplus(books) < -((self.headroom() / 2) as isize);
        if is_tight && self.borrowed_by(Class::Cache) > 0 {
            for (&id, (cache, is_told)) in &mut books.caches {
                if is_borrowing(&books.pools[id]) && !std::mem::replace(is_told, true) {
                    cache.send(());
                }
            }
        }
    }

    /// Grants one reservation, if any can be. Waiters borrow in turn, so that a large one is not passed for ever.
    /// Those whose accounts hold next to nothing come first, since all the others may depend on them.
    fn serve_next(&self, books: &mut Books) -> bool {
        let mut heads: Vec<Head> = books.waiters.heads().collect();
        heads.sort_by_key(|head| (!head.pool.0.account.is_nearly_idle(head.bytes), head.turn));
        let mut full_accounts = Vec::new();
        books.shortfall = None;
        for head in &heads {
            let account = Arc::as_ptr(&head.pool.0.account);
            if !head.pool.take_spare(head.bytes) {
                if books.shortfall.is_some() || full_accounts.contains(&account) {
                    continue;
                }
                match self.check(&head.pool, head.bytes) {
                    Ok(_) => self.take(&head.pool, head.bytes),
                    Err(Refusal::AccountIsFull) => {
                        full_accounts.push(account);
                        continue;
                    }
                    Err(Refusal::NodeIsFull) => {
                        books.shortfall = Some(head.bytes);
                        continue;
                    }
                }
            }
            Self::grant(books, head);
            return true;
        }
        false
    }

    /// Tells each account whether to repay what it releases. Returns whether any had not been told so before.
    fn demand_repayment(&self, books: &Books) -> bool {
        let waiting: Vec<_> = (books.waiters.heads())
            .map(|head| Arc::as_ptr(&head.pool.0.account))
            .collect();
        let is_short = books.shortfall.is_some();
        let is_overdrawn = self.free() < 0;
        let mut is_new = false;
        for account in books.accounts.iter().filter_map(Weak::upgrade) {
            let Terms { class, limit, .. } = account.terms;
            let is_wanted =
                waiting.contains(&Arc::as_ptr(&account)) || (is_short && class == Class::Transit);
            let must_repay = is_wanted
                || is_short
                || is_overdrawn
                || account.borrowed() > limit
                || class == Class::Cache;
            // Every shard reads these, so they are written only when they change.
            if account.is_wanted.load(SeqCst) != is_wanted {
                account.is_wanted.store(is_wanted, SeqCst);
            }
            if account.must_repay.load(SeqCst) != must_repay {
                account.must_repay.store(must_repay, SeqCst);
                is_new |= must_repay;
            }
        }
        is_new
    }

    fn headroom(&self) -> usize {
        self.limits.total / HEADROOM_DIVISOR
    }

    /// What the caches may still take, or else must give back.
    fn surplus(&self, books: &Books) -> isize {
        self.free() - (self.headroom() + books.untracked + books.shortfall.unwrap_or(0)) as isize
    }

    pub fn subscribe(&self, cache: &Budget) -> Inbox<()> {
        let (sender, recalls) = inbox();
        self.lock().caches.insert(cache.0.id, (sender, false));
        recalls
    }

    /// What a cache may have borrowed. The caches that borrow share their limit equally.
    pub fn cache_loan(&self, cache: &Budget, wants_more: bool) -> usize {
        let books = &mut *self.lock();
        if let Some((_, is_told)) = books.caches.get_mut(&cache.0.id) {
            *is_told = false;
        }
        let shares = |id: &&usize| **id == cache.0.id || is_borrowing(&books.pools[**id]);
        let share = cache.0.account.terms.limit / books.caches.keys().filter(shares).count().max(1);
        let (held, step) = (cache.0.borrowed.load(SeqCst), self.limits.step);
        let loan = match usize::try_from(self.surplus(books)) {
            Ok(surplus) => held + usize::from(wants_more) * surplus.min(4 * step),
            Err(_) => {
                let part = held as f64 / self.borrowed_by(Class::Cache).max(1) as f64;
                let owed = self.surplus(books).unsigned_abs() as f64 * part;
                held.saturating_sub(owed.ceil() as usize)
            }
        };
        loan.min(share)
    }

    pub fn review(&self, pressure: Pressure) {
        self.transact(|books| {
            books.untracked = pressure.untracked;
            self.is_critical.store(pressure.is_critical, SeqCst);
            self.take_back_all_unused(books);
        });
        if let Some(resident_bytes) = pressure.excessive_bytes
            && let Some((largest_pool, largest_bytes)) = self.largest_if_due("resident")
        {
            tracing::warn!(
                resident_bytes,
                largest_pool,
                largest_bytes,
                "what this node must keep does not fit in --memory; raise it"
            );
        }
    }

    pub fn log_shortage(&self, account: &Balance) {
        let (pool, borrowed_bytes) = (account.terms.name, account.borrowed());
        if let Some((largest_pool, largest_bytes)) = self.largest_if_due(pool) {
            let effect = match account.terms.class {
                Class::State => "what would add to it is refused",
                _ => "its work waits",
            };
            tracing::warn!(
                pool,
                borrowed_bytes,
                largest_pool,
                largest_bytes,
                "--memory has no more room for a pool, so {effect}; if this lasts, raise --memory"
            );
        }
    }

    /// The account that holds the most, unless a warning about `subject` was logged lately.
    fn largest_if_due(&self, subject: &'static str) -> Option<(&'static str, usize)> {
        let books = &mut *self.lock();
        if (books.logged_at.get(subject)).is_some_and(|&at| now() - at < LOG_INTERVAL) {
            return None;
        }
        books.logged_at.insert(subject, now());
        let accounts = books.accounts.iter().filter_map(Weak::upgrade);
        (accounts.map(|it| (it.terms.name, it.borrowed()))).max_by_key(|it| it.1)
    }
}
