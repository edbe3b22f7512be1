//! Both ends of SCRAM (RFC 5802) as Kafka speaks it: no channel binding, and no SASLprep.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::prelude::*;
use ring::{digest, hmac, pbkdf2};
pub use ringlane_schema::cluster::CredentialT as Credential;
use subtle::ConstantTimeEq;

use super::random_text;
use crate::config::Mechanism;

/// The iteration counts that Kafka accepts.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

/// `as i8` gives its code in Kafka's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    Sha256 = 1,
    Sha512 = 2,
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as i8 == code)
    }

    pub fn of(mechanism: Mechanism) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|hash| hash.mechanism() == mechanism)
    }

    pub fn mechanism(self) -> Mechanism {
        match self {
            Self::Sha256 => Mechanism::ScramSha256,
            Self::Sha512 => Mechanism::ScramSha512,
        }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    pub fn output_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    pub(super) fn sign(self, key: &[u8], message: &str) -> Vec<u8> {
        let key = hmac::Key::new(self.algorithms().0, key);
        hmac::sign(&key, message.as_bytes()).as_ref().into()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
            .as_ref()
            .into()
    }

    /// Takes milliseconds, on purpose.
    pub fn salt_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let mut salted = vec![0; self.output_bytes()];
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(self.algorithms().1, iterations, salt, password, &mut salted);
        salted
    }

    /// The credential that a broker stores. It is not enough to authenticate with.
    pub fn credential(self, salted_password: &[u8], salt: &[u8], iterations: u32) -> Credential {
        Credential {
            mechanism: self as i8,
            iterations,
            salt: salt.into(),
            stored_key: self.digest(&self.sign(salted_password, "Client Key")),
            server_key: self.sign(salted_password, "Server Key"),
        }
    }

    pub fn credential_for(self, password: &str) -> Credential {
        let (salt, iterations) = (random_text().into_bytes(), *ITERATIONS.start());
        let salted = self.salt_password(password.as_bytes(), &salt, iterations);
        self.credential(&salted, &salt, iterations)
    }
}

/// As slow as [`Hash::salt_password`].
pub(super) fn is_password_of(stored: &Credential, password: &[u8]) -> bool {
    Hash::from_code(stored.mechanism).is_some_and(|hash| {
        let salted = hash.salt_password(password, &stored.salt, stored.iterations);
        let derived = hash.credential(&salted, &stored.salt, stored.iterations);
        derived.stored_key.ct_eq(&stored.stored_key).into()
    })
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(a, b)| a ^ b).collect()
}

/// The values of a message's first attributes, which must have these names.
fn attributes<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let values = message
        .split(',')
        .zip(names)
        .map(|(part, name)| part.strip_prefix(name));
    values.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Whether a client's first message says that its name and password are a delegation token's
/// (KIP-48).
pub fn uses_delegation_token(first: &str) -> bool {
    (first.split(',')).any(|extension| extension.eq_ignore_ascii_case("tokenauth=true"))
}

/// The server's state between its challenge and the client's proof.
pub struct Challenge {
    pub user: String,
    hash: Hash,
    credential: Credential,
    nonce: String,
    transcript: String,
}

impl Challenge {
    /// Returns the server-first message for a client-first message. `None` if that is malformed, or
    /// its authorization id names another user.
    pub fn new(
        hash: Hash,
        first: &str,
        own_nonce: &str,
        look_up: impl FnOnce(&str) -> Credential,
    ) -> Option<(Self, String)> {
        let unbound = first.strip_prefix("n,").or(first.strip_prefix("y,"))?;
        let (authorization_id, bare) = unbound.split_once(',')?;
        let [name, nonce] = attributes(bare, ["n=", "r="])?;
        if !authorization_id.is_empty() && authorization_id.strip_prefix("a=") != Some(name) {
            return None;
        }
        let user = name.replace("=2C", ",").replace("=3D", "=");
        let (credential, nonce) = (look_up(&user), format!("{nonce}{own_nonce}"));
        let salt = BASE64_STANDARD.encode(&credential.salt);
        let reply = format!("r={nonce},s={salt},i={}", credential.iterations);
        let transcript = format!("{bare},{reply}");
        Some((
            Self {
                user,
                hash,
                credential,
                nonce,
                transcript,
            },
            reply,
        ))
    }

    /// Of the credential that the client is asked to prove.
    pub fn stored_key(&self) -> &[u8] {
        &self.credential.stored_key
    }

    /// Returns the server-final message, if the client-final message proves the password.
    pub fn verify(&self, last: &str) -> Option<String> {
        let (unproved, proof) = last.rsplit_once(",p=")?;
        let [_, nonce] = attributes(unproved, ["c=", "r="])?;
        let (hash, transcript) = (self.hash, format!("{},{unproved}", self.transcript));
        let Credential {
            stored_key,
            server_key,
            ..
        } = &self.credential;
        let proof = BASE64_STANDARD.decode(proof).ok()?;
        let client_key = xor(&proof, &hash.sign(stored_key, &transcript));
        // Old versions of librdkafka put their own nonce before the whole one.
        let is_proved =
            nonce.ends_with(&self.nonce) && hash.digest(&client_key).ct_eq(stored_key).into();
        is_proved.then(|| {
            format!(
                "v={}",
                BASE64_STANDARD.encode(hash.sign(server_key, &transcript))
            )
        })
    }
}

/// The client's state between its first message and the server's challenge.
pub struct ScramClient {
    hash: Hash,
    nonce: String,
    bare: String,
}

impl ScramClient {
    /// Also returns the client-first message.
    pub fn new(hash: Hash, user: &str, nonce: String) -> (Self, String) {
        let bare = format!(
            "n={},r={nonce}",
            user.replace('=', "=3D").replace(',', "=2C")
        );
        let first = format!("n,,{bare}");
        (Self { hash, nonce, bare }, first)
    }

    /// Returns the client-final message, and the server-final message to expect from a broker that
    /// has the credential. `None` if the challenge is malformed, or its iteration count is outside
    /// [`ITERATIONS`].
    pub fn prove(&self, challenge: &str, password: &str) -> Option<(String, String)> {
        let [nonce, salt, iterations] = attributes(challenge, ["r=", "s=", "i="])?;
        let (salt, iterations) = (BASE64_STANDARD.decode(salt).ok()?, iterations.parse().ok()?);
        if !nonce.starts_with(&self.nonce) || !ITERATIONS.contains(&iterations) {
            return None;
        }
        let (hash, unproved) = (self.hash, format!("c=biws,r={nonce}"));
        let transcript = format!("{},{challenge},{unproved}", self.bare);
        let salted = hash.salt_password(password.as_bytes(), &salt, iterations);
        let keys = hash.credential(&salted, &salt, iterations);
        let proof = xor(
            &hash.sign(&salted, "Client Key"),
            &hash.sign(&keys.stored_key, &transcript),
        );
        let signature = hash.sign(&keys.server_key, &transcript);
        Some((
            format!("{unproved},p={}", BASE64_STANDARD.encode(proof)),
            format!("v={}", BASE64_STANDARD.encode(signature)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_give_the_example_of_rfc_7677() {
        let (hash, salt) = (
            Hash::Sha256,
            BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap(),
        );
        let credential = hash.credential(&hash.salt_password(b"pencil", &salt, 4096), &salt, 4096);
        let (client, first) = ScramClient::new(hash, "user", "rOprNGfwEbeRWgbNEkqO".into());
        let (challenge, reply) =
            Challenge::new(hash, &first, "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0", |_| {
                credential
            })
            .unwrap();
        let (last, expected) = client.prove(&reply, "pencil").unwrap();
        assert!(last.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(challenge.verify(&last), Some(expected));
        assert_eq!(
            challenge.verify(&client.prove(&reply, "pen").unwrap().0),
            None
        );
    }

    #[test]
    fn a_proof_is_good_only_whole_and_for_its_own_challenge() {
        let (hash, user) = (Hash::Sha512, "a=2C,b");
        let credential = hash.credential_for("secret");
        let (client, first) = ScramClient::new(hash, user, "one".into());
        let challenge =
            |nonce| Challenge::new(hash, &first, nonce, |_| credential.clone()).unwrap();
        let (own, reply) = challenge("two");
        assert_eq!(own.user, user);
        let (last, _) = client.prove(&reply, "secret").unwrap();
        assert!(own.verify(&last).is_some());
        assert_eq!(challenge("three").0.verify(&last), None);
        assert!((0..last.len()).all(|end| own.verify(&last[..end]).is_none()));
    }

    #[test]
    fn a_first_message_that_binds_a_channel_or_acts_as_another_is_refused() {
        let accepts =
            |first| Challenge::new(Hash::Sha256, first, "", |_| Credential::default()).is_some();
        assert!(accepts("n,a=ann,n=ann,r=x,other=1"));
        for first in [
            "",
            "n,,",
            "n,,n=ann",
            "p=tls-unique,,n=ann,r=x",
            "n,a=bob,n=ann,r=x",
            "n,,m=x,n=ann,r=x",
        ] {
            assert!(!accepts(first), "{first}");
        }
    }
}
