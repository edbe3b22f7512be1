//! Markers: a coordinator's side takes them to every partition of a decided transaction, and a
//! leader's side appends each once.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;

use super::coordinators::Host;
use super::receipt::Receipt;
use super::replica::Replica;
use super::{Appended, Marks, Shard, Store};
use ringlane_coordinator::transaction::{
    Action, Call, Decision, Partitions, TransactionCoordinator,
};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Marker;
use ringlane_protocol::messages::*;
use ringlane_runtime::{now, reply_channel, timeout};

/// How long a leader waits for its followers to have a marker.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(8);
/// The pause between attempts doubles from the first of these to the second. A new image ends it.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Shard {
    /// Ends once all are committed, or the coordinator's successor has to do it.
    pub(super) async fn deliver_markers(
        self: Rc<Self>,
        host: Rc<Host<TransactionCoordinator>>,
        decision: Decision,
    ) {
        let Decision {
            transactional_id,
            marker,
            mut partitions,
        } = decision;
        let mut pause = FIRST_PAUSE;
        while self.is_current(&host) {
            let index = self.image().index;
            let sent = self.by_leader(partitions).into_iter();
            let left =
                join_all(sent.map(|(node, share)| self.send_marker(node, marker, share))).await;
            partitions = Partitions::new();
            for (name, indexes) in left.into_iter().flatten() {
                partitions.entry(name).or_default().extend(indexes);
            }
            if partitions.is_empty() {
                let call = Call::For(transactional_id, Action::MarkersWritten(marker.serial));
                let partition = host.replica.log.key().partition;
                return self.call_coordinator::<TransactionCoordinator>(
                    partition,
                    call,
                    reply_channel().0,
                );
            }
            timeout(pause, self.until_image(index + 1)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Leaves out the partitions that have been deleted.
    fn by_leader(&self, partitions: Partitions) -> BTreeMap<i32, Partitions> {
        let (image, mut shares) = (self.image(), BTreeMap::<_, Partitions>::new());
        for (name, indexes) in partitions {
            let placed = |index| image.topic(&name)?.partition(index);
            for partition in indexes.into_iter().filter_map(placed) {
                let share = shares.entry(partition.leader).or_default();
                share
                    .entry(name.clone())
                    .or_default()
                    .insert(partition.index);
            }
        }
        shares
    }

    /// Returns the partitions that may not have it.
    async fn send_marker(
        self: &Rc<Self>,
        node: i32,
        marker: Marker,
        mut partitions: Partitions,
    ) -> Partitions {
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
        let response = self
            .internal_client()
            .call(node, &request, CALL_TIMEOUT)
            .await;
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

    /// Markers do not wait for room in the store: they are small, and readers wait for them.
    pub(super) fn mark_all(
        &self,
        Marks {
            markers,
            is_by_hand,
            reply,
        }: Marks,
    ) {
        let (receipt, deadline) = (Receipt::new(markers.len(), reply), now() + COMMIT_TIMEOUT);
        for (place, (key, marker)) in markers.into_iter().enumerate() {
            let marked = self.serving(key).and_then(|(replica, store)| {
                self.mark(store, &replica, marker, is_by_hand)
                    .map(|()| replica)
            });
            match marked {
                Ok(replica) => {
                    let waiter = receipt.waiter(place, Appended::default());
                    replica.when_committed(Some(deadline), waiter);
                }
                Err(code) => receipt.refuse(place, ApiError::from(code)),
            }
        }
    }

    fn mark(
        &self,
        store: &Store,
        replica: &Replica,
        mut marker: Marker,
        is_by_hand: bool,
    ) -> Result<(), ErrorCode> {
        let known = replica.log.state().last_marked(marker.producer_id);
        let (epoch, serial) = known.unwrap_or_default();
        // The serial is lost with the producer's state, when that expires or is trimmed before a refill.
        let open = replica
            .log
            .state()
            .transactions()
            .open_of(marker.producer_id);
        let is_of_earlier_epoch = open.is_some_and(|(epoch, _)| marker.producer_epoch < epoch);
        if is_by_hand {
            if marker.producer_epoch < epoch {
                return Err(ErrorCode::INVALID_PRODUCER_EPOCH);
            } else if marker.serial.0 < serial.0 {
                return Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED);
            }
            // The coordinator's own marker for the transaction, should it come, must still count.
            marker.serial = serial;
        } else if !marker.serial.is_after(serial) || is_of_earlier_epoch {
            return Ok(());
        }
        if !replica.partition.borrow().has_min_isr() {
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
        } else if store.spare_bytes_for_own_records() < 0 {
            return Err(ErrorCode::KAFKA_STORAGE_ERROR);
        }
        let time = self.time();
        replica.append(store, &mut marker.to_batch(time.ms), self.append_ms(time));
        self.count_producers(replica);
        Ok(())
    }
}
