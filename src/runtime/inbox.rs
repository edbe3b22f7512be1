//! A thread's inbox. Sending never waits, so two busy threads cannot deadlock. The queue is bounded
//! by its senders: each message belongs to a request that holds a share of some [`super::Budget`].

use std::cell::Cell;

use super::{Awaited, ReplyTo, reply_channel};

thread_local! {
    /// The messages and replies that this thread has put into inboxes.
    pub(super) static MESSAGES_SENT: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn count_message() {
    MESSAGES_SENT.set(MESSAGES_SENT.get() + 1);
}

/// A number that no other running thread has.
pub(super) fn this_thread() -> usize {
    MESSAGES_SENT.with(|count| std::ptr::from_ref(count).addr())
}

pub fn inbox<M>() -> (Sender<M>, Inbox<M>) {
    let (sender, receiver) = flume::unbounded();
    (Sender(sender), Inbox(receiver))
}

/// The sending end. Messages from one thread arrive in the order sent.
pub struct Sender<M>(flume::Sender<M>);

impl<M> Clone for Sender<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> Sender<M> {
    /// A message to a thread that has stopped is dropped, and with it any reply that it carries.
    pub fn send(&self, message: M) {
        count_message();
        let _ = self.0.send(message);
    }

    /// Sends at once; the reply can be awaited later.
    pub fn ask<T: Send + 'static>(&self, message: impl FnOnce(ReplyTo<T>) -> M) -> Awaited<T> {
        let (reply, awaited) = reply_channel();
        self.send(message(reply));
        awaited
    }
}

pub struct Inbox<M>(flume::Receiver<M>);

impl<M> Inbox<M> {
    /// `None` once every sender is gone.
    pub async fn next(&self) -> Option<M> {
        super::yield_if_due().await;
        self.0.recv_async().await.ok()
    }

    pub fn try_next(&self) -> Option<M> {
        self.0.try_recv().ok()
    }
}
