//! The admin listener: the console, the probes and `/metrics`.
//!
//! No answer waits for the controller's thread or for a disk.

mod console;
mod group_lag;
mod progress;
mod scrape;

use std::error::Error;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use console::Console;
use group_lag::GroupLag;
use hyper::body::Incoming;
use hyper::{Method, StatusCode, header};
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_common::security::tls::Tls;
use ringlane_protocol::NodeId;
use ringlane_remote::StoreStats;
use ringlane_runtime::{Budget, Sender, prepare_listener, reply_channel, start_service_thread};

use crate::controller::ControllerLink;
use crate::http::{self, Access, Caller, Request, Response, Site, TEXT};
use crate::internal_client::{InternalClient, Lookups};
use crate::peer::Guard;
use crate::registry::RegistryLink;

use crate::shard::{Message, diagnose, readiness_problems};

pub const MAX_CONNECTIONS: usize = 64;
/// Pages and scrapes that are being made at once, which bounds their memory.
const MAX_CONCURRENT_PAGES: usize = 4;
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Starting,
    Serving,
    Stopping,
}

/// The node's phase, which its main thread sets and the admin thread reads.
#[derive(Clone)]
pub struct SharedPhase(Arc<Mutex<Phase>>);

impl SharedPhase {
    fn lock(&self) -> MutexGuard<'_, Phase> {
        self.0.lock().expect("no panic happens under this lock")
    }

    fn get(&self) -> Phase {
        *self.lock()
    }

    /// A node that was told to stop while it started does not go back to serving.
    pub fn advance_to(&self, next: Phase) {
        let mut phase = self.lock();
        *phase = next.max(*phase);
    }
}

/// What is known before the data directory has been read.
pub struct AdminOptions {
    pub access: Access,
    pub node_id: NodeId,
    pub metrics_need_login: bool,
    /// The node's certificates, whose expiry is a metric whether or not this port uses them.
    pub tls: Option<Tls>,
    pub cluster_port: Guard,
    /// For decompressing the records that the console shows.
    pub inflation: Budget,
    pub object_store: Arc<StoreStats>,
    pub registry: RegistryLink,
    pub parsed_record_bytes: usize,
}

struct Admin {
    options: AdminOptions,
    page_permits: Budget,
    shards: Vec<Sender<Message>>,
    controller: ControllerLink,
    search_permit: Budget,
    group_lag: Rc<GroupLag>,
    phase: SharedPhase,
}

/// Serves the port on a thread of its own, so that a slow page holds up no shard and no new client.
pub async fn start(
    listener: TcpListener,
    options: AdminOptions,
    shards: Vec<Sender<Message>>,
    controller: ControllerLink,
) -> Result<SharedPhase, Box<dyn Error + Send + Sync>> {
    prepare_listener(&listener)?;
    let phase = SharedPhase(Arc::new(Mutex::new(Phase::Starting)));
    let (started, outcome) = reply_channel();
    start_service_thread("admin", async move || {
        let listener = match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => return started.send(Err(error)),
        };
        started.send(Ok(phase.clone()));
        let admin = Admin {
            options,
            page_permits: Budget::new(MAX_CONCURRENT_PAGES),
            shards,
            controller,
            search_permit: Budget::new(1),
            group_lag: Rc::default(),
            phase,
        };
        http::serve(Rc::new(admin), listener).await;
    })?;
    Ok(outcome
        .await
        .ok_or("the admin thread ended while it was starting")??)
}

impl Site for Admin {
    const MAX_CONNECTIONS: usize = MAX_CONNECTIONS;
    const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
    /// Silent connections must keep no probe out.
    const GRACE: Duration = Duration::ZERO;

    fn access(&self) -> &Access {
        &self.options.access
    }

    async fn answer(&self, request: Request, _: Incoming, caller: &Caller) -> Response {
        let (Ok(mut response) | Err(mut response)) = match request.0.method {
            Method::GET | Method::HEAD => self.route(&request, caller).await,
            _ => Err(Response::error(
                StatusCode::METHOD_NOT_ALLOWED,
                "only GET and HEAD are allowed",
            )),
        };
        response.headers.push((header::ALLOW, "GET, HEAD"));
        response
    }
}

impl Admin {
    async fn route(&self, request: &Request, caller: &Caller) -> Result<Response, Response> {
        match request.path() {
            "/live" => Ok(Response::ok(TEXT, "live\n")),
            "/ready" => probe("ready", self.readiness_problems()),
            "/healthy" => probe("healthy", self.health_problems().await),
            "/metrics" => {
                self.authorize_scrape(request, caller).await?;
                let _place = self.page_permits.reserve(1).await;
                Ok(Response::ok(PROMETHEUS, self.scrape().await))
            }
            path if path == "/" || path.starts_with("/console/") => {
                self.console(request, caller).await
            }
            _ => Err(Response::error(
                StatusCode::NOT_FOUND,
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
            let mut diagnosis = diagnose(&self.controller, &self.shards).await;
            let tokens = self
                .options
                .access
                .security
                .verifiers
                .iter()
                .flat_map(|it| &it.tokens);
            diagnosis.problems.extend(
                tokens
                    .filter(|it| it.status().keys == 0)
                    .map(|_| "it has no OAuth keys, so it refuses every token".into()),
            );
            if self.phase.get() == Phase::Serving {
                return diagnosis.problems;
            }
        }
        self.readiness_problems()
    }

    async fn authorize_scrape(&self, request: &Request, caller: &Caller) -> Result<(), Response> {
        let image = self.controller.image();
        let needs_login = (image.as_ref()).map_or(self.options.metrics_need_login, |image| {
            image.settings.admin_metrics_login_enable
        });
        if !needs_login {
            return Ok(());
        }
        let image = image
            .ok_or_else(|| Response::error(StatusCode::SERVICE_UNAVAILABLE, "it is starting"))?;
        let visitor = self.access().identify(request, caller, &image).await?;
        visitor.require(Operation::Describe, Resource::Cluster, CLUSTER)
    }

    async fn console(&self, request: &Request, caller: &Caller) -> Result<Response, Response> {
        let image = (self.controller.image()).filter(|_| self.phase.get() == Phase::Serving);
        let image =
            image.ok_or_else(|| Response::error(StatusCode::SERVICE_UNAVAILABLE, "not serving"))?;
        let visitor = self.access().identify(request, caller, &image).await?;
        // Searches take turns, so that many cost clients no more than one does, and hold up no other page.
        let permits = if request.path() == "/console/search" {
            &self.search_permit
        } else {
            &self.page_permits
        };
        let _place = permits.reserve(1).await;
        let console = Console {
            lookups: Lookups {
                client: InternalClient::Through(&self.shards[0]),
                image: &image,
            },
            visitor,
            inflation: &self.options.inflation,
            registry: &self.options.registry,
            parsed_record_bytes: self.options.parsed_record_bytes,
            has_controller: self.access().controller.health().has_controller,
        };
        console.answer(request).await
    }
}

fn probe(state: &str, problems: Vec<String>) -> Result<Response, Response> {
    match problems.is_empty() {
        true => Ok(Response::ok(TEXT, format!("{state}\n"))),
        false => Err(Response::error(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("not {state}: {}", problems.join("; ")),
        )),
    }
}
