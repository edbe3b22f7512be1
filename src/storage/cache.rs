//! The budget for segments' resident chunks. They leave oldest first, once they are written.
//!
//! The one block that holds the end of each log is not counted here, as it can never leave.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::log::Log;
use super::segment::SharedSegment;
use ringlane_runtime::now;

/// Readers at the tail are far closer than this, and a broker gone quiet gives its memory back.
const MAX_AGE: Duration = Duration::from_secs(120);

/// Memory that is freed by evicting `segment` up to `end`.
pub(super) struct Held<S> {
    pub log: Rc<Log<S>>,
    pub segment: SharedSegment,
    pub end: u64,
    pub bytes: usize,
    pub since: Instant,
}

pub(super) struct Cache<S> {
    held: VecDeque<Held<S>>,
    used: usize,
    capacity: usize,
}

impl<S> Cache<S> {
    pub fn new(capacity: usize) -> Self {
        Self {
            held: VecDeque::new(),
            used: 0,
            capacity,
        }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn has_room(&self) -> bool {
        self.used < self.capacity
    }

    pub fn add(&mut self, log: &Rc<Log<S>>, segment: &SharedSegment, end: u64, bytes: usize) {
        self.used += bytes;
        self.held.push_back(Held {
            log: log.clone(),
            segment: segment.clone(),
            end,
            bytes,
            since: now(),
        });
    }

    /// Eviction starts early, so that appends seldom have to wait for it.
    pub fn wants_eviction(&self) -> bool {
        self.used > self.capacity / 4 * 3
            || self
                .held
                .front()
                .is_some_and(|oldest| now() - oldest.since > MAX_AGE)
    }

    /// Evicts what it should, as far as that needs no write.
    pub fn evict_written(&mut self) {
        while self.wants_eviction()
            && let Some(held) = self
                .held
                .pop_front_if(|held| held.segment.borrow_mut().try_evict(held.end))
        {
            self.used -= held.bytes;
        }
    }

    /// Takes the oldest chunks, to be written and then given to [`Self::put_back`].
    pub fn take_oldest(&mut self) -> Vec<Held<S>> {
        let mut bytes = 0;
        let wanted = |held: &&Held<S>| {
            let is_wanted = bytes < self.capacity / 16;
            bytes += held.bytes;
            is_wanted
        };
        let count = self.held.iter().take_while(wanted).count();
        self.held.drain(..count).collect()
    }

    /// Evicts the chunks. One that is still being appended to goes to the back of the queue.
    pub fn put_back(&mut self, taken: Vec<Held<S>>) {
        for held in taken {
            self.used -= held.bytes;
            if !held.segment.borrow_mut().try_evict(held.end) {
                self.add(&held.log, &held.segment, held.end, held.bytes);
            }
        }
    }
}
