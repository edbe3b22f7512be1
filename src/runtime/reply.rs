//! One-shot replies between tasks, on one thread or across two. Sending never waits.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::channel::oneshot;

use super::inbox::{count_message, this_thread};

pub fn reply_channel<T: Send + 'static>() -> (ReplyTo<T>, Awaited<T>) {
    let (sender, receiver) = oneshot::channel();
    let _asker = AskingThread(this_thread());
    (ReplyTo { sender, _asker }, Awaited(receiver))
}

/// The sending half of a reply. It can move to any thread.
pub struct ReplyTo<T> {
    sender: oneshot::Sender<T>,
    _asker: AskingThread,
}

/// Counts a reply from another thread as a message, whether it is sent or dropped: either wakes the asker.
struct AskingThread(usize);

impl Drop for AskingThread {
    fn drop(&mut self) {
        if self.0 != this_thread() {
            count_message();
        }
    }
}

impl<T: Send + 'static> ReplyTo<T> {
    /// The answer is dropped here if the asker is gone.
    pub fn send(self, answer: T) {
        let _ = self.sender.send(answer);
    }
}

/// Resolves to the answer, or to `None` if its [`ReplyTo`] was dropped.
pub struct Awaited<T>(oneshot::Receiver<T>);

impl<T> Future for Awaited<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(&mut self.0).poll(context).map(Result::ok)
    }
}
