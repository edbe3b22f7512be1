//! Delayed produce: the reply to a request's appends or markers on one shard.
//!
//! Each partition's waiter holds a reference, and the delayed produce completes when the last is dropped.
//! Waiters are called by
//! [`Replica::maybe_increment_high_watermark`](super::Replica::maybe_increment_high_watermark), or fail on a
//! timeout, a lost leadership or too small an ISR. One that is dropped uncalled counts as timed out, so nothing
//! is acknowledged by default.

use std::cell::RefCell;
use std::rc::Rc;

use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_runtime::ReplyTo;

use super::Appended;

pub(super) struct DelayedProduce {
    outcomes: RefCell<Vec<Outcome>>,
    reply: Option<ReplyTo<Vec<Result<Appended, ApiError>>>>,
}

enum Outcome {
    Pending,
    Complete(Result<Appended, ApiError>),
}

impl DelayedProduce {
    pub fn new(count: usize, reply: ReplyTo<Vec<Result<Appended, ApiError>>>) -> Rc<Self> {
        Rc::new(Self {
            outcomes: RefCell::new((0..count).map(|_| Outcome::Pending).collect()),
            reply: Some(reply),
        })
    }

    pub fn fail(&self, index: usize, error: ApiError) {
        self.outcomes.borrow_mut()[index] = Outcome::Complete(Err(error));
    }

    /// The callback that decides the outcome of the partition at `index`.
    pub(super) fn waiter(
        self: &Rc<Self>,
        index: usize,
        appended: Appended,
    ) -> impl FnOnce(Result<(), ErrorCode>) + use<> {
        let delayed = self.clone();
        move |reached| {
            let outcome = reached.map(|()| appended).map_err(produce_error);
            delayed.outcomes.borrow_mut()[index] = Outcome::Complete(outcome);
        }
    }
}

impl Drop for DelayedProduce {
    fn drop(&mut self) {
        let result = |outcome| match outcome {
            Outcome::Pending => Err(produce_error(ErrorCode::REQUEST_TIMED_OUT)),
            Outcome::Complete(result) => result,
        };
        if let Some(reply) = self.reply.take() {
            reply.send(self.outcomes.take().into_iter().map(result).collect());
        }
    }
}

pub(super) fn produce_error(code: ErrorCode) -> ApiError {
    let message = match code {
        ErrorCode::KAFKA_STORAGE_ERROR => {
            "The partition's storage is damaged; see the broker's log."
        }
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => "The topic has been deleted.",
        ErrorCode::INVALID_PRODUCER_EPOCH => "The producer has written with a newer epoch.",
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER => {
            "The batch's sequence number does not follow the producer's last."
        }
        ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE => {
            "The batch does not belong to the producer's open transaction."
        }
        ErrorCode::INVALID_PRODUCER_ID_MAPPING => {
            "The transactional id has expired, or is not this producer's."
        }
        ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::CONCURRENT_TRANSACTIONS => {
            "The transaction's coordinator has not yet confirmed the partition."
        }
        ErrorCode::REQUEST_TIMED_OUT => {
            "Not every in-sync replica had the records in time. They may yet be committed."
        }
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
            "Too few replicas stayed in sync. The records may yet be committed."
        }
        _ => "This broker does not lead the partition.",
    };
    ApiError::new(code, message)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use ringlane_runtime::reply_channel;

    use super::*;

    #[test]
    fn only_a_waiter_that_completes_with_success_acknowledges() {
        let (reply, awaited) = reply_channel();
        let delayed = DelayedProduce::new(4, reply);
        delayed.waiter(0, Appended::default())(Ok(()));
        delayed.waiter(1, Appended::default())(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        drop((delayed.waiter(2, Appended::default()), delayed));
        let outcomes = awaited.now_or_never().flatten().unwrap();
        let acknowledged: Vec<bool> = outcomes.iter().map(Result::is_ok).collect();
        assert_eq!(acknowledged, [true, false, false, false]);
    }
}
