//! One group's state, and the one function that applies a record to it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::Bytes;
use ringlane_protocol::ProducerId;

use super::classic::ClassicRebalance;
use super::consumer::ConsumerState;
use super::members::Members;
use super::offset_table::OffsetTable;
use super::record::*;
use super::share::ShareState;
use crate::timers::Timers;

/// The struct itself, in a tree node that is half full.
pub const GROUP_BYTES: usize = 2 * size_of::<Group>();
/// The first nodes of the maps of members, which stay allocated after the last has left.
const MEMBER_MAPS_BYTES: usize = 5120;
const TIMER_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The member has been silent for too long.
    Session(Name),
    /// A member of a consumer group has not revoked its partitions, or rejoined, within its rebalance
    /// timeout.
    Rebalance(Name),
    /// A classic group has waited long enough for joins or syncs.
    ClassicRebalance,
}

/// The members' records of every type stand side by side, and not in an enum: a migration writes them
/// before the group's type changes, and a compacted log replays them in any order.
#[derive(Default)]
pub struct Group {
    // Durable: only `apply` changes these.
    metadata: Option<GroupMetadata>,
    pub members: Members,
    classic_assignments: BTreeMap<Name, Bytes>,
    current_assignments: BTreeMap<Name, CurrentAssignment>,
    targets: BTreeMap<Name, Partitions>,
    offsets: OffsetTable,
    pending_offsets: BTreeMap<PendingOffsetKey, PendingOffset>,
    share_partitions: BTreeMap<Partition, SharePartitionState>,
    /// How many members own each partition: one, except midway through replaying a compacted log.
    owners: BTreeMap<Partition, usize>,
    /// How many partitions are in the targets.
    targeted: usize,
    stored_bytes: usize,

    // Not stored, and reset on load.
    pub timers: Timers<Timer>,
    pub classic: ClassicRebalance,
    pub consumer: ConsumerState,
    pub share: ShareState,
}

impl Group {
    pub fn apply(&mut self, record: Record) {
        let bytes = &mut self.stored_bytes;
        match record {
            Record::GroupMetadata(metadata) => {
                *bytes += metadata.as_ref().map_or(0, HeapSize::heap_size);
                *bytes -= self.metadata.as_ref().map_or(0, HeapSize::heap_size);
                self.metadata = metadata;
            }
            Record::MemberMetadata(id, member_metadata) => self.members.set(id, member_metadata),
            Record::ClassicAssignment(id, assignment) => {
                drop(put(&mut self.classic_assignments, id, assignment, bytes))
            }
            Record::SharePartition(partition, state) => {
                drop(put(&mut self.share_partitions, partition, state, bytes))
            }
            Record::TargetAssignment(id, target) => {
                self.targeted += target.as_ref().map_or(0, Partitions::len);
                self.targeted -= put(&mut self.targets, id, target, bytes).map_or(0, |it| it.len());
            }
            Record::CurrentAssignment(id, current_assignment) => {
                for partition in current_assignment.iter().flat_map(CurrentAssignment::owned) {
                    *self.owners.entry(*partition).or_default() += 1;
                }
                for partition in put(&mut self.current_assignments, id, current_assignment, bytes)
                    .iter()
                    .flat_map(CurrentAssignment::owned)
                {
                    count_down(&mut self.owners, *partition);
                }
            }
            Record::PendingOffset(key, pending) => {
                drop(put(&mut self.pending_offsets, key, pending, bytes))
            }
            Record::Offset(topic, partition, offset) => self.offsets.set(topic, partition, offset),
        }
    }

    pub fn exists(&self) -> bool {
        self.metadata.is_some()
    }

    pub fn is_blank(&self) -> bool {
        self.stored_bytes == 0 && self.offsets.is_empty() && self.members.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        let has_had_members = !self.metadata().protocol_type.is_empty();
        GROUP_BYTES
            + MEMBER_MAPS_BYTES * usize::from(has_had_members)
            + self.stored_bytes
            + self.offsets.held_bytes()
            // Charged in advance, because assigning a targeted partition to its member is never refused.
            + OWNED_BYTES * self.targeted.saturating_sub(self.owners.len())
            + self.members.held_bytes()
            + self.classic.held_bytes()
            + TIMER_BYTES * self.timers.len()
    }

    /// A group that does not exist reads as an empty classic one.
    pub fn metadata(&self) -> &GroupMetadata {
        static ABSENT: GroupMetadata = GroupMetadata::SIMPLE;
        self.metadata.as_ref().unwrap_or(&ABSENT)
    }

    pub fn group_type(&self) -> GroupType {
        self.metadata().group_type()
    }

    pub fn share_partitions(&self) -> &BTreeMap<Partition, SharePartitionState> {
        &self.share_partitions
    }

    /// No members, and no rebalance under way.
    pub fn is_idle(&self) -> bool {
        self.members.is_empty()
            && matches!(
                self.metadata().classic_state(),
                None | Some(ClassicState::Empty)
            )
    }

    pub fn classic_assignment(&self, member: &str) -> Option<&Bytes> {
        self.classic_assignments.get(member)
    }

    pub fn stored_assignment(&self, member: &str) -> Option<&CurrentAssignment> {
        self.current_assignments.get(member)
    }

    pub fn current_assignment(&self, member: &str) -> &CurrentAssignment {
        static NEW: CurrentAssignment = CurrentAssignment {
            epoch: 0,
            previous_epoch: 0,
            waiting: false,
            assigned: BTreeMap::new(),
            revoking: BTreeMap::new(),
        };
        self.stored_assignment(member).unwrap_or(&NEW)
    }

    /// An empty target is not stored.
    pub fn target(&self, member: &str) -> &Partitions {
        static EMPTY: Partitions = Partitions::new();
        self.targets.get(member).unwrap_or(&EMPTY)
    }

    /// How much more memory the group would use if its target assignment had this many partitions.
    pub fn bytes_to_target(&self, partitions: usize) -> usize {
        (TARGETED_BYTES + OWNED_BYTES) * partitions.saturating_sub(self.targeted)
    }

    pub fn is_owned(&self, partition: &Partition) -> bool {
        self.owners.contains_key(partition)
    }

    /// Whether every member of a consumer group has exactly its target, and the targets are current.
    pub fn is_settled(&self) -> bool {
        let epoch = self.metadata().epoch;
        epoch == self.metadata().consumer().assignment_epoch
            && self
                .members
                .ids()
                .all(|id| self.current_assignment(id).is_settled_at(epoch))
    }

    pub fn offsets(&self) -> &OffsetTable {
        &self.offsets
    }

    pub fn pending_offsets(&self) -> &BTreeMap<PendingOffsetKey, PendingOffset> {
        &self.pending_offsets
    }

    /// The offsets that open transactions have pending for a partition.
    pub fn pending_offsets_for(&self, topic: &str, partition: i32) -> Vec<PendingOffsetKey> {
        if self.pending_offsets.is_empty() {
            return Vec::new();
        }
        let key = |producer_id| (Name::from(topic), partition, producer_id);
        let found = self
            .pending_offsets
            .range(key(ProducerId(i64::MIN))..=key(ProducerId::MAX));
        found.map(|(key, _)| key.clone()).collect()
    }

    /// For comparing a live group with a replayed one.
    #[cfg(test)]
    pub fn durable(&self) -> impl std::fmt::Debug {
        let assignments = (
            &self.classic_assignments,
            &self.current_assignments,
            &self.targets,
            &self.share_partitions,
        );
        let totals = (&self.owners, self.targeted, self.stored_bytes);
        (
            &self.metadata,
            self.members.durable(),
            assignments,
            (Vec::from_iter(self.offsets.iter()), &self.pending_offsets),
            totals,
        )
    }
}

/// Sets or removes an entry, updates `bytes`, and returns the previous value.
fn put<K: Ord, V: HeapSize>(
    map: &mut BTreeMap<K, V>,
    key: K,
    value: Option<V>,
    bytes: &mut usize,
) -> Option<V> {
    *bytes += value.as_ref().map_or(0, HeapSize::heap_size);
    let earlier = match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    *bytes -= earlier.as_ref().map_or(0, HeapSize::heap_size);
    earlier
}

pub fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    if let Entry::Occupied(mut count) = counts.entry(key) {
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }
}
