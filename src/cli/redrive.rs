//! `ringlane group redrive`: sends a group's dead letters back to the partitions that they came from.
//!
//! How far it has come is committed under a consumer group of its own, after the records are
//! acknowledged. So a run that is cut short may send a letter twice, and loses none.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::json;

use super::output::{Output, count};
use super::{Outcome, values, warn};
use crate::client::{
    Acks, Client, Error, Fetcher, NewRecord, Offsets, Position, Producer, ProducerOptions,
    TopicPartition, timestamp_now,
};
use crate::protocol::batch::{Compression, Record};
use crate::protocol::{ErrorCode, dead_letter};

const OPTIONS: ProducerOptions = ProducerOptions {
    acks: Acks::All,
    compression: Compression::None,
    batch_bytes: 16 << 10,
};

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

fn context<'a>(letter: &Record<'a>, name: &str) -> Option<&'a str> {
    let header = letter
        .headers
        .iter()
        .filter(|it| it.key == name.as_bytes())
        .last()?;
    str::from_utf8(header.value?).ok()
}

struct Redrive<'a> {
    client: &'a Client,
    arguments: &'a Arguments,
    producers: BTreeMap<String, (Producer, usize)>,
    /// The producers' own. A record goes back compressed as it was found, so that it fits.
    compression: Compression,
    sent: usize,
    /// Letters whose topic or only copy is gone, or that their topic refuses for their size.
    lost: usize,
}

fn is_final(error: &Error) -> bool {
    matches!(
        error,
        Error::NoSuchTopic(_)
            | Error::NoSuchPartition { .. }
            | Error::Refused {
                code: ErrorCode::MESSAGE_TOO_LARGE | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                ..
            }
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
    let bookmark = format!("{group}.redrive");
    let mut starts = client.offsets(&partitions, Position::Start).await?;
    for (partition, offset) in client.committed(&bookmark).await? {
        starts
            .entry(partition)
            .and_modify(|start| *start = offset.max(*start));
    }
    starts.retain(|partition, start| *start < ends[partition]);
    let mut fetcher = Fetcher::open(client, &starts).await?;
    let mut redrive = Redrive {
        client,
        arguments: &arguments,
        producers: BTreeMap::new(),
        compression: Compression::None,
        sent: 0,
        lost: 0,
    };
    while !starts.is_empty() {
        let mut reached = Offsets::new();
        for fetched in fetcher.next().await? {
            let partition = fetcher.partition(fetched.slot);
            let wanted = fetched.from_offset..fetched.next_offset.min(ends[partition]);
            for batch in &fetched.batches {
                let mut letters = batch.records()?;
                while let Some(letter) = letters.next_record()? {
                    if wanted.contains(&letter.offset) {
                        match redrive.send(&letter, batch.header.compression()?).await {
                            Err(error) if error.downcast_ref().is_some_and(is_final) => {
                                warn(format!(
                                    "the letter at offset {} of {partition}: {error}",
                                    letter.offset
                                ));
                                redrive.lost += 1;
                            }
                            sent => sent?,
                        }
                    }
                }
            }
            if wanted.end == ends[partition] {
                starts.remove(partition);
            }
            reached.insert(partition.clone(), wanted.end);
        }
        redrive.flush().await?;
        if !arguments.dry_run && !reached.is_empty() {
            client.commit(&bookmark, &reached).await?;
        }
    }
    let Redrive { sent, lost, .. } = redrive;
    if lost > 0 {
        warn(format!(
            "passed over {} that cannot be sent back",
            count(lost, "dead letter")
        ));
    }
    let verb = if arguments.dry_run {
        "Would send"
    } else {
        "Sent"
    };
    output.show(
        &json!({ "group": group, "topic": topic, "sent": sent, "passed_over": lost }),
        || format!("{verb} back {}\n", count(sent, "dead letter")),
    )
}

impl Redrive<'_> {
    /// Passes over the letters of other groups, and records that are not letters.
    async fn send(&mut self, letter: &Record<'_>, compression: Compression) -> Outcome {
        let origin = || {
            context(letter, dead_letter::GROUP).filter(|group| *group == self.arguments.group)?;
            let partition = context(letter, dead_letter::PARTITION)?.parse().ok()?;
            let offset: i64 = context(letter, dead_letter::OFFSET)?.parse().ok()?;
            let topic = context(letter, dead_letter::TOPIC)?;
            Some((TopicPartition::new(topic, partition), offset))
        };
        let Some((partition, offset)) = origin() else {
            return Ok(());
        };
        let is_copy = letter.key.or(letter.value).is_some()
            || !letter.headers.iter().all(|it| dead_letter::is_context(&it));
        if is_copy {
            return self.push(&partition, letter, compression).await;
        }
        let end = self
            .client
            .offsets(std::slice::from_ref(&partition), Position::End)
            .await?[&partition];
        let mut fetcher = Fetcher::open(self.client, &[(partition.clone(), offset)].into()).await?;
        let mut next = offset;
        while next <= offset && offset < end {
            for fetched in fetcher.next().await? {
                for batch in fetched
                    .batches
                    .iter()
                    .filter(|it| it.header.base_offset <= offset)
                {
                    let mut records = batch.records()?;
                    while let Some(record) = records.next_record()? {
                        if record.offset == offset {
                            return self
                                .push(&partition, &record, batch.header.compression()?)
                                .await;
                        }
                    }
                }
                next = fetched.next_offset;
            }
        }
        self.lost += 1;
        Ok(())
    }

    async fn push(
        &mut self,
        to: &TopicPartition,
        record: &Record<'_>,
        compression: Compression,
    ) -> Outcome {
        if self.arguments.dry_run {
            self.sent += 1;
            return Ok(());
        }
        // One that its topic may refuse goes alone, and so takes no other with it.
        let is_large = record.value.map_or(0, <[u8]>::len) > OPTIONS.batch_bytes;
        if is_large || compression != self.compression {
            self.flush().await?;
            (self.producers, self.compression) = (BTreeMap::new(), compression);
        }
        if !self.producers.contains_key(&to.topic) {
            let topic = self.client.topic(&to.topic).await?;
            let partitions = topic.partitions.len();
            let producer = Producer::open(
                self.client,
                topic,
                ProducerOptions {
                    compression,
                    ..OPTIONS
                },
            )
            .await?;
            self.producers
                .insert(to.topic.clone(), (producer, partitions));
        }
        let (producer, partitions) = self
            .producers
            .get_mut(&to.topic)
            .expect("it was just opened");
        let headers: Vec<_> = record
            .headers
            .iter()
            .filter(|it| !dead_letter::is_context(it))
            .collect();
        let copy = NewRecord {
            timestamp: timestamp_now(),
            key: record.key,
            value: record.value,
            headers: &headers,
        };
        // The topic may have been made again with fewer partitions.
        producer.push(
            usize::try_from(to.partition)
                .ok()
                .filter(|it| it < partitions),
            copy,
        );
        if is_large {
            self.flush().await.inspect_err(|_| self.producers.clear())?;
        }
        self.sent += 1;
        Ok(())
    }

    async fn flush(&mut self) -> Outcome {
        for (producer, _) in self.producers.values_mut() {
            while producer.unacknowledged_records() > 0 {
                producer.progress(&mut Vec::new()).await?;
            }
        }
        Ok(())
    }
}
