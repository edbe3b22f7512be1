//! OAuth with signed JWTs (KIP-255, KIP-768): a broker's [`TokenVerifier`], and a client's [`TokenSource`].
//!
//! Only settings choose an address to fetch from, never a token. No error holds a token or a secret.

mod claims;

mod keys;
mod message;
mod options;
mod provider;
mod signatures;
mod source;
mod verifier;

pub use claims::{Identity, TokenError};
pub use message::{ACKNOWLEDGEMENT, FirstMessage, INVALID_TOKEN};
pub use options::OAuthOptions;
pub use source::{TokenOptions, TokenSource};
pub use verifier::{KeyKeeper, KeyStatus, TokenVerifier};

/// Several times the size of a token with hundreds of groups.
pub const MAX_TOKEN_BYTES: usize = 64 << 10;
