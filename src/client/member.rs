//! Membership of a consumer group, by the protocol of KIP-848, in which the broker assigns.

use std::collections::BTreeSet;
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, TopicPartitions, by_topic,
};
use uuid::Uuid;

use super::groups::check_group;
use super::{Client, Error, Offsets, Result, Topic, TopicPartition};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// The default of Kafka's `max.poll.interval.ms`.
const REBALANCE_TIMEOUT_MS: i32 = 300_000;

pub struct Member {
    client: Client,
    group: String,
    id: String,
    epoch: i32,
    topics: Vec<Topic>,
    assignment: BTreeSet<TopicPartition>,
    interval: Duration,
}

/// Whether the coordinator has fenced or forgotten this member. Its next heartbeat then rejoins the group.
fn is_fenced(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(
            ErrorCode::UNKNOWN_MEMBER_ID
                | ErrorCode::FENCED_MEMBER_EPOCH
                | ErrorCode::STALE_MEMBER_EPOCH
        )
    )
}

impl Member {
    /// A member that joins with its first heartbeat.
    pub fn new(client: &Client, group: &str, topics: Vec<Topic>) -> Self {
        Self {
            client: client.clone(),
            group: group.to_owned(),
            id: Uuid::new_v4().to_string(),
            epoch: JOIN_EPOCH,
            topics,
            assignment: BTreeSet::new(),
            interval: Duration::ZERO,
        }
    }

    pub fn assignment(&self) -> &BTreeSet<TopicPartition> {
        &self.assignment
    }

    /// The time that the broker wants between heartbeats.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Tells the group that this member holds its assignment and no more, and takes the next one.
    pub async fn heartbeat(&mut self) -> Result<()> {
        let response = match self.send(self.epoch).await {
            Err(error) if is_fenced(&error) => {
                self.epoch = JOIN_EPOCH;
                self.assignment.clear();
                return Ok(());
            }
            outcome => outcome?,
        };
        self.epoch = response.member_epoch;
        self.interval = Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64);
        let Some(assignment) = response.assignment else {
            return Ok(());
        };
        self.assignment.clear();
        for assigned in assignment.topic_partitions {
            let Some(topic) = self
                .topics
                .iter()
                .find(|topic| topic.id == assigned.topic_id)
            else {
                let names: Vec<_> = self
                    .topics
                    .iter()
                    .map(|topic| topic.name.as_str())
                    .collect();
                return Err(Error::TopicReplaced(names.join(" or ")));
            };
            let indexes = assigned.partitions.iter();
            self.assignment
                .extend(indexes.map(|&index| TopicPartition::new(&topic.name, index)));
        }
        Ok(())
    }

    /// Whether the member has reached its target assignment in the group's current epoch.
    pub async fn is_reconciled(&self) -> Result<bool> {
        let group = self
            .client
            .retry(async || self.client.consumer_group(&self.group).await)
            .await?;
        let mut members = group.members.iter();
        Ok(members
            .find(|member| member.member_id == self.id)
            .is_some_and(|member| {
                let target = member
                    .target_assignment
                    .topic_partitions
                    .iter()
                    .flat_map(|topic| {
                        topic
                            .partitions
                            .iter()
                            .map(|&index| TopicPartition::new(&topic.topic_name, index))
                    });
                self.epoch == group.group_epoch && self.assignment == target.collect()
            }))
    }

    pub async fn committed(&self) -> Result<Offsets> {
        self.client.committed(&self.group).await
    }

    /// Returns `false` if the group refused because the partitions may be another member's by now.
    pub async fn commit(&self, offsets: &Offsets) -> Result<bool> {
        match self
            .client
            .commit_as(&self.group, &self.id, self.epoch, offsets, "")
            .await
        {
            Err(error) if is_fenced(&error) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    pub async fn leave(&self) -> Result<()> {
        match self.send(LEAVE_EPOCH).await {
            Err(error) if is_fenced(&error) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Every heartbeat is a full one, so that one whose answer was lost can simply be repeated.
    async fn send(&self, member_epoch: i32) -> Result<ConsumerGroupHeartbeatResponse> {
        let owned = by_topic(
            self.assignment
                .iter()
                .map(|owned| (&owned.topic, owned.partition)),
        );
        let owned = owned.filter_map(|(name, partitions)| {
            let topic = self.topics.iter().find(|topic| topic.name == *name)?;
            Some(TopicPartitions {
                topic_id: topic.id,
                partitions,
            })
        });
        let request = ConsumerGroupHeartbeatRequest {
            group_id: self.group.clone(),
            member_id: self.id.clone(),
            member_epoch,
            rebalance_timeout_ms: REBALANCE_TIMEOUT_MS,
            subscribed_topic_names: Some(
                self.topics.iter().map(|topic| topic.name.clone()).collect(),
            ),
            topic_partitions: Some(owned.collect()),
            ..Default::default()
        };
        let attempt = async || {
            let response = self.client.call_coordinator(&self.group, &request).await?;
            check_group(
                response.error_code,
                response.error_message.as_deref(),
                &self.group,
            )?;
            Ok(response)
        };
        self.client.retry(attempt).await
    }
}
