//! OffsetCommit and OffsetDelete, and the validation of the committing member.

use std::collections::BTreeMap;

use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, ProducerId};
use uuid::Uuid;

use super::record::{
    ClassicState, GroupType, HeapSize, Name, OffsetAndMetadata, Partition, PendingOffset, Record,
    WRONG_TYPE,
};
use super::state::Group;
use super::update::GroupUpdate;
use super::{embedded, limits};
use crate::{Context, MetadataView, TopicInfo};

/// From this version of OffsetCommit, a client knows the consumer protocol's errors.
pub const MEMBER_EPOCH_VERSION: i16 = 9;
/// From this version of OffsetCommit and OffsetFetch, topics go by id.
pub const TOPIC_ID_VERSION: i16 = 10;

/// The offsets of one topic that a commit would store.
type Commits<'a> = (TopicInfo<'a>, Vec<(i32, OffsetAndMetadata)>);

pub fn find_topic<'a>(
    metadata: &'a dyn MetadataView,
    version: i16,
    name: &str,
    id: Uuid,
) -> Result<TopicInfo<'a>, ErrorCode> {
    match version >= TOPIC_ID_VERSION {
        true => metadata.topic_by_id(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID),
        false => metadata
            .topic_by_name(name)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    }
}

impl GroupUpdate<'_> {
    /// With a transaction's producer id and serial, the offsets are stored as pending.
    pub fn commit(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
        transaction: Option<(ProducerId, Serial)>,
    ) -> OffsetCommitResponse {
        let Context {
            metadata, settings, ..
        } = *self.context;
        let wall_ms = self.context.retention_start_ms();
        let expires_ms = (request.retention_time_ms != -1)
            .then(|| wall_ms.saturating_add(request.retention_time_ms));
        let mut errors = Vec::new();
        let mut commits: Vec<Commits> = Vec::new();
        for listed in &request.topics {
            let topic = match find_topic(metadata, version, &listed.name, listed.topic_id) {
                Ok(topic) => topic,
                Err(error) => {
                    errors.extend(listed.partitions.iter().map(|_| error));
                    continue;
                }
            };
            let mut offsets = Vec::with_capacity(listed.partitions.len());
            for partition in &listed.partitions {
                let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
                errors.push(if !topic.has_partition(partition.partition_index) {
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                } else if metadata.encode_utf16().count()
                    > settings.offset_metadata_max_bytes as usize
                {
                    // Kafka counts Java's characters, whatever the setting's name says.
                    ErrorCode::OFFSET_METADATA_TOO_LARGE
                } else {
                    let offset = OffsetAndMetadata {
                        topic_id: topic.id,
                        offset: Offset(partition.committed_offset),
                        leader_epoch: LeaderEpoch::from_raw(partition.committed_leader_epoch),
                        metadata: metadata.into(),
                        // A pending offset's time orders it against other transactions' offsets, and is
                        // replaced when it commits.
                        committed_ms: transaction.map_or(wall_ms, |_| self.context.wall_ms),
                        expires_ms,
                    };
                    offsets.push((partition.partition_index, offset));
                    ErrorCode::NONE
                });
            }
            if !offsets.is_empty() {
                commits.push((topic, offsets));
            }
        }
        let outcome = self
            .store_commits(version, request, commits, transaction)
            .map_or_else(|error| error.code, |()| ErrorCode::NONE);
        commit_response(
            request,
            errors.into_iter().map(|error| {
                if error == ErrorCode::NONE {
                    outcome
                } else {
                    error
                }
            }),
        )
    }

    fn store_commits(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
        commits: Vec<Commits>,
        transaction: Option<(ProducerId, Serial)>,
    ) -> Result<(), ApiError> {
        if commits.is_empty() {
            return Ok(());
        }
        let partitions = commits
            .iter()
            .flat_map(|(topic, offsets)| offsets.iter().map(|(index, _)| (topic.id, *index)));
        self.check_committer(version, request, partitions, transaction.is_some())?;
        let (mut written, mut growth) = (0, 0);
        for (topic, offsets) in &commits {
            growth += self.group.offsets().growth(&topic.name.into(), offsets);
            for (_, offset) in offsets {
                written += self.id.len() + topic.name.len() + offset.heap_size();
                growth += transaction.map_or(0, |_| PendingOffset::BYTES + offset.heap_size());
            }
        }
        if written > limits::WRITE_BYTES {
            return Err(ErrorCode::INVALID_COMMIT_OFFSET_SIZE.into());
        }
        self.check_room(growth)?;
        if !self.group.exists() {
            self.edit_metadata(|_| {});
        }
        for (topic, offsets) in commits {
            let name: Name = topic.name.into();
            for (index, offset) in offsets {
                match transaction {
                    Some((producer_id, serial)) => {
                        let key = (name.clone(), index, producer_id);
                        self.write(Record::PendingOffset(
                            key,
                            Some(PendingOffset { offset, serial }),
                        ));
                    }
                    None => {
                        self.delete_pending_offsets(&name, index);
                        self.write(Record::Offset(name.clone(), index, Some(offset)));
                    }
                }
            }
        }
        Ok(())
    }

    /// A later commit or deletion overrides a transaction's pending offset, even if that transaction then
    /// commits.
    fn delete_pending_offsets(&mut self, topic: &str, partition: i32) {
        for key in self.group.pending_offsets_for(topic, partition) {
            self.write(Record::PendingOffset(key, None));
        }
    }

    fn check_committer(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
        mut partitions: impl Iterator<Item = Partition>,
        is_transactional: bool,
    ) -> Result<(), ApiError> {
        let epoch = request.generation_id_or_member_epoch;
        // Producers from before KIP-447 send no member id or generation.
        let is_anonymous =
            is_transactional && request.member_id.is_empty() && request.group_instance_id.is_none();
        if epoch < 0 && (self.group.is_idle() || is_anonymous) {
            return Ok(());
        }
        if !self.group.exists() {
            return Err(if version >= MEMBER_EPOCH_VERSION {
                ErrorCode::GROUP_ID_NOT_FOUND
            } else {
                ErrorCode::ILLEGAL_GENERATION
            }
            .into());
        }
        let is_classic = match self.group.group_type() {
            GroupType::Classic => true,
            GroupType::Consumer => false,
            GroupType::Share => unreachable!("{WRONG_TYPE}"),
        };
        if is_classic {
            let member = self.classic_member(
                &request.member_id,
                request.group_instance_id.as_deref(),
                epoch,
            )?;
            if is_transactional {
                return Ok(());
            } else if self.group.metadata().classic().state == ClassicState::CompletingRebalance {
                return Err(ErrorCode::REBALANCE_IN_PROGRESS.into());
            }
            self.renew_session(&member);
            return Ok(());
        }
        let stale = stale_epoch_error(self.group, &request.member_id)?;
        if stale == ErrorCode::STALE_MEMBER_EPOCH && version < MEMBER_EPOCH_VERSION {
            return Err(ErrorCode::UNSUPPORTED_VERSION.into());
        }
        // A commit can race with a heartbeat that bumps the epoch. It is still valid for partitions that the
        // member has owned since its epoch (KIP-1251).
        let current_assignment = self.group.current_assignment(&request.member_id);
        let owned_then = |partition| {
            current_assignment
                .owned_since(&partition)
                .is_some_and(|since| since <= epoch)
        };
        if epoch == current_assignment.epoch
            || (epoch < current_assignment.epoch && partitions.all(owned_then))
        {
            return Ok(());
        }
        Err(stale.into())
    }

    pub fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
    ) -> Result<OffsetDeleteResponse, ApiError> {
        if !self.group.exists() {
            return Err(ErrorCode::GROUP_ID_NOT_FOUND.into());
        }
        if !self.group.is_idle() && self.group.metadata().protocol_type != embedded::CONSUMER {
            return Err(ErrorCode::NON_EMPTY_GROUP.into());
        }
        let subscribed = self.subscribed_topics();
        let mut response = OffsetDeleteResponse::default();
        for listed in &request.topics {
            let topic = self.context.metadata.topic_by_name(&listed.name);
            let name = Name::from(listed.name.as_str());
            let mut partitions = Vec::with_capacity(listed.partitions.len());
            for &OffsetDeleteRequestPartition { partition_index } in &listed.partitions {
                let error_code = match topic.filter(|topic| topic.has_partition(partition_index)) {
                    None => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                    Some(topic)
                        if subscribed
                            .as_ref()
                            .is_none_or(|topics| topics.contains_key(&topic.id)) =>
                    {
                        ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC
                    }
                    Some(_) => ErrorCode::NONE,
                };
                if error_code == ErrorCode::NONE {
                    self.delete_pending_offsets(&listed.name, partition_index);
                }
                if error_code == ErrorCode::NONE
                    && self.group.offsets().get(&name, partition_index).is_some()
                {
                    self.write(Record::Offset(name.clone(), partition_index, None));
                }
                partitions.push(OffsetDeleteResponsePartition {
                    partition_index,
                    error_code,
                });
            }
            response.topics.push(OffsetDeleteResponseTopic {
                name: listed.name.clone(),
                partitions,
            });
        }
        Ok(response)
    }

    /// `None` if the members might be reading any topic.
    pub fn subscribed_topics(&mut self) -> Option<BTreeMap<Uuid, i32>> {
        self.group
            .members
            .knows_all_subscriptions()
            .then(|| self.all_topics())
    }
}

/// The error for a member of a consumer group whose epoch is wrong. `Err` if there is no such member.
pub fn stale_epoch_error(group: &Group, member_id: &str) -> Result<ErrorCode, ErrorCode> {
    let member_metadata = group
        .members
        .get(member_id)
        .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
    Ok(if member_metadata.classic.is_some() {
        ErrorCode::ILLEGAL_GENERATION
    } else {
        ErrorCode::STALE_MEMBER_EPOCH
    })
}

/// Takes an error for each partition of the request, in order.
pub fn commit_response(
    request: &OffsetCommitRequest,
    mut errors: impl Iterator<Item = ErrorCode>,
) -> OffsetCommitResponse {
    let topics = request
        .topics
        .iter()
        .map(|topic| OffsetCommitResponseTopic {
            name: topic.name.clone(),
            topic_id: topic.topic_id,
            partitions: (topic.partitions.iter().zip(&mut errors))
                .map(|(partition, error_code)| OffsetCommitResponsePartition {
                    partition_index: partition.partition_index,
                    error_code,
                })
                .collect(),
        });
    OffsetCommitResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}
