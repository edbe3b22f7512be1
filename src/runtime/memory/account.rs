//! What the pools of one use have borrowed, on all shards together, and on what terms.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::Budget;
use super::ledger::Ledger;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Memory that can be given back at any time.
    Cache,
    /// Memory of work under way. Its users wait for it, since others will release some.
    Transit,
    /// Memory that stays in use. Waiting would not help, so its users refuse to grow past their limit. Below that
    /// they never wait: caches and work under way make room.
    State,
    /// A budget that stands alone, and borrows nothing.
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// For the log and the metrics.
    pub name: &'static str,
    pub class: Class,
    /// What an account of [`Class::State`] may borrow whatever the others hold.
    pub floor: usize,
    /// The most that it may borrow. One larger request is granted if it is nearly alone.
    pub limit: usize,
}

#[derive(Clone)]
pub struct Account(pub(super) Arc<Balance>);

pub(super) struct Balance {
    pub ledger: Arc<Ledger>,
    pub terms: Terms,
    pub borrowed: AtomicUsize,
    /// Its pools give back at once what they release.
    pub must_repay: AtomicBool,
    /// Someone waits for what its pools have borrowed.
    pub is_wanted: AtomicBool,
}

impl Account {
    /// A pool that always has `reserve` for itself.
    pub fn pool(&self, reserve: usize) -> Budget {
        self.0.ledger.open_pool(self, reserve)
    }
}

impl Balance {
    pub fn borrowed(&self) -> usize {
        self.borrowed.load(SeqCst)
    }

    pub fn above_floor(&self) -> usize {
        self.borrowed().saturating_sub(self.terms.floor)
    }

    pub fn room(&self) -> usize {
        self.terms.limit.saturating_sub(self.borrowed())
    }

    /// Whether a request for `bytes` can hope for little from the account's own holders.
    pub fn is_nearly_idle(&self, bytes: usize) -> bool {
        self.borrowed() <= bytes / 4
    }
}
