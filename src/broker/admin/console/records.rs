//! A page of one partition's records, and one record in full.

use std::collections::VecDeque;

use bytes::Bytes;
use hyper::{StatusCode, header};
use ringlane_common::security::acl::Operation;
use ringlane_protocol::Offset;
use ringlane_protocol::batch::Excerpt;
use ringlane_registry::wire::Part;
use serde_json::{Value, json};

use super::fields::{Decoder, IN_A_LIST, Limits, row};
use super::scan::{Allowance, Fate, Log, position_in};
use super::{Answer, Console, exact, not_understood};
use crate::http::{Request, Response};

const RECORDS: usize = 25;
const IN_FULL: Limits = Limits {
    bytes: 4 << 20,
    headers: 10_000,
};

/// Where the last [`RECORDS`] records before `end` begin. Compaction may have left any gaps between them.
async fn page_before(log: Log<'_>, start: i64, end: i64) -> Result<i64, Response> {
    let (mut from, mut width, mut wanted, allowance) =
        (end, RECORDS as i64, RECORDS, &mut Allowance::default());
    while from > start && wanted > 0 && (from == end || allowance.is_left()) {
        let (low, mut last) = (start.max(from.saturating_sub(width)), VecDeque::new());
        let keep_last = async |excerpt: &Excerpt<'_>, _| {
            last.push_back(excerpt.record.offset);
            last.drain(..last.len().saturating_sub(wanted));
            true
        };
        if log.scan(low, from, allowance, keep_last).await? < from {
            return Ok(if from == end { low } else { from });
        }
        wanted -= last.len();
        (from, width) = (
            last.front().copied().filter(|_| wanted == 0).unwrap_or(low),
            width.saturating_mul(2),
        );
    }
    Ok(from)
}

impl Console<'_> {
    fn named_log(&self, request: &Request) -> Result<Log<'_>, Response> {
        Log::new(
            self,
            self.named_topic(request, Operation::Read)?,
            &request.parameter("partition"),
        )
    }

    /// From the position `offset`, or else up to the position `before`, or else the last page.
    pub(super) async fn records(&self, request: &Request) -> Answer {
        let (log, from, before) = (
            self.named_log(request)?,
            position_in(request, "offset")?,
            position_in(request, "before")?,
        );
        let bounds @ (start, end) = log.bounds().await?;
        let until = match before {
            Some(position) => log.resolve(position, bounds).await?,
            None => end,
        };
        let from = match from {
            Some(position) => log.resolve(position, bounds).await?,
            None => page_before(log, start, until).await?,
        };
        let (mut rows, mut decoder) = (Vec::new(), Decoder::new(self, &log.topic.name));
        let add = async |excerpt: &Excerpt<'_>, fate| {
            rows.push(row(
                log.partition.index,
                excerpt,
                fate,
                decoder.decode(excerpt).await,
                IN_A_LIST,
            ));
            rows.len() < RECORDS
        };
        let next = log
            .scan(from, until, &mut Allowance::default(), add)
            .await?;
        let offset = |it: Option<i64>| exact(it.map(Offset));
        Ok(json!({
            "start": offset(Some(start)),
            "end": offset(Some(end)),
            "from": offset(Some(from)),
            "earlier": offset((from > start).then_some(from)),
            "later": offset((next < end).then_some(next)),
            "rows": rows,
        }))
    }

    async fn one<T>(
        &self,
        request: &Request,
        mut read: impl AsyncFnMut(i32, &Excerpt<'_>, Fate) -> T,
    ) -> Result<T, Response> {
        let mut log = self.named_log(request)?;
        log.record_bytes = IN_FULL.bytes;
        let offset: i64 = request
            .parameter("offset")
            .parse()
            .map_err(|_| not_understood("The offset is not a number."))?;
        let ((start, end), mut found) = (log.bounds().await?, None);
        let take = async |excerpt: &Excerpt<'_>, fate| {
            found = Some(read(log.partition.index, excerpt, fate).await);
            false
        };
        if (start..end).contains(&offset)
            && log
                .scan(offset, offset + 1, &mut Allowance::default(), take)
                .await?
                == offset
        {
            return Err(Response::error(
                StatusCode::SERVICE_UNAVAILABLE,
                "The record is still on its way from the object store.",
            ));
        }
        found.ok_or_else(|| Response::error(StatusCode::NOT_FOUND, format!("There is no record at offset {offset}. The partition has offsets from {start} up to {end}, and compaction leaves gaps.")))
    }

    pub(super) async fn record(&self, request: &Request) -> Result<Value, Response> {
        self.one(request, async |partition, excerpt: &Excerpt<'_>, fate| {
            row(
                partition,
                excerpt,
                fate,
                Decoder::new(self, &request.parameter("name"))
                    .decode(excerpt)
                    .await,
                IN_FULL,
            )
        })
        .await
    }

    /// The bytes of a key or a value, as they are stored.
    pub(super) async fn download(&self, request: &Request) -> Result<Response, Response> {
        let part = if request.parameter("part") == "key" {
            Part::Key
        } else {
            Part::Value
        };
        let bytes = self
            .one(request, async |_, excerpt: &Excerpt<'_>, _| {
                excerpt
                    .is_whole()
                    .then(|| Bytes::copy_from_slice(part.of(&excerpt.record).unwrap_or_default()))
            })
            .await?;
        let too_large = || {
            Response::error(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!(
                    "The record inflates to over {} bytes: read it with `ringlane consume`.",
                    IN_FULL.bytes
                ),
            )
        };
        let mut response = Response::ok("application/octet-stream", bytes.ok_or_else(too_large)?);
        response
            .headers
            .push((header::CONTENT_DISPOSITION, "attachment"));
        Ok(response)
    }
}
