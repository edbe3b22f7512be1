//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::metadata::GroupState;
use super::record::{
    ClassicState, GroupType, MemberMetadata, Name, Partition, Record, TypeMetadata,
};
use super::state::Group;
use super::update::GroupUpdate;
use super::{GroupCoordinator, embedded, limits};
use crate::{Context, MetadataView};

/// Before this version of DescribeGroups, a group that does not exist is Dead but no error.
const NOT_FOUND_VERSION: i16 = 6;
/// Without an authorizer everyone may Read, Delete, Describe, DescribeConfigs and AlterConfigs.
pub const ALL_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8 | 1 << 10 | 1 << 11;

impl GroupCoordinator {
    pub(super) fn list(&self, request: &ListGroupsRequest) -> ListGroupsResponse {
        let fits =
            |filter: &[String], name: &str| filter.is_empty() || filter.iter().any(|it| it == name);
        let mut request = request.clone();
        normalize_filters(&mut request);
        let groups = self.groups.iter().map(|(id, group)| ListedGroup {
            group_id: id.to_string(),
            protocol_type: group.metadata().protocol_type.clone(),
            group_state: state_of(group).name().into(),
            group_type: group.group_type().name().into(),
        });
        let groups = groups.filter(|group| {
            fits(&request.states_filter, &group.group_state)
                && fits(&request.types_filter, &group.group_type)
        });
        ListGroupsResponse {
            groups: groups.collect(),
            ..Default::default()
        }
    }

    pub(super) fn describe_classic(
        &self,
        version: i16,
        request: &DescribeGroupsRequest,
    ) -> DescribeGroupsResponse {
        let describe = |id: &String| {
            let mut described = DescribedGroup {
                group_id: id.clone(),
                group_state: "Dead".into(),
                ..Default::default()
            };
            match self.find(id, GroupType::Classic) {
                Ok(group) => describe_classic(group, &mut described),
                Err(message) if version >= NOT_FOUND_VERSION => {
                    (described.error_code, described.error_message) =
                        (ErrorCode::GROUP_ID_NOT_FOUND, Some(message));
                }
                Err(_) => {}
            }
            if request.include_authorized_operations && described.error_code == ErrorCode::NONE {
                described.authorized_operations = ALL_OPERATIONS;
            }
            described
        };
        DescribeGroupsResponse {
            groups: request.groups.iter().map(describe).collect(),
            ..Default::default()
        }
    }

    pub(super) fn describe_consumer(
        &self,
        request: &ConsumerGroupDescribeRequest,
        context: &Context,
    ) -> ConsumerGroupDescribeResponse {
        let describe = |id: &String| {
            let mut described = DescribedConsumerGroup {
                group_id: id.clone(),
                ..Default::default()
            };
            match self.find(id, GroupType::Consumer) {
                _ if id.is_empty() => described.error_code = ErrorCode::INVALID_GROUP_ID,
                Ok(group) => {
                    describe_consumer(group, context, &mut described);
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
        ConsumerGroupDescribeResponse {
            groups: request.group_ids.iter().map(describe).collect(),
            ..Default::default()
        }
    }

    /// Clients try one describe API and, on GROUP_ID_NOT_FOUND, the other.
    pub(super) fn find(&self, id: &str, protocol: GroupType) -> Result<&Group, String> {
        // The message must fit a string of the protocol, however long the id.
        let shown = &id[..id.floor_char_boundary(limits::ID_BYTES)];
        match self.groups.get(id) {
            Some(group) if group.group_type() == protocol => Ok(group),
            Some(_) => Err(format!("Group {shown} is not a {} group.", protocol.name())),
            None => Err(format!("Group {shown} not found.")),
        }
    }

    pub(super) fn delete(
        &mut self,
        request: &DeleteGroupsRequest,
        context: &Context,
    ) -> DeleteGroupsResponse {
        let mut written = 0;
        let delete = |id: &String| {
            let error_code = match self.groups.get(id.as_str()) {
                None => ErrorCode::GROUP_ID_NOT_FOUND,
                Some(group) if !group.is_idle() => ErrorCode::NON_EMPTY_GROUP,
                // Clients retry this error, so each call writes a bounded number of tombstones.
                Some(_) if written > limits::WRITE_BYTES => ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
                Some(_) => {
                    let earlier = self.common.effects.records.len();
                    self.update_group(id, context, |update| update.delete_group());
                    let tombstones = &self.common.effects.records[earlier..];
                    written += tombstones.iter().map(|it| it.key.len()).sum::<usize>();
                    ErrorCode::NONE
                }
            };
            DeletableGroupResult {
                group_id: id.clone(),
                error_code,
                error_message: None,
            }
        };
        DeleteGroupsResponse {
            results: request.groups_names.iter().map(delete).collect(),
            ..Default::default()
        }
    }
}

impl GroupUpdate<'_> {
    /// Deletes a group that has no members.
    pub fn delete_group(&mut self) {
        let offsets = self.group.offsets().iter();
        let tombstones: Vec<Record> = offsets
            .map(|(topic, index, _)| Record::Offset(topic.clone(), index, None))
            .chain(
                self.group
                    .pending_offsets()
                    .keys()
                    .map(|key| Record::PendingOffset(key.clone(), None)),
            )
            .collect();
        tombstones.into_iter().for_each(|record| self.write(record));
        self.delete_share_partitions(|_| true);
        self.write(Record::GroupMetadata(None));
        self.refuse_all_waiting(ErrorCode::UNKNOWN_MEMBER_ID);
    }
}

/// Reduces the filters to known names that select the same groups, because the request is copied to every
/// partition.
pub fn normalize_filters(request: &mut ListGroupsRequest) {
    for filter in [&mut request.states_filter, &mut request.types_filter] {
        if !filter.is_empty() {
            let is_asked =
                |name: &&str| filter.iter().any(|it| it.trim().eq_ignore_ascii_case(name));
            // The blank name selects nothing, whereas a filter without names would select all.
            let known = GroupState::NAMES.iter().chain(GroupType::NAMES).copied();
            let names = known.filter(is_asked).chain([""]);
            *filter = names.map(String::from).collect();
        }
    }
}

pub fn state_of(group: &Group) -> GroupState {
    let metadata = group.metadata();
    match &metadata.of_type {
        TypeMetadata::Classic(classic) => match classic.state {
            ClassicState::Empty => GroupState::Empty,
            ClassicState::PreparingRebalance => GroupState::PreparingRebalance,
            ClassicState::CompletingRebalance => GroupState::CompletingRebalance,
            ClassicState::Stable => GroupState::Stable,
        },
        TypeMetadata::Consumer(_) | TypeMetadata::Share(_) if group.members.is_empty() => {
            GroupState::Empty
        }
        TypeMetadata::Consumer(consumer) if metadata.epoch != consumer.assignment_epoch => {
            GroupState::Assigning
        }
        TypeMetadata::Consumer(_) if !group.is_settled() => GroupState::Reconciling,
        TypeMetadata::Consumer(_) | TypeMetadata::Share(_) => GroupState::Stable,
    }
}

fn describe_classic(group: &Group, described: &mut DescribedGroup) {
    let metadata = group.metadata();
    let is_stable = metadata.classic().state == ClassicState::Stable;
    described.group_state = state_of(group).name().into();
    described.protocol_type = metadata.protocol_type.clone();
    if is_stable {
        described.protocol_data = metadata.classic().protocol_name.clone();
    }
    for (id, member_metadata) in group.members.iter() {
        let mut member = DescribedGroupMember {
            member_id: id.to_string(),
            group_instance_id: member_metadata.instance_id.clone(),
            client_id: member_metadata.client_id.clone(),
            client_host: member_metadata.client_host.clone(),
            ..Default::default()
        };
        if is_stable {
            member.member_metadata = member_metadata.metadata(&metadata.classic().protocol_name);
            member.member_assignment = group.classic_assignment(id).cloned().unwrap_or_default();
        }
        described.members.push(member);
    }
}

fn describe_consumer(group: &Group, context: &Context, described: &mut DescribedConsumerGroup) {
    let member = |(id, member_metadata): (&Name, &MemberMetadata)| {
        let subscription = member_metadata.subscription.clone().unwrap_or_default();
        ConsumerGroupMember {
            member_id: id.to_string(),
            instance_id: member_metadata.instance_id.clone(),
            rack_id: member_metadata.rack_id.clone(),
            member_epoch: group.current_assignment(id).epoch,
            client_id: member_metadata.client_id.clone(),
            client_host: member_metadata.client_host.clone(),
            subscribed_topic_names: subscription.names().map(String::from).collect(),
            subscribed_topic_regex: Some(subscription.regex().unwrap_or_default().into()),
            assignment: describe_partitions(
                group.current_assignment(id).assigned.keys(),
                context.metadata,
            ),
            target_assignment: describe_partitions(group.target(id), context.metadata),
            member_type: member_metadata.classic.is_none().into(),
        }
    };
    described.group_state = state_of(group).name().into();
    described.group_epoch = group.metadata().epoch;
    described.assignment_epoch = group.metadata().consumer().assignment_epoch;
    described.assignor_name = group
        .members
        .elect_assignor(&context.settings.group_consumer_assignors)
        .name()
        .into();
    described.members = group.members.iter().map(member).collect();
}

fn describe_partitions<'a>(
    partitions: impl IntoIterator<Item = &'a Partition>,
    metadata: &dyn MetadataView,
) -> DescribedAssignment {
    let named = |(topic_id, partitions)| {
        Some(DescribedTopicPartitions {
            topic_id,
            topic_name: metadata.topic_by_id(topic_id)?.name.into(),
            partitions,
        })
    };
    DescribedAssignment {
        topic_partitions: embedded::by_topic(partitions)
            .into_iter()
            .filter_map(named)
            .collect(),
    }
}
