//! Who is asking: a user with the password or the token that SASL would take, or nobody.
//!
//! Unless `admin.login.enable` says otherwise, a caller is let in only as a Kafka listener would let it in.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST};
use ringlane_common::config::Mechanism;
use ringlane_common::security::Principal;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_runtime::{host, sleep};

use super::reach::{self, Authentication, KafkaListener};
use super::{Request, Response};
use crate::audit::{Actor, AuditQueue, Event};
use crate::controller::ControllerLink;
use crate::server::{ListenerSecurity, LogLimit, Verifiers, shown};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Admin,
    Registry,
}

pub struct Access {
    pub port: Port,
    /// The port's address, as it was given.
    pub address: String,
    pub security: ListenerSecurity,
    pub kafka_listeners: Vec<KafkaListener>,
    pub audit: Arc<AuditQueue>,
    pub controller: ControllerLink,
    pub refusals: LogLimit,
}

pub struct Caller {
    pub address: SocketAddr,
    /// The address of this host that it connected to.
    pub called: IpAddr,
    /// Of its certificate.
    pub subject: Option<String>,
}

/// A caller who has been let in.
pub struct Visitor<'a> {
    pub principal: Principal,
    pub actor: Actor,
    access: &'a Access,
    image: &'a Image,
}

/// The name that was claimed, and why it was refused.
type Refusal = (String, String);

fn user_and_password(encoded: &str) -> Option<(String, String)> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    let (user, password) = pair.split_once(':')?;
    Some((user.into(), password.into()))
}

impl Visitor<'_> {
    pub fn may(&self, operation: Operation, resource: Resource, name: &str) -> bool {
        self.image
            .allows(&self.principal, operation, resource, name)
    }

    pub fn require(
        &self,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> Result<(), Response> {
        let (who, what, kind) = (&self.principal.name, operation.name(), resource.name());
        if self.may(operation, resource, name) {
            return Ok(());
        }
        self.access.audit.record(self.image, || {
            Event::denial(self.actor.clone(), operation, resource, name)
        });
        if let Some(left_out) = self.access.refusals.admit() {
            tracing::warn!(principal = ?shown(who), operation = %what, resource = %kind, name = ?shown(name), left_out, "denied on the admin port");
        }
        Err(Response::error(
            StatusCode::FORBIDDEN,
            format!("{who} lacks the right to {what} this {kind}."),
        ))
    }
}

fn without_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    }
    .trim_matches(['[', ']'])
}

impl Access {
    fn actor(&self, user: &str, address: SocketAddr) -> Actor {
        Actor::client(
            user,
            address,
            if self.port == Port::Admin {
                "admin"
            } else {
                "registry"
            },
        )
    }

    pub async fn identify<'a>(
        &'a self,
        request: &Request,
        caller: &Caller,
        image: &'a Image,
    ) -> Result<Visitor<'a>, Response> {
        let (address, settings, is_admin) =
            (caller.address, &image.settings, self.port == Port::Admin);
        let needed = match is_admin && settings.admin_login_enable {
            true => Some(Authentication::Password),
            false => reach::weakest(&self.kafka_listeners, address.ip(), caller.called)
                .filter(|_| settings.max_connections_from(address.ip()) > 0),
        };
        // A serializer that could be anonymous still has the rights of the login that it gives.
        let offers_login = !is_admin && request.header(AUTHORIZATION).is_some();
        let refusal = |reason: &str| Err(Response::error(StatusCode::UNAUTHORIZED, reason));
        let principal = match (needed, &self.security.verifiers, &caller.subject) {
            (Some(Authentication::Password | Authentication::Anonymous), Some(verifiers), _)
                if offers_login =>
            {
                self.log_in(request, address, verifiers, image).await?
            }
            (Some(_), _, Some(subject)) => {
                let Some(user) = settings.ssl_principal_mapping_rules.user_of(subject) else {
                    return refusal(
                        "no rule of ssl.principal.mapping.rules matches the certificate",
                    );
                };
                let principal = Principal::new(&user, address.ip());
                self.audit.record(image, || {
                    Event::login(self.actor(&user, address), "SSL", Ok(&principal))
                });
                principal
            }
            (Some(Authentication::Anonymous), ..) => {
                // Programs reach the registry under any name. Only on loopback is it hidden from all but a local browser.
                if is_admin || caller.called.to_canonical().is_loopback() {
                    self.check_host(request, image)?;
                }
                Principal::anonymous(address.ip())
            }
            (Some(Authentication::Password), Some(verifiers), _) => {
                self.log_in(request, address, verifiers, image).await?
            }
            _ if is_admin => {
                return refusal(
                    "no Kafka listener lets this address in anonymously or by password: set admin.login.enable, and log in as a user",
                );
            }
            _ => {
                return refusal(
                    "no Kafka listener lets this address in, or only with a client certificate",
                );
            }
        };
        Ok(Visitor {
            actor: self.actor(principal.user(), address),
            principal,
            access: self,
            image,
        })
    }

    async fn log_in(
        &self,
        request: &Request,
        client: SocketAddr,
        verifiers: &Verifiers,
        image: &Image,
    ) -> Result<Principal, Response> {
        let settings = &image.settings;
        let takes_passwords = settings
            .sasl_enabled_mechanisms
            .iter()
            .any(|it| *it != Mechanism::OAuthBearer);
        let unknown = || Response::challenge(takes_passwords, verifiers.tokens.is_some());
        let authorization = request.header(AUTHORIZATION).ok_or_else(unknown)?;
        let (scheme, credentials) = authorization.split_once(' ').ok_or_else(unknown)?;
        let (mechanism, outcome): (_, Result<Principal, Refusal>) = match &verifiers.tokens {
            Some(tokens) if scheme.eq_ignore_ascii_case("bearer") => {
                let now_ms = self.controller.clock().time(image.brokers.len()).ms.0;
                let reserved =
                    (!settings.sasl_oauthbearer_allow_scram_user_names).then_some(&image.users);
                let verified = tokens
                    .verify(credentials.trim(), now_ms, reserved, None)
                    .await;
                let principal =
                    verified.map(|it| Principal::new(&it.user, client.ip()).in_groups(it.groups));
                (
                    "Bearer",
                    principal.map_err(|(error, user)| (user, error.to_string())),
                )
            }
            _ if takes_passwords && scheme.eq_ignore_ascii_case("basic") => {
                let (user, password) = user_and_password(credentials.trim()).ok_or_else(unknown)?;
                let principal = (verifiers
                    .hasher
                    .check(&image.users, &user, password.as_bytes())
                    .await)
                    .map(|_| Principal::new(&user, client.ip()));
                (
                    "Basic",
                    principal.ok_or((user, "the user or the password is wrong".into())),
                )
            }
            _ => return Err(unknown()),
        };
        self.audit.record(image, || match &outcome {
            Ok(principal) => Event::login(
                self.actor(principal.user(), client),
                mechanism,
                Ok(principal),
            ),
            Err((user, cause)) => {
                Event::login(self.actor(user, client), mechanism, Err(cause.clone()))
            }
        });
        let (user, cause) = match outcome {
            Ok(principal) => return Ok(principal),
            Err(refusal) => refusal,
        };
        if let Some(left_out) = self.refusals.admit() {
            tracing::warn!(%client, user = ?shown(&user), cause, left_out, "an HTTP port refused a login");
        }
        sleep(Duration::from_millis(
            settings.connection_failed_authentication_delay_ms as u64,
        ))
        .await;
        Err(unknown())
    }

    /// Guards against DNS rebinding: a web site can point a name of its own at this address, and then read
    /// the console through a visitor's browser.
    fn check_host(&self, request: &Request, image: &Image) -> Result<(), Response> {
        let host = request.header(HOST);
        let Some(asked) = host.as_deref().map(without_port) else {
            return Ok(());
        };
        let (own, broker) = (host::name(), image.brokers.get(&image.node_id));
        let advertised = broker
            .iter()
            .flat_map(|it| &it.endpoints)
            .map(|it| it.host.as_str());
        let listed = image.settings.admin_allowed_hosts.split(',').map(str::trim);
        let mut names = ["localhost", &own, without_port(&self.address)]
            .into_iter()
            .chain(advertised)
            .chain(listed);
        match asked.parse::<IpAddr>().is_ok()
            || names.any(|name| !name.is_empty() && name.eq_ignore_ascii_case(asked))
        {
            true => Ok(()),
            false => Err(Response::error(
                StatusCode::FORBIDDEN,
                match self.port {
                    Port::Admin => {
                        "the Host header is not a name of this node: add it to admin.allowed.hosts, or set admin.login.enable"
                    }
                    Port::Registry => {
                        "the Host header is not a name of this node: add it to admin.allowed.hosts"
                    }
                },
            )),
        }
    }
}
