//! Fetch. Each owning shard says what it has now, and answers again when an append gives it more.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll::{Pending, Ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;

use super::empty_batches;
use super::session::{Changes, Entry, Session, TopicKey};
use super::session_cache;
use crate::server::exchange::Exchange;
use crate::shard::{Bounds, Findings, Isolation, Message, News, Poll, Report, WatchId};
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Records};
use ringlane_runtime::{Awaited, now, reply_channel, sleep_until, timeout_at};
use ringlane_storage::{Aborted, Slice};

/// Each shard may read this much, even if that makes more than the response can take.
const MIN_SHARE_BYTES: usize = 1 << 20;
/// A consumer that waits for many bytes is not told of every append.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(2);
/// How often a waiting fetch checks whether others need the memory that it holds.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// One owning shard, during one fetch.
struct Source {
    shard: usize,
    changes: Option<Changes>,
    findings: Findings,
    later: Option<Awaited<Findings>>,
}

struct Search<'a> {
    exchange: &'a Exchange,
    watch: WatchId,
    rack: Option<Arc<str>>,
    isolation: Isolation,
    sources: Vec<Source>,
    min_bytes: usize,
    share_bytes: usize,
}

pub(super) async fn fetch(exchange: &Exchange, request: FetchRequest) -> FetchResponse {
    let deadline = now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let peer = &exchange.peer;
    let resumed = session_cache::resume(peer, &request, exchange.version()).await;
    let (mut session, is_full) = match resumed {
        Ok(resumed) => resumed,
        Err(error_code) => {
            return FetchResponse {
                error_code,
                ..Default::default()
            };
        }
    };
    let max_bytes = request
        .max_bytes
        .clamp(0, exchange.shard().image().settings.fetch_max_bytes) as usize;
    let (changes, failures) = session.take_changes();
    let is_in_a_hurry =
        !failures.is_empty() || request.max_wait_ms <= 0 || session.entries.is_empty();
    let may_be_kafka_go = empty_batches::may_be_from_kafka_go(&request, exchange.version());
    let min_bytes = match request.min_bytes.max(0) as usize {
        _ if is_in_a_hurry => 0,
        // kafka-go cannot pass an empty batch at the log's end, and would ask for it without a pause.
        1..=HEADER_BYTES if may_be_kafka_go => HEADER_BYTES + 1,
        asked => asked,
    }
    .min(max_bytes.max(1));
    let share_bytes = (max_bytes / changes.len().max(1))
        .max(min_bytes)
        .max(MIN_SHARE_BYTES)
        .min(max_bytes);
    let source = |(shard, changes)| Source {
        shard,
        changes: Some(changes),
        findings: Findings::default(),
        later: None,
    };
    let isolation = Isolation::from_level(request.isolation_level);
    let mut search = Search {
        exchange,
        isolation,
        watch: session.watch,
        rack: (!request.rack_id.is_empty()).then(|| request.rack_id.as_str().into()),
        sources: changes.into_iter().map(source).collect(),
        min_bytes,
        share_bytes,
    };
    search.until_enough(deadline).await;

    let failed = |(token, code)| Report {
        token,
        bounds: Bounds::UNKNOWN,
        news: News::Failed(code),
    };
    let mut reports: Vec<Report> = failures.into_iter().map(failed).collect();
    for Source { findings, .. } in search.sources {
        reports.extend(findings.reports);
        findings
            .charge
            .into_iter()
            .for_each(|charge| exchange.hold(charge));
    }
    let mut assembly = Assembly {
        topics: Vec::new(),
        bytes: 0,
        max_bytes,
        is_full,
        may_be_kafka_go,
        read_committed: isolation == Isolation::ReadCommitted,
    };
    reports.sort_unstable_by_key(|report| session.entries[report.token].turn);
    reports
        .into_iter()
        .for_each(|report| assembly.add(exchange, &mut session, report));
    exchange.shard().metrics.borrow_mut().fetched_bytes += assembly.bytes as u64;
    if assembly.bytes > 0 {
        exchange.peer.activity.note_useful();
    }

    let response = FetchResponse {
        session_id: session.id,
        responses: assembly
            .topics
            .into_iter()
            .map(|(_, topic)| topic)
            .collect(),
        ..Default::default()
    };
    session_cache::keep(peer, session);
    response
}

impl Search<'_> {
    async fn until_enough(&mut self, deadline: Instant) {
        self.ask().await;
        while !self.has_enough() && now() < deadline && !self.is_in_the_way() {
            let heard = timeout_at(deadline.min(now() + CHECK_INTERVAL), self.hear_more()).await;
            if heard.is_some() && !self.has_enough() {
                sleep_until(deadline.min(now() + ASK_AGAIN_AFTER)).await;
                self.ask().await;
            }
        }
    }

    /// Polls the sources that owe no answer.
    async fn ask(&mut self) {
        let mut asked = Vec::new();
        for source in self
            .sources
            .iter_mut()
            .filter(|source| source.later.is_none())
        {
            let Changes {
                reset,
                forgotten,
                updated,
            } = source.changes.take().unwrap_or_default();
            let (later, awaited) = reply_channel();
            (source.later, source.findings) = (Some(awaited), Findings::default());
            let (watch, min_bytes, max_bytes) = (self.watch, self.min_bytes, self.share_bytes);
            let poll = |now| {
                Message::Poll(Poll {
                    watch,
                    rack: self.rack.clone(),
                    isolation: self.isolation,
                    reset,
                    forgotten,
                    updated,
                    min_bytes,
                    max_bytes,
                    now,
                    later,
                })
            };
            asked.push((self.exchange.shard().ask(source.shard, poll), source));
        }
        for (findings, source) in asked {
            source.findings = findings.await.unwrap_or_default();
        }
    }

    async fn hear_more(&mut self) {
        poll_fn(|context| {
            let mut heard = Pending;
            for source in &mut self.sources {
                if let Some(Ready(findings)) =
                    source.later.as_mut().map(|later| later.poll_unpin(context))
                {
                    source.later = None;
                    findings
                        .into_iter()
                        .for_each(|findings| source.findings = findings);
                    heard = Ready(());
                }
            }
            heard
        })
        .await;
    }

    fn has_enough(&self) -> bool {
        let mut bytes = 0;
        for report in self
            .sources
            .iter()
            .flat_map(|source| &source.findings.reports)
        {
            match &report.news {
                News::Bounds => {}
                // Waiting would not make this slice any longer.
                News::Records(slice, _)
                    if slice.next_offset < report.bounds.end(self.isolation) =>
                {
                    return true;
                }
                News::Records(slice, _) => bytes += slice.bytes,
                News::Diverged { .. } | News::Nearer(_) | News::Failed(_) => return true,
            }
        }
        bytes >= self.min_bytes || self.sources.iter().any(|source| source.findings.is_full)
    }

    fn is_in_the_way(&self) -> bool {
        self.exchange.is_in_the_way()
            || self
                .sources
                .iter()
                .flat_map(|source| &source.findings.charge)
                .any(|charge| charge.is_wanted())
    }
}

struct Assembly {
    topics: Vec<(TopicKey, FetchableTopicResponse)>,
    bytes: usize,
    max_bytes: usize,
    is_full: bool,
    may_be_kafka_go: bool,
    read_committed: bool,
}

impl Assembly {
    fn add(
        &mut self,
        exchange: &Exchange,
        session: &mut Session,
        Report {
            token,
            bounds,
            news,
        }: Report,
    ) {
        let entry = &mut session.entries[token];
        let mut data = PartitionData {
            partition_index: entry.asked.partition,
            high_watermark: bounds.high_watermark,
            last_stable_offset: bounds.last_stable,
            log_start_offset: bounds.log_start,
            aborted_transactions: self.read_committed.then(Vec::new),
            ..Default::default()
        };
        match news {
            News::Bounds => {}
            News::Records(slice, aborted) => {
                data.records = self.fitting(empty_batches::leave_out_inner(slice), entry);
                if let Some(route) = entry.route {
                    exchange.count_fetched(route.key, data.records.len());
                }
                let listed = |it: Aborted| AbortedTransaction {
                    producer_id: it.producer_id,
                    first_offset: it.first_offset,
                };
                if let Some(list) = &mut data.aborted_transactions {
                    list.extend(aborted.into_iter().map(listed));
                }
            }
            News::Diverged { epoch, end_offset } => {
                data.diverging_epoch = DivergingEpoch { epoch, end_offset }
            }
            News::Nearer(node) => data.preferred_read_replica = node,
            News::Failed(code) => data.error_code = code,
        }
        let is_served = !data.records.is_empty();
        let is_troubled = data.error_code != ErrorCode::NONE
            || data.diverging_epoch != DivergingEpoch::default()
            || data.preferred_read_replica >= 0;
        if std::mem::replace(&mut entry.known, bounds) == bounds
            && !(is_served || is_troubled || self.is_full)
        {
            return;
        }
        if self
            .topics
            .last()
            .is_none_or(|(topic, _)| *topic != entry.topic)
        {
            let response = match &entry.topic {
                TopicKey::Name(name) => FetchableTopicResponse {
                    topic: name.to_string(),
                    ..Default::default()
                },
                TopicKey::Id(id) => FetchableTopicResponse {
                    topic_id: *id,
                    ..Default::default()
                },
            };
            self.topics.push((entry.topic.clone(), response));
        }
        self.topics
            .last_mut()
            .expect("one was just pushed")
            .1
            .partitions
            .push(data);
        if is_served {
            session.send_to_back(token);
        }
        session.note_change(token);
    }

    /// The first batch of a response goes whole, whatever the limits. The last may be cut, as in Kafka.
    fn fitting(&mut self, slice: Slice, entry: &Entry) -> Records {
        let limit = self
            .max_bytes
            .saturating_sub(self.bytes)
            .min(entry.asked.partition_max_bytes.max(0) as usize);
        if self.bytes > 0 && slice.first_batch_bytes > limit {
            return Records::default();
        }
        let mut left = slice.bytes.min(limit.max(slice.first_batch_bytes));
        self.bytes += left;
        let cut = |mut part: Bytes| {
            part.truncate(left);
            left -= part.len();
            (!part.is_empty()).then_some(part)
        };
        let mut parts: Vec<_> = slice.parts.into_iter().filter_map(cut).collect();
        if self.may_be_kafka_go && slice.bytes == HEADER_BYTES {
            parts.push(empty_batches::cut_batch(slice.next_offset));
        }
        Records(parts)
    }
}
