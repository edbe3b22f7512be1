//! The context of one request: its header, its connection, and the memory that it is charged for
//! from decoding until its response has been sent.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use ringlane_common::metrics::Flow;
use ringlane_metadata::{Broker, Endpoint, Image};
use ringlane_protocol::{
    ApiKey, DecodeErrorKind, Request, RequestHeader, TopicIdPartition, Wire, decode_request,
    encode_response,
};
use ringlane_runtime::{Budget, Charge, now};

use super::authorizer::Authorizer;
use super::close_reason::CloseReason;
use super::connection_context::ConnectionContext;
use super::outgoing::Outgoing;
use super::oversize::Oversize;
use super::throttle;
use crate::shard::Shard;

/// Nearly every request decodes within this many bytes. A larger one is decoded again with a larger
/// allowance.
const FIRST_ALLOWANCE: usize = 16 << 10;
/// A request is charged this many times its decoded size, for the messages and the response it
/// causes.
const EXPANSION: usize = 4;
/// What the smallest request holds: its future, its reply channels and the head of its frame.
const BASE_BYTES: usize = 2 << 10;

/// The memory pool for an API's requests. Records and heartbeats have their own, so that neither
/// long polls nor large admin responses that nobody reads can block them.
fn pool_for(api: ApiKey, connection: &ConnectionContext) -> &Budget {
    use ApiKey::*;
    let shard = &connection.server.shard;
    match api {
        _ if connection.is_node => &shard.pools.relayed,
        Fetch | ShareFetch => &shard.pools.polls,
        Produce
        | ListOffsets
        | InitProducerId
        | AddPartitionsToTxn
        | AddOffsetsToTxn
        | EndTxn
        | TxnOffsetCommit
        | OffsetCommit
        | Heartbeat
        | ConsumerGroupHeartbeat
        | ShareGroupHeartbeat
        | ShareAcknowledge
        | ApiVersions => &shard.pools.requests,
        _ => &shard.pools.inquiries,
    }
}

pub(super) struct RequestContext {
    pub connection: Rc<ConnectionContext>,
    pub header: RequestHeader,
    /// The size of the encoded request, without its header.
    pub body_bytes: usize,
    /// Set for a produce request from which batches were dropped because they did not fit in
    /// memory.
    pub oversize: Option<Oversize>,
    /// Set by a quota that the handler enforces. The response gets at least this throttle time.
    pub throttle_time_ms: Cell<i32>,
    started_at: Instant,
    /// The records that the request has produced or fetched.
    flow: Cell<Flow>,
    /// The first charge is for the decoded request, and later for the encoded response.
    charges: RefCell<Vec<Charge>>,
}

impl RequestContext {
    pub async fn decode<R: Request>(
        connection: Rc<ConnectionContext>,
        header: RequestHeader,
        body: Bytes,
    ) -> Result<(Self, R), CloseReason> {
        let pool = pool_for(header.api_key, &connection);
        let limit = (pool.capacity() / 2 / EXPANSION).max(1 << 20);
        let mut allowance = FIRST_ALLOWANCE;
        loop {
            let mut charge = pool.reserve(allowance * EXPANSION).await;
            let mut left = allowance;
            match decode_request(&body, header.api_version, &mut left) {
                Ok(request) => {
                    charge.resize(
                        BASE_BYTES + header.client_id.len() + (allowance - left) * EXPANSION,
                    );
                    let context = Self {
                        connection,
                        header,
                        body_bytes: body.len(),
                        oversize: None,
                        throttle_time_ms: Cell::new(0),
                        started_at: now(),
                        flow: Cell::default(),
                        charges: RefCell::new(vec![charge]),
                    };
                    throttle::update_timing(&context);
                    return Ok((context, request));
                }
                Err(error) if error.problem == DecodeErrorKind::OverBudget && allowance < limit => {
                    allowance = limit.min(allowance * 16)
                }
                Err(error) => {
                    return Err(CloseReason::Malformed(format!(
                        "in {} v{}, {error}",
                        header.api_key, header.api_version
                    )));
                }
            }
        }
    }

    pub fn shard(&self) -> &Rc<Shard> {
        &self.connection.server.shard
    }

    pub fn version(&self) -> i16 {
        self.header.api_version
    }

    /// `None` if no ACL applies to the client.
    pub fn authorizer<'a>(&'a self, image: &'a Image) -> Option<Authorizer<'a>> {
        Authorizer::for_connection(&self.connection, image)
    }

    /// The broker's advertised endpoint for the listener that this request came through.
    pub fn endpoint_of<'a>(&self, broker: &'a Broker) -> &'a Endpoint {
        broker
            .endpoints
            .get(self.connection.listener)
            .unwrap_or(&broker.endpoints[0])
    }

    /// Keeps a charge until the response has been sent.
    pub fn hold(&self, charge: Charge) {
        self.charges.borrow_mut().push(charge);
    }

    /// Reserves for a response that is far larger than its request, and is gathered over several turns. Returns how
    /// much of `bytes` one response may take.
    pub async fn reserve_for_listing(&self, bytes: usize) -> usize {
        let pool = &self.shard().pools.listings;
        let bytes = bytes.min(pool.capacity());
        self.hold(pool.reserve(bytes).await);
        bytes
    }

    /// Releases the decoded request's charge before a long wait. The caller has dropped the
    /// request, or handed it to an owner that charges for it.
    pub fn release_request(&self) {
        self.charges.borrow_mut()[0].resize(0);
    }

    /// Whether others wait for memory that this request holds.
    pub fn holds_wanted_memory(&self) -> bool {
        self.charges.borrow().iter().any(Charge::has_waiters)
    }

    pub fn count(&self, flow: Flow) {
        let mut total = self.flow.get();
        total += flow;
        self.flow.set(total);
    }

    pub fn count_fetched(&self, key: TopicIdPartition, bytes: usize) {
        if bytes > 0 && !self.connection.is_node {
            let flow = Flow::fetched(bytes);
            self.shard().traffic.borrow_mut().count_partition(key, flow);
            self.count(flow);
        }
    }

    /// Adds the request to the traffic of its user and client id. `respond` calls this, so only a
    /// request without a response has to.
    pub fn record_client_traffic(&self) {
        if !self.connection.is_node && !self.connection.authenticator.awaits_first_authentication()
        {
            let flow = Flow {
                requests: 1.0,
                ..self.flow.get()
            };
            let (principal, client_id) = (
                self.connection.authenticator.principal(),
                &self.header.client_id,
            );
            (self.shard().traffic.borrow_mut()).count_client(principal.user(), client_id, flow);
        }
    }

    pub fn respond<R: Request>(self, mut response: R::Response) -> Outgoing {
        let throttle_time_ms =
            throttle::record_request_time(&self).max(self.throttle_time_ms.get());
        if let Some(field) = response.throttle_time_ms() {
            *field = throttle_time_ms.max(*field);
        }
        let frame = encode_response::<R>(
            self.header.correlation_id,
            self.header.api_version,
            &response,
        );
        if !self.connection.is_node {
            let (metrics, api) = (&mut *self.shard().metrics.borrow_mut(), R::KEY.name());
            metrics
                .request_seconds
                .entry(api)
                .or_default()
                .record(now() - self.started_at);
            if let Some(error) = frame
                .first_error
                .name()
                .filter(|_| frame.first_error.is_error())
            {
                *metrics.request_errors.entry((api, error)).or_default() += 1;
            }
        }
        if R::KEY == ApiKey::Produce && !frame.first_error.is_error() {
            self.connection.activity.record_useful_response();
        }
        self.record_client_traffic();
        let mut charges = self.charges.into_inner();
        let charged_elsewhere: usize = charges[1..].iter().map(Charge::bytes).sum();
        charges[0].resize(BASE_BYTES + frame.len().saturating_sub(charged_elsewhere));
        Outgoing {
            parts: frame.into_parts().into(),
            charges,
        }
    }
}
