//! The options of `ringlane serve` that name certificates and secrets.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use super::serve::ListenerSpec;
use super::sources::Sources;
use super::table::BrokerSettings;
use super::value::{ClientAuth, Mechanism, items};
use crate::security::oauth::OAuthOptions;
use crate::security::tls::Policy;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Security")]
pub(super) struct SecurityFlags {
    /// This node's certificate in PEM, followed by any intermediate ones
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<String>,
    /// Ask clients of ssl listeners for certificates from these authorities
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<String>,
    /// Use TLS between nodes, whose certificates come from these authorities
    #[arg(long, value_name = "FILE")]
    cluster_tls_ca: Option<String>,
    /// Admit only nodes that have the secret in this file
    #[arg(long, value_name = "FILE")]
    cluster_secret: Option<String>,
    /// While the secret is being changed: also admit nodes that have the one in this file
    #[arg(long, value_name = "FILE")]
    cluster_previous_secret: Option<String>,
    /// While they are being turned on or off: also admit nodes that lack secret, tls, or secret,tls
    #[arg(long, value_name = "LIST")]
    cluster_optional: Option<String>,
}

impl SecurityFlags {
    pub fn by_name(&self) -> [(&'static str, &Option<String>); 7] {
        [
            ("tls-cert", &self.tls_cert),
            ("tls-key", &self.tls_key),
            ("tls-client-ca", &self.tls_client_ca),
            ("cluster-tls-ca", &self.cluster_tls_ca),
            ("cluster-secret", &self.cluster_secret),
            ("cluster-previous-secret", &self.cluster_previous_secret),
            ("cluster-optional", &self.cluster_optional),
        ]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
    pub client_auth: ClientAuth,
    pub cluster_ca: Option<PathBuf>,
    pub policy: Policy,
}

/// A name and a password, which is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct FirstUser(pub (String, String));

impl fmt::Debug for FirstUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

/// The protections that this node uses with nodes that have them, but does not require.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OptionalProtection {
    pub secret: bool,
    pub tls: bool,
}

impl OptionalProtection {
    fn parse(list: &str) -> Result<Self, String> {
        items(list).try_fold(Self::default(), |so_far, item| match item {
            "secret" => Ok(Self {
                secret: true,
                ..so_far
            }),
            "tls" => Ok(Self {
                tls: true,
                ..so_far
            }),
            _ => Err("secret, tls, or secret,tls".into()),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecurityOptions {
    pub tls: Option<TlsFiles>,
    pub cluster_secret: Option<PathBuf>,
    pub cluster_previous_secret: Option<PathBuf>,
    pub cluster_optional: OptionalProtection,
    pub first_user: Option<FirstUser>,
    /// Present if OAUTHBEARER is enabled.
    pub oauth: Option<OAuthOptions>,
}

impl SecurityOptions {
    pub(super) fn take(sources: &mut Sources) -> Self {
        let (client_ca, cluster_ca) = (
            sources.take_path("tls.client.ca"),
            sources.take_path("cluster.tls.ca"),
        );
        let has_cluster_tls = cluster_ca.is_some();
        let tls = match (sources.take_path("tls.cert"), sources.take_path("tls.key")) {
            (Some(certificate), Some(key)) => Some(TlsFiles {
                certificate,
                key,
                client_auth: client_ca
                    .as_ref()
                    .map_or(ClientAuth::None, |_| ClientAuth::Required),
                client_ca,
                cluster_ca,
                policy: Policy::default(),
            }),
            (None, None) if client_ca.is_none() && cluster_ca.is_none() => None,
            _ => {
                sources.refuse_unless(OF_TLS, "TLS", NEEDS_FILES);
                None
            }
        };
        let cluster_secret = sources.take_path("cluster.secret");
        let cluster_previous_secret = sources.take_path("cluster.previous.secret");
        let cluster_optional = sources
            .take("cluster.optional", OptionalProtection::parse)
            .unwrap_or_default();
        if cluster_secret.is_none() && cluster_previous_secret.is_some() {
            sources.refuse_unless(
                &["cluster.secret"],
                "--cluster-previous-secret",
                NEEDS_SECRET,
            );
        }
        if cluster_secret.is_none() && cluster_optional.secret {
            sources.refuse_unless(
                &["cluster.secret"],
                "--cluster-optional secret",
                NEEDS_SECRET,
            );
        }
        if !has_cluster_tls && cluster_optional.tls {
            sources.refuse_unless(
                &["cluster.tls.ca"],
                "--cluster-optional tls",
                "it needs --cluster-tls-ca",
            );
        }
        let first_user = sources.take_secret("bootstrap.user", |text| match text.split_once(':') {
            Some((name, password)) if !name.is_empty() && !password.is_empty() => {
                Ok(FirstUser((name.into(), password.into())))
            }
            _ => Err("the first user must be given as NAME:PASSWORD".into()),
        });
        Self {
            tls,
            cluster_secret,
            cluster_previous_secret,
            cluster_optional,
            first_user,
            oauth: None,
        }
    }

    /// Applies the settings of TLS and OAuth, and refuses what would leave a port less protected than was asked.
    pub(super) fn reconcile(
        &mut self,
        listeners: &[ListenerSpec],
        settings: &BrokerSettings,
        sources: &mut Sources,
    ) {
        for spec in listeners
            .iter()
            .filter(|spec| spec.scheme.has_tls() && self.tls.is_none())
        {
            sources.refuse_unless(
                OF_TLS,
                format!("--listen {}://{}", spec.scheme.name(), spec.bind),
                NEEDS_FILES,
            );
        }
        if settings.registry_tls_enable == Some(true) && self.tls.is_none() {
            sources.refuse_unless(OF_TLS, "registry.tls.enable", NEEDS_FILES);
        }
        if settings.admin_tls_enable && self.tls.is_none() {
            sources.refuse_unless(OF_TLS, "admin.tls.enable", NEEDS_FILES);
        }
        if settings.admin_metrics_login_enable && !settings.admin_login_enable {
            sources.refuse(
                "admin.metrics.login.enable",
                "it needs admin.login.enable=true",
            );
        }
        if settings.sasl_enabled_mechanisms.is_empty() {
            sources.refuse("sasl.enabled.mechanisms", "it names no mechanism");
        }
        if settings
            .sasl_enabled_mechanisms
            .contains(&Mechanism::OAuthBearer)
        {
            match OAuthOptions::from_settings(settings) {
                Ok(options) => self.oauth = Some(options),
                Err(problems) => problems
                    .into_iter()
                    .for_each(|it| sources.refuse("OAUTHBEARER", it)),
            }
        }
        match (Policy::from_settings(settings), &mut self.tls) {
            (Ok(policy), Some(files)) => files.policy = policy,
            (Ok(_), None) => {}
            (Err(problem), _) => sources.refuse("TLS", problem),
        }
        match (settings.ssl_client_auth, &mut self.tls) {
            (Some(chosen), Some(files)) if files.client_ca.is_some() => files.client_auth = chosen,
            (None | Some(ClientAuth::None), _) => {}
            _ => sources.refuse_unless(
                &["tls.client.ca"],
                "ssl.client.auth",
                "it needs --tls-client-ca",
            ),
        }
    }

    pub fn requires_certificates(&self) -> bool {
        self.tls
            .as_ref()
            .is_some_and(|files| files.client_auth == ClientAuth::Required)
    }
}

impl BrokerSettings {
    /// `max.connections.per.ip`, or the address's override.
    pub fn max_connections_from(&self, address: IpAddr) -> u32 {
        let own = (self.max_connections_per_ip_overrides.0).get(&address.to_canonical());
        own.map_or(self.max_connections_per_ip as u32, |limit| *limit)
    }
}

const OF_TLS: &[&str] = &["tls.cert", "tls.key"];
const NEEDS_FILES: &str = "it needs both --tls-cert and --tls-key";
const NEEDS_SECRET: &str = "it needs --cluster-secret";
