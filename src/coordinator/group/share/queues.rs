//! Creating a group's queues, and storing them for the leaders of their partitions.

use bytes::Bytes;
use uuid::Uuid;

use crate::group::embedded;
use crate::group::record::{Record, StoredQueue, Weigh};
use crate::group::step::Step;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::Fault;
use ringlane_protocol::messages::*;

/// The start of a queue for which `share.auto.offset.reset` has yet to choose one.
pub(super) const UNDECIDED: i64 = -1;

impl Step<'_> {
    /// Gives each partition that a member reads a queue. False if memory is short.
    pub(super) fn create_queues(&mut self) -> bool {
        let mut missing = Vec::new();
        for (topic, count) in self.all_topics() {
            let queues = self.group.queues();
            // A partition that is added to a topic is read from its start, or records would be missed.
            let mut known = queues.range((topic, 0)..(topic, count));
            let start_offset = match known.any(|(_, queue)| queue.was_subscribed) {
                true => 0,
                false => UNDECIDED,
            };
            for partition in (0..count).map(|index| (topic, index)) {
                let queue = match queues.get(&partition) {
                    Some(queue) if queue.was_subscribed => continue,
                    Some(queue) => queue.clone(),
                    None => StoredQueue::starting_at(start_offset),
                };
                missing.push((
                    partition,
                    StoredQueue {
                        was_subscribed: true,
                        ..queue
                    },
                ));
            }
        }
        let fits = self.has_room(missing.iter().map(|(_, queue)| queue.weight()).sum());
        for (partition, queue) in missing.into_iter().filter(|_| fits) {
            self.write(Record::Queue(partition, Some(queue)));
        }
        fits
    }

    pub fn load_queue(&mut self, request: &LoadQueueRequest) -> Result<LoadQueueResponse, Fault> {
        let partition = (request.topic_id, request.partition);
        let stored = self.group.queues().get(&partition).cloned();
        let stored = stored.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        if request.leader_epoch < stored.leader_epoch {
            return Err(ErrorCode::FENCED_LEADER_EPOCH.into());
        }
        let response = LoadQueueResponse {
            error_code: ErrorCode::NONE,
            // Random, so that none comes again after the group is deleted. Zero is nobody's.
            tenure: self.random_id().as_u64_pair().1 as i64 | 1,
            start_offset: stored.start_offset,
            window: stored.window.clone(),
        };
        let taken = StoredQueue {
            leader_epoch: request.leader_epoch,
            tenure: response.tenure,
            sequence: 0,
            ..stored
        };
        self.write(Record::Queue(partition, Some(taken)));
        Ok(response)
    }

    /// One that changes nothing writes nothing, and tells the leader that it is still in charge.
    pub fn store_queue(
        &mut self,
        request: &StoreQueueRequest,
    ) -> Result<StoreQueueResponse, Fault> {
        let partition = (request.topic_id, request.partition);
        let stored = self.group.queues().get(&partition).cloned();
        let stored = stored
            .filter(|it| it.tenure == request.tenure && it.sequence < request.sequence)
            .ok_or(ErrorCode::FENCED_STATE_EPOCH)?;
        if stored.window != request.window {
            if !self.has_room(request.window.len().saturating_sub(stored.window.len())) {
                return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.into());
            }
            let changed = StoredQueue {
                sequence: request.sequence,
                start_offset: request.start_offset,
                window: Bytes::copy_from_slice(&request.window),
                ..stored
            };
            self.write(Record::Queue(partition, Some(changed)));
        }
        Ok(StoreQueueResponse::default())
    }

    /// Returns how many there were.
    pub(super) fn erase_queues_of(&mut self, topic: Uuid) -> usize {
        let queues = self.group.queues().range((topic, 0)..=(topic, i32::MAX));
        let partitions: Vec<_> = queues.map(|(partition, _)| *partition).collect();
        for partition in &partitions {
            self.write(Record::Queue(*partition, None));
        }
        partitions.len()
    }

    pub fn erase_queues(&mut self, of_topic: impl Fn(Uuid) -> bool) {
        for (topic, _) in embedded::by_topic(self.group.queues().keys()) {
            if of_topic(topic) {
                self.erase_queues_of(topic);
            }
        }
    }
}
