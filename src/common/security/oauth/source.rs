//! A client's tokens: read from a file, or fetched with client credentials (RFC 6749, section 4.4).

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::lock::Mutex;
use jsonwebtoken::dangerous::insecure_decode_claims;
use ringlane_runtime::{start_service_thread, wall_ms};
use serde_json::Value;
use url::Url;

use super::message::first_message;
use crate::security::endpoint::{self, Location};
use crate::security::read_secret;
use crate::security::tls::Pem;

/// For a token of which neither the provider nor its claims tell the expiry.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(60);
const LONGEST_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct TokenOptions {
    /// Of a token endpoint, or of a file that holds a token.
    pub url: String,
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scope: Option<String>,
    /// For the endpoint. Without them it trusts the system's.
    pub authorities: Option<Pem>,
    /// Each as KEY=VALUE (KIP-342).
    pub extensions: Vec<String>,
}

struct Cached {
    token: Result<String, String>,
    renew_at: Instant,
    expires_at: Instant,
}

/// It works on any thread. Its clones share one token.
#[derive(Clone)]
pub struct TokenSource {
    options: Arc<TokenOptions>,
    location: Location,
    cached: Arc<Mutex<Option<Cached>>>,
}

impl TokenOptions {
    pub fn for_file(path: &Path) -> Result<Self, String> {
        let url = std::path::absolute(path)
            .ok()
            .and_then(|it| Url::from_file_path(it).ok());
        let url = url
            .ok_or_else(|| format!("{path:?} is not the name of a file"))?
            .into();
        Ok(Self {
            url,
            ..Self::default()
        })
    }

    /// Returns the token and its lifetime.
    async fn request(&self, url: &Url) -> Result<(String, Duration), String> {
        let client = endpoint::client_for(url, self.authorities.as_ref())?;
        let scope = self.scope.iter().map(|it| ("scope", it.as_str()));
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(
                [("grant_type", "client_credentials")]
                    .into_iter()
                    .chain(scope),
            )
            .finish();
        let encoded = |text: &Option<String>| {
            String::from_iter(form_urlencoded::byte_serialize(
                text.as_deref().unwrap_or_default().as_bytes(),
            ))
        };
        let request = (client.post(url.clone()))
            .basic_auth(encoded(&self.client_id), Some(encoded(&self.client_secret)))
            .header("content-type", "application/x-www-form-urlencoded")
            .body(body);
        let (status, body) = endpoint::send(request, endpoint::MAX_BODY_BYTES)
            .await
            .map_err(|it| format!("cannot reach {url}: {it}"))?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let Some(token) = answer["access_token"]
            .as_str()
            .filter(|_| status.is_success())
        else {
            let code = answer["error"]
                .as_str()
                .map_or("no access_token".into(), |it| {
                    format!("{:?}", format!("{it:.64}"))
                });
            return Err(format!("{url} answered {status}, with {code}"));
        };
        let by_claim = || {
            Some(
                insecure_decode_claims::<Value>(token).ok()?["exp"].as_f64()?
                    - wall_ms() as f64 / 1000.0,
            )
        };
        let seconds = answer["expires_in"].as_f64().or_else(by_claim);
        let lifetime = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        Ok((
            token.into(),
            lifetime.unwrap_or(ASSUMED_LIFETIME).min(LONGEST_LIFETIME),
        ))
    }
}

impl TokenSource {
    pub fn new(options: TokenOptions) -> Result<Self, String> {
        let location =
            Location::parse(&options.url).map_err(|it| format!("the token's URL {it}"))?;
        if matches!(location, Location::Http(_))
            && (options.client_id.is_none() || options.client_secret.is_none())
        {
            return Err("a token endpoint needs a client id and a client secret".into());
        }
        let is_sound = |it: &String| {
            let (key, value) = it.split_once('=').unwrap_or_default();
            !matches!(key, "" | "auth")
                && key.bytes().all(|it| it.is_ascii_alphabetic())
                && !value.contains(char::is_control)
        };
        if !options.extensions.iter().all(is_sound) {
            return Err("a SASL extension must be KEY=VALUE, with a key of letters".into());
        }
        Ok(Self {
            options: options.into(),
            location,
            cached: Arc::default(),
        })
    }

    pub fn options(&self) -> &TokenOptions {
        &self.options
    }

    /// The file that the token is read from, if it is.
    pub fn file(&self) -> Option<&Path> {
        match &self.location {
            Location::File(path) => Some(path),
            Location::Http(_) => None,
        }
    }

    pub(in crate::security) async fn first_message(&self) -> Result<String, String> {
        Ok(first_message(
            &self.token().await?,
            &self.options.extensions,
        ))
    }

    /// A file is read each time. A fetched token is renewed after half its life, and serves on while that fails.
    pub async fn token(&self) -> Result<String, String> {
        let (mut cached, began) = (self.cached.lock().await, Instant::now());
        if let Some(fresh) = cached.as_ref().filter(|it| began < it.renew_at) {
            return fresh.token.clone();
        }
        let renewed = match (self.obtain().await, cached.take(), Instant::now()) {
            (Ok((token, lifetime)), ..) => Cached {
                token: Ok(token),
                renew_at: began + lifetime / 2,
                expires_at: began + lifetime,
            },
            (Err(_), Some(old), now) if now < old.expires_at => Cached {
                renew_at: now + RETRY_AFTER,
                ..old
            },
            (Err(problem), _, now) => Cached {
                token: Err(problem),
                renew_at: now + RETRY_AFTER,
                expires_at: now,
            },
        };
        cached.insert(renewed).token.clone()
    }

    /// On a thread of its own, since the caller may be a shard.
    async fn obtain(&self) -> Result<(String, Duration), String> {
        let ((reply, outcome), options, location) = (
            oneshot::channel(),
            self.options.clone(),
            self.location.clone(),
        );
        let work = async move || {
            let _ = reply.send(match &location {
                Location::File(path) => read_secret(path).map(|it| (it, Duration::ZERO)),
                Location::Http(url) => options.request(url).await,
            });
        };
        start_service_thread("token", work).map_err(|it| it.to_string())?;
        let (token, lifetime) = outcome.await.map_err(|it| it.to_string())??;
        let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-._~+/=".contains(&it);
        match token.trim() {
            token if !token.is_empty() && token.bytes().all(is_allowed) => {
                Ok((token.into(), lifetime))
            }
            _ => Err(format!(
                "{} holds more than a token: it must have no quotes, JSON or \"Bearer\"",
                self.options.url
            )),
        }
    }
}
