//! Why a call to a cluster failed, and whether trying again can help.

use std::io;
use std::time::Duration;

use ringlane_common::security::LoginError;
use ringlane_protocol::batch::BatchError;
use ringlane_protocol::{ApiKey, ErrorCode};

use super::TopicPartition;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    #[error("lost the connection to {address}: {cause}")]
    Disconnected { address: String, cause: io::Error },
    #[error("{address} did not answer within {}", humantime::format_duration(*.waited))]
    TimedOut { address: String, waited: Duration },
    #[error("{address} does not answer in the plain Kafka protocol: {cause}")]
    Protocol { address: String, cause: String },
    #[error("TLS with {address} failed: {cause}")]
    Tls { address: String, cause: String },
    #[error("{subject}: {cause}")]
    Login { subject: String, cause: LoginError },
    #[error("{address} supports no version of {api} that this program can use")]
    Unsupported { address: String, api: ApiKey },
    #[error("controller_mutation_rate is used up for {} s, which is longer than the timeout", .0.as_secs())]
    Throttled(Duration),
    #[error("broker {0} is not in the cluster")]
    UnknownBroker(i32),
    #[error("{subject}: {} ({code})", .message.as_deref().unwrap_or(explain(*.code)))]
    Api {
        subject: String,
        code: ErrorCode,
        message: Option<String>,
    },
    #[error("the broker's answer leaves out {0}")]
    MissingResult(String),
    #[error("topic {0:?} does not exist")]
    NoSuchTopic(String),
    #[error("topic {topic:?} has no partition {partition}: it has {count}, numbered from 0")]
    NoSuchPartition {
        topic: String,
        partition: i32,
        count: usize,
    },
    #[error("topic {0:?} was deleted and created again meanwhile")]
    TopicReplaced(String),
    #[error("offset {offset} is past the end of {partition}, which is at {end}")]
    PastEnd {
        partition: TopicPartition,
        offset: i64,
        end: i64,
    },
    #[error("group {0:?} does not exist")]
    NoSuchGroup(String),
    #[error("{subject}: {cause}")]
    BadRecords { subject: String, cause: BatchError },
}

impl Error {
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Api { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Connect { .. }
            | Self::Disconnected { .. }
            | Self::TimedOut { .. }
            | Self::UnknownBroker(_) => true,
            Self::Api { code, .. } => code.is_retriable(),
            _ => false,
        }
    }
}

/// Turns a response's error code into an error about `subject`.
pub(super) fn check(
    code: ErrorCode,
    message: Option<&str>,
    subject: impl FnOnce() -> String,
) -> Result<()> {
    if code.is_ok() {
        return Ok(());
    }
    let message = message.map(|text| text.trim_end_matches(['.', ' ']));
    Err(Error::Api {
        subject: subject(),
        code,
        message: message.filter(|text| !text.is_empty()).map(str::to_owned),
    })
}

/// The result for `subject`, in a response to a request that named nothing else.
pub(super) fn only<T>(results: Vec<T>, subject: impl FnOnce() -> String) -> Result<T> {
    results
        .into_iter()
        .next()
        .ok_or_else(|| Error::MissingResult(subject()))
}

/// Words for the codes that people meet and that come without a message.
fn explain(code: ErrorCode) -> &'static str {
    match code {
        ErrorCode::OFFSET_OUT_OF_RANGE => "the offset is outside the log",
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION | ErrorCode::UNKNOWN_TOPIC_ID => "it does not exist",
        ErrorCode::LEADER_NOT_AVAILABLE => "it has no leader",
        ErrorCode::MESSAGE_TOO_LARGE => "a record is larger than the topic's max.message.bytes",
        ErrorCode::INVALID_TOPIC_EXCEPTION => "the name is not valid, or the topic is internal",
        ErrorCode::TOPIC_AUTHORIZATION_FAILED
        | ErrorCode::GROUP_AUTHORIZATION_FAILED
        | ErrorCode::CLUSTER_AUTHORIZATION_FAILED => "no ACL allows this",
        ErrorCode::NON_EMPTY_GROUP => "it still has members",
        ErrorCode::POLICY_VIOLATION => "the topic's cleanup.policy forbids this",
        _ => "the broker refused",
    }
}
