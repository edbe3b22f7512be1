//! Reads the provider's keys from a file, a JWKS endpoint or OIDC discovery, and keeps a copy for the next start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use url::Url;

use super::OAuthOptions;
use super::keys::KeySet;
use crate::security::endpoint::{self, Location, is_loopback};
use crate::security::read_text;
use crate::security::secret::decode;
use crate::security::tls::Pem;

const DISCOVERY_PATH: &str = "/.well-known/openid-configuration";

/// The keys that were last fetched.
#[derive(Serialize, Deserialize)]
struct Saved {
    url: String,
    issuer: String,
    jwks: String,
}

impl OAuthOptions {
    /// What is wrong with the files that the options name. The provider is not asked.
    pub fn check_files(&self) -> Result<(), String> {
        self.read_authorities()?
            .as_ref()
            .map(Pem::roots)
            .transpose()?;
        let Location::File(path) = &self.location else {
            return Ok(());
        };
        match KeySet::parse(&read_text(path)?)
            .map_err(|it| format!("{path:?}: {it}"))?
            .count()
        {
            0 => Err(format!(
                "{path:?} has no public RSA, EC or Ed25519 key for signatures"
            )),
            _ => Ok(()),
        }
    }

    fn read_authorities(&self) -> Result<Option<Pem>, String> {
        self.authorities.as_deref().map(Pem::read).transpose()
    }

    /// Returns the JWKS.
    pub(super) async fn fetch(&self) -> Result<String, String> {
        match &self.location {
            Location::File(path) => read_text(path),
            Location::Http(url) if url.path().ends_with(DISCOVERY_PATH) => {
                self.get(&self.discover(url).await?).await
            }
            Location::Http(url) => self.get(url).await,
        }
    }

    async fn get(&self, url: &Url) -> Result<String, String> {
        let client = endpoint::client_for(url, self.read_authorities()?.as_ref())?;
        match endpoint::send(client.get(url.clone()), endpoint::MAX_BODY_BYTES).await {
            Ok((status, body)) if status.is_success() => decode(&*body, url.as_str()),
            Ok((status, _)) => Err(format!("{url} answered {status}")),
            Err(cause) => Err(format!("cannot fetch {url}: {cause}")),
        }
    }

    async fn discover(&self, url: &Url) -> Result<Url, String> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: String,
        }
        let found: Discovery = serde_json::from_str(&self.get(url).await?).map_err(|_| {
            format!("{url} is not a discovery document with an issuer and a jwks_uri")
        })?;
        if found.issuer != self.expectations.issuer {
            return Err(format!(
                "{url} is of the issuer {:?}, and not of sasl.oauthbearer.expected.issuer",
                format!("{:.200}", found.issuer)
            ));
        }
        match Location::parse(&found.jwks_uri) {
            // A provider on another host must not have this one's files or local ports read.
            Ok(Location::Http(keys)) if is_loopback(url) || !is_loopback(&keys) => Ok(keys),
            _ => Err(format!(
                "the jwks_uri of {url} is not an https:// address of another host"
            )),
        }
    }

    /// The JWKS that [`Self::save`] has kept, if it is of this provider.
    pub(super) fn read_saved(&self, path: &Path) -> Option<String> {
        let saved: Saved = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (saved.url == self.url && saved.issuer == self.expectations.issuer).then_some(saved.jwks)
    }

    /// Blocks until the file is durable.
    pub(super) fn save(&self, path: &Path, jwks: String) -> io::Result<()> {
        let saved = Saved {
            url: self.url.clone(),
            issuer: self.expectations.issuer.clone(),
            jwks,
        };
        let draft = PathBuf::from(path).with_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(&saved)?)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}
