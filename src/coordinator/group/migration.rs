//! Online migration between the classic and the consumer protocol (KIP-848). Members, their metadata and
//! offsets are kept.

use std::collections::BTreeMap;

use ringlane_common::config::MigrationPolicy;
use ringlane_protocol::messages::ConsumerProtocolAssignment;
use ringlane_protocol::{ApiError, ErrorCode, Timestamp};

use super::embedded;
use super::record::{
    ClassicMetadata, ClassicState, ConsumerMetadata, CurrentAssignment, GroupMetadata, Name,
    Partitions, Record, TypeMetadata,
};
use super::update::GroupUpdate;

impl GroupUpdate<'_> {
    /// Converts a classic or new group to a consumer group, when a member joins with the consumer protocol.
    pub fn upgrade(&mut self) -> Result<(), ApiError> {
        let assignments = self.read_classic_assignments().map_err(|cause| {
            let message = format!(
                "The classic group {} cannot move to the consumer protocol: {cause}.",
                self.id
            );
            ApiError::new(ErrorCode::GROUP_ID_NOT_FOUND, message)
        })?;
        let partitions = assignments.iter().map(|(_, it)| it.len()).sum();
        self.check_room(self.group.bytes_to_target(partitions))?;
        self.refuse_all_waiting(ErrorCode::REBALANCE_IN_PROGRESS);
        let metadata = self.group.metadata();
        // Members keep their generation as their epoch. Zero would mean that they are joining.
        let epoch = if assignments.is_empty() {
            1
        } else {
            metadata.epoch.max(1)
        };
        let is_unbalanced =
            !assignments.is_empty() && metadata.classic().state != ClassicState::Stable;

        let mut taken = Partitions::new();
        let mut take = |partitions: Partitions| -> BTreeMap<_, _> {
            partitions
                .into_iter()
                .filter(|partition| taken.insert(*partition))
                .map(|partition| (partition, epoch))
                .collect()
        };
        let assignments: Vec<_> = assignments
            .into_iter()
            .map(|(member, partitions)| (member, take(partitions)))
            .collect();
        for (member, assigned) in assignments {
            // A cooperative member may still be revoking partitions from the last rebalance.
            let claimed = self.group.members.get(&member).map(|member_metadata| {
                embedded::claimed_partitions(member_metadata, self.context.metadata)
            });
            let revoking = take(claimed.unwrap_or_default());
            self.delete_assignments(&member);
            self.write_target(&member, assigned.keys().copied().collect());
            self.write(Record::CurrentAssignment(
                member,
                Some(CurrentAssignment {
                    epoch,
                    previous_epoch: epoch,
                    waiting: false,
                    assigned,
                    revoking,
                }),
            ));
        }
        let topics_hash = self.topics_hash();
        self.edit_metadata(|metadata| {
            *metadata = GroupMetadata {
                epoch,
                empty_since_ms: metadata.empty_since_ms,
                protocol_type: embedded::CONSUMER.into(),
                of_type: TypeMetadata::Consumer(ConsumerMetadata {
                    assignment_epoch: epoch,
                    topics_hash,
                }),
            };
            if is_unbalanced {
                metadata.bump_epoch();
            }
        });
        self.group.consumer = Default::default();
        self.resume();
        Ok(())
    }

    /// Fails with the reason why the group cannot be upgraded.
    fn read_classic_assignments(&self) -> Result<Vec<(Name, Partitions)>, &'static str> {
        let members = &self.group.members;
        let policy = self.context.settings.group_consumer_migration_policy;
        if !members.is_empty()
            && !matches!(
                policy,
                MigrationPolicy::Bidirectional | MigrationPolicy::Upgrade
            )
        {
            return Err("group.consumer.migration.policy forbids it");
        }
        if !members.knows_all_subscriptions() {
            return Err("its members are not all consumers");
        }
        let read = |member: &Name| {
            let Some(bytes) = self
                .group
                .classic_assignment(member)
                .filter(|bytes| !bytes.is_empty())
            else {
                return Ok(Partitions::new());
            };
            let (_, assignment) = embedded::decode::<ConsumerProtocolAssignment>(bytes)
                .ok_or("an assignment is malformed")?;
            if assignment.user_data.is_some_and(|data| !data.is_empty()) {
                return Err("its assignor passes user data, which would be lost");
            }
            Ok(embedded::by_id(
                &assignment.assigned_partitions,
                self.context.metadata,
            ))
        };
        members
            .ids()
            .map(|member| Ok((member.clone(), read(member)?)))
            .collect()
    }

    pub fn may_downgrade(&self) -> bool {
        let (members, settings) = (&self.group.members, self.context.settings);
        matches!(
            settings.group_consumer_migration_policy,
            MigrationPolicy::Bidirectional | MigrationPolicy::Downgrade
        ) && members.all_are_classic()
            && (1..=settings.group_max_size as usize).contains(&members.len())
    }

    /// Makes a classic group of a consumer group that has only classic members left.
    pub fn downgrade(&mut self, must_rebalance: bool) {
        let metadata = self.context.metadata;
        let assignments: Vec<_> = (self.group.members.iter())
            .map(|(id, member_metadata)| {
                (
                    id.clone(),
                    embedded::encode_assignment(
                        member_metadata,
                        self.group.current_assignment(id).assigned.keys(),
                        metadata,
                    ),
                )
            })
            .collect();
        let leader = assignments
            .first()
            .map(|(id, _)| id.to_string())
            .unwrap_or_default();
        for (member, assignment) in assignments {
            self.delete_assignments(&member);
            self.write(Record::ClassicAssignment(member, Some(assignment)));
        }
        let protocol_name = self.group.members.elect_protocol();
        self.edit_metadata(|metadata| {
            *metadata = GroupMetadata {
                // Every reconciled member already uses this as its generation.
                epoch: metadata.consumer().assignment_epoch,
                empty_since_ms: Timestamp::ZERO,
                protocol_type: embedded::CONSUMER.into(),
                of_type: TypeMetadata::Classic(ClassicMetadata {
                    state: ClassicState::Stable,
                    protocol_name,
                    leader,
                }),
            };
        });
        self.group.timers = Default::default();
        self.resume();
        if must_rebalance {
            self.rebalance();
        }
    }
}
