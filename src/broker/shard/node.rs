//! What all the shards of a process share, and which of them holds a partition.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ringlane_metadata::{BrokerSession, Image, Partition};
use ringlane_protocol::Timestamp;
use ringlane_runtime::Sender;

use super::{Accounts, MemoryPlan, Message};
use crate::audit::AuditQueue;
use crate::controller::ControllerLink;
use crate::peer::Peers;
use crate::registry::RegistryLink;
use crate::remote::ObjectStores;
use crate::replication::Throttle;

pub struct NodeShared {
    pub session: BrokerSession,
    pub data_dir: PathBuf,
    pub memory: MemoryPlan,
    pub accounts: Arc<Accounts>,
    pub shards: Vec<Sender<Message>>,
    pub controller: ControllerLink,
    pub peers: Arc<Peers>,
    pub audit: Arc<AuditQueue>,
    pub registry: RegistryLink,
    pub object_stores: Arc<ObjectStores>,
    pub leader_throttle: Throttle,
    pub follower_throttle: Throttle,
    /// By mirror.
    pub mirror_throttles: Mutex<BTreeMap<String, Arc<Throttle>>>,
}

impl NodeShared {
    /// For a thread that is no shard.
    pub fn image(&self) -> Arc<Image> {
        self.controller.image().expect("the node has started")
    }

    pub fn time(&self) -> Timestamp {
        self.controller.clock().time(self.image().brokers.len()).ms
    }

    /// The shard that holds this node's replica, if it has one.
    pub fn shard_of(&self, partition: &Partition) -> Option<usize> {
        Some(partition.slot_on(self.session.node)? as usize % self.shards.len())
    }

    pub fn slot_in(&self, shard: usize, partition: &Partition) -> Option<u32> {
        partition
            .slot_on(self.session.node)
            .filter(|_| self.shard_of(partition) == Some(shard))
    }

    pub fn partitions_of<'a>(
        &'a self,
        shard: usize,
        image: &'a Image,
    ) -> impl Iterator<Item = &'a Arc<Partition>> {
        let all = image.topics().flat_map(|topic| &topic.partitions);
        all.filter(move |partition| self.shard_of(partition) == Some(shard))
    }
}
