//! The client's side of SASL: PLAIN (KIP-43), SCRAM (KIP-84) and OAUTHBEARER (KIP-255).

use std::fmt;

use bytes::Bytes;

use super::oauth::{ACKNOWLEDGEMENT, TokenSource};
use super::random_text;
use super::scram::{Hash, ScramClient};
use crate::config::Mechanism;

#[derive(Clone)]
pub enum Login {
    Password {
        mechanism: Mechanism,
        user: String,
        password: String,
    },
    Token(TokenSource),
}

/// Why a login failed, other than by the broker's refusal.
#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error("the broker did not prove that it knows the password")]
    UnprovenBroker,
    #[error("the broker refused the token")]
    RefusedToken,
    #[error("there is no token: {0}")]
    NoToken(String),
}

impl Login {
    pub fn mechanism(&self) -> Mechanism {
        match self {
            Self::Password { mechanism, .. } => *mechanism,
            Self::Token(_) => Mechanism::OAuthBearer,
        }
    }

    /// `send` sends one message and returns the broker's answer. The outer error is its own.
    pub async fn exchange<E>(
        &self,
        mut send: impl AsyncFnMut(String) -> Result<Bytes, E>,
    ) -> Result<Result<(), LoginError>, E> {
        let (user, password) = match self {
            Self::Password { user, password, .. } => (user, password),
            Self::Token(source) => return present_token(source, send).await,
        };
        let Some(hash) = Hash::of(self.mechanism()) else {
            return send(format!("\0{user}\0{password}")).await.map(|_| Ok(()));
        };
        let (claim, first) = ScramClient::new(hash, user, random_text());
        let is_proven = match claim.prove(&String::from_utf8_lossy(&send(first).await?), password) {
            Some((proof, expected)) => send(proof).await? == expected,
            None => false,
        };
        Ok(is_proven.then_some(()).ok_or(LoginError::UnprovenBroker))
    }
}

async fn present_token<E>(
    source: &TokenSource,
    mut send: impl AsyncFnMut(String) -> Result<Bytes, E>,
) -> Result<Result<(), LoginError>, E> {
    let message = match source.first_message().await {
        Ok(message) => message,
        Err(problem) => return Ok(Err(LoginError::NoToken(problem))),
    };
    if send(message).await?.is_empty() {
        return Ok(Ok(()));
    }
    send(ACKNOWLEDGEMENT.into()).await?;
    Ok(Err(LoginError::RefusedToken))
}

/// Follows "log in", and shows no secret.
impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Password { user, .. } => write!(f, "as {user:?}"),
            Self::Token(source) => match &source.options().client_id {
                Some(id) => write!(f, "as OAuth client {id:?}"),
                None => write!(f, "with the token at {}", source.options().url),
            },
        }
    }
}
