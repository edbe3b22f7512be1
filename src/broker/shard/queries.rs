//! Questions about one partition: its offsets, epochs, size and producers. Also deleting its records.

use std::rc::Rc;
use std::time::Duration;

use super::{Answer, Query, Question, Shard};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::NO_TIMESTAMP;
use ringlane_runtime::{ReplyTo, now, timeout_at, yield_if_due};
use ringlane_schema::peer::{DiskUsageT, ReplicaSizeT};
use ringlane_storage::{ReadError, TimedOffset};

/// A search by time holds a window of its log and inflates one batch.
const SEARCH_BYTES: usize = 2 << 20;
/// A description takes several times the memory of the packed producer, so a huge table is described in part.
const DESCRIBED_PRODUCER_BYTES: usize = 256;
const TRIM_TIMEOUT: Duration = Duration::from_secs(20);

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
    /// With this shard's replicas.
    pub(super) fn disk_usage(&self) -> Option<DiskUsageT> {
        let disk = self.store.as_ref()?.disk();
        let replicas = self.replicas.borrow();
        let sizes = replicas.iter().map(|(&key, replica)| ReplicaSizeT {
            partition: key.into(),
            bytes: replica.log.size_bytes(),
        });
        Some(DiskUsageT {
            session: self.node.session.clone(),
            total_bytes: disk.total_bytes().ok()?,
            free_bytes: disk.free_bytes().ok()?,
            replicas: sizes.collect(),
        })
    }

    pub(super) async fn answer_queries(
        self: Rc<Self>,
        queries: Vec<Query>,
        reply: ReplyTo<Vec<Result<Answer, ErrorCode>>>,
    ) {
        let mut answers = Vec::with_capacity(queries.len());
        for query in &queries {
            answers.push(self.answer(query).await);
            yield_if_due().await;
        }
        let deadline = now() + TRIM_TIMEOUT;
        for (query, answer) in queries.iter().zip(&mut answers) {
            if let (Question::Trim(_), Ok(Answer::Offset(Some(start)))) = (query.question, &*answer)
            {
                let trimmed = timeout_at(deadline, self.until_trimmed(query, start.offset)).await;
                if let Err(code) = trimmed.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT)) {
                    *answer = Err(code);
                }
            }
        }
        reply.send(answers);
    }

    /// Waits until no replica that could come to lead would bring the records back.
    async fn until_trimmed(&self, query: &Query, start_offset: i64) -> Result<(), ErrorCode> {
        self.serving(query.key)?.1.settled().await;
        let outcome = || match self.serving(query.key) {
            Ok((replica, _)) => replica
                .common_holding()
                .filter(|common| common.start >= start_offset)
                .map(|_| Ok(())),
            Err(code) => Some(Err(code)),
        };
        self.replication.progressed.until_some(outcome).await
    }

    async fn answer(self: &Rc<Self>, query: &Query) -> Result<Answer, ErrorCode> {
        let (replica, store) = self.holding(query.key)?;
        replica.check_epoch(query.leader_epoch)?;
        match query.question {
            Question::Size | Question::ProducerState => {}
            _ if !replica.leads() => return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            Question::Earliest
            | Question::Tiered
            | Question::EndOfEpoch(_)
            | Question::InTransaction(..) => {}
            // The answer could be lower than one that the last leader gave.
            _ if replica.is_watermark_behind() => return Err(ErrorCode::OFFSET_NOT_AVAILABLE),
            _ => {}
        }
        let (log, bounds) = (&replica.log, replica.bounds());
        let high_watermark = bounds.high_watermark;
        let found = match query.question {
            Question::Size => {
                return Ok(Answer::Size {
                    bytes: log.size_bytes(),
                    lag: replica.lag(),
                });
            }
            Question::ProducerState => {
                let most = self.node.memory.producers() / DESCRIBED_PRODUCER_BYTES;
                return Ok(Answer::ProducerState(log.state().summaries(most).collect()));
            }
            Question::InTransaction(id, epoch) => {
                return Ok(Answer::InTransaction(
                    log.state().is_in_transaction(id, epoch),
                ));
            }
            Question::Earliest => Some(offset(
                log.start_offset(),
                log.epoch_at(log.start_offset())
                    .unwrap_or(replica.leader_epoch()),
            )),
            Question::Latest(isolation) => {
                Some(offset(bounds.end(isolation), replica.leader_epoch()))
            }
            Question::Tiered => None,
            Question::EndOfEpoch(epoch) => replica
                .end_of_epoch(epoch)
                .map(|(epoch, end)| offset(end, epoch)),
            Question::FirstAtOrAfter(timestamp, isolation) => {
                let _memory = self.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .find_by_time(log, timestamp, bounds.end(isolation))
                    .await
                    .map_err(code_for)?
            }
            Question::LargestTimestamp(isolation) => {
                let _memory = self.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .find_latest_time(log, bounds.end(isolation))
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
                let before = before.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
                self.log_deletion(
                    query.key,
                    log.start_offset()..before,
                    "a client asked, with DeleteRecords",
                );
                store.trim(log, before);
                let mut woken = Vec::new();
                replica.alert_watchers(&mut woken);
                replica.alert_followers();
                self.report_to(woken);
                Some(offset(log.start_offset(), replica.leader_epoch()))
            }
        };
        Ok(Answer::Offset(found))
    }
}
