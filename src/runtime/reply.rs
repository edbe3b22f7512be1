//! One-shot replies between tasks, on one thread or across two.
//!
//! A reply from another thread goes through the asker's reply inbox, so that a burst of replies
//! costs one wake-up. Its place is taken when the question is asked, so sending never waits.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

/// `None` when the sender was dropped.
type Answer = Option<Box<dyn Any + Send>>;
type Delivery = (usize, Answer);

enum Place {
    Waiting(Option<Waker>),
    Answered(Answer),
    /// The asker is gone. The place stays taken until the answer comes, so keys are never confused.
    Abandoned,
}

struct Table {
    places: RefCell<Slab<Place>>,
    home: flume::Sender<Delivery>,
    deliveries: flume::Receiver<Delivery>,
}

thread_local! {
    static TABLE: Table = {
        let (home, deliveries) = flume::unbounded();
        Table { places: RefCell::default(), home, deliveries }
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
        let mut places = self.places.borrow_mut();
        match std::mem::replace(&mut places[key], Place::Answered(answer)) {
            Place::Waiting(waker) => waker.into_iter().for_each(Waker::wake),
            Place::Abandoned | Place::Answered(_) => {
                let unwanted = places.remove(key);
                // Dropping an answer can send another reply.
                drop(places);
                drop(unwanted);
            }
        }
    }
}

pub fn reply_channel<T: Send + 'static>() -> (ReplyTo<T>, Awaited<T>) {
    TABLE.with(|table| {
        let key = table.places.borrow_mut().insert(Place::Waiting(None));
        let reply = ReplyTo {
            home: table.home.clone(),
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

/// Where one answer goes. It can move to any thread.
pub struct ReplyTo<T> {
    home: flume::Sender<Delivery>,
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
            let at_home = table.home.same_channel(&self.home);
            if at_home {
                table.deliver(self.key, self.answer.take());
            }
            at_home
        });
        if delivered != Ok(true) {
            let _ = self.home.send((self.key, self.answer.take()));
        }
    }
}

/// Resolves to the answer, or to `None` if its [`ReplyTo`] was dropped. It stays on its thread.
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
            let mut places = table.places.borrow_mut();
            if let Place::Waiting(waker) = &mut places[key] {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            self.key = None;
            let Place::Answered(answer) = places.remove(key) else {
                unreachable!("only dropping abandons a place")
            };
            Poll::Ready(answer.map(|answer| *answer.downcast().expect("both ends share the type")))
        })
    }
}

impl<T> Drop for Awaited<T> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let unwanted = TABLE.try_with(|table| {
            let mut places = table.places.borrow_mut();
            let place = std::mem::replace(&mut places[key], Place::Abandoned);
            if matches!(place, Place::Answered(_)) {
                places.remove(key);
            }
            place
        });
        drop(unwanted);
    }
}
