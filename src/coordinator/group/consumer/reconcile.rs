//! Reconciliation (KIP-848): moves one member towards its target assignment, so that no partition ever has
//! two owners.
//!
//! A member first revokes what is no longer in its target, and keeps its epoch meanwhile. Then it moves to
//! the assignment epoch, and gets each new partition as soon as no other member owns it.

use std::collections::BTreeMap;

use crate::group::record::{CurrentAssignment, Name, Partition, Partitions, Record};
use crate::group::state::Timer;
use crate::group::update::GroupUpdate;

impl GroupUpdate<'_> {
    /// Returns whether the member's assignment changed. A member that does not report `owned` is assumed to
    /// own all that it was assigned.
    pub(super) fn reconcile(
        &mut self,
        member: &Name,
        resubscribed: bool,
        owned: Option<&Partitions>,
    ) -> bool {
        let holds_any = |partitions: &BTreeMap<Partition, i32>| {
            partitions
                .keys()
                .any(|partition| owned.is_none_or(|owned| owned.contains(partition)))
        };
        let epoch = self.group.metadata().consumer().assignment_epoch;
        let current = self.group.current_assignment(member);
        if (current.is_settled_at(epoch) && !resubscribed) || holds_any(&current.revoking) {
            return false;
        }

        // The target can be older than the subscription.
        let topics = self.topics_of(member);
        let is_subscribed =
            |(topic, _): &&Partition| topics.binary_search_by_key(topic, |(id, _)| *id).is_ok();
        let wanted: Partitions = self
            .group
            .target(member)
            .iter()
            .filter(is_subscribed)
            .copied()
            .collect();
        let current = self.group.current_assignment(member);
        let (kept, unwanted) = current
            .assigned
            .iter()
            .partition(|(partition, _)| wanted.contains(partition));
        let mut next = CurrentAssignment {
            assigned: kept,
            revoking: unwanted,
            waiting: false,
            ..*current
        };
        if !holds_any(&next.revoking) {
            next.revoking.clear();
            for partition in wanted {
                if self.group.is_owned(&partition) && current.owned_since(&partition).is_none() {
                    next.waiting = true;
                } else {
                    next.assigned.entry(partition).or_insert(epoch);
                }
            }
            if next.epoch != epoch {
                (next.previous_epoch, next.epoch) = (next.epoch, epoch);
            }
        }
        if next == *current {
            return false;
        }

        let changed = !next.assigned.keys().eq(current.assigned.keys());
        self.group.timers.cancel(Timer::Rebalance(member.clone()));
        if !next.revoking.is_empty() {
            self.expect_rebalance(member);
        }
        self.write(Record::CurrentAssignment(member.clone(), Some(next)));
        changed
    }
}
