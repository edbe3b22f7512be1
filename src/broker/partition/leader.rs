//! A leader's rules: how far the high watermark may advance, and when the ISR shrinks or expands.
//!
//! Only the controller changes the ISR, on an AlterPartition request (KIP-497). Until its answer shows in the
//! metadata, the high watermark waits for the members of both the old ISR and the new (Kafka's maximal ISR), so
//! the answer cannot affect what is committed.

use std::time::{Duration, Instant};

use ringlane_metadata::{BrokerSession, Partition};
use ringlane_protocol::{
    BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionEpoch, TopicIdPartition,
};
use ringlane_schema::cluster::IsrChangeT;

/// The high watermark waits for a follower outside the ISR that was caught up within this time.
const NEARLY_CAUGHT_UP: Duration = Duration::from_millis(400);

/// The leader's own log.
#[derive(Clone, Copy, Debug)]
pub struct LogOffsets {
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

/// The log start offset and log end offset that are durable on a replica whose log matches the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaOffsets {
    pub start: Offset,
    pub flushed: Offset,
}

/// One partition's part of an AlterPartition request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrChange {
    pub key: TopicIdPartition,
    /// The controller ignores the change unless the partition still has this epoch.
    pub partition_epoch: PartitionEpoch,
    pub leaving: Vec<NodeId>,
    pub joining: Vec<BrokerSession>,
}

impl From<&IsrChange> for IsrChangeT {
    fn from(change: &IsrChange) -> Self {
        Self {
            partition: change.key.into(),
            epoch: change.partition_epoch.0,
            leaving: NodeId::to_raw_list(&change.leaving),
            joining: change.joining.iter().map(|&it| it.into()).collect(),
        }
    }
}

/// Orders a follower's fetches: by the registration that made them, and then by their ids.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct FetchVersion {
    broker_epoch: BrokerEpoch,
    /// Zero before the first fetch.
    fetch_id: u64,
}

struct Follower {
    node: NodeId,
    /// Earlier fetches are ignored.
    latest_fetch: FetchVersion,
    offsets: Option<ReplicaOffsets>,
    /// Kafka's `lastCaughtUpTime`: when the leader last had no more than the follower has now.
    caught_up_at: Instant,
    /// The leader's log end offset at some check, and the time of that check. It stays until the follower
    /// reaches it.
    catch_up_target: (Offset, Instant),
    /// Outside the ISR, but nearly caught up. Under steady writes it would never reach the high watermark, and
    /// so never rejoin, unless the high watermark waits for it.
    holds_high_watermark: bool,
    /// It was removed for lag, and has not reported since. It may be dead, so its old offsets must not bring it
    /// back.
    must_report_again: bool,
}

pub struct LeaderState {
    pub epoch: LeaderEpoch,
    /// The leader epoch's start offset. Earlier leaders may have committed any record before it.
    pub epoch_start: Offset,
    followers: Vec<Follower>,
    pending_isr_change: Option<IsrChange>,
}

impl LeaderState {
    pub fn new(partition: &Partition, end_offset: Offset, now: Instant) -> Self {
        let mut state = Self {
            epoch: partition.leader_epoch,
            epoch_start: end_offset,
            followers: Vec::new(),
            pending_isr_change: None,
        };
        state.update_partition(partition, end_offset, now);
        state
    }

    /// Applies a change of the partition's metadata within this leader epoch. A new partition epoch settles the
    /// pending ISR change.
    pub fn update_partition(&mut self, partition: &Partition, end_offset: Offset, now: Instant) {
        self.pending_isr_change
            .take_if(|change| change.partition_epoch != partition.partition_epoch);
        for node in partition.nodes().filter(|&node| !partition.is_led_by(node)) {
            match self
                .followers
                .iter_mut()
                .find(|follower| follower.node == node)
            {
                Some(follower) => follower.holds_high_watermark = false,
                None => self.followers.push(Follower {
                    node,
                    latest_fetch: FetchVersion::default(),
                    offsets: None,
                    caught_up_at: now,
                    catch_up_target: (end_offset, now),
                    holds_high_watermark: false,
                    must_report_again: false,
                }),
            }
        }
    }

    pub fn has_fetched(&self, node: NodeId) -> bool {
        self.followers
            .iter()
            .any(|follower| follower.node == node && follower.latest_fetch.fetch_id > 0)
    }

    /// Starts over with the follower's offsets. False if the node is not a follower, or has sent a later fetch.
    pub fn accept_fetch(&mut self, session: BrokerSession, fetch_id: u64) -> bool {
        let fetch = FetchVersion {
            broker_epoch: session.epoch,
            fetch_id,
        };
        let follower = self
            .followers
            .iter_mut()
            .find(|follower| follower.node == session.node && follower.latest_fetch < fetch);
        follower
            .map(|follower| {
                (
                    follower.latest_fetch,
                    follower.offsets,
                    follower.holds_high_watermark,
                ) = (fetch, None, false)
            })
            .is_some()
    }

    /// Records the offsets that the follower reports for its latest fetch.
    pub fn update_follower(
        &mut self,
        node: NodeId,
        ReplicaOffsets { start, flushed }: ReplicaOffsets,
    ) {
        if let Some(follower) = self
            .followers
            .iter_mut()
            .find(|follower| follower.node == node)
        {
            follower.must_report_again = false;
            let before = follower
                .offsets
                .unwrap_or(ReplicaOffsets { start, flushed });
            follower.offsets = Some(ReplicaOffsets {
                start: start.max(before.start),
                flushed: flushed.max(before.flushed),
            });
        }
    }

    pub fn follower_offsets(&self, node: NodeId) -> Option<ReplicaOffsets> {
        self.followers
            .iter()
            .find(|follower| follower.node == node)?
            .offsets
    }

    pub fn pending_isr_change(&self) -> Option<&IsrChange> {
        self.pending_isr_change.as_ref()
    }

    /// The lowest offsets in the maximal ISR, of which `flushed` is the new high watermark. `None` while
    /// nothing may be committed: the ISR is below `min.insync.replicas`, or a member is in doubt or has not
    /// fetched.
    pub fn isr_offsets(
        &self,
        partition: &Partition,
        own: ReplicaOffsets,
    ) -> Option<ReplicaOffsets> {
        let is_joining = |node| {
            self.pending_isr_change
                .iter()
                .flat_map(|change| &change.joining)
                .any(|session| session.node == node)
        };
        let counts = |follower: &&Follower| {
            partition.isr.contains(&follower.node)
                || follower.holds_high_watermark
                || is_joining(follower.node)
        };
        (partition.has_min_isr() && partition.doubted_in_isr().next().is_none()).then_some(())?;
        self.followers
            .iter()
            .filter(counts)
            .try_fold(own, |common, follower| {
                let ReplicaOffsets { start, flushed } = follower.offsets?;
                Some(ReplicaOffsets {
                    start: start.min(common.start),
                    flushed: flushed.min(common.flushed),
                })
            })
    }

    /// The offset that every replica has flushed, in the ISR or not. Compaction keeps tombstones and markers
    /// from there on.
    pub fn fully_replicated_offset(&self, high_watermark: Offset) -> Offset {
        let reached = self.followers.iter().map(|follower| {
            follower
                .offsets
                .map_or(Offset::ZERO, |offsets| offsets.flushed)
        });
        reached.fold(high_watermark, Offset::min)
    }

    /// Call at regular intervals, before [`Self::maybe_alter_isr`].
    pub fn update_caught_up_times(
        &mut self,
        partition: &Partition,
        end_offset: Offset,
        now: Instant,
        may_join: impl Fn(BrokerSession) -> bool,
    ) {
        for follower in &mut self.followers {
            let (catch_up_target, set_at) = follower.catch_up_target;
            let reached = follower
                .offsets
                .map(|offsets| offsets.flushed)
                .filter(|&flushed| flushed >= catch_up_target);
            follower.holds_high_watermark = reached.is_some()
                && !partition.isr.contains(&follower.node)
                && may_join(follower.session());
            if let Some(flushed) = reached {
                follower.caught_up_at =
                    follower
                        .caught_up_at
                        .max(if flushed >= end_offset { now } else { set_at });
                // A follower that reaches the log end of some time ago is making progress, so it is not dropped
                // for lag. It may still be far behind, so that alone does not make the high watermark wait for
                // it.
                follower.holds_high_watermark &= now - follower.caught_up_at < NEARLY_CAUGHT_UP;
                follower.catch_up_target = (end_offset, now);
            }
        }
    }

    /// Returns whether there is a new ISR change to send. Only one is pending at a time. `may_join` says
    /// whether the controller would accept a follower.
    pub fn maybe_alter_isr(
        &mut self,
        partition: &Partition,
        log: LogOffsets,
        max_lag: Duration,
        now: Instant,
        may_join: impl Fn(BrokerSession) -> bool,
    ) -> bool {
        if self.pending_isr_change.is_some() {
            return false;
        }
        let leaving = self.maybe_shrink_isr(partition, log, max_lag, now);
        let joining = self.maybe_expand_isr(partition, log, now, may_join);
        let is_changed = !leaving.is_empty() || !joining.is_empty();
        self.pending_isr_change = is_changed.then(|| IsrChange {
            key: partition.key(),
            partition_epoch: partition.partition_epoch,
            leaving,
            joining,
        });
        is_changed
    }

    /// The ISR members that lack records, and have not caught up for `replica.lag.time.max.ms`.
    fn maybe_shrink_isr(
        &mut self,
        partition: &Partition,
        log: LogOffsets,
        max_lag: Duration,
        now: Instant,
    ) -> Vec<NodeId> {
        let mut leaving = Vec::new();
        for follower in &mut self.followers {
            let is_caught_up = follower
                .offsets
                .is_some_and(|offsets| offsets.flushed >= log.end);
            if partition.isr.contains(&follower.node)
                && !is_caught_up
                && now - follower.caught_up_at > max_lag
            {
                follower.must_report_again = true;
                leaving.push(follower.node);
            }
        }
        leaving
    }

    /// The followers outside the ISR that have flushed all that this leader or an earlier one may have committed.
    /// They must also have the leader's log start offset, or deleted records would return if they became leader.
    fn maybe_expand_isr(
        &mut self,
        partition: &Partition,
        log: LogOffsets,
        now: Instant,
        may_join: impl Fn(BrokerSession) -> bool,
    ) -> Vec<BrokerSession> {
        let (needed, mut joining) = (log.high_watermark.max(self.epoch_start), Vec::new());
        for follower in &mut self.followers {
            if !partition.isr.contains(&follower.node)
                && follower
                    .offsets
                    .is_some_and(|offsets| offsets.flushed >= needed && offsets.start >= log.start)
                && !follower.must_report_again
                && may_join(follower.session())
            {
                follower.caught_up_at = now;
                joining.push(follower.session());
            }
        }
        joining
    }
}

impl Follower {
    fn session(&self) -> BrokerSession {
        BrokerSession {
            node: self.node,
            epoch: self.latest_fetch.broker_epoch,
        }
    }
}
