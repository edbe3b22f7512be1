//! A delayed fetch: how a fetch waits for `min_bytes`, and when it completes.
//!
//! There is no shared purgatory. The fetch waits in its connection's task, and sends a read to each
//! shard that owns some of its partitions. A shard answers at once with what it has. If that is
//! less than `min_bytes`, it answers a second time when one of the partitions changes, as when its
//! high watermark advances. A read does not move the fetch offset, so each result replaces the one
//! before. A shard's side of this is in `replica/fetch`.
//!
//! The fetch completes when [`DelayedFetch::can_complete`] holds, when `max_wait_ms` has passed, or
//! when other requests wait for memory that it holds. The `a_long_poll_*` tests in
//! tests/broker/requests.rs cover the first two.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll::{Pending, Ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use ringlane_protocol::messages::*;
use ringlane_runtime::{Awaited, now, reply_channel, sleep_until, timeout_at};

use super::session::ShardChanges;
use crate::replica::{
    DelayedFetchId, Isolation, PartitionReadResult, ReadOutcome, ReadResult, ShardFetch,
};
use crate::server::request_context::RequestContext;
use crate::shard::Message;

/// Each shard may read this much, even if together they read more than the response can take.
const MIN_SHARD_BYTES: usize = 1 << 20;
/// The pause before reading again, so that a fetch with a large `min_bytes` does not read at every
/// append.
const REREAD_DELAY: Duration = Duration::from_millis(2);
/// How often a waiting fetch checks whether others need the memory that it holds.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The part of a fetch that one shard owns.
struct ShardRead {
    shard: usize,
    /// Changes to the session, which go with the first read.
    changes: Option<ShardChanges>,
    /// The latest result.
    result: ReadResult,
    /// The shard's second answer, until it arrives or the shard drops it.
    wakeup: Option<Awaited<ReadResult>>,
}

pub(super) struct DelayedFetch<'a> {
    context: &'a RequestContext,
    delayed_fetch_id: DelayedFetchId,
    /// The consumer's rack, for choosing a preferred read replica (KIP-392).
    rack: Option<Arc<str>>,
    isolation: Isolation,
    reads: Vec<ShardRead>,
    min_bytes: usize,
    max_bytes_per_shard: usize,
}

impl<'a> DelayedFetch<'a> {
    /// `changes` has an entry for each shard that owns some of the session's partitions.
    pub fn new(
        context: &'a RequestContext,
        request: &FetchRequest,
        delayed_fetch_id: DelayedFetchId,
        changes: Vec<(usize, ShardChanges)>,
        min_bytes: usize,
        max_bytes: usize,
    ) -> Self {
        let max_bytes_per_shard = (max_bytes / changes.len().max(1))
            .max(min_bytes)
            .max(MIN_SHARD_BYTES)
            .min(max_bytes);
        let read = |(shard, changes)| ShardRead {
            shard,
            changes: Some(changes),
            result: ReadResult::default(),
            wakeup: None,
        };
        Self {
            context,
            delayed_fetch_id,
            rack: (!request.rack_id.is_empty()).then(|| request.rack_id.as_str().into()),
            isolation: Isolation::from_level(request.isolation_level),
            reads: changes.into_iter().map(read).collect(),
            min_bytes,
            max_bytes_per_shard,
        }
    }

    pub async fn wait_until_complete(&mut self, deadline: Instant) {
        self.read().await;
        while !self.can_complete() && now() < deadline && !self.holds_wanted_memory() {
            let woken = timeout_at(deadline.min(now() + CHECK_INTERVAL), self.next_wakeup()).await;
            if woken.is_some() && !self.can_complete() {
                sleep_until(deadline.min(now() + REREAD_DELAY)).await;
                self.read().await;
            }
        }
    }

    /// Hands over each partition's result. Their memory stays charged until the response is sent.
    pub fn drain_into(self, results: &mut Vec<PartitionReadResult>) {
        for ShardRead { result, .. } in self.reads {
            results.extend(result.reports);
            if let Some(charge) = result.charge {
                self.context.hold(charge);
            }
        }
    }

    /// Reads from each shard that has no wakeup outstanding, and waits for their first answers.
    async fn read(&mut self) {
        let mut sent = Vec::new();
        for read in self.reads.iter_mut().filter(|read| read.wakeup.is_none()) {
            let ShardChanges {
                reset,
                forgotten,
                updated,
            } = read.changes.take().unwrap_or_default();
            let (later, wakeup) = reply_channel();
            (read.wakeup, read.result) = (Some(wakeup), ReadResult::default());
            let (delayed_fetch_id, min_bytes, max_bytes) = (
                self.delayed_fetch_id,
                self.min_bytes,
                self.max_bytes_per_shard,
            );
            let message = |now| {
                Message::Fetch(ShardFetch {
                    delayed_fetch_id,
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
            sent.push((self.context.shard().ask(read.shard, message), read));
        }
        for (result, read) in sent {
            read.result = result.await.unwrap_or_default();
        }
    }

    /// Waits until at least one shard has sent or dropped its second answer.
    async fn next_wakeup(&mut self) {
        poll_fn(|task| {
            let mut woken = Pending;
            for read in &mut self.reads {
                if let Some(Ready(result)) =
                    read.wakeup.as_mut().map(|wakeup| wakeup.poll_unpin(task))
                {
                    read.wakeup = None;
                    if let Some(result) = result {
                        read.result = result;
                    }
                    woken = Ready(());
                }
            }
            woken
        })
        .await;
    }

    /// The conditions of Kafka's `DelayedFetch.tryComplete`.
    fn can_complete(&self) -> bool {
        let mut bytes = 0;
        for partition in self.reads.iter().flat_map(|read| &read.result.reports) {
            match &partition.read_outcome {
                ReadOutcome::NoRecords => {}
                // The read stopped before the last readable offset, so waiting would not lengthen
                // it.
                ReadOutcome::Records(slice, _)
                    if partition
                        .bounds
                        .is_some_and(|it| slice.next_offset < it.end(self.isolation)) =>
                {
                    return true;
                }
                ReadOutcome::Records(slice, _) => bytes += slice.bytes,
                // A diverging epoch, a preferred read replica or an error is returned at once.
                ReadOutcome::Diverged { .. }
                | ReadOutcome::PreferredReadReplica(_)
                | ReadOutcome::Failed(_) => return true,
            }
        }
        bytes >= self.min_bytes || self.reads.iter().any(|read| read.result.is_full)
    }

    fn holds_wanted_memory(&self) -> bool {
        let mut charges = self.reads.iter().flat_map(|read| &read.result.charge);
        self.context.holds_wanted_memory() || charges.any(|charge| charge.has_waiters())
    }
}
