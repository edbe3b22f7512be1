//! Checks passwords off the shards.

use std::io;

use super::scram::{Hash, is_password_of};
use super::{Users, Workers};

/// About a thousand checks a second, and all the processor time that a flood of logins can take.
const THREADS: usize = 2;

#[derive(Clone)]
pub struct Hasher(Workers);

impl Hasher {
    /// As [`Workers::start`].
    pub fn start() -> io::Result<Self> {
        Workers::start("passwords", THREADS).map(Self)
    }

    /// The stored key of the credential that the password matches. It takes as long for an unknown user as for a real
    /// one.
    pub async fn check(&self, users: &Users, user: &str, password: &[u8]) -> Option<Vec<u8>> {
        let (credential, password) = (users.credential(user, &Hash::ALL), password.to_vec());
        let check = move || is_password_of(&credential, &password).then_some(credential.stored_key);
        self.0.run(check).await?
    }
}
