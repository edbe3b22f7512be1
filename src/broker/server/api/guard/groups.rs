//! Joining, describing and deleting consumer groups.

use super::*;

needs! {
    JoinGroupRequest => JoinGroupResponse: Read on Group group_id;
    SyncGroupRequest => SyncGroupResponse: Read on Group group_id;
    HeartbeatRequest => HeartbeatResponse: Read on Group group_id;
    LeaveGroupRequest => LeaveGroupResponse: Read on Group group_id;
}

pub(super) fn require_to_subscribe(
    access: &Access,
    group: &str,
    topics: &Option<Vec<String>>,
) -> Result<(), ErrorCode> {
    access.require(Read, Group, group)?;
    topics
        .iter()
        .flatten()
        .try_for_each(|topic| access.require(Describe, Topic, topic))
}

impl Guarded for ConsumerGroupHeartbeatRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ConsumerGroupHeartbeatResponse> {
        require_to_subscribe(access, &self.group_id, &self.subscribed_topic_names)
            .map_err(|error_code| with!(ConsumerGroupHeartbeatResponse { error_code }))?;
        // The coordinator limits a regular expression to the topics that the member may describe.
        pass()
    }
}

impl Guarded for ListGroupsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ListGroupsResponse> {
        if access.may_on_cluster(Describe) {
            return pass();
        }
        pass::<Self::Response>()?.and_censor(|response, access| {
            response
                .groups
                .retain(|group| access.may(Describe, Group, &group.group_id))
        })
    }
}

impl Guarded for DescribeGroupsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DescribeGroupsResponse> {
        sift::<Self::Response, _, _>(
            &mut self.groups,
            |group| access.require(Describe, Group, group),
            |group_id, error_code| {
                with!(DescribedGroup {
                    group_id,
                    error_code
                })
            },
            |response| &mut response.groups,
        )?
        .and_censor(|response, access| {
            for group in &mut response.groups {
                access.narrow(&mut group.authorized_operations, Group, &group.group_id);
            }
        })
    }
}

pub(super) fn shows_hidden_topics(access: &Access, assignment: &DescribedAssignment) -> bool {
    assignment
        .topic_partitions
        .iter()
        .any(|topic| access.require(Describe, Topic, &topic.topic_name).is_err())
}

pub(super) const HIDDEN_TOPICS: &str = "The group reads topics that the client may not describe.";

impl Guarded for ConsumerGroupDescribeRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ConsumerGroupDescribeResponse> {
        sift::<Self::Response, _, _>(
            &mut self.group_ids,
            |group| access.require(Describe, Group, group),
            |group_id, error_code| {
                with!(DescribedConsumerGroup {
                    group_id,
                    error_code
                })
            },
            |response| &mut response.groups,
        )?
        .and_censor(|response, access| {
            for group in &mut response.groups {
                access.narrow(&mut group.authorized_operations, Group, &group.group_id);
                if group
                    .members
                    .iter_mut()
                    .any(|member| reads_hidden_topics(access, member))
                {
                    *group = with!(DescribedConsumerGroup {
                        group_id: group.group_id.clone(),
                        error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                        error_message: Some(HIDDEN_TOPICS.into())
                    });
                }
            }
        })
    }
}

/// Those that only its regular expression brought in are left out instead.
fn reads_hidden_topics(access: &Access, member: &mut ConsumerGroupMember) -> bool {
    let named = &member.subscribed_topic_names;
    [&mut member.assignment, &mut member.target_assignment]
        .into_iter()
        .any(|assignment| {
            (assignment.topic_partitions).retain(|topic| {
                access.may(Describe, Topic, &topic.topic_name) || named.contains(&topic.topic_name)
            });
            shows_hidden_topics(access, assignment)
        })
}

impl Guarded for DeleteGroupsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DeleteGroupsResponse> {
        sift(
            &mut self.groups_names,
            |group| access.require(Delete, Group, group),
            |group_id, error_code| {
                with!(DeletableGroupResult {
                    group_id,
                    error_code
                })
            },
            |response| &mut response.results,
        )
    }
}
