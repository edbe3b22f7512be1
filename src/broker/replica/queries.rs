//! Queries on one partition: ListOffsets, OffsetForLeaderEpoch (KIP-101), DeleteRecords (KIP-107),
//! DescribeProducers (KIP-664), its size, and whether a write needs transaction verification (KIP-890).

use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::NO_TIMESTAMP;
use ringlane_protocol::{ErrorCode, LeaderEpoch, Offset, Timestamp};
use ringlane_runtime::{ReplyTo, now, timeout_at, yield_if_due};
use ringlane_storage::{ReadError, TimestampAndOffset};

use super::{
    DeletionReason, FetchManager, Query, QueryKind, QueryResult, ReplicaManager, log_deletion,
};
use crate::shard::ShardContext;

/// A search by time holds a window of its log. The store reserves for large batches, and for inflating.
const SEARCH_BYTES: usize = 1 << 20;
const DELETE_RECORDS_TIMEOUT: Duration = Duration::from_secs(20);

fn offset(offset: Offset, leader_epoch: LeaderEpoch) -> TimestampAndOffset {
    TimestampAndOffset {
        offset,
        timestamp: Timestamp(NO_TIMESTAMP),
        leader_epoch,
    }
}

fn code_for(error: ReadError) -> ErrorCode {
    match error {
        ReadError::Gone => ErrorCode::NOT_LEADER_OR_FOLLOWER,
        ReadError::Damaged(_) | ReadError::Unavailable(_) => ErrorCode::KAFKA_STORAGE_ERROR,
    }
}

pub struct QueryHandler {
    context: Rc<ShardContext>,
    replicas: Rc<ReplicaManager>,
    fetches: Rc<FetchManager>,
}

impl QueryHandler {
    pub fn new(
        context: Rc<ShardContext>,
        replicas: Rc<ReplicaManager>,
        fetches: Rc<FetchManager>,
    ) -> Rc<Self> {
        Rc::new(Self {
            context,
            replicas,
            fetches,
        })
    }

    pub async fn answer_queries(
        self: Rc<Self>,
        queries: Vec<Query>,
        reply: ReplyTo<Vec<Result<QueryResult, ErrorCode>>>,
    ) {
        let mut answers = Vec::with_capacity(queries.len());
        for query in &queries {
            answers.push(self.answer(query).await);
            yield_if_due().await;
        }
        let deadline = now() + DELETE_RECORDS_TIMEOUT;
        for (query, answer) in queries.iter().zip(&mut answers) {
            if let (QueryKind::DeleteRecords(_), Ok(QueryResult::Offset(Some(start)))) =
                (query.query_kind, &*answer)
            {
                let deleted =
                    timeout_at(deadline, self.until_low_watermark(query, start.offset)).await;
                if let Err(code) = deleted.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT)) {
                    *answer = Err(code);
                }
            }
        }
        reply.send(answers);
    }

    /// Waits until the whole ISR has durably deleted the records, so that no new leader can bring them back.
    async fn until_low_watermark(
        &self,
        query: &Query,
        start_offset: Offset,
    ) -> Result<(), ErrorCode> {
        self.replicas
            .leader_replica(query.key)?
            .1
            .until_durable()
            .await;
        let outcome = || match self.replicas.leader_replica(query.key) {
            Ok((replica, _)) => replica
                .isr_offsets()
                .filter(|common| common.start >= start_offset)
                .map(|_| Ok(())),
            Err(code) => Some(Err(code)),
        };
        self.replicas.follower_progress().until_some(outcome).await
    }

    async fn answer(&self, query: &Query) -> Result<QueryResult, ErrorCode> {
        let (replica, store) = self.replicas.online_replica(query.key)?;
        replica.check_epoch(query.leader_epoch)?;
        match query.query_kind {
            QueryKind::Size | QueryKind::ProducerState(_) => {}
            _ if !replica.is_leader() => return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            QueryKind::Earliest
            | QueryKind::Tiered
            | QueryKind::EndOfEpoch(_)
            | QueryKind::InTransaction(..) => {}
            // The offset could be lower than one that the previous leader gave (KIP-207).
            _ if replica.is_high_watermark_behind() => return Err(ErrorCode::OFFSET_NOT_AVAILABLE),
            _ => {}
        }
        let (log, bounds) = (&replica.log, replica.bounds());
        let high_watermark = bounds.high_watermark;
        let found = match query.query_kind {
            QueryKind::Size => {
                return Ok(QueryResult::Size {
                    bytes: log.size_bytes(),
                    lag: replica.lag(),
                });
            }
            QueryKind::ProducerState(most) => {
                return Ok(QueryResult::ProducerState(
                    log.producer_state().summaries(most).collect(),
                ));
            }
            QueryKind::InTransaction(id, epoch) => {
                return Ok(QueryResult::InTransaction(
                    log.producer_state().is_in_transaction(id, epoch),
                ));
            }
            QueryKind::Earliest => Some(offset(
                log.log_start_offset(),
                log.epoch_at(log.log_start_offset())
                    .unwrap_or(replica.leader_epoch()),
            )),
            QueryKind::Latest(isolation) => {
                Some(offset(bounds.end(isolation), replica.leader_epoch()))
            }
            QueryKind::Tiered => None,
            QueryKind::EndOfEpoch(epoch) => replica
                .end_offset_for_epoch(epoch)
                .map(|(epoch, end)| offset(end, epoch)),
            QueryKind::FirstAtOrAfter(timestamp, isolation) => {
                let _memory = self.context.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .offset_for_timestamp(log, timestamp, bounds.end(isolation))
                    .await
                    .map_err(code_for)?
            }
            QueryKind::LargestTimestamp(isolation) => {
                let _memory = self.context.pools.fetches.reserve(SEARCH_BYTES).await;
                store
                    .offset_of_max_timestamp(log, bounds.end(isolation))
                    .await
                    .map_err(code_for)?
            }
            QueryKind::DeleteRecords(before) => {
                let policy = replica.settings().cleanup_policy;
                if policy.compact && !policy.delete {
                    return Err(ErrorCode::POLICY_VIOLATION);
                }
                let before = Some(before.unwrap_or(high_watermark))
                    .filter(|before| (Offset::ZERO..=high_watermark).contains(before));
                let before = before.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
                log_deletion(
                    &self.context,
                    query.key,
                    log.log_start_offset()..before,
                    DeletionReason::DeleteRecords,
                );
                store.advance_log_start_offset(log, before);
                let mut woken = Vec::new();
                replica.wake_delayed_fetches(&mut woken);
                replica.wake_followers();
                self.fetches.complete_delayed_fetches(woken);
                Some(offset(log.log_start_offset(), replica.leader_epoch()))
            }
        };
        Ok(QueryResult::Offset(found))
    }
}
