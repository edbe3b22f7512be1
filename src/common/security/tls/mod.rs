//! TLS 1.2 and 1.3, set up from PEM files. Every error names the file that caused it.

mod pem;
mod policy;
mod principal_rules;
mod serving;
mod stores;
mod subject;
mod trust;

use std::sync::{Arc, LazyLock};

pub use pem::Pem;
pub use policy::{CipherSuite, Policy};
pub use principal_rules::PrincipalRules;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, Error, InvalidMessage};
pub use serving::Tls;
pub use subject::subject;
use trust::Trust;

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with no further programs"
)]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
const HAS_VERSIONS: &str = "ring has cipher suites for both versions";

/// A client's side of TLS.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientTls {
    /// Without them it trusts the system's.
    pub authorities: Option<Pem>,
    /// A certificate and its key.
    pub identity: Option<(Pem, Pem)>,
    /// Whether a broker's certificate must have the name that was dialled.
    pub checks_name: bool,
}

impl Default for ClientTls {
    fn default() -> Self {
        Self {
            authorities: None,
            identity: None,
            checks_name: true,
        }
    }
}

impl ClientTls {
    pub fn config(&self) -> Result<Arc<ClientConfig>, String> {
        let mut trust = self
            .authorities
            .as_ref()
            .map_or_else(Trust::of_system, Trust::of)?;
        trust.checks_name = self.checks_name;
        let mut config = trust.client_config();
        if let Some((certificate, key)) = &self.identity {
            config.client_auth_cert_resolver =
                Arc::new(SingleCertAndKey::from(pem::identity(certificate, key)?));
        }
        Ok(Arc::new(config))
    }
}

/// The name that the certificate at `HOST:PORT` must have.
pub fn server_name(address: &str) -> std::io::Result<ServerName<'static>> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(std::io::Error::other)
}

/// Describes a TLS error, and says what to change where rustls gives only a code.
pub fn explain(error: &Error) -> String {
    let is_old = |cause: &rustls::OtherError| {
        cause.0.downcast_ref() == Some(&webpki::Error::UnsupportedCertVersion)
    };
    match error {
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => "the other end does not speak TLS".into(),
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => "the certificate is not from a trusted authority".into(),
        Error::InvalidCertificate(CertificateError::Other(cause)) if is_old(cause) => {
            "the certificate is X.509 version 1; sign it with an extension, such as subjectAltName, to get version 3".into()
        }
        Error::PeerIncompatible(cause) => format!("the two ends share no TLS version or cipher suite ({cause:?}): see ssl.enabled.protocols and ssl.cipher.suites"),
other => other.to_string(),
    }
}
