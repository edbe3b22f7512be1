//! Recomputes a consumer group's target assignment when its members or their topics change.

use std::collections::BTreeSet;

use crc_fast::{CrcAlgorithm, Digest};
use uuid::Uuid;

use crate::group::assignor::{self, MemberSpec};
use crate::group::members::Topics;
use crate::group::record::{ConsumerMetadata, GroupMetadata, Name, Partitions, Record};
use crate::group::update::GroupUpdate;
use crate::timers::millis;

impl GroupUpdate<'_> {
    /// Costs nothing unless the topics or the group have changed.
    pub(super) fn refresh_targets(&mut self) {
        let version = Some(self.common.topics_version);
        let is_current =
            |metadata: &GroupMetadata| metadata.epoch == metadata.consumer().assignment_epoch;
        if is_current(self.group.metadata()) && self.group.consumer.topics_version != version {
            self.group.consumer.topics_version = version;
            if self.topics_hash() != self.group.metadata().consumer().topics_hash {
                self.edit_metadata(GroupMetadata::bump_epoch);
            }
        }
        if is_current(self.group.metadata()) {
            return;
        }
        let interval = millis(
            self.context
                .metadata
                .group_settings(self.id)
                .consumer_assignment_interval_ms,
        );
        if self
            .group
            .consumer
            .assigned_at
            .is_none_or(|at| self.context.now >= at + interval)
        {
            self.group.consumer.assigned_at = Some(self.context.now);
            self.group.consumer.topics_version = version;
            self.assign();
        }
    }

    fn assign(&mut self) {
        let topics = self.all_topics();
        let topics_hash = self.topics_hash();
        // Reassigning the same partitions is never refused for lack of memory.
        let partitions = topics.values().map(|count| *count as usize).sum();
        if topics_hash != self.group.metadata().consumer().topics_hash
            && !self.has_room(self.group.bytes_to_target(partitions))
        {
            return self.group.members.forget_topics();
        }
        let members = self.member_ids();
        let topics = self.topics_of_each();
        let specs: Vec<MemberSpec> = (self.group.members.iter().zip(topics))
            .map(|((id, member_metadata), topics)| MemberSpec {
                instance_id: member_metadata.instance_id.as_deref(),
                topics,
                current: self.group.target(id),
            })
            .collect();
        let kind = self
            .group
            .members
            .elect_assignor(&self.context.settings.group_consumer_assignors);
        for (member, target) in members.iter().zip(assignor::assign(kind, &specs)) {
            self.write_target(member, target);
        }
        self.edit_metadata(|metadata| {
            *metadata.consumer_mut() = ConsumerMetadata {
                assignment_epoch: metadata.epoch,
                topics_hash,
            }
        });
        tracing::info!(group = ?self.id, epoch = self.group.metadata().epoch, members = members.len(), "rebalanced");
    }

    pub fn write_target(&mut self, member: &Name, target: Partitions) {
        if target != *self.group.target(member) {
            self.write(Record::TargetAssignment(
                member.clone(),
                Some(target).filter(|target| !target.is_empty()),
            ));
        }
    }

    fn topics_of_each(&mut self) -> Vec<Topics> {
        (self.group.members).topics_of_each(self.context.metadata, self.common.topics_version)
    }

    /// Stored with the targets, so that a change of topics or ACLs during a restart is noticed too.
    pub fn topics_hash(&mut self) -> u64 {
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        add_topics(&mut digest, self.all_topics());
        if self.group.members.has_regexes() {
            let topics = self.topics_of_each();
            let limited = (self.group.members.iter().zip(topics))
                .filter_map(|((_, it), topics)| Some((&it.principal.as_ref()?.name, topics)));
            for (principal, topics) in BTreeSet::from_iter(limited) {
                digest.update(principal.as_bytes());
                add_topics(&mut digest, topics.iter().copied());
            }
        }
        digest.finalize()
    }
}

fn add_topics(digest: &mut Digest, topics: impl IntoIterator<Item = (Uuid, i32)>) {
    for (id, partitions) in topics {
        digest.update(id.as_bytes());
        digest.update(&partitions.to_be_bytes());
    }
}
