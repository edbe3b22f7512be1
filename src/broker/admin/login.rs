//! Who is asking: a user with the password or the token that SASL would take, or nobody.
//!
//! Unless `admin.login.enable` says otherwise, a caller is let in only as a Kafka listener would let it in.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use base64::prelude::*;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST};
use ringlane_common::config::Mechanism;
use ringlane_common::security::Principal;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_runtime::{host, sleep};

use super::Admin;
use super::http::{Request, Response};
use super::reach::{self, Authentication};
use crate::audit::{Actor, Event};
use crate::server::{Verifiers, shown};

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub address: SocketAddr,
    /// The address of this host that it connected to.
    pub called: IpAddr,
}

/// A caller who has been let in.
pub(super) struct Visitor<'a> {
    principal: Principal,
    address: SocketAddr,
    admin: &'a Admin,
    image: &'a Image,
}

/// The name that was claimed, and why it was refused.
type Refusal = (String, String);

fn user_and_password(encoded: &str) -> Option<(String, String)> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    let (user, password) = pair.split_once(':')?;
    Some((user.into(), password.into()))
}

fn actor(user: &str, address: SocketAddr) -> Actor {
    Actor::client(user, address, "admin")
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
        let denial = || {
            Event::denial(
                actor(self.principal.user(), self.address),
                operation,
                resource,
                name,
            )
        };
        self.admin.options.audit.record(self.image, denial);
        if let Some(left_out) = self.admin.refusals.admit() {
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

impl Admin {
    pub(super) async fn identify<'a>(
        &'a self,
        request: &Request,
        caller: Caller,
        image: &'a Image,
    ) -> Result<Visitor<'a>, Response> {
        let (address, settings) = (caller.address, &image.settings);
        let needed = match settings.admin_login_enable {
            true => Some(Authentication::Password),
            false => reach::weakest(&self.options.kafka_listeners, address.ip(), caller.called)
                .filter(|_| settings.max_connections_from(address.ip()) > 0),
        };
        let principal = match (needed, &self.options.security.verifiers) {
            (Some(Authentication::Anonymous), _) => {
                self.check_host(request, image)?;
                Principal::anonymous(address.ip())
            }
            (Some(Authentication::Password), Some(verifiers)) => {
                self.log_in(request, address, verifiers, image).await?
            }
            _ => {
                return Err(Response::error(
                    StatusCode::UNAUTHORIZED,
                    "no Kafka listener lets this address in anonymously or by password: set admin.login.enable, and log in as a user",
                ));
            }
        };
        Ok(Visitor {
            principal,
            address,
            admin: self,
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
        self.options.audit.record(image, || match &outcome {
            Ok(principal) => {
                Event::login(actor(principal.user(), client), mechanism, Ok(principal))
            }
            Err((user, cause)) => Event::login(actor(user, client), mechanism, Err(cause.clone())),
        });
        let (user, cause) = match outcome {
            Ok(principal) => return Ok(principal),
            Err(refusal) => refusal,
        };
        if let Some(left_out) = self.refusals.admit() {
            tracing::warn!(%client, user = ?shown(&user), cause, left_out, "the admin port refused a login");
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
        let mut names = ["localhost", &own, without_port(&self.options.address)]
            .into_iter()
            .chain(advertised)
            .chain(listed);
        match asked.parse::<IpAddr>().is_ok()
            || names.any(|name| !name.is_empty() && name.eq_ignore_ascii_case(asked))
        {
            true => Ok(()),
            false => Err(Response::error(
                StatusCode::FORBIDDEN,
                "the Host header is not a name of this node: add it to admin.allowed.hosts, or set admin.login.enable",
            )),
        }
    }
}
