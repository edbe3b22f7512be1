//! A delayed share fetch (KIP-932): acquires records from share partitions, or waits for some.
//!
//! Unlike a read, acquiring locks records and counts a delivery. So the owning shards are asked one
//! at a time, each for what is still wanted, and only one share partition may complete a fetch that
//! waits.

use std::time::{Duration, Instant};

use ringlane_protocol::{ErrorCode, TopicIdPartition};
use ringlane_runtime::{now, reply_channel, timeout_at};

use crate::server::api::routing::partitions::{PerShardRequests, owning_shard};
use crate::server::request_context::RequestContext;
use crate::shard::Message;
use crate::share::{
    CompletionClaim, ShareConnection, ShareFetchParams, ShareFetchResult, ShareMessage,
};

/// How often a waiting fetch checks whether others need the memory that it holds.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A fetch that waits for less than this might time out before its share partition has read the
/// disk.
const MIN_WAIT: Duration = Duration::from_millis(50);

pub(super) struct DelayedShareFetch<'a> {
    pub context: &'a RequestContext,
    pub params: ShareFetchParams,
    pub results: ShareFetchResult,
}

/// Withdraws a waiting fetch when it is dropped, so that no records are acquired for a fetch that
/// has ended.
struct WithdrawOnDrop(CompletionClaim);

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        self.0.take();
    }
}

impl DelayedShareFetch<'_> {
    /// Returns the partitions that can be fetched from. The group's offsets may have been altered
    /// before this member joined, so a share partition that is new to the session is first
    /// confirmed with the coordinator.
    pub async fn confirm_partitions(
        &mut self,
        sessions: &ShareConnection,
        partitions: Vec<(TopicIdPartition, bool)>,
    ) -> Vec<TopicIdPartition> {
        let (shard, member) = (self.context.shard(), &self.params.member);
        let (mut usable, mut new, mut requests) = (Vec::new(), Vec::new(), PerShardRequests::new());
        for (key, is_confirmed) in partitions {
            if is_confirmed {
                usable.push(key);
            } else {
                new.push(key);
                requests.push(owning_shard(shard, key).map(|owner| (owner, key)));
            }
        }
        let message =
            |keys, reply| Message::Share(ShareMessage::Inspect(member.group.clone(), keys, reply));
        for (key, outcome) in new
            .into_iter()
            .zip(requests.send(shard, message).outcomes().await)
        {
            match outcome {
                Ok(_) => {
                    sessions.edit(member, |it| {
                        it.partitions.get_mut(&key).map(|it| *it = true)
                    });
                    usable.push(key);
                }
                // Java's client would throw on this code. Given no records, it fetches again.
                Err(error) if error.code == ErrorCode::REQUEST_TIMED_OUT => {}
                Err(error) => self.results.push((key, Err(error))),
            }
        }
        usable
    }

    /// Acquires the records that are available now. If there are none, waits for some until
    /// `deadline`.
    pub async fn acquire_or_wait(&mut self, keys: Vec<TopicIdPartition>, deadline: Instant) {
        let shard = self.context.shard();
        let (is_single, mut owners) = (
            keys.len() == 1,
            Vec::<(usize, Vec<TopicIdPartition>)>::new(),
        );
        for key in keys {
            match owning_shard(shard, key) {
                Ok(owner) => match owners.iter_mut().find(|it| it.0 == owner) {
                    Some((_, keys)) => keys.push(key),
                    None => owners.push((owner, vec![key])),
                },
                Err(error) => self.results.push((key, Err(error))),
            }
        }
        // A fetch of one partition skips this pass: the waiting request below is answered at once
        // if there are records.
        let can_wait = self.results.is_empty() && deadline > now() + MIN_WAIT;
        if !(is_single && can_wait) {
            for (owner, keys) in &owners {
                let message = |reply| {
                    Message::Share(ShareMessage::Acquire(
                        self.params.clone(),
                        keys.clone(),
                        reply,
                    ))
                };
                let found = shard.ask(*owner, message).await.unwrap_or_default();
                let has_room = found.iter().all(|(_, found)| self.params.deduct(found));
                self.results.extend(found);
                if !has_room {
                    break;
                }
            }
        }
        if !self.results.is_empty() || deadline <= now() {
            return;
        }
        let (reply, mut awaited) = reply_channel();
        let waiting = WithdrawOnDrop(CompletionClaim::new(reply));
        for (owner, keys) in owners {
            let message = ShareMessage::DelayFetch(self.params.clone(), keys, waiting.0.clone());
            shard.send(owner, Message::Share(message));
        }
        while now() < deadline {
            if let Some(found) =
                timeout_at(deadline.min(now() + CHECK_INTERVAL), &mut awaited).await
            {
                self.results = found.unwrap_or_default();
                return;
            } else if self.context.holds_wanted_memory() {
                break;
            }
        }
        // A share partition may have taken the claim just before the timeout. Its records are then
        // acquired, and must be returned.
        drop(waiting);
        self.results = awaited.await.unwrap_or_default();
    }
}
