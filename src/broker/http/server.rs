//! Accepts connections, runs TLS, and hands each request to a [`Site`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::future::{AbortHandle, Abortable};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use ringlane_common::security::oauth::MAX_TOKEN_BYTES;
use ringlane_common::security::tls::subject;
use ringlane_runtime::{Budget, now, sleep, spawn, timeout};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{Access, Caller, Port, Request, Response};

const MAX_HEAD_BYTES: usize = MAX_TOKEN_BYTES + (16 << 10);
const RETRY_AFTER: Duration = Duration::from_millis(20);

pub trait Site: 'static {
    const MAX_CONNECTIONS: usize;
    /// For a whole connection, so that silent clients give their places back.
    const CONNECTION_TIMEOUT: Duration;
    /// At the limit on connections the oldest one is closed, once it is this old.
    const GRACE: Duration;

    fn access(&self) -> &Access;

    async fn answer(&self, request: Request, body: Incoming, caller: &Caller) -> Response;
}

pub async fn serve<S: Site>(site: Rc<S>, listener: TcpListener) {
    // One descriptor is for the connection that waits for a permit.
    let permits = Budget::new(S::MAX_CONNECTIONS - 1);
    let by_arrival = Rc::new(RefCell::new(BTreeMap::<u64, (Instant, AbortHandle)>::new()));
    for number in 0.. {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let permit = loop {
            if permits.available() == 0
                && let Some(oldest) = by_arrival.borrow_mut().first_entry()
                && now() - oldest.get().0 >= S::GRACE
            {
                oldest.remove().1.abort();
            }
            if let Some(permit) = timeout(RETRY_AFTER, permits.reserve(1)).await {
                break permit;
            }
        };
        let (site, by_arrival, (handle, registration)) =
            (site.clone(), by_arrival.clone(), AbortHandle::new_pair());
        by_arrival.borrow_mut().insert(number, (now(), handle));
        spawn(async move {
            timeout(
                S::CONNECTION_TIMEOUT,
                Abortable::new(serve_socket(&*site, socket), registration),
            )
            .await;
            by_arrival.borrow_mut().remove(&number);
            drop(permit);
        });
    }
}

async fn serve_socket(site: &impl Site, socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (access, mut caller) = (
        site.access(),
        Caller {
            address: socket.peer_addr()?,
            called: socket.local_addr()?.ip(),
            subject: None,
        },
    );
    let Some(tls) = &access.security.tls else {
        return serve_stream(site, socket, &caller).await;
    };
    let takes_certificates = access.port == Port::Registry
        && super::reach::takes_certificates(
            &access.kafka_listeners,
            caller.address.ip(),
            caller.called,
        );
    let stream = TlsAcceptor::from(tls.server_config(takes_certificates))
        .accept(socket)
        .await?;
    caller.subject = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(|it| subject(it.first()?));
    serve_stream(site, stream, &caller).await
}

async fn serve_stream(
    site: &impl Site,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: &Caller,
) -> io::Result<()> {
    let answer = |request: hyper::Request<Incoming>| async move {
        let (head, body) = request.into_parts();
        Ok::<_, Infallible>(hyper::Response::from(
            site.answer(Request(head), body, caller).await,
        ))
    };
    http1::Builder::new()
        .keep_alive(false)
        // A script may close its sending side once it has written the request, as `nc` does.
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service_fn(answer))
        .await
        .map_err(io::Error::other)
}
