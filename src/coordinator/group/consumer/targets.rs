//! Keeps a consumer group's targets in step with its members and their topics.

use std::collections::BTreeSet;

use crc_fast::{CrcAlgorithm, Digest};
use uuid::Uuid;

use crate::group::assignor::{self, Candidate};
use crate::group::record::{ConsumerMetadata, Header, Name, Partitions, Record};
use crate::group::roster::Topics;
use crate::group::step::Step;
use crate::timers::millis;

impl Step<'_> {
    /// Costs nothing unless the topics or the group have changed.
    pub(super) fn refresh_targets(&mut self) {
        let version = Some(self.shared.topics_version);
        let is_current = |header: &Header| header.epoch == header.consumer().assignment_epoch;
        if is_current(self.group.header()) && self.group.consumer.topics_version != version {
            self.group.consumer.topics_version = version;
            if self.topics_hash() != self.group.header().consumer().topics_hash {
                self.edit_header(Header::advance_epoch);
            }
        }
        if is_current(self.group.header()) {
            return;
        }
        let interval = millis(
            self.context
                .catalog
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
        // Dealing the same partitions out afresh is never refused.
        let partitions = topics.values().map(|count| *count as usize).sum();
        if topics_hash != self.group.header().consumer().topics_hash
            && !self.has_room(self.group.bytes_to_target(partitions))
        {
            return self.group.roster.forget_topics();
        }
        let members = self.member_ids();
        let topics = self.topics_of_each();
        let candidates: Vec<Candidate> = (self.group.roster.iter().zip(topics))
            .map(|((id, profile), topics)| Candidate {
                instance_id: profile.instance_id.as_deref(),
                topics,
                current: self.group.target(id),
            })
            .collect();
        let kind = self
            .group
            .roster
            .elect_assignor(&self.context.settings.group_consumer_assignors);
        for (member, target) in members.iter().zip(assignor::assign(kind, &candidates)) {
            self.write_target(member, target);
        }
        self.edit_header(|header| {
            *header.consumer_mut() = ConsumerMetadata {
                assignment_epoch: header.epoch,
                topics_hash,
            }
        });
        tracing::info!(group = ?self.id, epoch = self.group.header().epoch, members = members.len(), "rebalanced");
    }

    pub fn write_target(&mut self, member: &Name, target: Partitions) {
        if target != *self.group.target(member) {
            self.write(Record::Target(
                member.clone(),
                Some(target).filter(|target| !target.is_empty()),
            ));
        }
    }

    fn topics_of_each(&mut self) -> Vec<Topics> {
        (self.group.roster).topics_of_each(self.context.catalog, self.shared.topics_version)
    }

    /// Stored with the targets, so that a change of topics or ACLs during a restart is noticed too.
    pub fn topics_hash(&mut self) -> u64 {
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        add_topics(&mut digest, self.all_topics());
        if self.group.roster.has_regexes() {
            let topics = self.topics_of_each();
            let limited = (self.group.roster.iter().zip(topics))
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
