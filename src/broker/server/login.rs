//! A connection's principal, and the SASL exchange that gives or renews it.
//!
//! Every failure looks the same to the client, and ends the connection once it has been told.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Hangup;
use super::connection::Peer;
use super::exchange::Exchange;
use super::outgoing::Outgoing;
use super::shown;
use ringlane_common::config::Mechanism;
use ringlane_common::security::scram::{Challenge, Hash, claims_a_token};
use ringlane_common::security::{Hasher, Principal, random_text};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode};
use ringlane_runtime::{now, sleep};

/// Room for any name and password, and little enough to keep between two messages.
const MAX_TOKEN_BYTES: usize = 8 << 10;

#[derive(Default)]
enum Stage {
    /// Requests are served.
    #[default]
    Open,
    AwaitingHandshake,
    AwaitingFirst(Mechanism),
    AwaitingProof(Mechanism, Box<Challenge>),
    Failed,
}

pub(super) struct Login {
    stage: RefCell<Stage>,
    principal: RefCell<Rc<Principal>>,
    /// Present on a listener with SASL.
    hasher: Option<Hasher>,
    /// That it has logged in with.
    mechanism: Cell<Option<Mechanism>>,
    expires: Cell<Option<Instant>>,
    /// After SaslHandshake v0, tokens come and go without Kafka's headers.
    is_bare: Cell<bool>,
}

impl Login {
    /// With a hasher, nothing is served before a login.
    pub fn new(principal: Principal, hasher: Option<Hasher>) -> Self {
        Self {
            stage: RefCell::new(
                hasher
                    .as_ref()
                    .map_or(Stage::Open, |_| Stage::AwaitingHandshake),
            ),
            principal: RefCell::new(principal.into()),
            hasher,
            mechanism: Cell::new(None),
            expires: Cell::new(None),
            is_bare: Cell::new(false),
        }
    }

    pub fn principal(&self) -> Rc<Principal> {
        self.principal.borrow().clone()
    }

    pub fn is_open(&self) -> bool {
        matches!(*self.stage.borrow(), Stage::Open)
    }

    pub fn has_failed(&self) -> bool {
        matches!(*self.stage.borrow(), Stage::Failed)
    }

    /// Whether it has yet to log in for the first time.
    pub fn is_unknown(&self) -> bool {
        self.hasher.is_some() && self.mechanism.get().is_none()
    }

    pub fn expects_bare_token(&self) -> bool {
        self.is_bare.get() && !self.is_open()
    }

    /// Whether the request may be answered at this stage.
    pub fn admit(&self, api: ApiKey) -> Result<(), Hangup> {
        use ApiKey::{ApiVersions, SaslAuthenticate, SaslHandshake};
        match (&*self.stage.borrow(), api) {
            (Stage::Open, _)
                if api != SaslHandshake && self.expires.get().is_some_and(|at| at <= now()) =>
            {
                Err(Hangup::because(
                    "expired",
                    "it did not log in again within connections.max.reauth.ms",
                ))
            }
            (Stage::Open, _)
            | (Stage::AwaitingHandshake, ApiVersions | SaslHandshake)
            | (Stage::AwaitingFirst(_) | Stage::AwaitingProof(..), SaslAuthenticate) => Ok(()),
            _ => Err(Hangup::because(
                "login",
                format!("it sent {api} before it had logged in with SASL"),
            )),
        }
    }
}

pub(super) async fn handshake(
    exchange: &Exchange,
    request: SaslHandshakeRequest,
) -> SaslHandshakeResponse {
    let (login, image) = (&exchange.peer.login, exchange.shard().image());
    let is_renewal = login.expires.get().is_some() && exchange.version() > 0;
    if !login.is_unknown() && !is_renewal {
        return SaslHandshakeResponse {
            error_code: ErrorCode::ILLEGAL_SASL_STATE,
            mechanisms: Vec::new(),
        };
    }
    let enabled = &image.settings.sasl_enabled_mechanisms;
    let chosen = enabled
        .iter()
        .find(|mechanism| mechanism.name() == request.mechanism);
    login
        .stage
        .replace(chosen.map_or(Stage::Failed, |&mechanism| Stage::AwaitingFirst(mechanism)));
    login.is_bare.set(exchange.version() == 0);
    if chosen.is_none() {
        log_failure(
            &exchange.peer,
            &request.mechanism,
            "",
            "it is not in sasl.enabled.mechanisms",
        );
    }
    SaslHandshakeResponse {
        error_code: chosen.map_or(ErrorCode::UNSUPPORTED_SASL_MECHANISM, |_| ErrorCode::NONE),
        mechanisms: enabled
            .iter()
            .map(|mechanism| mechanism.name().into())
            .collect(),
    }
}

pub(super) async fn authenticate(
    exchange: &Exchange,
    request: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    let refuse = |error_code, message: &str| SaslAuthenticateResponse {
        error_code,
        error_message: Some(message.into()),
        ..Default::default()
    };
    let login = &exchange.peer.login;
    if login.is_open() {
        return refuse(
            ErrorCode::ILLEGAL_SASL_STATE,
            "No SASL exchange is under way.",
        );
    }
    // Strangers must not hold the memory of requests while they wait for the hasher.
    let token = Bytes::copy_from_slice(
        &request.auth_bytes[..request.auth_bytes.len().min(MAX_TOKEN_BYTES + 1)],
    );
    drop(request);
    exchange.release_request();
    match step(&exchange.peer, &token).await {
        Some(reply) => SaslAuthenticateResponse {
            error_message: None,
            auth_bytes: reply.into(),
            session_lifetime_ms: if login.is_open() {
                exchange.shard().image().settings.connections_max_reauth_ms
            } else {
                0
            },
            ..Default::default()
        },
        None => refuse(
            ErrorCode::SASL_AUTHENTICATION_FAILED,
            "Authentication failed: invalid user name or password.",
        ),
    }
}

/// There is no way to tell this client of a failure, but to close.
pub(super) async fn answer_bare_token(peer: Rc<Peer>, token: Bytes) -> Result<Outgoing, Hangup> {
    let reply = step(&peer, &token).await.ok_or_else(failure)?;
    let frame = [&(reply.len() as u32).to_be_bytes(), reply.as_bytes()].concat();
    Ok(Outgoing {
        parts: [frame.into()].into(),
        charges: Vec::new(),
    })
}

pub(super) fn failure() -> Hangup {
    Hangup::because("login", "its login failed")
}

fn log_failure(peer: &Peer, mechanism: &str, user: &str, cause: &str) {
    if let Some(left_out) = peer.server.failed_logins.admit() {
        tracing::warn!(client = %peer.address, mechanism = ?shown(mechanism), user = ?shown(user), cause, left_out, "a login failed");
    }
}

/// A user, if it is known, and why it cannot log in.
type Refusal = (String, &'static str);

/// The reply to a token. `None` if the login has failed.
async fn step(peer: &Peer, token: &[u8]) -> Option<String> {
    let (login, image) = (&peer.login, peer.server.shard.image());
    let (mechanism, challenge) = match login.stage.replace(Stage::Failed) {
        Stage::AwaitingFirst(mechanism) => (mechanism, None),
        Stage::AwaitingProof(mechanism, challenge) => (mechanism, Some(challenge)),
        _ => return None,
    };
    let malformed = || (String::new(), "the message is malformed");
    let wrong = |user: &str| (user.to_owned(), "the user or the password is wrong");
    let lifetime = Duration::from_millis(image.settings.connections_max_reauth_ms as u64);
    let enter = |user: &str| login.enter(mechanism, user, peer.address.ip(), lifetime);
    let attempt = async {
        let token = str::from_utf8(token)
            .ok()
            .filter(|token| token.len() <= MAX_TOKEN_BYTES)
            .ok_or_else(malformed)?;
        match (Hash::of(mechanism), challenge) {
            (None, _) => {
                let (user, password) = plain_parts(token).ok_or_else(malformed)?;
                let hasher = login.hasher.as_ref().ok_or_else(malformed)?;
                if !hasher
                    .is_password(&image.users, user, password.as_bytes())
                    .await
                {
                    return Err(wrong(user));
                }
                enter(user).map(|()| String::new())
            }
            (Some(_), None) if claims_a_token(token) => {
                Err((String::new(), "delegation tokens are not supported"))
            }
            (Some(hash), None) => {
                let look_up = |user: &str| image.users.credential(user, &[hash]);
                let (challenge, reply) =
                    Challenge::new(hash, token, &random_text(), look_up).ok_or_else(malformed)?;
                login
                    .stage
                    .replace(Stage::AwaitingProof(mechanism, challenge.into()));
                Ok(reply)
            }
            (Some(_), Some(challenge)) => {
                let reply = challenge
                    .verify(token)
                    .ok_or_else(|| wrong(&challenge.user))?;
                enter(&challenge.user).map(|()| reply)
            }
        }
    };
    let outcome: Result<String, Refusal> = attempt.await;
    if let Err((user, cause)) = &outcome {
        log_failure(peer, mechanism.name(), user, cause);
        sleep(Duration::from_millis(
            image.settings.connection_failed_authentication_delay_ms as u64,
        ))
        .await;
    }
    outcome.ok()
}

impl Login {
    fn enter(
        &self,
        mechanism: Mechanism,
        user: &str,
        address: IpAddr,
        lifetime: Duration,
    ) -> Result<(), Refusal> {
        if (self.mechanism.get())
            .is_some_and(|before| before != mechanism || self.principal().user() != user)
        {
            return Err((user.into(), "a connection keeps its user and its mechanism"));
        }
        self.principal.replace(Principal::new(user, address).into());
        self.mechanism.set(Some(mechanism));
        self.expires
            .set(now().checked_add(lifetime).filter(|_| !lifetime.is_zero()));
        self.stage.replace(Stage::Open);
        Ok(())
    }
}

/// The user and the password of RFC 4616. Nobody may act as another.
fn plain_parts(token: &str) -> Option<(&str, &str)> {
    let (acting_as, rest) = token.split_once('\0')?;
    let (user, password) = rest.split_once('\0')?;
    ((acting_as.is_empty() || acting_as == user) && !password.is_empty())
        .then_some((user, password))
}
