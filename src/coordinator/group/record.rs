//! The records of `__consumer_offsets`, decoded. Each sets one part of a group's state, or deletes it with
//! `None`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;
use ringlane_common::config::AssignorKind;
use ringlane_common::security::Principal;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::{LeaderEpoch, Offset, ProducerId, Timestamp};
use uuid::Uuid;

pub use super::metadata::*;
use super::subscription::Subscription;

/// The name of a group, member or topic, shared between the maps that mention it.
pub type Name = Rc<str>;
/// A topic id and a partition index.
pub type Partition = (Uuid, i32);
pub type Partitions = BTreeSet<Partition>;

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    GroupMetadata(Option<GroupMetadata>),
    MemberMetadata(Name, Option<MemberMetadata>),
    /// What the leader of a classic group last gave the member.
    ClassicAssignment(Name, Option<Bytes>),
    CurrentAssignment(Name, Option<CurrentAssignment>),
    /// What the assignor of a consumer group wants the member to have.
    TargetAssignment(Name, Option<Partitions>),
    Offset(Name, i32, Option<OffsetAndMetadata>),
    SharePartition(Partition, Option<SharePartitionState>),
    PendingOffset(PendingOffsetKey, Option<PendingOffset>),
}

/// A topic, a partition and a producer id.
pub type PendingOffsetKey = (Name, i32, ProducerId);

/// An offset that takes effect if its transaction commits.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingOffset {
    pub offset: OffsetAndMetadata,
    pub serial: Serial,
}

/// What a member sent about itself. All group types use it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemberMetadata {
    pub instance_id: Option<String>,
    pub rack_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<AssignorKind>,
    /// `None` for a classic member whose metadata is not a consumer's.
    pub subscription: Option<Rc<Subscription>>,
    /// Present for a member that speaks the classic protocol.
    pub classic: Option<ClassicMemberMetadata>,
    /// Its regular expression matches only the topics that this principal may describe.
    pub principal: Option<Rc<Principal>>,
}

impl MemberMetadata {
    /// Names and metadata, most preferred first.
    pub fn protocols(&self) -> &[(String, Bytes)] {
        self.classic
            .as_ref()
            .map_or(&[], |classic| &classic.protocols)
    }

    pub fn metadata(&self, protocol: &str) -> Bytes {
        let found = self.protocols().iter().find(|(name, _)| name == protocol);
        found
            .map(|(_, metadata)| metadata.clone())
            .unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassicMemberMetadata {
    pub session_timeout_ms: i32,
    /// Never empty, and no name twice.
    pub protocols: Vec<(String, Bytes)>,
}

/// A member's reconciliation state (KIP-848). The member owns the partitions of both maps, whose values are
/// the epochs at which they were assigned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CurrentAssignment {
    pub epoch: i32,
    pub previous_epoch: i32,
    /// Whether part of the member's target assignment is still owned by other members.
    pub waiting: bool,
    pub assigned: BTreeMap<Partition, i32>,
    /// The partitions that the member was told to revoke, and has not yet reported as revoked.
    pub revoking: BTreeMap<Partition, i32>,
}

impl CurrentAssignment {
    pub fn owned(&self) -> impl Iterator<Item = &Partition> {
        self.assigned.keys().chain(self.revoking.keys())
    }

    pub fn owned_since(&self, partition: &Partition) -> Option<i32> {
        self.assigned
            .get(partition)
            .or(self.revoking.get(partition))
            .copied()
    }

    pub fn is_settled_at(&self, epoch: i32) -> bool {
        self.epoch == epoch && !self.waiting && self.revoking.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct OffsetAndMetadata {
    /// Tells this topic from an earlier or later one of the same name.
    pub topic_id: Uuid,
    /// Whatever the client committed, even if negative.
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: Box<str>,
    pub committed_ms: Timestamp,
    /// Set by clients old enough to choose their own retention.
    pub expires_ms: Option<Timestamp>,
}

/// The stored state of a share partition: a share group's progress through one partition.
#[derive(Clone, Debug, PartialEq)]
pub struct SharePartitionState {
    /// The partition's leader epoch when this state was last read.
    pub leader_epoch: LeaderEpoch,
    /// Chosen at that read. Only writes that carry it are accepted. Zero until the first read.
    pub state_epoch: i64,
    /// The sequence number of the last write in this state epoch.
    pub sequence: i64,
    /// `None` until the leader applies `share.auto.offset.reset`.
    pub start_offset: Option<Offset>,
    /// An encoded `ShareSnapshot`, which only the partition's leader decodes.
    pub snapshot: Bytes,
    /// Whether a member has ever subscribed to the topic. AlterShareGroupOffsets creates share partitions
    /// without that.
    pub was_subscribed: bool,
}

impl SharePartitionState {
    pub fn starting_at(start_offset: Option<Offset>) -> Self {
        Self {
            leader_epoch: LeaderEpoch::ZERO,
            state_epoch: 0,
            sequence: 0,
            start_offset,
            snapshot: Bytes::new(),
            was_subscribed: false,
        }
    }
}

/// An estimate of the memory that a value takes, with its share of the maps and indexes it is in.
pub trait HeapSize {
    fn heap_size(&self) -> usize;
}

/// A string's header, its allocation's rounding and its part of a tree node that is half full.
const ENTRY_BYTES: usize = 64;
/// A partition in a member's target.
pub const TARGETED_BYTES: usize = 40;
/// A partition in a member's current assignment, and in the group's count of owners.
pub const OWNED_BYTES: usize = 112;

impl HeapSize for GroupMetadata {
    fn heap_size(&self) -> usize {
        let of_type = match &self.of_type {
            TypeMetadata::Classic(it) => it.protocol_name.len() + it.leader.len(),
            TypeMetadata::Consumer(_) | TypeMetadata::Share(_) => 0,
        };
        ENTRY_BYTES + self.protocol_type.len() + of_type
    }
}

impl HeapSize for Subscription {
    fn heap_size(&self) -> usize {
        4 * ENTRY_BYTES + self.heap_bytes()
    }
}

impl HeapSize for MemberMetadata {
    fn heap_size(&self) -> usize {
        let texts = [&self.client_id, &self.client_host]
            .into_iter()
            .chain(&self.rack_id)
            .chain(self.principal.as_ref().map(|it| &it.name));
        // Instance ids and protocol names are keys of indexes too.
        let indexed = self
            .instance_id
            .iter()
            .chain(self.protocols().iter().map(|(name, _)| name));
        1024 + texts.map(String::len).sum::<usize>()
            + self.principal.as_ref().map_or(0, |it| it.held_bytes())
            + indexed
                .map(|text| 2 * (ENTRY_BYTES + text.len()))
                .sum::<usize>()
            + self
                .protocols()
                .iter()
                .map(|(_, metadata)| metadata.len())
                .sum::<usize>()
            + self.subscription.as_deref().map_or(0, HeapSize::heap_size)
    }
}

impl HeapSize for Bytes {
    fn heap_size(&self) -> usize {
        2 * ENTRY_BYTES + self.len()
    }
}

impl HeapSize for CurrentAssignment {
    fn heap_size(&self) -> usize {
        512 + OWNED_BYTES * (self.assigned.len() + self.revoking.len())
    }
}

impl HeapSize for Partitions {
    fn heap_size(&self) -> usize {
        320 + TARGETED_BYTES * self.len()
    }
}

impl HeapSize for OffsetAndMetadata {
    fn heap_size(&self) -> usize {
        2 * size_of::<Self>() + self.metadata.len()
    }
}

impl PendingOffset {
    /// Room for the longest topic name, and for its entry in the index by producer.
    pub const BYTES: usize = 512;
}

impl HeapSize for PendingOffset {
    fn heap_size(&self) -> usize {
        Self::BYTES + self.offset.heap_size()
    }
}

impl HeapSize for SharePartitionState {
    fn heap_size(&self) -> usize {
        4 * ENTRY_BYTES + self.snapshot.len()
    }
}
