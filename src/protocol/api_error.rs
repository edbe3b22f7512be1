//! An error code with its message, as Kafka's responses carry them.

use crate::ErrorCode;

/// Why part of a request is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub code: ErrorCode,
    pub message: String,
}

impl Fault {
    pub fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    pub fn unknown_topic() -> Self {
        Self::new(
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
            "The topic does not exist.",
        )
    }

    pub fn unanswered() -> Self {
        Self::new(
            ErrorCode::REQUEST_TIMED_OUT,
            "The controller did not answer. It needs a majority of the voters.",
        )
    }

    /// The error code and message that Kafka's responses carry for an outcome.
    pub fn fields<T>(outcome: Result<T, Self>) -> (ErrorCode, Option<String>) {
        outcome.map_or_else(
            |fault| (fault.code, Some(fault.message)),
            |_| (ErrorCode::NONE, None),
        )
    }
}
