//! OffsetFetch. The offsets of a deleted topic are never returned, even if a new topic has its name.

use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, LeaderEpoch};

use super::GroupCoordinator;
use super::offsets::{find_topic, stale_epoch_error};
use super::record::{GroupType, Name, OffsetAndMetadata};
use super::state::Group;
use crate::{Context, MetadataView};

const GROUP_ERROR_VERSION: i16 = 2;
pub const MANY_GROUPS_VERSION: i16 = 8;
/// How far a response may exceed the size of all the coordinator's state. Only a request that repeats
/// partitions can reach this limit.
const REPEAT_BYTES: usize = 1 << 20;
/// No more than an offset takes in its group, besides its metadata.
const FOUND_BYTES: usize = 24;

type Fetched = Result<Vec<OffsetFetchResponseTopics>, ErrorCode>;

impl GroupCoordinator {
    pub(super) fn fetch_offsets(
        &self,
        version: i16,
        request: &OffsetFetchRequest,
        context: &Context,
    ) -> OffsetFetchResponse {
        let mut reader = Reader {
            metadata: context.metadata,
            version,
            wants_stable: request.require_stable,
            budget: self.held_bytes() + REPEAT_BYTES,
        };
        let absent = Group::default();
        let whole_budget = reader.budget;
        response(version, request, |requested| {
            // Every attempt answers for at least one group, so a client that asks again for the rest gets them all.
            if requested.topics.is_none() && whole_budget - reader.budget > context.reply_bytes {
                return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
            }
            let group = self
                .groups
                .get(requested.group_id.as_str())
                .unwrap_or(&absent);
            check_fetcher(group, requested)?;
            match &requested.topics {
                Some(topics) => topics
                    .iter()
                    .map(|topic| reader.listed(group, topic))
                    .collect(),
                None => reader.all(group),
            }
        })
    }
}

/// Anyone may fetch offsets, but a request with a member id must carry that member's current epoch.
fn check_fetcher(group: &Group, requested: &OffsetFetchRequestGroup) -> Result<(), ErrorCode> {
    let member_id = requested.member_id.as_deref().unwrap_or_default();
    let has_member_epochs = match group.group_type() {
        GroupType::Consumer => true,
        GroupType::Classic | GroupType::Share => false,
    };
    if !has_member_epochs || (member_id.is_empty() && requested.member_epoch < 0) {
        return Ok(());
    }
    let stale = stale_epoch_error(group, member_id)?;
    if requested.member_epoch == group.current_assignment(member_id).epoch {
        Ok(())
    } else {
        Err(stale)
    }
}

struct Reader<'a> {
    metadata: &'a dyn MetadataView,
    version: i16,
    wants_stable: bool,
    budget: usize,
}

impl Reader<'_> {
    fn must_wait(&self, group: &Group, topic: &str, partition: i32) -> bool {
        self.wants_stable && !group.pending_offsets_for(topic, partition).is_empty()
    }

    fn listed(
        &mut self,
        group: &Group,
        requested: &OffsetFetchRequestTopics,
    ) -> Result<OffsetFetchResponseTopics, ErrorCode> {
        let topic = find_topic(
            self.metadata,
            self.version,
            &requested.name,
            requested.topic_id,
        );
        let name = Name::from(topic.map_or("", |it| it.name));
        let partitions = requested
            .partition_indexes
            .iter()
            .map(|&index| match topic {
                Ok(topic) if self.must_wait(group, topic.name, index) => {
                    Ok(missing(index, ErrorCode::UNSTABLE_OFFSET_COMMIT))
                }
                Ok(topic) => match (group.offsets().get(&name, index))
                    .filter(|offset| offset.topic_id == topic.id)
                {
                    Some(offset) => self.found(index, &offset),
                    None => Ok(missing(index, ErrorCode::NONE)),
                },
                Err(ErrorCode::UNKNOWN_TOPIC_ID) => Ok(missing(index, ErrorCode::UNKNOWN_TOPIC_ID)),
                Err(_) => Ok(missing(index, ErrorCode::NONE)),
            });
        Ok(OffsetFetchResponseTopics {
            name: requested.name.clone(),
            topic_id: requested.topic_id,
            partitions: partitions.collect::<Result<_, _>>()?,
        })
    }

    fn all(&mut self, group: &Group) -> Fetched {
        let mut topics: Vec<OffsetFetchResponseTopics> = Vec::new();
        for (name, index, offset) in group.offsets().iter() {
            if (self.metadata.topic_by_name(name)).is_none_or(|it| it.id != offset.topic_id) {
                continue;
            }
            if topics.last().is_none_or(|last| last.name != **name) {
                topics.push(OffsetFetchResponseTopics {
                    name: name.to_string(),
                    topic_id: offset.topic_id,
                    partitions: Vec::new(),
                });
            }
            let partition = match self.must_wait(group, name, index) {
                true => missing(index, ErrorCode::UNSTABLE_OFFSET_COMMIT),
                false => self.found(index, &offset)?,
            };
            topics
                .last_mut()
                .expect("pushed above")
                .partitions
                .push(partition);
        }
        Ok(topics)
    }

    fn found(
        &mut self,
        partition_index: i32,
        offset: &OffsetAndMetadata,
    ) -> Result<OffsetFetchResponsePartitions, ErrorCode> {
        self.budget = self
            .budget
            .checked_sub(FOUND_BYTES + offset.metadata.len())
            .ok_or(ErrorCode::INVALID_REQUEST)?;
        Ok(OffsetFetchResponsePartitions {
            partition_index,
            committed_offset: offset.offset.0,
            committed_leader_epoch: LeaderEpoch::to_raw(offset.leader_epoch),
            metadata: Some(offset.metadata.to_string()),
            error_code: ErrorCode::NONE,
        })
    }
}

fn missing(partition_index: i32, error_code: ErrorCode) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions {
        partition_index,
        committed_offset: -1,
        error_code,
        ..Default::default()
    }
}

/// Builds the response of any version from `fetch`, which sees each group in the newest form.
pub fn response(
    version: i16,
    request: &OffsetFetchRequest,
    mut fetch: impl FnMut(&OffsetFetchRequestGroup) -> Fetched,
) -> OffsetFetchResponse {
    let mut response = OffsetFetchResponse::default();
    if version >= MANY_GROUPS_VERSION {
        for requested in &request.groups {
            let (topics, error_code) = fetch(requested).map_or_else(
                |error| (Vec::new(), error),
                |topics| (topics, ErrorCode::NONE),
            );
            response.groups.push(OffsetFetchResponseGroup {
                group_id: requested.group_id.clone(),
                topics,
                error_code,
            });
        }
        return response;
    }
    let newer = |topic: &OffsetFetchRequestTopic| OffsetFetchRequestTopics {
        name: topic.name.clone(),
        partition_indexes: topic.partition_indexes.clone(),
        ..Default::default()
    };
    let requested = OffsetFetchRequestGroup {
        group_id: request.group_id.clone(),
        topics: request
            .topics
            .as_ref()
            .map(|topics| topics.iter().map(newer).collect()),
        ..Default::default()
    };
    match fetch(&requested) {
        Ok(topics) => {
            response.topics = topics
                .into_iter()
                .map(|topic| older(topic.name, topic.partitions))
                .collect()
        }
        Err(error) if version >= GROUP_ERROR_VERSION => response.error_code = error,
        Err(error) => {
            let failed = |topic: OffsetFetchRequestTopics| {
                older(
                    topic.name,
                    topic
                        .partition_indexes
                        .iter()
                        .map(|index| missing(*index, error))
                        .collect(),
                )
            };
            response.topics = requested.topics.into_iter().flatten().map(failed).collect();
        }
    }
    response
}

fn older(name: String, partitions: Vec<OffsetFetchResponsePartitions>) -> OffsetFetchResponseTopic {
    let partitions = partitions
        .into_iter()
        .map(|partition| OffsetFetchResponsePartition {
            partition_index: partition.partition_index,
            committed_offset: partition.committed_offset,
            committed_leader_epoch: partition.committed_leader_epoch,
            metadata: partition.metadata,
            error_code: partition.error_code,
        });
    OffsetFetchResponseTopic {
        name,
        partitions: partitions.collect(),
    }
}
