//! Which segments of a log are known to be damaged.
//!
//! A log that has other replicas goes on serving all else while [`super::repair`] mends them. One that
//! has none goes offline when a reader or a writer meets the damage.

use std::collections::BTreeMap;
use std::ops::Range;

use super::log::{Contents, Derived, Log};
use ringlane_protocol::TopicIdPartition;

#[derive(Default)]
pub(super) struct Damage {
    /// By id.
    pub segments: BTreeMap<u64, SegmentDamage>,
}

pub(super) struct SegmentDamage {
    problem: String,
    /// Otherwise only the scrubber has seen it, and no client has been kept from anything.
    was_met: bool,
    /// The offsets that the last repair could get from no other replica.
    pub missing: Option<Range<i64>>,
}

impl<S: Derived> Contents<S> {
    /// Call when segments have left the log.
    pub fn forget_removed_damage(&mut self) {
        let segments = &self.segments;
        (self.damage.segments).retain(|&id, _| segments.iter().any(|it| it.borrow().info.id == id));
    }
}

impl<S: Derived> Log<S> {
    pub fn set_replicated(&self, is_replicated: bool) {
        self.is_replicated.set(is_replicated);
    }

    pub fn is_damaged(&self) -> bool {
        !self.contents.borrow().damage.segments.is_empty()
    }

    /// The damage that a read, a write or the start has met, if any.
    pub fn damage_met(&self) -> Option<String> {
        let contents = self.contents.borrow();
        let met = contents.damage.segments.values().find(|it| it.was_met);
        met.map(|it| it.problem.clone())
    }

    /// Why the log is offline, if it is.
    pub fn damage(&self) -> Option<String> {
        (!self.is_replicated.get()).then(|| self.damage_met())?
    }

    /// For damage that may be in any of its segments.
    pub fn report_damage(&self, problem: &str) {
        let stored = self.segments().into_iter();
        stored.for_each(|segment| self.report_segment_damage(segment.id, problem));
    }

    pub(super) fn report_segment_damage(&self, id: u64, problem: &str) {
        self.note_damage(id, problem, true);
    }

    /// For the scrubber's findings, which take nothing offline.
    pub(super) fn report_latent_damage(&self, id: u64, problem: &str) {
        self.note_damage(id, problem, false);
    }

    fn note_damage(&self, id: u64, problem: &str, was_met: bool) {
        let contents = &mut *self.contents.borrow_mut();
        let segments = &contents.damage.segments;
        let is_news = segments.get(&id).is_none_or(|it| was_met && !it.was_met)
            && contents.segments.iter().any(|it| it.borrow().info.id == id);
        if !is_news {
            return;
        }
        if segments.values().all(|it| it.problem != problem) {
            let TopicIdPartition {
                topic_id,
                partition,
            } = self.key();
            tracing::error!(%topic_id, partition, problem, "a log is damaged");
        }
        let damage = SegmentDamage {
            problem: problem.to_owned(),
            was_met,
            missing: None,
        };
        contents.damage.segments.insert(id, damage);
    }
}
