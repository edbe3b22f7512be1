//! The admin listener: the console, `/ready` and `/metrics`, one request to a connection.

mod console;
mod http;
mod login;
mod reach;
mod survey;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{AbortHandle, Abortable};

use crate::cluster::ControllerLink;
use crate::metrics;
use crate::runtime::{
    Accepted, Budget, Listener, Postbox, breathe, now, sleep, spawn, timeout, timeout_at,
};
use crate::security::acl::{CLUSTER, Operation, Resource};
use crate::server::{Entrance, LogLimit};
use crate::shard::Message;
use console::Console;
use http::{FORBIDDEN, NOT_FOUND, Request, Response, TEXT, UNAVAILABLE};
use login::Caller;
pub use reach::{Authentication, KafkaListener};
use survey::Survey;

pub const MAX_CONNECTIONS: usize = 64;
/// For a whole exchange, so that silent clients give their places back.
const PATIENCE: Duration = Duration::from_secs(5);
/// A shard that takes longer is left out of a scrape.
const SHARD_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(20);
/// Pages and scrapes that are being made at once, which bounds their memory.
const SURVEYS: usize = 4;
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Admin {
    /// As it was given.
    address: String,
    surveys: Budget,
    shards: Vec<Postbox<Message>>,
    controller: ControllerLink,
    entrance: Entrance,
    listeners: Vec<KafkaListener>,
    refusals: LogLimit,
    pub is_ready: Cell<bool>,
    /// In order of arrival.
    connections: RefCell<BTreeMap<u64, AbortHandle>>,
}

impl Admin {
    pub fn new(
        address: String,
        shards: Vec<Postbox<Message>>,
        controller: ControllerLink,
        entrance: Entrance,
        listeners: Vec<KafkaListener>,
    ) -> Rc<Self> {
        Rc::new(Self {
            address,
            surveys: Budget::new(SURVEYS),
            shards,
            controller,
            entrance,
            listeners,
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
        let caller = Caller {
            address: socket.peer,
            called: socket.local_address()?.ip(),
        };
        let stream = self.entrance.open(socket, false)?;
        stream.handshake().await?;
        match Request::read(&stream).await? {
            Ok(request) => {
                let (Ok(response) | Err(response)) = self.answer(&request, caller).await;
                response.send(&stream, request.is_head).await
            }
            Err(refusal) => refusal.send(&stream, false).await,
        }
    }

    async fn answer(&self, request: &Request, caller: Caller) -> Result<Response, Response> {
        let path = request.path.as_str();
        if !matches!(path, "/" | "/ready" | "/metrics") && !path.starts_with("/console/") {
            return Err(Response::refusal(
                NOT_FOUND,
                "the routes are /, /ready and /metrics",
            ));
        } else if !self.is_ready.get() {
            return Err(Response::refusal(UNAVAILABLE, "not serving"));
        } else if path == "/ready" {
            return Ok(Response::ok(TEXT, "ready\n"));
        }
        let image = self.controller.until(|_| true).await;
        let survey = Survey {
            shard: &self.shards[0],
            image: &image,
        };
        if path != "/metrics" {
            let principal = self.identify(request, caller, &image).await?;
            let _place = self.surveys.reserve(1).await;
            return Console {
                survey,
                principal,
                refusals: &self.refusals,
            }
            .answer(request)
            .await;
        }
        if image.settings.admin_metrics_login_enable {
            let principal = self.identify(request, caller, &image).await?;
            if !image.allows(&principal, Operation::Describe, Resource::Cluster, CLUSTER) {
                return Err(Response::refusal(
                    FORBIDDEN,
                    "this needs the right to describe the cluster",
                ));
            }
        }
        let _place = self.surveys.reserve(1).await;
        Ok(Response::ok(PROMETHEUS, self.scrape(survey).await))
    }

    async fn scrape(&self, survey: Survey<'_>) -> String {
        let asked: Vec<_> = self
            .shards
            .iter()
            .map(|shard| shard.ask(Message::Metrics))
            .collect();
        let (deadline, mut shards) = (now() + SHARD_PATIENCE, Vec::new());
        let mut lags = timeout_at(deadline, survey.own_groups_lag(self.shards.len()))
            .await
            .unwrap_or_default();
        for (index, answer) in asked.into_iter().enumerate() {
            if let Some(mut metrics) = timeout_at(deadline, answer).await.flatten() {
                metrics.group_lag = lags.remove(&index).unwrap_or_default();
                shards.push((index, metrics));
            }
        }
        metrics::render(shards)
    }
}
