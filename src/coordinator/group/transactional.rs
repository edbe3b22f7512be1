//! Offsets inside transactions. They are pending in records of their own, and the transaction's end
//! turns them into committed offsets, or drops them, in one step.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::offsets::{MEMBER_EPOCH_VERSION, TOPIC_ID_VERSION};
use super::record::{Name, OffsetAndMetadata, Record};
use super::step::Step;
use super::{GroupCoordinator, limits};
use crate::Context;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;

/// From this version of TxnOffsetCommit, topics go by id and the consumer protocol's errors are known.
const MODERN_VERSION: i16 = 6;
/// Enough for the ends that can come while one commit's coordinator is being asked.
const REMEMBERED_ENDS: usize = 1024;

/// A TxnOffsetCommit whose coordinator has said that this partition is in the transaction.
#[derive(Clone, Debug, PartialEq)]
pub struct TxnOffsetCommit {
    pub request: TxnOffsetCommitRequest,
    pub serial: Serial,
    /// Before the coordinator was asked.
    pub asked_at: Instant,
}

/// What a marker is to other partitions. With no serial, it ends whichever transaction is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompleteTransaction {
    pub producer_id: i64,
    pub serial: Serial,
    pub commits: bool,
}

#[derive(Default)]
pub(super) struct PendingTransactions {
    /// The groups in which each producer may have pending offsets.
    groups: BTreeSet<(i64, Name)>,
    /// Offsets must not be pending after their transaction's end, or they would stay so for ever.
    ended: FxHashMap<i64, Serial>,
    ends: VecDeque<(Instant, i64, Serial)>,
    /// Every end from this time on is remembered.
    pub remembers_since: Option<Instant>,
}

impl PendingTransactions {
    pub fn note(&mut self, producer_id: i64, group_id: Name) {
        self.groups.insert((producer_id, group_id));
    }

    fn note_end(&mut self, producer_id: i64, serial: Serial, now: Instant) {
        let latest = self.ended.get(&producer_id).copied().unwrap_or_default();
        if serial == Serial::NONE || !serial.is_after(latest) {
            return;
        }
        self.ended.insert(producer_id, serial);
        self.ends.push_back((now, producer_id, serial));
        if self.ends.len() > REMEMBERED_ENDS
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
        let ended = self.transactional.ended.get(&request.producer_id);
        if Some(*asked_at) < self.transactional.remembers_since
            || ended.is_some_and(|ended| !serial.is_after(*ended))
        {
            // The client sends it again, and the transaction's coordinator then has the last word.
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.into());
        }
        let is_modern = version >= MODERN_VERSION;
        let as_version = if is_modern {
            TOPIC_ID_VERSION
        } else {
            MEMBER_EPOCH_VERSION
        };
        let (commit, transaction) = (as_commit(request), Some((request.producer_id, *serial)));
        let outcome = self.step(&request.group_id, context, |step| {
            step.commit(as_version, &commit, transaction)
        });
        let mut errors = outcome
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .map(|it| it.error_code);
        if errors.clone().any(|code| code == ErrorCode::NONE) {
            self.transactional
                .note(request.producer_id, request.group_id.as_str().into());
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
            .note_end(producer_id, end.serial, context.now);
        let entries = self
            .transactional
            .groups
            .range((producer_id, Name::from(""))..);
        let entries: Vec<_> = entries
            .take_while(|(id, _)| *id == producer_id)
            .cloned()
            .collect();
        for entry in entries {
            if self.step(&entry.1, context, |step| step.end_staged(end)) {
                self.transactional.groups.remove(&entry);
            }
        }
    }
}

impl Step<'_> {
    /// False if the producer has pending offsets in a later transaction, which a late end leaves alone.
    fn end_staged(&mut self, end: CompleteTransaction) -> bool {
        let own = self
            .group
            .pending_offsets()
            .iter()
            .filter(|((.., id), _)| *id == end.producer_id);
        let (ending, later): (Vec<_>, Vec<_>) = own
            .map(|(key, pending_offsets)| (key.clone(), pending_offsets.clone()))
            .partition(|(_, pending_offsets)| {
                end.serial == Serial::NONE || !pending_offsets.serial.is_after(end.serial)
            });
        for (key, pending_offsets) in ending {
            let (topic, partition, _) = key.clone();
            self.write(Record::PendingOffset(key, None));
            // Offsets of an earlier transaction are left only if the record of its end was lost.
            if end.commits && (end.serial == Serial::NONE || pending_offsets.serial == end.serial) {
                // Of two transactions, the one that pending later wins, whichever commits first.
                for rival in self.group.pending_offsets_for(&topic, partition) {
                    if self.group.pending_offsets()[&rival].offset.committed_ms
                        < pending_offsets.offset.committed_ms
                    {
                        self.write(Record::PendingOffset(rival, None));
                    }
                }
                let offset = OffsetAndMetadata {
                    committed_ms: self.context.retention_start_ms(),
                    ..pending_offsets.offset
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
