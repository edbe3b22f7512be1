//! Questions about one partition: its offsets, epochs, size and producers. Also deleting its records.

use std::rc::Rc;

use super::{Answer, Query, Question, Shard};
use crate::protocol::ErrorCode;
use crate::runtime::{ReplyTo, breathe};
use crate::storage::{ReadError, TimedOffset};

/// A search by time holds a window of its log and inflates one batch.
const SEARCH_BYTES: usize = 2 << 20;
const NO_TIMESTAMP: i64 = -1;

fn offset(offset: i64, leader_epoch: i32) -> TimedOffset {
    TimedOffset {
        offset,
        timestamp: NO_TIMESTAMP,
        leader_epoch,
    }
}

fn code_for(error: ReadError) -> ErrorCode {
    match error {
        ReadError::Gone => ErrorCode::NOT_LEADER_OR_FOLLOWER,
        ReadError::Damaged(_) | ReadError::Unavailable(_) => ErrorCode::KAFKA_STORAGE_ERROR,
    }
}

impl Shard {
    pub(super) async fn answer_queries(
        self: Rc<Self>,
        queries: Vec<Query>,
        reply: ReplyTo<Vec<Result<Answer, ErrorCode>>>,
    ) {
        let mut answers = Vec::with_capacity(queries.len());
        for query in &queries {
            answers.push(self.answer(query).await);
            breathe().await;
        }
        if let Some(store) = &self.store
            && queries
                .iter()
                .any(|query| matches!(query.question, Question::Trim(_)))
        {
            store.settled().await;
        }
        reply.send(answers);
    }

    async fn answer(self: &Rc<Self>, query: &Query) -> Result<Answer, ErrorCode> {
        let (replica, store) = self.serving(query.key)?;
        replica.check_epoch(query.leader_epoch)?;
        let (log, high_watermark) = (&replica.log, replica.high_watermark());
        let found = match query.question {
            Question::Size => return Ok(Answer::Size(log.size_bytes())),
            Question::Producers => return Ok(Answer::Producers(log.state().summaries().collect())),
            Question::Earliest => Some(offset(
                log.start_offset(),
                log.epoch_at(log.start_offset())
                    .unwrap_or(replica.leader_epoch()),
            )),
            Question::Latest => Some(offset(high_watermark, replica.leader_epoch())),
            Question::Tiered => None,
            Question::EndOfEpoch(epoch) => replica
                .end_of_epoch(epoch)
                .map(|(epoch, end)| offset(end, epoch)),
            Question::FirstAtOrAfter(timestamp) => {
                let _memory = self.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .find_by_time(log, timestamp, high_watermark)
                    .await
                    .map_err(code_for)?
            }
            Question::LargestTimestamp => {
                let _memory = self.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .find_latest_time(log, high_watermark)
                    .await
                    .map_err(code_for)?
            }
            Question::Trim(before) => {
                let policy = replica.settings.borrow().cleanup_policy;
                if policy.compact && !policy.delete {
                    return Err(ErrorCode::POLICY_VIOLATION);
                }
                let before = Some(before.unwrap_or(high_watermark))
                    .filter(|before| (0..=high_watermark).contains(before));
                store.trim(log, before.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?);
                let mut woken = Vec::new();
                replica.alert_watchers(&mut woken);
                self.report_to(woken);
                Some(offset(log.start_offset(), replica.leader_epoch()))
            }
        };
        Ok(Answer::Offset(found))
    }
}
