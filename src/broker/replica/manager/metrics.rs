//! Read-only summaries of a shard's replicas, for metrics, health checks and the controller.

use ringlane_common::metrics::Metrics;
use ringlane_protocol::TopicIdPartition;
use ringlane_schema::peer::{DiskUsageT, ReplicaSizeT};

use super::ReplicaManager;

impl ReplicaManager {
    /// A shard without a store has lost all of its replicas.
    pub fn damaged_replicas(&self) -> Vec<TopicIdPartition> {
        if self.store.is_none() {
            let image = self.context.image();
            let placed = self.context.node.partitions_of(self.context.index, &image);
            return placed.map(|partition| partition.key()).collect();
        }
        let replicas = self.replicas.borrow();
        let damaged = replicas.iter().filter(|(_, it)| it.log.is_damaged());
        damaged.map(|(&key, _)| key).collect()
    }

    /// The disk's size and free space, and the sizes of this shard's replicas.
    pub fn disk_usage(&self) -> Option<DiskUsageT> {
        let disk = self.store.as_ref()?.disk();
        let replicas = self.replicas.borrow();
        let sizes = replicas.iter().map(|(&key, replica)| ReplicaSizeT {
            partition: key.into(),
            bytes: replica.log.size_bytes(),
        });
        Some(DiskUsageT {
            session: self.context.node.session.into(),
            total_bytes: disk.total_bytes().ok()?,
            free_bytes: disk.free_bytes().ok()?,
            replicas: sizes.collect(),
        })
    }

    pub fn measure(&self, metrics: &mut Metrics) {
        let replicas = self.replicas.borrow();
        let leaders = || replicas.values().filter(|replica| replica.is_leader());
        let led = || leaders().map(|replica| replica.partition());
        metrics.offline_partitions = self.damaged_replicas().len() as u64;
        metrics.partitions = match self.store {
            Some(_) => replicas.len() as u64,
            None => metrics.offline_partitions,
        };
        metrics.leaders = leaders().count() as u64;
        metrics.under_replicated_partitions = led()
            .filter(|partition| partition.isr.len() < partition.replication_factor())
            .count() as u64;
        metrics.under_min_in_sync_partitions =
            led().filter(|partition| !partition.has_min_isr()).count() as u64;
        metrics.open_transactions = leaders()
            .map(|replica| replica.log.producer_state().transactions().open_count() as u64)
            .sum();
        metrics.producers = replicas
            .values()
            .map(|replica| replica.log.producer_state().count() as u64)
            .sum();
        metrics.stored_bytes = replicas
            .values()
            .map(|replica| replica.log.size_bytes())
            .sum();
        metrics.disk_spare_bytes = self.spare_disk_bytes();
    }
}
