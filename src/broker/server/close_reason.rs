//! Why a connection ends. A reason's text goes to the log, and its label to
//! `ringlane_dropped_connections_total`.

use std::io;

use ringlane_protocol::{ApiError, ApiKey, ErrorCode};

#[derive(Debug, thiserror::Error)]
pub(super) enum CloseReason {
    #[error("the client closed it")]
    ClosedByClient,
    #[error("{0}")]
    Malformed(String),
    /// The request's API or version is not served.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    RequestTooLarge(String),
    #[error("{0}")]
    TooManyConnections(String),
    /// The client stopped sending or reading while it held memory that others waited for.
    #[error("{0}")]
    Stalled(String),
    #[error("it was silent for connections.max.idle.ms")]
    Idle,
    #[error("{0}")]
    Tls(io::Error),
    #[error("it did not finish TLS and SASL within connection.setup.timeout.ms")]
    SetupTimedOut,
    #[error("it sent {0} before it had logged in with SASL")]
    NotAuthenticated(ApiKey),
    #[error("its login failed")]
    AuthenticationFailed,
    #[error("it did not log in again before its token expired or connections.max.reauth.ms passed")]
    SessionExpired,
    #[error("its user has been deleted, or has another password")]
    LoginRevoked,
    #[error("no rule of ssl.principal.mapping.rules gives a name for {0:?}")]
    UnmappedSubject(String),
    #[error("the outcome of its change could not be audited: {0}")]
    Unaudited(ApiError),
    #[error("this node is fenced, and its request is stuck")]
    NodeFenced,
    #[error("this node is cut off from the others")]
    NodeCutOff,
    #[error("a produce with acks=0 failed with {0}")]
    ProduceFailed(ErrorCode),
}

impl CloseReason {
    /// The metric's `reason` label. `None` if it was not the broker that closed the connection.
    pub fn label(&self) -> Option<&'static str> {
        Some(match self {
            Self::ClosedByClient => return None,
            Self::Malformed(_) => "malformed",
            Self::Unsupported(_) => "unsupported",
            Self::RequestTooLarge(_) => "too_large",
            Self::TooManyConnections(_) => "too_many",
            Self::Stalled(_) => "stalled",
            Self::Idle => "idle",
            Self::Tls(_) => "tls",
            Self::SetupTimedOut
            | Self::NotAuthenticated(_)
            | Self::AuthenticationFailed
            | Self::UnmappedSubject(_) => "login",
            Self::LoginRevoked => "revoked",
            Self::Unaudited(_) => "unaudited",
            Self::SessionExpired => "expired",
            Self::NodeFenced => "fenced",
            Self::NodeCutOff => "cut_off",
            Self::ProduceFailed(_) => "refused",
        })
    }
}

impl From<io::Error> for CloseReason {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // A `Channel` reports every TLS failure with this kind.
            io::ErrorKind::InvalidData => Self::Tls(error),
            io::ErrorKind::OutOfMemory => Self::TooManyConnections(error.to_string()),
            _ => Self::ClosedByClient,
        }
    }
}
