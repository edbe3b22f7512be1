//! Callbacks that wait for one of a partition's offsets to be flushed or committed. Kafka's produce purgatory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Instant;

use ringlane_protocol::{ErrorCode, Offset};

struct Waiter {
    offset: Offset,
    deadline: Option<Instant>,
    callback: Box<dyn FnOnce(Result<(), ErrorCode>)>,
}

/// Each callback is called once: when its offset is reached, or with an error when it may never be.
#[derive(Default)]
pub(super) struct Waiters(RefCell<VecDeque<Waiter>>);

impl Waiters {
    /// Offsets never fall from one call to the next.
    pub fn add(
        &self,
        offset: Offset,
        deadline: Option<Instant>,
        callback: impl FnOnce(Result<(), ErrorCode>) + 'static,
    ) {
        let waiters = &mut *self.0.borrow_mut();
        assert!(waiters.back().is_none_or(|last| last.offset <= offset));
        waiters.push_back(Waiter {
            offset,
            deadline,
            callback: Box::new(callback),
        });
    }

    pub(super) fn complete_up_to(&self, offset: Offset) {
        let next = || {
            self.0
                .borrow_mut()
                .pop_front_if(|waiter| waiter.offset <= offset)
        };
        std::iter::from_fn(next).for_each(|waiter| (waiter.callback)(Ok(())));
    }

    /// Fails the waiters whose deadline `is_due`.
    pub fn fail(&self, code: ErrorCode, is_due: impl Fn(Option<Instant>) -> bool) {
        if self.0.borrow().iter().any(|waiter| is_due(waiter.deadline)) {
            let (failed, kept): (VecDeque<_>, _) = self
                .0
                .take()
                .into_iter()
                .partition(|waiter| is_due(waiter.deadline));
            self.0.replace(kept);
            failed
                .into_iter()
                .for_each(|waiter| (waiter.callback)(Err(code)));
        }
    }
}
