//! What a SASL login has proved, and for how long that holds.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_common::config::Mechanism;
use ringlane_common::security::Users;
use ringlane_metadata::Image;
use ringlane_runtime::Charge;

use super::Server;

/// Clients keep the lifetime in timers of their own, which a token that never expires could overflow.
pub(super) const MAX_TOKEN_SESSION: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) enum Proof {
    /// The stored key of the credential.
    Password(Vec<u8>),
    /// It holds the charge for the token's groups.
    Token { _memory: Charge },
}

pub(super) struct Session {
    pub mechanism: Mechanism,
    pub proof: Proof,
    /// Zero if it has no end.
    pub lifetime: Duration,
    pub expiry: Option<Instant>,
    /// The users with which the proof last held.
    pub checked: Option<Users>,
}

impl Session {
    /// False once the password has changed or the user is deleted, or if a SCRAM user has taken a token's name.
    pub fn holds(&mut self, user: &str, image: &Image) -> bool {
        if self
            .checked
            .as_ref()
            .is_some_and(|it| it.is_copy_of(&image.users))
        {
            return true;
        }
        let holds = match &self.proof {
            Proof::Password(stored_key) => image.users.has_credential(user, stored_key),
            Proof::Token { .. } => {
                image.settings.sasl_oauthbearer_allow_scram_user_names
                    || image.users.get(user).is_none()
            }
        };
        self.checked = holds.then(|| image.users.clone());
        holds
    }
}

/// Tells the shard's connections each time that a user has changed.
pub(super) async fn watch_users(server: Rc<Server>) {
    let shard = &server.shard;
    loop {
        let known = shard.image_ref().users.clone();
        shard
            .image_changed()
            .until(|| !shard.image_ref().users.is_copy_of(&known))
            .await;
        server.users_changed.notify();
    }
}
