//! Requests and responses.

use std::borrow::Cow;

use bytes::Bytes;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::header::{self, HeaderName, HeaderValue};

pub const TEXT: &str = "text/plain; charset=utf-8";
const PASSWORD_CHALLENGE: &str = "Basic realm=\"Ringlane\", charset=\"UTF-8\"";
const TOKEN_CHALLENGE: &str = "Bearer realm=\"Ringlane\"";
const COMMON_HEADERS: [(HeaderName, &str); 3] = [
    // Should users' text ever be taken for markup, it could still load and run nothing.
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
        base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

pub struct Request(pub hyper::http::request::Parts);

impl Request {
    /// Empty for a target that names a host, as a request to a proxy does. The check of the Host header would
    /// miss that name, so no route matches it.
    pub fn path(&self) -> &str {
        let uri = &self.0.uri;
        uri.authority().map_or(uri.path(), |_| "")
    }

    pub fn header(&self, name: HeaderName) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(
            self.0.headers.get(name)?.as_bytes(),
        ))
    }

    /// Empty if it is not given.
    pub fn parameter(&self, name: &str) -> String {
        let mut pairs = form_urlencoded::parse(self.0.uri.query().unwrap_or_default().as_bytes());
        pairs
            .find(|(key, _)| key == name)
            .unwrap_or_default()
            .1
            .into()
    }
}

pub struct Response {
    pub status: StatusCode,
    pub headers: Vec<(HeaderName, &'static str)>,
    pub body: Bytes,
}

impl Response {
    pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self {
            status: StatusCode::OK,
            headers: vec![(header::CONTENT_TYPE, content_type)],
            body: body.into(),
        }
    }

    pub fn error(status: StatusCode, reason: impl std::fmt::Display) -> Self {
        Self {
            status,
            ..Self::ok(TEXT, format!("{reason}\n"))
        }
    }

    /// Asks for a login.
    pub fn challenge(takes_passwords: bool, takes_tokens: bool) -> Self {
        let offers = [
            (
                takes_passwords,
                PASSWORD_CHALLENGE,
                "a user's name and password",
            ),
            (takes_tokens, TOKEN_CHALLENGE, "a bearer token"),
        ];
        let offers = offers.iter().filter(|it| it.0);
        let needs = Vec::from_iter(offers.clone().map(|it| it.2)).join(", or ");
        let mut response = Self::error(StatusCode::UNAUTHORIZED, format!("this needs {needs}"));
        response
            .headers
            .extend(offers.map(|it| (header::WWW_AUTHENTICATE, it.1)));
        response
    }
}

impl From<Response> for hyper::Response<Full<Bytes>> {
    fn from(
        Response {
            status,
            headers,
            body,
        }: Response,
    ) -> Self {
        let mut response = Self::new(Full::new(body));
        *response.status_mut() = status;
        let headers = COMMON_HEADERS.into_iter().chain(headers);
        (response.headers_mut())
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
