//! A connection's principal, and the SASL state machine that authenticates it (KIP-43, KIP-152) and
//! re-authenticates it (KIP-368). The mechanisms are in [`super::sasl`].
//!
//! Every failure looks the same to the client, and closes the connection once it has been answered.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_common::config::Mechanism;
use ringlane_common::security::Principal;
use ringlane_common::security::oauth::{self, INVALID_TOKEN, TokenError};
use ringlane_metadata::Image;
use ringlane_protocol::{ApiKey, ErrorCode};
use ringlane_runtime::{now, sleep};

use super::close_reason::CloseReason;
use super::connection_context::ConnectionContext;
use super::log_limit::shown;
use super::outgoing::Outgoing;
use super::sasl::{Credentials, Failure, FailureCause, SaslServer, Step, Verifiers};
use super::session::{MAX_TOKEN_SESSION, Proof, Session};

/// Room for any name and password, and little enough to keep between two messages.
const MAX_MESSAGE_BYTES: usize = 8 << 10;
const WRONG_PASSWORD: &str = "Authentication failed: invalid user name or password.";

enum State {
    AwaitingHandshake,
    Authenticating(Mechanism, SaslServer),
    /// An OAUTHBEARER client has been sent an error, which it must acknowledge before it is failed (RFC 7628).
    Refusing,
    /// Requests are served: the client has authenticated, or its listener has no SASL.
    Ready,
    Failed,
}

pub(super) struct Authenticator {
    state: RefCell<State>,
    principal: RefCell<Rc<Principal>>,
    /// Present on a listener with SASL.
    verifiers: Option<Verifiers>,
    /// Present once the client has authenticated with SASL.
    session: RefCell<Option<Box<Session>>>,
    /// After SaslHandshake v0, tokens are sent without Kafka's request and response headers.
    uses_raw_tokens: Cell<bool>,
}

/// The state of an authenticator that is ready, on its way to another shard.
pub(super) struct Login {
    principal: Principal,
    verifiers: Option<Verifiers>,
    session: Option<Box<Session>>,
    uses_raw_tokens: bool,
}

impl From<Login> for Authenticator {
    fn from(login: Login) -> Self {
        Self {
            state: RefCell::new(State::Ready),
            principal: RefCell::new(login.principal.into()),
            verifiers: login.verifiers,
            session: RefCell::new(login.session),
            uses_raw_tokens: Cell::new(login.uses_raw_tokens),
        }
    }
}

impl Authenticator {
    /// With verifiers, the client must authenticate before anything else is served.
    pub fn new(principal: Principal, verifiers: Option<Verifiers>) -> Self {
        Self {
            state: RefCell::new(match verifiers {
                Some(_) => State::AwaitingHandshake,
                None => State::Ready,
            }),
            principal: RefCell::new(principal.into()),
            verifiers,
            session: RefCell::default(),
            uses_raw_tokens: Cell::new(false),
        }
    }

    /// It serves nothing more afterwards.
    pub fn take_login(&self) -> Login {
        assert!(
            matches!(self.state.replace(State::Failed), State::Ready),
            "a login that is unfinished must not become ready"
        );
        Login {
            principal: Principal::clone(&self.principal()),
            verifiers: self.verifiers.clone(),
            session: self.session.take(),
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

    pub fn has_session(&self) -> bool {
        self.session.borrow().is_some()
    }

    pub fn awaits_first_authentication(&self) -> bool {
        self.verifiers.is_some() && !self.has_session()
    }

    pub fn expects_raw_token(&self) -> bool {
        self.uses_raw_tokens.get() && !self.is_ready()
    }

    /// The longest message that the mechanism under way takes.
    pub fn max_message_bytes(&self) -> usize {
        match *self.state.borrow() {
            State::Authenticating(Mechanism::OAuthBearer, _) => {
                oauth::MAX_TOKEN_BYTES + MAX_MESSAGE_BYTES
            }
            _ => MAX_MESSAGE_BYTES,
        }
    }

    /// Zero if the session has no end.
    pub fn session_lifetime(&self) -> Duration {
        self.session
            .borrow()
            .as_ref()
            .map_or(Duration::ZERO, |it| it.lifetime)
    }

    /// `None` if the session has no end.
    fn time_left(&self) -> Option<Duration> {
        Some(
            self.session
                .borrow()
                .as_ref()?
                .expiry?
                .saturating_duration_since(now()),
        )
    }

    /// Shortens a fetch's wait, so that it brings no record from after the session's end.
    pub fn limit_wait(&self, wait_ms: i32) -> i32 {
        self.time_left().map_or(wait_ms, |left| {
            wait_ms.min(left.as_millis().try_into().unwrap_or(i32::MAX))
        })
    }

    pub fn is_revoked(&self, image: &Image) -> bool {
        (self.session.borrow_mut().as_mut())
            .is_some_and(|it| !it.holds(self.principal.borrow().user(), image))
    }

    /// Fails if a request of this API is not allowed in the current state.
    pub fn check_request(&self, api: ApiKey, image: &Image) -> Result<(), CloseReason> {
        use ApiKey::{ApiVersions, SaslAuthenticate, SaslHandshake};
        match (&*self.state.borrow(), api) {
            _ if self.is_revoked(image) => Err(CloseReason::LoginRevoked),
            (State::Ready, _)
                if api != SaslHandshake && self.time_left() == Some(Duration::ZERO) =>
            {
                Err(CloseReason::SessionExpired)
            }
            (State::Ready, _)
            | (State::AwaitingHandshake, ApiVersions | SaslHandshake)
            | (State::Authenticating(..) | State::Refusing, SaslAuthenticate) => Ok(()),
            _ => Err(CloseReason::NotAuthenticated(api)),
        }
    }

    /// Whether a SaslHandshake of this version may start an authentication or a re-authentication.
    pub fn accepts_handshake(&self, version: i16) -> bool {
        let is_reauthentication = self.time_left().is_some() && version > 0;
        self.awaits_first_authentication() || is_reauthentication
    }

    fn complete(
        &self,
        mechanism: Mechanism,
        principal: Principal,
        proof: Proof,
        lifetime: Option<Duration>,
    ) -> Result<(), Failure> {
        let before = self.session.borrow().as_ref().map(|it| it.mechanism);
        if before
            .is_some_and(|before| before != mechanism || self.principal().name != principal.name)
        {
            return Err(Failure::of_user(
                principal.user(),
                FailureCause::IdentityChanged,
            ));
        }
        self.principal.replace(principal.into());
        self.session.replace(Some(Box::new(Session {
            mechanism,
            proof,
            lifetime: lifetime.unwrap_or_default(),
            expiry: lifetime.and_then(|it| now().checked_add(it)),
            checked: None,
        })));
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

/// Gives the client's token to the mechanism, and returns the reply. If authentication fails, it returns what to tell the
/// client, after `connection.failed.authentication.delay.ms`.
pub(super) async fn evaluate_token(
    connection: &ConnectionContext,
    token: &[u8],
) -> Result<Vec<u8>, &'static str> {
    let (authenticator, shard) = (&connection.authenticator, &connection.server.shard);
    let is_too_large = token.len() > authenticator.max_message_bytes();
    // The state stays `Failed` unless the step succeeds.
    let (State::Authenticating(mechanism, mut server), Some(verifiers)) = (
        authenticator.state.replace(State::Failed),
        &authenticator.verifiers,
    ) else {
        return Err(INVALID_TOKEN);
    };
    let is_oauth = mechanism == Mechanism::OAuthBearer;
    let step = match is_too_large {
        false => server.step(token, Credentials { shard, verifiers }).await,
        true if is_oauth => Err(FailureCause::Token(TokenError::TooLarge).into()),
        true => Err(FailureCause::Malformed.into()),
    };
    let settings = shard.image().settings.clone();
    let (address, max_lifetime) = (
        connection.address.ip(),
        Duration::from_millis(settings.connections_max_reauth_ms as u64),
    );
    let max_lifetime = Some(max_lifetime).filter(|it| !it.is_zero());
    let reply = step.and_then(|step| {
        let (principal, proof, lifetime, reply) = match step {
            Step::Challenge(challenge) => {
                authenticator
                    .state
                    .replace(State::Authenticating(mechanism, server));
                return Ok(challenge);
            }
            Step::Password {
                user,
                stored_key,
                reply,
            } => (
                Principal::new(&user, address),
                Proof::Password(stored_key),
                max_lifetime,
                reply,
            ),
            Step::Token(identity) => {
                let principal = Principal::new(&identity.user, address).in_groups(identity.groups);
                let proof = Proof::Token {
                    _memory: shard.pools.connections.overdraw(principal.held_bytes()),
                };
                let lifetime = Duration::from_millis(identity.lifetime_ms)
                    .min(max_lifetime.unwrap_or(Duration::MAX))
                    .min(MAX_TOKEN_SESSION);
                (principal, proof, Some(lifetime), Vec::new())
            }
        };
        authenticator.complete(mechanism, principal, proof, lifetime)?;
        let principal = authenticator.principal();
        (connection.server).audit_login(
            || connection.actor_named(principal.user()),
            mechanism.name(),
            Ok(&principal),
        );
        Ok(reply)
    });
    let failure = match reply {
        Ok(reply) => return Ok(reply),
        Err(failure) => failure,
    };
    log_failure(connection, mechanism.name(), &failure);
    sleep(Duration::from_millis(
        settings.connection_failed_authentication_delay_ms as u64,
    ))
    .await;
    if !is_oauth {
        return Err(WRONG_PASSWORD);
    }
    authenticator.state.replace(State::Refusing);
    Ok(INVALID_TOKEN.into())
}

/// Answers a token that came without a request header. Such a reply has no error code, so a failure
/// closes the connection.
pub(super) async fn handle_raw_token(
    connection: Rc<ConnectionContext>,
    token: Bytes,
) -> Result<Outgoing, CloseReason> {
    let reply = evaluate_token(&connection, &token)
        .await
        .map_err(|_| CloseReason::AuthenticationFailed)?;
    let frame = [&(reply.len() as u32).to_be_bytes(), &reply[..]].concat();
    Ok(Outgoing {
        parts: [frame.into()].into(),
        charges: Vec::new(),
    })
}

fn log_failure(connection: &ConnectionContext, mechanism: &str, failure: &Failure) {
    (connection.server).audit_login(
        || connection.actor_named(&failure.user),
        mechanism,
        Err(failure.cause.to_string()),
    );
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
