//! What protects connections between nodes: TLS, and a secret that both ends prove they have.
//!
//! The caller proves first, so that a stranger learns nothing to guess the secret from. Each proof
//! covers the TLS connection that carries it, and so cannot be passed on over another.

use std::io;
use std::path::Path;

use bytes::Bytes;
use ring::hmac;

use super::Wire;
use crate::security::tls::Tls;
use crate::security::{random_text, read_secret};

const MIN_SECRET_BYTES: usize = 16;
const OPENING: &[u8] = b"ringlane secret 1 ";
/// Enough to read the greeting of a node that has no secret, and say so.
const MAX_FRAME_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub struct Guard {
    pub tls: Option<Tls>,
    pub secret: Option<ClusterSecret>,
}

#[derive(Clone)]
pub struct ClusterSecret(hmac::Key);

fn refusal(problem: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        format!("{problem}; give every node the same --cluster-secret"),
    )
}

impl ClusterSecret {
    pub fn read(path: &Path) -> Result<Self, String> {
        let secret = read_secret(path)?;
        if secret.len() < MIN_SECRET_BYTES {
            return Err(format!(
                "{path:?}: a cluster's secret has at least {MIN_SECRET_BYTES} bytes; `openssl rand -hex 32` makes one"
            ));
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())))
    }

    pub(super) async fn exchange(
        &self,
        wire: &dyn Wire,
        is_caller: bool,
        binding: [u8; 32],
    ) -> io::Result<()> {
        let receive = async || match wire.receive(MAX_FRAME_BYTES).await {
            Err(error) if is_caller && error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(refusal("it hung up on this node's secret"))
            }
            received => received,
        };
        let own = Bytes::from([OPENING, random_text().as_bytes()].concat());
        if is_caller {
            wire.send(vec![own.clone()]).await?;
        }
        let other = receive().await?;
        if !other.starts_with(OPENING) || other.len() != own.len() {
            return Err(refusal("it offers no secret"));
        }
        let challenges = if is_caller {
            [&own[..], &other]
        } else {
            [&other[..], &own]
        }
        .concat();
        let statement =
            |by_caller: bool| [&[u8::from(by_caller)], &binding[..], &challenges].concat();
        let proof = Bytes::copy_from_slice(hmac::sign(&self.0, &statement(is_caller)).as_ref());
        wire.send(vec![if is_caller { proof.clone() } else { own }])
            .await?;
        hmac::verify(&self.0, &statement(!is_caller), &receive().await?)
            .map_err(|_| refusal("it has another secret"))?;
        if !is_caller {
            wire.send(vec![proof]).await?;
        }
        Ok(())
    }
}
