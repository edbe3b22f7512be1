//! SASL/PLAIN (RFC 4616): one token with a password, which is checked against the user's latest
//! SCRAM credential.

use super::{Credentials, Failure, FailureCause, Step};

pub(super) async fn step(token: &[u8], credentials: Credentials<'_>) -> Result<Step, Failure> {
    let (user, password) = parse(token).ok_or(FailureCause::Malformed)?;
    let users = credentials.shard.image().users.clone();
    match credentials
        .verifiers
        .hasher
        .check(&users, user, password.as_bytes())
        .await
    {
        Some(stored_key) => Ok(Step::Password {
            user: user.into(),
            stored_key,
            reply: Vec::new(),
        }),
        None => Err(Failure::of_user(user, FailureCause::InvalidCredentials)),
    }
}

/// Returns the user and the password. An authorization id must name the same user.
fn parse(token: &[u8]) -> Option<(&str, &str)> {
    let (authorization_id, rest) = str::from_utf8(token).ok()?.split_once('\0')?;
    let (user, password) = rest.split_once('\0')?;
    let is_own_identity = authorization_id.is_empty() || authorization_id == user;
    (is_own_identity && !password.is_empty()).then_some((user, password))
}
