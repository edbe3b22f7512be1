//! Client connections and their requests: Kafka's `SocketServer` and `KafkaApis`.
//!
//! A connection lives on one shard at a time. That shard decodes its requests, sends one message to each
//! shard that owns some of their partitions, and writes the responses in the order of the requests.

mod acceptor;
mod affinity;
mod api;
mod audit;
mod authenticator;
mod authorizer;
mod close_reason;
mod connection;
mod connection_context;
mod connection_rate;
mod frame_body;
mod frames;
mod handover;
mod internal_requests;
mod isolation;
mod log_limit;
mod outgoing;
mod oversize;
mod request_context;
mod sasl;
mod session;
mod stall;
mod throttle;

use std::rc::Rc;
use std::sync::Arc;

pub use acceptor::{Acceptor, ListenerSecurity, NewConnection};
pub use log_limit::{LogLimit, shown};
use ringlane_common::config::ListenerSpec;
use ringlane_common::security::Meters;
use ringlane_runtime::{Budget, Inbox, Signal, spawn};
pub use sasl::Verifiers;

use super::shard::Shard;
use crate::shard::MemoryPlan;

/// State that the connections of all shards share.
#[derive(Clone)]
pub struct SharedState {
    /// One unit for each fetch session.
    fetch_session_slots: Budget,
    fetch_session_inboxes: api::FetchSessionInboxes,
    handovers: handover::Handovers,
    quota_meters: Meters,
    listeners: Arc<[ListenerSpec]>,
}

impl SharedState {
    pub fn new(memory: MemoryPlan, fetch_session_slots: usize, listeners: &[ListenerSpec]) -> Self {
        Self {
            fetch_session_slots: Budget::new(fetch_session_slots),
            fetch_session_inboxes: api::FetchSessionInboxes::new(memory.shards),
            handovers: handover::Handovers::new(memory.shards),
            quota_meters: Meters::default(),
            listeners: listeners.into(),
        }
    }
}

/// State that the connections of one shard share.
struct Server {
    shard: Rc<Shard>,
    shared: SharedState,
    fetch_sessions: api::FetchSessionCache,
    producer_ids: api::ProducerIdManager,
    /// A copy of `authorizer.enable`, which cannot change while the node runs.
    is_authorizer_enabled: bool,
    denial_log: LogLimit,
    authentication_failure_log: LogLimit,
    /// Wakes the connections, to check that their logins still hold. Other changes of the image do not.
    users_changed: Signal,
    admitted_schemas: api::AdmittedSchemas,
}

/// Serves the connections that the [`Acceptor`] hands to this shard, and requests from other nodes.
pub async fn serve(shard: Rc<Shard>, shared: SharedState, new_connections: Inbox<NewConnection>) {
    let server = Rc::new(Server {
        is_authorizer_enabled: shard.image().settings.authorizer_enable,
        shard,
        shared,
        fetch_sessions: api::FetchSessionCache::default(),
        producer_ids: api::ProducerIdManager::default(),
        denial_log: LogLimit::default(),
        authentication_failure_log: LogLimit::default(),
        users_changed: Signal::default(),
        admitted_schemas: Default::default(),
    });
    api::FetchSessionCache::start(&server);
    handover::Handovers::start(&server);
    spawn(internal_requests::serve(server.clone()));
    spawn(session::watch_users(server.clone()));
    while let Some(new_connection) = new_connections.next().await {
        spawn(connection::run(server.clone(), new_connection));
    }
}
