//! Client connections. Each lives on one shard, which parses its requests, sends one message to each
//! shard that owns some of their partitions, and writes the responses in the order of the requests.

mod accept;
mod access;
mod api;
mod connection;
mod exchange;
mod frames;
mod log_limit;
mod login;
mod outgoing;
mod oversize;
mod progress;
mod relayed;
mod stranded;
mod throttle;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

pub use accept::{Doorway, Entrance, Incoming};
pub use log_limit::{LogLimit, shown};

use crate::shard::{MemoryPlan, Shard};
use ringlane_common::config::ListenerSpec;
use ringlane_common::security::Meters;
use ringlane_runtime::{Budget, Gate, Inbox, spawn};

/// What the connections of all shards share.
#[derive(Clone)]
pub struct Commons {
    large_frames: Budget,
    /// One unit for each fetch session.
    session_slots: Budget,
    session_links: api::SessionLinks,
    meters: Meters,
    listeners: Arc<[ListenerSpec]>,
}

impl Commons {
    pub fn new(memory: MemoryPlan, session_slots: usize, listeners: &[ListenerSpec]) -> Self {
        Self {
            large_frames: Budget::new(memory.large_frames()),
            session_slots: Budget::new(session_slots),
            session_links: api::SessionLinks::new(memory.shards),
            meters: Meters::default(),
            listeners: listeners.into(),
        }
    }
}

/// What the connections of one shard share.
struct Server {
    shard: Rc<Shard>,
    commons: Commons,
    sessions: api::SessionCache,
    watches_made: Cell<u64>,
    producer_ids: RefCell<Range<i64>>,
    /// Held while asking the controller for more producer ids.
    producer_id_refill: Gate,
    is_authorizing: bool,
    denials: LogLimit,
    failed_logins: LogLimit,
}

/// Why the broker closes a connection.
#[derive(Debug)]
enum Hangup {
    /// The client has closed it already.
    Gone,
    /// The reason is a metric's label.
    Dropped {
        reason: &'static str,
        detail: String,
    },
}

impl Hangup {
    fn because(reason: &'static str, detail: impl ToString) -> Self {
        Self::Dropped {
            reason,
            detail: detail.to_string(),
        }
    }

    fn malformed(detail: impl ToString) -> Self {
        Self::because("malformed", detail)
    }
}

impl From<std::io::Error> for Hangup {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::InvalidData => Self::because("tls", error),
            _ => Self::Gone,
        }
    }
}

/// Serves the connections that are handed to this shard.
pub async fn serve(shard: Rc<Shard>, commons: Commons, arrivals: Inbox<Incoming>) {
    let server = Rc::new(Server {
        is_authorizing: shard.image().settings.authorizer_enable,
        shard,
        commons,
        sessions: api::SessionCache::default(),
        watches_made: Cell::new(0),
        producer_ids: RefCell::new(0..0),
        producer_id_refill: Gate::default(),
        denials: LogLimit::default(),
        failed_logins: LogLimit::default(),
    });
    api::SessionCache::start(&server);
    spawn(relayed::answer_forever(server.clone()));
    while let Some(incoming) = arrivals.next().await {
        spawn(connection::run(server.clone(), incoming));
    }
}
