//! Writing to one topic: partitioning, batching, pipelining and retries, as Kafka's Java client.
//!
//! Each partition's records are acknowledged in the order pushed. With `Acks::All` the producer is
//! idempotent, so a retry never doubles a record.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{self, BatchBuilder, Compression, Header, sequence_after};
use ringlane_protocol::messages::*;
use tokio::time::Instant;

use super::error::check;
use super::transactions::TransactionManager;
use super::{Backoff, Client, Connection, Error, Result, Topic, TopicPartition};

/// Brokers recognise a retry of the last five batches.
const REQUESTS_IN_FLIGHT: usize = 5;
/// The default of Kafka's `max.request.size`. A first batch may exceed it.
pub const REQUEST_BYTES: usize = 1 << 20;
/// Small batches of a partition share a buffer of this size, which saves most of them an allocation.
const MIN_BUFFER_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    All = -1,
}

#[derive(Clone, Copy, Debug)]
pub struct ProducerOptions {
    pub acks: Acks,
    pub compression: Compression,
    /// The batch size before compression. A larger record is a batch of its own.
    pub batch_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct NewRecord<'a> {
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
}

/// The oldest `records` of a partition are stored, or with `Acks::None` handed to the socket.
#[derive(Clone, Copy, Debug)]
pub struct Acknowledged {
    pub partition: usize,
    pub records: usize,
}

pub struct Producer {
    client: Client,
    topic: Topic,
    options: ProducerOptions,
    transaction_manager: Option<TransactionManager>,
    partitions: Vec<Partition>,
    /// One connection for each leader, or none after a failure.
    links: Vec<LeaderConnection>,
    backoff: Backoff,
    reconnect_at: Instant,
    /// Where records without a key go, and how many bytes have gone there since it was chosen.
    sticky: (usize, usize),
    unsent_bytes: usize,
    unacknowledged_records: usize,
}

struct Partition {
    open: BatchBuilder,
    identity: batch::Producer,
    /// Finished and unacknowledged batches with their record counts. The first `sent` are in flight.
    batches: VecDeque<(Bytes, usize)>,
    sent: usize,
    /// False until a batch is acknowledged. A broker accepts any sequence from a new producer, so the first
    /// batch must not be overtaken.
    may_pipeline: bool,
    last_batch_bytes: usize,
    link: usize,
    is_waiting: bool,
}

struct LeaderConnection {
    connection: Connection,
    /// The partitions with something to send, in turn.
    waiting: VecDeque<usize>,
    /// The partitions of each request in flight, in order of index.
    requests: VecDeque<Vec<usize>>,
}

impl Partition {
    /// Finishes the open batch, and returns its size before and after compression.
    fn seal(&mut self) -> (usize, usize) {
        let records = self.open.record_count();
        self.last_batch_bytes = self.open.size();
        let batch = self.open.finish(self.identity);
        if self.identity.id >= 0 {
            self.identity.base_sequence = sequence_after(self.identity.base_sequence, records);
        }
        let sizes = (self.last_batch_bytes, batch.len());
        self.batches.push_back((batch, records as usize));
        sizes
    }

    fn can_send(&self) -> bool {
        (self.sent < self.batches.len() || !self.open.is_empty())
            && (self.may_pipeline || self.sent == 0)
    }
}

impl Producer {
    pub async fn open(client: &Client, topic: Topic, options: ProducerOptions) -> Result<Self> {
        topic.partition(0)?;
        let identity = match options.acks {
            Acks::All => client.new_producer_id().await?,
            Acks::Leader | Acks::None => batch::Producer::NONE,
        };
        Self::open_as(client, topic, options, identity, None).await
    }

    /// Opens a producer whose records are in a transaction. [`Producer::commit`] ends it and starts the next.
    pub async fn open_transactional(
        client: &Client,
        topic: Topic,
        options: ProducerOptions,
        id: &str,
    ) -> Result<Self> {
        topic.partition(0)?;
        let identity = client.init_transactions(id, None).await?;
        Self::open_as(
            client,
            topic,
            options,
            identity,
            Some(TransactionManager::new(id)),
        )
        .await
    }

    /// Commits the transaction. Every record must have been acknowledged.
    pub async fn commit(&mut self) -> Result<()> {
        let transaction_manager = self
            .transaction_manager
            .as_mut()
            .expect("the producer is transactional");
        let next = transaction_manager
            .commit(&self.client, self.partitions[0].identity)
            .await?;
        self.partitions
            .iter_mut()
            .for_each(|partition| partition.identity = next);
        Ok(())
    }

    async fn open_as(
        client: &Client,
        topic: Topic,
        options: ProducerOptions,
        identity: batch::Producer,
        transaction_manager: Option<TransactionManager>,
    ) -> Result<Self> {
        let partition = |_| Partition {
            open: BatchBuilder::new(options.compression),
            identity,
            batches: VecDeque::new(),
            sent: 0,
            may_pipeline: options.acks != Acks::All,
            last_batch_bytes: 0,
            link: 0,
            is_waiting: false,
        };
        let mut producer = Self {
            client: client.clone(),
            options,
            transaction_manager,
            partitions: topic.partitions.iter().map(partition).collect(),
            links: Vec::new(),
            backoff: Backoff::new(client.timeout()),
            reconnect_at: Instant::now(),
            sticky: (fastrand::usize(..topic.partitions.len()), 0),
            unsent_bytes: 0,
            unacknowledged_records: 0,
            topic,
        };
        client.retry(async || producer.connect().await).await?;
        Ok(producer)
    }

    /// The bytes that wait for room in a request. The caller bounds them.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    pub fn unacknowledged_records(&self) -> usize {
        self.unacknowledged_records
    }

    /// How many more requests the connections could take now.
    pub fn free_requests(&self) -> usize {
        self.links
            .iter()
            .map(|link| REQUESTS_IN_FLIGHT - link.requests.len())
            .sum()
    }

    /// Adds a record to `partition`, or to the one that Kafka's Java client would choose, which is
    /// returned. Nothing is sent before [`Producer::progress`].
    pub fn push(&mut self, partition: Option<usize>, record: NewRecord) -> usize {
        let NewRecord {
            timestamp,
            key,
            value,
            headers,
        } = record;
        let count = self.partitions.len();
        let index = partition.unwrap_or_else(|| match key {
            Some(key) => partition_of_key(key, count),
            None => self.sticky.0,
        });
        let is_sticky = partition.is_none() && key.is_none();
        let target = &mut self.partitions[index];
        let before = if target.open.is_empty() {
            0
        } else {
            target.open.size()
        };
        let after = target.open.size_with(timestamp, key, value, headers);
        if is_sticky
            && self.sticky.1 > 0
            && self.sticky.1 + after - before > self.options.batch_bytes
        {
            self.sticky = ((index + 1) % count, 0);
            return self.push(partition, record);
        }
        if before > 0 && after > self.options.batch_bytes {
            self.seal(index);
            return self.push(partition, record);
        }
        if before == 0 && target.open.capacity() < target.last_batch_bytes {
            (target.open).reserve(target.last_batch_bytes.max(MIN_BUFFER_BYTES));
        }
        target.open.push(timestamp, key, value, headers);
        if is_sticky {
            self.sticky.1 += after - before;
        }
        self.unsent_bytes += after - before;
        self.unacknowledged_records += 1;
        self.schedule(index);
        index
    }

    /// Sends what it can, and waits until something is acknowledged. Can be cancelled.
    ///
    /// After an error, the records not yet acknowledged may or may not be stored.
    pub async fn progress(&mut self, acknowledged: &mut Vec<Acknowledged>) -> Result<()> {
        let before = acknowledged.len();
        while acknowledged.len() == before {
            let outcome = if self.links.is_empty() {
                tokio::time::sleep_until(self.reconnect_at).await;
                self.connect().await
            } else {
                poll_fn(|context| self.poll_links(context, acknowledged)).await
            };
            match outcome {
                Ok(()) if acknowledged.len() > before => self.backoff.succeeded(),
                Ok(()) => {}
                Err(error) => {
                    self.disconnect();
                    self.reconnect_at = Instant::now() + self.backoff.after(error)?;
                }
            }
        }
        Ok(())
    }

    fn seal(&mut self, index: usize) {
        let (plain, compressed) = self.partitions[index].seal();
        self.unsent_bytes = self.unsent_bytes - plain + compressed;
    }

    /// Puts a partition in line for its leader's next request, if it has something to send.
    fn schedule(&mut self, index: usize) {
        let partition = &mut self.partitions[index];
        if !partition.is_waiting
            && partition.can_send()
            && let Some(link) = self.links.get_mut(partition.link)
        {
            partition.is_waiting = true;
            link.waiting.push_back(index);
        }
    }

    async fn connect(&mut self) -> Result<()> {
        let topic = self.client.topic_once(&self.topic.name, false).await?;
        if topic.id != self.topic.id {
            return Err(Error::TopicReplaced(topic.name));
        }
        let mut links = Vec::new();
        let mut index_of_leader = BTreeMap::new();
        for (index, partition) in self.partitions.iter_mut().enumerate() {
            let leader = topic.leader(index as i32)?;
            partition.link = *index_of_leader.entry(leader).or_insert(links.len());
            if partition.link == links.len() {
                let connection = self.client.open(leader).await?;
                links.push(LeaderConnection {
                    connection,
                    waiting: VecDeque::new(),
                    requests: VecDeque::new(),
                });
            }
        }
        self.links = links;
        (0..self.partitions.len()).for_each(|index| self.schedule(index));
        Ok(())
    }

    /// Drops every connection, so that all that is unacknowledged is sent again, in order.
    fn disconnect(&mut self) {
        self.links.clear();
        for partition in &mut self.partitions {
            let in_flight = partition.batches.iter().take(partition.sent);
            self.unsent_bytes += in_flight.map(|(batch, _)| batch.len()).sum::<usize>();
            partition.sent = 0;
            partition.is_waiting = false;
        }
    }

    fn poll_links(
        &mut self,
        context: &mut Context,
        acknowledged: &mut Vec<Acknowledged>,
    ) -> Poll<Result<()>> {
        let before = acknowledged.len();
        for link in 0..self.links.len() {
            while self.links[link].requests.len() < REQUESTS_IN_FLIGHT
                && !self.links[link].waiting.is_empty()
            {
                self.send(link)?;
            }
            while !self.links[link].requests.is_empty() {
                let connection = &mut self.links[link].connection;
                let answer = match self.options.acks {
                    Acks::None => connection.poll_flush(context)?.map(|()| None),
                    _ => connection
                        .poll_response::<ProduceRequest>(context)?
                        .map(Some),
                };
                let Poll::Ready(response) = answer else { break };
                self.complete_request(link, response, acknowledged)?;
            }
        }
        if acknowledged.len() > before {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    /// Queues one request, with the oldest unsent batch of as many partitions as fit.
    fn send(&mut self, link: usize) -> Result<()> {
        let mut indexes = Vec::new();
        let mut bytes = 0;
        while let Some(&index) = self.links[link].waiting.front() {
            let partition = &self.partitions[index];
            let sealed = partition.batches.get(partition.sent);
            bytes += sealed.map_or(partition.open.size(), |(batch, _)| batch.len());
            if bytes > REQUEST_BYTES && !indexes.is_empty() {
                break;
            }
            if sealed.is_none() {
                self.seal(index);
            }
            self.links[link].waiting.pop_front();
            indexes.push(index);
        }
        let mut partition_data = Vec::with_capacity(indexes.len());
        for &index in &indexes {
            let partition = &mut self.partitions[index];
            let batch = partition.batches[partition.sent].0.clone();
            partition.sent += 1;
            partition.is_waiting = false;
            self.unsent_bytes -= batch.len();
            partition_data.push(PartitionProduceData {
                index: index as i32,
                records: Some(batch),
            });
            self.schedule(index);
        }
        let request = ProduceRequest {
            transactional_id: self.transaction_manager.as_ref().map(|it| it.id.clone()),
            acks: self.options.acks as i16,
            timeout_ms: self.client.broker_timeout_ms(),
            topic_data: vec![TopicProduceData {
                name: self.topic.name.clone(),
                topic_id: self.topic.id,
                partition_data,
            }],
        };
        let link = &mut self.links[link];
        indexes.sort_unstable();
        link.requests.push_back(indexes);
        match self.options.acks {
            Acks::None => link.connection.enqueue_unanswered(&request).map(drop),
            _ => link.connection.enqueue(&request, Duration::ZERO),
        }
    }

    /// Completes the oldest request. Its batches that were stored are acknowledged even if others failed.
    fn complete_request(
        &mut self,
        link: usize,
        response: Option<ProduceResponse>,
        acknowledged: &mut Vec<Acknowledged>,
    ) -> Result<()> {
        let indexes = self.links[link].requests.pop_front().unwrap_or_default();
        let results = response.map(|response| {
            let topic = response.responses.into_iter().next().unwrap_or_default();
            let mut results = topic.partition_responses;
            results.sort_unstable_by_key(|result| result.index);
            results
        });
        let mut outcome = Ok(());
        for (position, index) in indexes.into_iter().enumerate() {
            if let Some(results) = &results
                && let Err(error) =
                    check_produce_result(&self.topic.name, index as i32, results.get(position))
            {
                outcome = outcome.and(Err(error));
                continue;
            }
            let partition = &mut self.partitions[index];
            let (_, records) = partition
                .batches
                .pop_front()
                .expect("the batch is in flight");
            partition.sent -= 1;
            partition.may_pipeline = true;
            self.unacknowledged_records -= records;
            acknowledged.push(Acknowledged {
                partition: index,
                records,
            });
            self.schedule(index);
        }
        outcome
    }
}

/// The partition that Kafka's Java client chooses for a key.
pub fn partition_of_key(key: &[u8], partitions: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & i32::MAX as u32) as usize % partitions
}

fn check_produce_result(
    topic: &str,
    index: i32,
    result: Option<&PartitionProduceResponse>,
) -> Result<()> {
    let subject = || TopicPartition::new(topic, index).to_string();
    match result.filter(|result| result.index == index) {
        None => Err(Error::MissingResult(subject())),
        Some(result) if result.error_code == ErrorCode::DUPLICATE_SEQUENCE_NUMBER => Ok(()),
        Some(result) => {
            let of_record = result
                .record_errors
                .first()
                .and_then(|error| error.batch_index_error_message.as_deref());
            check(
                result.error_code,
                of_record.or(result.error_message.as_deref()),
                subject,
            )
        }
    }
}

impl Client {
    pub async fn new_producer_id(&self) -> Result<batch::Producer> {
        let request = InitProducerIdRequest {
            transactional_id: None,
            transaction_timeout_ms: i32::MAX,
            ..Default::default()
        };
        self.retry(async || {
            let response = self.call_any(&request).await?;
            check(response.error_code, None, || "a new producer id".to_owned())?;
            Ok(batch::Producer {
                id: response.producer_id,
                epoch: response.producer_epoch,
                base_sequence: 0,
                transactional: false,
            })
        })
        .await
    }

    /// Stores one batch with `acks=all`. It is retried, so it must have a producer id.
    pub async fn append(&self, to: &TopicPartition, batch: Bytes) -> Result<()> {
        self.retry(async || {
            let topic = self.topic_once(&to.topic, false).await?;
            let request = ProduceRequest {
                transactional_id: None,
                acks: Acks::All as i16,
                timeout_ms: self.broker_timeout_ms(),
                topic_data: vec![TopicProduceData {
                    name: topic.name.clone(),
                    topic_id: topic.id,
                    partition_data: vec![PartitionProduceData {
                        index: to.partition,
                        records: Some(batch.clone()),
                    }],
                }],
            };
            let response = self
                .call_broker(topic.leader(to.partition)?, &request)
                .await?;
            let mut results = response
                .responses
                .iter()
                .flat_map(|it| &it.partition_responses);
            check_produce_result(&to.topic, to.partition, results.next())
        })
        .await
    }
}
