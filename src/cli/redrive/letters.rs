//! Reading dead letters, and the records that they stand for.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Outcome;
use ringlane_client::{Client, Fetcher, Position, TopicPartition, timestamp_now};
use ringlane_protocol::batch::{Batch, BatchBuilder, Compression, Header, Record};
use ringlane_protocol::dead_letter;

/// A window ends once its letters take this much memory.
const WINDOW_BYTES: usize = 8 << 20;

/// A record as it is to be sent back.
pub struct Content {
    pub key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// It goes back compressed as it was found, so that it fits.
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

pub struct Letter {
    /// In the dead-letter topic.
    pub offset: i64,
    pub original_offset: i64,
    /// `None` if it only points to the original.
    pub copy: Option<Content>,
}

/// The letters of a range of one partition, by the partition that they came from.
#[derive(Default)]
pub struct Window {
    pub by_origin: BTreeMap<TopicPartition, Vec<Letter>>,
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

/// `None` for the letters of other groups, and for records that are not letters.
fn origin(letter: &Record, group: &str) -> Option<(TopicPartition, i64)> {
    context(letter, dead_letter::GROUP).filter(|named| *named == group)?;
    let partition = context(letter, dead_letter::PARTITION)?.parse().ok()?;
    let offset = context(letter, dead_letter::OFFSET)?.parse().ok()?;
    let topic = context(letter, dead_letter::TOPIC)?;
    Some((TopicPartition::new(topic, partition), offset))
}

/// Shows `visit` the batches with some of `offsets`, which the log must reach, until it gives an answer.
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

/// Reads all of `offsets` if `must_be_whole`, and otherwise as many as fit a window.
pub async fn read_window(
    client: &Client,
    group: &str,
    (partition, offsets): (&TopicPartition, Range<i64>),
    must_be_whole: bool,
) -> Outcome<Window> {
    let (mut window, mut bytes) = (Window::default(), 0);
    let take = |batch: &Batch| {
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            let origin = origin(&record, group).filter(|_| offsets.contains(&record.offset));
            let Some((origin, original_offset)) = origin else {
                continue;
            };
            if bytes >= WINDOW_BYTES && !must_be_whole {
                return Ok(Some(record.offset));
            }
            bytes += record.raw.len() + size_of::<Letter>();
            let is_copy = record.key.or(record.value).is_some()
                || !record.headers.iter().all(|it| dead_letter::is_context(&it));
            window.by_origin.entry(origin).or_default().push(Letter {
                offset: record.offset,
                original_offset,
                copy: is_copy.then(|| Content::of(&record, batch)).transpose()?,
            });
        }
        Ok(None)
    };
    let stopped_at = search(client, partition, offsets.clone(), take).await?;
    window.end = stopped_at.unwrap_or(offsets.end);
    Ok(window)
}

/// `None` if retention or compaction has removed it.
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
