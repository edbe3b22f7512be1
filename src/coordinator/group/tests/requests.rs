//! Requests to the group "g", and the exchanges that many scenarios begin with.

use std::collections::BTreeSet;

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, encode_embedded};

use super::host::{Host, World};
use crate::CallId;
use crate::group::embedded;

pub const GROUP: &str = "g";
pub const SESSION_MS: u64 = 10_000;
pub const REBALANCE_MS: u64 = 30_000;
/// The defaults of the broker's settings.
pub const INITIAL_DELAY_MS: u64 = 3000;
pub const CONSUMER_SESSION_MS: u64 = 45_000;

/// Partitions by their topic's name.
pub type Named = BTreeSet<(String, i32)>;

pub fn named(topic: &str, indexes: impl IntoIterator<Item = i32>) -> Named {
    indexes
        .into_iter()
        .map(|index| (topic.into(), index))
        .collect()
}

pub fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

fn listed(partitions: &Named) -> Vec<ConsumerProtocolTopic> {
    let single = |(topic, index): &(String, i32)| ConsumerProtocolTopic {
        topic: topic.clone(),
        partitions: vec![*index],
    };
    partitions.iter().map(single).collect()
}

pub fn unlisted(topics: &[ConsumerProtocolTopic]) -> Named {
    topics
        .iter()
        .flat_map(|it| named(&it.topic, it.partitions.clone()))
        .collect()
}

pub fn protocol(name: &str, topics: &[&str], owned: &Named) -> JoinGroupRequestProtocol {
    let subscription = ConsumerProtocolSubscription {
        topics: strings(topics),
        owned_partitions: listed(owned),
        ..Default::default()
    };
    JoinGroupRequestProtocol {
        name: name.into(),
        metadata: encode_embedded(3, &subscription),
    }
}

pub fn assignment(partitions: &Named) -> Bytes {
    let assignment = ConsumerProtocolAssignment {
        assigned_partitions: listed(partitions),
        user_data: None,
    };
    encode_embedded(3, &assignment)
}

pub fn synced(response: &SyncGroupResponse) -> Named {
    assert_eq!(response.error_code, ErrorCode::NONE);
    embedded::decode::<ConsumerProtocolAssignment>(&response.assignment)
        .map_or_else(Named::new, |(_, it)| unlisted(&it.assigned_partitions))
}

/// From a consumer of the topic "t".
pub fn join(member: &str) -> JoinGroupRequest {
    JoinGroupRequest {
        group_id: GROUP.into(),
        session_timeout_ms: SESSION_MS as i32,
        rebalance_timeout_ms: REBALANCE_MS as i32,
        member_id: member.into(),
        protocol_type: "consumer".into(),
        protocols: vec![protocol("range", &["t"], &Named::new())],
        ..Default::default()
    }
}

pub fn static_join(member: &str, instance: &str) -> JoinGroupRequest {
    JoinGroupRequest {
        group_instance_id: Some(instance.into()),
        ..join(member)
    }
}

pub fn sync(member: &str, generation_id: i32, shares: &[(&str, Named)]) -> SyncGroupRequest {
    let share = |(member, partitions): &(&str, Named)| SyncGroupRequestAssignment {
        member_id: member.to_string(),
        assignment: assignment(partitions),
    };
    SyncGroupRequest {
        group_id: GROUP.into(),
        generation_id,
        member_id: member.into(),
        assignments: shares.iter().map(share).collect(),
        ..Default::default()
    }
}

pub fn heartbeat(member: &str, generation_id: i32) -> HeartbeatRequest {
    HeartbeatRequest {
        group_id: GROUP.into(),
        generation_id,
        member_id: member.into(),
        group_instance_id: None,
    }
}

pub fn leave(member: &str, instance: Option<&str>) -> LeaveGroupRequest {
    LeaveGroupRequest {
        group_id: GROUP.into(),
        member_id: member.into(),
        members: vec![MemberIdentity {
            member_id: member.into(),
            group_instance_id: instance.map(String::from),
            reason: None,
        }],
    }
}

/// A consumer-protocol heartbeat that says nothing new.
pub fn beat(member: &str, member_epoch: i32) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: member.into(),
        member_epoch,
        ..Default::default()
    }
}

/// The heartbeat with which a member joins.
pub fn enter(member: &str, topics: &[&str]) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest {
        rebalance_timeout_ms: REBALANCE_MS as i32,
        subscribed_topic_names: Some(strings(topics)),
        topic_partitions: Some(Vec::new()),
        ..beat(member, 0)
    }
}

pub fn commit(member: &str, epoch: i32, partitions: &Named, offset: i64) -> OffsetCommitRequest {
    let topic = |listed: ConsumerProtocolTopic| OffsetCommitRequestTopic {
        name: listed.topic,
        partitions: vec![OffsetCommitRequestPartition {
            partition_index: listed.partitions[0],
            committed_offset: offset,
            ..Default::default()
        }],
        ..Default::default()
    };
    OffsetCommitRequest {
        group_id: GROUP.into(),
        generation_id_or_member_epoch: epoch,
        member_id: member.into(),
        topics: listed(partitions).into_iter().map(topic).collect(),
        ..Default::default()
    }
}

/// For all of the group's offsets.
pub fn fetch() -> OffsetFetchRequest {
    let group = OffsetFetchRequestGroup {
        group_id: GROUP.into(),
        topics: None,
        ..Default::default()
    };
    OffsetFetchRequest {
        group_id: GROUP.into(),
        topics: None,
        groups: vec![group],
        require_stable: false,
    }
}

impl World {
    pub fn by_id(&self, partitions: &Named) -> Vec<TopicPartitions> {
        let single = |(topic, index): &(String, i32)| TopicPartitions {
            topic_id: self.id(topic),
            partitions: vec![*index],
        };
        partitions.iter().map(single).collect()
    }

    /// The assignment that a heartbeat brought, if it brought one.
    #[track_caller]
    pub fn given(&self, response: &ConsumerGroupHeartbeatResponse) -> Option<Named> {
        assert_eq!(response.error_code, ErrorCode::NONE);
        let topics = response.assignment.as_ref()?.topic_partitions.iter();
        Some(
            topics
                .flat_map(|it| named(self.name(it.topic_id), it.partitions.clone()))
                .collect(),
        )
    }
}

impl Host {
    /// Takes a new member through MEMBER_ID_REQUIRED, and leaves its second join waiting.
    pub fn newcomer(&mut self, request: JoinGroupRequest) -> (String, CallId) {
        let error = self.ask(request.clone());
        assert_eq!(error.error_code, ErrorCode::MEMBER_ID_REQUIRED);
        let member_id = error.member_id.clone();
        (
            error.member_id,
            self.send(JoinGroupRequest {
                member_id,
                ..request
            }),
        )
    }

    #[track_caller]
    pub fn joined(&mut self, call_id: CallId) -> JoinGroupResponse {
        self.take::<JoinGroupRequest>(call_id)
            .expect("an answer by now")
    }

    /// Forms generation 1, in which the first member leads and member `i` has partition `i` of "t".
    pub fn form<const N: usize>(&mut self, joins: [JoinGroupRequest; N]) -> [String; N] {
        let tickets = joins.map(|request| match request.group_instance_id {
            Some(_) => self.send(request),
            None => self.newcomer(request).1,
        });
        self.advance(2 * INITIAL_DELAY_MS);
        let members = tickets.map(|call_id| self.joined(call_id).member_id);
        let shares: Vec<_> = members
            .iter()
            .zip(0..)
            .map(|(id, index)| (&**id, named("t", [index])))
            .collect();
        for (member, share) in &shares {
            assert_eq!(synced(&self.ask(sync(member, 1, &shares))), *share);
        }
        members
    }

    /// A member's epoch and assignment after a consumer-protocol heartbeat, which must succeed.
    #[track_caller]
    pub fn step(&mut self, request: ConsumerGroupHeartbeatRequest) -> (i32, Option<Named>) {
        let response = self.ask(request);
        (response.member_epoch, self.world.given(&response))
    }

    pub fn report(&self, member: &str, epoch: i32, owned: &Named) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest {
            topic_partitions: Some(self.world.by_id(owned)),
            ..beat(member, epoch)
        }
    }

    /// The error code of a commit of one partition of "t".
    pub fn try_commit(&mut self, member: &str, epoch: i32, index: i32) -> ErrorCode {
        self.ask(commit(member, epoch, &named("t", [index]), 7))
            .topics[0]
            .partitions[0]
            .error_code
    }

    pub fn offsets(&mut self) -> Vec<((String, i32), i64)> {
        let group = self.ask(fetch()).groups.remove(0);
        assert_eq!(group.error_code, ErrorCode::NONE);
        let mut offsets = Vec::new();
        for topic in group.topics {
            let partitions = topic.partitions.iter();
            offsets.extend(partitions.map(|it| {
                (
                    (topic.name.clone(), it.partition_index),
                    it.committed_offset,
                )
            }));
        }
        offsets
    }

    /// The group's type and state, such as "classic Stable", or "none".
    pub fn state(&mut self) -> String {
        let groups = self.ask(ListGroupsRequest::default()).groups;
        let group = groups.iter().find(|group| group.group_id == GROUP);
        group.map_or("none".into(), |it| {
            format!("{} {}", it.group_type, it.group_state)
        })
    }
}
