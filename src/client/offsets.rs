//! Offsets in partitions: naming them, looking them up at their leaders, and deleting the records before them
//! (KIP-107).

use std::collections::BTreeMap;
use std::fmt;

use ringlane_common::position::Position;
use ringlane_protocol::messages::*;

use super::error::check;
use super::{Client, Error, Result, Topic};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self {
            topic: topic.to_owned(),
            partition,
        }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "partition {} of topic {:?}",
            self.partition, self.topic
        )
    }
}

pub type Offsets = BTreeMap<TopicPartition, i64>;

fn require_all<'a>(
    asked: impl IntoIterator<Item = &'a TopicPartition>,
    found: Offsets,
) -> Result<Offsets> {
    match asked
        .into_iter()
        .find(|partition| !found.contains_key(partition))
    {
        Some(missing) => Err(Error::MissingResult(missing.to_string())),
        None => Ok(found),
    }
}

impl Client {
    /// The offset that `position` stands for in each partition. An explicit one is not checked.
    pub async fn offsets(
        &self,
        partitions: &[TopicPartition],
        position: Position,
    ) -> Result<Offsets> {
        let list = async |timestamp| {
            self.retry(async || self.list_offsets(partitions, timestamp).await)
                .await
        };
        let with_end = async |timestamp, choose: &dyn Fn(i64, i64) -> i64| {
            // The end comes first, so that a record written between the two is not passed over.
            let ends = list(LATEST).await?;
            let mut offsets = list(timestamp).await?;
            for partition in partitions {
                offsets.insert(
                    partition.clone(),
                    choose(offsets[partition], ends[partition]),
                );
            }
            Ok(offsets)
        };
        match position {
            Position::Start => list(EARLIEST).await,
            Position::LocalStart => list(EARLIEST_LOCAL).await,
            Position::End => list(LATEST).await,
            Position::Offset(offset) => Ok(partitions
                .iter()
                .map(|partition| (partition.clone(), offset))
                .collect()),
            Position::BeforeEnd(count) => {
                with_end(EARLIEST, &|start, end| start.max(end - count)).await
            }
            Position::Time(time) => {
                with_end(time, &|found, end| if found < 0 { end } else { found }).await
            }
        }
    }

    /// As [`Client::offsets`], but an explicit offset is raised to the start of the log, and
    /// refused past its end.
    pub async fn offsets_in_log(
        &self,
        partitions: &[TopicPartition],
        position: Position,
    ) -> Result<Offsets> {
        let Position::Offset(offset) = position else {
            return self.offsets(partitions, position).await;
        };
        for (partition, end) in self.offsets(partitions, Position::End).await? {
            if offset > end {
                return Err(Error::PastEnd {
                    partition,
                    offset,
                    end,
                });
            }
        }
        let mut offsets = self.offsets(partitions, Position::Start).await?;
        offsets
            .values_mut()
            .for_each(|start| *start = offset.max(*start));
        Ok(offsets)
    }

    /// Sorts partitions by their present leader, and gives their topics by name.
    pub(super) async fn by_leader<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<(
        BTreeMap<i32, Vec<&'a TopicPartition>>,
        BTreeMap<&'a str, Topic>,
    )> {
        let mut leaders: BTreeMap<i32, Vec<_>> = BTreeMap::new();
        let mut topics = BTreeMap::new();
        for partition in partitions {
            let name = partition.topic.as_str();
            if !topics.contains_key(name) {
                topics.insert(name, self.topic_once(name, false).await?);
            }
            leaders
                .entry(topics[name].leader(partition.partition)?)
                .or_default()
                .push(partition);
        }
        Ok((leaders, topics))
    }

    async fn list_offsets(&self, partitions: &[TopicPartition], timestamp: i64) -> Result<Offsets> {
        let mut found = Offsets::new();
        for (leader, led) in self.by_leader(partitions).await?.0 {
            let entries = led.iter().map(|led| {
                let entry = ListOffsetsPartition {
                    partition_index: led.partition,
                    timestamp,
                    ..Default::default()
                };
                (&led.topic, entry)
            });
            let request = ListOffsetsRequest {
                replica_id: -1,
                isolation_level: 0,
                topics: by_topic(entries)
                    .map(|(name, partitions)| ListOffsetsTopic {
                        name: name.clone(),
                        partitions,
                    })
                    .collect(),
                timeout_ms: self.broker_timeout_ms(),
            };
            for topic in self.call_broker(leader, &request).await?.topics {
                for result in topic.partitions {
                    let partition = TopicPartition::new(&topic.name, result.partition_index);
                    check(result.error_code, None, || partition.to_string())?;
                    found.insert(partition, result.offset);
                }
            }
        }
        require_all(partitions, found)
    }

    /// Deletes the records before each offset, and returns where each log now starts.
    pub async fn delete_records(&self, offsets: &Offsets) -> Result<Offsets> {
        self.retry(async || {
            let mut starts = Offsets::new();
            for (leader, led) in self.by_leader(offsets.keys()).await?.0 {
                let entries = led.iter().map(|&led| {
                    (
                        &led.topic,
                        DeleteRecordsPartition {
                            partition_index: led.partition,
                            offset: offsets[led],
                        },
                    )
                });
                let request = DeleteRecordsRequest {
                    topics: by_topic(entries)
                        .map(|(name, partitions)| DeleteRecordsTopic {
                            name: name.clone(),
                            partitions,
                        })
                        .collect(),
                    timeout_ms: self.broker_timeout_ms(),
                };
                for topic in self.call_broker(leader, &request).await?.topics {
                    for result in topic.partitions {
                        let partition = TopicPartition::new(&topic.name, result.partition_index);
                        check(result.error_code, None, || partition.to_string())?;
                        starts.insert(partition, result.low_watermark);
                    }
                }
            }
            require_all(offsets.keys(), starts)
        })
        .await
    }
}
