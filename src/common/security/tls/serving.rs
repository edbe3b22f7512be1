//! A node's certificate and authorities. They are read again when their files change, and files
//! that cannot be used leave the earlier ones in force.

use std::io;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

use super::pem::{Pem, identity};
use super::{PROVIDER, Trust, server_name};
use crate::config::{ClientAuth, TlsFiles};
use crate::security::TlsSession;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq, Eq)]
struct Contents {
    chain: Pem,
    key: Pem,
    client_authorities: Option<Pem>,
    cluster_authorities: Option<Pem>,
}

struct Configs {
    without_client_auth: Arc<ServerConfig>,
    /// Requests or requires the client's certificate, as `ssl.client.auth` says.
    with_client_auth: Arc<ServerConfig>,
    /// For HTTP, where a client may give a password instead.
    with_optional_client_auth: Arc<ServerConfig>,
    to_nodes: Option<Arc<ClientConfig>>,
    expiries: Vec<(&'static str, UnixTime)>,
}

impl Contents {
    fn read(files: &TlsFiles) -> Result<Self, String> {
        Ok(Self {
            chain: Pem::read(&files.certificate)?,
            key: Pem::read(&files.key)?,
            client_authorities: files.client_ca.as_deref().map(Pem::read).transpose()?,
            cluster_authorities: files.cluster_ca.as_deref().map(Pem::read).transpose()?,
        })
    }

    fn expiries(&self) -> Vec<(&'static str, UnixTime)> {
        let files = [
            ("tls-cert", Some(&self.chain)),
            ("tls-client-ca", self.client_authorities.as_ref()),
            ("cluster-tls-ca", self.cluster_authorities.as_ref()),
        ];
        let expiry = |(flag, file): (_, Option<&Pem>)| Some((flag, file?.expiry()?));
        files.into_iter().filter_map(expiry).collect()
    }

    fn configs(&self, files: &TlsFiles) -> Result<Configs, String> {
        let (identity, client_auth) = (identity(&self.chain, &self.key)?, files.client_auth);
        let builder = files
            .policy
            .server(identity.key.algorithm())
            .map_err(|it| self.key.error(it))?;
        let identity = Arc::new(SingleCertAndKey::from(identity));
        let serving = |verifier: Arc<dyn ClientCertVerifier>| {
            let mut config = builder
                .clone()
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(identity.clone());
            // Connections last long, and a resumed one would skip the check of its certificate.
            (config.session_storage, config.send_tls13_tickets) =
                (Arc::new(NoServerSessionStorage {}), 0);
            Arc::new(config)
        };
        let without_client_auth = serving(WebPkiClientVerifier::no_client_auth());
        let verifying = |is_optional: bool| match &self.client_authorities {
            Some(authorities) if client_auth != ClientAuth::None => {
                let verifier = WebPkiClientVerifier::builder_with_provider(
                    authorities.roots()?.into(),
                    PROVIDER.clone(),
                );
                let verifier = if is_optional {
                    verifier.allow_unauthenticated()
                } else {
                    verifier
                };
                verifier
                    .build()
                    .map(serving)
                    .map_err(|error| authorities.error(error))
            }
            _ => Ok(without_client_auth.clone()),
        };
        let (with_client_auth, with_optional_client_auth) = (
            verifying(client_auth == ClientAuth::Requested)?,
            verifying(true)?,
        );
        let trust = self
            .cluster_authorities
            .as_ref()
            .map(Trust::of)
            .transpose()?;
        Ok(Configs {
            without_client_auth,
            with_client_auth,
            with_optional_client_auth,
            expiries: self.expiries(),
            to_nodes: trust.map(|trust| Arc::new(trust.client_config())),
        })
    }
}

#[derive(Clone)]
pub struct Tls(Arc<RwLock<Arc<Configs>>>);

impl Tls {
    /// What is wrong with each of the files.
    pub fn problems(files: &TlsFiles) -> Vec<String> {
        let own = match [&files.certificate, &files.key].map(|it| Pem::read(it)) {
            [Ok(chain), Ok(key)] => {
                let fits = |it: CertifiedKey| {
                    files
                        .policy
                        .server(it.key.algorithm())
                        .map_err(|it| key.error(it))
                };
                Vec::from_iter(identity(&chain, &key).and_then(fits).err())
            }
            unread => unread.into_iter().filter_map(Result::err).collect(),
        };
        let authorities = files.client_ca.iter().chain(&files.cluster_ca);
        own.into_iter()
            .chain(authorities.filter_map(|it| Pem::read(it).and_then(|it| it.roots()).err()))
            .collect()
    }

    /// Starts a thread that watches the files.
    pub fn start(files: TlsFiles) -> Result<Self, String> {
        let contents = Contents::read(&files)?;
        let tls = Self(Arc::new(RwLock::new(Arc::new(contents.configs(&files)?))));
        let watcher = tls.clone();
        (std::thread::Builder::new().name("certificates".into()))
            .spawn(move || watcher.watch(&files, contents))
            .map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(tls)
    }

    fn watch(&self, files: &TlsFiles, mut current: Contents) {
        let mut reported = None;
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            let outcome = Contents::read(files).and_then(|found| {
                if found == current {
                    return found.chain.check_dates();
                }
                let configs = Arc::new(found.configs(files)?);
                *self.0.write().expect("no panic happens under this lock") = configs;
                current = found;
                tracing::info!(certificate = ?files.certificate, "reloaded the TLS files");
                Ok(())
            });
            let problem = outcome.err();
            if let Some(problem) = problem.as_ref().filter(|_| problem != reported) {
                tracing::error!("{problem}; TLS goes on with what it had loaded");
            }
            reported = problem;
        }
    }

    fn configs(&self) -> Arc<Configs> {
        self.0
            .read()
            .expect("no panic happens under this lock")
            .clone()
    }

    /// When the loaded certificates expire, by the flag that names each file.
    pub fn expiries(&self) -> Vec<(&'static str, UnixTime)> {
        self.configs().expiries.clone()
    }

    /// For a listener that asks clients for no certificate.
    pub fn server_config(&self, may_request_certificate: bool) -> Arc<ServerConfig> {
        let configs = self.configs();
        if may_request_certificate {
            &configs.with_optional_client_auth
        } else {
            &configs.without_client_auth
        }
        .clone()
    }

    /// Starts the server's side of a connection. `ssl.client.auth` applies only if
    /// `may_request_certificate` is set.
    pub fn accept(&self, may_request_certificate: bool) -> io::Result<Box<TlsSession>> {
        let configs = self.configs();
        let config = if may_request_certificate {
            &configs.with_client_auth
        } else {
            &configs.without_client_auth
        };
        ServerConnection::new(config.clone())
            .map(TlsSession::new)
            .map_err(io::Error::other)
    }

    /// Starts the client's side of a connection to another node.
    pub fn dial(&self, address: &str) -> io::Result<Box<TlsSession>> {
        let config = self
            .configs()
            .to_nodes
            .clone()
            .ok_or(io::ErrorKind::Unsupported)?;
        ClientConnection::new(config, server_name(address)?)
            .map(TlsSession::new)
            .map_err(io::Error::other)
    }
}
