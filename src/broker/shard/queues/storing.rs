//! Loading a queue from its group's coordinator, and storing it there.
//!
//! One store is under way at a time, and all that changes meanwhile goes into the next.

use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use super::host::{QueueHost, deposed, fenced};
use crate::internal_client::InternalRequest;
use crate::shard::{Answer, Isolation, Message, Query, Question, Shard};
use ringlane_common::config::OffsetReset;
use ringlane_coordinator as coordinator;
use ringlane_coordinator::{Call, Reply, SharePartition, ShareSnapshot, partition_for};
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request};
use ringlane_runtime::now;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl Shard {
    /// Asks a group's coordinator, on whichever node it is. `None` if it gives no answer.
    pub async fn ask_group<R>(self: &Rc<Self>, group: &str, request: R) -> Option<R::Response>
    where
        R: InternalRequest<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        let topic = self.image().topic(GROUPS_TOPIC)?.clone();
        let partition = partition_for(group, topic.partitions.len() as i32);
        match topic.partition(partition)?.leader {
            leader if leader == self.node.session.node => {
                let shard = self.route(&topic, partition).ok()?.shard;
                self.ask_groups_of(shard, partition, request).await
            }
            leader => {
                self.internal_client()
                    .call(leader, &request, CALL_TIMEOUT)
                    .await
            }
        }
    }

    pub(super) async fn ask_groups_of<R>(
        self: &Rc<Self>,
        shard: usize,
        partition: i32,
        request: R,
    ) -> Option<R::Response>
    where
        R: Request<Response: TryFrom<Reply>> + Into<coordinator::Request>,
    {
        let call = Box::new(Call {
            version: *R::VERSIONS.end(),
            client_id: String::new(),
            client_host: Ipv4Addr::UNSPECIFIED.into(),
            principal: None,
            request: request.into(),
        });
        let reply = self.ask(shard, |reply| Message::Group(partition, call, reply));
        reply.await?.try_into().ok()
    }
}

impl QueueHost {
    pub async fn keep_stored(&self) {
        let state_epoch = match self.load().await {
            Ok(state_epoch) => state_epoch,
            Err(fault) => return self.end(fault),
        };
        let key = self.replica.log.key();
        let is_needed = || {
            self.stores_asked.get() > self.stores_done.get()
                || self.stores_begun.get() > self.stores_done.get()
                || self.queue.borrow().has_unstored()
        };
        while self.until(is_needed).await {
            self.stores_begun.update(|stores| stores + 1);
            let window = self.queue.borrow_mut().take_snapshot();
            let request = WriteShareStateRequest {
                group_id: self.group.to_string(),
                topic_id: key.topic_id,
                partition: key.partition,
                state_epoch,
                sequence: self.stores_begun.get(),
                start_offset: window.start_offset(),
                window: window.encode(),
            };
            match self
                .shard
                .ask_group(&self.group, request)
                .await
                .map(|it| it.error_code)
            {
                Some(ErrorCode::NONE) => {
                    self.stores_done.set(self.stores_begun.get());
                    self.last_stored.set(now());
                    self.change(|queue, now_ms, settings| {
                        let gone = queue.stored(now_ms, settings);
                        self.stock.borrow_mut().forget_records(&gone);
                    });
                }
                Some(ErrorCode::FENCED_STATE_EPOCH) => self.end(fenced()),
                _ => self.pause(RETRY_PAUSE).await,
            }
        }
    }

    /// Returns the state epoch.
    async fn load(&self) -> Result<i64, ApiError> {
        let key = self.replica.log.key();
        let request = ReadShareStateRequest {
            group_id: self.group.to_string(),
            topic_id: key.topic_id,
            partition: key.partition,
            leader_epoch: self.leader_epoch,
        };
        let loaded = loop {
            // Until then, the log's end may lie before records that the last leader handed out.
            if !self.until(|| !self.replica.is_watermark_behind()).await {
                return Err(fenced());
            }
            let response = self.shard.ask_group(&self.group, request.clone()).await;
            match response.as_ref().map(|it| it.error_code) {
                Some(ErrorCode::NONE) => break response.unwrap_or_default(),
                Some(
                    code @ (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION | ErrorCode::INVALID_GROUP_ID),
                ) => {
                    return Err(ApiError::new(
                        code,
                        "No member of the group has subscribed to the partition.",
                    ));
                }
                Some(ErrorCode::FENCED_LEADER_EPOCH) => return Err(deposed()),
                _ if self.shard.image().topic(GROUPS_TOPIC).is_none() => {
                    return Err(ApiError::new(
                        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                        "There is no such group.",
                    ));
                }
                _ => self.pause(RETRY_PAUSE).await,
            }
        };
        let mut window = match (loaded.start_offset, &loaded.window[..]) {
            (..0, _) => ShareSnapshot::starting_at(self.first_offset().await?),
            (start_offset, []) => ShareSnapshot::starting_at(start_offset),
            (_, window) => ShareSnapshot::decode(window).ok_or_else(|| {
                let message =
                    "The queue's stored state is unreadable; a newer version may have written it.";
                ApiError::new(ErrorCode::UNKNOWN_SERVER_ERROR, message)
            })?,
        };
        // After an unclean election, or when it was given an offset that does not exist yet.
        window.truncate(self.replica.log.end_offset());
        self.queue.replace(SharePartition::new(window));
        Ok(loaded.state_epoch)
    }

    /// Where a new queue starts.
    async fn first_offset(&self) -> Result<i64, ApiError> {
        let end_offset = self.replica.high_watermark();
        let question = match self.settings().share_auto_offset_reset {
            OffsetReset::Latest => return Ok(end_offset),
            OffsetReset::Earliest => return Ok(self.replica.log.start_offset()),
            OffsetReset::ByDuration { ms } => Question::FirstAtOrAfter(
                (self.shard.time().ms - ms).max(0),
                Isolation::ReadUncommitted,
            ),
        };
        let query = Query {
            key: self.replica.log.key(),
            leader_epoch: self.leader_epoch,
            question,
        };
        let asked = self
            .shard
            .ask(self.shard.index, |reply| Message::Query(vec![query], reply));
        match asked.await.and_then(|mut answers| answers.pop()) {
            Some(Ok(Answer::Offset(Some(found)))) => Ok(found.offset),
            Some(Err(code)) => Err(ApiError::from(code)),
            _ => Ok(end_offset),
        }
    }
}
