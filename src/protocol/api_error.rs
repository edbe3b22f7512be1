//! An error code with its message, as Kafka's responses carry them.

use std::fmt;

use crate::ErrorCode;

/// Why a request, or a part of one, is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: Option<String>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self {
            code,
            message: Some(message.to_string()),
        }
    }

    pub fn unknown_topic() -> Self {
        Self::new(
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
            "The topic does not exist.",
        )
    }

    pub fn controller_timed_out() -> Self {
        Self::new(
            ErrorCode::REQUEST_TIMED_OUT,
            "The controller did not answer. It needs a majority of the voters.",
        )
    }

    /// The error code and message that Kafka's responses carry for an outcome.
    pub fn fields<T>(outcome: Result<T, Self>) -> (ErrorCode, Option<String>) {
        outcome.map_or_else(
            |error| (error.code, error.message),
            |_| (ErrorCode::NONE, None),
        )
    }
}

impl From<ErrorCode> for ApiError {
    fn from(code: ErrorCode) -> Self {
        Self {
            code,
            message: None,
        }
    }
}

/// The message, or the code's name if there is none.
impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.message {
            Some(message) => message.fmt(formatter),
            None => self.code.fmt(formatter),
        }
    }
}
