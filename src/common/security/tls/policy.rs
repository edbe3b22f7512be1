//! `ssl.enabled.protocols` and `ssl.cipher.suites`.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::version::{TLS12, TLS13};
use rustls::{
    ConfigBuilder, ServerConfig, SignatureAlgorithm, SupportedCipherSuite, WantsVerifier,
};

use super::PROVIDER;
use crate::config::{BrokerSettings, Kind, TlsVersion, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CipherSuite(SupportedCipherSuite);

impl Eq for CipherSuite {}

impl CipherSuite {
    fn all() -> impl Iterator<Item = Self> {
        PROVIDER.cipher_suites.iter().copied().map(Self)
    }

    /// As IANA and Java spell it.
    fn name(self) -> String {
        format!("{:?}", self.0.suite()).replace("TLS13_", "TLS_")
    }

    fn version(self) -> TlsVersion {
        match self.0 {
            SupportedCipherSuite::Tls12(_) => TlsVersion::V1_2,
            SupportedCipherSuite::Tls13(_) => TlsVersion::V1_3,
        }
    }
}

impl Value for CipherSuite {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        Self::all().find(|it| it.name().eq_ignore_ascii_case(text))
    }

    fn expected() -> String {
        Vec::from_iter(Self::all().map(Self::name)).join(" or ")
    }
}

/// The cipher suites that a node's ports accept. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy(Vec<CipherSuite>);

impl Default for Policy {
    fn default() -> Self {
        Self(CipherSuite::all().collect())
    }
}

impl Policy {
    pub fn from_settings(settings: &BrokerSettings) -> Result<Self, &'static str> {
        let mut policy = match &settings.ssl_cipher_suites[..] {
            [] => Self::default(),
            listed => Self(listed.into()),
        };
        policy
            .0
            .retain(|it| settings.ssl_enabled_protocols.contains(&it.version()));
        match policy.0.is_empty() {
            true => Err("no version in ssl.enabled.protocols has a suite in ssl.cipher.suites"),
            false => Ok(policy),
        }
    }

    /// A version without a suite for the key is left out, since a client would choose it and then fail.
    pub(super) fn server(
        &self,
        key: SignatureAlgorithm,
    ) -> Result<ConfigBuilder<ServerConfig, WantsVerifier>, &'static str> {
        let suites = self.0.iter().map(|it| it.0);
        let cipher_suites =
            Vec::from_iter(suites.filter(|it| it.usable_for_signature_algorithm(key)));
        let versions = [&TLS12, &TLS13].into_iter();
        let versions = Vec::from_iter(
            versions.filter(|&it| cipher_suites.iter().any(|suite| suite.version() == it)),
        );
        let provider = CryptoProvider {
            cipher_suites,
            ..CryptoProvider::clone(&PROVIDER)
        };
        ServerConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&versions)
            .map_err(|_| "no suite in ssl.cipher.suites goes with this kind of key")
    }
}
