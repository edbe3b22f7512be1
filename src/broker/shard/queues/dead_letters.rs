//! Writing a queue's doomed records to its group's dead-letter topic.
//!
//! A record is given up only once its letter is committed. Until then it waits, however long.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::host::QueueHost;
use super::intake::unreadable;
use ringlane_coordinator::ArchiveReason;
use ringlane_metadata::Topic;
use ringlane_protocol::ApiError;
use ringlane_protocol::batch::{BatchBuilder, Compression, Header, Producer, Record};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, dead_letter};
use ringlane_runtime::yield_if_due;

/// One round of letters stops at this many, or once it has this many bytes.
const LETTERS: usize = 2000;
const LETTER_BYTES: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type Archiving = (i64, i16, ArchiveReason);

impl QueueHost {
    pub async fn post_dead_letters(&self) {
        let (mut pause, mut trouble) = (FIRST_PAUSE, None);
        while self
            .until(|| self.queue.borrow().archiving().next().is_some())
            .await
        {
            let archiving: Vec<Archiving> = self.queue.borrow().archiving().take(LETTERS).collect();
            match self.post(&archiving).await {
                Ok(count) => {
                    self.change(|queue, _, _| {
                        archiving[..count].iter().for_each(|it| queue.archive(it.0))
                    });
                    (pause, trouble) = (FIRST_PAUSE, None);
                }
                Err(cause) => {
                    if trouble.replace(cause.clone()) != Some(cause.clone()) {
                        tracing::warn!(
                            group = ?self.group,
                            topic = ?self.settings().errors_deadletterqueue_topic_name,
                            cause,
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

    /// Returns how many of them may be given up.
    async fn post(&self, archiving: &[Archiving]) -> Result<usize, String> {
        let name = &self.settings().errors_deadletterqueue_topic_name;
        if name.is_empty() {
            return Ok(archiving.len());
        }
        let topic = self.destination(name).await?;
        let index = self.replica.log.key().partition % topic.partitions.len() as i32;
        let leader = topic
            .partition(index)
            .map_or(-1, |partition| partition.leader);
        let max_bytes = LETTER_BYTES.min(topic.settings.max_message_bytes as usize / 2);
        let (records, count) =
            (self.letters(archiving, max_bytes).await).map_err(|it| it.to_string())?;
        // The request is a second copy.
        let _charge = self.shard.pools.queues.overdraw(2 * records.len());
        let request = ProduceRequest {
            acks: -1,
            timeout_ms: TIMEOUT.as_millis() as i32,
            topic_data: vec![TopicProduceData {
                name: name.clone(),
                partition_data: vec![PartitionProduceData {
                    index,
                    records: Some(records),
                }],
                ..Default::default()
            }],
            ..Default::default()
        };
        let response = self
            .shard
            .internal_client()
            .call(leader, &request, 2 * TIMEOUT)
            .await;
        let outcome = response.and_then(|mut it| it.responses.pop()?.partition_responses.pop());
        let outcome = outcome.ok_or("its leader does not answer")?;
        explain(outcome.error_code, outcome.error_message).map(|()| count)
    }

    async fn destination(&self, name: &str) -> Result<Arc<Topic>, String> {
        let image = self.shard.image();
        let prefix = &image.settings.errors_deadletterqueue_topic_name_prefix;
        if !name.starts_with(prefix) {
            return Err(format!("its name does not start with {prefix}"));
        }
        if image.topic(name).is_none()
            && image
                .settings
                .errors_deadletterqueue_auto_create_topics_enable
        {
            self.create(name).await?;
        }
        match self.shard.image().topic(name) {
            None => Err("it does not exist".into()),
            Some(topic) if topic.id == self.replica.log.key().topic_id => {
                Err("it is the topic that they come from".into())
            }
            Some(topic) if !topic.settings.errors_deadletterqueue_group_enable => {
                Err(format!("its {} is false", dead_letter::ENABLE))
            }
            Some(topic) => Ok(topic.clone()),
        }
    }

    async fn create(&self, name: &str) -> Result<(), String> {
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
        let own = self.shard.node.session.node;
        let response = self
            .shard
            .internal_client()
            .call(own, &request, 2 * TIMEOUT)
            .await;
        match response.and_then(|mut it| it.topics.pop()) {
            None => Err("the controller does not answer".into()),
            Some(result) if result.error_code == ErrorCode::TOPIC_ALREADY_EXISTS => Ok(()),
            Some(result) => explain(result.error_code, result.error_message),
        }
    }

    /// One batch of letters for the first of these records, and their number.
    async fn letters(
        &self,
        archiving: &[Archiving],
        max_bytes: usize,
    ) -> Result<(Bytes, usize), ApiError> {
        let image = self.shard.image();
        let key = self.replica.log.key();
        let mut letters = Letters {
            builder: BatchBuilder::new(Compression::None),
            topic: image
                .topic_by_id(key.topic_id)
                .map_or("", |topic| &topic.name),
            partition: key.partition.to_string(),
            group: &self.group,
            timestamp: self.shard.time().ms,
            left: archiving,
            max_bytes,
        };
        let mut end = i64::MAX;
        if self.settings().errors_deadletterqueue_copy_record_enable {
            let batches;
            (batches, end) = self.read(archiving[0].0).await?;
            // Or else a small batch could make a huge letter, which is held until it is committed.
            let mut codecs = batches.iter().filter_map(|it| it.header.compression().ok());
            if let Some(codec) = codecs.find(|it| *it != Compression::None) {
                letters.builder = BatchBuilder::new(codec);
            }
            for whole in batches {
                letters.add_without_copies(whole.header.base_offset);
                if letters
                    .next()
                    .is_none_or(|next| next >= whole.header.next_offset())
                {
                    continue;
                }
                let batch = whole.batch();
                let mut records = batch.records().map_err(unreadable)?;
                while let Some(record) = records.next_record().map_err(unreadable)? {
                    letters.add_without_copies(record.offset);
                    if letters.next() == Some(record.offset) {
                        letters.add(Some(&record));
                    }
                }
            }
        }
        letters.add_without_copies(end);
        Ok((
            letters.builder.finish(Producer::NONE),
            archiving.len() - letters.left.len(),
        ))
    }
}

fn explain(code: ErrorCode, message: Option<String>) -> Result<(), String> {
    match code {
        ErrorCode::NONE => Ok(()),
        code => Err(format!("{code} {}", message.unwrap_or_default())),
    }
}

struct Letters<'a> {
    builder: BatchBuilder,
    topic: &'a str,
    partition: String,
    group: &'a str,
    /// The majority's time if this node's clock is wrong. Retention would delete a letter that looked old.
    timestamp: i64,
    left: &'a [Archiving],
    max_bytes: usize,
}

impl Letters<'_> {
    /// The offset whose letter comes next, unless the batch is full.
    fn next(&self) -> Option<i64> {
        let has_room = self.builder.is_empty() || self.builder.size() < self.max_bytes;
        self.left.first().filter(|_| has_room).map(|it| it.0)
    }

    /// For records that are not to be copied, or that the log no longer holds.
    fn add_without_copies(&mut self, end: i64) {
        while self.next().is_some_and(|next| next < end) {
            self.add(None);
        }
    }

    fn add(&mut self, original: Option<&Record>) {
        let (offset, deliveries, archive_reason) = self.left[0];
        self.left = &self.left[1..];
        let (offset, deliveries) = (offset.to_string(), deliveries.to_string());
        // Kafka's words.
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
        self.builder.push(self.timestamp, key, value, &headers);
    }
}
