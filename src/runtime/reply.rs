//! One-shot replies between tasks, on one thread or across two.
//!
//! A reply from another thread goes through the asker's reply inbox, so that a burst of replies costs one
//! wake-up. A reply's slot is reserved when the question is asked, so sending never waits.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

/// `None` when the sender was dropped.
type Answer = Option<Box<dyn Any + Send>>;
type Delivery = (usize, Answer);

enum Slot {
    Waiting(Option<Waker>),
    Answered(Answer),
    /// The asker is gone. The slot stays reserved until the answer comes, so that a late answer cannot reach
    /// another asker.
    Abandoned,
}

struct Table {
    slots: RefCell<Slab<Slot>>,
    asker_inbox: flume::Sender<Delivery>,
    deliveries: flume::Receiver<Delivery>,
}

thread_local! {
    static TABLE: Table = {
        let (asker_inbox, deliveries) = flume::unbounded();
        Table { slots: RefCell::default(), asker_inbox, deliveries }
    };
}

pub(super) fn start() {
    let deliveries = TABLE.with(|table| table.deliveries.clone());
    super::spawn(async move {
        while let Ok(first) = deliveries.recv_async().await {
            for (key, answer) in std::iter::once(first).chain(deliveries.drain()) {
                TABLE.with(|table| table.deliver(key, answer));
            }
            super::yield_if_due().await;
        }
    });
}

impl Table {
    fn deliver(&self, key: usize, answer: Answer) {
        let mut slots = self.slots.borrow_mut();
        match std::mem::replace(&mut slots[key], Slot::Answered(answer)) {
            Slot::Waiting(waker) => waker.into_iter().for_each(Waker::wake),
            Slot::Abandoned | Slot::Answered(_) => {
                let unwanted = slots.remove(key);
                // Dropping an answer can send another reply.
                drop(slots);
                drop(unwanted);
            }
        }
    }
}

pub fn reply_channel<T: Send + 'static>() -> (ReplyTo<T>, Awaited<T>) {
    TABLE.with(|table| {
        let key = table.slots.borrow_mut().insert(Slot::Waiting(None));
        let reply = ReplyTo {
            asker_inbox: table.asker_inbox.clone(),
            key,
            answer: None,
            kind: PhantomData,
        };
        (
            reply,
            Awaited {
                key: Some(key),
                kind: PhantomData,
            },
        )
    })
}

/// The sending half of a reply. It can move to any thread.
pub struct ReplyTo<T> {
    asker_inbox: flume::Sender<Delivery>,
    key: usize,
    answer: Answer,
    kind: PhantomData<fn(T)>,
}

impl<T: Send + 'static> ReplyTo<T> {
    pub fn send(mut self, answer: T) {
        self.answer = Some(Box::new(answer));
    }
}

impl<T> Drop for ReplyTo<T> {
    fn drop(&mut self) {
        let delivered = TABLE.try_with(|table| {
            let is_same_thread = table.asker_inbox.same_channel(&self.asker_inbox);
            if is_same_thread {
                table.deliver(self.key, self.answer.take());
            }
            is_same_thread
        });
        if delivered != Ok(true) {
            super::inbox::count_message();
            let _ = self.asker_inbox.send((self.key, self.answer.take()));
        }
    }
}

/// Resolves to the answer, or to `None` if its [`ReplyTo`] was dropped. It cannot leave the thread that made
/// it.
pub struct Awaited<T> {
    key: Option<usize>,
    kind: PhantomData<*const T>,
}

impl<T> Unpin for Awaited<T> {}

impl<T: 'static> Future for Awaited<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let key = self.key.expect("a reply is not awaited twice");
        TABLE.with(|table| {
            let mut slots = table.slots.borrow_mut();
            if let Slot::Waiting(waker) = &mut slots[key] {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            self.key = None;
            let Slot::Answered(answer) = slots.remove(key) else {
                unreachable!("only dropping abandons a slot")
            };
            Poll::Ready(answer.map(|answer| *answer.downcast().expect("both ends share the type")))
        })
    }
}

impl<T> Drop for Awaited<T> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let unwanted = TABLE.try_with(|table| {
            let mut slots = table.slots.borrow_mut();
            let slot = std::mem::replace(&mut slots[key], Slot::Abandoned);
            if matches!(slot, Slot::Answered(_)) {
                slots.remove(key);
            }
            slot
        });
        drop(unwanted);
    }
}
