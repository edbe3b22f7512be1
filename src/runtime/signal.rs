//! Ways for the tasks of one thread to wait for each other.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// A condition variable: whoever changes the state calls [`Signal::notify`].
#[derive(Default)]
pub struct Signal {
    /// In the order of their tickets.
    waiters: RefCell<VecDeque<(u64, Waker)>>,
    last_ticket: Cell<u64>,
}

/// A place among a signal's waiters, which is given up when the wait is dropped. Every connection waits for a
/// signal that may never come. Test: `a_wait_that_is_dropped_leaves_nothing_in_its_signal`.
struct Waiter<'a> {
    signal: &'a Signal,
    ticket: Option<u64>,
}

impl Waiter<'_> {
    fn index_in(&self, waiters: &VecDeque<(u64, Waker)>) -> Option<usize> {
        (waiters.binary_search_by_key(&self.ticket?, |(ticket, _)| *ticket)).ok()
    }

    fn register(&mut self, waker: &Waker) {
        let waiters = &mut *self.signal.waiters.borrow_mut();
        if let Some(index) = self.index_in(waiters) {
            return waiters[index].1.clone_from(waker);
        }
        let ticket = self.signal.last_ticket.get() + 1;
        self.signal.last_ticket.set(ticket);
        self.ticket = Some(ticket);
        waiters.push_back((ticket, waker.clone()));
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let waiters = &mut *self.signal.waiters.borrow_mut();
        if let Some(index) = self.index_in(waiters) {
            waiters.remove(index);
        }
    }
}

impl Signal {
    pub fn notify(&self) {
        (self.waiters.borrow_mut().drain(..)).for_each(|(_, waker)| waker.wake());
    }

    /// Waits until `check` gives a value.
    pub async fn until_some<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut waiter = Waiter {
            signal: self,
            ticket: None,
        };
        poll_fn(|context| {
            if let Some(value) = check() {
                return Poll::Ready(value);
            }
            waiter.register(context.waker());
            Poll::Pending
        })
        .await
    }

    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        self.until_some(|| condition().then_some(())).await;
    }
}

/// Lets one task at a time through a stretch of code that waits.
#[derive(Default)]
pub struct Gate {
    taken: Cell<bool>,
    freed: Signal,
}

pub struct GateGuard<'a>(&'a Gate);

impl Gate {
    pub async fn enter(&self) -> GateGuard<'_> {
        self.freed.until(|| !self.taken.replace(true)).await;
        GateGuard(self)
    }
}

impl Drop for GateGuard<'_> {
    fn drop(&mut self) {
        self.0.taken.set(false);
        self.0.freed.notify();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_wait_that_is_dropped_leaves_nothing_in_its_signal() {
        let signal = Signal::default();
        let mut kept = Box::pin(signal.until(|| false));
        for _ in 0..3 {
            assert_eq!(kept.as_mut().now_or_never(), None);
            assert_eq!(signal.until(|| false).now_or_never(), None);
        }
        assert_eq!(signal.waiters.borrow().len(), 1);
        drop(kept);
        assert!(signal.waiters.borrow().is_empty());
    }
}
