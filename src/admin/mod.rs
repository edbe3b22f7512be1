//! The admin listener: `/ready` and `/metrics`, one request to a connection.

mod login;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::rc::Rc;
use std::time::Duration;

use futures::future::{AbortHandle, Abortable};

use crate::cluster::ControllerLink;
use crate::metrics;
use crate::runtime::{
    Accepted, Budget, Listener, Postbox, breathe, now, sleep, spawn, timeout, timeout_at,
};
use crate::server::{Entrance, LogLimit};
use crate::shard::Message;

const MAX_REQUEST_BYTES: usize = 16 << 10;
pub const MAX_CONNECTIONS: usize = 64;
/// For a whole exchange, so that silent clients give their places back.
const PATIENCE: Duration = Duration::from_secs(5);
/// A shard that takes longer is left out of a scrape.
const SHARD_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(20);
const UNAVAILABLE: &str = "503 Service Unavailable";
const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Admin {
    shards: Vec<Postbox<Message>>,
    controller: ControllerLink,
    entrance: Entrance,
    refusals: LogLimit,
    pub is_ready: Cell<bool>,
    /// In order of arrival.
    connections: RefCell<BTreeMap<u64, AbortHandle>>,
}

impl Admin {
    pub fn new(
        shards: Vec<Postbox<Message>>,
        controller: ControllerLink,
        entrance: Entrance,
    ) -> Rc<Self> {
        Rc::new(Self {
            shards,
            controller,
            entrance,
            refusals: LogLimit::default(),
            is_ready: Cell::new(false),
            connections: RefCell::default(),
        })
    }

    /// When every seat is taken the oldest connection loses its own, so silent ones keep no probe out.
    pub async fn serve(self: Rc<Self>, listener: Listener) {
        // One descriptor is for the connection that waits for a seat.
        let seats = Budget::new(MAX_CONNECTIONS - 1);
        for number in 0.. {
            let Ok(socket) = listener.accept().await else {
                sleep(RETRY_AFTER).await;
                continue;
            };
            if seats.available() == 0
                && let Some((_, oldest)) = self.connections.borrow_mut().pop_first()
            {
                oldest.abort();
            }
            let (seat, admin) = (seats.reserve(1).await, self.clone());
            let (handle, registration) = AbortHandle::new_pair();
            self.connections.borrow_mut().insert(number, handle);
            spawn(async move {
                let exchange = Abortable::new(admin.exchange(socket), registration);
                timeout(PATIENCE, exchange).await;
                admin.connections.borrow_mut().remove(&number);
                drop(seat);
            });
            breathe().await;
        }
    }

    async fn exchange(&self, socket: Accepted) -> io::Result<()> {
        let (client, stream) = (socket.peer, self.entrance.open(socket, false)?);
        stream.handshake().await?;
        let mut bytes = Vec::with_capacity(MAX_REQUEST_BYTES);
        let (target, login) = loop {
            if stream.read_into(&mut bytes, MAX_REQUEST_BYTES).await? == 0 {
                return Ok(());
            }
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&bytes) {
                Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => {}
                Ok(httparse::Status::Complete(_)) => {
                    break (
                        request.method.zip(request.path),
                        login::user_and_password(request.headers),
                    );
                }
                _ => break (None, None),
            }
        };
        let (status, kind, body) = match target {
            Some(("GET" | "HEAD", path)) => {
                let path = path.split('?').next().unwrap_or(path);
                match self.admit(path, login, client).await {
                    Ok(()) => self.get(path).await,
                    Err((status, text)) => (status, TEXT, text.into()),
                }
            }
            Some(_) => (
                "405 Method Not Allowed",
                TEXT,
                "only GET and HEAD are allowed\n".into(),
            ),
            None => (
                "400 Bad Request",
                TEXT,
                "not an HTTP request of at most 16 KiB\n".into(),
            ),
        };
        let challenge = if status == login::UNKNOWN {
            login::CHALLENGE
        } else {
            ""
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n{challenge}Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        let response = if matches!(target, Some(("HEAD", _))) {
            head
        } else {
            head + &body
        };
        let mut rest = response.as_bytes();
        while !rest.is_empty() {
            rest = &rest[stream.write(&[IoSlice::new(rest)]).await?..];
        }
        Ok(())
    }

    async fn get(&self, path: &str) -> (&'static str, &'static str, String) {
        match path {
            "/ready" | "/metrics" if !self.is_ready.get() => {
                (UNAVAILABLE, TEXT, "not serving\n".into())
            }
            "/ready" => ("200 OK", TEXT, "ready\n".into()),
            "/metrics" => ("200 OK", PROMETHEUS, self.scrape().await),
            _ => (
                "404 Not Found",
                TEXT,
                "the routes are /ready and /metrics\n".into(),
            ),
        }
    }

    async fn scrape(&self) -> String {
        let asked: Vec<_> = self
            .shards
            .iter()
            .map(|shard| shard.ask(Message::Metrics))
            .collect();
        let (deadline, mut shards) = (now() + SHARD_PATIENCE, Vec::new());
        for (index, answer) in asked.into_iter().enumerate() {
            shards.extend(
                timeout_at(deadline, answer)
                    .await
                    .flatten()
                    .map(|metrics| (index, metrics)),
            );
        }
        metrics::render(shards)
    }
}
