//! Charges the memory of a shard's replicas: their segments, their producers and their aborted transactions.
//!
//! A producer is never evicted early, since its retry would then be stored twice. When the pool is full, new
//! producers are rejected instead.
//! Test: `when_producers_fill_their_memory_new_ones_are_refused_and_no_retry_is_stored_twice`.

use ringlane_runtime::Charge;

use super::ReplicaManager;
use crate::replica::Replica;
use crate::shard::Pools;

/// A replica's bookkeeping, its append times and its last partial block.
const REPLICA_BYTES: usize = 7 << 10;
const SEGMENT_BYTES: usize = 400;
/// More than one producer adds to a partition's table.
const PRODUCER_BYTES: usize = 1 << 10;

/// Totals over all of a shard's replicas.
pub(super) struct ReplicaMemory {
    logs: Charge,
    producers: Charge,
    aborts: Charge,
}

impl ReplicaMemory {
    pub fn new(pools: &Pools) -> Self {
        Self {
            logs: pools.replicas.overdraw(0),
            producers: pools.producers.overdraw(0),
            aborts: pools.producers.overdraw(0),
        }
    }
}

fn replace_part(total: &mut Charge, before: usize, after: usize) {
    total.resize(total.bytes() + after - before);
}

impl ReplicaManager {
    /// Call after a replica may have gained or lost segments, or has been dropped.
    pub fn count_segments(&self, replica: &Replica) {
        let count = usize::from(!replica.is_removed()) * replica.log.segment_count();
        let before = replica.counted_segments.replace(count);
        let bytes = |count: usize| count.min(1) * REPLICA_BYTES + count * SEGMENT_BYTES;
        replace_part(
            &mut self.memory.borrow_mut().logs,
            bytes(before),
            bytes(count),
        );
    }

    /// Call after a replica's producers have changed, or it has been dropped.
    pub fn count_producers(&self, replica: &Replica) {
        self.recount_producers(replica);
        // Aborted transactions may leave memory, because fetches can find them on disk.
        if self.memory.borrow().aborts.bytes() > self.context.node.memory.aborts() {
            for replica in self.all_replicas() {
                replica.log.producer_state_mut().forget_older_aborts();
                self.recount_producers(&replica);
            }
        }
    }

    fn recount_producers(&self, replica: &Replica) {
        let state = replica.log.producer_state();
        let (producers, aborts) = match replica.is_removed() {
            true => (0, 0),
            false => (state.producer_bytes(), state.abort_bytes()),
        };
        let before = replica.producer_memory.replace((producers, aborts));
        let memory = &mut *self.memory.borrow_mut();
        replace_part(&mut memory.producers, before.0, producers);
        replace_part(&mut memory.aborts, before.1, aborts);
    }

    pub(super) fn has_room_for_producer(&self) -> bool {
        self.context.pools.producers.has_room(PRODUCER_BYTES)
    }
}
