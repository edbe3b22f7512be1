//! Deadlines by name, at most one for each, in order of time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

pub(super) struct Timers<K> {
    by_name: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self {
            by_name: BTreeMap::new(),
            by_time: BTreeSet::new(),
        }
    }
}

impl<K: Clone + Ord> Timers<K> {
    pub fn set(&mut self, name: K, deadline: Instant) {
        match self.by_name.insert(name.clone(), deadline) {
            Some(earlier) if earlier == deadline => return,
            Some(earlier) => drop(self.by_time.remove(&(earlier, name.clone()))),
            None => {}
        }
        self.by_time.insert((deadline, name));
    }

    pub fn cancel(&mut self, name: K) {
        if let Some(deadline) = self.by_name.remove(&name) {
            self.by_time.remove(&(deadline, name));
        }
    }

    pub fn is_set(&self, name: &K) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        self.next().filter(|deadline| *deadline <= now)?;
        let (_, name) = self.by_time.pop_first()?;
        self.by_name.remove(&name);
        Some(name)
    }
}

/// A timeout from the wire or the settings. A negative one is zero, and the cap of 24 days keeps sums of
/// times from overflowing.
pub(super) fn millis(count: impl Into<i64>) -> Duration {
    Duration::from_millis(count.into().clamp(0, i32::MAX.into()).unsigned_abs())
}
