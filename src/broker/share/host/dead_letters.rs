//! Writes the records that a share partition is archiving to its group's dead-letter topic (KIP-1191).
//!
//! A record is archived only once its copy is committed there, however long that takes.
//! Test: `a_record_waits_for_its_dead_letter_topic_through_kill_9_and_holds_its_key`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_coordinator::ArchiveReason;
use ringlane_metadata::Topic;
use ringlane_protocol::batch::{
    Batch, BatchBuilder, BatchError, Compression, Header, Producer, Record,
};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, Offset, Timestamp, dead_letter};
use ringlane_runtime::yield_if_due;

use super::SharePartitionHost;
use super::read::unreadable;

/// One batch for the dead-letter topic ends at this many records, or this many bytes.
const MAX_BATCH_RECORDS: usize = 2000;
const MAX_BATCH_BYTES: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A record's offset and delivery count, and why it is being archived.
type Archiving = (Offset, i16, ArchiveReason);

/// Why records cannot be written to the dead-letter topic yet.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum DeadLetterError {
    #[error("its name does not start with {0}")]
    WrongPrefix(String),
    #[error("it does not exist")]
    UnknownTopic,
    #[error("it is the topic that they come from")]
    SourceTopic,
    #[error("its {} is false", dead_letter::ENABLE)]
    NotEnabled,
    #[error("the controller does not answer")]
    NoController,
    #[error("its leader does not answer")]
    NoLeader,
    #[error("{0}")]
    Unreadable(ApiError),
    #[error("{0} {1}")]
    Rejected(ErrorCode, String),
}

impl SharePartitionHost {
    pub(super) async fn write_dead_letters(&self) {
        let (mut pause, mut logged) = (FIRST_PAUSE, None);
        while self
            .until(|| self.state.borrow().archiving().next().is_some())
            .await
        {
            let archiving: Vec<Archiving> = self
                .state
                .borrow()
                .archiving()
                .take(MAX_BATCH_RECORDS)
                .collect();
            match self.write_batch(&archiving).await {
                Ok(count) => {
                    self.change(|state, _, _| {
                        archiving[..count].iter().for_each(|it| state.archive(it.0))
                    });
                    (pause, logged) = (FIRST_PAUSE, None);
                }
                Err(cause) => {
                    if logged.replace(cause.clone()) != Some(cause.clone()) {
                        tracing::warn!(
                            group = ?self.group,
                            topic = ?self.settings().errors_deadletterqueue_topic_name,
                            cause = cause.to_string(),
                            "records are waiting for their dead-letter topic"
                        );
                    }
                    self.pause(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            }
            yield_if_due().await;
        }
    }

    /// Returns how many of the records may now be archived.
    async fn write_batch(&self, archiving: &[Archiving]) -> Result<usize, DeadLetterError> {
        let name = &self.settings().errors_deadletterqueue_topic_name;
        if name.is_empty() {
            return Ok(archiving.len());
        }
        let topic = self.destination(name).await?;
        let index = self.key().partition % topic.partitions.len() as i32;
        let leader = topic
            .partition(index)
            .and_then(|partition| partition.leader);
        let max_bytes = MAX_BATCH_BYTES.min(topic.settings.max_message_bytes as usize / 2);
        let (records, count) =
            (self.build_batch(archiving, max_bytes).await).map_err(DeadLetterError::Unreadable)?;
        let leader = leader.ok_or(DeadLetterError::NoLeader)?;
        // Encoding the request copies the records, so they are charged twice.
        let _charge = self.context.pools.queues.overdraw(2 * records.len());
        let outcome = self
            .manager
            .client
            .produce(leader, (name, index), records, TIMEOUT)
            .await;
        let outcome = outcome.ok_or(DeadLetterError::NoLeader)?;
        check_response(outcome.error_code, outcome.error_message).map(|()| count)
    }

    async fn destination(&self, name: &str) -> Result<Arc<Topic>, DeadLetterError> {
        let image = self.context.image();
        let prefix = &image.settings.errors_deadletterqueue_topic_name_prefix;
        if !name.starts_with(prefix) {
            return Err(DeadLetterError::WrongPrefix(prefix.clone()));
        }
        if image.topic(name).is_none()
            && image
                .settings
                .errors_deadletterqueue_auto_create_topics_enable
        {
            self.create(name).await?;
        }
        match self.context.image().topic(name) {
            None => Err(DeadLetterError::UnknownTopic),
            Some(topic) if topic.id == self.key().topic_id => Err(DeadLetterError::SourceTopic),
            Some(topic) if !topic.settings.errors_deadletterqueue_group_enable => {
                Err(DeadLetterError::NotEnabled)
            }
            Some(topic) => Ok(topic.clone()),
        }
    }

    async fn create(&self, name: &str) -> Result<(), DeadLetterError> {
        let request = CreateTopicsRequest {
            topics: vec![CreatableTopic {
                name: name.into(),
                num_partitions: -1,
                replication_factor: -1,
                configs: vec![CreatableTopicConfig {
                    name: dead_letter::ENABLE.into(),
                    value: Some("true".into()),
                }],
                ..Default::default()
            }],
            ..Default::default()
        };
        let own = self.context.node.session.node;
        let response = self.manager.client.call(own, &request, 2 * TIMEOUT).await;
        match response.and_then(|mut it| it.topics.pop()) {
            None => Err(DeadLetterError::NoController),
            Some(result) if result.error_code == ErrorCode::TOPIC_ALREADY_EXISTS => Ok(()),
            Some(result) => check_response(result.error_code, result.error_message),
        }
    }

    /// Builds a batch for as many of these records as fit, and returns it with their number.
    async fn build_batch(
        &self,
        archiving: &[Archiving],
        max_bytes: usize,
    ) -> Result<(Bytes, usize), ApiError> {
        let image = self.context.image();
        let key = self.key();
        let mut dead_letters = DeadLetterBatch {
            builder: BatchBuilder::new(Compression::None),
            topic: image
                .topic_by_id(key.topic_id)
                .map_or("", |topic| &topic.name),
            partition: key.partition.to_string(),
            group: &self.group,
            timestamp: self.context.time().ms,
            left: archiving,
            max_bytes,
        };
        let mut end = Offset::MAX;
        if self.settings().errors_deadletterqueue_copy_record_enable {
            let batches;
            (batches, end) = self.read(archiving[0].0).await?;
            // Keep the compression. Otherwise a small batch could inflate to a huge one, which is held until it
            // is committed.
            let mut codecs = batches.iter().filter_map(|it| it.header.compression().ok());
            if let Some(codec) = codecs.find(|it| *it != Compression::None) {
                dead_letters.builder = BatchBuilder::new(codec);
            }
            for cached in batches {
                dead_letters.add_without_copies(cached.header.base_offset());
                if dead_letters
                    .next()
                    .is_none_or(|next| next >= cached.header.end_offset())
                {
                    continue;
                }
                let batch = cached.batch();
                let (pools, limit) = (
                    &self.context.pools,
                    self.context.node.memory.largest_request(),
                );
                let largest = {
                    let _inflation = pools.inflation.reserve(batch.inflation_bytes()).await;
                    largest_record(&batch, limit).map_err(unreadable)?
                };
                let _copies = pools.scans.reserve(2 * largest).await;
                let _inflation = pools.inflation.reserve(batch.inflation_bytes()).await;
                let mut records = batch.records().map_err(unreadable)?;
                while let Some(excerpt) = records.next_excerpt(largest).map_err(unreadable)? {
                    let offset = excerpt.record.offset();
                    dead_letters.add_without_copies(offset);
                    if dead_letters.next() == Some(offset) {
                        if !excerpt.is_whole() {
                            tracing::warn!(group = ?self.group, %offset, limit, "a record inflates to more than --memory allows, so its dead letter holds no copy");
                        }
                        dead_letters.add(excerpt.is_whole().then_some(&excerpt.record));
                    }
                }
            }
        }
        dead_letters.add_without_copies(end);
        Ok((
            dead_letters.builder.finish(Producer::NONE),
            archiving.len() - dead_letters.left.len(),
        ))
    }
}

/// The size of the largest record that is within `limit`.
fn largest_record(batch: &Batch, limit: usize) -> Result<usize, BatchError> {
    let (mut records, mut largest) = (batch.record_stream()?, 0);
    while !records.is_finished() {
        if let Some(outline) = records.read_piece(|_| {})?.filter(|it| it.bytes <= limit) {
            largest = largest.max(outline.bytes);
        }
    }
    Ok(largest)
}

fn check_response(code: ErrorCode, message: Option<String>) -> Result<(), DeadLetterError> {
    match code {
        ErrorCode::NONE => Ok(()),
        code => Err(DeadLetterError::Rejected(code, message.unwrap_or_default())),
    }
}

struct DeadLetterBatch<'a> {
    builder: BatchBuilder,
    topic: &'a str,
    partition: String,
    group: &'a str,
    /// The majority's time if this node's clock is wrong. Retention would delete a record that looked old.
    timestamp: Timestamp,
    left: &'a [Archiving],
    max_bytes: usize,
}

impl DeadLetterBatch<'_> {
    /// The offset of the next record to add, unless the batch is full.
    fn next(&self) -> Option<Offset> {
        let has_room = self.builder.is_empty() || self.builder.size() < self.max_bytes;
        self.left.first().filter(|_| has_room).map(|it| it.0)
    }

    /// For records that are not to be copied, or that the log no longer holds.
    fn add_without_copies(&mut self, end: Offset) {
        while self.next().is_some_and(|next| next < end) {
            self.add(None);
        }
    }

    fn add(&mut self, original: Option<&Record>) {
        let (offset, deliveries, archive_reason) = self.left[0];
        self.left = &self.left[1..];
        let (offset, deliveries) = (offset.to_string(), deliveries.to_string());
        // These texts are Kafka's.
        let message = match archive_reason {
            ArchiveReason::Rejected => "Offset rejected by client.",
            ArchiveReason::DeliveryLimit => "Offset delivery count exceeded the threshold.",
        };
        let context = [
            (dead_letter::TOPIC, self.topic),
            (dead_letter::PARTITION, &self.partition),
            (dead_letter::OFFSET, &offset),
            (dead_letter::GROUP, self.group),
            (dead_letter::DELIVERY_COUNT, &deliveries),
            (dead_letter::MESSAGE, message),
        ];
        let own = original.iter().flat_map(|record| record.headers.iter());
        let mut headers: Vec<_> = own.filter(|it| !dead_letter::is_context(it)).collect();
        headers.extend(context.map(|(key, value)| Header {
            key: key.as_bytes(),
            value: Some(value.as_bytes()),
        }));
        let (key, value) = original.map_or((None, None), |record| (record.key, record.value));
        self.builder.push(self.timestamp.0, key, value, &headers);
    }
}
