//! Creating a group's share partitions, and storing them for the leaders of their partitions.

use bytes::Bytes;
use uuid::Uuid;

use crate::group::embedded;
use crate::group::record::{HeapSize, Record, SharePartitionState};
use crate::group::step::Step;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

/// The start of a share partition for which `share.auto.offset.reset` has yet to choose one.
pub(super) const UNDECIDED: i64 = -1;

impl Step<'_> {
    /// Gives each partition that a member reads a share partition. False if memory is short.
    pub(super) fn create_share_partitions(&mut self) -> bool {
        let mut missing = Vec::new();
        for (topic, count) in self.all_topics() {
            let share_partitions = self.group.share_partitions();
            // A partition that is added to a topic is read from its start, or records would be missed.
            let mut known = share_partitions.range((topic, 0)..(topic, count));
            let start_offset = match known.any(|(_, queue)| queue.was_subscribed) {
                true => 0,
                false => UNDECIDED,
            };
            for partition in (0..count).map(|index| (topic, index)) {
                let queue = match share_partitions.get(&partition) {
                    Some(queue) if queue.was_subscribed => continue,
                    Some(queue) => queue.clone(),
                    None => SharePartitionState::starting_at(start_offset),
                };
                missing.push((
                    partition,
                    SharePartitionState {
                        was_subscribed: true,
                        ..queue
                    },
                ));
            }
        }
        let fits = self.has_room(missing.iter().map(|(_, queue)| queue.heap_size()).sum());
        for (partition, queue) in missing.into_iter().filter(|_| fits) {
            self.write(Record::SharePartition(partition, Some(queue)));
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
        if request.leader_epoch < stored.leader_epoch {
            return Err(ErrorCode::FENCED_LEADER_EPOCH.into());
        }
        let response = ReadShareStateResponse {
            error_code: ErrorCode::NONE,
            // Random, so that none comes again after the group is deleted. Zero is nobody's.
            state_epoch: self.random_id().as_u64_pair().1 as i64 | 1,
            start_offset: stored.start_offset,
            window: stored.window.clone(),
        };
        let taken = SharePartitionState {
            leader_epoch: request.leader_epoch,
            state_epoch: response.state_epoch,
            sequence: 0,
            ..stored
        };
        self.write(Record::SharePartition(partition, Some(taken)));
        Ok(response)
    }

    /// One that changes nothing writes nothing, and tells the leader that it is still in charge.
    pub fn write_share_state(
        &mut self,
        request: &WriteShareStateRequest,
    ) -> Result<WriteShareStateResponse, ApiError> {
        let partition = (request.topic_id, request.partition);
        let stored = self.group.share_partitions().get(&partition).cloned();
        let stored = stored
            .filter(|it| it.state_epoch == request.state_epoch && it.sequence < request.sequence)
            .ok_or(ErrorCode::FENCED_STATE_EPOCH)?;
        if stored.window != request.window {
            if !self.has_room(request.window.len().saturating_sub(stored.window.len())) {
                return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.into());
            }
            let changed = SharePartitionState {
                sequence: request.sequence,
                start_offset: request.start_offset,
                window: Bytes::copy_from_slice(&request.window),
                ..stored
            };
            self.write(Record::SharePartition(partition, Some(changed)));
        }
        Ok(WriteShareStateResponse::default())
    }

    /// Returns how many there were.
    pub(super) fn erase_queues_of(&mut self, topic: Uuid) -> usize {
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

    pub fn erase_share_partitions(&mut self, of_topic: impl Fn(Uuid) -> bool) {
        for (topic, _) in embedded::by_topic(self.group.share_partitions().keys()) {
            if of_topic(topic) {
                self.erase_queues_of(topic);
            }
        }
    }
}
