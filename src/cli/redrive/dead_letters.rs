//! Reading dead letters (KIP-1191), and the original records that they stand for.

use std::collections::BTreeMap;
use std::ops::Range;

use ringlane_client::{Client, Fetcher, Position, TopicPartition, timestamp_now};
use ringlane_protocol::batch::{Batch, BatchBuilder, Compression, Header, Record};
use ringlane_protocol::dead_letter;

use crate::Outcome;

/// A page ends once its dead letters take this much memory.
const PAGE_BYTES: usize = 8 << 20;

/// A record as it is to be sent back.
pub struct Content {
    pub key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// The record is sent back with the compression that it was found with, so that it fits the topic's size
    /// limit.
    pub compression: Compression,
    pub bytes: usize,
}

impl Content {
    fn of(record: &Record, batch: &Batch) -> Outcome<Self> {
        let headers = record
            .headers
            .iter()
            .filter(|it| !dead_letter::is_context(it));
        Ok(Self {
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            headers: headers
                .map(|it| (it.key.into(), it.value.map(Vec::from)))
                .collect(),
            compression: batch.header.compression()?,
            bytes: record.raw.len(),
        })
    }

    pub fn add_to(&self, builder: &mut BatchBuilder) {
        let headers = self.headers.iter().map(|(key, value)| Header {
            key,
            value: value.as_deref(),
        });
        let (key, value) = (self.key.as_deref(), self.value.as_deref());
        builder.push(timestamp_now(), key, value, &Vec::from_iter(headers));
    }
}

pub struct DeadLetter {
    /// The offset in the dead-letter topic.
    pub offset: i64,
    pub original_offset: i64,
    /// `None` if the dead letter only points to the original record.
    pub copy: Option<Content>,
}

/// The dead letters in a range of one partition, by the partition that they came from.
#[derive(Default)]
pub struct Page {
    pub by_origin: BTreeMap<TopicPartition, Vec<DeadLetter>>,
    pub end: i64,
}

fn context<'a>(letter: &Record<'a>, name: &str) -> Option<&'a str> {
    let header = letter
        .headers
        .iter()
        .filter(|it| it.key == name.as_bytes())
        .last()?;
    str::from_utf8(header.value?).ok()
}

/// The partition and offset that a dead letter came from. `None` for other groups' dead letters, and for
/// other records.
fn origin(letter: &Record, group: &str) -> Option<(TopicPartition, i64)> {
    context(letter, dead_letter::GROUP).filter(|named| *named == group)?;
    let partition = context(letter, dead_letter::PARTITION)?.parse().ok()?;
    let offset = context(letter, dead_letter::OFFSET)?.parse().ok()?;
    let topic = context(letter, dead_letter::TOPIC)?;
    Some((TopicPartition::new(topic, partition), offset))
}

/// Calls `visit` with each batch that overlaps `offsets`, until it returns a value. The log must reach the
/// end of `offsets`.
pub async fn search<T>(
    client: &Client,
    partition: &TopicPartition,
    offsets: Range<i64>,
    mut visit: impl FnMut(&Batch) -> Outcome<Option<T>>,
) -> Outcome<Option<T>> {
    let mut next = offsets.start;
    let mut fetcher = Fetcher::open(client, &[(partition.clone(), next)].into()).await?;
    while next < offsets.end {
        for fetched in fetcher.next().await? {
            for batch in (fetched.batches.iter()).filter(|it| it.header.base_offset < offsets.end) {
                if let Some(answer) = visit(batch)? {
                    return Ok(Some(answer));
                }
            }
            next = fetched.next_offset;
        }
    }
    Ok(None)
}

pub async fn end_of(client: &Client, partition: &TopicPartition) -> Outcome<i64> {
    let ends = client.offsets(std::slice::from_ref(partition), Position::End);
    Ok(ends.await?[partition])
}

/// Reads all of `offsets` if `must_be_whole`, and otherwise as many as fit a page.
pub async fn read_page(
    client: &Client,
    group: &str,
    (partition, offsets): (&TopicPartition, Range<i64>),
    must_be_whole: bool,
) -> Outcome<Page> {
    let (mut page, mut bytes) = (Page::default(), 0);
    let take = |batch: &Batch| {
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            let origin = origin(&record, group).filter(|_| offsets.contains(&record.offset));
            let Some((origin, original_offset)) = origin else {
                continue;
            };
            if bytes >= PAGE_BYTES && !must_be_whole {
                return Ok(Some(record.offset));
            }
            bytes += record.raw.len() + size_of::<DeadLetter>();
            let is_copy = record.key.or(record.value).is_some()
                || !record.headers.iter().all(|it| dead_letter::is_context(&it));
            page.by_origin.entry(origin).or_default().push(DeadLetter {
                offset: record.offset,
                original_offset,
                copy: is_copy.then(|| Content::of(&record, batch)).transpose()?,
            });
        }
        Ok(None)
    };
    let stopped_at = search(client, partition, offsets.clone(), take).await?;
    page.end = stopped_at.unwrap_or(offsets.end);
    Ok(page)
}

/// Reads the record that a dead letter points to. `None` if retention or compaction has removed it.
pub async fn read_original(
    client: &Client,
    partition: &TopicPartition,
    offset: i64,
) -> Outcome<Option<Content>> {
    if !(0..end_of(client, partition).await?).contains(&offset) {
        return Ok(None);
    }
    search(client, partition, offset..offset + 1, |batch| {
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            if record.offset == offset {
                return Content::of(&record, batch).map(Some);
            }
        }
        Ok(None)
    })
    .await
}
