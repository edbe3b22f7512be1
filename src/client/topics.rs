//! Topics: finding, creating, growing and deleting them, and their settings.

use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use uuid::Uuid;

use super::cluster::{TOPIC_RESOURCE, settings_resource};
use super::error::{check, only};
use super::{Backoff, Client, Error, Result, TopicPartition};

/// Kafka gives the same error while it auto-creates a topic and when it never will, so the wait is bounded.
const CREATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
    pub internal: bool,
    /// In the order of their indexes.
    pub partitions: Vec<MetadataResponsePartition>,
}

/// `None` leaves a choice to the broker.
pub struct NewTopic<'a> {
    pub name: &'a str,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub settings: &'a [(String, String)],
}

/// A setting's name with its new value, or with `None` to return it to its default.
pub type SettingChange = (String, Option<String>);

pub(super) fn subject(topic: &str) -> String {
    format!("topic {topic:?}")
}

impl Topic {
    fn from_metadata(mut topic: MetadataResponseTopic) -> Result<Self> {
        let name = topic.name.unwrap_or_default();
        check_topic(topic.error_code, None, &name)?;
        topic
            .partitions
            .sort_by_key(|partition| partition.partition_index);
        Ok(Self {
            name,
            id: topic.topic_id,
            internal: topic.is_internal,
            partitions: topic.partitions,
        })
    }

    pub fn partition(&self, index: i32) -> Result<&MetadataResponsePartition> {
        let found = usize::try_from(index)
            .ok()
            .and_then(|index| self.partitions.get(index));
        found.ok_or_else(|| Error::NoSuchPartition {
            topic: self.name.clone(),
            partition: index,
            count: self.partitions.len(),
        })
    }

    /// The partitions with these indexes, or all of them if none is named.
    pub fn select(&self, indexes: &[i32]) -> Result<Vec<TopicPartition>> {
        let mut indexes = indexes.to_vec();
        if indexes.is_empty() {
            indexes.extend(0..self.partitions.len() as i32);
        }
        indexes.sort_unstable();
        indexes.dedup();
        let named = |index| {
            self.partition(index)
                .map(|_| TopicPartition::new(&self.name, index))
        };
        indexes.into_iter().map(named).collect()
    }

    /// The partitions that have a leader, and so can tell their offsets.
    pub fn led_partitions(&self) -> Vec<TopicPartition> {
        let led = self
            .partitions
            .iter()
            .filter(|partition| partition.leader_id >= 0);
        led.map(|partition| TopicPartition::new(&self.name, partition.partition_index))
            .collect()
    }

    pub(super) fn leader(&self, index: i32) -> Result<i32> {
        let leader = self.partition(index)?.leader_id;
        if leader < 0 {
            let partition = TopicPartition::new(&self.name, index);
            check(ErrorCode::LEADER_NOT_AVAILABLE, None, || {
                partition.to_string()
            })?;
        }
        Ok(leader)
    }
}

/// A missing topic is final here, although producers and consumers would wait for it.
fn check_topic(code: ErrorCode, message: Option<&str>, name: &str) -> Result<()> {
    if code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
        return Err(Error::NoSuchTopic(name.to_owned()));
    }
    check(code, message, || subject(name))
}

impl Client {
    /// Every topic, by name.
    pub async fn topics(&self) -> Result<Vec<Topic>> {
        let mut topics: Vec<Topic> = self
            .retry(async || {
                let topics = self.metadata(None, false).await?.topics;
                topics.into_iter().map(Topic::from_metadata).collect()
            })
            .await?;
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    pub async fn topic(&self, name: &str) -> Result<Topic> {
        self.retry(async || self.topic_once(name, false).await)
            .await
    }

    pub(super) async fn topic_once(&self, name: &str, create: bool) -> Result<Topic> {
        let response = self.metadata(Some(&[name]), create).await?;
        Topic::from_metadata(only(response.topics, || subject(name))?)
    }

    /// Waits for a topic that was just created. With `create`, the broker may auto-create it.
    pub async fn await_topic(&self, name: &str, create: bool) -> Result<Topic> {
        let mut backoff = Backoff::new(self.timeout().min(CREATION_TIMEOUT));
        loop {
            match self
                .retry(async || self.topic_once(name, create).await)
                .await
            {
                Err(missing @ Error::NoSuchTopic(_)) => {
                    tokio::time::sleep(backoff.pause(Duration::ZERO).ok_or(missing)?).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Creates a topic and waits until it can be used. The result tells what the broker chose.
    pub async fn create_topic(
        &self,
        topic: &NewTopic<'_>,
        dry_run: bool,
    ) -> Result<CreatableTopicResult> {
        let setting = |(name, value): &(String, String)| CreatableTopicConfig {
            name: name.clone(),
            value: Some(value.clone()),
        };
        let request = CreateTopicsRequest {
            topics: vec![CreatableTopic {
                name: topic.name.to_owned(),
                num_partitions: topic.partitions.unwrap_or(-1),
                replication_factor: topic.replication_factor.unwrap_or(-1),
                assignments: Vec::new(),
                configs: topic.settings.iter().map(setting).collect(),
            }],
            timeout_ms: self.broker_timeout_ms(),
            validate_only: dry_run,
        };
        let created = self
            .retry(async || {
                let response = self.call_any(&request).await?;
                let result = only(response.topics, || subject(topic.name))?;
                self.wait_for_quota(result.error_code, response.throttle_time_ms)
                    .await?;
                check_topic(
                    result.error_code,
                    result.error_message.as_deref(),
                    topic.name,
                )?;
                Ok(result)
            })
            .await?;
        if !dry_run {
            self.await_topic(topic.name, false).await?;
        }
        Ok(created)
    }

    /// The broker would not read a retry any sooner, and another broker's quota is not this client's to use.
    async fn wait_for_quota(&self, code: ErrorCode, throttle_time_ms: i32) -> Result<()> {
        let wait = Duration::from_millis(throttle_time_ms.max(0) as u64);
        match code {
            ErrorCode::THROTTLING_QUOTA_EXCEEDED if wait > self.timeout() => {
                return Err(Error::Throttled(wait));
            }
            ErrorCode::THROTTLING_QUOTA_EXCEEDED => tokio::time::sleep(wait).await,
            _ => {}
        }
        Ok(())
    }

    pub async fn create_partitions(&self, name: &str, count: i32, dry_run: bool) -> Result<()> {
        let request = CreatePartitionsRequest {
            topics: vec![CreatePartitionsTopic {
                name: name.to_owned(),
                count,
                assignments: None,
            }],
            timeout_ms: self.broker_timeout_ms(),
            validate_only: dry_run,
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            let result = only(response.results, || subject(name))?;
            self.wait_for_quota(result.error_code, response.throttle_time_ms)
                .await?;
            check_topic(result.error_code, result.error_message.as_deref(), name)
        })
        .await
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest {
            topics: vec![DeleteTopicState {
                name: Some(name.to_owned()),
                topic_id: Uuid::nil(),
            }],
            topic_names: vec![name.to_owned()],
            timeout_ms: self.broker_timeout_ms(),
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            let result = only(response.responses, || subject(name))?;
            self.wait_for_quota(result.error_code, response.throttle_time_ms)
                .await?;
            check_topic(result.error_code, result.error_message.as_deref(), name)
        })
        .await
    }

    /// All of a topic's settings, by name.
    pub async fn topic_settings(&self, name: &str) -> Result<Vec<DescribeConfigsResourceResult>> {
        let request = DescribeConfigsRequest {
            resources: vec![DescribeConfigsResource {
                resource_type: TOPIC_RESOURCE,
                resource_name: name.to_owned(),
                configuration_keys: None,
            }],
            ..Default::default()
        };
        self.retry(async || {
            let mut result = only(self.call_any(&request).await?.results, || subject(name))?;
            check_topic(result.error_code, result.error_message.as_deref(), name)?;
            result.configs.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(result.configs)
        })
        .await
    }

    pub async fn change_topic_settings(
        &self,
        name: &str,
        changes: &[SettingChange],
        dry_run: bool,
    ) -> Result<()> {
        let request = IncrementalAlterConfigsRequest {
            resources: vec![settings_resource(TOPIC_RESOURCE, name.to_owned(), changes)],
            validate_only: dry_run,
        };
        self.retry(async || {
            let result = only(self.call_any(&request).await?.responses, || subject(name))?;
            check_topic(result.error_code, result.error_message.as_deref(), name)
        })
        .await
    }
}
