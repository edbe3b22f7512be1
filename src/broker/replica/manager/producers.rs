//! Accounts for the memory of producer state, and expires producers by `producer.id.expiration.ms`.
//!
//! A producer is never evicted early, since its retry would then be stored twice. When the pool is full, new
//! producers are rejected instead.
//! Test: `when_producers_fill_their_memory_new_ones_are_refused_and_no_retry_is_stored_twice`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringlane_runtime::{sleep, yield_if_due};

use super::ReplicaManager;
use crate::replica::Replica;

/// Totals over all of a shard's replicas.
#[derive(Default)]
pub(super) struct ProducerPool {
    producer_bytes: Cell<usize>,
    abort_bytes: Cell<usize>,
    is_full: Cell<bool>,
}

impl ReplicaManager {
    pub fn producer_memory_bytes(&self) -> usize {
        self.producers.producer_bytes.get() + self.producers.abort_bytes.get()
    }

    pub(super) async fn expire_producers(self: Rc<Self>) {
        loop {
            let interval_ms = self
                .context
                .image()
                .settings
                .producer_id_expiration_check_interval_ms;
            sleep(Duration::from_millis(interval_ms as u64)).await;
            let (expiration_ms, mut expired) =
                (self.context.image().settings.producer_id_expiration_ms, 0);
            for replica in self.all_replicas() {
                let Some(now_ms) = self.context.time().checked_ms() else {
                    break;
                };
                let cutoff_ms = now_ms - i64::from(expiration_ms);
                let cutoff_offset = replica.log.end_at_time(cutoff_ms);
                expired += replica
                    .log
                    .producer_state_mut()
                    .expire(cutoff_offset, cutoff_ms);
                self.count_producers(&replica);
                yield_if_due().await;
            }
            if expired > 0 {
                tracing::info!(
                    shard = self.context.index,
                    count = expired,
                    "forgot producers that have been silent for producer.id.expiration.ms"
                );
            }
        }
    }

    /// Call after a replica's producers have changed, or it has been dropped.
    pub fn count_producers(&self, replica: &Replica) {
        self.recount(replica);
        // Aborted transactions may leave memory, because fetches can find them in the log.
        if self.producers.abort_bytes.get() > self.context.node.memory.aborts() {
            for replica in self.all_replicas() {
                replica.log.producer_state_mut().forget_older_aborts();
                self.recount(&replica);
            }
        }
    }

    fn recount(&self, replica: &Replica) {
        let state = replica.log.producer_state();
        let (producers, aborts) = match replica.is_removed() {
            true => (0, 0),
            false => (state.producer_bytes(), state.abort_bytes()),
        };
        let before = replica.producer_memory.replace((producers, aborts));
        self.producers
            .producer_bytes
            .update(|total| total + producers - before.0);
        self.producers
            .abort_bytes
            .update(|total| total + aborts - before.1);
    }

    pub(super) fn has_room_for_producer(&self) -> bool {
        let is_full = self.producers.producer_bytes.get() >= self.context.node.memory.producers();
        match (self.producers.is_full.replace(is_full), is_full) {
            (false, true) => tracing::warn!(
                shard = self.context.index,
                "idempotent producers have used their share of --memory: refusing new ones until others expire. Add memory, or lower producer.id.expiration.ms"
            ),
            (true, false) => {
                tracing::info!(
                    shard = self.context.index,
                    "there is room for new producers again"
                )
            }
            _ => {}
        }
        !is_full
    }

    /// Makes the pool count as full until the result is called.
    #[cfg(test)]
    pub fn fill_producer_pool(self: &Rc<Self>) -> impl FnOnce() + use<> {
        let (manager, bytes) = (self.clone(), self.context.node.memory.producers());
        self.producers.producer_bytes.update(|total| total + bytes);
        move || {
            manager
                .producers
                .producer_bytes
                .update(|total| total - bytes)
        }
    }
}
