//! A shard's report to the node's health check, and the connectivity that the check tells it.

use std::sync::Arc;
use std::time::Instant;

use ringlane_protocol::NodeId;

use super::{Shard, Store};

#[derive(Clone, Copy, Debug, Default)]
pub struct ShardHealth {
    /// Since when changes have waited, with no commit ending.
    pub committing_since: Option<Instant>,
    pub is_disk_full: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Connectivity {
    /// Its image is current, or no controller can be changing the metadata.
    #[default]
    Informed,
    /// Its image shows that it is fenced, and names the new leaders.
    Fenced,
    /// A majority of the voters is out of reach, and may have given its partitions to other leaders.
    CutOff { from: Arc<[NodeId]> },
}

impl Shard {
    pub(super) fn health(&self) -> ShardHealth {
        let of_store = |store: &std::rc::Rc<Store>| ShardHealth {
            committing_since: store.committing_since(),
            is_disk_full: self.replicas.is_disk_full(store),
        };
        self.replicas.store().map(of_store).unwrap_or_default()
    }
}
