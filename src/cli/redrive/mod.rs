//! `ringlane group redrive`: sends a group's dead letters back to the partitions that they came from.
//!
//! Each dead letter is sent once, even if a run is interrupted. They are read a page at a time, and sent in
//! order of origin and offset, one batch at a time. Before each batch, the run commits the page's start under
//! a consumer group of its own, with an [`Intent`] as the offset's metadata. The next run then knows that
//! everything before that batch was sent, and checks whether the batch itself was.
//!
//! A transaction would not do: by default, share groups deliver the records of aborted transactions too.

mod dead_letters;

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use clap::Args;
use dead_letters::{Content, DeadLetter, end_of, read_original, read_page, search};
use ringlane_client::{Client, Error, Position, TopicPartition, partition_of_key};
use ringlane_protocol::batch::{BatchBuilder, Producer, sequence_after};
use ringlane_protocol::{ErrorCode, dead_letter};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::output::{Output, count};
use super::{Failure, Outcome, values, warn};

/// The batch size before compression. Each batch costs a commit, so batches are large, but well under Kafka's
/// default limit.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = values::name)]
    group: String,
    /// The dead-letter topic [default: the group's]
    #[arg(short, long, value_parser = values::name)]
    topic: Option<String>,
    /// Count the letters, and send none
    #[arg(long)]
    dry_run: bool,
}

/// The one batch that may or may not have been stored. It is kept as JSON in an offset's metadata, so the
/// field names must not change.
#[derive(Serialize, Deserialize)]
struct Intent {
    /// The end of the page that the batch belongs to.
    window_end: i64,
    topic: String,
    origin_partition: i32,
    /// The offsets of the batch's dead letters in the dead-letter topic.
    letters: RangeInclusive<i64>,
    partition: i32,
    /// If the batch was stored, it is at this offset of that partition or later.
    not_before: i64,
    producer_id: i64,
    producer_epoch: i16,
    sequence: i32,
}

/// Dead letters of one origin that go back together, each with its offset in the dead-letter topic.
struct OutgoingBatch {
    to: TopicPartition,
    records: Vec<(i64, Content)>,
    bytes: usize,
}

/// The part of the dead-letter topic that is being sent.
struct PageRange<'a> {
    partition: &'a TopicPartition,
    page: Range<i64>,
}

struct Redrive<'a> {
    client: &'a Client,
    arguments: &'a Arguments,
    /// The consumer group whose committed offsets record the redrive's progress.
    progress_group: String,
    /// The producer id of this run, with sequence 0.
    producer: Option<Producer>,
    /// The producer id and sequence for the next batch to each partition.
    producers: BTreeMap<TopicPartition, Producer>,
    sent: usize,
    /// Dead letters whose topic or only copy is gone, or that their topic refuses for their size.
    skipped: usize,
}

fn code_of(error: &Failure) -> Option<ErrorCode> {
    error.downcast_ref().and_then(Error::code)
}

/// Whether the error shows that a dead letter can never be sent back.
fn is_permanent(error: &Failure) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Error::NoSuchTopic(_) | Error::NoSuchPartition { .. })
    ) || matches!(
        code_of(error),
        Some(ErrorCode::MESSAGE_TOO_LARGE | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    )
}

pub async fn run(arguments: Arguments, client: &Client, output: Output) -> Outcome {
    let group = &arguments.group;
    let topic = match &arguments.topic {
        Some(topic) => topic.clone(),
        None => (client
            .group_settings(group)
            .await?
            .remove(dead_letter::NAME)
            .filter(|it| !it.is_empty()))
        .ok_or_else(|| {
            format!("group {group:?} has no dead-letter topic: name a topic with --topic")
        })?,
    };
    let partitions = client.topic(&topic).await?.select(&[])?;
    // Records that fail again meanwhile are left for the next run.
    let ends = client.offsets(&partitions, Position::End).await?;
    let mut redrive = Redrive {
        client,
        arguments: &arguments,
        progress_group: format!("{group}{}", dead_letter::REDRIVE_SUFFIX),
        producer: None,
        producers: BTreeMap::new(),
        sent: 0,
        skipped: 0,
    };
    let mut progress = client
        .committed_with_metadata(&redrive.progress_group)
        .await?;
    for (partition, start) in client.offsets(&partitions, Position::Start).await? {
        let (committed, metadata) = progress.remove(&partition).unwrap_or_default();
        let (mut next, mut intent) = (committed.max(start), serde_json::from_str(&metadata).ok());
        while next < ends[&partition] {
            let offsets = next..ends[&partition];
            next = redrive
                .send_page(&partition, offsets, intent.take())
                .await?;
        }
    }
    let Redrive { sent, skipped, .. } = redrive;
    if skipped > 0 {
        warn(format!(
            "passed over {} that cannot be sent back",
            count(skipped, "dead letter")
        ));
    }
    let verb = if arguments.dry_run {
        "Would send"
    } else {
        "Sent"
    };
    output.show(
        &json!({ "group": group, "topic": topic, "sent": sent, "passed_over": skipped }),
        || format!("{verb} back {}\n", count(sent, "dead letter")),
    )
}

impl Redrive<'_> {
    /// Sends the first page of `offsets`, or the rest of the one that an earlier run left. Returns its end.
    async fn send_page(
        &mut self,
        partition: &TopicPartition,
        mut offsets: Range<i64>,
        intent: Option<Intent>,
    ) -> Outcome<i64> {
        // Retention may have removed the whole page since.
        let intent = intent.filter(|it| it.window_end > offsets.start);
        offsets.end = (intent.as_ref()).map_or(offsets.end, |it| it.window_end.min(offsets.end));
        let (group, range) = (&self.arguments.group, (partition, offsets.clone()));
        let mut page = read_page(self.client, group, range, intent.is_some()).await?;
        let source = PageRange {
            partition,
            page: offsets.start..page.end,
        };
        if let Some(intent) = intent {
            let origin = TopicPartition::new(&intent.topic, intent.origin_partition);
            page.by_origin.retain(|other, _| *other >= origin);
            let letters = page.by_origin.entry(origin.clone()).or_default();
            letters.retain(|letter| letter.offset >= *intent.letters.start());
            let in_doubt = letters.extract_if(.., |it| intent.letters.contains(&it.offset));
            let in_doubt = in_doubt.collect();
            if !self.find_batch(&intent).await? {
                self.send(&source, &origin, in_doubt).await?;
            }
        }
        for (origin, letters) in page.by_origin {
            self.send(&source, &origin, letters).await?;
        }
        if !self.arguments.dry_run {
            let reached = [(partition.clone(), page.end)].into();
            self.client.commit(&self.progress_group, &reached).await?;
        }
        Ok(page.end)
    }

    /// Whether the batch was stored. If not, it may still be in flight, so it is sent again with the same
    /// producer id and sequence, which the broker deduplicates.
    async fn find_batch(&mut self, intent: &Intent) -> Outcome<bool> {
        let to = TopicPartition::new(&intent.topic, intent.partition);
        let end = match end_of(self.client, &to).await {
            Err(error) if is_permanent(&error) => return Ok(false),
            end => end?,
        };
        let wanted = (intent.producer_id, intent.sequence);
        let found = search(self.client, &to, intent.not_before.min(end)..end, |batch| {
            Ok(((batch.header.producer_id, batch.header.base_sequence) == wanted).then_some(()))
        });
        if found.await?.is_some() {
            return Ok(true);
        }
        let producer = Producer {
            id: intent.producer_id,
            epoch: intent.producer_epoch,
            base_sequence: intent.sequence,
            transactional: false,
        };
        self.producers.insert(to, producer);
        Ok(false)
    }

    fn skip(&mut self, source: &PageRange, offset: i64, error: Failure) -> Outcome {
        if !is_permanent(&error) {
            return Err(error);
        }
        warn(format!(
            "the letter at offset {offset} of {}: {error}",
            source.partition
        ));
        self.skipped += 1;
        Ok(())
    }

    async fn send(
        &mut self,
        source: &PageRange<'_>,
        origin: &TopicPartition,
        letters: Vec<DeadLetter>,
    ) -> Outcome {
        let partitions = match self.client.topic(&origin.topic).await {
            Err(Error::NoSuchTopic(name)) => {
                let gone = || Error::NoSuchTopic(name.clone()).into();
                return (letters.iter()).try_for_each(|it| self.skip(source, it.offset, gone()));
            }
            topic => topic?.partitions.len(),
        };
        let mut open: Option<OutgoingBatch> = None;
        for letter in letters {
            let content = match letter.copy {
                Some(copy) => Ok(Some(copy)),
                None => read_original(self.client, origin, letter.original_offset).await,
            };
            let content = match content {
                Ok(Some(content)) => content,
                Ok(None) => {
                    self.skipped += 1;
                    continue;
                }
                Err(error) => {
                    self.skip(source, letter.offset, error)?;
                    continue;
                }
            };
            // The topic may have been made again with fewer partitions.
            let index = usize::try_from(origin.partition)
                .ok()
                .filter(|it| *it < partitions);
            let by_key =
                || (content.key.as_deref()).map_or(0, |key| partition_of_key(key, partitions));
            let to = TopicPartition::new(&origin.topic, index.unwrap_or_else(by_key) as i32);
            let is_closed = |batch: &mut OutgoingBatch| {
                batch.to != to
                    || batch.records[0].1.compression != content.compression
                    || batch.bytes + content.bytes > BATCH_BYTES
            };
            if let Some(closed) = open.take_if(is_closed) {
                self.send_in_parts(source, origin, closed).await?;
            }
            let batch = open.get_or_insert_with(|| OutgoingBatch {
                to,
                records: Vec::new(),
                bytes: 0,
            });
            batch.bytes += content.bytes;
            batch.records.push((letter.offset, content));
        }
        match open {
            Some(last) => self.send_in_parts(source, origin, last).await,
            None => Ok(()),
        }
    }

    /// Halves a batch that is refused for its size, so that one large record takes no other with it.
    async fn send_in_parts(
        &mut self,
        source: &PageRange<'_>,
        origin: &TopicPartition,
        batch: OutgoingBatch,
    ) -> Outcome {
        let mut parts = vec![&batch.records[..]];
        while let Some(part) = parts.pop() {
            match self.store(source, origin, &batch.to, part).await {
                Ok(()) => self.sent += part.len(),
                Err(error) if part.len() > 1 && is_permanent(&error) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                Err(error) => self.skip(source, part[0].0, error)?,
            }
        }
        Ok(())
    }

    async fn store(
        &mut self,
        source: &PageRange<'_>,
        origin: &TopicPartition,
        to: &TopicPartition,
        records: &[(i64, Content)],
    ) -> Outcome {
        if self.arguments.dry_run {
            return Ok(());
        }
        let own = match self.producer {
            Some(own) => own,
            None => *self.producer.insert(self.client.new_producer_id().await?),
        };
        let producer = self.producers.entry(to.clone()).or_insert(own);
        let intent = Intent {
            window_end: source.page.end,
            topic: origin.topic.clone(),
            origin_partition: origin.partition,
            letters: records[0].0..=records[records.len() - 1].0,
            partition: to.partition,
            not_before: end_of(self.client, to).await?,
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            sequence: producer.base_sequence,
        };
        let (start, metadata) = (
            [(source.partition.clone(), source.page.start)].into(),
            serde_json::to_string(&intent)?,
        );
        // The error becomes text, so that [`is_permanent`] cannot mistake a failed commit for a dead letter that
        // should be skipped.
        (self
            .client
            .commit_with_metadata(&self.progress_group, &start, &metadata)
            .await)
            .map_err(|error| error.to_string())?;
        let mut builder = BatchBuilder::new(records[0].1.compression);
        records
            .iter()
            .for_each(|(_, content)| content.add_to(&mut builder));
        self.client.append(to, builder.finish(*producer)).await?;
        producer.base_sequence = sequence_after(producer.base_sequence, records.len() as i32);
        Ok(())
    }
}
