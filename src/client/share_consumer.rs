//! A share consumer (KIP-932): it acquires records from the leaders of its topics, and acknowledges each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::join_all;
use ringlane_protocol::batch::{Batch, BatchError, Record, batches};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request};
use uuid::Uuid;

use super::connection::Connection;
use super::error::check;
use super::groups::check_group;
use super::{Backoff, Client, Error, Result, Topic, TopicPartition};

const JOIN_EPOCH: i32 = 0;
const LAST_EPOCH: i32 = -1;
const FETCH_BYTES: i32 = 8 << 20;
/// Every leader is asked at once, so an idle one holds up the others this long.
const WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcknowledgeType {
    Accept = 1,
    Release = 2,
    Reject = 3,
}

/// The records of one partition that are locked for this consumer.
pub struct Acquired {
    pub partition: TopicPartition,
    /// The acquired offsets, in order. The log may have no record at some of them.
    pub offsets: Vec<i64>,
    batches: Vec<Batch>,
    leader: i32,
    topic_id: Uuid,
}

impl Acquired {
    pub fn for_each<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&Record) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let unreadable = |cause| bad_records(&self.partition, cause);
        for batch in self
            .batches
            .iter()
            .filter(|batch| !batch.header.is_control())
        {
            let mut records = batch.records().map_err(unreadable)?;
            while let Some(record) = records.next_record().map_err(unreadable)? {
                if self.offsets.binary_search(&record.offset).is_ok() {
                    visit(&record)?;
                }
            }
        }
        Ok(())
    }
}

fn bad_records(partition: &TopicPartition, cause: BatchError) -> Error {
    Error::BadRecords {
        subject: partition.to_string(),
        cause,
    }
}

/// A share session, which ends with its connection.
struct Session {
    connection: Connection,
    epoch: i32,
}

impl Session {
    async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.connection.call(request).await
    }
}

pub struct ShareConsumer {
    client: Client,
    group: String,
    id: String,
    epoch: i32,
    next_heartbeat: Instant,
    topics: Vec<Topic>,
    assignment: Vec<TopicPartitions>,
    /// By broker.
    sessions: BTreeMap<i32, Session>,
    backoff: Backoff,
    turn: usize,
}

impl ShareConsumer {
    /// A consumer that joins the group with its first poll.
    pub fn new(client: &Client, group: &str, topics: Vec<Topic>) -> Self {
        Self {
            client: client.clone(),
            group: group.to_owned(),
            id: Uuid::new_v4().to_string(),
            epoch: JOIN_EPOCH,
            next_heartbeat: Instant::now(),
            topics,
            assignment: Vec::new(),
            sessions: BTreeMap::new(),
            backoff: Backoff::new(client.timeout()),
            turn: 0,
        }
    }

    async fn heartbeat(&self, member_epoch: i32) -> Result<Option<ShareGroupHeartbeatResponse>> {
        let request = ShareGroupHeartbeatRequest {
            group_id: self.group.clone(),
            member_id: self.id.clone(),
            member_epoch,
            rack_id: None,
            subscribed_topic_names: Some(self.topics.iter().map(|it| it.name.clone()).collect()),
        };
        let attempt = async || {
            let response = self.client.call_coordinator(&self.group, &request).await?;
            match response.error_code {
                ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::FENCED_MEMBER_EPOCH => Ok(None),
                code => check_group(code, response.error_message.as_deref(), &self.group)
                    .map(|()| Some(response)),
            }
        };
        self.client.retry(attempt).await
    }

    async fn stay_in_group(&mut self) -> Result<()> {
        while self.next_heartbeat <= Instant::now() {
            let Some(response) = self.heartbeat(self.epoch).await? else {
                self.epoch = JOIN_EPOCH;
                continue;
            };
            self.epoch = response.member_epoch;
            if let Some(assignment) = response.assignment {
                self.assignment = assignment.topic_partitions;
            }
            let interval = Duration::from_millis(response.heartbeat_interval_ms.max(1) as u64);
            self.next_heartbeat = Instant::now()
                + if self.assignment.is_empty() {
                    WAIT
                } else {
                    interval
                };
        }
        Ok(())
    }

    /// The assigned partitions, by leader.
    async fn by_leader(&mut self) -> Result<BTreeMap<i32, Vec<ShareFetchTopic>>> {
        let mut leaders = BTreeMap::<i32, Vec<ShareFetchTopic>>::new();
        for assigned in &self.assignment {
            let Some(topic) = self
                .topics
                .iter_mut()
                .find(|topic| topic.id == assigned.topic_id)
            else {
                return Err(Error::TopicReplaced(self.topics[0].name.clone()));
            };
            if assigned
                .partitions
                .iter()
                .any(|index| topic.leader(*index).is_err())
            {
                *topic = self.client.topic(&topic.name).await?;
            }
            for &partition_index in &assigned.partitions {
                let topics = leaders.entry(topic.leader(partition_index)?).or_default();
                topics.push(ShareFetchTopic {
                    topic_id: topic.id,
                    partitions: vec![ShareFetchPartition {
                        partition_index,
                        ..Default::default()
                    }],
                });
            }
        }
        Ok(leaders)
    }

    /// Waits a moment for at most `max_records`. It must not be cancelled.
    pub async fn poll(&mut self, max_records: usize) -> Result<Vec<Acquired>> {
        self.stay_in_group().await?;
        match self.fetch(max_records).await {
            Ok(acquired) => {
                self.backoff.succeeded();
                Ok(acquired)
            }
            Err(error) => {
                tokio::time::sleep(self.backoff.after(error)?).await;
                for topic in &mut self.topics {
                    *topic = self.client.topic(&topic.name).await?;
                }
                Ok(Vec::new())
            }
        }
    }

    async fn fetch(&mut self, max_records: usize) -> Result<Vec<Acquired>> {
        let mut leaders = Vec::from_iter(self.by_leader().await?);
        if leaders.is_empty() {
            tokio::time::sleep(WAIT).await;
            return Ok(Vec::new());
        }
        // A record that was acquired beyond the limit would lose one of its deliveries.
        self.turn = (self.turn + 1) % leaders.len();
        leaders.rotate_left(self.turn);
        leaders.truncate(max_records);
        let max_records = (max_records / leaders.len().max(1)) as i32;
        let fetches = leaders.into_iter().map(|(leader, topics)| {
            let session = self.sessions.remove(&leader);
            let request = ShareFetchRequest {
                group_id: Some(self.group.clone()),
                member_id: Some(self.id.clone()),
                share_session_epoch: session.as_ref().map_or(0, |session| session.epoch),
                max_wait_ms: WAIT.as_millis() as i32,
                min_bytes: 1,
                max_bytes: FETCH_BYTES,
                max_records,
                batch_size: max_records,
                share_acquire_mode: RECORD_LIMIT_MODE,
                topics,
                ..Default::default()
            };
            let client = self.client.clone();
            async move {
                let mut session = match session {
                    Some(session) => session,
                    None => Session {
                        connection: client.open(leader).await?,
                        epoch: 0,
                    },
                };
                let response = session.call(&request).await?;
                Ok((leader, session, response))
            }
        });
        let (mut acquired, mut failure) = (Vec::new(), None);
        for fetched in join_all(fetches.collect::<Vec<_>>()).await {
            let outcome = fetched.and_then(|(leader, session, response)| {
                check_group(
                    response.error_code,
                    response.error_message.as_deref(),
                    &self.group,
                )?;
                let (before, outcome) =
                    (acquired.len(), self.unpack(leader, response, &mut acquired));
                // A new session forgets the partitions that have moved away.
                if outcome.is_ok() || acquired.len() > before {
                    self.sessions.insert(leader, session);
                }
                outcome
            });
            failure = failure.or(outcome.err());
        }
        failure
            .filter(|it| acquired.is_empty() || !it.is_retriable())
            .map_or(Ok(acquired), Err)
    }

    fn unpack(
        &self,
        leader: i32,
        response: ShareFetchResponse,
        all: &mut Vec<Acquired>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for found in response.responses {
            let Some(topic) = self.topics.iter().find(|topic| topic.id == found.topic_id) else {
                continue;
            };
            for data in found.partitions {
                let partition = TopicPartition::new(&topic.name, data.partition_index);
                let message = data.error_message.as_deref();
                outcome = outcome.and(check(data.error_code, message, || partition.to_string()));
                let ranges = data.acquired_records.iter();
                let offsets: Vec<_> = ranges
                    .flat_map(|it| it.first_offset..=it.last_offset)
                    .take(1 << 20)
                    .collect();
                let batches =
                    batches(&data.records.0.concat().into()).collect::<std::result::Result<_, _>>();
                if !offsets.is_empty() {
                    all.push(Acquired {
                        batches: batches.map_err(|cause| bad_records(&partition, cause))?,
                        partition,
                        offsets,
                        leader,
                        topic_id: topic.id,
                    });
                }
            }
        }
        outcome
    }

    /// Returns once the broker has stored the acknowledgements. After an error the records may be delivered
    /// again.
    pub async fn acknowledge(
        &mut self,
        acquired: &Acquired,
        acknowledge_type: impl Fn(i64) -> AcknowledgeType,
    ) -> Result<()> {
        let ranges = acquired.offsets.chunk_by(|one, next| one + 1 == *next);
        let batches = ranges.map(|range| AcknowledgementBatch {
            first_offset: range[0],
            last_offset: range[range.len() - 1],
            acknowledge_types: range
                .iter()
                .map(|offset| acknowledge_type(*offset) as i8)
                .collect(),
        });
        let mut session = (self.sessions.remove(&acquired.leader))
            .ok_or(Error::UnknownBroker(acquired.leader))?;
        let request = ShareAcknowledgeRequest {
            topics: vec![AcknowledgeTopic {
                topic_id: acquired.topic_id,
                partitions: vec![AcknowledgePartition {
                    partition_index: acquired.partition.partition,
                    acknowledgement_batches: batches.collect(),
                }],
            }],
            ..self.acknowledgement(session.epoch)
        };
        let response = session.call(&request).await?;
        check_group(
            response.error_code,
            response.error_message.as_deref(),
            &self.group,
        )?;
        self.sessions.insert(acquired.leader, session);
        let mut results = response
            .responses
            .iter()
            .flat_map(|topic| &topic.partitions);
        results.try_for_each(|it| {
            check(it.error_code, it.error_message.as_deref(), || {
                acquired.partition.to_string()
            })
        })
    }

    fn acknowledgement(&self, share_session_epoch: i32) -> ShareAcknowledgeRequest {
        ShareAcknowledgeRequest {
            group_id: Some(self.group.clone()),
            member_id: Some(self.id.clone()),
            share_session_epoch,
            ..Default::default()
        }
    }

    /// Releases the acquired records, and leaves the group.
    pub async fn close(mut self) -> Result<()> {
        let request = self.acknowledgement(LAST_EPOCH);
        // A session that cannot be closed ends with its connection.
        join_all(
            self.sessions
                .values_mut()
                .map(|session| session.call(&request)),
        )
        .await;
        match self.epoch {
            JOIN_EPOCH => Ok(()),
            _ => self.heartbeat(LAST_EPOCH).await.map(drop),
        }
    }
}
