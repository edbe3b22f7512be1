//! The broker's side of each SASL mechanism, behind one interface: [`SaslServer::step`].
//!
//! A mechanism sees only tokens and credentials. [`super::authenticator`] owns the connection's
//! state, the limit on a token's size, re-authentication, and the logging and delay of failures.
//!
//! To add a mechanism, add it to [`Mechanism`], and give it a module and a [`SaslServer`] variant.

mod oauthbearer;
mod plain;
mod scram;

use ringlane_common::config::Mechanism;
use ringlane_common::security::Hasher;
use ringlane_common::security::oauth::{Identity, TokenError, TokenVerifier};
use ringlane_common::security::scram::Hash;
use scram::ScramServer;

use crate::shard::ShardContext;

/// One authentication in progress.
pub(super) enum SaslServer {
    Plain,
    Scram(ScramServer),
    OAuthBearer,
}

impl SaslServer {
    pub fn new(mechanism: Mechanism) -> Self {
        match mechanism {
            Mechanism::Plain => Self::Plain,
            Mechanism::OAuthBearer => Self::OAuthBearer,
            Mechanism::ScramSha256 => Self::Scram(ScramServer::new(Hash::Sha256)),
            Mechanism::ScramSha512 => Self::Scram(ScramServer::new(Hash::Sha512)),
        }
    }

    /// Evaluates the client's next token. Only a [`Step::Challenge`] is followed by another step.
    pub async fn step(
        &mut self,
        token: &[u8],
        credentials: Credentials<'_>,
    ) -> Result<Step, Failure> {
        match self {
            Self::Plain => plain::step(token, credentials).await,
            Self::OAuthBearer => oauthbearer::step(token, credentials).await,
            Self::Scram(server) => server.step(token, credentials),
        }
    }
}

/// The threads that check passwords and tokens.
#[derive(Clone)]
pub struct Verifiers {
    pub hasher: Hasher,
    /// Present if OAUTHBEARER is enabled.
    pub tokens: Option<TokenVerifier>,
}

/// What mechanisms check a client against.
pub(super) struct Credentials<'a> {
    pub shard: &'a ShardContext,
    pub verifiers: &'a Verifiers,
}

pub(super) enum Step {
    /// The client must answer this with another token.
    Challenge(Vec<u8>),
    /// `reply` is the broker's last message.
    Password {
        user: String,
        stored_key: Vec<u8>,
        reply: Vec<u8>,
    },
    Token(Identity),
}

/// For the log only: a client is never told why its authentication failed.
pub(super) struct Failure {
    /// Empty if the client has not named one.
    pub user: String,
    pub cause: FailureCause,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum FailureCause {
    #[error("it is not in sasl.enabled.mechanisms")]
    MechanismNotEnabled,
    #[error("the message is malformed")]
    Malformed,
    #[error("the user or the password is wrong")]
    InvalidCredentials,
    #[error("delegation tokens are not supported")]
    DelegationToken,
    /// A re-authentication named another user or mechanism than the first authentication.
    #[error("a connection keeps its user and its mechanism")]
    IdentityChanged,
    #[error(transparent)]
    Token(TokenError),
}

impl Failure {
    pub fn of_user(user: &str, cause: FailureCause) -> Self {
        Self {
            user: user.into(),
            cause,
        }
    }
}

impl From<FailureCause> for Failure {
    fn from(cause: FailureCause) -> Self {
        Self::of_user("", cause)
    }
}
