//! Keeps the log cleaner away from a log, as Kafka's `abortAndPauseCleaning` does.

use std::rc::Rc;

use crate::log::Log;
use crate::log::contents::Generation;
use crate::log::producer_tracker::ProducerTracker;

/// Pauses the log cleaner for one log, while another replica copies all of it.
pub struct CleanerPause<S: ProducerTracker> {
    log: Rc<Log<S>>,
    generation: Generation,
}

impl<S: ProducerTracker> CleanerPause<S> {
    pub fn new(log: &Rc<Log<S>>) -> Self {
        log.cleaner_pauses
            .update(|cleaner_pauses| cleaner_pauses + 1);
        Self {
            log: log.clone(),
            generation: log.generation(),
        }
    }

    /// Whether what is read from `log` now is consistent with what was read when the pause began.
    pub fn holds(&self, log: &Rc<Log<S>>) -> bool {
        Rc::ptr_eq(&self.log, log) && log.generation() == self.generation
    }
}

impl<S: ProducerTracker> Drop for CleanerPause<S> {
    fn drop(&mut self) {
        self.log
            .cleaner_pauses
            .update(|cleaner_pauses| cleaner_pauses - 1);
    }
}
