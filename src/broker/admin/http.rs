//! As much of HTTP as the admin port needs: one request without a body, and one response.

use std::borrow::Cow;
use std::io::{self, IoSlice};

use ringlane_common::security::Channel;

const MAX_REQUEST_BYTES: usize = 16 << 10;
pub(super) const TEXT: &str = "text/plain; charset=utf-8";
pub(super) const UNAUTHORIZED: &str = "401 Unauthorized";
pub(super) const FORBIDDEN: &str = "403 Forbidden";
pub(super) const NOT_FOUND: &str = "404 Not Found";
pub(super) const UNAVAILABLE: &str = "503 Service Unavailable";
const CHALLENGE: &str = "WWW-Authenticate: Basic realm=\"Ringlane\", charset=\"UTF-8\"\r\n";
/// Should users' text ever be taken for markup, it could still load and run nothing.
const ALWAYS: &str = "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n\
    X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nAllow: GET, HEAD\r\nConnection: close\r\n";

#[derive(Default)]
pub(super) struct Request {
    pub is_head: bool,
    pub path: String,
    query: String,
    pub host: Option<String>,
    pub authorization: Option<String>,
}

pub(super) struct Response {
    pub status: &'static str,
    kind: &'static str,
    body: Cow<'static, str>,
}

impl Request {
    /// The inner error is the answer to something that is no acceptable request.
    pub async fn read(stream: &Channel) -> io::Result<Result<Self, Response>> {
        let mut bytes = Vec::with_capacity(MAX_REQUEST_BYTES);
        loop {
            if stream.read_into(&mut bytes, MAX_REQUEST_BYTES).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut parsed = httparse::Request::new(&mut headers);
            match parsed.parse(&bytes) {
                Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => {}
                Ok(httparse::Status::Complete(_)) => return Ok(Self::of(&parsed)),
                _ => {
                    return Ok(Err(Response::refusal(
                        "400 Bad Request",
                        "not an HTTP request of at most 16 KiB",
                    )));
                }
            }
        }
    }

    fn of(parsed: &httparse::Request) -> Result<Self, Response> {
        if !matches!(parsed.method, Some("GET" | "HEAD")) {
            return Err(Response::refusal(
                "405 Method Not Allowed",
                "only GET and HEAD are allowed",
            ));
        }
        let header = |name: &str| {
            let found = parsed
                .headers
                .iter()
                .find(|it| it.name.eq_ignore_ascii_case(name))?;
            Some(String::from_utf8_lossy(found.value).into_owned())
        };
        let target = parsed.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Ok(Self {
            is_head: parsed.method == Some("HEAD"),
            path: path.into(),
            query: query.into(),
            host: header("host"),
            authorization: header("authorization"),
        })
    }

    /// Empty if it is not given.
    pub fn parameter(&self, name: &str) -> String {
        let mut pairs = form_urlencoded::parse(self.query.as_bytes());
        pairs
            .find(|(key, _)| key == name)
            .unwrap_or_default()
            .1
            .into()
    }
}

impl Response {
    pub fn ok(kind: &'static str, body: impl Into<Cow<'static, str>>) -> Self {
        Self {
            status: "200 OK",
            kind,
            body: body.into(),
        }
    }

    pub fn refusal(status: &'static str, reason: impl std::fmt::Display) -> Self {
        Self {
            status,
            kind: TEXT,
            body: format!("{reason}\n").into(),
        }
    }

    pub async fn send(self, stream: &Channel, is_head: bool) -> io::Result<()> {
        let Self { status, kind, body } = self;
        let challenge = if status == UNAUTHORIZED {
            CHALLENGE
        } else {
            ""
        };
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n{challenge}{ALWAYS}\r\n{}",
            body.len(),
            if is_head { "" } else { &body },
        );
        let mut rest = response.as_bytes();
        while !rest.is_empty() {
            rest = &rest[stream.write(&[IoSlice::new(rest)]).await?..];
        }
        Ok(())
    }
}
