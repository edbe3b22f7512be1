//! A Kafka client's `client.properties`: where the brokers are, whom to trust, and how to log in. It knows the names
//! of both the Java client and librdkafka.

use std::collections::BTreeMap;
use std::path::Path;

use super::properties;
use super::value::{Scheme, items};
use crate::security::Login;
use crate::security::tls::{ClientTls, Pem};

/// Names that are common in such files, and that change nothing that a command shows or writes.
const HARMLESS: [&str; 11] = [
    "client.id",
    "client.dns.lookup",
    "acks",
    "retries",
    "retry.backoff.ms",
    "session.timeout.ms",
    "request.timeout.ms",
    "default.api.timeout.ms",
    "ssl.protocol",
    "ssl.keystore.type",
    "ssl.truststore.type",
];

#[derive(Default)]
pub struct ClientProperties {
    pub bootstrap: Vec<String>,
    pub tls: Option<ClientTls>,
    pub login: Option<Login>,
    /// For a schema registry: USER:PASSWORD, and whether it takes the brokers' login instead.
    pub registry_user_info: Option<String>,
    pub registry_shares_login: bool,
    /// The names that have no effect.
    pub ignored: Vec<String>,
}

/// What has yet to be read. No error repeats a secret.
pub(super) struct Unread(pub BTreeMap<String, String>);

impl ClientProperties {
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut file = Unread(
            properties::read(path)?
                .into_iter()
                .map(|it| (it.name, it.value))
                .collect(),
        );
        file.client()
            .map_err(|problem| format!("{path:?}: {problem}"))
    }
}

impl Unread {
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).filter(|it| !it.is_empty())
    }

    fn of_registry(&mut self, name: &str) -> Option<String> {
        self.take(&format!("schema.registry.{name}"))
            .or(self.take(name))
    }

    fn client(&mut self) -> Result<ClientProperties, String> {
        let has = |prefix| self.0.keys().any(|it| it.starts_with(prefix));
        let is_secured = has("sasl.") || has("ssl.");
        if has("config.providers") {
            return Err("config.providers is not supported: write the values in the file".into());
        }
        let scheme = match self.take("security.protocol") {
            None if is_secured => {
                return Err("it has settings for TLS or SASL, but no security.protocol".into());
            }
            None => Scheme::Plaintext,
            Some(name) => Scheme::from_name(&name)
                .ok_or("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")?,
        };
        let servers = self.take("bootstrap.servers").unwrap_or_default();
        Ok(ClientProperties {
            bootstrap: items(&servers)
                .map(|it| it.rsplit("://").next().unwrap_or(it).into())
                .collect(),
            tls: scheme.has_tls().then(|| self.tls()).transpose()?,
            login: scheme.has_sasl().then(|| self.login()).transpose()?,
            registry_user_info: self.of_registry("basic.auth.user.info"),
            registry_shares_login: ["basic", "bearer"]
                .map(|it| self.of_registry(&format!("{it}.auth.credentials.source")))
                .iter()
                .flatten()
                .any(|it| it.ends_with("_INHERIT")),
            ignored: self
                .0
                .keys()
                .filter(|it| !HARMLESS.contains(&it.as_str()))
                .cloned()
                .collect(),
        })
    }

    /// The PEM that the setting `inline` holds, or else the store that one of `locations` names.
    fn pem(
        &mut self,
        inline: [&str; 2],
        locations: [&str; 2],
        password: Option<&str>,
        is_trust: bool,
    ) -> Result<Option<Pem>, String> {
        let text = inline
            .into_iter()
            .find_map(|name| Some(Pem::inline(name, &self.take(name)?)));
        let stored = locations.into_iter().find_map(|name| self.take(name));
        let stored = stored
            .filter(|_| text.is_none())
            .map(|path| Pem::read_store(Path::new(&path), password, is_trust));
        Ok(text.or(stored.transpose()?))
    }

    fn tls(&mut self) -> Result<ClientTls, String> {
        let [trust_password, store_password, key_password] = [
            "ssl.truststore.password",
            "ssl.keystore.password",
            "ssl.key.password",
        ]
        .map(|it| self.take(it));
        let authorities = self.pem(
            ["ssl.truststore.certificates", "ssl.ca.pem"],
            ["ssl.truststore.location", "ssl.ca.location"],
            trust_password.as_deref(),
            true,
        )?;
        let chain = self.pem(
            ["ssl.keystore.certificate.chain", "ssl.certificate.pem"],
            ["ssl.certificate.location", "ssl.keystore.location"],
            store_password.as_deref(),
            false,
        )?;
        let key = self.pem(
            ["ssl.keystore.key", "ssl.key.pem"],
            ["ssl.key.location"; 2],
            None,
            false,
        )?;
        let identity = match (chain, key) {
            (None, None) => None,
            (None, Some(_)) => return Err("it has a key, but no certificate".into()),
            (Some(chain), key) => Some((
                chain.clone(),
                key.unwrap_or(chain).decrypted(key_password.as_deref())?,
            )),
        };
        let algorithm = self.0.remove("ssl.endpoint.identification.algorithm");
        Ok(ClientTls {
            authorities,
            identity,
            checks_name: algorithm.is_none_or(|it| !it.is_empty() && it != "none"),
        })
    }
}
