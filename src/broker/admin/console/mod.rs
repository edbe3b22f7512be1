//! The console: one page, and the JSON that it reads. It changes nothing, and shows a user only what
//! the ACLs would let a client of that user see.

mod fields;
mod filter;
mod groups;
mod health;
mod members;
mod mirrors;
mod overview;
mod records;
mod scan;
mod schemas;
mod search;
mod storage;
mod topics;

use hyper::StatusCode;
use ringlane_protocol::Offset;
use ringlane_runtime::Budget;
use serde_json::{Value, json};

use crate::http::{Request, Response, Visitor};
use crate::internal_client::Lookups;
use crate::registry::RegistryLink;

const ROWS_PER_PAGE: usize = 100;
const SCRIPTS: [(&str, &str); 7] = [
    ("main.js", include_str!("page/main.js")),
    ("elements.js", include_str!("page/elements.js")),
    ("patch.js", include_str!("page/patch.js")),
    ("overview.js", include_str!("page/overview.js")),
    ("views.js", include_str!("page/views.js")),
    ("records.js", include_str!("page/records.js")),
    ("search.js", include_str!("page/search.js")),
];

type Answer = Result<Value, Response>;

pub(super) struct Console<'a> {
    pub lookups: Lookups<'a>,
    pub visitor: Visitor<'a>,
    pub inflation: &'a Budget,
    pub registry: &'a RegistryLink,
    pub parsed_record_bytes: usize,
    pub has_controller: bool,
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

fn not_understood(problem: impl std::fmt::Display) -> Response {
    Response::error(StatusCode::BAD_REQUEST, problem)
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
            Some(name) if let Some((_, script)) = SCRIPTS.iter().find(|it| it.0 == name) => {
                return Ok(Response::ok("text/javascript; charset=utf-8", *script));
            }
            Some("download") => return self.download(request).await,
            Some("overview") => self.overview().await,
            Some("topics") => self.topics(request).await,
            Some("record") => self.record(request).await,
            Some("search") => self.search(request).await,
            Some("schemas") => self.schemas(request).await,
            Some("subject") => self.subject(request).await,
            Some("storage") => self.storage(request).await,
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
        let mut data = data?;
        data["has_controller"] = self.has_controller.into();
        Ok(Response::ok("application/json", data.to_string()))
    }
}
