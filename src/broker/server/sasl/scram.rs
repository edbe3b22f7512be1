//! SASL/SCRAM (KIP-84): the client's first message gets a challenge, and its final message proves
//! the password. An unknown user is challenged like a real one, and fails only at the proof.

use ringlane_common::security::random_text;
use ringlane_common::security::scram::{Challenge, Hash, uses_delegation_token};

use super::{Credentials, Failure, FailureCause, Step};

pub struct ScramServer {
    hash: Hash,
    /// `None` until the client's first message.
    challenge: Option<Box<Challenge>>,
}

impl ScramServer {
    pub(super) fn new(hash: Hash) -> Self {
        Self {
            hash,
            challenge: None,
        }
    }

    pub(super) fn step(&mut self, token: &[u8], credentials: Credentials) -> Result<Step, Failure> {
        let message = str::from_utf8(token).map_err(|_| FailureCause::Malformed)?;
        match self.challenge.take() {
            None => self.on_client_first(message, credentials),
            Some(challenge) => on_client_final(message, *challenge),
        }
    }

    fn on_client_first(
        &mut self,
        message: &str,
        credentials: Credentials,
    ) -> Result<Step, Failure> {
        if uses_delegation_token(message) {
            return Err(FailureCause::DelegationToken.into());
        }
        let look_up = |user: &str| {
            credentials
                .shard
                .image()
                .users
                .credential(user, &[self.hash])
        };
        let (challenge, server_first) = Challenge::new(self.hash, message, &random_text(), look_up)
            .ok_or(FailureCause::Malformed)?;
        self.challenge = Some(challenge.into());
        Ok(Step::Challenge(server_first.into()))
    }
}

fn on_client_final(message: &str, challenge: Challenge) -> Result<Step, Failure> {
    match challenge.verify(message) {
        Some(server_final) => Ok(Step::Password {
            stored_key: challenge.stored_key().into(),
            user: challenge.user,
            reply: server_final.into(),
        }),
        None => Err(Failure::of_user(
            &challenge.user,
            FailureCause::InvalidCredentials,
        )),
    }
}
