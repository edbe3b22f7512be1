//! The cluster itself: its nodes and voters, leader elections (KIP-460), and reassignments (KIP-455).

use std::collections::BTreeMap;
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::error::check;
use super::{Client, Error, Result, SettingChange, TopicPartition};

/// Long enough for an election. Without a quorum, a broker holds the request for much longer.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const SET_OPERATION: i8 = 0;
const DELETE_OPERATION: i8 = 1;

/// Each partition's nodes, the preferred leader first.
pub type Assignment = BTreeMap<TopicPartition, Vec<i32>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Election {
    Preferred = 0,
    Unclean = 1,
}

/// A reassignment that is under way.
pub struct Reassignment {
    pub target: Vec<i32>,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

pub(super) fn features_request() -> ApiVersionsRequest {
    ApiVersionsRequest {
        client_software_name: "ringlane".into(),
        client_software_version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    }
}

/// A node's disk. Old versions of Kafka do not tell its size.
pub struct DiskUsage {
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// The node should get no new replicas (KIP-1066).
    pub is_cordoned: bool,
    pub replicas: BTreeMap<TopicPartition, u64>,
}

fn named<T>(partition: &TopicPartition, item: T) -> (String, T) {
    (partition.topic.clone(), item)
}

fn indexes_by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> impl Iterator<Item = (String, Vec<i32>)> {
    by_topic(
        partitions
            .into_iter()
            .map(|partition| named(partition, partition.partition)),
    )
}

pub(super) fn settings_resource(
    resource_type: i8,
    resource_name: String,
    changes: &[SettingChange],
) -> IncrementalAlterConfigsResource {
    let change = |(name, value): &SettingChange| IncrementalAlterableConfig {
        name: name.clone(),
        config_operation: value.as_ref().map_or(DELETE_OPERATION, |_| SET_OPERATION),
        value: value.clone(),
    };
    IncrementalAlterConfigsResource {
        resource_type,
        resource_name,
        configs: changes.iter().map(change).collect(),
    }
}

/// A topic that is gone has no settings left to change.
fn check_settings(response: IncrementalAlterConfigsResponse) -> Result<()> {
    let results = response.responses.into_iter();
    results
        .filter(|result| result.error_code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
        .try_for_each(|result| {
            check(result.error_code, result.error_message.as_deref(), || {
                format!("the settings of {:?}", result.resource_name)
            })
        })
}

impl Client {
    /// The nodes in order of id, including fenced ones if the broker can list them (KIP-1073).
    pub async fn nodes(&self) -> Result<Vec<DescribeClusterBroker>> {
        let request = DescribeClusterRequest {
            include_fenced_brokers: true,
            ..Default::default()
        };
        self.retry(async || {
            let mut response = self.call_any(&request).await?;
            let message = response.error_message.as_deref();
            check(response.error_code, message, || "the cluster".to_owned())?;
            response.brokers.sort_by_key(|node| node.broker_id);
            Ok(response.brokers)
        })
        .await
    }

    /// The cluster version. `None` from a broker that states none: Kafka, or the first release of Ringlane.
    pub async fn cluster_version(&self) -> Result<Option<i16>> {
        let request = features_request();
        let response = self.retry(async || self.call_any(&request).await).await?;
        check(response.error_code, None, || {
            "the cluster version".to_owned()
        })?;
        let mut features = response.finalized_features.iter();
        let found = features.find(|feature| feature.name == CLUSTER_VERSION_FEATURE);
        Ok(found.map(|feature| feature.max_version_level))
    }

    /// The controller quorum, or `None` if no controller answers. Fails if no ACL lets the client ask.
    pub async fn quorum(&self) -> Result<Option<DescribeQuorumResponsePartition>> {
        let request = DescribeQuorumRequest {
            topics: vec![DescribeQuorumRequestTopic {
                topic_name: METADATA_TOPIC.to_owned(),
                partitions: vec![DescribeQuorumRequestPartition { partition_index: 0 }],
            }],
        };
        let answer = tokio::time::timeout(QUORUM_TIMEOUT, self.call_any(&request));
        let Ok(Ok(response)) = answer.await else {
            return Ok(None);
        };
        if response.error_code == ErrorCode::CLUSTER_AUTHORIZATION_FAILED {
            check(response.error_code, None, || "the quorum".to_owned())?;
        }
        let mut logs = response.topics.into_iter().flat_map(|it| it.partitions);
        Ok(logs.find(|log| log.error_code.is_ok()))
    }

    /// The outcome for each partition that needed an election.
    pub async fn elect(
        &self,
        election: Election,
        partitions: &[TopicPartition],
    ) -> Result<Vec<(TopicPartition, Result<()>)>> {
        let topics = indexes_by_topic(partitions)
            .map(|(topic, partitions)| ElectLeadersTopic { topic, partitions });
        let request = ElectLeadersRequest {
            election_type: election as i8,
            topic_partitions: Some(topics.collect()),
            timeout_ms: self.broker_timeout_ms(),
        };
        let response = self
            .retry(async || {
                let response = self.call_any(&request).await?;
                check(response.error_code, None, || "the election".to_owned())?;
                Ok(response)
            })
            .await?;
        let mut outcomes = Vec::new();
        for topic in response.replica_election_results {
            for result in topic.partition_result {
                let partition = TopicPartition::new(&topic.topic, result.partition_id);
                if result.error_code != ErrorCode::ELECTION_NOT_NEEDED {
                    let message = result.error_message.as_deref();
                    let outcome = check(result.error_code, message, || partition.to_string());
                    outcomes.push((partition, outcome));
                }
            }
        }
        Ok(outcomes)
    }

    pub async fn start_reassignments(&self, targets: &Assignment) -> Result<()> {
        let targets = targets.iter();
        self.alter_reassignments(targets.map(|(partition, nodes)| (partition, Some(nodes.clone()))))
            .await
    }

    pub async fn cancel_reassignments(&self, partitions: &[TopicPartition]) -> Result<()> {
        self.alter_reassignments(partitions.iter().map(|partition| (partition, None)))
            .await
    }

    async fn alter_reassignments(
        &self,
        moves: impl Iterator<Item = (&TopicPartition, Option<Vec<i32>>)>,
    ) -> Result<()> {
        let entries = moves.map(|(partition, replicas)| {
            let entry = ReassignablePartition {
                partition_index: partition.partition,
                replicas,
            };
            named(partition, entry)
        });
        let request = AlterPartitionReassignmentsRequest {
            timeout_ms: self.broker_timeout_ms(),
            allow_replication_factor_change: true,
            topics: by_topic(entries)
                .map(|(name, partitions)| ReassignableTopic { name, partitions })
                .collect(),
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            let message = response.error_message.as_deref();
            check(response.error_code, message, || "the move".to_owned())?;
            for topic in &response.responses {
                for result in &topic.partitions {
                    if result.error_code != ErrorCode::NO_REASSIGNMENT_IN_PROGRESS {
                        check(result.error_code, result.error_message.as_deref(), || {
                            TopicPartition::new(&topic.name, result.partition_index).to_string()
                        })?;
                    }
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn reassignments(&self) -> Result<BTreeMap<TopicPartition, Reassignment>> {
        let request = ListPartitionReassignmentsRequest {
            timeout_ms: self.broker_timeout_ms(),
            topics: None,
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            let message = response.error_message.as_deref();
            check(response.error_code, message, || "the moves".to_owned())?;
            let mut moves = BTreeMap::new();
            for topic in response.topics {
                for mut ongoing in topic.partitions {
                    let removing = ongoing.removing_replicas;
                    ongoing.replicas.retain(|node| !removing.contains(node));
                    moves.insert(
                        TopicPartition::new(&topic.name, ongoing.partition_index),
                        Reassignment {
                            target: ongoing.replicas,
                            adding: ongoing.adding_replicas,
                            removing,
                        },
                    );
                }
            }
            Ok(moves)
        })
        .await
    }

    /// The bytes that one node holds of each of these partitions that it has.
    pub async fn replica_sizes(
        &self,
        node: i32,
        partitions: impl IntoIterator<Item = &TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, u64>> {
        Ok(self.disk_usage(node, partitions).await?.replicas)
    }

    /// A node's disk space, and the sizes of its replicas of `partitions`.
    pub async fn disk_usage(
        &self,
        node: i32,
        partitions: impl IntoIterator<Item = &TopicPartition>,
    ) -> Result<DiskUsage> {
        let topics = indexes_by_topic(partitions)
            .map(|(topic, partitions)| DescribableLogDirTopic { topic, partitions });
        let request = DescribeLogDirsRequest {
            topics: Some(topics.collect()),
        };
        let directories = self.call_broker(node, &request).await?.results;
        let sum = |bytes: fn(&DescribeLogDirsResult) -> i64| {
            let each = directories.iter().map(|it| u64::try_from(bytes(it)).ok());
            each.reduce(|sum, next| sum?.checked_add(next?))?
        };
        let mut usage = DiskUsage {
            total_bytes: sum(|it| it.total_bytes),
            free_bytes: sum(|it| it.usable_bytes),
            is_cordoned: directories.iter().all(|it| it.is_cordoned),
            replicas: BTreeMap::new(),
        };
        for topic in directories.into_iter().flat_map(|found| found.topics) {
            usage
                .replicas
                .extend(topic.partitions.iter().map(|replica| {
                    (
                        TopicPartition::new(&topic.name, replica.partition_index),
                        replica.partition_size.max(0) as u64,
                    )
                }));
        }
        Ok(usage)
    }

    pub async fn change_settings_of_topics(
        &self,
        topics: impl IntoIterator<Item = (&str, Vec<SettingChange>)>,
    ) -> Result<()> {
        let resources = topics
            .into_iter()
            .map(|(name, changes)| settings_resource(TOPIC_RESOURCE, name.to_owned(), &changes));
        let request = IncrementalAlterConfigsRequest {
            resources: resources.collect(),
            validate_only: false,
        };
        self.retry(async || check_settings(self.call_any(&request).await?))
            .await
    }

    /// Kafka accepts a node's own settings only on that node. If the node is down, another is asked.
    pub async fn change_node_settings(&self, node: i32, changes: &[SettingChange]) -> Result<()> {
        let request = IncrementalAlterConfigsRequest {
            resources: vec![settings_resource(
                BROKER_RESOURCE,
                node.to_string(),
                changes,
            )],
            validate_only: false,
        };
        self.retry(async || match self.call_broker(node, &request).await {
            Err(Error::Connect { .. } | Error::UnknownBroker(_)) => {
                check_settings(self.call_any(&request).await?)
            }
            answer => check_settings(answer?),
        })
        .await
    }

    pub async fn unregister(&self, node: i32, is_forced: bool) -> Result<()> {
        let request = UnregisterBrokerRequest {
            broker_id: node,
            is_forced,
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            // The node itself may have been asked, and have ended before it could answer.
            if response.error_code == ErrorCode::BROKER_ID_NOT_REGISTERED {
                return Ok(());
            }
            let message = response.error_message.as_deref();
            check(response.error_code, message, || format!("node {node}"))
        })
        .await
    }
}
