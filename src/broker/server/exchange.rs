//! One request and its response: decoding, encoding, and the memory that both are charged for.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;

use super::Hangup;
use super::connection::Peer;
use super::outgoing::Outgoing;
use crate::shard::Shard;
use ringlane_common::metrics::Flow;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::{ApiKey, Problem, Request, RequestHeader, decode_request, encode_response};
use ringlane_runtime::{Budget, Charge, now};

/// Nearly every request decodes within this. A larger one is tried again with more.
const FIRST_ALLOWANCE: usize = 16 << 10;
/// A request is charged this many times its decoded size, for the messages and the response it causes.
const EXPANSION: usize = 4;
/// What the smallest request holds: its future, its reply channels and the head of its frame.
const BASE_BYTES: usize = 2 << 10;

/// Records and heartbeats keep flowing while large answers that nobody reads hold the other pool.
fn pool_for(api: ApiKey, peer: &Peer) -> &Budget {
    use ApiKey::*;
    let shard = &peer.server.shard;
    match api {
        _ if peer.is_node => &shard.pools.relayed,
        Produce
        | Fetch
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
        | ShareFetch
        | ShareAcknowledge
        | ApiVersions => &shard.pools.requests,
        _ => &shard.pools.inquiries,
    }
}

pub(super) struct Exchange {
    pub peer: Rc<Peer>,
    pub header: RequestHeader,
    opened: Instant,
    /// The records that it has produced or fetched.
    flow: Cell<Flow>,
    /// The first is the request's own.
    charges: RefCell<Vec<Charge>>,
}

impl Exchange {
    pub async fn open<R: Request>(
        peer: Rc<Peer>,
        header: RequestHeader,
        body: Bytes,
    ) -> Result<(Self, R), Hangup> {
        let pool = pool_for(header.api_key, &peer);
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
                    return Ok((
                        Self {
                            peer,
                            header,
                            opened: now(),
                            flow: Cell::default(),
                            charges: RefCell::new(vec![charge]),
                        },
                        request,
                    ));
                }
                Err(error) if error.problem == Problem::OverBudget && allowance < limit => {
                    allowance = limit.min(allowance * 16)
                }
                Err(error) => {
                    return Err(Hangup::malformed(format!(
                        "in {} v{}, {error}",
                        header.api_key, header.api_version
                    )));
                }
            }
        }
    }

    pub fn shard(&self) -> &Rc<Shard> {
        &self.peer.server.shard
    }

    pub fn version(&self) -> i16 {
        self.header.api_version
    }

    /// Keeps a charge until the response has been sent.
    pub fn hold(&self, charge: Charge) {
        self.charges.borrow_mut().push(charge);
    }

    /// For a request that will wait long, once whoever keeps it has taken over its memory.
    pub fn release_request(&self) {
        self.charges.borrow_mut()[0].resize(0);
    }

    /// Whether others are waiting for memory that this holds.
    pub fn is_in_the_way(&self) -> bool {
        self.charges.borrow().iter().any(Charge::is_wanted)
    }

    pub fn count(&self, flow: Flow) {
        let mut total = self.flow.get();
        total += flow;
        self.flow.set(total);
    }

    pub fn count_fetched(&self, key: TopicIdPartition, bytes: usize) {
        if bytes > 0 {
            let flow = Flow::fetched(bytes);
            self.shard().traffic.borrow_mut().count_partition(key, flow);
            self.count(flow);
        }
    }

    /// Adds the request to its user's and its client id's traffic. One that gets no response must call this.
    pub fn finish_counting(&self) {
        if !self.peer.is_node && !self.peer.login.is_unknown() {
            let flow = Flow {
                requests: 1.0,
                ..self.flow.get()
            };
            let (principal, client_id) = (self.peer.login.principal(), &self.header.client_id);
            (self.shard().traffic.borrow_mut()).count_client(principal.user(), client_id, flow);
        }
    }

    pub fn respond<R: Request>(self, response: &R::Response) -> Outgoing {
        let frame = encode_response::<R>(
            self.header.correlation_id,
            self.header.api_version,
            response,
        );
        if !self.peer.is_node {
            let (metrics, api) = (&mut *self.shard().metrics.borrow_mut(), R::KEY.name());
            metrics
                .request_seconds
                .entry(api)
                .or_default()
                .record(now() - self.opened);
            if let Some(error) = frame
                .first_error
                .name()
                .filter(|_| frame.first_error.is_error())
            {
                *metrics.request_errors.entry((api, error)).or_default() += 1;
            }
        }
        if R::KEY == ApiKey::Produce && !frame.first_error.is_error() {
            self.peer.activity.note_useful();
        }
        self.finish_counting();
        let mut charges = self.charges.into_inner();
        let charged_elsewhere: usize = charges[1..].iter().map(Charge::bytes).sum();
        charges[0].resize(BASE_BYTES + frame.len().saturating_sub(charged_elsewhere));
        Outgoing {
            parts: frame.into_parts().into(),
            charges,
        }
    }
}
