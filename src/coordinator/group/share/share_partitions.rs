//! The job of Kafka's share coordinator: creating share partitions, and reading and writing their state for
//! partition leaders.

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset};
use uuid::Uuid;

use crate::group::embedded;
use crate::group::record::{HeapSize, Record, SharePartitionState};
use crate::group::update::GroupUpdate;

/// The start offset of a share partition until its leader applies `share.auto.offset.reset`.
const UNINITIALIZED: Option<Offset> = None;

impl GroupUpdate<'_> {
    /// Creates a share partition for each subscribed partition. Returns false if memory is short.
    pub(super) fn create_share_partitions(&mut self) -> bool {
        let mut missing = Vec::new();
        for (topic, count) in self.all_topics() {
            let share_partitions = self.group.share_partitions();
            // A partition added to a subscribed topic starts at offset 0, or its first records would be
            // skipped (test: `members_get_every_partition_and_new_ones_are_read_from_their_start`).
            let mut known = share_partitions.range((topic, 0)..(topic, count));
            let start_offset = match known.any(|(_, state)| state.was_subscribed) {
                true => Some(Offset::ZERO),
                false => UNINITIALIZED,
            };
            for partition in (0..count).map(|index| (topic, index)) {
                let state = match share_partitions.get(&partition) {
                    Some(state) if state.was_subscribed => continue,
                    Some(state) => state.clone(),
                    None => SharePartitionState::starting_at(start_offset),
                };
                missing.push((
                    partition,
                    SharePartitionState {
                        was_subscribed: true,
                        ..state
                    },
                ));
            }
        }
        let fits = self.has_room(missing.iter().map(|(_, state)| state.heap_size()).sum());
        for (partition, state) in missing.into_iter().filter(|_| fits) {
            self.write(Record::SharePartition(partition, Some(state)));
        }
        fits
    }

    pub fn read_share_state(
        &mut self,
        request: &ReadShareStateRequest,
    ) -> Result<ReadShareStateResponse, ApiError> {
        let partition = (request.topic_id, request.partition);
        let stored = self.group.share_partitions().get(&partition).cloned();
        let stored = stored.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        if LeaderEpoch(request.leader_epoch) < stored.leader_epoch {
            return Err(ErrorCode::FENCED_LEADER_EPOCH.into());
        }
        let response = ReadShareStateResponse {
            error_code: ErrorCode::NONE,
            // Random, so that an old leader's epoch cannot match after the group is deleted and recreated.
            // Never zero, which means unread.
            state_epoch: self.random_id().as_u64_pair().1 as i64 | 1,
            start_offset: Offset::to_raw(stored.start_offset),
            snapshot: stored.snapshot.clone(),
        };
        let taken = SharePartitionState {
            leader_epoch: LeaderEpoch(request.leader_epoch),
            state_epoch: response.state_epoch,
            sequence: 0,
            ..stored
        };
        self.write(Record::SharePartition(partition, Some(taken)));
        Ok(response)
    }

    /// Fences a former leader and a delayed write, either of which would undo acknowledgements (test:
    /// `only_the_latest_leader_stores_and_only_forwards`). An unchanged snapshot writes no record, so a
    /// leader can use one to check its state epoch.
    pub fn write_share_state(
        &mut self,
        request: &WriteShareStateRequest,
    ) -> Result<WriteShareStateResponse, ApiError> {
        let partition = (request.topic_id, request.partition);
        let stored = self.group.share_partitions().get(&partition).cloned();
        let stored = stored
            .filter(|it| it.state_epoch == request.state_epoch && it.sequence < request.sequence)
            .ok_or(ErrorCode::FENCED_STATE_EPOCH)?;
        if stored.snapshot != request.snapshot {
            if !self.has_room(request.snapshot.len().saturating_sub(stored.snapshot.len())) {
                return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.into());
            }
            let changed = SharePartitionState {
                sequence: request.sequence,
                start_offset: Offset::from_raw(request.start_offset),
                snapshot: Bytes::copy_from_slice(&request.snapshot),
                ..stored
            };
            self.write(Record::SharePartition(partition, Some(changed)));
        }
        Ok(WriteShareStateResponse::default())
    }

    /// Returns how many share partitions were deleted.
    pub(super) fn delete_share_partitions_of(&mut self, topic: Uuid) -> usize {
        let share_partitions = self
            .group
            .share_partitions()
            .range((topic, 0)..=(topic, i32::MAX));
        let partitions: Vec<_> = share_partitions.map(|(partition, _)| *partition).collect();
        for partition in &partitions {
            self.write(Record::SharePartition(*partition, None));
        }
        partitions.len()
    }

    pub fn delete_share_partitions(&mut self, of_topic: impl Fn(Uuid) -> bool) {
        for (topic, _) in embedded::by_topic(self.group.share_partitions().keys()) {
            if of_topic(topic) {
                self.delete_share_partitions_of(topic);
            }
        }
    }
}
