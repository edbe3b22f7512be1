//! Describing share groups, and showing, altering and deleting the start offsets of their share partitions.

use std::collections::BTreeMap;

use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset};

use crate::group::admin::{ALL_OPERATIONS, state_of};
use crate::group::record::{
    GroupType, HeapSize, MemberMetadata, Name, Record, SharePartitionState,
};
use crate::group::state::Group;
use crate::group::update::GroupUpdate;
use crate::group::{GroupCoordinator, embedded};
use crate::{Context, MetadataView};

/// The name of Kafka's only share assignor.
const ASSIGNOR: &str = "simple";

impl GroupCoordinator {
    pub(in crate::group) fn describe_share(
        &self,
        request: &ShareGroupDescribeRequest,
        context: &Context,
    ) -> ShareGroupDescribeResponse {
        let describe = |id: &String| {
            let mut described = DescribedShareGroup {
                group_id: id.clone(),
                ..Default::default()
            };
            match self.find(id, GroupType::Share) {
                _ if id.is_empty() => described.error_code = ErrorCode::INVALID_GROUP_ID,
                Ok(group) => {
                    describe(group, context.metadata, &mut described);
                    if request.include_authorized_operations {
                        described.authorized_operations = ALL_OPERATIONS;
                    }
                }
                Err(message) => {
                    (described.error_code, described.error_message) =
                        (ErrorCode::GROUP_ID_NOT_FOUND, Some(message))
                }
            }
            described
        };
        ShareGroupDescribeResponse {
            groups: request.group_ids.iter().map(describe).collect(),
            ..Default::default()
        }
    }

    /// Leaves out the lag, which only each partition's leader knows.
    pub(in crate::group) fn describe_share_offsets(
        &self,
        request: &DescribeShareGroupOffsetsRequest,
        context: &Context,
    ) -> DescribeShareGroupOffsetsResponse {
        let (metadata, none) = (context.metadata, BTreeMap::new());
        let describe = |requested: &DescribeShareGroupOffsetsRequestGroup| {
            let share_partitions = self
                .groups
                .get(&*requested.group_id)
                .map_or(&none, Group::share_partitions);
            let topic = |(topic_name, partitions): (&str, &[i32])| {
                let topic_id = metadata
                    .topic_by_name(topic_name)
                    .map(|it| it.id)
                    .unwrap_or_default();
                let partition = |&partition_index: &i32| {
                    let state = share_partitions.get(&(topic_id, partition_index));
                    DescribeShareGroupOffsetsResponsePartition {
                        partition_index,
                        start_offset: Offset::to_raw(state.and_then(|it| it.start_offset)),
                        leader_epoch: state.map_or(0, |it| it.leader_epoch.0),
                        ..Default::default()
                    }
                };
                DescribeShareGroupOffsetsResponseTopic {
                    topic_name: topic_name.into(),
                    topic_id,
                    partitions: partitions.iter().map(partition).collect(),
                }
            };
            let topics = match &requested.topics {
                Some(topics) => (topics.iter())
                    .map(|it| topic((&it.topic_name, &it.partitions)))
                    .collect(),
                None => (embedded::by_topic(share_partitions.keys()).iter())
                    .filter_map(|(id, all)| Some(topic((metadata.topic_by_id(*id)?.name, all))))
                    .collect(),
            };
            DescribeShareGroupOffsetsResponseGroup {
                group_id: requested.group_id.clone(),
                topics,
                ..Default::default()
            }
        };
        DescribeShareGroupOffsetsResponse {
            groups: request.groups.iter().map(describe).collect(),
            ..Default::default()
        }
    }
}

fn describe(group: &Group, metadata: &dyn MetadataView, described: &mut DescribedShareGroup) {
    let member = |(id, member_metadata): (&Name, &MemberMetadata)| {
        let subscription = member_metadata.subscription.clone().unwrap_or_default();
        let topics = subscription
            .names()
            .filter_map(|name| metadata.topic_by_name(name));
        let assigned = topics.map(|topic| DescribedTopicPartitions {
            topic_id: topic.id,
            topic_name: topic.name.into(),
            partitions: (0..topic.partitions).collect(),
        });
        ShareGroupMember {
            member_id: id.to_string(),
            rack_id: member_metadata.rack_id.clone(),
            member_epoch: group.current_assignment(id).epoch,
            client_id: member_metadata.client_id.clone(),
            client_host: member_metadata.client_host.clone(),
            subscribed_topic_names: subscription.names().map(String::from).collect(),
            assignment: DescribedAssignment {
                topic_partitions: assigned.collect(),
            },
        }
    };
    described.group_state = state_of(group).name().into();
    described.group_epoch = group.metadata().epoch;
    described.assignment_epoch = group.metadata().epoch;
    described.assignor_name = ASSIGNOR.into();
    described.members = group.members.iter().map(member).collect();
}

impl GroupUpdate<'_> {
    fn check_empty_share(&self, may_be_new: bool) -> Result<(), ApiError> {
        self.check_share(may_be_new)?;
        if !self.group.members.is_empty() {
            return Err(ApiError::new(
                ErrorCode::NON_EMPTY_GROUP,
                "The group is not empty.",
            ));
        }
        Ok(())
    }

    /// Resets each share partition's state and its state epoch, which fences the leader's next write.
    pub fn alter_share_offsets(
        &mut self,
        request: &AlterShareGroupOffsetsRequest,
    ) -> Result<AlterShareGroupOffsetsResponse, ApiError> {
        self.check_empty_share(true)?;
        let (mut response, mut starts) =
            (AlterShareGroupOffsetsResponse::default(), BTreeMap::new());
        for requested in &request.topics {
            let topic = self.context.metadata.topic_by_name(&requested.topic_name);
            let partitions = requested.partitions.iter().map(|requested| {
                let error_code =
                    match topic.filter(|it| it.has_partition(requested.partition_index)) {
                        None => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                        Some(_) if requested.start_offset < Offset::to_raw(None) => {
                            ErrorCode::INVALID_REQUEST
                        }
                        Some(topic) => {
                            starts.insert(
                                (topic.id, requested.partition_index),
                                Offset::from_raw(requested.start_offset),
                            );
                            ErrorCode::NONE
                        }
                    };
                AlterShareGroupOffsetsResponsePartition {
                    partition_index: requested.partition_index,
                    error_code,
                    error_message: None,
                }
            });
            response
                .responses
                .push(AlterShareGroupOffsetsResponseTopic {
                    topic_name: requested.topic_name.clone(),
                    topic_id: topic.map(|it| it.id).unwrap_or_default(),
                    partitions: partitions.collect(),
                });
        }
        let new = starts
            .keys()
            .filter(|it| !self.group.share_partitions().contains_key(it));
        self.check_room(new.count() * SharePartitionState::starting_at(None).heap_size())?;
        self.create_share_group();
        for (partition, start_offset) in starts {
            let before = self.group.share_partitions().get(&partition);
            let state = SharePartitionState {
                leader_epoch: before.map_or(LeaderEpoch::ZERO, |it| it.leader_epoch),
                was_subscribed: before.is_some_and(|it| it.was_subscribed),
                ..SharePartitionState::starting_at(start_offset)
            };
            self.write(Record::SharePartition(partition, Some(state)));
        }
        Ok(response)
    }

    pub fn delete_share_offsets(
        &mut self,
        request: &DeleteShareGroupOffsetsRequest,
    ) -> Result<DeleteShareGroupOffsetsResponse, ApiError> {
        self.check_empty_share(false)?;
        let delete = |requested: &DeleteShareGroupOffsetsRequestTopic| {
            let id = self
                .context
                .metadata
                .topic_by_name(&requested.topic_name)
                .map(|it| it.id);
            let cause = match id {
                None => Some("The topic does not exist."),
                Some(id) if self.delete_share_partitions_of(id) == 0 => {
                    Some("There is no offset information to delete.")
                }
                Some(_) => None,
            };
            DeleteShareGroupOffsetsResponseTopic {
                topic_name: requested.topic_name.clone(),
                topic_id: id.unwrap_or_default(),
                error_code: cause
                    .map_or(ErrorCode::NONE, |_| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
                error_message: cause.map(String::from),
            }
        };
        Ok(DeleteShareGroupOffsetsResponse {
            responses: request.topics.iter().map(delete).collect(),
            ..Default::default()
        })
    }
}
