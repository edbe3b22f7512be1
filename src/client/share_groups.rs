//! Administering share groups (KIP-932): their members, their share partitions and their settings.

use std::collections::BTreeMap;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::error::only;
use super::groups::{GroupProtocol, check_group, partitions_of, subject};
use super::{Client, Group, GroupMember, Offsets, Result, SettingChange, TopicPartition};

const GROUP_RESOURCE: i8 = 32;

pub type SharePartitions = BTreeMap<TopicPartition, DescribeShareGroupOffsetsResponsePartition>;

impl Client {
    /// `None` if there is no such share group, or the broker has none at all.
    pub(super) async fn share_group(&self, name: &str) -> Result<Option<Group>> {
        let request = ShareGroupDescribeRequest {
            group_ids: vec![name.to_owned()],
            ..Default::default()
        };
        let group = self.retry(async || {
            let group = match self.call_coordinator(name, &request).await {
                Err(super::Error::Unsupported { .. }) => return Ok(None),
                response => only(response?.groups, || subject(name))?,
            };
            match group.error_code {
                ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::UNSUPPORTED_VERSION => Ok(None),
                code => {
                    check_group(code, group.error_message.as_deref(), name).map(|()| Some(group))
                }
            }
        });
        let member = |member: ShareGroupMember| GroupMember {
            id: member.member_id,
            instance_id: None,
            client_id: member.client_id,
            host: member.client_host,
            partitions: (member.assignment.topic_partitions.iter())
                .flat_map(|topic| partitions_of(&topic.topic_name, &topic.partitions))
                .collect(),
        };
        Ok(group.await?.map(|group| Group {
            state: group.group_state,
            protocol: GroupProtocol::Share,
            assignor: group.assignor_name,
            members: group.members.into_iter().map(member).collect(),
        }))
    }

    /// The group's share partitions that have a start offset.
    pub async fn share_partitions(&self, group: &str) -> Result<SharePartitions> {
        let request = DescribeShareGroupOffsetsRequest {
            groups: vec![DescribeShareGroupOffsetsRequestGroup {
                group_id: group.to_owned(),
                topics: None,
            }],
        };
        self.retry(async || {
            let found = only(self.call_coordinator(group, &request).await?.groups, || {
                subject(group)
            })?;
            check_group(found.error_code, found.error_message.as_deref(), group)?;
            let mut share_partitions = SharePartitions::new();
            for topic in found.topics {
                for partition in topic
                    .partitions
                    .into_iter()
                    .filter(|it| it.start_offset >= 0)
                {
                    share_partitions.insert(
                        TopicPartition::new(&topic.topic_name, partition.partition_index),
                        partition,
                    );
                }
            }
            Ok(share_partitions)
        })
        .await
    }

    /// Resets the start offsets of share partitions, for a group that has no members.
    pub async fn reset_share_partitions(&self, group: &str, offsets: &Offsets) -> Result<()> {
        let entries = offsets.iter().map(|(partition, &start_offset)| {
            let entry = AlterShareGroupOffsetsRequestPartition {
                partition_index: partition.partition,
                start_offset,
            };
            (partition.topic.clone(), entry)
        });
        let request = AlterShareGroupOffsetsRequest {
            group_id: group.to_owned(),
            topics: by_topic(entries)
                .map(
                    |(topic_name, partitions)| AlterShareGroupOffsetsRequestTopic {
                        topic_name,
                        partitions,
                    },
                )
                .collect(),
        };
        self.retry(async || {
            let response = self.call_coordinator(group, &request).await?;
            check_group(
                response.error_code,
                response.error_message.as_deref(),
                group,
            )?;
            let mut results = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partitions);
            results
                .try_for_each(|it| check_group(it.error_code, it.error_message.as_deref(), group))
        })
        .await
    }

    /// The settings that are set on the group itself, by name.
    pub async fn group_settings(&self, group: &str) -> Result<BTreeMap<String, String>> {
        const GROUP_SOURCE: i8 = 8;
        let request = DescribeConfigsRequest {
            resources: vec![DescribeConfigsResource {
                resource_type: GROUP_RESOURCE,
                resource_name: group.to_owned(),
                configuration_keys: None,
            }],
            ..Default::default()
        };
        self.retry(async || {
            let result = only(self.call_any(&request).await?.results, || subject(group))?;
            check_group(result.error_code, result.error_message.as_deref(), group)?;
            let own = result
                .configs
                .into_iter()
                .filter(|it| it.config_source == GROUP_SOURCE);
            Ok(own
                .map(|it| (it.name, it.value.unwrap_or_default()))
                .collect())
        })
        .await
    }

    /// The group need not exist.
    pub async fn change_group_settings(
        &self,
        group: &str,
        changes: &[SettingChange],
    ) -> Result<()> {
        let request = IncrementalAlterConfigsRequest {
            resources: vec![super::cluster::settings_resource(
                GROUP_RESOURCE,
                group.to_owned(),
                changes,
            )],
            validate_only: false,
        };
        self.retry(async || {
            let result = only(self.call_any(&request).await?.responses, || subject(group))?;
            check_group(result.error_code, result.error_message.as_deref(), group)
        })
        .await
    }
}
