//! A provider's public keys (RFC 7517), and the check of a token's signature against them.

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::claims::{Claims, TokenError};
use super::{MAX_TOKEN_BYTES, signatures};

const MAX_KEYS: usize = 1000;
/// A token that names no key is checked against this many.
const MAX_CANDIDATES: usize = 8;

struct Key {
    id: Option<String>,
    /// The one algorithm that the provider allows for it, if it names one.
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

pub(super) struct KeySet(Vec<Key>);

impl Key {
    /// `None` for a key that cannot check a signature, or that is a shared secret.
    fn parse(description: Value) -> Option<Self> {
        let algorithm = description
            .get("alg")
            .map(Algorithm::deserialize)
            .transpose()
            .ok()?;
        let jwk = Jwk::deserialize(description).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let is_for_signing = matches!(
            jwk.common.public_key_use,
            None | Some(PublicKeyUse::Signature)
        );
        (is_for_signing && key.family() != AlgorithmFamily::Hmac).then_some(Self {
            id: jwk.common.key_id,
            algorithm,
            key,
        })
    }
}

impl KeySet {
    pub fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        signatures::install();
        // The parser's message could quote the file, which may be a secret that was named by mistake.
        let Document { keys } = serde_json::from_str(json).map_err(|it| {
            format!(
                "it is not a JWKS, which is JSON like {{\"keys\": [...]}}: see line {}, column {}",
                it.line(),
                it.column()
            )
        })?;
        match keys.len() {
            ..=MAX_KEYS => Ok(Self(keys.into_iter().filter_map(Key::parse).collect())),
            _ => Err(format!("it has more than {MAX_KEYS} keys")),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// The claims of a token that one of the keys has signed.
pub(super) fn signed_claims(token: &str, keys: Option<&KeySet>) -> Result<Claims, TokenError> {
    if token.len() > MAX_TOKEN_BYTES {
        return Err(TokenError::TooLarge);
    } else if token.ends_with('.') {
        return Err(TokenError::Unsigned);
    }
    let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Malformed)?;
    if header.alg.family() == AlgorithmFamily::Hmac {
        return Err(TokenError::Symmetric);
    }
    // `Expectations` checks the claims, by the cluster's clock.
    let mut validation = Validation::new(header.alg);
    (validation.validate_exp, validation.validate_aud) = (false, false);
    validation.required_spec_claims.clear();
    let fits = |it: &&Key| {
        (header.kid.is_none() || it.id.is_none() || it.id == header.kid)
            && it.key.family() == header.alg.family()
            && it.algorithm.is_none_or(|only| only == header.alg)
    };
    let mut error = TokenError::UnknownKey;
    for Key { key, .. } in keys
        .ok_or(TokenError::NoKeys)?
        .0
        .iter()
        .filter(fits)
        .take(MAX_CANDIDATES)
    {
        match jsonwebtoken::decode(token, key, &validation) {
            Ok(decoded) => return Ok(decoded.claims),
            Err(cause) if matches!(cause.kind(), ErrorKind::InvalidSignature) => {
                error = TokenError::WrongSignature
            }
            Err(_) => return Err(TokenError::Malformed),
        }
    }
    Err(error)
}
