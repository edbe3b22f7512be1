//! The answer to a message of appends or markers, which is sent when the last of its waiters is gone.
//!
//! Each outcome starts as an error. Only a waiter that is told of success changes that, so one that
//! is dropped untold acknowledges nothing.

use std::cell::RefCell;
use std::rc::Rc;

use super::Appended;
use super::append::explained;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_runtime::ReplyTo;

pub(super) struct Receipt {
    outcomes: RefCell<Vec<Outcome>>,
    reply: Option<ReplyTo<Vec<Result<Appended, ApiError>>>>,
}

enum Outcome {
    Untold,
    Told(Result<Appended, ApiError>),
}

impl Receipt {
    pub fn new(count: usize, reply: ReplyTo<Vec<Result<Appended, ApiError>>>) -> Rc<Self> {
        Rc::new(Self {
            outcomes: RefCell::new((0..count).map(|_| Outcome::Untold).collect()),
            reply: Some(reply),
        })
    }

    pub fn refuse(&self, place: usize, fault: ApiError) {
        self.outcomes.borrow_mut()[place] = Outcome::Told(Err(fault));
    }

    /// The waiter that decides an outcome.
    pub fn waiter(
        self: &Rc<Self>,
        place: usize,
        appended: Appended,
    ) -> impl FnOnce(Result<(), ErrorCode>) + use<> {
        let receipt = self.clone();
        move |reached| {
            let outcome = reached.map(|()| appended).map_err(explained);
            receipt.outcomes.borrow_mut()[place] = Outcome::Told(outcome);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let result = |outcome| match outcome {
            Outcome::Untold => Err(explained(ErrorCode::REQUEST_TIMED_OUT)),
            Outcome::Told(result) => result,
        };
        if let Some(reply) = self.reply.take() {
            reply.send(self.outcomes.take().into_iter().map(result).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use ringlane_runtime::reply_channel;

    #[test]
    fn only_a_waiter_that_is_told_of_success_acknowledges() {
        let (reply, awaited) = reply_channel();
        let receipt = Receipt::new(4, reply);
        receipt.waiter(0, Appended::default())(Ok(()));
        receipt.waiter(1, Appended::default())(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        drop((receipt.waiter(2, Appended::default()), receipt));
        let outcomes = awaited.now_or_never().flatten().unwrap();
        let acknowledged: Vec<bool> = outcomes.iter().map(Result::is_ok).collect();
        assert_eq!(acknowledged, [true, false, false, false]);
    }
}
