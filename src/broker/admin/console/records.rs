//! A page of one partition's records.

use std::str::Utf8Error;

use hyper::StatusCode;
use ringlane_common::security::acl::Operation;
use ringlane_metadata::{Partition, Topic};
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{self, BatchError, Excerpt};
use ringlane_protocol::messages::*;
use ringlane_runtime::{Budget, yield_if_due};
use serde_json::{Value, json};

use super::{Answer, Console, exact};
use crate::admin::http::{Request, Response};

const RECORDS: usize = 25;
const FETCH_BYTES: i32 = 512 << 10;
/// The most fetches for one page. It takes several where batches are large, or segments small.
const FETCHES: usize = 8;
const SHOWN_BYTES: usize = 4096;
/// A record that inflates to more is shown without its headers.
const READ_BYTES: usize = 1 << 20;
const SHOWN_HEADERS: usize = 32;

/// As text if it is UTF-8, and otherwise with escapes.
fn shown(bytes: Option<&[u8]>, whole_bytes: usize) -> Value {
    let Some(bytes) = bytes else {
        return Value::Null;
    };
    // An excerpt may end within a character.
    let is_cut_text = |it: &Utf8Error| bytes.len() < whole_bytes && it.error_len().is_none();
    let cut_at = str::from_utf8(bytes)
        .err()
        .filter(is_cut_text)
        .map(|it| it.valid_up_to());
    let text = match str::from_utf8(&bytes[..cut_at.unwrap_or(bytes.len())]) {
        Ok(text) => text[..text.floor_char_boundary(SHOWN_BYTES)].to_owned(),
        Err(_) => bytes[..bytes.len().min(SHOWN_BYTES)]
            .escape_ascii()
            .to_string(),
    };
    json!({"text": text, "bytes": whole_bytes, "is_cut": whole_bytes > SHOWN_BYTES})
}

fn row(excerpt: &Excerpt) -> Value {
    let record = &excerpt.record;
    let whole = |bytes: Option<&[u8]>| shown(bytes, bytes.map_or(0, <[u8]>::len));
    let headers = record.headers.iter().take(SHOWN_HEADERS);
    json!({
        "offset": exact(Some(Offset(record.offset))),
        "timestamp": record.timestamp,
        "key": shown(record.key, excerpt.key_bytes),
        "value": shown(record.value, excerpt.value_bytes),
        "headers": headers.map(|it| json!([whole(Some(it.key)), whole(it.value)])).collect::<Value>(),
    })
}

/// Adds the records from `next` on while there is room, and moves `next` past them.
async fn take(
    data: &PartitionData,
    next: &mut i64,
    rows: &mut Vec<Value>,
    inflation: &Budget,
) -> Result<(), BatchError> {
    for batch in data.records.0.iter().flat_map(batch::batches) {
        let batch = batch?;
        let _memory = inflation.reserve(batch.inflation_bytes()).await;
        let mut records = batch.records()?;
        while !batch.header.is_control()
            && let Some(excerpt) = records.next_excerpt(READ_BYTES)?
        {
            if excerpt.record.offset >= *next {
                *next = excerpt.record.offset;
                if rows.len() == RECORDS {
                    return Ok(());
                }
                rows.push(row(&excerpt));
            }
        }
        *next = batch.header.next_offset().max(*next);
        yield_if_due().await;
    }
    Ok(())
}

fn unreadable(cause: impl std::fmt::Display) -> Response {
    Response::error(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("The partition cannot be read now: {cause}."),
    )
}

impl Console<'_> {
    /// From the offset that was asked for, or else the last page.
    pub(super) async fn records(&self, request: &Request) -> Answer {
        let topic = self.named_topic(request, Operation::Read)?;
        let partition = request
            .parameter("partition")
            .parse()
            .ok()
            .and_then(|it| topic.partition(it));
        let partition = partition
            .ok_or_else(|| Response::error(StatusCode::NOT_FOUND, "There is no such partition."))?;
        let bound = async |timestamp| {
            let mut found = self
                .lookups
                .offsets([(&*topic.name, partition.index)].into(), timestamp)
                .await;
            found
                .pop_first()
                .map(|(_, offset)| offset)
                .ok_or_else(|| unreadable("it has no working leader"))
        };
        let (start, end) = (bound(EARLIEST).await?, bound(LATEST).await?);
        let asked = request
            .parameter("offset")
            .trim()
            .parse()
            .map_or(end - RECORDS as i64, Offset);
        let from = asked.min(end).max(start);
        let (mut next, mut rows) = (from, Vec::new());
        for _ in 0..FETCHES {
            if next < end && rows.len() < RECORDS {
                let data = self.fetch(topic, partition, next).await?;
                take(&data, &mut next.0, &mut rows, self.inflation)
                    .await
                    .map_err(unreadable)?;
            }
        }
        Ok(json!({
            "start": exact(Some(start)),
            "end": exact(Some(end)),
            "earlier": exact((from > start).then(|| start.max(from - RECORDS as i64))),
            "later": exact((next < end).then_some(next)),
            "rows": rows,
        }))
    }

    async fn fetch(
        &self,
        topic: &Topic,
        partition: &Partition,
        fetch_offset: Offset,
    ) -> Result<PartitionData, Response> {
        let wanted = FetchPartition {
            partition: partition.index,
            fetch_offset: fetch_offset.0,
            partition_max_bytes: FETCH_BYTES,
            ..Default::default()
        };
        let topics = vec![FetchTopic {
            topic_id: topic.id,
            partitions: vec![wanted],
            ..Default::default()
        }];
        let request = FetchRequest {
            topics,
            max_bytes: FETCH_BYTES,
            ..Default::default()
        };
        let leader = partition
            .leader
            .ok_or_else(|| unreadable("its leader does not answer"))?;
        let response = self.lookups.call(leader, request).await;
        match response.and_then(|mut it| it.responses.pop()?.partitions.pop()) {
            Some(data) if data.error_code.is_ok() => Ok(data),
            Some(data) => Err(unreadable(data.error_code)),
            None => Err(unreadable("its leader does not answer")),
        }
    }
}
