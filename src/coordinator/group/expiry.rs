//! Offset and group expiration (KIP-211), and the deletion of the offsets of deleted topics. A sweep visits
//! every group, a bounded number in each tick.

use std::ops::Bound;
use std::time::Instant;

use ringlane_protocol::dead_letter::REDRIVE_SUFFIX;

use super::GroupCoordinator;
use super::record::{ClassicState, GroupType, Name, OffsetAndMetadata, Record};
use super::update::GroupUpdate;
use crate::Context;
use crate::context::UNKNOWN_MS;
use crate::timers::millis;

/// A tick stops once it has examined this many groups and offsets.
const SLICE: usize = 2000;
/// Lets one sweep serve a burst of topic deletions.
const DELETION_DELAY_MS: i32 = 1000;

pub struct Expiry {
    next_expiry: Instant,
    next_for_deleted_topics: Option<Instant>,
    running: Option<Sweep>,
}

struct Sweep {
    started: Instant,
    /// Whether to apply retention. If not, the sweep deletes only the offsets of deleted topics.
    expires: bool,
    from: Bound<Name>,
}

impl Expiry {
    pub fn new(context: &Context) -> Self {
        Self {
            next_expiry: next_expiry(context),
            next_for_deleted_topics: None,
            running: None,
        }
    }

    pub fn next(&self) -> Instant {
        match &self.running {
            Some(sweep) => sweep.started,
            None => self
                .next_for_deleted_topics
                .map_or(self.next_expiry, |at| at.min(self.next_expiry)),
        }
    }

    pub fn look_for_deleted_topics(&mut self, now: Instant) {
        self.next_for_deleted_topics
            .get_or_insert(now + millis(DELETION_DELAY_MS));
    }

    fn take_due(&mut self, context: &Context) -> Option<Sweep> {
        if self.running.is_some() || context.now < self.next() {
            return self.running.take();
        }
        let expires = self.next_expiry <= context.now;
        if expires {
            self.next_expiry = next_expiry(context);
        }
        self.next_for_deleted_topics = None;
        Some(Sweep {
            started: context.now,
            expires,
            from: Bound::Unbounded,
        })
    }
}

fn next_expiry(context: &Context) -> Instant {
    context.now + millis(context.settings.offsets_retention_check_interval_ms)
}

impl GroupCoordinator {
    pub(super) fn sweep(&mut self, context: &Context) {
        let Some(mut sweep) = self
            .expiry
            .as_mut()
            .and_then(|expiry| expiry.take_due(context))
        else {
            return;
        };
        let mut looked_at = 0;
        while looked_at < SLICE {
            let Some((id, group)) = self.groups.range((sweep.from, Bound::Unbounded)).next() else {
                return;
            };
            looked_at += 1 + group.share_partitions().len() + group.offsets().len();
            let id = id.clone();
            self.update_group(&id, context, |update| update.sweep(sweep.expires));
            sweep.from = Bound::Excluded(id);
        }
        if let Some(expiry) = &mut self.expiry {
            expiry.running = Some(sweep);
        }
    }
}

impl GroupUpdate<'_> {
    /// Gives the current time to what was stored while the clock was unchecked, which starts its retention.
    fn set_unknown_timestamps(&mut self) {
        let now_ms = self.context.wall_ms;
        if self.group.metadata().empty_since_ms == UNKNOWN_MS {
            self.edit_metadata(|metadata| metadata.empty_since_ms = now_ms);
        }
        let mut dated = Vec::new();
        for (name, index, offset) in self.group.offsets().iter() {
            if offset.committed_ms == UNKNOWN_MS {
                let offset = OffsetAndMetadata {
                    committed_ms: now_ms,
                    expires_ms: None,
                    ..offset
                };
                dated.push(Record::Offset(name.clone(), index, Some(offset)));
            }
        }
        dated.into_iter().for_each(|record| self.write(record));
    }

    fn sweep(&mut self, expires: bool) {
        let Context {
            metadata,
            settings,
            wall_ms,
            ..
        } = *self.context;
        let expires = expires && self.context.may_expire();
        if expires {
            self.set_unknown_timestamps();
        }
        // During a classic rebalance the member list may be incomplete, so a subscribed topic's offsets could
        // look unused (test: `old_offsets_survive_a_rebalance_that_is_briefly_without_members`).
        let expires = expires
            && matches!(
                self.group.metadata().classic_state(),
                None | Some(ClassicState::Empty | ClassicState::Stable)
            );
        // If the offsets of `ringlane group redrive` expired, it would send every old dead letter again
        // (test: `the_offsets_of_a_redrive_never_expire`). No member joins its group, so that has no protocol
        // type.
        let is_redrive_group =
            self.id.ends_with(REDRIVE_SUFFIX) && self.group.metadata().protocol_type.is_empty();
        let subscribed = (expires && !is_redrive_group)
            .then(|| self.subscribed_topics())
            .flatten();
        let retention_ms = i64::from(settings.offsets_retention_minutes) * 60_000;
        let empty_since_ms = self.group.metadata().empty_since_ms;
        let has_expired = |offset: &OffsetAndMetadata| {
            let by_retention = offset
                .committed_ms
                .max(empty_since_ms)
                .saturating_add(retention_ms);
            subscribed
                .as_ref()
                .is_some_and(|topics| !topics.contains_key(&offset.topic_id))
                && offset.expires_ms.unwrap_or(by_retention) <= wall_ms
        };
        let (mut tombstones, mut expired) = (Vec::new(), 0);
        for (name, index, offset) in self.group.offsets().iter() {
            let is_expired = has_expired(&offset);
            expired += usize::from(is_expired);
            if metadata.topic_by_name(name).map(|topic| topic.id) != Some(offset.topic_id)
                || (is_expired && self.group.pending_offsets_for(name, index).is_empty())
            {
                tombstones.push(Record::Offset(name.clone(), index, None));
            }
        }
        if expired > 0 {
            tracing::info!(group = ?self.id, count = expired, "deleting offsets that are past offsets.retention.minutes");
        }
        tombstones.into_iter().for_each(|record| self.write(record));
        self.delete_share_partitions(|topic| metadata.topic_by_id(topic).is_none());
        // Share partitions never expire, since they track records that are yet to be processed (test:
        // `share_partitions_outlive_the_retention_of_offsets_but_not_their_topic`).
        let is_kept = match self.group.group_type() {
            GroupType::Share => {
                !self.group.share_partitions().is_empty()
                    || empty_since_ms.saturating_add(retention_ms) > wall_ms
            }
            GroupType::Classic | GroupType::Consumer => false,
        };
        if expires
            && !is_kept
            && self.group.is_idle()
            && self.group.offsets().is_empty()
            && self.group.pending_offsets().is_empty()
            && !self.group.classic.expects_members()
        {
            self.delete_group();
        }
    }
}
