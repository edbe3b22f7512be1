//! Lets `jsonwebtoken` check signatures with ring, as TLS does. It has no such back end of its own.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::signature::{Error, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature::{self as ring_signature, RsaPublicKeyComponents, UnparsedPublicKey};

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::UnsupportedAlgorithm.into()),
    verifier_factory: |&algorithm, key| Ok(Box::new(RingVerifier(algorithm, key.clone()))),
    key_utils: KeyUtils::new_unimplemented(),
};

/// Must precede the first check.
pub(super) fn install() {
    // It fails only if it has been done before.
    let _ = PROVIDER.install_default();
}

struct RingVerifier(Algorithm, DecodingKey);

impl JwtVerifier for RingVerifier {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl Verifier<Vec<u8>> for RingVerifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), Error> {
        use Algorithm::*;
        let outcome = match self.1.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                let parameters = match self.0 {
                    RS256 => &ring_signature::RSA_PKCS1_2048_8192_SHA256,
                    RS384 => &ring_signature::RSA_PKCS1_2048_8192_SHA384,
                    RS512 => &ring_signature::RSA_PKCS1_2048_8192_SHA512,
                    PS256 => &ring_signature::RSA_PSS_2048_8192_SHA256,
                    PS384 => &ring_signature::RSA_PSS_2048_8192_SHA384,
                    PS512 => &ring_signature::RSA_PSS_2048_8192_SHA512,
                    _ => return Err(Error::new()),
                };
                // Some providers publish Java's signed form of the modulus, which ring refuses.
                let n = n.strip_prefix(&[0]).unwrap_or(n);
                RsaPublicKeyComponents { n, e }.verify(parameters, message, signature)
            }
            DecodingKeyKind::SecretOrDer(point) => {
                let algorithm: &'static dyn ring_signature::VerificationAlgorithm = match self.0 {
                    ES256 => &ring_signature::ECDSA_P256_SHA256_FIXED,
                    ES384 => &ring_signature::ECDSA_P384_SHA384_FIXED,
                    EdDSA => &ring_signature::ED25519,
                    _ => return Err(Error::new()),
                };
                UnparsedPublicKey::new(algorithm, point).verify(message, signature)
            }
        };
        outcome.map_err(|_| Error::new())
    }
}
