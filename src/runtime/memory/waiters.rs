//! The reservations that wait for memory, in one queue for each pool.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::{Budget, Charge};
use crate::ReplyTo;

/// When a waiter's turn comes, and its number among all arrivals.
pub(super) type Turn = (Instant, u64);

struct Queue {
    pool: Budget,
    by_turn: BTreeMap<Turn, (usize, ReplyTo<Charge>)>,
}

/// The first waiter of a pool.
pub(super) struct Head {
    pub pool: Budget,
    pub turn: Turn,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// By the pool's id. None is empty.
    queues: BTreeMap<usize, Queue>,
    arrivals: u64,
}

impl Waiters {
    pub fn add(
        &mut self,
        pool: &Budget,
        at: Instant,
        bytes: usize,
        reply: ReplyTo<Charge>,
    ) -> Turn {
        self.arrivals += 1;
        let queue = self.queues.entry(pool.0.id).or_insert_with(|| Queue {
            pool: pool.clone(),
            by_turn: BTreeMap::new(),
        });
        queue.by_turn.insert((at, self.arrivals), (bytes, reply));
        pool.0.is_contended.store(true, SeqCst);
        (at, self.arrivals)
    }

    pub fn remove(&mut self, pool: &Budget, turn: Turn) -> Option<ReplyTo<Charge>> {
        let queue = self.queues.get_mut(&pool.0.id)?;
        let (_, reply) = queue.by_turn.remove(&turn)?;
        if queue.by_turn.is_empty() {
            self.queues.remove(&pool.0.id);
            pool.0.is_contended.store(false, SeqCst);
        }
        Some(reply)
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.queues.values().filter_map(|queue| {
            let (&turn, &(bytes, _)) = queue.by_turn.first_key_value()?;
            let pool = queue.pool.clone();
            Some(Head { pool, turn, bytes })
        })
    }
}
