//! The console: one page, and the JSON that it reads. It changes nothing, and shows a user only what
//! the ACLs would let a client of that user see.

mod groups;
mod mirrors;
mod records;
mod topics;

use futures::future::join_all;
use hyper::StatusCode;
use ringlane_common::metrics::LATENCY_BOUNDS_US;

use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Broker;
use ringlane_protocol::Offset;
use ringlane_protocol::messages::{DescribeLoadRequest, ShardLoad};
use ringlane_runtime::Budget;
use serde_json::{Value, json};

use super::http::{Request, Response};
use super::login::Visitor;
use crate::internal_client::Lookups;

const ROWS_PER_PAGE: usize = 100;
const SCRIPT: &str = "text/javascript; charset=utf-8";

type Answer = Result<Value, Response>;

pub(super) struct Console<'a> {
    pub lookups: Lookups<'a>,
    pub visitor: Visitor<'a>,
    pub inflation: &'a Budget,
}

/// The rows of the page that was asked for, and where they lie among all.
fn page_of<T>(request: &Request, mut rows: Vec<T>) -> (Vec<T>, Value) {
    let (total, pages) = (rows.len(), rows.len().div_ceil(ROWS_PER_PAGE).max(1));
    let page = request
        .parameter("page")
        .parse()
        .unwrap_or(0)
        .min(pages - 1);
    let shown = rows
        .drain(page * ROWS_PER_PAGE..)
        .take(ROWS_PER_PAGE)
        .collect();
    (shown, json!({"page": page, "pages": pages, "total": total}))
}

fn search(request: &Request) -> impl Fn(&str) -> bool + use<> {
    let wanted = request.parameter("search").trim().to_lowercase();
    move |name| name.to_lowercase().contains(&wanted)
}

/// Offsets go as text, since JavaScript rounds numbers above 2^53.
fn exact(offset: Option<Offset>) -> Value {
    offset
        .filter(|it| *it >= Offset::ZERO)
        .map(|it| it.to_string())
        .into()
}

impl Console<'_> {
    pub async fn answer(self, request: &Request) -> Result<Response, Response> {
        let data = match request.path().strip_prefix("/console/") {
            None => {
                return Ok(Response::ok(
                    "text/html; charset=utf-8",
                    include_str!("page/index.html"),
                ));
            }
            Some("style.css") => {
                return Ok(Response::ok(
                    "text/css; charset=utf-8",
                    include_str!("page/style.css"),
                ));
            }
            Some("main.js") => return Ok(Response::ok(SCRIPT, include_str!("page/main.js"))),
            Some("elements.js") => {
                return Ok(Response::ok(SCRIPT, include_str!("page/elements.js")));
            }
            Some("overview.js") => {
                return Ok(Response::ok(SCRIPT, include_str!("page/overview.js")));
            }
            Some("views.js") => return Ok(Response::ok(SCRIPT, include_str!("page/views.js"))),
            Some("overview") => self.overview().await,
            Some("topics") => self.topics(request),
            Some("topic") => self.topic(request).await,
            Some("records") => self.records(request).await,
            Some("groups") => self.groups(request).await,
            Some("group") => self.group(request).await,
            Some("mirrors") => self.mirrors(request).await,
            Some("queues") => self.queues(request).await,
            Some("queue") => self.queue(request).await,
            Some(_) => Err(Response::error(
                StatusCode::NOT_FOUND,
                "the console has no such part",
            )),
        };
        Ok(Response::ok("application/json", data?.to_string()))
    }

    async fn overview(&self) -> Answer {
        self.visitor
            .require(Operation::Describe, Resource::Cluster, CLUSTER)?;
        let image = self.lookups.image;
        let partitions = || image.topics().flat_map(|topic| &topic.partitions);
        Ok(json!({
            "cluster": *image.cluster_id,
            "topics": image.topics().len(),
            "health": topics::health(partitions()),
            "latency_bounds_us": LATENCY_BOUNDS_US,
            "nodes": join_all(image.brokers.values().map(|broker| self.node(broker))).await,
        }))
    }

    async fn node(&self, broker: &Broker) -> Value {
        let load = self.lookups.call(broker.id, DescribeLoadRequest {}).await;
        let shard = |it: ShardLoad| {
            json!({
                "busy_us": it.busy_us,
                "produced_bytes": it.produced_bytes,
                "fetched_bytes": it.fetched_bytes,
                "produce_counts": it.produce_counts,
                "connections": it.connections,
                "replicas": it.replicas,
                "leaders": it.leaders,
                "stored_bytes": it.stored_bytes,
                "memory_bytes": it.memory_bytes,
            })
        };
        json!({
            "id": broker.id,
            "epoch": broker.epoch,
            "address": broker.endpoints.first().map(|it| format!("{}:{}", it.host, it.port)),
            "rack": broker.rack,
            "is_voter": broker.is_voter,
            "is_live": self.lookups.image.is_live(broker.id),
            "shards": load.unwrap_or_default().shards.into_iter().map(shard).collect::<Value>(),
        })
    }
}
