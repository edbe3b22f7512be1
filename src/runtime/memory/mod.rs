//! One budget for a node's memory.
//!
//! Each use of memory has an [`Account`], and on each shard a pool, its [`Budget`]. A pool owns a small reserve, and
//! borrows the rest from the node in large steps. So reserving and releasing touch only the pool, until memory is
//! short. The caches borrow what nobody else wants, and give it back when asked.

mod account;
mod budget;
mod ledger;
mod resident;
#[cfg(test)]
mod tests;
mod waiters;

use std::sync::Arc;

pub use account::{Account, Class, Terms};
pub use budget::{Budget, Charge};
use ledger::Ledger;

use super::sleep;

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryLimits {
    /// What the pools may hold together, their reserves included.
    pub total: usize,
    /// What all accounts of [`Class::Transit`] may borrow.
    pub transit: usize,
    /// What all accounts of [`Class::State`] may borrow beyond their floors.
    pub state: usize,
    /// A pool borrows this much more than it needs, while there is plenty.
    pub step: usize,
    /// Above this much resident memory, the allocator returns what it has kept, and then the caches shrink. `None`
    /// leaves resident memory unwatched.
    pub resident: Option<usize>,
}

#[derive(Clone)]
pub struct NodeMemory(Arc<Ledger>);

impl NodeMemory {
    pub fn new(limits: MemoryLimits) -> Self {
        Self(Arc::new(Ledger::new(limits)))
    }

    pub fn account(&self, terms: Terms) -> Account {
        self.0.open_account(terms)
    }

    /// Takes back the credit that pools have stopped using, and keeps resident memory within its limit.
    pub async fn supervise_forever(self) {
        let mut watch = resident::Watch::new(self.0.limits);
        loop {
            sleep(watch.interval()).await;
            self.0.review(watch.check());
        }
    }
}
