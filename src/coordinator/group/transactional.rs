//! Transactional offset commits (KIP-98, KIP-447). TxnOffsetCommit stores pending offsets, and the
//! transaction's completion commits or drops them all in one write.
//!
//! The broker first verifies with the transaction coordinator (KIP-890) that this partition of
//! `__consumer_offsets` is in the transaction. The transaction can complete between that verification and the
//! commit's arrival here, so recent completions are remembered, and such a commit is refused.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, ProducerId};
use rustc_hash::FxHashMap;

use super::offsets::{MEMBER_EPOCH_VERSION, TOPIC_ID_VERSION};
use super::record::{Name, OffsetAndMetadata, Record};
use super::update::GroupUpdate;
use super::{GroupCoordinator, limits};
use crate::Context;

/// From this version of TxnOffsetCommit, topics go by id and the consumer protocol's errors are known.
const MODERN_VERSION: i16 = 6;
/// Enough for the transactions that can complete while one commit is being verified.
const REMEMBERED_COMPLETIONS: usize = 1024;

/// A TxnOffsetCommit that has passed transaction verification (KIP-890).
#[derive(Clone, Debug, PartialEq)]
pub struct TxnOffsetCommit {
    pub request: TxnOffsetCommitRequest,
    pub serial: Serial,
    /// When the verification began.
    pub asked_at: Instant,
}

/// The equivalent of a transaction marker for `__consumer_offsets`. With `Serial::NONE` it completes
/// whichever transaction is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompleteTransaction {
    pub producer_id: ProducerId,
    pub serial: Serial,
    pub commits: bool,
}

#[derive(Default)]
pub(super) struct PendingTransactions {
    /// The groups in which each producer may have pending offsets.
    groups: BTreeSet<(ProducerId, Name)>,
    /// Each producer's last completed transaction. An offset that became pending after its transaction's
    /// completion would stay pending for ever, and block `require_stable` fetches.
    ended: FxHashMap<ProducerId, Serial>,
    ends: VecDeque<(Instant, ProducerId, Serial)>,
    /// Every completion since this time is in `ended`.
    pub remembers_since: Option<Instant>,
}

impl PendingTransactions {
    pub fn note(&mut self, producer_id: ProducerId, group_id: Name) {
        self.groups.insert((producer_id, group_id));
    }

    fn record_completion(&mut self, producer_id: ProducerId, serial: Serial, now: Instant) {
        let latest = self.ended.get(&producer_id).copied().unwrap_or_default();
        if serial == Serial::NONE || !serial.is_after(latest) {
            return;
        }
        self.ended.insert(producer_id, serial);
        self.ends.push_back((now, producer_id, serial));
        if self.ends.len() > REMEMBERED_COMPLETIONS
            && let Some((time, producer_id, serial)) = self.ends.pop_front()
            && self.ended.get(&producer_id) == Some(&serial)
        {
            self.ended.remove(&producer_id);
            self.remembers_since = Some(time + std::time::Duration::from_nanos(1));
        }
    }
}

impl GroupCoordinator {
    pub(super) fn commit_transactional_offsets(
        &mut self,
        version: i16,
        TxnOffsetCommit {
            request,
            serial,
            asked_at,
        }: &TxnOffsetCommit,
        context: &Context,
    ) -> Result<TxnOffsetCommitResponse, ApiError> {
        limits::check_group_id(&request.group_id)?;
        let producer_id = ProducerId(request.producer_id);
        let ended = self.transactional.ended.get(&producer_id);
        if Some(*asked_at) < self.transactional.remembers_since
            || ended.is_some_and(|ended| !serial.is_after(*ended))
        {
            // The transaction has, or may have, completed since it was verified. The client retries this
            // error, and the retry is verified again.
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.into());
        }
        let is_modern = version >= MODERN_VERSION;
        let as_version = if is_modern {
            TOPIC_ID_VERSION
        } else {
            MEMBER_EPOCH_VERSION
        };
        let (commit, transaction) = (as_commit(request), Some((producer_id, *serial)));
        let outcome = self.update_group(&request.group_id, context, |update| {
            update.commit(as_version, &commit, transaction)
        });
        let mut errors = outcome
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .map(|it| it.error_code);
        if errors.clone().any(|code| code == ErrorCode::NONE) {
            self.transactional
                .note(producer_id, request.group_id.as_str().into());
        }
        Ok(response(request, || {
            match errors.next().unwrap_or_default() {
                ErrorCode::STALE_MEMBER_EPOCH | ErrorCode::GROUP_ID_NOT_FOUND if !is_modern => {
                    ErrorCode::ILLEGAL_GENERATION
                }
                code => code,
            }
        }))
    }

    pub(super) fn complete_transaction(&mut self, end: CompleteTransaction, context: &Context) {
        let producer_id = end.producer_id;
        self.transactional
            .record_completion(producer_id, end.serial, context.now);
        let entries = self
            .transactional
            .groups
            .range((producer_id, Name::from(""))..);
        let entries: Vec<_> = entries
            .take_while(|(id, _)| *id == producer_id)
            .cloned()
            .collect();
        for entry in entries {
            if self.update_group(&entry.1, context, |update| {
                update.complete_pending_offsets(end)
            }) {
                self.transactional.groups.remove(&entry);
            }
        }
    }
}

impl GroupUpdate<'_> {
    /// Returns false if the producer also has pending offsets of a later transaction, which a late marker
    /// must not touch.
    fn complete_pending_offsets(&mut self, end: CompleteTransaction) -> bool {
        let own = self
            .group
            .pending_offsets()
            .iter()
            .filter(|((.., id), _)| *id == end.producer_id);
        let (ending, later): (Vec<_>, Vec<_>) = own
            .map(|(key, pending)| (key.clone(), pending.clone()))
            .partition(|(_, pending)| {
                end.serial == Serial::NONE || !pending.serial.is_after(end.serial)
            });
        for (key, pending) in ending {
            let (topic, partition, _) = key.clone();
            self.write(Record::PendingOffset(key, None));
            // Offsets of an earlier transaction remain only if its abort was lost, so they are dropped (test:
            // `offsets_whose_abort_was_lost_are_not_committed_by_the_producers_next_transaction`).
            if end.commits && (end.serial == Serial::NONE || pending.serial == end.serial) {
                // Of two transactions, the one whose TxnOffsetCommit came later wins, whichever commits first
                // (test: `the_later_txn_offset_commit_wins_though_the_clock_was_unchecked`).
                for other in self.group.pending_offsets_for(&topic, partition) {
                    if self.group.pending_offsets()[&other].offset.committed_ms
                        < pending.offset.committed_ms
                    {
                        self.write(Record::PendingOffset(other, None));
                    }
                }
                let offset = OffsetAndMetadata {
                    committed_ms: self.context.retention_start_ms(),
                    ..pending.offset
                };
                self.write(Record::Offset(topic, partition, Some(offset)));
            }
        }
        later.is_empty()
    }
}

fn as_commit(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let partition = |it: &TxnOffsetCommitRequestPartition| OffsetCommitRequestPartition {
        partition_index: it.partition_index,
        committed_offset: it.committed_offset,
        committed_leader_epoch: it.committed_leader_epoch,
        committed_metadata: it.committed_metadata.clone(),
    };
    let topic = |it: &TxnOffsetCommitRequestTopic| OffsetCommitRequestTopic {
        name: it.name.clone(),
        topic_id: it.topic_id,
        partitions: it.partitions.iter().map(partition).collect(),
    };
    OffsetCommitRequest {
        generation_id_or_member_epoch: request.generation_id_or_member_epoch,
        member_id: request.member_id.clone(),
        group_instance_id: request.group_instance_id.clone(),
        topics: request.topics.iter().map(topic).collect(),
        ..Default::default()
    }
}

/// Takes an error for each partition of the request, in order.
pub fn response(
    request: &TxnOffsetCommitRequest,
    mut error: impl FnMut() -> ErrorCode,
) -> TxnOffsetCommitResponse {
    let mut partition = |it: &TxnOffsetCommitRequestPartition| TxnOffsetCommitResponsePartition {
        partition_index: it.partition_index,
        error_code: error(),
    };
    let topic = |it: &TxnOffsetCommitRequestTopic| TxnOffsetCommitResponseTopic {
        name: it.name.clone(),
        topic_id: it.topic_id,
        partitions: it.partitions.iter().map(&mut partition).collect(),
    };
    TxnOffsetCommitResponse {
        topics: request.topics.iter().map(topic).collect(),
        ..Default::default()
    }
}
