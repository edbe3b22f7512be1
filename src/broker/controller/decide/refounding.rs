//! Refounding a cluster on one node's metadata, after most voters have lost theirs.
//!
//! That metadata may be behind by any number of entries. So every counter that must never repeat jumps past
//! any value that the lost quorum can have reached, and the replicas that are left compare their logs before
//! one leads. The tests are in `tests/quorum.rs`.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_metadata::{Broker, ClusterVersion, Doubt, Image, LogEnd, Partition, Replica};
use ringlane_protocol::{
    BrokerEpoch, LeaderEpoch, NodeId, PartitionEpoch, Timestamp, TopicIdPartition,
};
use ringlane_schema::cluster::{BrokerState, ExclusionT, MetadataRecordT, ProducerIdsT, VersionT};
use uuid::Uuid;

/// Added to the log index, which is also the source of broker epochs, and to the next producer id. It covers
/// four million blocks of producer ids.
const COUNTER_MARGIN: i64 = 1 << 32;
/// Added to leader and partition epochs: a million elections. An epoch has 31 bits, which leaves room for
/// 1,900 refoundings.
const EPOCH_MARGIN: i32 = 1 << 20;

/// The high half of a Raft term, which is 0 until a cluster is refounded, and rises each time.
pub fn founding_of(term: u64) -> u64 {
    term >> 32
}

/// The first term of a cluster that is refounded at `now_ms`, on a log that was at `term`.
pub fn refounded_term(term: u64, now_ms: Timestamp) -> u64 {
    let seconds = u32::try_from(now_ms.0 / 1000).unwrap_or(0);
    (founding_of(term) + 1).max(seconds.into()) << 32
}

/// A log in the survivor's directory.
#[derive(Clone, Debug)]
pub struct HeldLog {
    pub slot: u32,
    pub end: LogEnd,
}

pub struct Refounding<'a> {
    /// The survivor's image, with every entry of its log applied.
    pub image: &'a Image,
    pub last_index: u64,
    pub held: &'a BTreeMap<TopicIdPartition, HeldLog>,
    /// Other voters that still have their directories. Nodes that do not vote are taken to have theirs.
    pub intact: &'a BTreeSet<NodeId>,
    /// Counters also rise with this, in case the survivor has missed an earlier refounding.
    pub now_ms: Timestamp,
}

/// Whether a partition waits to hear where this node's log ends.
pub(super) fn lacks_log_ends_of(image: &Image, node: NodeId) -> bool {
    let mut doubts = image.partitions().flat_map(|partition| &partition.doubts);
    doubts.any(|doubt| doubt.node == node && doubt.end.is_none())
}

impl Refounding<'_> {
    /// Whether the node can only come back with an empty directory.
    pub fn is_lost(&self, node: NodeId) -> bool {
        let is_given_up = |broker: &Broker| {
            (broker.is_voter && !self.intact.contains(&node))
                || self.image.check_directory(broker).is_err()
        };
        let broker = self.image.brokers.get(&node);
        node != self.image.node_id && broker.is_none_or(|it| is_given_up(it))
    }

    /// The image to go on from. The survivor is its only voter, and no node is live.
    pub fn image(&self) -> Image {
        let index = self.counter_after(self.last_index as i64);
        let end = self.counter_after(self.image.producer_ids_end);
        let number = ClusterVersion::LATEST.number();
        let mut changes = vec![
            MetadataRecordT::Version(Box::new(VersionT { number })),
            MetadataRecordT::ProducerIds(Box::new(ProducerIdsT { end })),
        ];
        for before in self.image.brokers.values() {
            let mut broker = Broker {
                epoch: BrokerEpoch(index),
                incarnation: 0,
                // Another node votes again once it has registered with itself in its `--voters`.
                is_voter: before.id == self.image.node_id,
                state: BrokerState::Fenced,
                ..(**before).clone()
            };
            if self.is_lost(broker.id) {
                // The lost node gets a Raft id that no log has, so that nothing is sent to its old log.
                broker.member = fastrand::u64(1..);
                changes.push(MetadataRecordT::Exclusion(Box::new(ExclusionT {
                    directory: broker.directory.into(),
                    is_lost: true,
                })));
            }
            changes.push(broker.into());
        }
        for before in self.image.partitions() {
            let after = self.partition(before);
            after.assert_may_follow(Some(before));
            changes.push(MetadataRecordT::from(&after));
        }
        let (mut image, mut touched) = (self.image.clone(), Vec::<Uuid>::new());
        for change in changes {
            (image.apply(change, &mut touched)).expect("it changes only what the image has");
        }
        image.index = index as u64;
        image
    }

    fn counter_after(&self, known: i64) -> i64 {
        (known + COUNTER_MARGIN).max(self.now_ms.0 * 1000)
    }

    fn epoch_after(&self, known: i32) -> i32 {
        let by_time = i32::try_from(self.now_ms.0 / 10_000).unwrap_or(0);
        known.saturating_add(EPOCH_MARGIN).max(by_time)
    }

    /// The lost replicas become the adding replicas of a reassignment. So the partition serves without them,
    /// and returns to its usual `min.insync.replicas` once they have been copied again.
    fn partition(&self, before: &Partition) -> Partition {
        let (own, held) = (self.image.node_id, self.held.get(&before.key()));
        let last_epoch = held.and_then(|log| log.end.epoch).unwrap_or_default();
        let mut after = Partition {
            leader: None,
            leader_epoch: LeaderEpoch(self.epoch_after(before.leader_epoch.max(last_epoch).0)),
            partition_epoch: PartitionEpoch(self.epoch_after(before.partition_epoch.0)),
            // The controller raises it to what the topic's settings ask of the replicas that are left.
            min_isr: 1,
            elr: Vec::new(),
            doubts: Vec::new(),
            ..before.clone()
        };
        // A log that the survivor holds becomes a replica, in its present slot, or the next start would
        // delete it. The image may lack it if the last entries moved it to nodes that are now lost, or if the
        // shards acted on a later image. Test: `a_log_that_the_last_entries_moved_off_the_survivor_is_kept`.
        if let Some(&HeldLog { slot, .. }) = held {
            match after.replicas.iter_mut().find(|it| it.node == own) {
                Some(replica) => replica.slot = slot,
                None => after.replicas.push(Replica { node: own, slot }),
            }
        }
        let kept = Vec::from_iter(after.nodes().filter(|&node| !self.is_lost(node)));
        let any_is_complete = kept.iter().any(|&node| before.is_candidate(node));
        let may_lead =
            |&node: &NodeId| node == own || before.is_candidate(node) || !any_is_complete;
        after.isr = kept.iter().copied().filter(may_lead).collect();
        if after.isr.is_empty() {
            return after;
        }
        if after.isr.len() > 1 {
            let doubt = |&node: &NodeId| Doubt { node, end: None };
            after.doubts = after.isr.iter().map(doubt).collect();
        }
        let is_to_fill = |node: &NodeId| {
            !after.isr.contains(node)
                && (!kept.contains(node) || before.adding_replicas.contains(node))
        };
        after.adding_replicas = after.nodes().filter(is_to_fill).collect();
        if after.target_replicas.is_empty()
            && (!after.adding_replicas.is_empty() || after.replicas != before.replicas)
        {
            after.target_replicas = before.nodes().collect();
        }
        after
    }
}
