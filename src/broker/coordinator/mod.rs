//! Runs the group and transaction coordinators on the partitions of their internal topics that this shard
//! leads. The coordinators themselves are state machines, in the `ringlane_coordinator` crate.

mod host;
mod marker_sender;
mod runtime;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use host::CoordinatorHost;
use ringlane_common::metrics::Metrics;
use ringlane_coordinator::transaction::{self, Answer, TransactionCoordinator};
use ringlane_coordinator::{Coordinator, GroupCoordinator};
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC};
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{Budget, spawn};
use runtime::CoordinatorRuntime;

use crate::replica::ReplicaManager;
use crate::shard::{Pools, ShardClient, ShardContext};

/// What the runtime needs to know of a kind of coordinator.
pub trait CoordinatorKind: Coordinator {
    const TOPIC: &str;

    fn pool(pools: &Pools) -> &Budget;
    /// Takes a committed reply to [`HOST_TASK`](ringlane_coordinator::HOST_TASK). The coordinator may be
    /// borrowed, so this must yield before it calls it.
    fn start_task(
        _runtime: Rc<CoordinatorRuntime<Self>>,
        _host: Rc<CoordinatorHost<Self>>,
        _task: Self::Reply,
    ) {
    }
}

impl CoordinatorKind for GroupCoordinator {
    const TOPIC: &str = GROUPS_TOPIC;

    fn pool(pools: &Pools) -> &Budget {
        &pools.groups
    }
}

impl CoordinatorKind for TransactionCoordinator {
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn pool(pools: &Pools) -> &Budget {
        &pools.transactions
    }

    fn start_task(
        runtime: Rc<CoordinatorRuntime<Self>>,
        host: Rc<CoordinatorHost<Self>>,
        task: transaction::Reply,
    ) {
        if let Ok(Answer::Decided(decision)) = task {
            spawn(runtime.deliver_markers(host, decision));
        }
    }
}

pub struct Coordinators {
    pub groups: Rc<CoordinatorRuntime<GroupCoordinator>>,
    pub transactions: Rc<CoordinatorRuntime<TransactionCoordinator>>,
}

impl Coordinators {
    pub fn new(
        context: &Rc<ShardContext>,
        replicas: &Rc<ReplicaManager>,
        client: &ShardClient,
    ) -> Self {
        Self {
            groups: CoordinatorRuntime::new(context.clone(), replicas.clone(), client.clone()),
            transactions: CoordinatorRuntime::new(
                context.clone(),
                replicas.clone(),
                client.clone(),
            ),
        }
    }

    /// Call after the image's topics or ACLs have changed, and the replicas have taken their new roles.
    pub fn on_metadata_change(&self, any_deleted: bool) {
        self.groups.on_metadata_change(any_deleted);
        self.transactions.on_metadata_change(any_deleted);
    }

    /// Call when a replica has changed its role with no change to the image.
    pub fn on_role_change(&self, key: TopicIdPartition) {
        self.groups.on_role_change(key);
        self.transactions.on_role_change(key);
    }

    pub fn unload_all(&self) {
        self.groups.unload_all();
        self.transactions.unload_all();
    }

    pub fn measure(&self, metrics: &mut Metrics) {
        metrics.groups = self.groups.total(GroupCoordinator::group_count) as u64;
        metrics.transactional_ids =
            self.transactions.total(TransactionCoordinator::id_count) as u64;
    }
}
