//! An OAuth provider on loopback, which signs whatever a test asks for. The interoperability suite has a real one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::*;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::{Client, password_of};

pub fn now_s() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs() as i64
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub struct SigningKey {
    pub id: String,
    pair: EcdsaKeyPair,
}

impl SigningKey {
    pub fn new(id: &str) -> Self {
        let random = &SystemRandom::new();
        let document = EcdsaKeyPair::generate_pkcs8(&ES256, random).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(&ES256, document.as_ref(), random).unwrap();
        Self {
            id: id.into(),
            pair,
        }
    }

    pub fn public(&self) -> Value {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.id, "x": base64url(x), "y": base64url(y)})
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_with(&json!({"alg": "ES256", "kid": self.id}), claims)
    }

    pub fn sign_with(&self, header: &Value, claims: &Value) -> String {
        let signed = [header, claims]
            .map(|it| base64url(it.to_string()))
            .join(".");
        let signature = self
            .pair
            .sign(&SystemRandom::new(), signed.as_bytes())
            .unwrap();
        format!("{signed}.{}", base64url(signature))
    }
}

pub struct ProviderState {
    /// The last one signs.
    pub keys: Vec<SigningKey>,
    /// It answers 503.
    pub is_down: bool,
    /// Of the tokens from its token endpoint.
    pub lifetime_s: i64,
    /// The path of each request so far.
    pub requests: Vec<String>,
}

/// Its token endpoint gives a client the subject of its id, for the secret `password_of(id)`.
#[derive(Clone)]
pub struct Provider {
    pub url: String,
    state: Arc<Mutex<ProviderState>>,
}

impl Provider {
    pub fn started() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = ProviderState {
            keys: vec![SigningKey::new("first")],
            is_down: false,
            lifetime_s: 3600,
            requests: Vec::new(),
        };
        let provider = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::new(state.into()),
        };
        let serving = provider.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|it| _ = serving.answer(it))
        });
        provider
    }

    pub fn state(&self) -> MutexGuard<'_, ProviderState> {
        self.state.lock().unwrap()
    }

    pub fn count(&self, path: &str) -> usize {
        self.state()
            .requests
            .iter()
            .filter(|it| *it == path)
            .count()
    }

    /// For a broker to take its tokens, beside passwords.
    pub fn settings(&self) -> Vec<String> {
        vec![
            "sasl.enabled.mechanisms=OAUTHBEARER,SCRAM-SHA-256,SCRAM-SHA-512,PLAIN".into(),
            format!(
                "sasl.oauthbearer.jwks.endpoint.url={}/.well-known/openid-configuration",
                self.url
            ),
            format!("sasl.oauthbearer.expected.issuer={}", self.url),
            "sasl.oauthbearer.expected.audience=kafka".into(),
            "sasl.oauthbearer.groups.claim.name=groups".into(),
        ]
    }

    /// Those of a good token, but for `changes`, in which null removes a claim.
    pub fn claims(&self, user: &str, changes: Value) -> Value {
        let mut claims =
            json!({"iss": self.url, "aud": "kafka", "sub": user, "exp": now_s() + 3600});
        let fields = claims.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        claims
    }

    pub fn token_with(&self, user: &str, changes: Value) -> String {
        self.state()
            .keys
            .last()
            .unwrap()
            .sign(&self.claims(user, changes))
    }

    pub fn token(&self, user: &str) -> String {
        self.token_with(user, json!({}))
    }

    pub fn jwks(&self) -> Value {
        json!({"keys": Vec::from_iter(self.state().keys.iter().map(SigningKey::public))})
    }

    fn answer(&self, stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|it| !it.is_empty()));
        let header = |name: &str| head.iter().find_map(|it| it.strip_prefix(name));
        let length = header("content-length: ").map_or(0, |it| it.parse().unwrap());
        reader.read_exact(&mut vec![0; length]).ok()?;
        let path = head.first()?.split(' ').nth(1)?;
        self.state().requests.push(path.into());
        let is_down = self.state().is_down;
        let (status, body) = match path {
            _ if is_down => (503, json!({})),
            "/.well-known/openid-configuration" => (
                200,
                json!({"issuer": self.url, "jwks_uri": format!("{}/jwks", self.url)}),
            ),
            "/jwks" => (200, self.jwks()),
            "/token" => self
                .grant(header("authorization: Basic ")?)
                .map_or((401, json!({"error": "invalid_client"})), |it| (200, it)),
            _ => (404, json!({})),
        };
        write!(
            &stream,
            "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{body}"
        )
        .ok()
    }

    fn grant(&self, credentials: &str) -> Option<Value> {
        let pair = String::from_utf8(BASE64_STANDARD.decode(credentials).ok()?).ok()?;
        let (id, secret) = pair.split_once(':')?;
        let lifetime_s = self.state().lifetime_s;
        let token = self.token_with(id, json!({"exp": now_s() + 1 + lifetime_s}));
        let secret = secret
            .replace("%27", "'")
            .replace("%3A", ":")
            .replace('+', " ");
        (secret == password_of(id))
            .then(|| json!({"access_token": token, "expires_in": lifetime_s}))
    }
}

impl Client {
    /// Returns the session's lifetime in milliseconds. A refusal must take the two steps of RFC 7628.
    #[track_caller]
    pub fn try_oauth_message(&mut self, message: String) -> Option<i64> {
        let offer = self.call(&SaslHandshakeRequest {
            mechanism: "OAUTHBEARER".into(),
        });
        assert_eq!(offer.error_code, ErrorCode::NONE);
        let answer = self.send_token(message);
        assert_eq!(answer.error_code, ErrorCode::NONE, "{answer:?}");
        if answer.auth_bytes.is_empty() {
            return Some(answer.session_lifetime_ms);
        }
        assert_eq!(answer.auth_bytes, r#"{"status":"invalid_token"}"#);
        assert_eq!(
            self.send_token("\x01").error_code,
            ErrorCode::SASL_AUTHENTICATION_FAILED
        );
        self.assert_closed();
        None
    }

    #[track_caller]
    pub fn try_bearer(&mut self, token: &str) -> Option<i64> {
        self.try_oauth_message(format!("n,,\x01auth=Bearer {token}\x01\x01"))
    }

    #[track_caller]
    pub fn bearing(mut self, token: &str) -> Self {
        self.try_bearer(token).expect("the token is taken");
        self
    }
}
