//! The admin port's HTTP/1.1 server, which is hyper's: GET and HEAD, one request to a connection.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{AbortHandle, Abortable};
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use ringlane_common::security::oauth::MAX_TOKEN_BYTES;
use ringlane_runtime::{Budget, sleep, spawn, timeout};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::Admin;
use super::login::Caller;

pub const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = MAX_TOKEN_BYTES + (16 << 10);
/// For a whole connection, so that silent clients give their places back.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(20);
pub(super) const TEXT: &str = "text/plain; charset=utf-8";
const PASSWORD_CHALLENGE: &str = "Basic realm=\"Ringlane\", charset=\"UTF-8\"";
const TOKEN_CHALLENGE: &str = "Bearer realm=\"Ringlane\"";
const COMMON_HEADERS: [(HeaderName, &str); 4] = [
    // Should users' text ever be taken for markup, it could still load and run nothing.
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
        base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    (header::ALLOW, "GET, HEAD"),
];

pub(super) struct Request(hyper::Request<Incoming>);

impl Request {
    /// Empty for a target that names a host, as a request to a proxy does. The check of the Host header would
    /// miss that name, so no route matches it.
    pub fn path(&self) -> &str {
        let uri = self.0.uri();
        uri.authority().map_or(uri.path(), |_| "")
    }

    pub fn header(&self, name: HeaderName) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(
            self.0.headers().get(name)?.as_bytes(),
        ))
    }

    /// Empty if it is not given.
    pub fn parameter(&self, name: &str) -> String {
        let mut pairs = form_urlencoded::parse(self.0.uri().query().unwrap_or_default().as_bytes());
        pairs
            .find(|(key, _)| key == name)
            .unwrap_or_default()
            .1
            .into()
    }
}

pub(super) struct Response {
    status: StatusCode,
    headers: Vec<(HeaderName, &'static str)>,
    body: String,
}

impl Response {
    pub fn ok(content_type: &'static str, body: impl Into<String>) -> Self {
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

impl From<Response> for hyper::Response<String> {
    fn from(
        Response {
            status,
            headers,
            body,
        }: Response,
    ) -> Self {
        let mut response = Self::new(body);
        *response.status_mut() = status;
        let headers = COMMON_HEADERS.into_iter().chain(headers);
        (response.headers_mut())
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// At the limit on connections the oldest one is closed, so that silent ones keep no probe out.
pub(super) async fn serve(admin: Rc<Admin>, listener: TcpListener) {
    // One descriptor is for the connection that waits for a permit.
    let permits = Budget::new(MAX_CONNECTIONS - 1);
    let by_arrival = Rc::new(RefCell::new(BTreeMap::<u64, AbortHandle>::new()));
    for number in 0.. {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        if permits.available() == 0
            && let Some((_, oldest)) = by_arrival.borrow_mut().pop_first()
        {
            oldest.abort();
        }
        let (permit, admin, by_arrival) =
            (permits.reserve(1).await, admin.clone(), by_arrival.clone());
        let (handle, registration) = AbortHandle::new_pair();
        by_arrival.borrow_mut().insert(number, handle);
        spawn(async move {
            timeout(
                CONNECTION_TIMEOUT,
                Abortable::new(serve_socket(&admin, socket), registration),
            )
            .await;
            by_arrival.borrow_mut().remove(&number);
            drop(permit);
        });
    }
}

async fn serve_socket(admin: &Admin, socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let caller = Caller {
        address: socket.peer_addr()?,
        called: socket.local_addr()?.ip(),
    };
    match &admin.options.security.tls {
        Some(tls) => {
            let stream = TlsAcceptor::from(tls.server_config())
                .accept(socket)
                .await?;
            serve_stream(admin, stream, caller).await
        }
        None => serve_stream(admin, socket, caller).await,
    }
}

async fn serve_stream(
    admin: &Admin,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: Caller,
) -> io::Result<()> {
    let answer = |request: hyper::Request<Incoming>| async move {
        let (Ok(response) | Err(response)) = match *request.method() {
            Method::GET | Method::HEAD => admin.answer(&Request(request), caller).await,
            _ => Err(Response::error(
                StatusCode::METHOD_NOT_ALLOWED,
                "only GET and HEAD are allowed",
            )),
        };
        Ok::<hyper::Response<String>, Infallible>(response.into())
    };
    http1::Builder::new()
        .keep_alive(false)
        // A script may close its sending side once it has written the request, as `nc` does.
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service_fn(answer))
        .await
        .map_err(io::Error::other)
}
