//! Operations in flight. The ring owns all that the kernel may touch until the kernel is done, so an
//! operation's future can be dropped at any time.

use std::any::Any;
use std::io;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use io_uring::{cqueue, squeue};
use slab::Slab;

use super::{ProvidedBuffer, RING, Tag, with_ring};

pub(crate) struct Completion {
    pub result: io::Result<usize>,
    pub flags: u32,
    pub buffer: Option<ProvidedBuffer>,
}

struct InFlight {
    resources: Box<dyn Any>,
    /// From the first completion until the future takes it.
    completion: Option<Completion>,
    waker: Option<Waker>,
    is_abandoned: bool,
    /// Whether the last completion has come. Only a zero-copy send has two.
    is_released: bool,
    on_notification: Option<fn(&dyn Any, i32)>,
}

#[derive(Default)]
pub(super) struct Operations(Slab<InFlight>);

/// What is left to do for a completion, once the ring is no longer borrowed.
pub(super) struct Finished {
    waker: Option<Waker>,
    _unwanted: Option<InFlight>,
}

impl Finished {
    pub fn run(self) {
        if let Some(waker) = self.waker {
            waker.wake();
        }
    }
}

impl Operations {
    pub fn complete(
        &mut self,
        key: u32,
        entry: &cqueue::Entry,
        buffer: Option<ProvidedBuffer>,
    ) -> Finished {
        let (operation, code, flags) = (&mut self.0[key as usize], entry.result(), entry.flags());
        if !cqueue::notif(flags) {
            operation.completion = Some(Completion {
                result: usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code)),
                flags,
                buffer,
            });
        } else if let Some(on_notification) = operation.on_notification {
            on_notification(&*operation.resources, code);
        }
        operation.is_released = !cqueue::more(flags);
        Finished {
            waker: operation.waker.take(),
            _unwanted: self.remove_if_done(key),
        }
    }

    fn remove_if_done(&mut self, key: u32) -> Option<InFlight> {
        let operation = &self.0[key as usize];
        (operation.is_abandoned && operation.is_released).then(|| self.0.remove(key as usize))
    }
}

/// Queues an operation for the ring's next turn. It runs even if the result is dropped.
///
/// # Safety
/// Every pointer and descriptor in the entry must stay valid for as long as `resources` lives.
pub(crate) unsafe fn submit<R: 'static>(
    resources: R,
    entry: impl FnOnce(&mut R) -> squeue::Entry,
) -> Operation<R> {
    let mut resources = Box::new(resources);
    let entry = entry(&mut resources);
    let key = with_ring(|ring| {
        let key = ring.operations.0.insert(InFlight {
            resources,
            completion: None,
            waker: None,
            is_abandoned: false,
            is_released: false,
            on_notification: None,
        }) as u32;
        let tagged = entry.user_data(Tag::Operation(key).encode());
        ring.backlog.push_back(tagged);
        key
    });
    Operation {
        key: Some(key),
        cancels_on_drop: false,
        kind: PhantomData,
    }
}

/// As a future, it gives the result and hands the resources back.
pub(crate) struct Operation<R> {
    key: Option<u32>,
    cancels_on_drop: bool,
    kind: PhantomData<*const R>,
}

impl<R> Unpin for Operation<R> {}

impl<R> Operation<R> {
    /// For an operation that might never complete, and would keep its socket open.
    pub fn cancelled_on_drop(mut self) -> Self {
        self.cancels_on_drop = true;
        self
    }

    /// For a zero-copy send. `handler` gets the resources and the notification's result, and must not use the
    /// ring.
    pub fn on_notification(self, handler: fn(&dyn Any, i32)) -> Self {
        self.with(|operation| operation.on_notification = Some(handler));
        self
    }

    /// Gives the first completion, once. The resources stay with the ring.
    pub fn poll_completion(&mut self, context: &mut Context<'_>) -> Poll<Completion> {
        self.with(|operation| match operation.completion.take() {
            Some(completion) => Poll::Ready(completion),
            None => {
                match &mut operation.waker {
                    Some(waker) => waker.clone_from(context.waker()),
                    waker => *waker = Some(context.waker().clone()),
                }
                Poll::Pending
            }
        })
    }

    fn with<T>(&self, act: impl FnOnce(&mut InFlight) -> T) -> T {
        let key = self.key.expect("an operation is not awaited twice");
        with_ring(|ring| act(&mut ring.operations.0[key as usize]))
    }
}

impl<R: 'static> Future for Operation<R> {
    type Output = (io::Result<usize>, R);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let completion = ready!(self.poll_completion(context));
        let key = self.key.take().expect("it was just polled");
        let operation = with_ring(|ring| ring.operations.0.remove(key as usize));
        assert!(operation.is_released, "the kernel still has the resources");
        let resources = operation.resources.downcast().expect("stored by `submit`");
        Poll::Ready((completion.result, *resources))
    }
}

impl<R> Drop for Operation<R> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let unwanted = RING.try_with(|ring| {
            let mut ring = ring.borrow_mut();
            let ring = ring.as_mut()?;
            let operation = &mut ring.operations.0[key as usize];
            (operation.is_abandoned, operation.waker) = (true, None);
            if self.cancels_on_drop && !operation.is_released {
                ring.cancel(key);
            }
            ring.operations.remove_if_done(key)
        });
        drop(unwanted);
    }
}
