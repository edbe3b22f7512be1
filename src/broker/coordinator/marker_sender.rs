//! Sends a decided transaction's markers to the leaders of its partitions, with WriteTxnMarkers. Kafka's
//! TransactionMarkerChannelManager. The leaders' side is in `replica::manager::markers`.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use ringlane_coordinator::transaction::{
    Action, Call, Decision, Partitions, TransactionCoordinator,
};
use ringlane_protocol::batch::Marker;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, NodeId};
use ringlane_runtime::{reply_channel, timeout};

use super::CoordinatorRuntime;
use super::host::CoordinatorHost;

const CALL_TIMEOUT: Duration = Duration::from_secs(8);
/// The pause between attempts doubles from the first of these to the second. A new image ends it.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl CoordinatorRuntime<TransactionCoordinator> {
    /// Retries until every marker is committed, or this coordinator is unloaded. Its successor then sends them
    /// again.
    pub(super) async fn deliver_markers(
        self: Rc<Self>,
        host: Rc<CoordinatorHost<TransactionCoordinator>>,
        decision: Decision,
    ) {
        let Decision {
            transactional_id,
            marker,
            mut partitions,
        } = decision;
        let mut pause = FIRST_PAUSE;
        while self.is_current(&host) {
            let index = self.context.image().index;
            let sent = self.by_leader(partitions).into_iter();
            let left = join_all(sent.map(|(leader, partitions_of_node)| {
                self.send_marker(leader, marker, partitions_of_node)
            }))
            .await;
            partitions = Partitions::new();
            for (name, indexes) in left.into_iter().flatten() {
                partitions.entry(name).or_default().extend(indexes);
            }
            if partitions.is_empty() {
                let call = Call::For(transactional_id, Action::MarkersWritten(marker.serial));
                let partition = host.replica.log.key().partition;
                return self.call(partition, call, reply_channel().0);
            }
            timeout(pause, self.context.until_image(index + 1)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Leaves out the partitions that have been deleted. Those without a leader are under `None`.
    fn by_leader(&self, partitions: Partitions) -> BTreeMap<Option<NodeId>, Partitions> {
        let (image, mut by_leader) = (self.context.image(), BTreeMap::<_, Partitions>::new());
        for (name, indexes) in partitions {
            let placed = |index| image.topic(&name)?.partition(index);
            for partition in indexes.into_iter().filter_map(placed) {
                let partitions_of_node = by_leader.entry(partition.leader).or_default();
                partitions_of_node
                    .entry(name.clone())
                    .or_default()
                    .insert(partition.index);
            }
        }
        by_leader
    }

    /// Returns the partitions that may still lack the marker.
    async fn send_marker(
        &self,
        leader: Option<NodeId>,
        marker: Marker,
        mut partitions: Partitions,
    ) -> Partitions {
        let Some(leader) = leader else {
            return partitions;
        };
        let topics = partitions
            .iter()
            .map(|(name, indexes)| WritableTxnMarkerTopic {
                name: name.clone(),
                partition_indexes: indexes.iter().copied().collect(),
            });
        let request = WriteTxnMarkersRequest {
            markers: vec![WritableTxnMarker {
                producer_id: marker.producer_id,
                producer_epoch: marker.producer_epoch,
                transaction_result: marker.commits,
                topics: topics.collect(),
                coordinator_epoch: marker.serial.0,
                ..Default::default()
            }],
        };
        let response = self.client.call(leader, &request, CALL_TIMEOUT).await;
        for topic in response
            .into_iter()
            .flat_map(|it| it.markers)
            .flat_map(|it| it.topics)
        {
            let written = topic
                .partitions
                .iter()
                .filter(|it| it.error_code == ErrorCode::NONE);
            if let Some(indexes) = partitions.get_mut(&topic.name) {
                for partition in written {
                    indexes.remove(&partition.partition_index);
                }
            }
        }
        partitions.retain(|_, indexes| !indexes.is_empty());
        partitions
    }
}
