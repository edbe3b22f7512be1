//! SASL/OAUTHBEARER (KIP-255): one message with a signed JWT.

use ringlane_common::security::oauth::{FirstMessage, MAX_TOKEN_BYTES, TokenError};

use super::{Credentials, Failure, FailureCause, Step};

pub(super) async fn step(
    message: &[u8],
    Credentials { shard, verifiers }: Credentials<'_>,
) -> Result<Step, Failure> {
    let refusal = |(error, user): (TokenError, String)| Failure {
        user,
        cause: FailureCause::Token(error),
    };
    let verifier = verifiers
        .tokens
        .as_ref()
        .ok_or(FailureCause::MechanismNotEnabled)?;
    let FirstMessage {
        authorization_id,
        token,
    } = FirstMessage::parse(message).ok_or(FailureCause::Malformed)?;
    let image = shard.image();
    let reserved =
        (!image.settings.sasl_oauthbearer_allow_scram_user_names).then(|| image.users.clone());
    drop(image);
    let memory = shard
        .pools
        .connections
        .overdraw(token.len().min(MAX_TOKEN_BYTES));
    let identity = (verifier
        .verify(token, shard.time().ms.0, reserved.as_ref(), Some(memory))
        .await)
        .map_err(refusal)?;
    match authorization_id.is_none_or(|it| it == identity.user) {
        true => Ok(Step::Token(identity)),
        false => Err(refusal((TokenError::OtherAuthorizationId, identity.user))),
    }
}
