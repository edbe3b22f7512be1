//! A connection's principal, and the SASL state machine that authenticates it (KIP-43, KIP-152) and
//! re-authenticates it (KIP-368). The mechanisms are in [`super::sasl`].
//!
//! Every failure looks the same to the client, and closes the connection once it has been answered.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_common::config::Mechanism;
use ringlane_common::security::{Hasher, Principal};
use ringlane_protocol::{ApiKey, ErrorCode};
use ringlane_runtime::{now, sleep};

use super::close_reason::CloseReason;
use super::connection_context::ConnectionContext;
use super::log_limit::shown;
use super::outgoing::Outgoing;
use super::sasl::{Credentials, Failure, FailureCause, SaslServer, Step};

/// Room for any name and password, and little enough to keep between two messages.
pub(super) const MAX_TOKEN_BYTES: usize = 8 << 10;

enum State {
    AwaitingHandshake,
    Authenticating(Mechanism, SaslServer),
    /// Requests are served: the client has authenticated, or its listener has no SASL.
    Ready,
    Failed,
}

pub(super) struct Authenticator {
    state: RefCell<State>,
    principal: RefCell<Rc<Principal>>,
    /// Present on a listener with SASL.
    hasher: Option<Hasher>,
    /// The mechanism that the client has authenticated with.
    mechanism: Cell<Option<Mechanism>>,
    session_expiry: Cell<Option<Instant>>,
    /// After SaslHandshake v0, tokens are sent without Kafka's request and response headers.
    uses_raw_tokens: Cell<bool>,
}

/// The state of an authenticator that is ready, on its way to another shard.
pub(super) struct Login {
    principal: Principal,
    hasher: Option<Hasher>,
    mechanism: Option<Mechanism>,
    session_expiry: Option<Instant>,
    uses_raw_tokens: bool,
}

impl From<Login> for Authenticator {
    fn from(login: Login) -> Self {
        Self {
            state: RefCell::new(State::Ready),
            principal: RefCell::new(login.principal.into()),
            hasher: login.hasher,
            mechanism: Cell::new(login.mechanism),
            session_expiry: Cell::new(login.session_expiry),
            uses_raw_tokens: Cell::new(login.uses_raw_tokens),
        }
    }
}

impl Authenticator {
    /// With a hasher, the client must authenticate before anything else is served.
    pub fn new(principal: Principal, hasher: Option<Hasher>) -> Self {
        Self {
            state: RefCell::new(match hasher {
                Some(_) => State::AwaitingHandshake,
                None => State::Ready,
            }),
            principal: RefCell::new(principal.into()),
            hasher,
            mechanism: Cell::new(None),
            session_expiry: Cell::new(None),
            uses_raw_tokens: Cell::new(false),
        }
    }

    pub fn login(&self) -> Login {
        assert!(
            self.is_ready(),
            "a login that is unfinished must not become ready"
        );
        Login {
            principal: Principal::clone(&self.principal()),
            hasher: self.hasher.clone(),
            mechanism: self.mechanism.get(),
            session_expiry: self.session_expiry.get(),
            uses_raw_tokens: self.uses_raw_tokens.get(),
        }
    }

    pub fn principal(&self) -> Rc<Principal> {
        self.principal.borrow().clone()
    }

    pub fn is_ready(&self) -> bool {
        matches!(*self.state.borrow(), State::Ready)
    }

    pub fn has_failed(&self) -> bool {
        matches!(*self.state.borrow(), State::Failed)
    }

    pub fn awaits_first_authentication(&self) -> bool {
        self.hasher.is_some() && self.mechanism.get().is_none()
    }

    pub fn expects_raw_token(&self) -> bool {
        self.uses_raw_tokens.get() && !self.is_ready()
    }

    /// Fails if a request of this API is not allowed in the current state.
    pub fn check_request(&self, api: ApiKey) -> Result<(), CloseReason> {
        use ApiKey::{ApiVersions, SaslAuthenticate, SaslHandshake};
        let has_expired = || self.session_expiry.get().is_some_and(|at| at <= now());
        match (&*self.state.borrow(), api) {
            (State::Ready, _) if api != SaslHandshake && has_expired() => {
                Err(CloseReason::SessionExpired)
            }
            (State::Ready, _)
            | (State::AwaitingHandshake, ApiVersions | SaslHandshake)
            | (State::Authenticating(..), SaslAuthenticate) => Ok(()),
            _ => Err(CloseReason::NotAuthenticated(api)),
        }
    }

    /// Whether a SaslHandshake of this version may start an authentication or a re-authentication.
    pub fn accepts_handshake(&self, version: i16) -> bool {
        let is_reauthentication = self.session_expiry.get().is_some() && version > 0;
        self.awaits_first_authentication() || is_reauthentication
    }

    fn complete(
        &self,
        mechanism: Mechanism,
        user: &str,
        address: IpAddr,
        session_lifetime: Duration,
    ) -> Result<(), Failure> {
        if (self.mechanism.get())
            .is_some_and(|before| before != mechanism || self.principal().user() != user)
        {
            return Err(Failure::of_user(user, FailureCause::IdentityChanged));
        }
        self.principal.replace(Principal::new(user, address).into());
        self.mechanism.set(Some(mechanism));
        let expiry = now().checked_add(session_lifetime);
        self.session_expiry
            .set(expiry.filter(|_| !session_lifetime.is_zero()));
        self.state.replace(State::Ready);
        Ok(())
    }
}

/// Starts an authentication with the named mechanism, or fails it if that is not in `enabled`.
pub(super) fn select_mechanism(
    connection: &ConnectionContext,
    handshake_version: i16,
    name: &str,
    enabled: &[Mechanism],
) -> Result<(), ErrorCode> {
    let authenticator = &connection.authenticator;
    authenticator.uses_raw_tokens.set(handshake_version == 0);
    let Some(&mechanism) = enabled.iter().find(|mechanism| mechanism.name() == name) else {
        authenticator.state.replace(State::Failed);
        log_failure(connection, name, &FailureCause::MechanismNotEnabled.into());
        return Err(ErrorCode::UNSUPPORTED_SASL_MECHANISM);
    };
    authenticator
        .state
        .replace(State::Authenticating(mechanism, SaslServer::new(mechanism)));
    Ok(())
}

/// Gives the client's token to the mechanism, and returns the reply. `None` if authentication has
/// failed, after `connection.failed.authentication.delay.ms`.
pub(super) async fn evaluate_token(
    connection: &ConnectionContext,
    token: &[u8],
) -> Option<Vec<u8>> {
    let (authenticator, image) = (&connection.authenticator, connection.server.shard.image());
    // The state stays `Failed` unless the step succeeds.
    let State::Authenticating(mechanism, mut server) = authenticator.state.replace(State::Failed)
    else {
        return None;
    };
    let credentials = Credentials {
        users: &image.users,
        hasher: authenticator.hasher.as_ref()?,
    };
    let step = match token.len() <= MAX_TOKEN_BYTES {
        true => server.step(token, credentials).await,
        false => Err(FailureCause::Malformed.into()),
    };
    let reply = step.and_then(|step| match step {
        Step::Challenge(challenge) => {
            authenticator
                .state
                .replace(State::Authenticating(mechanism, server));
            Ok(challenge)
        }
        Step::Authenticated { user, reply } => {
            let lifetime = Duration::from_millis(image.settings.connections_max_reauth_ms as u64);
            authenticator.complete(mechanism, &user, connection.address.ip(), lifetime)?;
            Ok(reply)
        }
    });
    if let Err(failure) = &reply {
        log_failure(connection, mechanism.name(), failure);
        let delay_ms = image.settings.connection_failed_authentication_delay_ms;
        sleep(Duration::from_millis(delay_ms as u64)).await;
    }
    reply.ok()
}

/// Answers a token that came without a request header. Such a reply has no error code, so a failure
/// closes the connection.
pub(super) async fn handle_raw_token(
    connection: Rc<ConnectionContext>,
    token: Bytes,
) -> Result<Outgoing, CloseReason> {
    let reply = evaluate_token(&connection, &token)
        .await
        .ok_or(CloseReason::AuthenticationFailed)?;
    let frame = [&(reply.len() as u32).to_be_bytes(), &reply[..]].concat();
    Ok(Outgoing {
        parts: [frame.into()].into(),
        charges: Vec::new(),
    })
}

fn log_failure(connection: &ConnectionContext, mechanism: &str, failure: &Failure) {
    if let Some(left_out) = connection.server.authentication_failure_log.admit() {
        tracing::warn!(
            client = %connection.address,
            mechanism = ?shown(mechanism),
            user = ?shown(&failure.user),
            cause = failure.cause.to_string(),
            left_out,
            "a login failed"
        );
    }
}
