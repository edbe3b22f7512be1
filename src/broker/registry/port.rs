//! `--registry-listen`.

use std::rc::Rc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, ORIGIN};
use ringlane_registry::MAX_REQUEST_BYTES;
use ringlane_registry::api::{self, Refusal};
use ringlane_runtime::{Budget, timeout};

use super::{Asker, Service};
use crate::http::{Access, Caller, Request, Response, Site};

pub const MAX_CONNECTIONS: usize = 128;
/// A body up to this size never waits for larger ones.
const SMALL_BODY_BYTES: usize = 32 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
const JSON: &str = "application/vnd.schemaregistry.v1+json";

pub(super) struct RegistryPort {
    access: Access,
    service: Rc<Service>,
    /// The bytes of the bodies that are being read or answered.
    bodies: Budget,
}

fn response(outcome: Result<String, Refusal>) -> Response {
    match outcome {
        Ok(body) => Response::ok(JSON, body),
        Err(refusal) => Response {
            status: StatusCode::from_u16(refusal.status()).expect("a code starts with a status"),
            ..Response::ok(JSON, refusal.body())
        },
    }
}

impl RegistryPort {
    pub fn new(access: Access, service: Rc<Service>) -> Self {
        Self {
            access,
            service,
            bodies: Budget::new(4 * MAX_REQUEST_BYTES),
        }
    }

    async fn call(
        &self,
        request: &Request,
        body: Incoming,
        asker: Asker,
    ) -> Result<String, Refusal> {
        // A browser sends any site's requests here, with the login that it remembers.
        if request.header(ORIGIN).is_some() {
            return Err(Refusal::new(403, "The registry does not answer web pages."));
        }
        let bytes = body.size_hint().exact().unwrap_or(MAX_REQUEST_BYTES as u64);
        let bytes = usize::try_from(bytes)
            .ok()
            .filter(|it| *it <= MAX_REQUEST_BYTES)
            .ok_or_else(Refusal::too_large)?;
        let _memory = match bytes {
            ..=SMALL_BODY_BYTES => None,
            _ => Some(self.bodies.reserve(bytes).await),
        };
        let body = timeout(BODY_TIMEOUT, Limited::new(body, bytes).collect())
            .await
            .ok_or_else(|| Refusal::new(408, "The request's body did not arrive in time."))?
            .map_err(|_| Refusal::too_large())?
            .to_bytes()
            .into();
        let target = format!(
            "{}?{}",
            request.path(),
            request.0.uri.query().unwrap_or_default()
        );
        self.service
            .replica
            .node
            .registry
            .call(
                api::Request {
                    method: request.0.method.to_string(),
                    target,
                    body,
                },
                asker,
            )
            .await
    }
}

impl Site for RegistryPort {
    const MAX_CONNECTIONS: usize = MAX_CONNECTIONS;
    /// Above what a change can take.
    const CONNECTION_TIMEOUT: Duration = Duration::from_secs(45);
    /// Many serializers start at once, and then wait for each other.
    const GRACE: Duration = Duration::from_secs(5);

    fn access(&self) -> &Access {
        &self.access
    }

    async fn answer(&self, request: Request, body: Incoming, caller: &Caller) -> Response {
        let image = self.service.replica.node.image();
        let asker = self
            .access
            .identify(&request, caller, &image)
            .await
            .map(|it| Asker {
                principal: it.principal,
                actor: it.actor,
            });
        drop(image);
        match asker {
            Ok(asker) => response(self.call(&request, body, asker).await),
            Err(mut refused) => {
                let mut response = response(Err(Refusal::new(
                    refused.status.as_u16(),
                    String::from_utf8_lossy(&refused.body).trim(),
                )));
                refused.headers.retain(|it| it.0 != CONTENT_TYPE);
                response.headers.extend(refused.headers);
                response
            }
        }
    }
}
