//! What protects connections between nodes: TLS, and a secret that both ends prove they have.
//!
//! The caller proves first, so that a stranger learns nothing to guess the secret from. Each proof
//! covers the TLS connection that carries it, and so cannot be passed on over another.
//!
//! So that nodes can change either one at a time, a caller proves each secret that it has, and a node
//! whose TLS is optional asks in plain text whether the other has any.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;
use ring::digest::SHA256_OUTPUT_LEN;
use ring::hmac;
use ringlane_common::config::OptionalProtection;
use ringlane_common::security::tls::Tls;
use ringlane_common::security::{random_text, read_secret};
use ringlane_protocol::ErrorCode;
use ringlane_runtime::Accepted;
use ringlane_schema::cluster::ErrorResponseT;
use ringlane_schema::peer::HeadT;

use super::tcp::TcpWire;
use super::{Link, Wire, protocol_error};

/// In the data directory of each node of a cluster that has generated its secret.
pub const GENERATED_SECRET_FILE: &str = "cluster.secret";
const MIN_SECRET_BYTES: usize = 16;
const OPENING: &[u8] = b"ringlane secret 1 ";
/// Answers an opening. A caller that does not require its secret yet goes on with its greeting.
const NO_SECRET: &[u8] = b"ringlane no secret";
/// As many as a node can have: the operator's, the previous one, and a generated one.
const MAX_PROOFS: usize = 3;
const TLS_QUESTION: &[u8] = b"ringlane tls?";
const HAS_TLS: &[u8] = b"ringlane tls";
const NO_TLS: &[u8] = b"ringlane no tls";
/// Enough to read the greeting of a node that has no secret, and say so.
const MAX_FRAME_BYTES: usize = 1024;

/// Clones share the secret.
#[derive(Clone, Default)]
pub struct Guard {
    pub(super) tls: Option<Tls>,
    is_tls_optional: bool,
    admission: Arc<Mutex<Admission>>,
}

#[derive(Default)]
struct Admission {
    /// The operator's, and then any previous one.
    given: Vec<ClusterSecret>,
    generated: Option<ClusterSecret>,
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

impl Admission {
    fn secrets(&self) -> impl Iterator<Item = ClusterSecret> {
        self.given.iter().chain(&self.generated).cloned()
    }
}

impl Guard {
    /// `secrets` are the operator's, and then any previous one.
    pub fn new(
        tls: Option<Tls>,
        secrets: Vec<ClusterSecret>,
        optional: OptionalProtection,
    ) -> Self {
        let admission = Admission {
            is_required: !secrets.is_empty() && !optional.secret,
            given: secrets,
            ..Admission::default()
        };
        Self {
            tls,
            is_tls_optional: optional.tls,
            admission: Arc::new(Mutex::new(admission)),
        }
    }

    /// Each exception that a change of protection can call for, and whether this node makes it.
    pub fn exceptions(&self) -> [(&'static str, bool); 3] {
        let admission = self.admission();
        let count = admission.secrets().count();
        [
            ("no_secret", count > 0 && !admission.is_required),
            ("previous_secret", count > 1),
            ("no_tls", self.is_tls_optional),
        ]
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
    pub fn set_generated_secret(&self, secret: ClusterSecret, is_required: bool) {
        let mut admission = self.admission();
        (admission.generated, admission.is_required) = (Some(secret), is_required);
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

    /// Whether the caller is to start TLS on a wire that is still plain.
    pub(super) async fn calls_with_tls(&self, wire: &TcpWire) -> io::Result<bool> {
        if !self.is_tls_optional {
            return Ok(self.tls.is_some());
        }
        wire.send(vec![TLS_QUESTION.into()]).await?;
        match &wire.receive(MAX_FRAME_BYTES).await?[..] {
            HAS_TLS => Ok(true),
            NO_TLS => Ok(false),
            _ => Err(protocol_error("it does not say whether it has TLS")),
        }
    }

    /// Whether the callee is to start TLS on a wire that is still plain.
    pub(super) async fn answers_with_tls(&self, wire: &TcpWire) -> io::Result<bool> {
        let has_tls = self.tls.is_some();
        if has_tls && wire.starts_with_tls().await? {
            return Ok(true);
        }
        if wire.peek(MAX_FRAME_BYTES).await? != TLS_QUESTION {
            return Ok(has_tls && !self.is_tls_optional);
        }
        wire.receive(MAX_FRAME_BYTES).await?;
        let answer = if has_tls { HAS_TLS } else { NO_TLS };
        wire.send(vec![answer.into()]).await?;
        Ok(has_tls)
    }

    pub(super) async fn call(&self, wire: &TcpWire) -> io::Result<()> {
        let secrets: Vec<_> = self.admission().secrets().collect();
        if !secrets.is_empty() {
            let own = challenge();
            wire.send(vec![own.clone()]).await?;
            let other = receive_answer(wire).await?;
            if other != NO_SECRET {
                let proofs = Proofs::new(wire, &own, &other)?;
                let sign = |secret| proofs.sign(secret, Side::Caller);
                wire.send(secrets.iter().map(sign).collect()).await?;
                let answer = receive_answer(wire).await?;
                return proofs.verify(&secrets, Side::Callee, &answer).map(drop);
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
            let secrets: Vec<_> = self.admission().secrets().collect();
            if !secrets.is_empty() {
                let own = challenge();
                let proofs = Proofs::new(wire, &other, &own)?;
                wire.send(vec![own]).await?;
                let offered = wire.receive(MAX_FRAME_BYTES).await?;
                let shared = proofs.verify(&secrets, Side::Caller, &offered)?;
                return wire.send(vec![proofs.sign(shared, Side::Callee)]).await;
            }
            wire.send(vec![NO_SECRET.into()]).await?;
        }
        if self.admit_unproven(wire) {
            return Ok(());
        }
        let told = ErrorResponseT {
            code: ErrorCode::CLUSTER_AUTHORIZATION_FAILED.0,
            message: format!(
                "the cluster requires its secret. Start this node with --cluster-secret, and a copy of the file that \
                the other nodes are given, or else of {GENERATED_SECRET_FILE} in one of their data directories"
            ),
        };
        wire.send(Link::frame(
            HeadT::ErrorResponse(Box::new(told)),
            Vec::new(),
        ))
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
    transcript: Vec<u8>,
}

impl Proofs {
    fn new(wire: &TcpWire, callers: &[u8], callees: &[u8]) -> io::Result<Self> {
        if !callees.starts_with(OPENING) || callers.len() != callees.len() {
            return Err(refusal("it offers no secret"));
        }
        let transcript = [&wire.stream.binding()?[..], callers, callees].concat();
        Ok(Self { transcript })
    }

    fn statement(&self, by: Side) -> Vec<u8> {
        [&[by as u8], &self.transcript[..]].concat()
    }

    fn sign(&self, secret: &ClusterSecret, by: Side) -> Bytes {
        Bytes::copy_from_slice(hmac::sign(&secret.0, &self.statement(by)).as_ref())
    }

    /// The first of `secrets` for which `offered` has a proof.
    fn verify<'a>(
        &self,
        secrets: &'a [ClusterSecret],
        by: Side,
        offered: &[u8],
    ) -> io::Result<&'a ClusterSecret> {
        let statement = self.statement(by);
        let is_proven = |secret: &&ClusterSecret| {
            let mut proofs = offered.chunks(SHA256_OUTPUT_LEN).take(MAX_PROOFS);
            proofs.any(|proof| hmac::verify(&secret.0, &statement, proof).is_ok())
        };
        (secrets.iter().find(is_proven)).ok_or_else(|| refusal("it has another secret"))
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
