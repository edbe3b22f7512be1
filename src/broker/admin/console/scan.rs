//! Reads a partition's records for the console, and tells which belong to aborted transactions.

use std::collections::BTreeSet;
use std::time::Duration;

use hyper::StatusCode;
use ringlane_common::position::Position;
use ringlane_metadata::{Partition, Topic};
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{self, Excerpt};
use ringlane_protocol::messages::*;
use ringlane_runtime::{now, sleep, yield_if_due};

use super::{Console, not_understood};
use crate::http::{Request, Response};

const FETCH_BYTES: i32 = 512 << 10;
const RECORD_BYTES: usize = 2 << 20;
/// What one request may read, and the pace of that, which leaves the disk to clients.
const MAX_BYTES: usize = 16 << 20;
const BYTES_PER_SECOND: f64 = 32e6;
const MAX_TIME: Duration = Duration::from_millis(700);
/// This thread shares its cores with the shards, and the kernel would let it run for milliseconds while one waits.
const YIELD_AFTER: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fate {
    Visible,
    Aborted,
    /// It is in a transaction, at or after one that is still open.
    Undecided,
}

/// What one request has left.
pub(super) struct Allowance {
    bytes: usize,
    deadline: std::time::Instant,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            bytes: MAX_BYTES,
            deadline: now() + MAX_TIME,
        }
    }
}

impl Allowance {
    pub fn is_left(&self) -> bool {
        self.bytes > 0 && now() < self.deadline
    }
}

#[derive(Clone, Copy)]
pub(super) struct Log<'a> {
    console: &'a Console<'a>,
    pub topic: &'a Topic,
    pub partition: &'a Partition,
    /// A record that inflates to more is cut, and read without its headers.
    pub record_bytes: usize,
}

/// `None` if the parameter is empty.
pub(super) fn position_in(request: &Request, name: &str) -> Result<Option<Position>, Response> {
    let text = request.parameter(name);
    let text = Some(text.trim()).filter(|it| !it.is_empty());
    // The page shows offsets with separators.
    let plain = text.map(|it| {
        if it.bytes().all(|it| it.is_ascii_digit() || it == b',') {
            it.replace(',', "")
        } else {
            it.into()
        }
    });
    plain
        .map(|it| {
            it.parse().map_err(|expected| {
                not_understood(format!(
                    "The position {:?} is not understood: {expected}.",
                    format!("{it:.80}")
                ))
            })
        })
        .transpose()
}

impl<'a> Log<'a> {
    pub fn new(console: &'a Console<'a>, topic: &'a Topic, index: &str) -> Result<Self, Response> {
        let partition = index.trim().parse().ok().and_then(|it| topic.partition(it));
        let missing = || {
            Response::error(
                StatusCode::NOT_FOUND,
                format!(
                    "There is no such partition: they are numbered from 0 to {}.",
                    topic.partitions.len() - 1
                ),
            )
        };
        Ok(Self {
            console,
            topic,
            partition: partition.ok_or_else(missing)?,
            record_bytes: RECORD_BYTES,
        })
    }

    fn unreadable(self, cause: impl std::fmt::Display) -> Response {
        Response::error(
            StatusCode::SERVICE_UNAVAILABLE,
            format!(
                "Partition {} cannot be read now: {cause}.",
                self.partition.index
            ),
        )
    }

    async fn list(self, timestamp: i64) -> Result<i64, Response> {
        let mut found = self
            .console
            .lookups
            .offsets(
                [(&*self.topic.name, self.partition.index)].into(),
                timestamp,
            )
            .await;
        found
            .pop_first()
            .map(|(_, Offset(offset))| offset)
            .ok_or_else(|| self.unreadable("it has no working leader"))
    }

    /// The first offset, and the one after the last.
    pub async fn bounds(self) -> Result<(i64, i64), Response> {
        futures::try_join!(self.list(EARLIEST), self.list(LATEST))
    }

    pub async fn resolve(
        self,
        position: Position,
        (start, end): (i64, i64),
    ) -> Result<i64, Response> {
        let offset = match position {
            Position::Start => start,
            Position::End => end,
            Position::Offset(offset) => offset,
            Position::BeforeEnd(count) => end.saturating_sub(count),
            Position::LocalStart => self.list(EARLIEST_LOCAL).await?,
            Position::Time(ms) => Some(self.list(ms).await?)
                .filter(|it| *it >= 0)
                .unwrap_or(end),
        };
        Ok(offset.min(end).max(start))
    }

    async fn fetch(
        self,
        fetch_offset: i64,
        isolation_level: i8,
    ) -> Result<PartitionData, Response> {
        let wanted = FetchPartition {
            partition: self.partition.index,
            fetch_offset,
            partition_max_bytes: FETCH_BYTES,
            ..Default::default()
        };
        let topics = vec![FetchTopic {
            topic_id: self.topic.id,
            partitions: vec![wanted],
            ..Default::default()
        }];

        let request = FetchRequest {
            topics,
            max_bytes: FETCH_BYTES,
            isolation_level,
            ..Default::default()
        };
        let leader = self
            .partition
            .leader
            .ok_or_else(|| self.unreadable("it has no leader"))?;
        match self
            .console
            .lookups
            .call(leader, request)
            .await
            .and_then(|mut it| it.responses.pop()?.partitions.pop())
        {
            Some(data) if data.error_code.is_ok() => Ok(data),
            Some(data) => Err(self.unreadable(data.error_code)),
            None => Err(self.unreadable("its leader does not answer")),
        }
    }

    /// Shows `visit` the records from `next` until `end`, while it returns true and the allowance lasts. Returns the first
    /// offset that has not been shown. It always reads something, so that repeating it comes to an end.
    pub async fn scan(
        self,
        mut next: i64,
        end: i64,
        allowance: &mut Allowance,
        mut visit: impl AsyncFnMut(&Excerpt<'_>, Fate) -> bool,
    ) -> Result<i64, Response> {
        let (first, mut yielded) = (next, now());
        while next < end && (next == first || allowance.is_left()) {
            let (began, asked) = (now(), next);
            // Only a `read_committed` fetch lists aborted transactions, and it stops at the first open one.
            let mut data = self.fetch(next, 1).await?;
            let is_stable = next < data.last_stable_offset;
            if !is_stable {
                data = self.fetch(next, 0).await?;
            }
            let (mut ahead, mut aborting) = (
                data.aborted_transactions.take().unwrap_or_default(),
                BTreeSet::new(),
            );
            ahead.sort_unstable_by_key(|it| -it.first_offset);
            for batch in data.records.0.iter().flat_map(batch::batches) {
                let batch = batch.map_err(|it| self.unreadable(it))?;
                let header = &batch.header;
                while let Some(begun) = ahead.pop_if(|it| it.first_offset <= header.last_offset()) {
                    aborting.insert(begun.producer_id);
                }
                let fate = match header.is_transactional() {
                    true if !is_stable => Fate::Undecided,
                    true if aborting.contains(&header.producer_id) => Fate::Aborted,
                    _ => Fate::Visible,
                };
                if header.is_control() {
                    aborting.remove(&header.producer_id);
                }
                let _memory = self
                    .console
                    .inflation
                    .reserve(batch.inflation_bytes())
                    .await;
                let mut records = batch.records().map_err(|it| self.unreadable(it))?;
                while !header.is_control()
                    && let Some(excerpt) = records
                        .next_excerpt(self.record_bytes)
                        .map_err(|it| self.unreadable(it))?
                {
                    let offset = excerpt.record.offset;
                    if offset >= end || (offset >= next && next > first && !allowance.is_left()) {
                        return Ok(offset.min(end));
                    } else if offset >= next {
                        next = offset + 1;
                        if !visit(&excerpt, fate).await {
                            return Ok(next);
                        }
                    }
                    if now() - yielded >= YIELD_AFTER {
                        std::thread::yield_now();
                        yielded = now();
                    }
                    yield_if_due().await;
                }
                next = header.next_offset().max(next).min(end);
            }
            allowance.bytes = allowance.bytes.saturating_sub(data.records.len());
            if next == asked {
                // The records are on their way from the object store.
                break;
            }
            sleep(
                Duration::from_secs_f64(data.records.len() as f64 / BYTES_PER_SECOND)
                    .saturating_sub(now() - began),
            )
            .await;
        }
        Ok(next)
    }
}
