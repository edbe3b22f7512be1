//! HTTP to the URLs that settings name: an OAuth provider's, and that of a registry that is mirrored.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::{Client, RequestBuilder, StatusCode, redirect};
use rustls::{ClientConfig, RootCertStore};
use url::{Host, Url};

use crate::security::tls::{ClientTls, PROVIDER, Pem};

/// A login may wait for discovery and then for the keys, and clients give it 10 s or more.
const TIMEOUT: Duration = Duration::from_secs(4);
/// Of a provider's answer.
pub(super) const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Location {
    File(PathBuf),
    Http(Url),
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

impl Location {
    /// The error follows the URL's name.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "must start with https:// or file:///";
        let url = Url::parse(text).map_err(|_| EXPECTED)?;
        match url.scheme() {
            _ if !url.username().is_empty() || url.password().is_some() => {
                Err("must hold no user name or password")
            }
            "file" => url
                .to_file_path()
                .map(Self::File)
                .map_err(|()| "must name a file by its absolute path, as file:///PATH"),
            "http" if !is_loopback(&url) => Err("may use http:// only on loopback: use https://"),
            "http" | "https" => Ok(Self::Http(url)),
            _ => Err(EXPECTED),
        }
    }
}

/// It follows no redirect. It uses the proxy of `HTTPS_PROXY`, except for loopback.
pub(super) fn client_for(url: &Url, authorities: Option<&Pem>) -> Result<Client, String> {
    client_with(url, || {
        ClientTls {
            authorities: authorities.cloned(),
            ..ClientTls::default()
        }
        .config()
    })
}

/// As [`client_for`]. `tls` is called only for HTTPS.
pub fn client_with(
    url: &Url,
    tls: impl FnOnce() -> Result<Arc<ClientConfig>, String>,
) -> Result<Client, String> {
    let tls = match url.scheme() {
        "https" => ClientConfig::clone(&*tls()?),
        // Plain HTTP must work on a host without certificates.
        _ => (ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions())
        .map_err(|it| it.to_string())?
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth(),
    };
    let builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(redirect::Policy::none())
        .user_agent(concat!("ringlane/", env!("CARGO_PKG_VERSION")))
        .timeout(TIMEOUT);
    let builder = if is_loopback(url) {
        builder.no_proxy()
    } else {
        builder
    };
    builder.build().map_err(root_cause)
}

pub async fn send(
    request: RequestBuilder,
    max_bytes: usize,
) -> Result<(StatusCode, Bytes), String> {
    let request = request.header("accept", "application/json");
    let (mut response, mut body) = (request.send().await.map_err(root_cause)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(root_cause)? {
        if body.len() + chunk.len() > max_bytes {
            return Err(format!("the answer is larger than {max_bytes} bytes"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok((response.status(), body.into()))
}

fn root_cause(error: reqwest::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
