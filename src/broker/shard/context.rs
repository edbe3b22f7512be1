//! What all of a shard's components share: its identity, metadata image, clock, memory pools and counters.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::metrics::Metrics;
use ringlane_metadata::{ClusterVersion, Image, Partition, Time, Topic};
use ringlane_protocol::{ApiError, ErrorCode, Timestamp, TopicIdPartition};
use ringlane_runtime::{Budget, Signal, timeout};

use super::traffic::Traffic;
use super::{Connectivity, NodeShared, Pools};
use crate::controller::{ControllerRequest, ControllerResponse};
use crate::partition::RejectedBatches;

const LARGE_REPLIES: usize = 4;

/// Where requests for a partition go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub key: TopicIdPartition,
    pub shard: usize,
}

pub struct ShardContext {
    pub index: usize,
    pub node: Arc<NodeShared>,
    pub pools: Pools,
    /// Counts the calls whose reply is built before its size is known.
    pub large_replies: Budget,
    pub metrics: RefCell<Metrics>,
    pub traffic: RefCell<Traffic>,
    /// Batches rejected by this shard's connections, by topic name, and by its replicas, by topic id.
    pub rejected_batches: RefCell<RejectedBatches>,
    image: RefCell<Arc<Image>>,
    image_changed: Signal,
    connectivity: RefCell<Connectivity>,
    connectivity_changed: Signal,
    is_stopping: Cell<bool>,
}

impl ShardContext {
    pub(super) fn new(index: usize, node: Arc<NodeShared>, image: Arc<Image>) -> Self {
        Self {
            index,
            pools: Pools::new(&node.accounts),
            large_replies: Budget::new(LARGE_REPLIES),
            node,
            metrics: RefCell::default(),
            traffic: RefCell::default(),
            rejected_batches: RefCell::default(),
            image: RefCell::new(image),
            image_changed: Signal::default(),
            connectivity: RefCell::default(),
            connectivity_changed: Signal::default(),
            is_stopping: Cell::new(false),
        }
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    /// Saves the atomic operations of [`Self::image`], but must not be held across an await.
    pub fn image_ref(&self) -> Ref<'_, Arc<Image>> {
        self.image.borrow()
    }

    pub fn image_changed(&self) -> &Signal {
        &self.image_changed
    }

    /// Returns the previous image.
    pub(super) fn replace_image(&self, image: Arc<Image>) -> Arc<Image> {
        let before = self.image.replace(image);
        self.image_changed.notify();
        before
    }

    /// All shards share the image, so one of them runs this.
    pub(super) async fn charge_image_forever(self: Rc<Self>) {
        let mut charge = self.pools.metadata.overdraw(0);
        loop {
            let (bytes, index) = (self.image_ref().held_bytes(), self.image_ref().index);
            charge.resize(bytes);
            self.until_image(index + 1).await;
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.get()
    }

    pub(super) fn begin_stopping(&self) {
        self.is_stopping.set(true);
    }

    pub async fn until_image(&self, index: u64) {
        self.image_changed
            .until(|| self.image.borrow().index >= index)
            .await;
    }

    /// Returns once this shard's image shows the controller request's effect.
    pub async fn request(
        &self,
        request: ControllerRequest,
        time_limit: Duration,
    ) -> Result<ControllerResponse, ApiError> {
        let answer = self
            .node
            .controller
            .ask(request, time_limit)
            .await
            .ok_or_else(ApiError::controller_timed_out)?;
        timeout(time_limit, self.until_image(answer.index))
            .await
            .ok_or_else(ApiError::controller_timed_out)?;
        match answer.response {
            ControllerResponse::ErrorResponse(refusal) => {
                Err(ApiError::new(ErrorCode(refusal.code), refusal.message))
            }
            response => Ok(response),
        }
    }

    /// Finds the shard that holds this node's replica of a partition.
    pub fn route(&self, topic: &Topic, partition: i32) -> Result<Route, ErrorCode> {
        let placed = topic
            .partition(partition)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let shard = self
            .node
            .shard_of(placed)
            .ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)?;
        Ok(Route {
            key: placed.key(),
            shard,
        })
    }

    /// For logs. A topic that has been deleted goes by its id.
    pub fn topic_name(&self, key: TopicIdPartition) -> String {
        let image = self.image.borrow();
        let topic = image.topic_by_id(key.topic_id);
        topic.map_or_else(|| key.topic_id.to_string(), |it| it.name.to_string())
    }

    pub fn time(&self) -> Time {
        let node_count = self.image.borrow().brokers.len();
        self.node.controller.clock().time(node_count)
    }

    /// Whether all nodes, and this one's data directory, accept append times and producer snapshots.
    pub fn has_cluster_version_2(&self) -> bool {
        self.image.borrow().version() >= ClusterVersion::V2
    }

    /// The append time to store and replicate. `None` leaves it to be assigned later, when the clock can be
    /// trusted.
    pub fn append_ms(&self, time: Time) -> Option<Timestamp> {
        time.checked_ms().filter(|_| self.has_cluster_version_2())
    }

    /// Whether a replica that may have been elected leader is unreachable. What is appended here could then be
    /// truncated.
    pub fn is_cut_off_from(&self, partition: &Partition) -> bool {
        matches!(&*self.connectivity.borrow(), Connectivity::CutOff { from }
            if from.iter().any(|&node| partition.is_candidate(node)))
    }

    pub fn connectivity(&self) -> Connectivity {
        self.connectivity.borrow().clone()
    }

    pub async fn until_isolated(&self) {
        let is_isolated = || *self.connectivity.borrow() != Connectivity::Informed;
        self.connectivity_changed.until(is_isolated).await;
    }

    pub(super) fn set_connectivity(&self, connectivity: Connectivity) {
        self.connectivity.replace(connectivity);
        self.connectivity_changed.notify();
    }
}
