//! Ways for the tasks of one thread to wait for each other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// A condition variable: whoever changes the state calls [`Signal::notify`].
#[derive(Default)]
pub struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn notify(&self) {
        self.0.borrow_mut().drain(..).for_each(Waker::wake);
    }

    /// Waits until `check` gives a value.
    pub async fn until_some<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        poll_fn(|context| {
            if let Some(value) = check() {
                return Poll::Ready(value);
            }
            let mut waiters = self.0.borrow_mut();
            if !waiters
                .iter()
                .any(|waiter| waiter.will_wake(context.waker()))
            {
                waiters.push(context.waker().clone());
            }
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
