//! Lets greedy tasks go on one at a time, with everything else that is runnable between them.
//!
//! Without it, a journal commit or a consumer waits behind a frame of every busy producer.

use std::cell::RefCell;
use std::collections::VecDeque;

use futures_lite::future::yield_now;

use super::{ReplyTo, reply_channel, spawn};

thread_local! {
    /// The tasks that wait for a turn. `None` while [`grant_turns`] is not running.
    static WAITING: RefCell<Option<VecDeque<ReplyTo<()>>>> = const { RefCell::new(None) };
}

pub async fn wait_for_turn() {
    let (reply, turn) = reply_channel();
    let is_first = WAITING.with_borrow_mut(|queue| {
        let is_first = queue.is_none();
        queue.get_or_insert_default().push_back(reply);
        is_first
    });
    if is_first {
        spawn(grant_turns());
    }
    turn.await;
}

async fn grant_turns() {
    while let Some(next) = WAITING.with_borrow_mut(|queue| queue.as_mut()?.pop_front()) {
        next.send(());
        yield_now().await;
    }
    WAITING.set(None);
}
