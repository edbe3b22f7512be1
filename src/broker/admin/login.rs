//! Who is asking: a user who logs in by HTTP Basic, with the same password as for SASL, or nobody.
//!
//! Unless `admin.login.enable` says otherwise, a caller is let in only as a Kafka listener would let it in.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use base64::prelude::*;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST};
use ringlane_common::security::Principal;
use ringlane_metadata::Image;
use ringlane_runtime::{host, sleep};

use super::Admin;
use super::http::{Request, Response};
use super::reach::{self, Authentication};

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub address: SocketAddr,
    /// The address of this host that it connected to.
    pub called: IpAddr,
}

fn user_and_password(authorization: &str) -> Option<(String, String)> {
    let (scheme, encoded) = authorization.split_once(' ')?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = pair
        .split_once(':')
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((user.into(), password.into()))
}

fn without_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    }
    .trim_matches(['[', ']'])
}

impl Admin {
    pub(super) async fn identify(
        &self,
        request: &Request,
        caller: Caller,
        image: &Image,
    ) -> Result<Principal, Response> {
        let (client, settings) = (caller.address, &image.settings);
        let needed = match settings.admin_login_enable {
            true => Some(Authentication::Password),
            false => reach::weakest(&self.options.kafka_listeners, client.ip(), caller.called)
                .filter(|_| settings.max_connections_from(client.ip()) > 0),
        };
        let hasher = match (needed, &self.options.security.hasher) {
            (Some(Authentication::Anonymous), _) => {
                self.check_host(request, image)?;
                return Ok(Principal::anonymous(client.ip()));
            }
            (Some(Authentication::Password), Some(hasher)) => hasher,
            _ => {
                return Err(Response::error(
                    StatusCode::UNAUTHORIZED,
                    "no Kafka listener lets this address in anonymously or by password: set admin.login.enable, and log in as a user",
                ));
            }
        };
        let unknown = || {
            Response::error(
                StatusCode::UNAUTHORIZED,
                "this needs a user's name and password",
            )
        };
        let login = request
            .header(AUTHORIZATION)
            .and_then(|it| user_and_password(&it));
        let (user, password) = login.ok_or_else(unknown)?;
        if hasher
            .is_password(&image.users, &user, password.as_bytes())
            .await
        {
            return Ok(Principal::new(&user, client.ip()));
        }
        if let Some(left_out) = self.refusals.admit() {
            tracing::warn!(%client, user = ?crate::server::shown(&user), left_out, "the admin port refused a login");
        }
        sleep(Duration::from_millis(
            image.settings.connection_failed_authentication_delay_ms as u64,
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
