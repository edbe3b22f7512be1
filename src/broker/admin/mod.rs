//! The admin listener: the console, the probes and `/metrics`, one request to a connection.
//!
//! No answer waits for the controller's thread or for a disk.

mod console;
mod group_lag;
mod http;
mod login;
mod reach;
mod scrape;
mod survey;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{AbortHandle, Abortable};

use crate::controller::ControllerLink;
use crate::peer::Guard;
use crate::server::{Entrance, LogLimit};
use crate::shard::{Message, diagnose, readiness_problems};
use console::Console;
use group_lag::GroupLag;
use http::{FORBIDDEN, NOT_FOUND, Request, Response, TEXT, UNAVAILABLE};
use login::Caller;
pub use reach::{Authentication, KafkaListener};
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_common::security::tls::Tls;
use ringlane_runtime::{Accepted, Budget, Listener, Sender, sleep, spawn, timeout, yield_if_due};
use survey::Survey;

pub const MAX_CONNECTIONS: usize = 64;
/// For a whole exchange, so that silent clients give their places back.
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(20);
/// Pages and scrapes that are being made at once, which bounds their memory.
const SURVEYS: usize = 4;
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Serving,
    Stopping,
}

/// What is known before the data directory has been read.
pub struct AdminOptions {
    /// As it was given.
    pub address: String,
    pub node_id: i32,
    pub metrics_need_login: bool,
    /// Whether or not this port uses it.
    pub tls: Option<Tls>,
    pub cluster_port: Guard,
}

pub struct Admin {
    options: AdminOptions,
    surveys: Budget,
    shards: Vec<Sender<Message>>,
    controller: ControllerLink,
    entrance: Entrance,
    listeners: Vec<KafkaListener>,
    refusals: LogLimit,
    group_lag: Rc<GroupLag>,
    pub phase: Cell<Phase>,
    /// In order of arrival.
    connections: RefCell<BTreeMap<u64, AbortHandle>>,
}

impl Admin {
    pub fn new(
        options: AdminOptions,
        shards: Vec<Sender<Message>>,
        controller: ControllerLink,
        entrance: Entrance,
        listeners: Vec<KafkaListener>,
    ) -> Rc<Self> {
        Rc::new(Self {
            options,
            surveys: Budget::new(SURVEYS),
            shards,
            controller,
            entrance,
            listeners,
            refusals: LogLimit::default(),
            group_lag: Rc::default(),
            phase: Cell::new(Phase::Starting),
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
                timeout(TIMEOUT, exchange).await;
                admin.connections.borrow_mut().remove(&number);
                drop(seat);
            });
            yield_if_due().await;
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
        match request.path.as_str() {
            "/live" => Ok(Response::ok(TEXT, "live\n")),
            "/ready" => probe("ready", self.readiness_problems()),
            "/healthy" => probe("healthy", self.health_problems().await),
            "/metrics" => {
                self.authorize_scrape(request, caller).await?;
                let _place = self.surveys.reserve(1).await;
                Ok(Response::ok(PROMETHEUS, self.scrape().await))
            }
            path if path == "/" || path.starts_with("/console/") => {
                self.console(request, caller).await
            }
            _ => Err(Response::refusal(
                NOT_FOUND,
                "the routes are /, /live, /ready, /healthy and /metrics",
            )),
        }
    }

    fn readiness_problems(&self) -> Vec<String> {
        let health = self.controller.health();
        let problem = match (self.phase.get(), self.controller.image()) {
            (Phase::Serving, Some(image)) => return readiness_problems(&image, health),
            (Phase::Stopping, _) => "it is stopping",
            (_, Some(_)) if !health.has_controller => {
                "it is starting, and hears no controller. Founding a cluster takes every listed voter, and running one takes a majority"
            }
            _ => "it is starting",
        };
        vec![problem.into()]
    }

    async fn health_problems(&self) -> Vec<String> {
        if self.phase.get() == Phase::Serving {
            let diagnosis = diagnose(&self.controller, &self.shards).await;
            if self.phase.get() == Phase::Serving {
                return diagnosis.problems;
            }
        }
        self.readiness_problems()
    }

    async fn authorize_scrape(&self, request: &Request, caller: Caller) -> Result<(), Response> {
        let image = self.controller.image();
        let needs_login = (image.as_ref()).map_or(self.options.metrics_need_login, |image| {
            image.settings.admin_metrics_login_enable
        });
        if !needs_login {
            return Ok(());
        }
        let image = image.ok_or_else(|| Response::refusal(UNAVAILABLE, "it is starting"))?;
        let principal = self.identify(request, caller, &image).await?;
        match image.allows(&principal, Operation::Describe, Resource::Cluster, CLUSTER) {
            true => Ok(()),
            false => Err(Response::refusal(
                FORBIDDEN,
                "this needs the right to describe the cluster",
            )),
        }
    }

    async fn console(&self, request: &Request, caller: Caller) -> Result<Response, Response> {
        let image = (self.controller.image()).filter(|_| self.phase.get() == Phase::Serving);
        let image = image.ok_or_else(|| Response::refusal(UNAVAILABLE, "not serving"))?;
        let principal = self.identify(request, caller, &image).await?;
        let _place = self.surveys.reserve(1).await;
        let console = Console {
            survey: Survey {
                shard: &self.shards[0],
                image: &image,
            },
            principal,
            refusals: &self.refusals,
        };
        console.answer(request).await
    }
}

fn probe(state: &str, problems: Vec<String>) -> Result<Response, Response> {
    match problems.is_empty() {
        true => Ok(Response::ok(TEXT, format!("{state}\n"))),
        false => Err(Response::refusal(
            UNAVAILABLE,
            format!("not {state}: {}", problems.join("; ")),
        )),
    }
}
