//! Consumer groups of both protocols, from outside: their members and their committed offsets.

use std::collections::BTreeMap;

use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request, decode_embedded};

use super::error::{check, only};
use super::{Client, Error, Offsets, Result, TopicPartition, address};

/// Far above the assignment of any real member.
const ASSIGNMENT_BUDGET_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupProtocol {
    Classic,
    /// KIP-848.
    Consumer,
    /// KIP-932.
    Share,
}

impl GroupProtocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Share => "share",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Group {
    pub state: String,
    pub protocol: GroupProtocol,
    pub assignor: String,
    pub members: Vec<GroupMember>,
}

impl Group {
    pub fn is_share(&self) -> bool {
        self.protocol == GroupProtocol::Share
    }
}

#[derive(Clone, Debug)]
pub struct GroupMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub partitions: Vec<TopicPartition>,
}

pub(super) fn check_group(code: ErrorCode, message: Option<&str>, group: &str) -> Result<()> {
    check(code, message, || subject(group))
}

pub(super) fn subject(group: &str) -> String {
    format!("group {group:?}")
}

pub(super) fn partitions_of(topic: &str, indexes: &[i32]) -> Vec<TopicPartition> {
    indexes
        .iter()
        .map(|&index| TopicPartition::new(topic, index))
        .collect()
}

impl Client {
    pub(super) async fn call_coordinator<R: Request>(
        &self,
        group: &str,
        request: &R,
    ) -> Result<R::Response> {
        let find = FindCoordinatorRequest {
            key: group.to_owned(),
            key_type: 0,
            coordinator_keys: vec![group.to_owned()],
        };
        let found = self.call_any(&find).await?;
        check_group(found.error_code, found.error_message.as_deref(), group)?;
        let coordinator = match found.coordinators.first() {
            Some(found) => {
                check_group(found.error_code, found.error_message.as_deref(), group)?;
                address(&found.host, found.port)
            }
            None => address(&found.host, found.port),
        };
        self.call_address(coordinator, request).await
    }

    /// Every group of every broker, by name.
    pub async fn groups(&self) -> Result<Vec<ListedGroup>> {
        self.retry(async || {
            let mut groups = Vec::new();
            for broker in self.metadata(Some(&[]), false).await?.brokers {
                let response = self
                    .call_broker(broker.node_id, &ListGroupsRequest::default())
                    .await?;
                check(response.error_code, None, || {
                    format!("the groups of broker {}", broker.node_id)
                })?;
                groups.extend(response.groups);
            }
            groups.sort_by(|a, b| a.group_id.cmp(&b.group_id));
            Ok(groups)
        })
        .await
    }

    pub async fn group(&self, name: &str) -> Result<Group> {
        match self.group_with_offsets(name).await {
            Err(missing @ Error::NoSuchGroup(_)) => self.share_group(name).await?.ok_or(missing),
            outcome => outcome,
        }
    }

    async fn group_with_offsets(&self, name: &str) -> Result<Group> {
        self.retry(async || {
            let group = match self.consumer_group(name).await {
                Ok(group) => group,
                Err(Error::Unsupported { .. }) => return self.classic_group(name).await,
                Err(error) => match error.code() {
                    Some(ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::UNSUPPORTED_VERSION) => {
                        return self.classic_group(name).await;
                    }
                    _ => return Err(error),
                },
            };
            let member = |member: ConsumerGroupMember| GroupMember {
                id: member.member_id,
                instance_id: member.instance_id,
                client_id: member.client_id,
                host: member.client_host,
                partitions: (member.assignment.topic_partitions.iter())
                    .flat_map(|topic| partitions_of(&topic.topic_name, &topic.partitions))
                    .collect(),
            };
            Ok(Group {
                state: group.group_state,
                protocol: GroupProtocol::Consumer,
                assignor: group.assignor_name,
                members: group.members.into_iter().map(member).collect(),
            })
        })
        .await
    }

    pub(super) async fn consumer_group(&self, name: &str) -> Result<DescribedConsumerGroup> {
        let request = ConsumerGroupDescribeRequest {
            group_ids: vec![name.to_owned()],
            ..Default::default()
        };
        let group = only(self.call_coordinator(name, &request).await?.groups, || {
            subject(name)
        })?;
        check_group(group.error_code, group.error_message.as_deref(), name)?;
        Ok(group)
    }

    async fn classic_group(&self, name: &str) -> Result<Group> {
        let request = DescribeGroupsRequest {
            groups: vec![name.to_owned()],
            ..Default::default()
        };
        let group = only(self.call_coordinator(name, &request).await?.groups, || {
            subject(name)
        })?;
        // Before version 6, a missing group is described as dead.
        if group.error_code == ErrorCode::GROUP_ID_NOT_FOUND || group.group_state == "Dead" {
            return Err(Error::NoSuchGroup(name.to_owned()));
        }
        check_group(group.error_code, group.error_message.as_deref(), name)?;
        let member = |member: DescribedGroupMember| {
            // Members have no assignment during a rebalance, and other protocol types have their own format.
            let assignment =
                decode_embedded::<ConsumerProtocolAssignment>(&member.member_assignment, &mut {
                    ASSIGNMENT_BUDGET_BYTES
                });
            let topics = assignment
                .ok()
                .filter(|_| group.protocol_type == "consumer");
            let topics = topics
                .into_iter()
                .flat_map(|(_, assignment)| assignment.assigned_partitions);
            GroupMember {
                id: member.member_id,
                instance_id: member.group_instance_id,
                client_id: member.client_id,
                host: member.client_host,
                partitions: topics
                    .flat_map(|topic| partitions_of(&topic.topic, &topic.partitions))
                    .collect(),
            }
        };
        Ok(Group {
            members: group.members.into_iter().map(member).collect(),
            state: group.group_state,
            protocol: GroupProtocol::Classic,
            assignor: group.protocol_data,
        })
    }

    pub async fn delete_group(&self, name: &str) -> Result<()> {
        let request = DeleteGroupsRequest {
            groups_names: vec![name.to_owned()],
        };
        self.retry(async || {
            let result = only(self.call_coordinator(name, &request).await?.results, || {
                subject(name)
            })?;
            if result.error_code == ErrorCode::GROUP_ID_NOT_FOUND {
                return Err(Error::NoSuchGroup(name.to_owned()));
            }
            check_group(result.error_code, result.error_message.as_deref(), name)
        })
        .await
    }

    /// All that a group has committed.
    pub async fn committed(&self, group: &str) -> Result<Offsets> {
        let found = self.committed_with_metadata(group).await?.into_iter();
        Ok(found
            .map(|(partition, (offset, _))| (partition, offset))
            .collect())
    }

    pub async fn committed_with_metadata(
        &self,
        group: &str,
    ) -> Result<BTreeMap<TopicPartition, (i64, String)>> {
        let request = OffsetFetchRequest {
            group_id: group.to_owned(),
            topics: None,
            groups: vec![OffsetFetchRequestGroup {
                group_id: group.to_owned(),
                topics: None,
                ..Default::default()
            }],
            require_stable: false,
        };
        self.retry(async || {
            let response = self.call_coordinator(group, &request).await?;
            let mut offsets = BTreeMap::new();
            let mut note = |topic: &str, index, offset, metadata: &Option<String>, code| {
                if offset >= 0 {
                    let metadata = metadata.clone().unwrap_or_default();
                    offsets.insert(TopicPartition::new(topic, index), (offset, metadata));
                }
                check_group(code, None, group)
            };
            // Up to version 7 the response is for one group, whose fields are at the top level.
            check_group(response.error_code, None, group)?;
            for topic in &response.topics {
                for found in &topic.partitions {
                    note(
                        &topic.name,
                        found.partition_index,
                        found.committed_offset,
                        &found.metadata,
                        found.error_code,
                    )?;
                }
            }
            for result in &response.groups {
                check_group(result.error_code, None, group)?;
                for topic in &result.topics {
                    for found in &topic.partitions {
                        note(
                            &topic.name,
                            found.partition_index,
                            found.committed_offset,
                            &found.metadata,
                            found.error_code,
                        )?;
                    }
                }
            }
            Ok(offsets)
        })
        .await
    }

    /// Commits for a group that has no members.
    pub async fn commit(&self, group: &str, offsets: &Offsets) -> Result<()> {
        self.commit_with_metadata(group, offsets, "").await
    }

    pub async fn commit_with_metadata(
        &self,
        group: &str,
        offsets: &Offsets,
        metadata: &str,
    ) -> Result<()> {
        self.commit_as(group, "", -1, offsets, metadata).await
    }

    pub(super) async fn commit_as(
        &self,
        group: &str,
        member_id: &str,
        epoch: i32,
        offsets: &Offsets,
        metadata: &str,
    ) -> Result<()> {
        let entries = offsets.iter().map(|(partition, &committed_offset)| {
            let entry = OffsetCommitRequestPartition {
                partition_index: partition.partition,
                committed_offset,
                committed_metadata: Some(metadata.into()),
                ..Default::default()
            };
            (&partition.topic, entry)
        });
        let request = OffsetCommitRequest {
            group_id: group.to_owned(),
            generation_id_or_member_epoch: epoch,
            member_id: member_id.to_owned(),
            topics: by_topic(entries)
                .map(|(name, partitions)| OffsetCommitRequestTopic {
                    name: name.clone(),
                    partitions,
                    ..Default::default()
                })
                .collect(),
            ..Default::default()
        };
        self.retry(async || {
            let topics = self.call_coordinator(group, &request).await?.topics;
            let mut results = topics.iter().flat_map(|topic| &topic.partitions);
            results.try_for_each(|result| check_group(result.error_code, None, group))
        })
        .await
    }
}
