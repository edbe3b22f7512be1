//! The encoding of the records of `__consumer_offsets`. Values are the tables of schema/group.fbs.
//!
//! Compaction compares keys byte by byte, and FlatBuffers does not promise the same bytes for the
//! same data, so keys have a fixed layout:
//!
//! ```text
//! kind: u8 | length of group id: u16 | group id | partition: i32, for offsets
//!          | producer id: i64, for pending offsets | member id or topic
//! ```
//!
//! A share partition's key ends with its partition and its topic id.
//!
//! Numbers are big-endian. Kind 0 is for the staging records of `batches.rs`. Kinds not listed
//! here are free for new group types.

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, InvalidFlatbuffer};
use ringlane_common::config::AssignorKind;
use ringlane_common::security::Principal;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::{LeaderEpoch, Offset, ProducerId, Timestamp};
use ringlane_schema::group as stored;
use uuid::Uuid;

use super::record::*;
use super::subscription::Subscription;
use crate::StoredRecord;

const GROUP_METADATA: u8 = 1;
const MEMBER_METADATA: u8 = 2;
const CLASSIC_ASSIGNMENT: u8 = 3;
const CURRENT_ASSIGNMENT: u8 = 4;
const TARGET_ASSIGNMENT: u8 = 5;
const OFFSET: u8 = 6;
const SHARE_PARTITION: u8 = 16;
const PENDING_OFFSET: u8 = 7;

/// The builder's buffer is reused, unless a rare large record has blown it up.
const KEPT_BUFFER_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("a group record has a malformed key")]
    Key,
    #[error("a group record has a malformed value: {0}")]
    Value(#[from] InvalidFlatbuffer),
    #[error("a group record has an unknown {0}; a newer version may have written it")]
    Unknown(&'static str),
}

pub fn encode(group_id: &str, record: &Record, builder: &mut FlatBufferBuilder) -> StoredRecord {
    builder.reset();
    let (kind, name, root) = match record {
        Record::GroupMetadata(metadata) => (
            GROUP_METADATA,
            "",
            metadata
                .as_ref()
                .map(|it| pack_group_metadata(it).pack(builder).as_union_value()),
        ),
        Record::MemberMetadata(id, member_metadata) => (
            MEMBER_METADATA,
            &**id,
            member_metadata
                .as_ref()
                .map(|it| pack_member_metadata(it).pack(builder).as_union_value()),
        ),
        Record::ClassicAssignment(id, bytes) => {
            let table = bytes.as_ref().map(|it| stored::ClassicAssignmentT {
                assignment: it.to_vec(),
            });
            (
                CLASSIC_ASSIGNMENT,
                &**id,
                table.map(|it| it.pack(builder).as_union_value()),
            )
        }
        Record::CurrentAssignment(id, current_assignment) => (
            CURRENT_ASSIGNMENT,
            &**id,
            current_assignment
                .as_ref()
                .map(|it| pack_current_assignment(it).pack(builder).as_union_value()),
        ),
        Record::TargetAssignment(id, target) => {
            let table = target.as_ref().map(|it| stored::TargetAssignmentT {
                partitions: it
                    .iter()
                    .map(|partition| pack_partition((partition, &0)))
                    .collect(),
            });
            (
                TARGET_ASSIGNMENT,
                &**id,
                table.map(|it| it.pack(builder).as_union_value()),
            )
        }
        Record::SharePartition(_, state) => (
            SHARE_PARTITION,
            "",
            state
                .as_ref()
                .map(|it| pack_share_partition(it).pack(builder).as_union_value()),
        ),
        Record::Offset(topic, _, offset) => (
            OFFSET,
            &**topic,
            offset
                .as_ref()
                .map(|it| pack_offset(it).pack(builder).as_union_value()),
        ),
        Record::PendingOffset((topic, ..), pending) => {
            let table = pending.as_ref().map(|it| stored::PendingOffsetT {
                offset: Box::new(pack_offset(&it.offset)),
                serial: it.serial.0,
            });
            (
                PENDING_OFFSET,
                &**topic,
                table.map(|it| it.pack(builder).as_union_value()),
            )
        }
    };
    let id_length = u16::try_from(group_id.len()).expect("group ids are checked on the way in");
    let mut key = Vec::with_capacity(7 + group_id.len() + name.len());
    key.push(kind);
    key.extend(id_length.to_be_bytes());
    key.extend(group_id.as_bytes());
    if let Record::Offset(_, partition, _) | Record::PendingOffset((_, partition, _), _) = record {
        key.extend(partition.to_be_bytes());
    }
    if let Record::PendingOffset((.., producer_id), _) = record {
        key.extend(producer_id.0.to_be_bytes());
    }
    if let Record::SharePartition((topic, partition), _) = record {
        key.extend(partition.to_be_bytes());
        key.extend(topic.as_bytes());
    }
    key.extend(name.as_bytes());
    let value = root.map(|root| {
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    });
    if builder.unfinished_data().len() > KEPT_BUFFER_BYTES {
        *builder = FlatBufferBuilder::new();
    }
    StoredRecord { key, value }
}

pub fn decode<'a>(key: &'a [u8], value: Option<&[u8]>) -> Result<(&'a str, Record), ReplayError> {
    let (&[kind, high, low], rest) = key.split_first_chunk().ok_or(ReplayError::Key)?;
    let (group_id, rest) = rest
        .split_at_checked(u16::from_be_bytes([high, low]).into())
        .ok_or(ReplayError::Key)?;
    let text = |bytes| str::from_utf8(bytes).map_err(|_| ReplayError::Key);
    let record = match kind {
        GROUP_METADATA => Record::GroupMetadata(
            root::<stored::GroupMetadata>(value)?
                .map(unpack_group_metadata)
                .transpose()?,
        ),
        MEMBER_METADATA => Record::MemberMetadata(
            text(rest)?.into(),
            root::<stored::MemberMetadata>(value)?.map(unpack_member_metadata),
        ),
        CLASSIC_ASSIGNMENT => Record::ClassicAssignment(
            text(rest)?.into(),
            root::<stored::ClassicAssignment>(value)?
                .map(|it| Bytes::copy_from_slice(it.assignment().bytes())),
        ),
        CURRENT_ASSIGNMENT => Record::CurrentAssignment(
            text(rest)?.into(),
            root::<stored::CurrentAssignment>(value)?.map(unpack_current_assignment),
        ),
        TARGET_ASSIGNMENT => Record::TargetAssignment(
            text(rest)?.into(),
            root::<stored::TargetAssignment>(value)?.map(|it| {
                it.partitions()
                    .iter()
                    .map(|it| unpack_partition(it).0)
                    .collect()
            }),
        ),
        OFFSET => {
            let (partition, topic) = rest.split_first_chunk().ok_or(ReplayError::Key)?;
            let offset = root::<stored::CommittedOffset>(value)?.map(unpack_offset);
            Record::Offset(text(topic)?.into(), i32::from_be_bytes(*partition), offset)
        }
        PENDING_OFFSET => {
            let (partition, rest) = rest.split_first_chunk().ok_or(ReplayError::Key)?;
            let (producer_id, topic) = rest.split_first_chunk().ok_or(ReplayError::Key)?;
            let pending = root::<stored::PendingOffset>(value)?.map(|it| PendingOffset {
                offset: unpack_offset(it.offset()),
                serial: Serial(it.serial()),
            });
            let (partition, producer_id) = (
                i32::from_be_bytes(*partition),
                ProducerId(i64::from_be_bytes(*producer_id)),
            );
            Record::PendingOffset((text(topic)?.into(), partition, producer_id), pending)
        }
        SHARE_PARTITION => {
            let (partition, topic) = rest.split_first_chunk().ok_or(ReplayError::Key)?;
            let topic = Uuid::from_slice(topic).map_err(|_| ReplayError::Key)?;
            let state = root::<stored::SharePartitionState>(value)?.map(unpack_share_partition);
            Record::SharePartition((topic, i32::from_be_bytes(*partition)), state)
        }
        _ => return Err(ReplayError::Unknown("kind")),
    };
    Ok((text(group_id)?, record))
}

fn root<'a, T>(value: Option<&'a [u8]>) -> Result<Option<T::Inner>, InvalidFlatbuffer>
where
    T: 'a + flatbuffers::Follow<'a> + flatbuffers::Verifiable,
{
    value.map(flatbuffers::root::<T>).transpose()
}

fn pack_group_metadata(metadata: &GroupMetadata) -> stored::GroupMetadataT {
    let mut packed = stored::GroupMetadataT {
        epoch: metadata.epoch,
        empty_since_ms: metadata.empty_since_ms.0,
        protocol_type: metadata.protocol_type.clone(),
        ..Default::default()
    };
    match &metadata.of_type {
        TypeMetadata::Classic(classic) => {
            packed.group_type = stored::GroupType::Classic;
            packed.state = match classic.state {
                ClassicState::Empty => stored::ClassicState::Empty,
                ClassicState::PreparingRebalance => stored::ClassicState::PreparingRebalance,
                ClassicState::CompletingRebalance => stored::ClassicState::CompletingRebalance,
                ClassicState::Stable => stored::ClassicState::Stable,
            };
            packed.protocol_name = classic.protocol_name.clone();
            packed.leader = classic.leader.clone();
        }
        TypeMetadata::Consumer(consumer) => {
            packed.group_type = stored::GroupType::Consumer;
            packed.assignment_epoch = consumer.assignment_epoch;
            packed.topics_hash = consumer.topics_hash;
        }
        TypeMetadata::Share(share) => {
            packed.group_type = stored::GroupType::Share;
            packed.assignment_epoch = metadata.epoch;
            packed.topics_hash = share.topics_hash;
        }
    }
    packed
}

fn unpack_group_metadata(metadata: stored::GroupMetadata) -> Result<GroupMetadata, ReplayError> {
    let topics_hash = metadata.topics_hash();
    let of_type = match metadata.group_type() {
        stored::GroupType::Classic => TypeMetadata::Classic(ClassicMetadata {
            state: match metadata.state() {
                stored::ClassicState::Empty => ClassicState::Empty,
                stored::ClassicState::PreparingRebalance => ClassicState::PreparingRebalance,
                stored::ClassicState::CompletingRebalance => ClassicState::CompletingRebalance,
                stored::ClassicState::Stable => ClassicState::Stable,
                _ => return Err(ReplayError::Unknown("phase")),
            },
            protocol_name: metadata.protocol_name().into(),
            leader: metadata.leader().into(),
        }),
        stored::GroupType::Consumer => TypeMetadata::Consumer(ConsumerMetadata {
            assignment_epoch: metadata.assignment_epoch(),
            topics_hash,
        }),
        stored::GroupType::Share => TypeMetadata::Share(ShareMetadata { topics_hash }),
        _ => return Err(ReplayError::Unknown("protocol")),
    };
    Ok(GroupMetadata {
        epoch: metadata.epoch(),
        empty_since_ms: Timestamp(metadata.empty_since_ms()),
        protocol_type: metadata.protocol_type().into(),
        of_type,
    })
}

fn pack_member_metadata(member_metadata: &MemberMetadata) -> stored::MemberMetadataT {
    let protocol = |(name, metadata): &(String, Bytes)| stored::ClassicProtocolT {
        name: name.clone(),
        metadata: metadata.to_vec(),
    };
    stored::MemberMetadataT {
        instance_id: member_metadata.instance_id.clone(),
        rack_id: member_metadata.rack_id.clone(),
        client_id: member_metadata.client_id.clone(),
        client_host: member_metadata.client_host.clone(),
        rebalance_timeout_ms: member_metadata.rebalance_timeout_ms,
        assignor: member_metadata
            .assignor
            .map(|assignor| assignor.name().into()),
        subscription: member_metadata.subscription.as_ref().map(|it| {
            Box::new(stored::SubscriptionT {
                topics: it.names().map(String::from).collect(),
                regex: it.regex().map(String::from),
            })
        }),
        principal: member_metadata.principal.as_ref().map(|it| it.name.clone()),
        principal_address: member_metadata
            .principal
            .as_ref()
            .map(|it| it.address.to_string()),
        principal_groups: (member_metadata.principal.as_ref())
            .map(|it| it.groups.to_vec())
            .filter(|it| !it.is_empty()),
        classic: member_metadata.classic.as_ref().map(|it| {
            Box::new(stored::ClassicMemberMetadataT {
                session_timeout_ms: it.session_timeout_ms,
                protocols: it.protocols.iter().map(protocol).collect(),
            })
        }),
    }
}

fn unpack_member_metadata(member_metadata: stored::MemberMetadata) -> MemberMetadata {
    let member_metadata = member_metadata.unpack();
    MemberMetadata {
        instance_id: member_metadata.instance_id,
        rack_id: member_metadata.rack_id,
        client_id: member_metadata.client_id,
        client_host: member_metadata.client_host,
        rebalance_timeout_ms: member_metadata.rebalance_timeout_ms,
        assignor: member_metadata
            .assignor
            .as_deref()
            .and_then(AssignorKind::from_name),
        subscription: member_metadata.subscription.map(|it| {
            Subscription::new(it.topics.iter().map(String::as_str), it.regex.as_deref()).into()
        }),
        principal: (member_metadata.principal)
            .zip(
                member_metadata
                    .principal_address
                    .and_then(|it| it.parse().ok()),
            )
            .map(|(name, address)| {
                Principal {
                    name,
                    address,
                    groups: member_metadata.principal_groups.unwrap_or_default().into(),
                }
                .into()
            }),
        classic: member_metadata.classic.map(|it| ClassicMemberMetadata {
            session_timeout_ms: it.session_timeout_ms,
            protocols: it
                .protocols
                .into_iter()
                .map(|it| (it.name, it.metadata.into()))
                .collect(),
        }),
    }
}

fn pack_current_assignment(current_assignment: &CurrentAssignment) -> stored::CurrentAssignmentT {
    stored::CurrentAssignmentT {
        epoch: current_assignment.epoch,
        previous_epoch: current_assignment.previous_epoch,
        waiting: current_assignment.waiting,
        assigned: current_assignment
            .assigned
            .iter()
            .map(pack_partition)
            .collect(),
        revoking: current_assignment
            .revoking
            .iter()
            .map(pack_partition)
            .collect(),
    }
}

fn unpack_current_assignment(current_assignment: stored::CurrentAssignment) -> CurrentAssignment {
    CurrentAssignment {
        epoch: current_assignment.epoch(),
        previous_epoch: current_assignment.previous_epoch(),
        waiting: current_assignment.waiting(),
        assigned: current_assignment
            .assigned()
            .iter()
            .map(unpack_partition)
            .collect(),
        revoking: current_assignment
            .revoking()
            .iter()
            .map(unpack_partition)
            .collect(),
    }
}

fn pack_offset(offset: &OffsetAndMetadata) -> stored::CommittedOffsetT {
    stored::CommittedOffsetT {
        topic: pack_topic(offset.topic_id),
        offset: offset.offset.0,
        leader_epoch: LeaderEpoch::to_raw(offset.leader_epoch),
        metadata: (!offset.metadata.is_empty()).then(|| offset.metadata.to_string()),
        committed_ms: offset.committed_ms.0,
        expires_ms: offset.expires_ms.map(|it| it.0),
    }
}

fn unpack_offset(offset: stored::CommittedOffset) -> OffsetAndMetadata {
    OffsetAndMetadata {
        topic_id: unpack_topic(offset.topic()),
        offset: Offset(offset.offset()),
        leader_epoch: LeaderEpoch::from_raw(offset.leader_epoch()),
        metadata: offset.metadata().unwrap_or_default().into(),
        committed_ms: Timestamp(offset.committed_ms()),
        expires_ms: offset.expires_ms().map(Timestamp),
    }
}

fn pack_share_partition(state: &SharePartitionState) -> stored::SharePartitionStateT {
    stored::SharePartitionStateT {
        leader_epoch: state.leader_epoch.0,
        state_epoch: state.state_epoch,
        sequence: state.sequence,
        start_offset: Offset::to_raw(state.start_offset),
        snapshot: state.snapshot.to_vec(),
        was_subscribed: state.was_subscribed,
    }
}

fn unpack_share_partition(state: stored::SharePartitionState) -> SharePartitionState {
    SharePartitionState {
        leader_epoch: LeaderEpoch(state.leader_epoch()),
        state_epoch: state.state_epoch(),
        sequence: state.sequence(),
        start_offset: Offset::from_raw(state.start_offset()),
        snapshot: Bytes::copy_from_slice(state.snapshot().bytes()),
        was_subscribed: state.was_subscribed(),
    }
}

fn pack_partition((&(topic, index), &epoch): (&Partition, &i32)) -> stored::PartitionT {
    stored::PartitionT {
        topic: pack_topic(topic),
        index,
        epoch,
    }
}

fn unpack_partition(partition: &stored::Partition) -> (Partition, i32) {
    (
        (unpack_topic(partition.topic()), partition.index()),
        partition.epoch(),
    )
}

fn pack_topic(id: Uuid) -> stored::TopicIdT {
    let (high, low) = id.as_u64_pair();
    stored::TopicIdT { high, low }
}

fn unpack_topic(id: &stored::TopicId) -> Uuid {
    Uuid::from_u64_pair(id.high(), id.low())
}
