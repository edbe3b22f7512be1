//! Users and their SCRAM credentials (KIP-554). An unknown user gets a decoy credential that no
//! password matches, so that authentication does not reveal which users exist.

use std::sync::Arc;

use imbl::OrdMap;
pub use ringlane_schema::cluster::UserT as User;
use uuid::Uuid;

use super::ANONYMOUS;
use super::scram::{Credential, Hash, ITERATIONS};
use super::secret::as_text;

const MAX_NAME_BYTES: usize = 512;
/// A decoy copies the iteration count and the salt's form from one of this many users.
const MAX_TEMPLATES: usize = 256;

pub fn check_user_name(name: &str) -> Result<(), String> {
    match name {
        ANONYMOUS | "*" => Err(format!(
            "The user name {name} has a meaning of its own in ACLs."
        )),
        _ if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(()),
        _ => Err(format!("A user name has 1 to {MAX_NAME_BYTES} bytes.")),
    }
}

/// The user's credential of these hashes that was written last.
fn latest_credential<'a>(user: &'a User, hashes: &[Hash]) -> Option<&'a Credential> {
    let is_wanted = |it: &&Credential| hashes.iter().any(|&hash| it.mechanism == hash as i8);
    user.credentials.iter().rfind(is_wanted)
}

/// An estimate of the user's memory.
fn bytes_of(user: &User) -> usize {
    let of_one = |it: &Credential| 384 + it.salt.len() + 2 * user.name.len();
    user.credentials.iter().map(of_one).sum()
}

#[derive(Clone, Debug, Default)]
pub struct Users {
    by_name: OrdMap<String, Arc<User>>,
    held_bytes: usize,
    /// Secret, and the same on every node, so that a made-up salt is as constant as a real one.
    pub decoy_key: Uuid,
}

impl Users {
    /// A user without credentials is removed.
    pub fn apply(&mut self, user: User) {
        self.held_bytes += bytes_of(&user);
        let before = match user.credentials.is_empty() {
            true => self.by_name.remove(&user.name),
            false => self.by_name.insert(user.name.clone(), Arc::new(user)),
        };
        self.held_bytes -= before.map_or(0, |user| bytes_of(&user));
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether it is a copy of `other` that has not changed since.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.by_name.ptr_eq(&other.by_name)
    }

    /// Whether the user still has the credential with this stored key.
    pub fn has_credential(&self, name: &str, stored_key: &[u8]) -> bool {
        self.get(name).is_some_and(|user| {
            user.credentials
                .iter()
                .any(|it| it.stored_key == stored_key)
        })
    }

    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name).map(|user| &**user)
    }

    /// In order of name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &User> {
        self.by_name.values().map(|user| &**user)
    }

    /// The user's latest credential for one of these hashes, or else a decoy. Test:
    /// `an_unknown_users_salt_looks_real_and_outlasts_a_restart`.
    pub fn credential(&self, name: &str, hashes: &[Hash]) -> Credential {
        // The decoy is built for real users too, so that the time taken reveals nothing.
        let templates: Vec<_> = self
            .iter()
            .take(MAX_TEMPLATES)
            .filter_map(|it| latest_credential(it, hashes))
            .collect();
        let choice = Hash::Sha256.sign(self.decoy_key.as_bytes(), name)[0];
        let mut decoy = templates
            .get(usize::from(choice) % templates.len().max(1))
            .map(|&template| template.clone())
            .unwrap_or_else(|| Credential {
                mechanism: hashes[0] as i8,
                iterations: *ITERATIONS.start(),
                salt: vec![0; 26],
                ..Credential::default()
            });
        let noise = Hash::Sha512.sign(
            self.decoy_key.as_bytes(),
            &format!("{} {name}", decoy.mechanism),
        );
        decoy.salt = match decoy.salt.is_ascii() {
            true => as_text(&noise).bytes().take(decoy.salt.len()).collect(),
            false => noise.into_iter().take(decoy.salt.len()).collect(),
        };
        // No password is known to hash to zeros.
        decoy.stored_key.fill(0);
        self.get(name)
            .and_then(|it| latest_credential(it, hashes))
            .cloned()
            .unwrap_or(decoy)
    }
}
