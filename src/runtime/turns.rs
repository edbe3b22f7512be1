//! Lets greedy tasks go on one at a time, with everything else that is runnable between them.
//!
//! Without it, a journal commit or a consumer waits behind a frame of every busy producer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use super::{ReplyTo, reply_channel, spawn};

thread_local! {
    /// `None` while no task is letting others through.
    static WAITING: RefCell<Option<VecDeque<ReplyTo<()>>>> = const { RefCell::new(None) };
}

pub async fn wait_for_turn() {
    let (reply, turn) = reply_channel();
    let is_first = WAITING.with_borrow_mut(|line| {
        let is_first = line.is_none();
        line.get_or_insert_default().push_back(reply);
        is_first
    });
    if is_first {
        spawn(grant_turns());
    }
    turn.await;
}

async fn grant_turns() {
    while let Some(next) = WAITING.with_borrow_mut(|line| line.as_mut()?.pop_front()) {
        next.send(());
        let mut has_yielded = false;
        poll_fn(|context| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
    WAITING.set(None);
}
