//! What protects connections between nodes: TLS, and a secret that both ends prove they have.
//!
//! The caller proves first, so that a stranger learns nothing to guess the secret from. Each proof
//! covers the TLS connection that carries it, and so cannot be passed on over another.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;
use ring::hmac;

use super::tcp::TcpWire;
use super::{Link, Wire};
use crate::protocol::ErrorCode;
use crate::runtime::Accepted;
use crate::schema::cluster::RefusalT;
use crate::schema::peer::HeadT;
use crate::security::tls::Tls;
use crate::security::{random_text, read_secret};

/// In the data directory of each node of a cluster that has generated its secret.
pub const GENERATED_SECRET_FILE: &str = "cluster.secret";
const MIN_SECRET_BYTES: usize = 16;
const OPENING: &[u8] = b"ringlane secret 1 ";
/// Answers an opening. A caller that does not require its secret yet goes on with its greeting.
const NO_SECRET: &[u8] = b"ringlane no secret";
/// Enough to read the greeting of a node that has no secret, and say so.
const MAX_FRAME_BYTES: usize = 1024;

/// Its copies share the secret.
#[derive(Clone, Default)]
pub struct Guard {
    pub(super) tls: Option<Tls>,
    admission: Arc<Mutex<Admission>>,
}

#[derive(Default)]
struct Admission {
    secret: Option<ClusterSecret>,
    is_required: bool,
    /// The connections on which no secret was proven.
    unproven: Vec<Weak<Accepted>>,
}

#[derive(Clone)]
pub struct ClusterSecret(hmac::Key);

fn refusal(problem: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        format!("{problem}; give every node the same --cluster-secret"),
    )
}

impl Guard {
    pub fn new(tls: Option<Tls>) -> Self {
        Self {
            tls,
            admission: Arc::default(),
        }
    }

    fn admission(&self) -> MutexGuard<'_, Admission> {
        self.admission
            .lock()
            .expect("no panic happens under this lock")
    }

    pub fn requires_secret(&self) -> bool {
        self.admission().is_required
    }

    /// A secret that is not required is proven to nodes that have one. Requiring it closes every
    /// connection on which it was not.
    pub fn set_secret(&self, secret: ClusterSecret, is_required: bool) {
        let mut admission = self.admission();
        (admission.secret, admission.is_required) = (Some(secret), is_required);
        if is_required {
            let open = admission.unproven.drain(..).filter_map(|it| it.upgrade());
            open.for_each(|connection| connection.shut_down());
        }
    }

    /// False if the secret is required.
    fn admit_unproven(&self, wire: &TcpWire) -> bool {
        let mut admission = self.admission();
        if !admission.is_required {
            admission.unproven.retain(|it| it.strong_count() > 0);
            admission.unproven.push(Arc::downgrade(&wire.accepted));
        }
        !admission.is_required
    }

    pub(super) async fn call(&self, wire: &TcpWire) -> io::Result<()> {
        let secret = self.admission().secret.clone();
        if let Some(secret) = secret {
            let own = challenge();
            wire.send(vec![own.clone()]).await?;
            let other = receive_answer(wire).await?;
            if other != NO_SECRET {
                let proofs = Proofs::new(secret, wire, &own, &other)?;
                wire.send(vec![proofs.sign(Side::Caller)]).await?;
                return proofs.verify(Side::Callee, &receive_answer(wire).await?);
            }
        }
        match self.admit_unproven(wire) {
            true => Ok(()),
            false => Err(refusal("it offers no secret")),
        }
    }

    pub(super) async fn answer(&self, wire: &TcpWire) -> io::Result<()> {
        if wire.peek(MAX_FRAME_BYTES).await?.starts_with(OPENING) {
            let other = wire.receive(MAX_FRAME_BYTES).await?;
            let secret = self.admission().secret.clone();
            if let Some(secret) = secret {
                let own = challenge();
                let proofs = Proofs::new(secret, wire, &other, &own)?;
                wire.send(vec![own]).await?;
                proofs.verify(Side::Caller, &wire.receive(MAX_FRAME_BYTES).await?)?;
                return wire.send(vec![proofs.sign(Side::Callee)]).await;
            }
            wire.send(vec![NO_SECRET.into()]).await?;
        }
        if self.admit_unproven(wire) {
            return Ok(());
        }
        let told = RefusalT {
            code: ErrorCode::CLUSTER_AUTHORIZATION_FAILED.0,
            message: format!(
                "the cluster requires its secret. Start this node with --cluster-secret, and a copy of the file that \
                the other nodes are given, or else of {GENERATED_SECRET_FILE} in one of their data directories"
            ),
        };
        wire.send(Link::frame(HeadT::Refusal(Box::new(told)), Vec::new()))
            .await?;
        Err(refusal("it offers no secret"))
    }
}

fn challenge() -> Bytes {
    [OPENING, random_text().as_bytes()].concat().into()
}

async fn receive_answer(wire: &TcpWire) -> io::Result<Bytes> {
    let received = wire.receive(MAX_FRAME_BYTES).await;
    received.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => refusal("it hung up on this node's secret"),
        _ => error,
    })
}

#[derive(Clone, Copy)]
enum Side {
    Callee = 0,
    Caller = 1,
}

/// What the two ends of one connection sign.
struct Proofs {
    secret: ClusterSecret,
    transcript: Vec<u8>,
}

impl Proofs {
    fn new(
        secret: ClusterSecret,
        wire: &TcpWire,
        callers: &[u8],
        callees: &[u8],
    ) -> io::Result<Self> {
        if !callees.starts_with(OPENING) || callers.len() != callees.len() {
            return Err(refusal("it offers no secret"));
        }
        let transcript = [&wire.stream.binding()?[..], callers, callees].concat();
        Ok(Self { secret, transcript })
    }

    fn statement(&self, by: Side) -> Vec<u8> {
        [&[by as u8], &self.transcript[..]].concat()
    }

    fn sign(&self, by: Side) -> Bytes {
        Bytes::copy_from_slice(hmac::sign(&self.secret.0, &self.statement(by)).as_ref())
    }

    fn verify(&self, by: Side, proof: &[u8]) -> io::Result<()> {
        hmac::verify(&self.secret.0, &self.statement(by), proof)
            .map_err(|_| refusal("it has another secret"))
    }
}

impl ClusterSecret {
    pub fn new(text: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes()))
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        let secret = read_secret(path)?;
        if secret.len() < MIN_SECRET_BYTES {
            return Err(format!(
                "{path:?}: a cluster's secret has at least {MIN_SECRET_BYTES} bytes; `openssl rand -hex 32` makes one"
            ));
        }
        Ok(Self::new(&secret))
    }
}
