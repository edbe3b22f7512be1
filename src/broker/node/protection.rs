//! Loads what the security options name, and warns of ports that they leave open.

use std::net::TcpListener;

use ringlane_common::config::{BrokerSettings, ListenerSpec, Mechanism, Startup};
use ringlane_common::security::oauth::{KeyKeeper, TokenVerifier};
use ringlane_common::security::scram::Hash;
use ringlane_common::security::tls::Tls;
use ringlane_common::security::{Hasher, User, Workers, check_user_name};

use super::Failure;
use crate::controller::{ControllerLink, ControllerReply, ControllerRequest, ControllerResponse};
use crate::http::{Access, Authentication, KafkaListener};
use crate::peer::{ClusterSecret, Guard};
use crate::server::{ListenerSecurity, Verifiers};

const CPUS_PER_HANDSHAKE_THREAD: usize = 2;
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

pub struct Protection {
    /// One for each listener.
    pub listeners: Vec<ListenerSecurity>,
    pub admin: ListenerSecurity,
    pub registry: ListenerSecurity,
    pub peers: Guard,
    pub tls: Option<Tls>,
    pub first_user: Option<User>,
    /// To be started once the data directory is locked.
    pub key_keeper: Option<KeyKeeper>,
}

pub fn is_exposed(listener: &TcpListener) -> bool {
    listener
        .local_addr()
        .is_ok_and(|address| !address.ip().to_canonical().is_loopback())
}

impl Protection {
    pub fn load(startup: &Startup, settings: &BrokerSettings) -> Result<Self, Failure> {
        let options = &startup.security;
        let tls = options.tls.clone().map(Tls::start).transpose()?;
        let has_logins = settings.admin_login_enable
            || startup.listeners.iter().any(|spec| spec.scheme.has_sasl());
        let oauth = options.oauth.clone().filter(|_| has_logins);
        let (tokens, key_keeper) = oauth.map(TokenVerifier::new).transpose()?.unzip();
        let verifiers = has_logins
            .then(Hasher::start)
            .transpose()?
            .map(|hasher| Verifiers { hasher, tokens });
        let threads = std::thread::available_parallelism()?
            .get()
            .div_ceil(CPUS_PER_HANDSHAKE_THREAD);
        let has_handshakes = startup.listeners.iter().any(|spec| spec.scheme.has_tls());
        let handshakes = has_handshakes
            .then(|| Workers::start("handshakes", threads))
            .transpose()?;
        let listener_security = |has_tls: bool, has_login: bool| ListenerSecurity {
            tls: tls.clone().filter(|_| has_tls),
            handshakes: handshakes.clone().filter(|_| has_tls),
            verifiers: verifiers.clone().filter(|_| has_login),
        };
        let first_user = |(name, password): &(String, String)| {
            check_user_name(name)
                .map_err(|problem| format!("RINGLANE_BOOTSTRAP_USER: {problem}"))?;
            let credentials = Hash::ALL.map(|hash| hash.credential_for(password)).into();
            Ok::<_, String>(User {
                name: name.clone(),
                is_super: true,
                credentials,
            })
        };
        let has_cluster_tls = options
            .tls
            .as_ref()
            .is_some_and(|files| files.cluster_ca.is_some());
        let secrets = [&options.cluster_secret, &options.cluster_previous_secret];
        let secrets = secrets
            .into_iter()
            .flatten()
            .map(|it| ClusterSecret::read(it));
        let peers = Guard::new(
            tls.clone().filter(|_| has_cluster_tls),
            secrets.collect::<Result<_, _>>()?,
            options.cluster_optional,
        );
        Ok(Self {
            listeners: startup
                .listeners
                .iter()
                .map(|spec| listener_security(spec.scheme.has_tls(), spec.scheme.has_sasl()))
                .collect(),
            admin: listener_security(settings.admin_tls_enable, has_logins),
            registry: listener_security(
                settings.registry_tls_enable.unwrap_or(has_handshakes),
                startup.listeners.iter().any(|spec| spec.scheme.has_sasl()),
            ),
            peers,
            key_keeper,
            first_user: options
                .first_user
                .as_ref()
                .map(|user| first_user(&user.0))
                .transpose()?,
            tls,
        })
    }
}

pub fn authentication(startup: &Startup, spec: &ListenerSpec) -> Authentication {
    if spec.scheme.has_sasl() {
        Authentication::Password
    } else if spec.scheme.has_tls() && startup.security.requires_certificates() {
        Authentication::Certificate
    } else {
        Authentication::Anonymous
    }
}

pub fn kafka_listeners(
    startup: &Startup,
    bound: &[TcpListener],
) -> std::io::Result<Vec<KafkaListener>> {
    let describe = |(spec, bound): (_, &TcpListener)| {
        Ok(KafkaListener {
            bound_to: bound.local_addr()?.ip(),
            authentication: authentication(startup, spec),
            takes_certificates: spec.scheme.has_tls() && !spec.scheme.has_sasl(),
        })
    };
    startup.listeners.iter().zip(bound).map(describe).collect()
}

pub fn warn_of_open_ports(
    startup: &Startup,
    settings: &BrokerSettings,
    listeners: &[TcpListener],
    admin: &TcpListener,
) {
    let mut exposed = Vec::new();
    for (spec, _) in startup
        .listeners
        .iter()
        .zip(listeners)
        .filter(|(_, bound)| is_exposed(bound))
    {
        let (listen, scheme) = (&spec.bind, spec.scheme);
        exposed.push(authentication(startup, spec));
        if exposed.ends_with(&[Authentication::Anonymous]) {
            tracing::warn!(
                listen,
                "listening beyond loopback without authentication: anyone who can reach this port is let in. See docs/security.md"
            );
        } else if !scheme.has_tls() {
            for (mechanism, secrets) in [
                (Mechanism::Plain, "passwords"),
                (Mechanism::OAuthBearer, "tokens"),
            ] {
                if settings.sasl_enabled_mechanisms.contains(&mechanism) {
                    let name = mechanism.name();
                    tracing::warn!(
                        listen,
                        "clients that choose {name} send their {secrets} unencrypted: use sasl_ssl, or take {name} out of sasl.enabled.mechanisms"
                    );
                }
            }
        }
    }
    let weakest = match settings.admin_login_enable {
        true => Some(Authentication::Password),
        false => exposed.into_iter().min(),
    }
    .filter(|_| is_exposed(admin));
    if weakest == Some(Authentication::Anonymous) {
        tracing::warn!(
            "the admin port listens beyond loopback without authentication: its console shows anyone what User:ANONYMOUS may read. See admin.login.enable"
        );
    } else if weakest == Some(Authentication::Password) && !settings.admin_tls_enable {
        tracing::warn!("the admin port takes passwords unencrypted: set admin.tls.enable");
    }
}

/// Returns once the shards can see the user, or the controller has said why there will be none.
pub async fn add_first_user(controller: &ControllerLink, user: &User) {
    loop {
        match controller
            .ask(ControllerRequest::User(Box::new(user.clone())), TIMEOUT)
            .await
        {
            Some(ControllerReply {
                response: ControllerResponse::ErrorResponse(refusal),
                ..
            }) => {
                return tracing::warn!(user = ?user.name, "ignoring RINGLANE_BOOTSTRAP_USER: {}", refusal.message);
            }
            Some(ControllerReply { index, .. }) => {
                let image = controller.until(move |image| image.index >= index).await;
                if image
                    .users
                    .get(&user.name)
                    .is_none_or(|found| !found.is_super)
                {
                    tracing::warn!(user = ?user.name, "ignoring RINGLANE_BOOTSTRAP_USER: the cluster has another first user");
                }
                return;
            }
            None => {}
        }
    }
}

pub fn warn_of_open_registry(access: &Access, listener: &TcpListener) {
    let reachable = access
        .kafka_listeners
        .iter()
        .filter(|it| !it.bound_to.to_canonical().is_loopback());
    match reachable
        .map(|it| it.authentication)
        .min()
        .filter(|_| is_exposed(listener))
    {
        Some(Authentication::Anonymous) => tracing::warn!(
            "the schema registry listens beyond loopback without authentication, as a Kafka listener does"
        ),
        Some(Authentication::Password) if access.security.tls.is_none() => tracing::warn!(
            "the schema registry takes passwords unencrypted: set registry.tls.enable"
        ),
        _ => {}
    }
}
